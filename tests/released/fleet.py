"""Replicas and commands of two versions, which share one Lease."""

import json
import signal
import sys
from pathlib import Path

from tests.faults.replicas import LEASE, Fleet, Replica
from tests.pods.stand_in import StandInPod
from tests.released.install import released_python

RELEASED, TODAY = "released", "today"
FAST = "fast"  # Today's, with fast failover.
REPLICA = Path(__file__).with_name("replica.py")


class MixedFleet(Fleet):
    """A `Fleet` whose replicas are each of one version. `env` chooses their backend.

    On Kubernetes, `replay(name)` gives the `Replay` of a pod for a `FAST` replica.
    """

    def __init__(self, spawn, env, folder, replay=None):
        self._replay, self._pods = replay, {}
        self.replicas, self.backend_variables = [], env
        self._spawn, self._folder = spawn, folder
        self._env = env | {"PYTHONPATH": None}  # It could put today's code before the released.

    def python(self, version, *arguments):
        """Start that version's Python, away from the checkout, and return its `Process`."""
        python = released_python() if version == RELEASED else sys.executable
        return self._spawn([python, "-P", *arguments], env=self._env, cwd=self._folder)

    def command(self, version, *arguments):
        """Run that version's `aioleader` to a successful end, and return its JSON output."""
        process = self.python(version, "-m", "aioleader", *arguments, "-o", "json")
        assert process.wait(90) == 0, process.describe()
        return json.loads(process.stdout)

    def start(self, version, timing, *, program=REPLICA, **options):
        """Start a replica, and return it once it leads or follows.

        Its identity is its version unless `options` has one. For work that uses what the release
        lacks, give a `program` that prints the same events as replica.py.
        """
        options = {"name": LEASE, "identity": version, **timing, **options}
        pod = None
        if version == FAST:
            options["fast_failover"] = True
            if self._replay:
                pod = StandInPod(self._replay(f"pod-{len(self.replicas)}"), self._folder)
        process = self.python(version, *(pod.launcher if pod else ()), program, json.dumps(options))
        self.replicas.append(Replica(process, None, None, timing["renew_deadline"]))
        self._pods[process] = pod
        process.wait_for("leading as|waiting: ", 60)
        return self.replicas[-1]

    def kill(self, replica):
        """SIGKILL a replica. If it is `FAST`, there is proof of that when this returns."""
        replica.process.signal(signal.SIGKILL)
        replica.process.wait()
        if pod := self._pods[replica.process]:
            pod.report_death()
