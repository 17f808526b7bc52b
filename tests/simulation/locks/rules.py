"""The marked rules of locks, each with an edit that takes it out and a story."""

from tests.core import test_lock as stories
from tests.simulation.rules.edits import always, becomes, followed_by, never, removed
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "only-keyed-lease-is-deleted", removed, stories.test_a_lease_without_a_key_is_never_deleted
    ),
    Mutant(
        "only-released-lease-is-deleted",
        removed,
        stories.test_a_holder_that_sees_its_successor_before_it_leaves_deletes_nothing,
    ),
    Mutant(
        "only-keyed-lease-is-freed-by-deletion",
        removed,
        stories.test_without_a_key_even_a_released_lease_is_waited_for_after_its_deletion,
    ),
    Mutant(
        "restore-is-no-ordinary-deletion",
        removed,
        stories.test_a_lower_version_is_waited_for_even_after_a_release,
    ),
    Mutant(
        "deleted-held-lease-starts-wait",
        never,
        stories.test_a_lease_that_was_last_seen_held_is_waited_for_after_its_deletion,
    ),
    Mutant(
        "event-without-release-starts-wait",
        never,
        stories.test_a_deletion_whose_event_shows_a_holder_that_was_missed_starts_a_wait,
    ),
    Mutant(
        "event-ends-wait-for-its-own-lease-only",
        followed_by("self._waits.for_deleted.clear()"),
        stories.test_the_release_of_a_later_lease_ends_no_wait_for_an_earlier_one,
    ),
    Mutant(
        "late-event-keeps-wait-for-new-holder",
        removed,
        stories.test_a_late_deletion_event_ends_no_wait_for_the_holder_of_the_next_lease,
    ),
    Mutant(
        "only-same-version-counts-from-earlier-call",
        becomes("record and record.uid == earlier.uid"),
        stories.test_what_an_earlier_call_saw_counts_for_nothing_if_the_holder_has_renewed,
    ),
    Mutant(
        "wait-after-reset-outlasts-call",
        removed,
        stories.test_a_call_waits_for_the_holder_of_a_lease_that_an_earlier_call_saw_deleted,
    ),
    Mutant(
        "lost-race-is-no-handicap",
        never,
        stories.test_the_delay_after_a_release_does_not_grow_with_the_races_that_were_lost,
    ),
    Mutant(
        "last-holder-lets-waiters-in",
        always,
        stories.test_a_process_that_calls_without_a_break_pauses_now_and_then_for_unseen_waiters,
    ),
]
