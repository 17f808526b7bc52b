"""A thousand histories, and tests that the checks on them can fail."""

import attrs
import pytest

from tests.simulation.families import DRIFT, FAMILIES, family_of
from tests.simulation.history import History
from tests.simulation.limits import Limit
from tests.simulation.rules.edits import removed
from tests.simulation.rules.mutant import Mutant
from tests.simulation.search import search
from tests.support.paths import CHECKOUT

ENOUGH = 5000  # A search ends at its first failure, most often within a hundred.


@pytest.mark.parametrize("first", range(0, 1000, 500))
def test_no_history_breaks_a_promise(first):
    summary = search(range(first, first + 500))
    if summary.failure:
        pytest.fail(summary.failure.report, pytrace=False)
    assert summary.terms > summary.histories == 500
    assert len(summary.by_family) == len(FAMILIES)


def test_a_seed_always_gives_the_same_history():
    def trace(seed):
        history = History(seed, family_of(seed))
        history.run()
        return history.world.format_trace(lines=10_000)

    assert trace(0) == trace(0) != trace(1)


def test_the_judge_excuses_nothing_in_a_strict_family_of_histories():
    (lenient,) = (family for family in FAMILIES if family.name == "a hidden term")
    assert search(range(20), family=lenient).excused
    assert search(range(20), family=attrs.evolve(lenient, strict=True)).failure


def test_the_judge_excuses_only_by_limits_that_the_manual_states():
    manual = (CHECKOUT / "docs" / "guarantees.md").read_text()
    assert [limit.name for limit in Limit if f"**{limit.heading}.**" not in manual] == []


def test_an_exported_copy_misleads_a_go_follower_as_it_does_one_of_ours():
    summary = search([3063417])  # If the histories change, a soak finds another such seed.
    assert not summary.failure
    assert ("sound claim", Limit.RENEWALS_UNDONE) in summary.skipped


def test_an_overrun_that_the_default_exit_prevents_is_not_excused():
    no_exit = Mutant("overrun-ends-process", removed)
    (lenient,) = (family for family in FAMILIES if family.name == "everything at once")
    with no_exit.applied():
        assert "overruns" in search(range(ENOUGH), family=lenient).failure.report


def test_the_judge_catches_clock_drift_five_percent_past_the_promised_ratio():
    failure = search(range(ENOUGH), family=attrs.evolve(DRIFT, drift_excess=1.05)).failure
    assert failure.check in ("one leader", "sound claim")
