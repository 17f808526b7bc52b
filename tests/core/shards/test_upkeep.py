"""Tests of the table, of fences and resets, of counts and of lists: shards 5, 6 and 8 to 10."""

import json

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.lease.writes import released
from aioleader._core.record import ProcessId, Record, ShardSet
from aioleader._core.shards import messages as sm
from aioleader._core.shards.table import table_text
from tests.simulation.link import LOST
from tests.simulation.moments import Moment
from tests.simulation.shards.scripted import ScriptedWorld, gets_all, pair

ALL = {0, 1, 2, 3}


def nothing_stopped(*replicas, since):
    return not any(each.did(m.EndUnits | m.End, since) for each in replicas)


# Shard 5.


def test_a_deleted_table_is_put_back_by_the_lowest_seat_and_work_goes_on():
    world, a, b = pair()
    table, since = world.table, world.now
    world.store.table.delete()
    world.wait()
    assert world.store.table.record
    assert world.table == table
    assert nothing_stopped(a, b, since=since)
    assert not b.table_writes(since)


def test_an_edit_of_the_table_that_breaks_its_checksum_moves_nothing():
    world, a, b = pair()
    fields, since = json.loads(world.store.table.record.table), world.now
    world.edit(world.store.table, table=json.dumps(fields | {"owners": "01010000"}))
    world.wait()
    assert nothing_stopped(a, b, since=since)
    assert world.table.owners.hex() == fields["owners"]


def test_an_uneven_table_is_put_back_even_with_a_valid_checksum():
    world, a, b = pair()
    world.edit_table(owners=bytes([0, 0, 0, 0xFF]))
    world.wait()
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})


def upgraded_table(table_format=2):
    """A member of a later version has joined two of this one, and has written its own format."""
    world, a, b = pair()
    newer = world.start("newer")
    newer.table_format = table_format
    world.wait()
    world.edit(world.store.table, table='{"v":2}')
    return world, a, b, newer


def test_a_table_of_a_newer_format_is_left_alone_and_gives_no_shard():
    world, a, b, _ = upgraded_table()
    world.wait(60)
    assert world.store.table.record.table == '{"v":2}'
    assert not a.shards | b.shards


def test_a_newer_table_is_replaced_as_soon_as_the_last_member_that_reads_it_has_left():
    world, a, b, newer = upgraded_table(table_format=3)
    world.wait(60)
    newer.stop()
    world.wait()
    assert (len(a.shards), a.shards | b.shards) == (2, {0, 1, 2, 3})


def test_a_newer_table_is_replaced_once_its_dead_reader_is_fenced():
    world, a, b, newer = upgraded_table()
    world.wait(60)
    newer.exit()
    world.wait(16)
    assert a.shards | b.shards == {0, 1, 2, 3}


def test_a_newer_table_stays_while_a_seat_does_not_say_what_it_claims():
    world, _, _, newer = upgraded_table(table_format=1)
    world.wait(10)
    newer.exit()
    world.edit(newer.seat, seat_note=None)
    world.wait(10)
    assert world.store.table.record.table == '{"v":2}'


def test_a_newcomer_waits_a_duration_for_the_deleted_seats_that_a_newer_table_may_name():
    world = ScriptedWorld()
    unseen = world.join("unseen")
    unseen.link.cut()
    unseen.seat.delete()
    world.edit(world.store.table, table='{"v":2}')
    assert gets_all(world, world.join("a"), after=15)


def test_a_member_puts_the_table_back_while_its_lost_work_still_cleans_up():
    world = ScriptedWorld()
    a = world.join("a", cleanup=3)
    a.work.split = lambda _: 0
    world.delete_all()
    world.wait()
    newcomer = world.join("newcomer")
    world.wait(12)
    assert not newcomer.shards
    world.wait(4)
    assert len(newcomer.shards) == 2


def test_writes_of_the_table_that_are_refused_back_off():
    world, a, _ = pair()
    world.store.table.write = lambda *_: BackendError("denied by a webhook", status=400)
    since = world.now
    world.store.table.delete()
    world.wait(4)
    assert len(a.table_writes(since)) < 15


def ghost_in_the_table(token):
    """As after a restore: a table that names a term which the store knows nothing of."""
    world, a, b = pair()
    table = world.table
    b.stop()
    world.wait()
    ghost = attrs.evolve(table.members[1], token=token(world.store.version))
    world.edit_table(members={**table.members, 1: ghost}, owners=table.owners)
    world.wait(20)
    return a


def test_a_member_whose_token_is_above_the_tables_version_is_removed():
    assert ghost_in_the_table(lambda version: version + 10_000).shards == ALL


def test_a_member_whose_seat_is_older_than_its_token_counts_as_reset():
    world, a, b = pair()
    b.exit()
    b.seat.overwrite(released(b.seat.record, b.wall))
    table, since = world.table, world.now
    world.wait()
    ghost = attrs.evolve(table.members[1], token=world.store.version)
    world.edit_table(members={**table.members, 1: ghost}, owners=table.owners)
    world.wait(14)
    assert a.shards == {0, 1}
    world.wait(12)
    assert a.shards == ALL
    assert len(a.table_writes(since)) == 2


