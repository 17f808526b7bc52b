"""Histories of keyed locks."""

import pytest

from tests.simulation.locks.history import FAMILIES, history_of
from tests.simulation.search import run_all


def test_no_history_of_locks_breaks_a_promise():
    histories = [history_of(seed) for seed in range(150)]
    summary = run_all(histories, package=__package__)
    if summary.failure:
        pytest.fail(summary.failure.report, pytrace=False)
    assert len(summary.by_family) == len(FAMILIES)
    notes = [what for history in histories for _, _, what in history.world.trace]
    assert notes.count(("deletes its release",)) >= 50
