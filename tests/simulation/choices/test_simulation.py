"""Histories in which the leader is chosen, and proof that the checks on them have teeth."""

from collections import Counter

import pytest

from tests.simulation.choices.families import FAMILIES, family_of
from tests.simulation.choices.history import ChoiceHistory
from tests.simulation.choices.rules import MUTANTS
from tests.simulation.mutants import story_fails
from tests.simulation.search import run_all

BY_RULE = {mutant.rule: mutant for mutant in MUTANTS}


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
