"""Stories of the table, of fences and wipes, of counts and of lists: shards 5, 6 and 8 to 10."""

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
from tests.simulation.shards.stage import Stage, gets_all, pair

ALL = {0, 1, 2, 3}


def nothing_stopped(*actors, since):
    return not any(each.did(m.EndUnits | m.End, since) for each in actors)


# Shard 5.


def test_a_deleted_table_is_put_back_by_the_lowest_seat_and_work_goes_on():
    stage, a, b = pair()
    table, since = stage.table, stage.now
    stage.store.table.delete()
    stage.wait()
    assert stage.store.table.record
    assert stage.table == table
    assert nothing_stopped(a, b, since=since)
    assert not b.table_writes(since)


def test_an_edit_of_the_table_that_breaks_its_checksum_moves_nothing():
    stage, a, b = pair()
    fields, since = json.loads(stage.store.table.record.table), stage.now
    stage.edit(stage.store.table, table=json.dumps(fields | {"owners": "01010000"}))
    stage.wait()
    assert nothing_stopped(a, b, since=since)
    assert stage.table.owners.hex() == fields["owners"]


def test_an_uneven_table_is_put_back_even_with_a_valid_checksum():
    stage, a, b = pair()
    stage.edit_table(owners=bytes([0, 0, 0, 0xFF]))
    stage.wait()
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})


def upgraded_table(table_format=2):
    """A member of a later version has joined two of this one, and has written its own format."""
    stage, a, b = pair()
    newer = stage.start("newer")
    newer.table_format = table_format
    stage.wait()
    stage.edit(stage.store.table, table='{"v":2}')
    return stage, a, b, newer


def test_a_table_of_a_newer_format_is_left_alone_and_gives_no_shard():
    stage, a, b, _ = upgraded_table()
    stage.wait(60)
    assert stage.store.table.record.table == '{"v":2}'
    assert not a.shards | b.shards


def test_a_newer_table_is_replaced_as_soon_as_the_last_member_that_reads_it_has_left():
    stage, a, b, newer = upgraded_table(table_format=3)
    stage.wait(60)
    newer.stop()
    stage.wait()
    assert (len(a.shards), a.shards | b.shards) == (2, {0, 1, 2, 3})


def test_a_newer_table_is_replaced_once_its_dead_reader_is_fenced():
    stage, a, b, newer = upgraded_table()
    stage.wait(60)
    newer.exit()
    stage.wait(16)
    assert a.shards | b.shards == {0, 1, 2, 3}


def test_a_newer_table_stays_while_a_seat_does_not_say_what_it_claims():
    stage, _, _, newer = upgraded_table(table_format=1)
    stage.wait(10)
    newer.exit()
    stage.edit(newer.seat, seat_note=None)
    stage.wait(10)
    assert stage.store.table.record.table == '{"v":2}'


def test_a_newcomer_waits_a_duration_for_the_deleted_seats_that_a_newer_table_may_name():
    stage = Stage()
    unseen = stage.join("unseen")
    unseen.link.cut()
    unseen.seat.delete()
    stage.edit(stage.store.table, table='{"v":2}')
    assert gets_all(stage, stage.join("a"), after=15)


def test_a_member_puts_the_table_back_while_its_lost_work_still_cleans_up():
    stage = Stage()
    a = stage.join("a", cleanup=3)
    a.work.split = lambda _: 0
    stage.delete_all()
    stage.wait()
    newcomer = stage.join("newcomer")
    stage.wait(12)
    assert not newcomer.shards
    stage.wait(4)
    assert len(newcomer.shards) == 2


def test_writes_of_the_table_that_are_refused_back_off():
    stage, a, _ = pair()
    stage.store.table.write = lambda *_: BackendError("denied by a webhook", status=400)
    since = stage.now
    stage.store.table.delete()
    stage.wait(4)
    assert len(a.table_writes(since)) < 15


def ghost_in_the_table(token):
    """As after a restore: a table that names a term which the store knows nothing of."""
    stage, a, b = pair()
    table = stage.table
    b.stop()
    stage.wait()
    ghost = attrs.evolve(table.members[1], token=token(stage.store.version))
    stage.edit_table(members={**table.members, 1: ghost}, owners=table.owners)
    stage.wait(20)
    return a


def test_a_member_with_a_token_from_the_future_is_struck():
    assert ghost_in_the_table(lambda version: version + 10_000).shards == ALL


def test_a_member_whose_seat_is_older_than_its_token_counts_as_wiped():
    stage, a, b = pair()
    b.exit()
    b.seat.overwrite(released(b.seat.record, b.wall))
    table, since = stage.table, stage.now
    stage.wait()
    ghost = attrs.evolve(table.members[1], token=stage.store.version)
    stage.edit_table(members={**table.members, 1: ghost}, owners=table.owners)
    stage.wait(14)
    assert a.shards == {0, 1}
    stage.wait(12)
    assert a.shards == ALL
    assert len(a.table_writes(since)) == 2


