"""Histories in which the leader is chosen."""

from collections import Counter

import pytest

from tests.simulation.choices.families import FAMILIES, family_of
from tests.simulation.choices.history import ChoiceHistory
from tests.simulation.search import run_all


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
