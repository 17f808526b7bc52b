"""The rules of the holder and of the follower."""

from functools import partial

from tests.core import test_format as formats
from tests.core.lease import test_creation as creation
from tests.core.lease import test_follower as follower
from tests.core.lease import test_holder as holder
from tests.simulation.rules.edits import always, becomes, followed_by, never, preceded_by, removed
from tests.simulation.rules.mutant import Mutant

creation_after_a_reset = (
    creation.test_a_creation_that_lands_after_a_deletion_starts_no_term_until_the_wait_is_over
)
NEVER_SAW = "the creator never saw the erased term, so the judge would excuse the overlap"

MUTANTS = [
    Mutant(
        "own-name-confirms-no-write",
        preceded_by(
            "if self.record.spec.holder and seen.spec.holder == self.record.spec.holder:\n"
            "    return True"
        ),
        holder.test_of_two_candidates_with_one_identity_only_one_leads,
    ),
    Mutant(
        "own-name-frees-no-lease",
        becomes(
            "it or (seen := self.view.record)"
            " and seen.spec.holder == self._writes.writer._annotation.holder"
        ),
        holder.test_a_restarted_process_waits_for_a_lease_under_its_own_identity_to_expire,
    ),
    Mutant(
        "conflict-ends-no-term",
        followed_by("self._lose_term(LossReason.OVERWRITTEN)"),
        holder.test_a_renewal_whose_reply_was_lost_counts_once_it_is_read_back,
    ),
    Mutant(
        "superseded-write-starts-no-term",
        preceded_by(
            "if (not is_newer and record and request.purpose is Purpose.ACQUIRE\n"
            "        and isinstance(request, m.Write) and not self._writes.last_acquisition):\n"
            "    write = OwnWrite(request.purpose, record, now, now + 1, now + 2)\n"
            "    self._become_leader(write, record)"
        ),
        holder.test_a_takeover_that_was_seen_superseded_starts_no_term,
    ),
    Mutant(
        "late-acquisition-starts-no-term",
        always,
        holder.test_a_takeover_confirmed_too_late_is_written_again,
    ),
    Mutant(
        "deadline-counts-from-send",
        becomes("it + self._now.time - write.sent"),
        holder.test_a_slow_reply_buys_no_time,
    ),
    Mutant(
        "late-confirmation-revives-no-term",
        becomes("it and not isinstance(event, m.Answered | m.Watched)"),
        holder.test_a_confirmation_after_the_deadline_revives_nothing,
    ),
    Mutant(
        "term-seen-expired-stays-ended",
        never,
        holder.test_a_term_that_a_thread_found_run_out_stays_over,
    ),
    Mutant(
        "deadline-counts-from-first-send",
        removed,
        holder.test_a_copy_that_leaves_its_own_queue_late_moves_no_deadline,
    ),
    Mutant(
        "same-second-moves-no-deadline",
        never,
        holder.test_a_renewal_that_client_go_cannot_see_gains_nothing_by_waiting_in_its_own_queue,
    ),
    Mutant(
        "same-second-moves-no-expiry",
        never,
        holder.test_a_renewal_that_client_go_cannot_see_moves_no_expiry,
    ),
    Mutant(
        "renew-time-always-advances",
        always,
        holder.test_renew_times_go_on_rising_when_the_wall_clock_steps_back,
    ),
    Mutant(
        "deadline-ends-term",
        never,
        holder.test_a_holder_that_is_cut_off_stops_five_seconds_before_its_successor_starts,
    ),
    Mutant(
        "deletion-ends-term", becomes("it and record"), holder.test_a_deletion_ends_the_term_at_once
    ),
    Mutant(
        "changed-spec-ends-term",
        becomes("it and not record"),
        holder.test_another_writers_spec_ends_the_term_at_once,
    ),
    Mutant(
        "edit-of-transitions-ends-no-term",
        becomes("it and self == other"),
        holder.test_a_reset_count_of_transitions_costs_no_term,
    ),
    Mutant(
        "failed-requests-back-off",
        becomes("min(it, now + 0.001)"),
        holder.test_failures_are_retried_with_back_off_and_within_the_deadline,
    ),
    Mutant(
        "queued-request-is-not-sent-twice",
        never,
        holder.test_a_renewal_that_waits_in_its_own_queue_is_not_sent_twice,
    ),
    Mutant(
        "no-release-during-cleanup",
        becomes("(Role.FOLLOWER, it[1])"),
        holder.test_a_stop_renews_through_a_long_cleanup_and_then_releases,
    ),
    Mutant(
        "no-release-while-lost-work-runs",
        becomes("not self.holding and record and self._writes.may_release(record)"),
        holder.test_a_holder_that_lost_its_term_releases_only_when_its_work_has_ended,
    ),
    Mutant(
        "runner-waits-for-work",
        removed,
        holder.test_a_stop_renews_through_a_long_cleanup_and_then_releases,
    ),
    Mutant(
        "write-is-conditional",
        becomes('"1"'),
        formats.test_a_write_keeps_the_format_its_condition_and_all_that_is_not_ours,
        beyond_the_search="The simulated store takes records, and never their form on the wire.",
    ),
    Mutant(
        "no-release-of-other-holder",
        becomes("it or (self.last_acquisition and record and record.spec.holder)"),
        holder.test_a_woken_holder_does_not_release_its_successors_lease,
    ),
    Mutant(
        "no-new-term-while-work-runs",
        becomes("inf if self._stopped else self.acquire_at"),
        holder.test_after_an_outage_the_next_term_starts_just_when_the_work_has_ended,
    ),
    Mutant(
        "older-version-is-ignored",
        becomes("it or version < self.version"),
        follower.test_a_late_event_is_ignored,
    ),
    Mutant(
        "annotation-alone-holds-lease",
        removed,
        follower.test_the_annotation_alone_holds_off_a_newcomer_for_the_holders_duration,
    ),
    Mutant(
        "first-sight-starts-wait",
        becomes("last and it"),
        follower.test_a_follower_with_a_short_duration_never_ousts_a_holder_with_a_long_one,
    ),
    Mutant(
        "each-change-restarts-wait",
        becomes("last and record.spec.holder == last.spec.holder"),
        follower.test_wall_clocks_that_are_hours_apart_do_not_change_the_time_of_a_takeover,
    ),
    Mutant(
        "change-to-empty-lease-starts-wait",
        removed,
        follower.test_a_holder_that_was_missed_and_then_cleared_is_waited_for,
    ),
    Mutant(
        "wait-never-shrinks",
        becomes("{}"),
        follower.test_a_later_holder_with_a_shorter_duration_does_not_cut_a_wait_short,
    ),
    Mutant(
        "reset-keeps-earlier-waits",
        removed,
        follower.test_a_reset_keeps_the_wait_for_an_earlier_holder_with_a_longer_duration,
    ),
    Mutant(
        "wait-uses-duration-of-holder",
        becomes("self._own_duration"),
        follower.test_a_follower_with_a_short_duration_never_ousts_a_holder_with_a_long_one,
    ),
    Mutant(
        "duration-in-annotation-counts",
        always,
        follower.test_the_annotation_alone_holds_off_a_newcomer_for_the_holders_duration,
    ),
    Mutant(
        "duration-in-spec-counts",
        becomes("self.term_annotation.duration or unknown"),
        follower.test_a_go_holders_duration_counts_over_the_annotation_that_it_carries,
    ),
    Mutant(
        "deletion-starts-wait",
        becomes("it and record"),
        follower.test_a_deletion_costs_the_last_holders_duration,
    ),
    Mutant(
        "deletion-as-first-sight-starts-wait",
        removed,
        follower.test_a_deletion_starts_a_wait_even_if_the_lease_was_never_seen,
    ),
    Mutant(
        "wait-after-reset-uses-duration-of-holder",
        becomes("self._waits.add_for_reset(now, self._own_duration)"),
        follower.test_a_deletion_costs_the_last_holders_duration,
    ),
    Mutant("new-uid-starts-wait", removed, follower.test_a_new_uid_counts_as_a_deletion),
    Mutant(
        "lower-version-starts-wait",
        removed,
        follower.test_after_a_restore_the_lower_version_wins_and_costs_a_full_wait,
    ),
    Mutant(
        "lower-version-after-deletion-starts-wait",
        removed,
        follower.test_a_restore_that_follows_a_deletion_starts_a_wait_too,
    ),
    Mutant(
        "emptied-holder-starts-wait",
        always,
        follower.test_a_cleared_go_holder_is_waited_out_whoever_releases,
    ),
    Mutant(
        "shortened-duration-starts-wait",
        becomes("it and not record.is_held"),
        follower.test_a_holder_that_is_edited_away_in_two_steps_is_waited_for,
    ),
    Mutant(
        "reset-keeps-known-duration",
        followed_by("self._wait_for_holder(record, last, now)"),
        follower.test_a_duration_that_an_edit_shortened_is_not_taken_for_the_holders,
    ),
    Mutant(
        "creation-after-reset-starts-no-term",
        never,
        partial(creation_after_a_reset, "a deletion event"),
        beyond_the_search=NEVER_SAW,
    ),
    Mutant(
        "unseen-deletion-starts-wait",
        removed,
        partial(creation_after_a_reset, "a conflict, and then no Lease"),
        beyond_the_search=NEVER_SAW,
    ),
    Mutant(
        "undone-edit-ends-its-wait",
        removed,
        follower.test_a_mistyped_duration_counts_only_until_it_is_put_back,
    ),
    Mutant(
        "annotation-exposes-edited-duration",
        never,
        follower.test_a_process_that_starts_on_a_mistyped_duration_believes_the_annotation,
    ),
    Mutant(
        "holder-may-lengthen-duration",
        removed,
        follower.test_a_long_go_holder_is_waited_for_after_a_deletion,
    ),
    Mutant(
        "longer-duration-in-annotation-is-believed",
        becomes("usual"),
        follower.test_a_deletion_costs_the_last_holders_duration,
    ),
    Mutant(
        "missing-holder-is-no-release",
        becomes("not self.holder"),
        follower.test_an_absent_holder_is_no_release,
    ),
    Mutant(
        "release-has-duration-1",
        removed,
        follower.test_a_cleared_go_holder_is_waited_out_whoever_releases,
    ),
    Mutant(
        "release-has-no-annotation",
        removed,
        follower.test_a_blind_release_frees_nothing_until_the_holder_completes_it,
    ),
    Mutant(
        "release-keeps-wait-after-reset",
        followed_by("self.for_reset = -inf"),
        follower.test_an_emptied_lease_costs_the_last_holders_duration_whoever_releases,
    ),
    Mutant(
        "no-release-of-other-annotation",
        becomes("not record.term_annotation"),
        follower.test_a_blind_release_is_not_completed_by_an_earlier_holder,
    ),
    Mutant(
        "no-release-while-go-holder-may-work",
        always,
        follower.test_an_old_annotation_gives_no_right_to_release_a_go_holder,
    ),
    Mutant(
        "no-takeover-before-expiry",
        preceded_by("duration -= 0.5"),
        follower.test_wall_clocks_that_are_hours_apart_do_not_change_the_time_of_a_takeover,
    ),
    Mutant(
        "takeover-at-expiry",
        preceded_by("duration *= 3"),
        follower.test_wall_clocks_that_are_hours_apart_do_not_change_the_time_of_a_takeover,
    ),
    Mutant(
        "conflict-ends-acquisition",
        followed_by(
            "if pending.purpose is Purpose.ACQUIRE and record:\n"
            "    self.pending = self.writer.acquire(record, None, Instant(now, pending.wall + 1))"
        ),
        follower.test_a_takeover_decided_on_a_free_lease_conflicts_with_whoever_was_faster,
    ),
    Mutant(
        "token-is-version",
        becomes("(record.spec.transitions + 1, it[1])"),
        holder.test_a_hundred_renewals_and_a_handover_are_one_transition,
    ),
]
