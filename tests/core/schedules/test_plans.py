"""The rules of schedules, as a `Planner` applies them to the stored records."""

import attrs

from aioleader._core.record import Record, Spec
from aioleader._core.schedules.declared import Declared
from aioleader._core.schedules.planner import Outcome, Planner
from aioleader._core.schedules.record import Run, ScheduleRecord
from aioleader._core.schedules.schedule import Dropped, DropReason, Schedule, Wait
from aioleader._core.schedules.timetable import Grid

FRESH = ScheduleRecord(rule={"every": 1}, through=10_000)
MINUTE = 60_000
OPTIONAL_KEYS = ["retry", "success", "renamed", "request", "paused", "triggered", "history"]


def every_second(missed="latest", attempts=2):
    return Schedule(Grid(1), missed, attempts, too_late=2000)


class Leader:
    """One process with one schedule. It saves each step into `records`, which others may share."""

    def __init__(self, records=None, name="bill", every=1, missed="all", attempts=2, **options):
        self.records = {name: FRESH.encode() | {"every": every}} if records is None else records
        self.name, self.dropped, self.queue = name, [], []
        declared = Declared([name, *options.pop("also_has", ())])
        schedule = Schedule(Grid(every), missed, attempts, too_late=2000, **options)
        self.planner = Planner(schedule, name, declared, "pod-a")

    @property
    def record(self):
        return ScheduleRecord.decode(self.records[self.name])

    def save(self, step):
        self.records[self.name] = step.record.encode()
        self.dropped += [step.dropped] if step.dropped else []
        self.planner.saved()

    def plan(self, now):
        return self.planner.plan(dict(self.records), now, now / 1000, self.queue)

    def start(self, now):
        """Take steps until a try starts, and return its slot and attempt; or else the `Wait`."""
        for _ in range(9):
            if isinstance(step := self.plan(now), Wait):
                return step
            self.save(step)
            if step.starts:
                self.running, self.started = step.record, now
                return step.starts.due, step.starts.attempt
        raise AssertionError("it takes step after step, and neither waits nor runs")

    def end(self, outcome, now=None, *, is_saved=True):
        step = self.planner.try_ended(self.running, outcome, self.started, now or self.started)
        if step and is_saved:
            self.save(step)
        self.planner.begin_term()

    def run(self, now, outcome=Outcome.FINISHED):
        started = self.start(now)
        assert not isinstance(started, Wait)
        self.end(outcome)
        return started


def test_a_slot_is_opened_when_it_is_due_and_no_sooner():
    leader = Leader()
    assert leader.start(10_999) == Wait(11_000)
    assert (leader.start(11_000), leader.dropped) == ((11_000, 1), [])


def test_a_finished_slot_is_not_run_again_whatever_the_clock_says():
    (leader := Leader()).run(11_000)
    for now in (5000, 11_000, 11_999):
        assert Leader(leader.records).start(now) == Wait(12_000)


def test_an_open_slot_is_tried_again_and_then_abandoned_with_a_log_line():
    leader = Leader()
    assert [leader.run(11_000, Outcome.LOST) for _ in range(2)] == [(11_000, 1), (11_000, 2)]
    assert leader.start(11_500) == Wait(12_000)
    assert leader.dropped == [Dropped(DropReason.ABANDONED, 11_000, 11_000, 1)]


def test_a_try_cut_short_by_a_voluntary_stop_counts_only_with_a_single_attempt():
    for attempts, expected in [(1, Wait(12_000)), (2, (11_000, 3))]:
        leader = Leader(attempts=attempts)
        leader.run(11_000, Outcome.STOPPED)
        if attempts > 1:
            leader.run(11_000, Outcome.LOST)
        assert leader.start(11_500) == expected


def test_a_try_that_never_began_does_not_count():
    leader = Leader(attempts=1)
    leader.run(11_000, Outcome.NOT_STARTED)
    assert leader.start(11_500) == (11_000, 2)


def test_a_try_does_not_count_if_the_work_is_cancelled_while_it_is_being_recorded():
    leader = Leader(attempts=1)
    leader.plan(11_000)
    leader.save(leader.planner.last_step())
    assert Leader(leader.records, attempts=1).start(11_500) == (11_000, 2)


def test_a_try_whose_save_failed_but_was_stored_is_counted_only_once():
    leader = Leader(attempts=1)
    leader.records["bill"] = leader.plan(11_000).record.encode()
    assert leader.start(11_500) == (11_000, 1)


def test_a_slots_spared_tries_do_not_carry_over_to_the_next_slot():
    spared = attrs.evolve(FRESH, due=10_000, attempt=3, spared=1)
    assert every_second().plan(spared, 10_500).record.spared == 0


def test_missed_slots_are_run_or_dropped_with_a_log_line():
    def plan(missed):
        step = every_second(missed).plan(FRESH, 15_500)
        return step.record.due, step.record.through, step.dropped

    assert plan("all") == (11_000, 11_000, None)
    assert plan("latest") == (15_000, 15_000, Dropped(DropReason.MISSED, 11_000, 14_000, 4))
    assert plan("skip") == (0, 13_000, Dropped(DropReason.MISSED, 11_000, 13_000, 3))