def test_a_member_whose_own_token_is_above_the_tables_version_does_not_spin():
    world = ScriptedWorld()
    world.join("a")
    b, since = world.join("b", settle=60), world.now
    world.store.restore(100)
    b.campaign.overview.list_now()
    b.tick()
    world.wait(1)
    assert len(b.table_writes(since)) < 10


# Shard 6.


def test_a_silent_member_is_fenced_after_its_duration_and_then_removed_from_the_table():
    world, a, b = pair()
    a.link.cut()
    assert gets_all(world, b, after=15)
    assert a.seat.record.is_release
    assert list(world.table.members) == [1]


def test_claims_count_until_the_fence_has_landed_however_old_they_look():
    world, a, b = pair()
    a.lists_lost_until, a.link.events = 60, LOST
    world.edit_table(members={1: world.table.members[1]}, owners=bytes([1]) * 4)
    world.wait()
    b.lists_lost_until, b.link.events = 60, LOST
    world.wait(20)
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})


def test_proof_of_death_lets_any_member_that_has_it_fence_the_dead_one_at_once():
    world = ScriptedWorld()
    a = world.start("a")
    a.tell(m.OwnProcess(ProcessId("a")))
    world.wait()
    b, c = (
        world.join("b"),
        world.join("c", 150),
    )  # Without the proof, it would wait long for `b` to act.
    a.exit()
    c.hear_of_death(ProcessId("a"))
    world.wait()
    assert b.shards | c.shards == ALL


def test_a_process_does_not_fence_its_own_seat_while_its_lost_work_runs():
    world = ScriptedWorld()
    a = world.join("a", cleanup=30)
    a.work.split, a.work.overrun.exit_on = lambda _: 0, "never"
    a.freeze(11)
    world.wait(30)
    assert a.seat.record.is_held


def cut_off_and(edit, *timings):
    """`a` has all shards, and does not notice what `edit` does to its seat."""
    world = ScriptedWorld()
    a = world.join("a", *timings)
    a.link.cut()
    edit(a.seat)
    return world, a


def test_after_all_leases_are_deleted_those_who_saw_them_wait_a_duration():
    world, a, b = pair()
    a.link.cut()
    for lease in world.store.existing:
        lease.delete()
    assert gets_all(world, b, after=15)


def test_the_table_tells_a_newcomer_how_long_to_wait_for_a_deleted_seat():
    world, _ = cut_off_and(lambda seat: seat.delete(), 30)
    b = world.join("b")
    assert b.work.seat == "x.seat-1"
    assert gets_all(world, b, after=30)


def test_a_member_whose_seat_was_reset_stays_in_the_table_to_warn_later_newcomers():
    world, _ = cut_off_and(lambda seat: seat.delete())
    world.join("b").stop()
    world.wait()
    assert not world.join("c").shards


def test_a_seat_that_was_made_anew_and_released_does_not_end_its_old_member():
    def remake(seat):
        seat.delete()
        seat.overwrite(released(Record(), wall=0))

    world, _ = cut_off_and(remake)
    assert not world.join("b").shards


def test_the_table_tells_a_newcomer_of_an_emptied_seat():
    world, _ = cut_off_and(lambda seat: seat.overwrite(Record()))
    assert gets_all(world, world.join("b"), after=15)


def test_the_table_tells_a_newcomer_of_an_earlier_term_that_was_put_back():
    world = ScriptedWorld()
    old = world.join("old")
    old.stop()
    world.wait()
    a = world.join("a", 30)
    a.link.cut()
    a.seat.overwrite(a.seat.log[0].record)
    assert gets_all(world, world.join("b"), after=30)


def test_an_older_write_that_is_put_back_on_a_seat_counts_as_a_reset():
    world = ScriptedWorld()
    a, b = world.join("a"), world.join("b", settle=1)
    a.link.cut()
    a.seat.overwrite(a.seat.log[0].record)
    world.wait(5)
    assert not b.shards


def test_a_mistyped_duration_is_not_waited_for_once_an_older_write_is_put_back():
    world, a, b = pair()
    a.link.cut()
    a.seat.edit(duration=10**6)
    world.wait()
    a.seat.overwrite(a.seat.log[0].record)
    assert gets_all(world, b, after=15)


def test_claims_that_an_outside_edit_erased_count_as_a_reset():
    world = ScriptedWorld()
    a, b = world.join("a"), world.join("b", settle=1)
    a.link.cut()
    world.edit(a.seat, seat_note=attrs.evolve(a.seat.record.seat_note, shards=ShardSet(4)))
    world.wait(5)
    assert not b.shards


def test_a_seat_that_changed_unseen_and_is_empty_may_hide_a_claim():
    world, a, b = pair()
    b.stop()
    world.wait()
    a.link.events = LOST
    c = world.join("c")
    c.seat.edit(holder=None, term_annotation=None)
    head = c.seat.head
    a.tell(m.Watched(head.record, head.version, head.name))
    assert a.campaign.overview.seats.reset_ends_at >= world.now + 15


