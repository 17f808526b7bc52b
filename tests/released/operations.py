"""What operators do to a running service, none of which may lose a cursor or double a run.

tests/election/on_cluster/test_operations.py does it to today's replicas, and
test_upgrade.py after an upgrade.
"""

import contextlib
import json
import time
from collections import defaultdict

from tests.released.fleet import MixedFleet
from tests.support.cluster import lease_rule
from tests.support.replicas import LEASE, timings
from tests.support.waiting import wait_until

EVERY = 2
TIMING = timings(10, 8, 1)
IN_FLIGHT = 1  # A try that was recorded just before a fault may print its first line after it.


class Service:
    """Two replicas with a relay, a schedule and 16 shards, each of which has a cursor."""

    def __init__(self, spawn, folder, cluster, version):
        self._cluster, self._namespace = cluster, cluster.namespace()
        # A server that is starting answers 403 until it has loaded the Roles, but not to the admin.
        rights = [lease_rule("get", "list", "watch", "create", "update")]
        token = cluster.service_account(self._namespace, "worker", rights)
        self._fleet = MixedFleet(spawn, folder, cluster, self._namespace, token)
        self._schedule = "billing"
        self._faults = []  # The last slot recorded as finished before each, and when it was over.
        work = {"relay": True, "shards": 16, "schedules": self._schedules()}
        self._replicas = [
            self._fleet.start(version, TIMING, identity=name, **work) for name in ("a", "b")
        ]
        self._fleet.wait_for_progress()

    def _schedules(self):
        return {self._schedule: {"every": EVERY, "missed": "all"}}

    def go_through_faults(self, restarts):
        with self._fault():
            self._kubectl("delete", "lease", "--all")
        self._wait_for_a_new_term()

        blank = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
        manifest = json.dumps(blank | {"metadata": {"name": LEASE}})
        with self._fault():
            self._kubectl("replace", "--force", "--validate=false", "-f-", stdin=manifest)
        self._wait_for_a_new_term()

        for _ in range(restarts):
            with self._fault():
                self._cluster.stop_apiserver()
                self._cluster.start_apiserver()
            self._fleet.wait_for_progress()

    def roll_out(self, version, schedule):
        """Replace the replicas one by one with some whose scheduled function has that name."""
        self._schedule = schedule
        self._replicas = [
            self._fleet.replace(each, version, schedules=self._schedules())
            for each in self._replicas
        ]
        self._fleet.wait_for_progress()

    def _kubectl(self, *arguments, stdin=None):
        self._cluster.kubectl(*arguments, "--namespace", self._namespace, stdin=stdin)

    @contextlib.contextmanager
    def _fault(self):
        self._terms_before = len(self._fleet.events("start"))
        annotations = self._cluster.lease(self._namespace, LEASE)["metadata"]["annotations"]
        record = json.loads(annotations["aioleader/schedules"])["values"][self._schedule]
        finished = record["through"] / 1000 - (EVERY if record.get("attempt") else 0)
        yield
        self._faults.append((finished, time.monotonic()))

    def _wait_for_a_new_term(self):
        wait_until(lambda: len(self._fleet.events("start")) > self._terms_before, 60)
        self._fleet.wait_for_progress()

    def check(self):
        """Stop the replicas, and judge all that they did."""
        wait_until(self._has_caught_up, 60)
        for replica in self._replicas:
            self._fleet.stop(replica)
        self._fleet.check_one_at_a_time()
        self._fleet.check_cursors()
        tries, finishers = defaultdict(list), defaultdict(list)
        for event in self._fleet.events("began"):
            tries[event.detail["due"]].append(event)
        for event in self._fleet.events("finished"):
            finishers[event.detail["due"]].append(event.pid)
        assert sorted(finishers) == list(range(int(min(tries)), int(max(tries)) + 1, EVERY))
        for due, events in tries.items():
            assert len(set(finishers[due])) == len(finishers[due]), f"one process repeated {due}"
            for repeated in events[:-1]:
                assert self._was_interrupted(repeated), f"the slot {due} ran again: {events}"

    def _has_caught_up(self):
        return self._fleet.events("finished")[-1].detail["due"] > time.time() - 2 * EVERY

    def _was_interrupted(self, began):
        """Whether a fault came between the record of this try's start and that of its end."""
        return any(
            began.detail["due"] > finished and began.time < over + IN_FLIGHT
            for finished, over in self._faults
        )
