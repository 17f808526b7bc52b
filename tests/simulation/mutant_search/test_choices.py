"""The simulation of choosing the leader notices a rule that is missing."""

import pytest

from tests.simulation.choices.families import family_of
from tests.simulation.choices.rules import MUTANTS
from tests.simulation.choices.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
# Only the family that catches these is searched, to save time.
CAUGHT_IN = {
    "new-transition-ends-invitation": "choices on a sound network",
    "withdrawal-covers-write-in-flight": "a late acceptance",
    "holder-publishes-rank": "a returning favourite",
}
ANY_HARM = ["one leader", "sound claim", "own release", "own write", "its turn"]


@pytest.mark.parametrize(
    ("checks", "rule"),
    [
        (ANY_HARM, "acceptance-is-no-acquisition"),
        (ANY_HARM, "acceptance-starts-no-term"),
        (["its turn"], "each-rank-waits-its-delay"),
        (["its turn"], "new-transition-ends-invitation"),
        (["eligible"], "ineligible-candidate-does-not-acquire"),
        (["steps down"], "ineligible-leader-steps-down"),
        (["invited or better"], "only-invitee-accepts"),
        (["withdrawn"], "withdrawal-covers-write-in-flight"),
        (["one preemption"], "preemption-waits"),
        (["right leader"], "holder-publishes-rank"),
    ],
)
def test_each_check_of_choosing_fails_for_some_mutant(checks, rule):
    seeds = (seed for seed in range(2000) if CAUGHT_IN.get(rule) in (None, family_of(seed).name))
    with BY_RULE[rule].applied():
        failure = search(seeds).failure
    assert failure.check in checks
