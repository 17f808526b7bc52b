"""Replicas and commands of two versions, which share one Lease."""

import json
import sys
from pathlib import Path

from tests.faults.replicas import LEASE, Fleet, Replica
from tests.released.install import released_python

RELEASED, TODAY = "released", "today"
REPLICA = Path(__file__).with_name("replica.py")


class MixedFleet(Fleet):
    """A `Fleet` whose replicas are each of one version. `env` chooses their backend."""

    def __init__(self, spawn, env, folder):
        self.replicas, self.backend_variables = [], env
        self._spawn, self._folder = spawn, folder
        self._env = env | {"PYTHONPATH": None}  # It could put today's code before the released.

    def python(self, version, *arguments):
        """Start that version's Python, away from the checkout, and return its `Process`."""
        python = {RELEASED: released_python(), TODAY: sys.executable}[version]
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
        process = self.python(version, program, json.dumps(options))
        self.replicas.append(Replica(process, None, None, timing["renew_deadline"]))
        process.wait_for("leading as|waiting: ", 60)
        return self.replicas[-1]
