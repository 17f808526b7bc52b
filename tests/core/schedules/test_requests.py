"""Requests to a schedule: how a sender queues them, and what the planner makes of them."""

import json

import attrs
import pytest

from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.record import Record, SeatNote, ShardSet, Spec, TermAnnotation
from aioleader._core.saved import Saved, Section, SizeTally
from aioleader._core.schedules.delivery import Delivery, without_requests
from aioleader._core.schedules.planner import Outcome
from aioleader._core.schedules.record import History, ScheduleRecord
from aioleader._core.schedules.requests import Queue, Request
from aioleader._core.schedules.schedule import DropReason, Wait
from aioleader._core.shards.request_lease import RequestLease
from aioleader._core.timing import Timing
from tests.core.schedules.test_plans import FRESH, MINUTE, Leader

LEASE = Record(uid="first")


def delivery(kind, at=10_500, nonce="ours", schedule="bill", **fields):
    return Delivery(Request(nonce=nonce, kind=kind, schedule=schedule, at=at, **fields), "work", 15)


def ask(leader, kind, at=10_500, **fields):
    """Put a request into the leader's queue, as a sender would who sees its records."""
    sender = delivery(kind, at, nonce=str(len(leader.queue)), **fields)
    lease = attrs.evolve(LEASE, requests=Queue().changed(leader.queue).text)
    leader.queue[:] = Queue(sender.next_write(lease, leader.records).requests).requests


def take_during_try(leader):
    leader.save(step := leader.planner.during_try(leader.running, leader.queue))
    leader.running = step.record


def successor(leader, **options):
    new = Leader(leader.records, **options)
    new.queue = leader.queue
    return new


def test_a_triggered_run_starts_at_once_and_moves_no_slot():
    ask(leader := Leader(), "trigger")
    assert leader.run(10_600) == (10_500, 1)
    assert (leader.record.through, leader.record.due, leader.record.attempt) == (10_000, 0, 0)
    assert (leader.start(10_700), leader.run(11_000)) == (Wait(11_000), (11_000, 1))


def test_a_request_that_stays_in_the_queue_takes_effect_once_under_any_leader():
    ask(leader := Leader(), "trigger")
    assert leader.run(10_600) == (10_500, 1)
    assert successor(leader).start(10_700) == leader.start(10_700) == Wait(11_000)


def test_a_request_in_a_save_that_failed_is_kept_even_if_it_leaves_the_queue():
    ask(leader := Leader(), "pause")
    leader.plan(10_600)
    leader.queue.clear()
    assert leader.start(11_000) == Wait(None)


def test_waiting_triggers_merge_unless_they_have_a_due_or_the_run_has_started():
    ask(leader := Leader(every=60), "trigger", 10_100)
    leader.start(10_100)
    for at, due in [(10_200, 0), (10_300, 5000), (10_400, 0), (10_500, 5000)]:
        ask(leader, "trigger", at, due=due)
    take_during_try(leader)
    leader.end(Outcome.FINISHED)
    assert [leader.run(10_600) for _ in range(3)] == [(10_400, 1), (5000, 1), (5000, 1)]
    assert leader.start(10_600) == Wait(MINUTE)


def test_a_triggered_run_has_the_usual_tries_and_its_retry_delay_holds_up_no_slot():
    ask(leader := Leader(every=60, retry_delay=20_000), "trigger", 50_000)
    leader.run(50_000, Outcome.TIMED_OUT)
    assert leader.run(MINUTE) == (MINUTE, 1)
    assert leader.start(MINUTE) == Wait(70_000, for_retry=True)
    assert leader.run(70_000, Outcome.FAILED) == (50_000, 2)
    assert [(each.reason, each.is_triggered) for each in leader.dropped] == [
        (DropReason.ABANDONED, True)
    ]


def test_a_slots_retry_delay_holds_up_no_triggered_run():
    (leader := Leader(every=60, retry_delay=20_000)).run(MINUTE, Outcome.FAILED)
    ask(leader, "trigger", 61_000)
    assert (leader.run(61_000), leader.run(80_000)) == ((61_000, 1), (MINUTE, 2))


def test_slots_and_triggered_runs_alternate_while_both_are_ready():
    leader = Leader()
    for due in (1, 2, 3):
        ask(leader, "trigger", due=due)
    assert [leader.run(12_000)[0] for _ in range(5)] == [1, 11_000, 2, 12_000, 3]


def test_a_process_does_not_repeat_a_triggered_run_that_it_finished_and_could_not_record():
    ask(leader := Leader(), "trigger")
    leader.start(10_600)
    leader.end(Outcome.FINISHED, is_saved=False)
    assert leader.start(10_700) == Wait(11_000)


def test_previous_lets_no_run_cover_a_time_twice():
    def previous(now):
        leader.start(now)
        (run,) = (each for each in leader.record.runs if each.is_under_way)
        leader.end(Outcome.FINISHED)
        return leader.running.previous_for(run)

    (leader := Leader()).run(11_000)
    ask(leader, "trigger", 12_500)
    assert [previous(12_500), previous(12_500), previous(13_000)] == [11_000, 12_000, 12_500]
    ask(leader, "trigger", 13_500, due=5000)
    assert [previous(13_500), previous(14_000)] == [0, 13_000]


