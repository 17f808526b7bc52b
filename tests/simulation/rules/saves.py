"""The rules of saves."""

from tests.core.lease import test_saves as cases
from tests.simulation.rules.edits import becomes, removed
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "conflict-confirms-no-save",
        becomes("it and confirmed_by"),
        cases.test_a_save_that_meets_a_conflict_is_sent_again,
    ),
    Mutant(
        "write-without-value-confirms-no-save",
        becomes("not confirmed_by"),
        cases.test_a_renewal_without_the_value_confirms_no_save,
    ),
    Mutant(
        "unconfirmed-save-is-sent-again",
        removed,
        cases.test_a_save_that_meets_a_conflict_is_sent_again,
    ),
    Mutant(
        "save-keeps-other-keys",
        becomes("{}"),
        cases.test_a_stale_copy_is_not_adopted_even_after_a_removal_from_it,
    ),
    Mutant(
        "saves-leave-gap-for-other-writers",
        becomes("self._retry_at"),
        cases.test_endless_saves_leave_a_gap_for_other_writers,
    ),
    Mutant(
        "follower-adopts-stored-saves",
        becomes("it or not ours"),
        cases.test_the_next_leader_reads_what_was_confirmed,
    ),
    Mutant(
        "no-save-outlives-term",
        becomes("(self._waiting, self._sent, {})"),
        cases.test_a_save_of_a_lost_term_is_not_written_in_a_later_one,
    ),
    Mutant(
        "no-save-outlives-work",
        removed,
        cases.test_a_save_that_waits_when_the_work_ends_is_dropped,
    ),
    Mutant(
        "holder-keeps-own-saves",
        removed,
        cases.test_a_stale_copy_is_not_adopted_even_after_a_removal_from_it,
    ),
    Mutant(
        "renewal-carries-own-saves",
        becomes("self._last_shown | self._sent_as"),
        cases.test_the_next_renewal_writes_over_a_stale_copy,
    ),
    Mutant(
        "release-carries-own-saves",
        becomes("writer.release(record, self._now)"),
        cases.test_a_release_writes_over_a_stale_copy,
    ),
    Mutant(
        "each-save-raises-sequence",
        becomes("max(self.sequence, least_sequence)"),
        cases.test_a_key_that_an_operator_removed_stays_removed,
    ),
    Mutant(
        "holder-adopts-later-copy",
        becomes("ours and shown not in self._sent_as.values()"),
        cases.test_a_key_that_an_operator_removed_stays_removed,
    ),
    Mutant(
        "stale-copy-is-not-adopted",
        becomes("self.sequence >= own.sequence"),
        cases.test_a_stale_copy_is_not_adopted_even_after_a_removal_from_it,
    ),
    Mutant(
        "failed-save-costs-no-term",
        removed,
        cases.test_a_refused_save_raises_at_once_and_costs_no_term,
    ),
    Mutant(
        "unanswered-save-costs-no-term",
        removed,
        cases.test_a_save_that_gets_no_answer_is_given_up_and_costs_no_term,
    ),
    Mutant(
        "failed-save-is-not-confirmed",
        becomes("[m.SaveAnswered(save, None) for save in given_up] + too_large_now"),
        cases.test_a_refused_save_raises_at_once_and_costs_no_term,
    ),
]
