"""The rules of schedules. That a record is saved before its run starts is the runtime's to keep."""

from tests.core.schedules import test_plans as cases
from tests.simulation.rules.edits import always, becomes, followed_by, never, removed
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "open-slot-is-tried-again",
        never,
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_aloud,
    ),
    Mutant(
        "each-try-is-counted",
        becomes("attrs.evolve(it, record=record)"),
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_aloud,
    ),
    Mutant(
        "tries-are-bounded",
        becomes("record.attempt - record.spared <= self.attempts"),
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_aloud,
    ),
    Mutant(
        "abandoned-slot-is-logged",
        becomes("Step(it.record)"),
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_aloud,
    ),
    Mutant(
        "finish-closes-slot",
        becomes("attrs.evolve(self, succeeded=now, previous=self.due)"),
        cases.test_a_finished_slot_is_not_run_again_whatever_the_clock_says,
    ),
    Mutant(
        "single-attempt-never-starts-twice",
        removed,
        cases.test_a_voluntary_stop_spares_a_try_unless_one_is_the_most,
    ),
    Mutant(
        "slots-before-latest-are-logged",
        removed,
        cases.test_missed_slots_are_run_or_dropped_aloud,
    ),
    Mutant(
        "skipped-slots-are-logged",
        becomes("Step(it.record)"),
        cases.test_missed_slots_are_run_or_dropped_aloud,
    ),
    Mutant(
        "start-skips-no-later-slot",
        becomes("attrs.evolve(it, record=attrs.evolve(it.record, through=now))"),
        cases.test_missed_slots_are_run_or_dropped_aloud,
    ),
    Mutant(
        "skipped-retry-is-logged",
        becomes("Step(it.record)"),
        cases.test_skip_drops_an_open_slot_whose_retry_is_late,
    ),
    Mutant(
        "start-advances-position",
        becomes("attrs.evolve(it, record=attrs.evolve(it.record, through=record.through))"),
        cases.test_a_finished_slot_is_not_run_again_whatever_the_clock_says,
    ),
    Mutant(
        "slow-clock-repeats-no-slot",
        becomes("it or record.through > now"),
        cases.test_a_finished_slot_is_not_run_again_whatever_the_clock_says,
    ),
    Mutant(
        "unconfirmed-first-save-is-repeated",
        becomes("it and record == unsaved.record"),
        cases.test_with_no_record_a_step_whose_save_failed_is_made_again,
        beyond_the_search="a save fails only after a renew deadline, and would have to land later",
    ),
    Mutant(
        "change-of-timetable-is-logged",
        becomes("Step(it.record)"),
        cases.test_a_changed_one_says_so_and_starts_from_the_later_of_now_and_its_record,
    ),
    Mutant(
        "change-of-timetable-repeats-no-slot",
        becomes("attrs.evolve(it, last=now)"),
        cases.test_a_changed_one_says_so_and_starts_from_the_later_of_now_and_its_record,
    ),
    Mutant(
        "retry-waits-for-pause",
        never,
        cases.test_pauses_are_a_hundredth_and_then_a_tenth_of_the_period_for_any_leader,
    ),
    Mutant(
        "last-try-is-remembered-across-terms",
        followed_by("self.last_try = None"),
        cases.test_a_process_does_not_repeat_a_run_that_it_finished_and_could_not_record,
    ),
    Mutant(
        "finish-counts-after-other-tries",
        becomes("record == last.record"),
        cases.test_a_process_does_not_repeat_a_run_that_it_finished_and_could_not_record,
    ),
    Mutant(
        "finish-closes-only-its-own-slot",
        becomes("record.attempt"),
        cases.test_its_finish_closes_no_other_slot_and_still_counts_as_the_last_success,
    ),
    Mutant(
        "renamed-schedule-keeps-position",
        always,
        cases.test_a_new_name_goes_on_from_the_one_record_that_fits_and_takes_nothing_else,
    ),
    Mutant(
        "rename-follows-latest-name",
        becomes("list(equal)"),
        cases.test_a_second_rename_goes_on_from_the_name_that_got_furthest,
    ),
    Mutant(
        "slot-finished-under-other-name-is-skipped",
        never,
        cases.test_after_a_rollback_and_forth_again_each_name_skips_what_the_other_finished,
    ),
    Mutant(
        "chains-of-renames-are-followed",
        becomes("it[:1]"),
        cases.test_a_second_rename_goes_on_from_the_name_that_got_furthest,
    ),
    Mutant(
        "open-slot-finished-under-other-name-is-skipped",
        never,
        cases.test_a_slot_that_one_name_left_open_is_finished_once,
    ),
    Mutant(
        "single-attempt-holds-across-names",
        never,
        cases.test_but_is_begun_only_once_if_one_try_is_the_most,
    ),
    Mutant(
        "slot-of-last-success-is-kept",
        never,
        cases.test_the_previous_slot_is_the_last_that_succeeded,
    ),
]