def test_a_pause_holds_for_the_next_leader_and_missed_decides_at_the_resume():
    ask(leader := Leader(), "pause")
    assert leader.start(11_000) == Wait(None)
    leader = successor(leader, missed="latest")
    ask(leader, "trigger", 12_500)
    assert (leader.run(12_500), leader.start(13_000)) == ((12_500, 1), Wait(None))
    ask(leader, "resume")
    assert leader.start(13_500) == (13_000, 1)
    assert [(each.first, each.last) for each in leader.dropped] == [(11_000, 12_000)]


def test_a_slots_retry_waits_for_the_end_of_a_pause():
    (leader := Leader()).start(11_000)
    ask(leader, "pause")
    take_during_try(leader)
    leader.end(Outcome.FAILED)
    assert leader.start(15_000) == Wait(None)
    ask(leader, "resume")
    assert leader.start(15_000) == (11_000, 2)


def test_a_cancel_closes_the_run_at_once_and_shows_it_running_until_it_has_ended():
    (leader := Leader()).start(11_000)
    ask(leader, "cancel")
    take_during_try(leader)
    assert (leader.record.runs, leader.record.history.running.started) == ((), 11_000)
    after_crash = Leader(dict(leader.records))
    leader.end(Outcome.CANCELLED, 11_300)
    for each in (leader, after_crash):
        assert each.start(11_500) == Wait(12_000)
        assert (each.record.history.running, each.record.history.last.outcome) == (
            None,
            "cancelled",
        )


def test_a_cancel_gives_up_a_pending_retry():
    (leader := Leader()).run(11_000, Outcome.FAILED)
    ask(leader, "cancel")
    assert leader.start(11_900) == Wait(12_000)
    history = leader.record.history
    assert (history.last.outcome, history.failure.outcome) == ("cancelled", "failed")


def test_a_cancel_that_comes_late_spares_the_next_run():
    (leader := Leader()).start(11_000)
    ask(late := successor(leader), "cancel")
    leader.queue = []
    leader.end(Outcome.FINISHED)
    leader.start(12_000)
    assert leader.planner.during_try(leader.running, late.queue).record.attempt == 1


def test_a_second_cancel_of_a_run_that_is_slow_to_end_spares_the_run_that_waits():
    (leader := Leader()).start(11_000)
    for kind in ("trigger", "cancel", "cancel"):
        ask(leader, kind)
        take_during_try(leader)
    assert len(leader.record.triggered) == 1


def test_a_cancel_keeps_its_run_when_its_write_meets_a_conflict():
    (leader := Leader()).start(11_000)
    (sender := delivery("cancel")).next_write(LEASE, leader.records)
    leader.end(Outcome.FINISHED)
    leader.start(12_000)
    sender.next_write(LEASE, leader.records)
    assert sender.request.due == 11_000


def test_the_history_keeps_the_last_run_and_the_last_failure_for_the_next_leader():
    (leader := Leader(attempts=3)).start(11_000)
    leader.save(leader.planner.try_ended(leader.running, Outcome.FAILED, 11_000, 11_200, "OSError"))
    leader.start(11_900)
    (leader := successor(leader, attempts=3)).start(11_950)
    history = leader.record.history
    assert (history.last.outcome, history.last.attempt, history.failures) == ("interrupted", 2, 1)
    leader.end(Outcome.FINISHED, 11_990)
    history = leader.record.history
    assert (history.last.outcome, history.last.took, history.failures) == ("succeeded", 40, 0)
    assert (history.failure.error, history.failure.replica) == ("OSError", "pod-a")


def test_only_the_last_failure_is_believed_once_a_leader_of_1837843_has_run_a_slot():
    (leader := Leader()).run(11_000, Outcome.FAILED)
    leader.start(11_900)
    moved_on = leader.records["bill"] | {"attempt": 0, "succeeded": 11_950}
    assert ScheduleRecord.decode(moved_on).history == History(failure=leader.record.history.failure)


@pytest.mark.parametrize(("count", "has_history"), [(250, True), (900, False)])
def test_the_records_of_many_schedules_stay_within_what_a_lease_may_hold(count, has_history):
    leader = Leader(also_has=map(str, range(count - 1)))
    leader.run(1_800_000_000_000, Outcome.FAILED)
    leader.start(1_800_000_001_000)
    assert bool(leader.record.history.failure) is has_history
    assert count * len(json.dumps(leader.records, separators=(",", ":"))) < 184 * 1024


def test_a_sender_is_done_only_once_the_record_has_its_id():
    leader, sender = Leader(), delivery("pause")
    lease = sender.next_write(LEASE, leader.records)
    assert (sender.next_write(lease, leader.records), sender.is_recorded) == (None, False)
    assert "It is still queued" in str(sender.timeout_error(None))
    leader.queue = Queue(lease.requests).requests
    leader.start(10_600)
    assert (sender.next_write(lease, leader.records), sender.is_recorded) == (None, True)
    assert Queue(without_requests(lease, [sender.request]).requests).requests == ()


