"""Pods that compete for one Lease, and the timeline that their work writes down."""

import json

from tests.faults.replicas import LEASE, Event, Fleet
from tests.pods.node import container
from tests.pods.pod import TIMEOUT
from tests.support.cluster import account_user, lease_rule
from tests.support.waiting import wait_until

RULES = [
    lease_rule("get", "watch", "create", "update", names=[LEASE]),
    {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
]


class PodReplica:
    """tests/faults/worker.py, as process 1 of a pod's first container."""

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
    """Starts `PodReplica`s, with a read-only root, under a ServiceAccount that has `RULES`."""

    def __init__(self, node, namespace):
        self.replicas = []
        self._node, self._namespace = node, namespace
        self.grant(RULES)

    def grant(self, rules):
        """Give the replicas further rights."""
        self._node.cluster.grant(account_user(self._namespace, "default"), rules, self._namespace)

    def start(self, timing, *, sidecars=(), pod_spec=None, container_spec=None, **settings):
        """`settings` go to the worker, and the two specs are laid over those of the pod."""
        settings = {"name": LEASE, "orders": "/tmp/orders", **timing, **settings}
        worker = container("worker", "python", "worker.py", json.dumps(settings))
        worker |= {"securityContext": {"readOnlyRootFilesystem": True}, **(container_spec or {})}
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

    def replica_of(self, event):
        return next(each for each in self.replicas if each.pod.name == event.pid[0])
