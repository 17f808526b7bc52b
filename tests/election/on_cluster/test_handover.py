"""Real processes that stop of their own accord, on a real API server."""

import signal
import time

import pytest

from tests.support.cluster import SCHEDULER_CAMPAIGNS, SCHEDULER_LEADS
from tests.support.replicas import AMPLE, LEASE, timings
from tests.support.waiting import wait_until


def test_one_of_three_replicas_works_and_each_sigterm_hands_over_after_the_cleanup(fleet):
    replicas = fleet.elect(AMPLE, 3, scoped=True)
    by_pid = {replica.process.pid: replica for replica in replicas}
    for number in (1, 2):
        term = fleet.term(number)
        leader = by_pid[term.pid]
        leader.wait_for_renewals()
        assert len(fleet.events("start")) == number

        leader.process.signal(signal.SIGTERM)

        successor = fleet.term(number + 1)
        assert leader.process.wait() == 143
        assert leader.wait_for("cancel").time < leader.wait_for("cleanup").time < successor.time
        assert successor.token > term.token


def test_a_lease_passes_from_python_to_client_go_and_back(fleet, cluster, namespace):
    # The scheduler's timings outlast the test's patience too: both handovers are releases.
    (first,) = fleet.elect(AMPLE, 1, identity="first")
    with cluster.scheduler(namespace, LEASE, 90, 60, 0.3) as go:
        go.wait_for(SCHEDULER_CAMPAIGNS, 60)
        wait_until(lambda: len(cluster.requests("client-go", namespace=namespace, name=LEASE)) > 2)
        assert not go.find(SCHEDULER_LEADS)

        first.process.signal(signal.SIGTERM)
        assert go.wait_for(SCHEDULER_LEADS).time > first.wait_for("cleanup").time

        second = fleet.start(AMPLE, identity="second")
        second.process.wait_for(f"waiting: {cluster.holder(namespace, LEASE)} leads", 60)
        seen = cluster.lease(namespace, LEASE)["spec"]
        wait_until(lambda: cluster.lease(namespace, LEASE)["spec"] != seen)
        stopped = time.monotonic()
        go.signal(signal.SIGTERM)
        assert second.wait_for("start").time > stopped
    spec = cluster.lease(namespace, LEASE)["spec"]
    assert (spec["holderIdentity"], spec["leaseTransitions"]) == ("second", 2)


def test_client_go_takes_over_only_after_a_cut_off_leader_has_cleaned_up(fleet, cluster, namespace):
    (python,) = fleet.elect(timings(6, 3, 1), 1)
    with cluster.scheduler(namespace, LEASE, 2, 1.5, 0.2) as go:
        go.wait_for(SCHEDULER_CAMPAIGNS, 60)
        python.proxy.black_hole()
        assert go.wait_for(SCHEDULER_LEADS).time > python.wait_for("cleanup").time


def test_ctrl_c_releases_after_the_cleanup(fleet, cluster, namespace):
    (leader,) = fleet.elect(AMPLE, 1, scoped=True)
    leader.process.signal(signal.SIGINT)
    assert leader.process.wait() == -signal.SIGINT
    assert leader.events("cleanup")
    assert cluster.holder(namespace, LEASE) is None


@pytest.mark.parametrize(
    ("number", "status", "outage"),
    [(signal.SIGINT, -signal.SIGINT, "refuse"), (signal.SIGTERM, 143, "black_hole")],
    ids=["ctrl-c", "sigterm"],
)
def test_a_stop_does_not_wait_for_a_server_that_is_down(fleet, number, status, outage):
    (leader,) = fleet.elect(AMPLE, 1)
    getattr(leader.proxy, outage)()
    leader.process.signal(number)
    assert leader.process.wait(timeout=AMPLE["renew_deadline"] / 3) == status
    assert leader.events("cleanup")
    assert "left without a confirmed release" in leader.process.stderr


def test_workers_forked_after_import_get_identities_of_their_own_and_one_leads(fleet):
    workers = fleet.start(AMPLE, forks=1)
    workers.process.wait_for(r"waiting: \S+ leads", 60)
    workers.wait_for_renewals(2)
    identities = {line.text.split()[4] for line in workers.process.find("campaigning as")}
    assert len(identities) == 2
    assert len(workers.events("start")) == 1
