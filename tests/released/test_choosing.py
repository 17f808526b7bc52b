"""A released replica knows nothing of ranks and invitations, and carries both annotations along."""

import json
import signal

import pytest

from tests.faults.replicas import AMPLE, LEASE, timings
from tests.released.fleet import RELEASED, TODAY
from tests.support.pods import Pods
from tests.support.waiting import wait_until

RANK, INVITATION = "aioleader/rank", "aioleader/invitation"
on_kubernetes = pytest.mark.parametrize(
    "fleet", [pytest.param("kubernetes", marks=pytest.mark.cluster)], indirect=True
)


def test_a_released_holder_obeys_an_acceptance_and_the_invitee_goes_before_a_better_rank(fleet):
    slow = timings(90, 60, 4)  # Half a second for each rank.
    holder = fleet.start(RELEASED, slow)
    holder.wait_for("start")
    better = fleet.start(TODAY, slow, identity="better", rank=1)
    invitee = fleet.start(TODAY, slow, identity="invitee", rank=8)
    assert fleet.command(TODAY, "resign", LEASE, "--to=invitee")["holder"] == "invitee"
    assert invitee.wait_for("start").time > holder.wait_for("cleanup").time
    assert not better.events("start")
    assert holder.process.returncode is None


def test_a_released_invitee_costs_the_leader_nothing(fleet):
    leader = fleet.start(TODAY, timings(12, 10, 0.3), successor=RELEASED)
    invitee = fleet.start(RELEASED, AMPLE)
    leader.process.signal(signal.SIGUSR1)
    leader.process.wait_for("nobody accepted")
    leader.wait_for_renewals(2)
    assert len(fleet.events("start")) == 1

    # Nor does the invitee take the invitation or its withdrawal for a wipe, and wait 12 s for that.
    leader.process.signal(signal.SIGTERM)
    assert invitee.wait_for("start").time < leader.events("tick")[-1].deadline


def test_a_preemption_beside_a_released_follower_ends_one_term(fleet):
    holder = fleet.start(TODAY, AMPLE, identity="holder", rank=3)
    released = fleet.start(RELEASED, AMPLE)
    favourite = fleet.start(TODAY, AMPLE, identity="favourite", rank=0, preempt_after=0)
    assert fleet.term(2).time > holder.wait_for("cleanup").time
    # The released replica waits for nobody, so either may win. Both count as rank 0.
    winner = released if released.events("start") else favourite
    winner.wait_for_renewals(5)
    assert len(fleet.events("start")) == 2


@on_kubernetes
@pytest.mark.parametrize("identity", ["other", "web-0"], ids=["new identity", "same identity"])
def test_a_terminating_leader_works_on_beside_a_released_replica_and_leaves_nothing_that_misleads(
    cluster, namespace, fleet, identity
):
    def annotations():
        return cluster.lease(namespace, LEASE)["metadata"].get("annotations", {})

    pods = Pods(cluster, namespace)
    pods.create("web-0")
    pods.create("web-1")
    leader = fleet.start(TODAY, AMPLE, identity="web-0", pod="web-0", rank=5)
    released = fleet.start(RELEASED, AMPLE, identity=identity, pod="web-1")
    pods.delete("web-0")
    wait_until(lambda: INVITATION in annotations())
    leader.wait_for_renewals(5)
    assert not released.events("start")

    left = {key: annotations()[key] for key in (RANK, INVITATION)}
    leader.process.signal(signal.SIGTERM)
    assert released.wait_for("start").time > leader.wait_for("cleanup").time
    wait_until(lambda: pods.labelled() == {"web-1"})

    # This one would preempt rank 5, and accept an open invitation.
    favourite = fleet.start(TODAY, AMPLE, identity="favourite", rank=0, preempt_after=0)
    released.wait_for_renewals(5)
    assert left.items() <= annotations().items()
    assert fleet.command(TODAY, "status", LEASE)["holderRank"] is None

    released.process.signal(signal.SIGTERM)
    favourite.wait_for("start")
    assert INVITATION not in annotations()
    assert json.loads(annotations()[RANK])["rank"] == 0