# Shards 8 and 9.


def test_another_count_stands_by_until_most_have_it_and_the_old_work_has_ended():
    world = ScriptedWorld()
    a, b = world.join("a", cleanup=3), world.join("b", count=8)
    assert (a.shards, b.shards) == (ALL, set())
    a.work.split = lambda _: 0
    c = world.join("c", count=8)
    world.wait(2.5)
    assert not b.shards | c.shards
    world.wait(0.5)
    assert b.shards | c.shards == set(range(8))


def test_work_that_outlasts_the_grace_keeps_its_claim_and_is_reported():
    world = ScriptedWorld()
    a = world.join("a", cleanup=30, grace=1)
    a.work.split = lambda _: 0
    b = world.join("b")
    world.wait(20)
    assert a.did(m.UnitsStuck) == [m.UnitsStuck((2, 3))]
    assert world.table.members[0].stuck
    assert not b.shards


def test_stuck_work_keeps_its_count_active():
    world = ScriptedWorld()
    a = world.join("a", cleanup=30, grace=1)
    a.work.split = lambda _: 0
    world.join("b")
    world.wait(2)
    for name in "cde":
        world.join(name, count=8)
    assert a.shards == {0, 1}


def test_work_that_is_always_slow_to_end_calls_off_a_change_of_count_only_once():
    world, a, b = pair(cleanup=1, grace=0)
    for name in "cde":
        world.join(name, count=8)
    world.wait(3)
    since = world.now
    world.wait(5)
    assert nothing_stopped(a, b, since=since)
    assert a.shards | b.shards == ALL


# Shard 10.


def test_at_rest_each_member_sends_one_request_in_each_retry_period():
    world, a, b = pair()
    since = world.now
    world.wait(100)
    assert len(a.did(m.Request, since)) == len(b.did(m.Request, since)) == 50


def test_a_conflict_that_the_watch_does_not_explain_leads_to_a_list():
    world = ScriptedWorld()
    a = world.join("a", settle=1)
    a.link.events = LOST
    world.store.table.edit()
    world.wait(1.5)
    assert world.table.members[0].settled


def test_a_watch_that_misses_the_members_own_renewal_is_replaced_and_followed_by_a_list():
    world, a, _ = pair()
    a.silence_watch()
    world.store.table.delete()
    since = world.now
    world.wait(4.5)
    assert a.did(m.Rewatch, since)
    assert a.did(m.ListLeases, since)


def test_a_newcomer_whose_list_a_restore_has_undone_lists_again():
    world = ScriptedWorld()
    a = world.join("a")
    world.wait(600)  # So that versions take long to catch up.
    a.stop()
    world.wait()
    b = world.start("b")
    world.until(Moment.WRITE_COMMITTED)  # It removes `a`, so no seat is left to expire.
    world.store.restore(len(world.store.log) - 1)
    world.wait(2 * (15 + 2))
    assert b.shards == ALL


def test_a_seat_that_is_silent_for_half_a_duration_leads_to_a_list():
    world, a, b = pair()
    a.link.events = LOST
    b.stop()
    world.wait()
    a.link.heal()
    assert gets_all(world, a, after=7.5)


def test_claims_that_differ_from_the_table_lead_to_a_list():
    world, a, b = pair()
    a.link.events = LOST
    world.edit_table(owners=bytes([1, 1, 0, 0]))
    a.link.heal()
    world.wait(8)
    assert (a.shards, b.shards) == ({2, 3}, {0, 1})


def test_a_member_with_no_shard_that_missed_its_removal_keeps_nobody_listing():
    world = ScriptedWorld()
    a = world.join("a", count=1)
    without_b = world.store.table.record.table
    b = world.join("b", count=1)
    b.link.events = LOST
    world.edit(world.store.table, table=without_b)
    b.link.heal()
    since = world.now
    world.wait(60)
    assert not a.did(m.ListLeases, since)
    a.stop()
    world.wait(1)
    assert b.shards == {0}


def test_a_table_that_cannot_be_read_is_listed_again():
    world = ScriptedWorld()
    world.start("a").table_format = 2  # So that `b` leaves the newer table alone.
    world.wait()
    b, table = world.join("b", settle=20), world.table
    world.edit(world.store.table, table='{"v":2}')
    world.wait()
    b.link.events = LOST
    world.edit(world.store.table, table=table_text(table))
    b.link.heal()
    world.wait(20)
    assert b.shards == {2, 3}


def test_a_member_that_polls_seldom_lists_before_it_takes_another_for_dead():
    world = ScriptedWorld()
    a, b = world.join("a", 15, 10, 4, may_watch=False), world.join("b", 4, 3, 2.4)
    world.wait(120)
    assert not a.did(sm.SeatFenced)
    b.exit()
    world.wait(4 + 4 + 1)  # Its next list, and then the duration.
    assert a.shards == {0, 1, 2, 3}


def test_a_member_that_may_not_watch_lists_in_each_retry_period():
    world = ScriptedWorld()
    a, b = world.join("a", may_watch=False), world.join("b")
    world.wait(2)
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})