def test_a_member_whose_own_token_is_from_the_future_does_not_spin():
    stage = Stage()
    stage.join("a")
    b, since = stage.join("b", settle=60), stage.now
    stage.store.restore(100)
    b.campaign.overview.doubt()
    b.tick()
    stage.wait(1)
    assert len(b.table_writes(since)) < 10


# Shard 6.


def test_a_silent_member_is_fenced_after_its_duration_and_then_struck():
    stage, a, b = pair()
    a.link.cut()
    assert gets_all(stage, b, after=15)
    assert a.seat.record.is_release
    assert list(stage.table.members) == [1]


def test_claims_stand_until_the_fence_has_landed_however_old_they_look():
    stage, a, b = pair()
    a.lists_lost_until, a.link.events = 60, LOST
    stage.edit_table(members={1: stage.table.members[1]}, owners=bytes([1]) * 4)
    stage.wait()
    b.lists_lost_until, b.link.events = 60, LOST
    stage.wait(20)
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})


def test_proof_of_death_lets_whoever_has_it_fence_at_once():
    stage = Stage()
    a = stage.start("a")
    a.tell(m.OwnProcess(ProcessId("a")))
    stage.wait()
    b, c = stage.join("b"), stage.join("c", 150)  # Its turn would take more than a moment.
    a.exit()
    c.hear_of_death(ProcessId("a"))
    stage.wait()
    assert b.shards | c.shards == ALL


def test_a_process_does_not_fence_its_own_seat_while_its_lost_work_runs():
    stage = Stage()
    a = stage.join("a", cleanup=30)
    a.work.split, a.work.overrun.exit_on = lambda _: 0, "never"
    a.freeze(11)
    stage.wait(30)
    assert a.seat.record.is_held


def cut_off_and(edit, *timings):
    """`a` has all shards, and does not notice what `edit` does to its seat."""
    stage = Stage()
    a = stage.join("a", *timings)
    a.link.cut()
    edit(a.seat)
    return stage, a


def test_after_all_leases_are_deleted_those_who_saw_them_wait_a_duration():
    stage, a, b = pair()
    a.link.cut()
    for lease in stage.store.existing:
        lease.delete()
    assert gets_all(stage, b, after=15)


def test_the_table_tells_a_newcomer_how_long_to_wait_for_a_deleted_seat():
    stage, _ = cut_off_and(lambda seat: seat.delete(), 30)
    b = stage.join("b")
    assert b.work.seat == "x.seat-1"
    assert gets_all(stage, b, after=30)


def test_a_wiped_member_stays_in_the_table_to_warn_later_newcomers():
    stage, _ = cut_off_and(lambda seat: seat.delete())
    stage.join("b").stop()
    stage.wait()
    assert not stage.join("c").shards


def test_a_seat_that_was_made_anew_and_released_does_not_end_its_old_member():
    def remake(seat):
        seat.delete()
        seat.overwrite(released(Record(), wall=0))

    stage, _ = cut_off_and(remake)
    assert not stage.join("b").shards


def test_the_table_tells_a_newcomer_of_an_emptied_seat():
    stage, _ = cut_off_and(lambda seat: seat.overwrite(Record()))
    assert gets_all(stage, stage.join("b"), after=15)


def test_the_table_tells_a_newcomer_of_an_earlier_term_that_was_put_back():
    stage = Stage()
    old = stage.join("old")
    old.stop()
    stage.wait()
    a = stage.join("a", 30)
    a.link.cut()
    a.seat.overwrite(a.seat.log[0].record)
    assert gets_all(stage, stage.join("b"), after=30)


def test_an_older_write_that_is_put_back_is_a_wipe():
    stage = Stage()
    a, b = stage.join("a"), stage.join("b", settle=1)
    a.link.cut()
    a.seat.overwrite(a.seat.log[0].record)
    stage.wait(5)
    assert not b.shards


def test_a_mistyped_duration_is_not_waited_for_once_an_older_write_is_put_back():
    stage, a, b = pair()
    a.link.cut()
    a.seat.edit(duration=10**6)
    stage.wait()
    a.seat.overwrite(a.seat.log[0].record)
    assert gets_all(stage, b, after=15)


def test_claims_that_a_hand_erased_are_a_wipe():
    stage = Stage()
    a, b = stage.join("a"), stage.join("b", settle=1)
    a.link.cut()
    stage.edit(a.seat, seat_note=attrs.evolve(a.seat.record.seat_note, shards=ShardSet(4)))
    stage.wait(5)
    assert not b.shards


def test_a_seat_that_changed_unseen_and_is_empty_may_hide_a_claim():
    stage, a, b = pair()
    b.stop()
    stage.wait()
    a.link.events = LOST
    c = stage.join("c")
    c.seat.edit(holder=None, term_annotation=None)
    head = c.seat.head
    a.tell(m.Watched(head.record, head.version, head.name))
    assert a.campaign.overview.seats.reset_ends_at >= stage.now + 15


# Shards 8 and 9.


