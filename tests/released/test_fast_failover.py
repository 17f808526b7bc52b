"""A released holder knows nothing of `aioleader/process`, and carries its predecessor's along."""

import signal

from tests.faults.replicas import AMPLE, BRIEF
from tests.released.fleet import FAST, RELEASED


def test_a_released_holder_is_not_taken_over_on_the_proof_about_its_predecessor(fleet):
    # Both have one identity, as a restarted container has after a rollback.
    predecessor = fleet.start(FAST, BRIEF, identity="same")
    predecessor.wait_for("start")
    holder = fleet.start(RELEASED, AMPLE, identity="same")
    fleet.kill(predecessor)
    holder.wait_for("start")

    follower = fleet.start(FAST, AMPLE)
    holder.wait_for_renewals(5)
    assert not follower.events("start")

    holder.process.signal(signal.SIGTERM)
    assert follower.wait_for("start").time > holder.wait_for("cleanup").time


def test_proof_works_after_a_released_holders_term_and_beside_a_released_follower(fleet):
    fleet.start(FAST, AMPLE, identity="first").wait_for("start")
    for version in (RELEASED, FAST):
        leader, successor = fleet.replicas[-1], fleet.start(version, AMPLE)
        leader.process.signal(signal.SIGTERM)
        successor.wait_for("tick")

    released, fast = (fleet.start(each, AMPLE, identity=f"{each}-2") for each in (RELEASED, FAST))
    fleet.kill(successor)
    assert fast.wait_for("start").time < successor.events("tick")[-1].deadline
    released.process.wait_for("waiting: fast-2 leads")
    fast.wait_for_renewals(2)
    assert not released.events("start")
