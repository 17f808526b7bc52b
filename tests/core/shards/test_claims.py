"""Tests of seats and claims: shards 1 to 4."""

from aioleader._core import messages as m
from aioleader._core.lease.writes import released
from aioleader._core.store import Purpose
from tests.simulation.link import LOST
from tests.simulation.moments import Moment
from tests.simulation.shards.replica import LIST_SENT
from tests.simulation.shards.scripted import ScriptedWorld, pair

SWAPPED = bytes([1, 1, 0, 0])


def test_a_newcomer_takes_the_lowest_free_seat():
    world, a, _ = pair()
    a.stop()
    world.wait()
    assert world.join("c").work.seat == "x.seat-0"


def test_replicas_that_start_together_spread_over_the_seats_in_a_few_tries():
    world = ScriptedWorld()
    crowd = [world.start(f"p{number}") for number in range(10)]
    world.wait(1)
    assert all(each.work.leads for each in crowd)
    seats = [{write.route.lease for write in each.did(m.Write)} - {"x.shards"} for each in crowd]
    assert max(map(len, seats)) <= 5


def test_a_lone_member_starts_every_shard_at_once():
    assert ScriptedWorld().join("a").shards == {0, 1, 2, 3}


def test_a_join_moves_half_of_the_shards_and_raises_their_tokens():
    _, a, b = pair()
    assert b.work.owned[2].token > a.work.owned[0].token
    assert len(a.did(m.BeginUnits)) == 1


def test_a_shard_that_comes_back_gets_a_higher_token():
    world, a, b = pair()
    token = b.work.owned[2].token
    b.stop()
    world.wait()
    assert a.work.owned[2].token > token


def test_a_list_that_is_answered_past_the_deadline_starts_nothing():
    for seed in range(6):  # What piled up in a freeze comes in any order.
        world = ScriptedWorld(seed)
        a = world.start("a")
        world.until(Moment.RENEWAL_SENT)
        world.until(LIST_SENT)
        a.freeze(11)
        world.wait(11.002)
        assert not a.did(m.BeginUnits)


def test_a_new_term_on_the_same_seat_begins_with_no_claims():
    world = ScriptedWorld()
    a = world.join("a")
    a.freeze(11)
    world.wait(12)
    _, second = a.did(m.Begin)
    assert second.record.seat_note.shards.mask == 0


def test_a_seat_that_does_not_say_what_it_claims_blocks_all_shards():
    world = ScriptedWorld()
    a = world.join("a")
    a.link.cut()
    world.edit(a.seat, seat_note=None)
    assert not world.join("b").shards


def test_claims_that_were_left_from_an_earlier_write_of_the_seat_are_not_believed():
    world = ScriptedWorld()
    a = world.join("a")
    a.link.cut()
    world.edit(a.seat, seat_note=a.seat.log[0].record.seat_note)
    assert not world.join("b").shards


def test_a_shard_starts_only_after_its_last_owner_has_ended_its_work():
    world = ScriptedWorld()
    a, b = world.join("a", cleanup=3), world.join("b")
    world.wait(2.5)
    assert a.work.stopping
    assert b.shards.isdisjoint(a.work.stopping)
    world.wait(0.5)
    assert b.shards == {2, 3}


def unaware_rival():
    """`a` has started shards 2 and 3 unseen by `b`, which then hears that they are its own."""
    world, a, b = pair()
    a.link.events = 0.05
    world.edit_table(owners=SWAPPED)
    world.wait(0.03)  # b has dropped its claims, and a is yet to hear of all that.
    b.link.events = LOST
    return world, a, b


def tell_of_swap_back(world, a, b):
    world.wait(0.1)
    assert a.shards == {2, 3}
    a.link.cut()
    world.edit_table(owners=SWAPPED[::-1])
    head = world.store.table.head
    b.tell(m.Watched(head.record, head.version, head.name))


def test_a_member_lists_after_its_claim_and_so_sees_a_rival_that_its_watch_missed():
    world, a, b = unaware_rival()
    tell_of_swap_back(world, a, b)
    world.wait()
    assert b.seat.record.seat_note.shards.mask == 0b1100
    assert not b.shards


def test_a_list_that_was_sent_before_the_claim_starts_no_shard():
    world, a, b = unaware_rival()
    b.link.back = 0.16
    b.campaign.overview.list_now()
    b.tick()
    world.wait(0.006)
    b.link.back = 0.0
    tell_of_swap_back(world, a, b)
    world.wait()
    assert b.seat.record.seat_note.shards.mask == 0b1100
    assert not b.shards


def test_a_shard_does_not_start_while_a_write_that_drops_its_claim_is_on_its_way():
    world = ScriptedWorld()
    a, b = world.join("a"), world.join("b", settle=60)
    a.link.cut()
    table = world.table
    world.edit_table(members={1: table.members[1]}, owners=bytes([1]) * 4)
    world.wait()  # b has claimed all, and listed, and waits for a.
    b.link.out = 1.0
    world.edit_table(members=table.members, owners=table.owners)
    world.wait()
    a.exit()
    a.seat.overwrite(released(a.seat.record, a.wall))
    world.edit_table(members={1: table.members[1]}, owners=bytes([1]) * 4)
    world.wait()
    assert not b.shards
    b.link.heal()
    world.wait(2)
    assert b.shards == {0, 1, 2, 3}


def test_a_member_whose_list_shows_its_own_seat_released_starts_only_under_a_new_term():
    world = ScriptedWorld()
    a = world.start("a")
    world.until(Moment.RENEWAL_SENT)
    world.until(LIST_SENT)
    a.link.events = LOST
    a.seat.overwrite(released(a.seat.record, a.wall))
    version = a.seat.record.version
    world.wait(1)
    assert [start.token > version for start in a.did(m.BeginUnits)] == [True]
    assert len(a.table_writes()) <= 3


def test_a_shard_that_is_given_back_during_its_cleanup_is_claimed_anew():
    world = ScriptedWorld()
    a = world.join("a", cleanup=3)
    first = a.work.owned[3].token
    world.join("b").stop()
    world.wait(3.5)
    assert a.shards == {0, 1, 2, 3}
    assert a.work.owned[3].token > first


def test_a_leaving_member_hands_on_each_shard_as_its_work_ends():
    world, a, b = pair()
    a.work.stuck_until = world.now + 5
    a.work.split = lambda shards: 1
    a.stop()
    world.wait()
    assert b.shards == {0, 2, 3}
    world.wait(5)
    assert b.shards == {0, 1, 2, 3}
    assert a.did(m.Write)[-1].purpose is Purpose.RELEASE
    assert not a.alive


def test_the_end_of_work_under_an_earlier_term_drops_no_claim_of_the_present_one():
    world, a, _ = pair()
    a.tell(m.UnitsEnded((0, 1), lease_token=0))
    world.wait()
    assert a.seat.record.seat_note.shards.mask == 0b11