def test_skip_drops_an_open_slot_whose_retry_is_late():
    leader = Leader(every=60, missed="skip")
    leader.run(MINUTE, Outcome.LOST)
    assert leader.start(MINUTE + 2001) == Wait(2 * MINUTE)
    assert leader.dropped == [Dropped(DropReason.MISSED, MINUTE, MINUTE, 1)]


def test_neither_a_retry_delay_nor_a_long_try_makes_a_slot_late():
    paused = Leader(every=60, missed="skip", retry_delay=30_000)
    paused.run(MINUTE, Outcome.FAILED)
    assert paused.start(MINUTE + 31_000) == (MINUTE, 2)
    crashed = Leader(every=60, missed="skip")
    crashed.start(MINUTE)
    successor = Leader(crashed.records, every=60, missed="skip")
    successor.planner.see(Record(Spec(renewed="1970-01-01T00:01:30Z")), crashed.records, 0)
    successor.planner.begin_term()
    assert successor.start(MINUTE + 31_000) == (MINUTE, 2)


def test_a_record_far_in_the_future_stalls_the_schedule():
    leader = Leader({"bill": {"every": 1, "through": 10 * MINUTE}})
    assert [leader.start(now * MINUTE).is_stalled for now in (7, 9)] == [True, False]


def test_a_new_schedule_starts_from_when_this_replica_first_saw_that_it_has_no_record():
    assert Leader({}).start(15_500) == Wait(16_000)
    follower = Leader({})
    follower.planner.see(None, follower.records, clock=12.5)
    assert follower.start(15_500) == (13_000, 1)


def test_with_no_record_a_step_whose_save_failed_is_made_again():
    new, about_to_be_removed = Leader({}), Leader()
    for leader in (new, about_to_be_removed):
        failed = leader.plan(11_000)
        leader.records.clear()
        assert leader.plan(15_500) == failed


def test_a_changed_timetable_is_logged_and_starts_from_the_later_of_now_and_its_record():
    old = attrs.evolve(FRESH, rule={"every": 2})
    for now, start in [(15_500, 15_500), (5000, 10_000)]:
        step = every_second().plan(old, now)
        assert step.record == attrs.evolve(FRESH, through=start)
        assert step.dropped == Dropped(DropReason.CHANGED, 10_000, start, 0)


def delays_of(leader, now):
    """The times between the tries of one slot that always raises."""
    slot, pauses = leader.run(now, Outcome.FAILED)[0], []
    while leader.record.attempt:
        wait = leader.start(now)
        assert isinstance(wait, Wait)
        pauses.append(wait.until - now)
        now = wait.until
        assert leader.run(now, Outcome.FAILED)[0] == slot
    return pauses


def test_retry_delays_are_a_hundredth_and_then_a_tenth_of_the_period_for_any_leader():
    assert delays_of(Leader(every=600, attempts=4), 10 * MINUTE) == [6000, MINUTE, MINUTE]
    (leader := Leader(every=600)).run(10 * MINUTE, Outcome.FAILED)
    successor = Leader(leader.records, every=600)
    assert successor.start(10 * MINUTE + 5999) == Wait(10 * MINUTE + 6000, for_retry=True)


def test_a_chosen_retry_delay_doubles_until_the_next_slot_brings_one_last_try():
    leader = Leader(every=60, attempts=9, retry_delay=10_000)
    assert delays_of(leader, MINUTE) == [10_000, 20_000, 30_000]


def test_a_slot_that_is_made_up_late_keeps_its_retry_delays():
    assert delays_of(Leader(every=60, attempts=3), 10 * MINUTE) == [600, 6000]


def test_a_retry_delay_is_ignored_once_a_leader_of_1837843_has_tried_again():
    (leader := Leader(every=60, attempts=3, retry_delay=30_000)).run(MINUTE, Outcome.FAILED)
    paused = leader.records["bill"]
    tried_again = Leader({"bill": paused | {"attempt": 2}}, every=60, attempts=3)
    assert tried_again.start(MINUTE + 1) == (MINUTE, 3)
    next_slot = paused | {"through": 2 * MINUTE, "due": 2 * MINUTE}
    assert ScheduleRecord.decode(next_slot).retry is None


def test_a_process_does_not_repeat_a_run_that_it_finished_and_could_not_record():
    for attempts_by_another in (0, 1):
        leader = Leader(attempts=3)
        leader.start(11_000)
        leader.end(Outcome.FINISHED, is_saved=False)
        if attempts_by_another:
            Leader(leader.records, attempts=3).run(11_200, Outcome.LOST)
        assert (leader.start(11_500), leader.record.previous) == (Wait(12_000), 11_000)


def test_a_success_that_is_recorded_late_closes_no_later_slot():
    leader = Leader(attempts=1)
    leader.start(11_000)
    leader.end(Outcome.FINISHED, is_saved=False)
    Leader(leader.records, attempts=1).start(12_000)
    leader.start(12_500)
    assert (leader.record.previous, [each.first for each in leader.dropped]) == (11_000, [12_000])