def test_another_count_stands_by_until_most_have_it_and_the_old_work_has_ended():
    stage = Stage()
    a, b = stage.join("a", cleanup=3), stage.join("b", count=8)
    assert (a.shards, b.shards) == (ALL, set())
    a.work.split = lambda _: 0
    c = stage.join("c", count=8)
    stage.wait(2.5)
    assert not b.shards | c.shards
    stage.wait(0.5)
    assert b.shards | c.shards == set(range(8))


def test_work_that_outlasts_the_grace_keeps_its_claim_and_is_reported():
    stage = Stage()
    a = stage.join("a", cleanup=30, grace=1)
    a.work.split = lambda _: 0
    b = stage.join("b")
    stage.wait(20)
    assert a.did(m.UnitsStuck) == [m.UnitsStuck((2, 3))]
    assert stage.table.members[0].stuck
    assert not b.shards


def test_stuck_work_keeps_its_count_active():
    stage = Stage()
    a = stage.join("a", cleanup=30, grace=1)
    a.work.split = lambda _: 0
    stage.join("b")
    stage.wait(2)
    for name in "cde":
        stage.join(name, count=8)
    assert a.shards == {0, 1}


def test_work_that_is_always_slow_to_end_calls_off_a_change_of_count_only_once():
    stage, a, b = pair(cleanup=1, grace=0)
    for name in "cde":
        stage.join(name, count=8)
    stage.wait(3)
    since = stage.now
    stage.wait(5)
    assert nothing_stopped(a, b, since=since)
    assert a.shards | b.shards == ALL


# Shard 10.


def test_at_rest_each_member_sends_one_request_in_each_retry_period():
    stage, a, b = pair()
    since = stage.now
    stage.wait(100)
    assert len(a.did(m.Request, since)) == len(b.did(m.Request, since)) == 50


def test_a_conflict_that_the_watch_does_not_explain_leads_to_a_list():
    stage = Stage()
    a = stage.join("a", settle=1)
    a.link.events = LOST
    stage.store.table.edit()
    stage.wait(1.5)
    assert stage.table.members[0].settled


def test_a_watch_that_misses_the_own_renewal_is_replaced_and_made_up_for():
    stage, a, _ = pair()
    a.silence_watch()
    stage.store.table.delete()
    since = stage.now
    stage.wait(4.5)
    assert a.did(m.Rewatch, since)
    assert a.did(m.ListLeases, since)


def test_a_newcomer_whose_list_a_restore_has_undone_lists_again():
    stage = Stage()
    a = stage.join("a")
    stage.wait(600)  # So that versions take long to catch up.
    a.stop()
    stage.wait()
    b = stage.start("b")
    stage.until(Moment.WRITE_COMMITTED)  # It strikes `a`, so nobody is left to fall silent.
    stage.store.restore(len(stage.store.log) - 1)
    stage.wait(2 * (15 + 2))
    assert b.shards == ALL


def test_a_seat_that_is_silent_for_half_a_duration_leads_to_a_list():
    stage, a, b = pair()
    a.link.events = LOST
    b.stop()
    stage.wait()
    a.link.heal()
    assert gets_all(stage, a, after=7.5)


def test_claims_that_differ_from_the_table_lead_to_a_list():
    stage, a, b = pair()
    a.link.events = LOST
    stage.edit_table(owners=bytes([1, 1, 0, 0]))
    a.link.heal()
    stage.wait(8)
    assert (a.shards, b.shards) == ({2, 3}, {0, 1})


def test_a_member_with_no_shard_that_missed_its_removal_keeps_nobody_listing():
    stage = Stage()
    a = stage.join("a", count=1)
    without_b = stage.store.table.record.table
    b = stage.join("b", count=1)
    b.link.events = LOST
    stage.edit(stage.store.table, table=without_b)
    b.link.heal()
    since = stage.now
    stage.wait(60)
    assert not a.did(m.ListLeases, since)
    a.stop()
    stage.wait(1)
    assert b.shards == {0}


def test_a_table_that_cannot_be_read_is_looked_at_again():
    stage = Stage()
    stage.start("a").table_format = 2  # So that `b` leaves the newer table alone.
    stage.wait()
    b, table = stage.join("b", settle=20), stage.table
    stage.edit(stage.store.table, table='{"v":2}')
    stage.wait()
    b.link.events = LOST
    stage.edit(stage.store.table, table=table_text(table))
    b.link.heal()
    stage.wait(20)
    assert b.shards == {2, 3}


def test_a_member_that_polls_seldom_lists_before_it_takes_another_for_dead():
    stage = Stage()
    a, b = stage.join("a", 15, 10, 4, may_watch=False), stage.join("b", 4, 3, 2.4)
    stage.wait(120)
    assert not a.did(sm.SeatFenced)
    b.exit()
    stage.wait(4 + 4 + 1)  # Its next list, and then the duration.
    assert a.shards == {0, 1, 2, 3}


def test_a_member_that_may_not_watch_lists_in_each_retry_period():
    stage = Stage()
    a, b = stage.join("a", may_watch=False), stage.join("b")
    stage.wait(2)
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})
