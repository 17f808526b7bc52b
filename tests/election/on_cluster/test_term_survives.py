"""Faults that cost no term. Judged from the logs of real processes, on a real API server."""

import signal
import time

import pytest

from tests.support.replicas import AMPLE, LEASE, timings
from tests.support.waiting import wait_until


def assert_one_term(fleet):
    assert len(fleet.events("start")) == 1
    assert not fleet.events("cancel", "cleanup")


def refuse_for_a_second(leader):
    leader.proxy.refuse()
    leader.process.wait_for("request failed")
    time.sleep(1)
    leader.proxy.heal()


def kill_open_connections(leader):
    leader.proxy.kill_open()


def swallow_everything_for_a_second(leader):
    leader.proxy.black_hole()
    time.sleep(1)
    leader.proxy.heal()


def lose_a_reply(leader):
    leader.proxy.lose_next_reply()
    wait_until(lambda: leader.proxy.lost_replies)


def test_the_term_survives_brief_faults(fleet):
    leader, _ = fleet.elect(AMPLE)
    for fault in (
        refuse_for_a_second,
        kill_open_connections,
        swallow_everything_for_a_second,
        lose_a_reply,
    ):
        print(fault.__name__)
        fault(leader)
        leader.wait_for_renewals(2)
    assert_one_term(fleet)


def test_the_term_survives_foreign_metadata_and_keeps_it(fleet, cluster, namespace):
    leader, _ = fleet.elect(AMPLE)
    foreign = {"annotations": {"example.com/note": "kept"}, "labels": {"team": "billing"}}
    cluster.patch_lease(namespace, LEASE, {"metadata": foreign})
    leader.wait_for_renewals(2)
    assert_one_term(fleet)
    metadata = cluster.lease(namespace, LEASE)["metadata"]
    assert metadata["annotations"]["example.com/note"] == "kept"
    assert metadata["labels"] == foreign["labels"]


def test_the_term_survives_every_reply_coming_a_third_of_the_deadline_late(fleet):
    leader, _ = fleet.elect(timings(15, 10, 2))
    leader.proxy.delay_replies(0.35 * 10)
    began = time.monotonic()
    # Longer than the deadline, so the term lives on delayed replies alone.
    wait_until(lambda: leader.events("cleanup") or leader.events("tick")[-1].time > began + 13)
    assert_one_term(fleet)


def test_the_term_survives_a_loop_that_is_blocked_for_half_of_the_deadline(fleet):
    leader, _ = fleet.elect(timings(15, 10, 2))
    leader.wait_for_renewals()
    leader.order("block")
    blocked = leader.wait_for("block")
    time.sleep(max(0, blocked.time + 10 / 2 - time.monotonic()))
    leader.order()
    assert leader.wait_for("tick", after=blocked.time).time >= blocked.time + 10 / 2
    leader.wait_for_renewals()
    assert_one_term(fleet)


def test_a_follower_with_a_shorter_duration_never_takes_over(fleet):
    # Each pause between two renewals is longer than the follower's own duration.
    (leader,) = fleet.elect(timings(60, 40, 3.5), 1)
    fleet.start(timings(2, 1, 0.2)).process.wait_for("waiting: ", 60)
    leader.wait_for("tick", after=time.monotonic() + 2 + 3.5)
    assert_one_term(fleet)


def test_a_follower_with_the_same_identity_waits_says_so_and_releases_nothing(fleet):
    leader, twin = fleet.elect(AMPLE, identity="web-0")
    twin.process.wait_for("WARNING .* under this replica's identity, web-0")
    leader.wait_for_renewals(2)
    twin.process.signal(signal.SIGTERM)
    assert twin.process.wait() == 143
    leader.wait_for_renewals()
    assert_one_term(fleet)


class TestWithOwnServer:
    @pytest.fixture
    def cluster(self, own_cluster):
        return own_cluster

    def test_the_term_and_the_watch_survive_a_restart_of_the_api_server(
        self, fleet, cluster, account
    ):
        leader, follower = fleet.elect(timings(180, 150, 0.3))
        cluster.stop_apiserver()
        leader.process.wait_for("request failed")
        restarted = time.time()
        cluster.start_apiserver()
        leader.wait_for_renewals(2)
        assert_one_term(fleet)

        wait_until(lambda: len(account.requests(since=restarted, verb="watch", status=200)) >= 2)
        assert "no right to watch" not in leader.process.stderr + follower.process.stderr
        leader.process.signal(signal.SIGTERM)
        assert follower.wait_for("start").time > leader.wait_for("cleanup").time