def test_a_stop_that_is_recorded_late_spares_no_try_of_another_leader():
    leader = Leader()
    leader.start(11_000)
    leader.end(Outcome.STOPPED, is_saved=False)
    assert Leader(leader.records).run(11_200, Outcome.LOST) == (11_000, 2)
    assert leader.start(11_500) == Wait(12_000)


def renamed(**options):
    """The old name has finished the slot 11, and the new one 12 and 13."""
    (old := Leader(name="old", **options)).run(11_000)
    new = Leader(old.records, "new", **options)
    assert [new.run(13_500) for _ in range(2)] == [(12_000, 1), (13_000, 1)]
    return old, new


def test_a_new_name_takes_over_only_the_position_of_the_old_name():
    (old := Leader(name="old")).run(11_000)
    old.start(12_000)
    new = Leader(old.records, "new")
    assert (new.start(14_500), new.record.previous) == ((13_000, 1), 0)
    assert new.dropped == [Dropped(DropReason.LEFT_OPEN, 12_000, 12_000, 0, "old")]


def test_a_rename_is_assumed_only_if_one_undeclared_record_has_the_same_timetable():
    for records, also_has in [
        ({"old": FRESH.encode() | {"every": 2}}, ()),
        ({"old": FRESH.encode(), "older": FRESH.encode()}, ()),
        ({"old": FRESH.encode()}, ["old"]),
    ]:
        assert Leader(records, "new", also_has=also_has).start(14_500) == Wait(15_000)


def test_after_a_rename_is_rolled_back_and_redone_each_name_skips_what_the_other_finished():
    old, new = renamed()
    assert (old.run(14_500), old.running.previous) == ((14_000, 1), 13_000)
    assert old.dropped == [Dropped(DropReason.RENAMED, 12_000, 13_000, 0, "new")]
    assert new.start(14_500) == Wait(15_000)


def test_a_slot_that_a_leader_of_1837843_finished_under_the_other_name_is_skipped():
    old, new = renamed()
    del new.records["new"]["success"]
    assert old.run(14_500) == (14_000, 1)


def test_a_slot_that_one_name_left_open_is_finished_once():
    old, new = renamed()
    new.run(14_000, Outcome.LOST)
    assert old.run(14_500) == (14_000, 1)
    assert new.start(14_500) == Wait(15_000)


def test_with_a_single_attempt_a_slot_is_begun_under_only_one_name():
    old, new = renamed(attempts=1)
    new.run(14_000, Outcome.LOST)
    assert old.start(14_500) == Wait(15_000)


def test_a_second_rename_goes_on_from_the_name_that_got_furthest():
    old, _ = renamed()
    assert Leader(old.records, "newest").run(15_500) == (14_000, 1)
    assert old.start(15_500) == (15_000, 1)


def test_a_new_name_makes_up_no_slot_that_a_leader_left_overdue():
    (old := Leader(name="old")).run(11_000)
    new = Leader(old.records, "new")
    new.planner.see(Record(Spec(renewed="1970-01-01T00:00:14.200000Z")), new.records, clock=14.5)
    assert new.start(14_500) == Wait(15_000)
    assert new.dropped == [Dropped(DropReason.UNUSED, 11_000, 14_500, 0, "old")]
    assert new.run(15_000) == (15_000, 1)
    assert old.start(15_500) == Wait(16_000)


def test_a_schedule_whose_record_was_removed_is_not_taken_for_a_renamed_one():
    _, new = renamed()
    new.planner.see(None, new.records, clock=14)
    del new.records["new"]
    assert new.start(14_500) == Wait(15_000)


def test_the_previous_slot_is_the_last_that_succeeded():
    leader = Leader(attempts=1)
    leader.start(11_000)
    leader.end(Outcome.FINISHED, 12_500)
    leader.run(12_500, Outcome.FAILED)
    leader.start(13_000)
    assert leader.running.previous == 11_000


def test_the_stored_previous_slot_is_ignored_once_a_leader_of_1837843_records_a_success():
    (leader := Leader()).run(11_000)
    moved_on = leader.records["bill"] | {"through": 13_000, "due": 13_000}
    # The slot at 12,000 may have ended at 13,100, and the one at 13,000 then been abandoned.
    assert ScheduleRecord.decode(moved_on | {"succeeded": 13_100}).previous == 0
    assert ScheduleRecord.decode(moved_on | {"succeeded": 12_100}).previous == 0
    moved_on |= {"succeeded": 13_100, "triggeredSuccess": {"due": 11_500, "at": 11_600}}
    assert ScheduleRecord.decode(moved_on).previous_for(Run(due=14_000)) == 0


def test_garbled_optional_keys_of_a_record_are_ignored_and_unknown_ones_are_kept():
    for garbage in (None, -7, [], [7], {}, {"due": "x", "at": -1, "source": 1, "through": 1}):
        stored = FRESH.encode() | dict.fromkeys(OPTIONAL_KEYS, garbage)
        assert ScheduleRecord.decode(stored | {"last": garbage}).encode() == FRESH.encode() | {
            "last": garbage
        }
