"""Each version obeys the ranks and invitations of the other."""

import signal

import pytest

from tests.support.pods import Pods
from tests.support.replicas import AMPLE, LEASE, timings

SLOW = timings(90, 60, 4)  # Each rank waits half a second longer than the one before.


def test_the_better_rank_takes_a_free_lease_whichever_version_it_runs(fleet, versions):
    holder = fleet.start(versions[0], SLOW, identity="holder")
    holder.wait_for("start")
    worse = fleet.start(versions[0], SLOW, identity="worse", rank=8)
    better = fleet.start(versions[1], SLOW, identity="better", rank=1)
    fleet.stop(holder)
    better.wait_for("start")
    assert not worse.events("start")


@pytest.mark.parametrize("asker", ["holder", "command"])
def test_an_invited_successor_goes_before_a_better_rank(fleet, versions, asker):
    holder = fleet.start(versions[0], SLOW, identity="holder", successor="invitee")
    holder.wait_for("start")
    better = fleet.start(versions[0], SLOW, identity="better", rank=1)
    invitee = fleet.start(versions[1], SLOW, identity="invitee", rank=8)
    if asker == "holder":
        holder.process.signal(signal.SIGUSR1)
    else:
        assert fleet.command(versions[1], "resign", LEASE, "--to=invitee")["holder"] == "invitee"
    assert invitee.wait_for("start").time > holder.wait_for("cleanup").time
    assert not better.events("start")
    assert holder.process.returncode is None


def test_a_better_rank_preempts_and_an_equal_one_does_not(fleet, versions):
    holder = fleet.start(versions[0], AMPLE, rank=3)
    holder.wait_for("start")
    equal = fleet.start(versions[1], AMPLE, identity="equal", rank=3, preempt_after=0)
    holder.wait_for_renewals(5)
    assert fleet.command(versions[1], "status", LEASE)["holderRank"] == 3
    fleet.stop(equal)
    favourite = fleet.start(versions[1], AMPLE, rank=0, preempt_after=0)
    assert favourite.wait_for("start").time > holder.wait_for("cleanup").time


@pytest.mark.parametrize(
    "fleet", [pytest.param("kubernetes", marks=pytest.mark.cluster)], indirect=True
)
def test_a_leader_whose_pod_is_deleted_hands_over_before_sigterm(
    cluster, namespace, fleet, versions
):
    pods = Pods(cluster, namespace)
    pods.create("web-0")
    leader = fleet.start(versions[0], AMPLE, pod="web-0")
    leader.wait_for("start")
    follower = fleet.start(versions[1], AMPLE)
    pods.delete("web-0")
    assert follower.wait_for("start").time > leader.wait_for("cleanup").time
    assert leader.process.returncode is None
