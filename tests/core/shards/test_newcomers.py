"""Tests of members that start together: shards 5 and 7."""

import attrs

from tests.simulation.moments import Moment
from tests.simulation.shards.history import is_split_evenly
from tests.simulation.shards.scripted import ScriptedWorld


def crowd_of(world, size, **options):
    return [world.start(f"p{number}", count=48, **options) for number in range(size)]


def test_members_that_start_together_join_in_a_few_writes_and_start_each_shard_once():
    world = ScriptedWorld()
    crowd = crowd_of(world, 12)
    world.wait(1.5)
    assert is_split_evenly(crowd)
    assert world.judge.terms == 48
    assert sum(len(each.table_writes()) for each in crowd) <= 4


def test_members_that_settle_together_write_that_one_after_another():
    world = ScriptedWorld()
    crowd = crowd_of(world, 12, settle=2)
    world.wait(1.9)
    world.wait(6)
    assert all(entry.settled for entry in world.table.members.values())
    assert [len(each.table_writes(since=1.9)) for each in crowd] == [1] * 12


def test_a_member_corrects_the_entry_that_another_newcomer_made_for_it():
    world = ScriptedWorld()
    crowd = [world.start(f"p{number}", settle=number % 2 * 60) for number in range(6)]
    world.wait(3)
    settled = [world.table.members[each.campaign.seat].settled for each in crowd]
    assert settled == [True, False] * 3


def test_newcomers_that_die_before_they_join_hold_the_others_up_only_briefly():
    world = ScriptedWorld()
    crowd = crowd_of(world, 6)
    while not all(each.work.leads for each in crowd):
        world.wait(0.001)
    first, *others = sorted(crowd, key=lambda each: each.campaign.seat)
    for each in others:
        each.link.cut()
    world.wait(1)
    assert first.shards
    world.wait(16)
    assert len(first.shards) == 48


def test_a_newcomer_gives_no_shard_to_one_that_died_before_it_came():
    world = ScriptedWorld()
    dead = world.start("dead")
    world.until(Moment.WRITE_COMMITTED)
    dead.link.cut()
    world.wait()
    assert world.store.seats[0].record.is_held
    newcomer = world.join("newcomer")
    world.wait()
    assert newcomer.shards == {0, 1, 2, 3}


def test_a_mistyped_duration_on_another_newcomers_seat_does_not_get_into_the_table():
    """After a deletion of that seat, everyone would wait for as long as its entry says."""
    world = ScriptedWorld()
    crowd = crowd_of(world, 6)
    while not all(each.work.leads for each in crowd):
        world.wait(0.001)
    last = max(crowd, key=lambda each: each.campaign.seat)
    last.link.cut()
    world.edit(last.seat, spec=attrs.evolve(last.seat.record.spec, duration=10**9))
    world.wait(2)
    assert {entry.duration for entry in world.table.members.values()} == {15}