def test_a_request_whose_write_got_no_reply_is_not_queued_again():
    lease = (sender := delivery("trigger")).next_write(LEASE, {})
    sender.may_be_stored = True
    assert sender.next_write(lease, {}) is None


def test_a_request_that_vanishes_with_its_lease_is_neither_repeated_nor_taken_for_recorded():
    for reply_was_lost in (False, True):
        lease = (sender := delivery("trigger")).next_write(LEASE, {})
        sender.may_be_stored = reply_was_lost or bool(sender.next_write(lease, {}))
        with pytest.raises(BackendError, match="removed before a leader confirmed it"):
            sender.next_write(Record(uid="second"), {"bill": FRESH.encode() | {"request": 99_000}})


def test_ids_rise_past_the_queue_and_the_record_whatever_the_senders_clock_says():
    first = delivery("pause", at=90_000, nonce="first")
    emptied = without_requests(first.next_write(LEASE, {}), [first.request])
    for lease, records in [(emptied, {}), (LEASE, {"bill": FRESH.encode() | {"request": 90_000}})]:
        (sender := delivery("resume")).next_write(lease, records)
        assert sender.request.id == 90_001


def test_the_trigger_after_the_hundredth_is_refused_and_a_cancel_is_not():
    (leader := Leader()).start(11_000)
    for due in range(1, 101):
        ask(leader, "trigger", due=due)
        if due == 60:  # Those that the leader has recorded count too.
            take_during_try(leader)
    with pytest.raises(ConfigurationError, match="100 triggered runs are waiting"):
        ask(leader, "trigger")
    for _ in range(28):
        ask(leader, "cancel")
    with pytest.raises(ConfigurationError, match="the queue is full"):
        ask(leader, "cancel")


def test_a_sender_removes_old_requests_only_if_they_are_recorded():
    ask(leader := Leader(), "pause")
    leader.start(10_600)
    ask(leader, "resume")
    ask(leader, "cancel", at=MINUTE)
    assert [each.kind for each in leader.queue] == ["resume", "cancel"]


@pytest.mark.parametrize(
    "text",
    [
        *("", "{", "[]", "[" * 100_000, '{"v":1}', '{"v":1,"requests":7,"pauses":[],"last":-1}'),
        '{"v":1,"requests":[null,{},{"id":1,"nonce":"n","kind":"explode","schedule":"bill","at":1}]}',
        '{"v":1,"requests":[{"id":1,"nonce":"n","kind":"trigger","schedule":"bill","at":1e99}]}',
    ],
    ids=range(8),
)
def test_a_garbled_queue_has_no_requests_and_the_next_sender_replaces_it(text):
    assert (Queue(text).requests, Queue(text).is_garbled) == ((), True)
    queue = Queue(delivery("pause").next_write(attrs.evolve(LEASE, requests=text), {}).requests)
    assert (len(queue.requests), queue.is_garbled) == (1, False)


def test_a_queue_in_a_newer_format_is_left_as_it_is():
    with pytest.raises(BackendError, match="a newer aioleader"):
        delivery("pause").next_write(attrs.evolve(LEASE, requests='{"v":2}'), {})


def test_histories_do_not_count_towards_the_limit_on_new_schedules():
    record = FRESH.encode() | {"history": {"last": "x" * Section.SCHEDULES.size_limit}}
    assert SizeTally(Section.SCHEDULES, Saved().changed([("a", record)])).has_room_for("b", record)


def seat(mask, seen_pause):
    note = SeatNote("t", "now", 1, ShardSet(4, mask), seen_pause=seen_pause)
    return Record(Spec("a", renewed="now"), TermAnnotation("t", holder="a"), seat_note=note)


def test_a_pause_of_shards_is_recorded_once_each_new_member_that_has_shards_has_seen_it():
    lease = (sender := delivery("pause")).next_write_for_all_shards(None, [])
    without_shards, of_1837843 = seat(0, 0), seat(1, None)
    for seen, is_recorded in [(0, False), (sender.request.id, True)]:
        seats = [without_shards, of_1837843, seat(2, seen)]
        assert sender.next_write_for_all_shards(lease, seats) is None
        assert sender.is_recorded is is_recorded


def test_a_member_keeps_a_pause_whose_lease_is_deleted_and_writes_it_back():
    member = RequestLease("work.shard-requests", Timing.checked(15, 10, 2, 20))
    member.see(delivery("pause").next_write_for_all_shards(LEASE, []), 1, now=0)
    assert member.write_back(now=1) == []
    member.see(None, 2, now=1)
    # Another sender is quicker than the member, and makes the Lease anew.
    member.see(delivery("trigger", at=20_000).next_write(Record(uid="second"), {}), 3, now=1)
    writes = member.write_back(now=1)
    assert len(writes) == 1
    queue = Queue(writes[0].record.requests)
    assert (queue.pauses["bill"].since, len(queue.requests)) == (10_500, 1)
    assert member.write_back(now=1.01) == []
