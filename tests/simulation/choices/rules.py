"""The marked rules of choosing the leader, each with an edit that takes it out and a test."""

from tests.core.lease import test_choices as cases
from tests.simulation.rules.edits import always, becomes, never, removed
from tests.simulation.rules.mutant import Mutant

MUTANTS = [
    Mutant(
        "each-rank-waits-its-delay",
        becomes("it - steps * self._step"),
        cases.test_the_best_rank_gets_a_released_lease_though_it_hears_of_it_late,
    ),
    Mutant(
        "ineligible-candidate-does-not-acquire",
        never,
        cases.test_an_ineligible_candidate_leaves_the_lease_free_until_its_check_says_yes,
    ),
    Mutant(
        "ineligible-leader-steps-down",
        never,
        cases.test_a_leader_steps_down_at_its_third_failed_check_in_a_row,
    ),
    Mutant(
        "acceptance-is-no-acquisition",
        becomes("it or self.purpose is Purpose.ASK"),
        cases.test_an_acceptance_is_no_acquisition_even_under_the_holders_identity,
    ),
    Mutant(
        "acceptance-starts-no-term",
        becomes(
            "attrs.evolve(it, purpose=Purpose.ACQUIRE, deadline=self._now.time + 9, expiry=inf)"
        ),
        cases.test_an_acceptance_whose_reply_was_lost_is_no_acquisition_when_it_is_read_back,
    ),
    Mutant("only-invitee-accepts", always, cases.test_an_invitee_of_any_rank_follows_at_once),
    Mutant(
        "new-transition-ends-invitation",
        removed,
        cases.test_an_acceptance_delays_nobody_at_a_later_release,
    ),
    Mutant(
        "withdrawal-covers-write-in-flight",
        becomes("it[:1]"),
        cases.test_an_invitation_that_is_still_on_its_way_is_not_yet_withdrawn,
    ),
    Mutant(
        "holder-publishes-rank",
        never,
        cases.test_a_better_rank_takes_the_lease_back_once_after_its_wait,
    ),
    Mutant(
        "preemption-waits",
        becomes("it - after"),
        cases.test_a_favourite_in_a_crash_loop_preempts_nobody,
    ),
]
