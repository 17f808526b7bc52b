"""The simulation of choosing the leader notices a rule that is missing."""

import pytest

from tests.simulation.choices.families import family_of
from tests.simulation.choices.rules import MUTANTS
from tests.simulation.choices.search import search

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
# Only the family that catches these is searched, to save time.
CAUGHT_IN = {
    "choice 3: and the count of transitions": "choices on a sound network",
    "choice 4: also one that is on its way": "a late acceptance",
    "choice 5: a holder names its rank": "a returning favourite",
}
ANY_HARM = ["one leader", "sound claim", "own release", "own write", "its turn"]


@pytest.mark.parametrize(
    ("checks", "rule"),
    [
        (ANY_HARM, "choice 3: an acceptance is no claim"),
        (ANY_HARM, "choice 3: nor is it taken for an acquisition"),
        (["its turn"], "choice 1: each rank waits its turn"),
        (["its turn"], "choice 3: and the count of transitions"),
        (["eligible"], "choice 2: no try after a no"),
        (["steps down"], "choice 2: a leader steps down"),
        (["invited or better"], "choice 3: only the invitee accepts"),
        (["withdrawn"], "choice 4: also one that is on its way"),
        (["one preemption"], "choice 5: a preemption waits"),
        (["right leader"], "choice 5: a holder names its rank"),
    ],
)
def test_the_search_trips_each_check(checks, rule):
    seeds = (seed for seed in range(2000) if CAUGHT_IN.get(rule) in (None, family_of(seed).name))
    with BY_RULE[rule].applied():
        failure = search(seeds).failure
    assert failure.check in checks
