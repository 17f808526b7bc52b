"""Pods that compete for one Lease, and the timeline that their work writes down."""

import json
import subprocess
import sys

from tests.pods.node import container
from tests.pods.pod import TIMEOUT
from tests.support.cluster import account_user
from tests.support.replicas import LEASE, Event, Fleet
from tests.support.waiting import wait_until


class PodReplica:
    """tests/support/worker.py, in a pod's first container."""

    def __init__(self, pod):
        self.pod, self.container = pod, pod.main

    def events(self, *kinds):
        """Return the work's `Event`s. Pids repeat, so `pid` is (pod, restarts, pid)."""
        found = []
        for restarts, lines in enumerate(self.container.runs()):
            for fields in (json.loads(line.text) for line in lines if line.stream == "stdout"):
                if fields["kind"] in kinds:
                    found.append(
                        Event(**fields | {"pid": (self.pod.name, restarts, fields["pid"])})
                    )
        return found

    def wait_for(self, kind, after=0.0):
        def later():
            return [event for event in self.events(kind) if event.time > after]

        return wait_until(later, TIMEOUT)[0]

    def wait_until_campaigning(self, after=0.0):
        self.container.wait_for("leading as|waiting: ", after=after)


class PodFleet(Fleet):
    """Starts `PodReplica`s with a read-only root, each under a uid of its own.

    They have only the rights that `aioleader rbac` prints. With `fast_failover`, that command and
    each replica get the flag.
    """

    def __init__(self, node, namespace, *, fast_failover=False):
        self.replicas = []
        self._node, self._namespace, self._fast_failover = node, namespace, fast_failover
        self._apply_roles()

    def _apply_roles(self):
        cluster, namespace = self._node.cluster, self._namespace
        rbac = [sys.executable, "-m", "aioleader", "rbac", LEASE, "--namespace", namespace]
        rbac += ["--service-account", "default", "--output", "json"]
        rbac += ["--fast-failover"] if self._fast_failover else []
        printed = subprocess.check_output(rbac, text=True)
        cluster.kubectl("apply", "-f", "-", stdin=printed)
        rules = [rule for each in json.loads(printed)["items"] for rule in each.get("rules", ())]
        cluster.wait_for_rights(account_user(namespace, "default"), rules, namespace)

    def start(
        self, timing, *, shell=None, sidecars=(), pod_spec=None, container_spec=None, **settings
    ):
        """`settings` go to the worker, and the two specs are laid over those of the pod.

        The worker is process 1, unless that is the `shell` script, in which it is "$@".
        """
        settings = {"name": LEASE, "orders": "/tmp/orders", **timing, **settings}
        settings["fast_failover"] = self._fast_failover
        prefix = ["sh", "-c", shell, "sh"] if shell else []
        worker = container("worker", *prefix, "python", "worker.py", json.dumps(settings))
        worker["securityContext"] = {
            "readOnlyRootFilesystem": True,
            "runAsUser": 50_000 + len(self.replicas),
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
        worker |= container_spec or {}
        name = f"replica-{len(self.replicas)}"
        pod = self._node.start_pod(self._namespace, name, worker, *sidecars, **(pod_spec or {}))
        self.replicas.append(PodReplica(pod))
        return self.replicas[-1]

    def elect(self, timing, count=2, **settings):
        """Start `count` replicas together. Return them, leader first, once the others follow."""
        replicas = [self.start(timing, **settings) for _ in range(count)]
        for replica in replicas:
            replica.wait_until_campaigning()
        leader = wait_until(lambda: [each for each in replicas if each.events("tick")])[0]
        return [leader, *(each for each in replicas if each is not leader)]

    def term(self, number):
        wait_until(lambda: len(self.events("start")) >= number, TIMEOUT)
        return super().term(number)

    def replica_of(self, event):
        return next(each for each in self.replicas if each.pod.name == event.pid[0])
