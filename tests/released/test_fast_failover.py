"""Each version acts on the proof of death that the other leaves, and on nothing less."""

from tests.support.replicas import AMPLE, BRIEF


def test_the_election_and_the_shards_of_a_killed_replica_pass_on_at_once(fleet, versions):
    leader = fleet.start(versions[0], AMPLE, fast_failover=True, shards=4)
    leader.wait_for("start")
    follower = fleet.start(versions[1], AMPLE, fast_failover=True, shards=4)
    fleet.wait_for_progress()
    assert not follower.events("start")

    fleet.kill(leader)
    fleet.wait_for_progress()
    deadline = leader.events("tick")[-1].deadline
    assert follower.wait_for("start").time < deadline
    assert follower.events("gained")[-1].time < deadline
    fleet.check_cursors()


def test_a_holder_without_fast_failover_is_not_taken_over_on_its_predecessors_death(
    fleet, versions
):
    # Both have one identity, as a restarted container has after a rollback.
    predecessor = fleet.start(versions[0], BRIEF, identity="same", fast_failover=True)
    predecessor.wait_for("start")
    holder = fleet.start(versions[1], AMPLE, identity="same")
    fleet.kill(predecessor)
    holder.wait_for("start")

    follower = fleet.start(versions[0], AMPLE, fast_failover=True)
    holder.wait_for_renewals(5)
    assert not follower.events("start")

    fleet.stop(holder)
    assert follower.wait_for("start").time > holder.wait_for("cleanup").time
