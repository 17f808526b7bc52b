"""The rules of schedules. That a record is saved before its run starts is the runtime's to keep."""

from tests.core.schedules import test_plans as cases
from tests.core.schedules import test_requests as requests
from tests.simulation.rules.edits import always, becomes, followed_by, never, removed
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "open-slot-is-tried-again",
        never,
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_with_a_log_line,
    ),
    Mutant(
        "each-try-is-counted",
        becomes("attrs.evolve(it, record=record)"),
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_with_a_log_line,
    ),
    Mutant(
        "tries-are-bounded",
        becomes("run.attempt - run.spared <= self.attempts"),
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_with_a_log_line,
    ),
    Mutant(
        "abandoned-slot-is-logged",
        becomes("Step(it.record)"),
        cases.test_an_open_slot_is_tried_again_and_then_abandoned_with_a_log_line,
    ),
    Mutant(
        "finish-closes-slot",
        becomes("Step(record.with_success(run, last.ended))"),
        cases.test_a_finished_slot_is_not_run_again_whatever_the_clock_says,
    ),
    Mutant(
        "single-attempt-never-starts-twice",
        removed,
        cases.test_a_try_cut_short_by_a_voluntary_stop_counts_only_with_a_single_attempt,
    ),
    Mutant(
        "slots-before-latest-are-logged",
        removed,
        cases.test_missed_slots_are_run_or_dropped_with_a_log_line,
    ),
    Mutant(
        "skipped-slots-are-logged",
        becomes("Step(it.record)"),
        cases.test_missed_slots_are_run_or_dropped_with_a_log_line,
    ),
    Mutant(
        "start-skips-no-later-slot",
        becomes("attrs.evolve(it, record=attrs.evolve(it.record, through=now))"),
        cases.test_missed_slots_are_run_or_dropped_with_a_log_line,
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
        cases.test_a_changed_timetable_is_logged_and_starts_from_the_later_of_now_and_its_record,
    ),
    Mutant(
        "change-of-timetable-repeats-no-slot",
        becomes("attrs.evolve(it, last=now)"),
        cases.test_a_changed_timetable_is_logged_and_starts_from_the_later_of_now_and_its_record,
    ),
    Mutant(
        "retry-waits-for-pause",
        never,
        cases.test_retry_delays_are_a_hundredth_and_then_a_tenth_of_the_period_for_any_leader,
    ),
    Mutant(
        "last-try-is-remembered-across-terms",
        followed_by("self.last_try = None"),
        cases.test_a_process_does_not_repeat_a_run_that_it_finished_and_could_not_record,
    ),
    Mutant(
        "finish-counts-after-other-tries",
        becomes("it == run"),
        cases.test_a_process_does_not_repeat_a_run_that_it_finished_and_could_not_record,
    ),
    Mutant(
        "finish-closes-only-its-own-slot",
        becomes("record.open_slot"),
        cases.test_a_success_that_is_recorded_late_closes_no_later_slot,
    ),
    Mutant(
        "renamed-schedule-keeps-position",
        always,
        cases.test_a_new_name_takes_over_only_the_position_of_the_old_name,
    ),
    Mutant(
        "rename-follows-latest-name",
        becomes("list(equal)"),
        cases.test_a_second_rename_goes_on_from_the_name_that_got_furthest,
    ),
    Mutant(
        "slot-finished-under-other-name-is-skipped",
        never,
        cases.test_after_a_rename_is_rolled_back_and_redone_each_name_skips_what_the_other_finished,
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
        cases.test_with_a_single_attempt_a_slot_is_begun_under_only_one_name,
    ),
    Mutant(
        "slot-of-last-success-is-kept",
        becomes("0"),
        cases.test_the_previous_slot_is_the_last_that_succeeded,
    ),
    Mutant(
        "request-takes-effect-once",
        always,
        requests.test_a_request_that_stays_in_the_queue_takes_effect_once_under_any_leader,
    ),
    Mutant(
        "request-is-recorded-with-its-effect",
        removed,
        requests.test_a_request_that_stays_in_the_queue_takes_effect_once_under_any_leader,
    ),
    Mutant(
        "request-is-queued-once",
        never,
        requests.test_a_request_whose_write_got_no_reply_is_not_queued_again,
    ),
    Mutant(
        "sender-waits-for-record",
        always,
        requests.test_a_sender_is_done_only_once_the_record_has_its_id,
    ),
    Mutant(
        "request-ids-rise",
        becomes("request.at"),
        requests.test_ids_rise_past_the_queue_and_the_record_whatever_the_senders_clock_says,
    ),
    Mutant(
        "request-of-failed-save-is-kept",
        never,
        requests.test_a_request_in_a_save_that_failed_is_kept_even_if_it_leaves_the_queue,
        beyond_the_search="only for shards, whose queue is in another Lease than the record",
    ),
    Mutant(
        "triggered-run-is-started",
        always,
        requests.test_a_triggered_run_starts_at_once_and_moves_no_slot,
        beyond_the_search="the run still waits in the record when the history ends",
    ),
    Mutant(
        "trigger-merges-only-with-waiting-run",
        becomes("next((run for run in record.triggered if run.merges), None)"),
        requests.test_waiting_triggers_merge_unless_they_have_a_due_or_the_run_has_started,
    ),
    Mutant(
        "pause-starts-no-slot",
        always,
        requests.test_a_pause_holds_for_the_next_leader_and_missed_decides_at_the_resume,
    ),
    Mutant(
        "cancel-names-its-run",
        becomes("run_to_cancel(record)"),
        requests.test_a_cancel_that_comes_late_spares_the_next_run,
    ),
    Mutant(
        "cancel-keeps-its-first-target",
        becomes("request.kind == CANCEL"),
        requests.test_a_cancel_keeps_its_run_when_its_write_meets_a_conflict,
    ),
    Mutant(
        "cancelled-run-gets-no-further-try",
        becomes("attrs.evolve(record, history=history)"),
        requests.test_a_cancel_closes_the_run_at_once_and_shows_it_running_until_it_has_ended,
    ),
    Mutant(
        "pauses-of-shards-are-written-back",
        never,
        requests.test_a_member_keeps_a_pause_whose_lease_is_deleted_and_writes_it_back,
        beyond_the_search="the histories of shards have no operators",
    ),
]
