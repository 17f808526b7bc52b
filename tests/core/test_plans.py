"""The rules of schedules, as `Schedule.plan` applies them to a mark."""

import attrs

from aioleader._core.schedule import Dropped, DropReason, Mark, Schedule, Wait
from aioleader._core.timetable import Grid

FRESH = Mark(rule={"every": 1}, through=10_000)


def every_second(missed="latest", attempts=2):
    return Schedule(Grid(1), missed, attempts, too_late=2000)


def test_a_slot_is_opened_when_it_is_due_and_no_sooner():
    assert every_second().plan(FRESH, 10_999) == Wait(11_000)
    step = every_second().plan(FRESH, 11_000)
    assert (step.mark.due, step.mark.attempt, step.dropped) == (11_000, 1, None)


def test_a_finished_slot_is_not_run_again_whatever_the_clock_says():
    finished = every_second().plan(FRESH, 11_000).mark.finished(11_100)
    for now in (5000, 11_000, 11_999):
        assert every_second().plan(finished, now) == Wait(12_000)


def test_an_open_slot_is_tried_again_and_then_abandoned_aloud():
    first = every_second().plan(FRESH, 11_000).mark
    second = every_second().plan(first, 15_000)
    assert second == attrs.evolve(second, mark=attrs.evolve(first, attempt=2), dropped=None)
    last = every_second().plan(second.mark, 15_000)
    assert (last.mark.attempt, last.dropped) == (
        0,
        Dropped(DropReason.ABANDONED, 11_000, 11_000, 1),
    )


def test_a_voluntary_stop_spares_a_try_unless_one_is_the_most():
    for attempts, tries in [(1, 1), (2, 3)]:
        schedule = every_second(attempts=attempts)
        mark, count = schedule.cut_short_by_stop(schedule.plan(FRESH, 11_000).mark), 1
        while (mark := schedule.plan(mark, 11_500).mark).attempt and count < 9:
            count += 1
        assert count == tries


def test_the_tries_that_one_slot_was_spared_are_not_the_next_ones():
    schedule = every_second()
    spared = attrs.evolve(FRESH, due=10_000, attempt=3, spared=1)
    assert spared.finished(10_500).spared == schedule.plan(spared, 10_500).mark.spared == 0


def test_missed_slots_are_run_or_dropped_aloud():
    def plan(missed):
        step = every_second(missed).plan(FRESH, 15_500)
        return step.mark.due, step.mark.through, step.dropped

    assert plan("all") == (11_000, 11_000, None)
    assert plan("latest") == (15_000, 15_000, Dropped(DropReason.MISSED, 11_000, 14_000, 4))
    assert plan("skip") == (0, 13_000, Dropped(DropReason.MISSED, 11_000, 13_000, 3))


def test_a_new_schedule_starts_from_now():
    assert every_second().plan(None, 15_500).mark == attrs.evolve(FRESH, through=15_500)


def test_with_no_mark_a_step_whose_save_failed_is_made_again():
    for mark in (None, FRESH):  # The schedule is new, or a hand has removed its mark since.
        failed = every_second().plan(mark, 11_000)
        assert every_second().plan(None, 15_500, failed) == failed


def test_a_changed_one_says_so_and_starts_from_the_later_of_now_and_its_mark():
    old = attrs.evolve(FRESH, rule={"every": 2})
    for now, start in [(15_500, 15_500), (5000, 10_000)]:
        step = every_second().plan(old, now)
        assert step.mark == attrs.evolve(FRESH, through=start)
        assert step.dropped == Dropped(DropReason.CHANGED, 10_000, start, 0)
