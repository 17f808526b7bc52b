"""Today's replicas restore a Lease's saved data beside released ones, which do not."""

import json

import pytest

from tests.released.fleet import RELEASED, TODAY, MixedFleet
from tests.support.cluster import SCHEDULER_LEADS
from tests.support.replicas import BRIEF, LEASE, timings
from tests.support.waiting import wait_until

WORK = {"relay": True, "schedules": {"billing": {"every": 1, "missed": "all"}}}
BLANK = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": LEASE}}


@pytest.fixture
def fleet(spawn, tmp_path, cluster, namespace):
    fleet = MixedFleet(spawn, tmp_path, cluster, namespace)
    yield fleet
    fleet.check_one_at_a_time()


def check_that_no_slot_was_dropped(fleet):
    """A run that the deletion interrupted may be repeated."""
    dues = sorted({event.detail["due"] for event in fleet.events("finished")})
    assert dues == [dues[0] + number for number in range(len(dues))]


def has_saved_data(cluster, namespace):
    lease = cluster.lease(namespace, LEASE)
    return lease and "aioleader/state" in lease["metadata"].get("annotations", {})


@pytest.mark.parametrize(
    "command", [f"delete lease {LEASE}", "replace --force --validate=false --timeout=20s -f-"]
)
def test_replicas_of_both_versions_lose_no_saved_data_when_their_lease_is_deleted(
    fleet, versions, cluster, namespace, command
):
    for version in versions:
        fleet.start(version, BRIEF, **WORK)
    fleet.wait_for_progress()
    cluster.kubectl(*command.split(), "-n", namespace, stdin=json.dumps(BLANK))
    wait_until(lambda: len(fleet.events("start")) > 1)
    fleet.wait_for_progress()
    fleet.check_cursors()
    check_that_no_slot_was_dropped(fleet)


def test_a_released_newcomer_waits_for_a_restored_lease_and_loads_its_data(
    fleet, cluster, namespace
):
    first = fleet.start(TODAY, timings(30, 20, 1), **WORK)
    fleet.wait_for_progress()
    cluster.delete_lease(namespace, LEASE)
    fleet.stop(first)
    assert has_saved_data(cluster, namespace)
    newcomer = fleet.start(RELEASED, BRIEF, **WORK)
    assert newcomer.process.find("waiting")
    fleet.wait_for_progress()
    fleet.check_cursors()
    check_that_no_slot_was_dropped(fleet)


def test_a_go_replica_takes_a_restored_lease_and_carries_its_data_along(fleet, cluster, namespace):
    first = fleet.start(TODAY, timings(30, 20, 1), **WORK)
    fleet.wait_for_progress()
    cluster.delete_lease(namespace, LEASE)
    fleet.stop(first)
    with cluster.scheduler(namespace, LEASE, 4, 3, 1) as go:
        go.wait_for(SCHEDULER_LEADS, 60)
        fleet.start(TODAY, BRIEF, identity="second", **WORK)
    fleet.wait_for_progress()
    fleet.check_cursors()
    check_that_no_slot_was_dropped(fleet)


class TestWithOwnServer:
    @pytest.fixture
    def cluster(self, own_cluster):
        return own_cluster

    @pytest.mark.timeout(300)
    def test_no_save_raises_when_the_api_server_restarts(self, fleet, cluster):
        fleet.start(TODAY, timings(180, 150, 0.3), **WORK)
        fleet.start(RELEASED, timings(180, 150, 0.3), **WORK)
        for _ in range(2):
            fleet.wait_for_progress()
            cluster.stop_apiserver()
            cluster.start_apiserver()
        fleet.wait_for_progress()
        fleet.check_cursors()
        fleet.check_slots(every=1)
