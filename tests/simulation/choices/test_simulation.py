"""Histories in which the leader is chosen, and proof that the checks on them have teeth."""

from collections import Counter

import pytest

from tests.simulation.choices.families import FAMILIES, family_of
from tests.simulation.choices.history import ChoiceHistory
from tests.simulation.choices.rules import MUTANTS
from tests.simulation.choices.search import search
from tests.simulation.mutants import story_fails
from tests.simulation.search import run_all

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}
# Only the family that catches these is searched, to save time.
CAUGHT_IN = {
    "choice 3: and the count of transitions": "choices on a sound network",
    "choice 4: also one that is on its way": "a late acceptance",
    "choice 5: a holder names its rank": "a returning favourite",
}
ANY_HARM = ["one leader", "sound claim", "own release", "own write", "its turn"]


def test_no_history_breaks_a_promise():
    happened = Counter()

    def histories():
        for seed in range(250):
            yield (history := ChoiceHistory(seed, family_of(seed)))
            happened.update(history.world.requests.count)

    summary = run_all(histories(), package=__package__)
    if summary.failure:
        pytest.fail(summary.failure.report, pytrace=False)
    assert len(summary.by_family) == len(FAMILIES)
    for kind in ("preemptions", "acceptances", "open acceptances", "withdrawals", "rests"):
        assert happened[kind] >= 10


@pytest.mark.parametrize("rule", BY_RULE)
def test_a_story_fails_without_the_rule(rule):
    assert story_fails(BY_RULE[rule])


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
