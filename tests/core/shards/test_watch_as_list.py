"""Tests of when the watch's event for a claim replaces the list that has to follow it: shard 3."""

from aioleader._core import messages as m
from tests.simulation.link import LOST
from tests.simulation.shards.faults import give_all_to
from tests.simulation.shards.scripted import ScriptedWorld


def pair_with_versions():
    world = ScriptedWorld()
    a, b = world.join("a", has_versions=True), world.join("b", has_versions=True)
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})
    return world, a, b


def reconnect(world, replica):
    """The new connection reports the Leases that exist, and none that was deleted."""
    replica.break_watch(0)
    world.wait(0.1)


def test_a_move_needs_no_list_if_the_watch_has_missed_nothing():
    world, a, b = pair_with_versions()
    a.link.back = 0.01  # In this simulation, events that are close together overtake each other.
    since = world.now
    b.stop()
    world.wait()
    assert a.shards == {0, 1, 2, 3}
    assert not a.did(m.ListLeases, since)


def test_a_member_lists_after_a_short_wait_if_the_event_for_its_claim_does_not_come():
    world, a, b = pair_with_versions()
    b.stop()
    while a.campaign.term.note.shards.mask != 0b1111:
        world.wait(0.001)
    a.link.events, since = LOST, world.now
    world.wait(0.3)
    assert a.shards == {0, 1, 2, 3}
    assert len(a.did(m.ListLeases, since)) == 1


def test_a_member_lists_if_a_seat_that_it_knows_was_deleted_between_two_connections():
    world = ScriptedWorld()
    a, b = world.join("a", has_versions=True), world.join("b", settle=0.3)
    b.link.out = 0.1
    while a.shards != {0, 1}:
        world.wait(0.001)
    a.silence_watch()  # It last saw b with no claim.
    world.wait(0.5)
    assert b.shards == {2, 3}
    b.link.cut()
    b.seat.delete()
    reconnect(world, a)
    give_all_to(None, a, 0)
    world.wait()
    assert a.seat.record.seat_note.shards.mask == 0b1111
    assert a.shards == {0, 1}


def test_a_member_waits_for_one_whose_whole_seat_came_and_went_between_two_connections():
    world, a, b = pair_with_versions()
    a.silence_watch()
    c = world.join("c", settle=60)
    b.stop()
    world.wait()
    assert c.shards == {2, 3}
    c.link.cut()
    c.seat.delete()
    reconnect(world, a)
    give_all_to(None, a, 0)
    world.wait()
    assert a.seat.record.seat_note.shards.mask == 0b1111
    assert a.shards == {0, 1}
