"""Faults that move the term. Judged from the logs of real processes, on a real API server.

The `fleet` fixture checks in every test that no two terms overlap and that tokens rise.
"""

import signal
import time

import pytest

from tests.support.replicas import AMPLE, BRIEF, LEASE, timings
from tests.support.waiting import wait_until


def last_deadline(replica):
    return max(tick.deadline for tick in replica.events("tick"))


def earliest_expiry(replica, timing=BRIEF):
    """The Lease cannot have expired sooner, going by the last renewal that the work saw."""
    return last_deadline(replica) - timing["renew_deadline"] + timing["lease_duration"]


def test_a_cut_off_leader_is_cancelled_cleans_up_and_hears_of_it_before_another_starts(fleet):
    timing = timings(7, 3, 1)
    leader, follower = fleet.elect(timing, scoped=True)
    leader.proxy.black_hole()
    cut = time.monotonic()

    successor, lost = follower.wait_for("start"), leader.wait_for("lost")

    assert last_deadline(leader) <= cut + timing["renew_deadline"]
    cancel, cleanup = leader.wait_for("cancel"), leader.wait_for("cleanup")
    assert last_deadline(leader) <= cancel.time < cleanup.time < lost.time < successor.time
    assert lost.detail == "deadline"
    assert successor.time >= earliest_expiry(leader, timing)


def test_a_leader_that_hears_no_replies_does_not_keep_the_lease_from_others(fleet):
    # It rejoins, and its writes still land: each would restart the follower's wait.
    leader, follower = fleet.elect(BRIEF)
    leader.proxy.mute_replies()
    assert follower.wait_for("start").time > leader.wait_for("cleanup").time


def test_a_killed_leader_is_succeeded_once_its_lease_expires(fleet):
    leader, follower = fleet.elect(BRIEF)
    leader.process.signal(signal.SIGKILL)
    assert follower.wait_for("start").time >= earliest_expiry(leader)


def test_a_frozen_leader_knows_on_waking_that_it_lost_and_leaves_its_successor_alone(fleet):
    leader, follower = fleet.elect(BRIEF)
    leader.process.signal(signal.SIGSTOP)
    follower.wait_for("start")
    leader.process.signal(signal.SIGCONT)

    assert leader.wait_for("woke").detail is False
    leader.process.signal(signal.SIGTERM)
    assert leader.process.wait() == 143
    follower.wait_for_renewals()


def test_a_blocked_leader_that_may_not_exit_is_succeeded_and_logs_the_blocking_line(fleet):
    leader, follower = fleet.elect(BRIEF, exit_on="never")
    leader.order("block")
    successor = follower.wait_for("start")
    leader.process.wait_for(r"time\.sleep\(TICK\)")
    leader.order()

    leader.process.wait_for("waiting: ", after=successor.time)
    assert leader.events("tick")[-1].time < successor.time


EDITS = {
    "deleted": lambda cluster, namespace: cluster.delete_lease(namespace, LEASE),
    "cleared": lambda cluster, namespace: set_holder(cluster, namespace, ""),
    "renamed": lambda cluster, namespace: set_holder(cluster, namespace, "someone-else"),
}


def set_holder(cluster, namespace, holder):
    cluster.patch_lease(namespace, LEASE, {"spec": {"holderIdentity": holder}})


@pytest.mark.parametrize("edit", ["cleared", "renamed"])
def test_an_edit_of_the_lease_ends_the_term_and_the_next_waits_for_its_cleanup(
    fleet, cluster, namespace, edit
):
    leader, follower = fleet.elect(BRIEF, scoped=True)
    EDITS[edit](cluster, namespace)
    assert leader.wait_for("lost").detail == "overwritten"
    assert follower.wait_for("start").time > leader.wait_for("cleanup").time


@pytest.mark.parametrize("edit", ["deleted", "cleared"])
def test_a_lease_freed_by_an_outside_edit_is_not_taken_while_a_cut_off_leader_still_works(
    fleet, cluster, namespace, edit
):
    leader, follower = fleet.elect(BRIEF)
    leader.proxy.black_hole()
    EDITS[edit](cluster, namespace)
    assert follower.wait_for("start").time >= earliest_expiry(leader)


@pytest.mark.parametrize("scoped", [True, False], ids=["block", "job"])
def test_work_that_raises_is_logged_and_hands_over_by_a_release(fleet, scoped):
    leader, follower = fleet.elect(AMPLE, scoped=scoped)
    leader.order("fail")
    assert follower.wait_for("start").time > leader.wait_for("cleanup").time
    leader.process.wait_for("RuntimeError: the work broke")
    if scoped:
        assert leader.process.wait() == 1
    else:
        leader.process.wait_for("waiting: ")


def test_a_follower_whose_watch_died_neither_takes_over_early_nor_waits_for_ever(fleet, account):
    leader, follower = fleet.elect(BRIEF)
    wait_until(lambda: len(account.requests(verb="watch")) >= 2)
    follower.proxy.kill_open()
    leader.wait_for_renewals(2)
    leader.process.signal(signal.SIGKILL)
    assert follower.wait_for("start").time >= earliest_expiry(leader)
