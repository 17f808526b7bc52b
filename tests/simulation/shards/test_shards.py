"""A sample of the histories of shards that `nox -s soak` runs, and tests of their checks."""

import attrs
import pytest

from tests.simulation.rules.edits import removed
from tests.simulation.rules.mutant import Mutant
from tests.simulation.shards.families import FAMILIES, family_of
from tests.simulation.shards.history import ShardHistory
from tests.simulation.shards.limits import ShardLimit
from tests.simulation.shards.search import search
from tests.support.paths import CHECKOUT


def test_no_history_of_shards_breaks_a_promise():
    summary = search(range(300))
    if summary.failure:
        pytest.fail(summary.failure.report, pytrace=False)
    assert summary.terms > summary.histories == 300
    assert len(summary.by_family) == len(FAMILIES)


def test_a_seed_always_gives_the_same_history():
    def trace(seed):
        history = ShardHistory(seed, family_of(seed))
        history.run()
        return history.world.format_trace(lines=10_000)

    assert trace(11) == trace(11) != trace(26)


def test_the_judge_excuses_only_by_limits_that_the_manual_states():
    manual = (CHECKOUT / "docs" / "guarantees.md").read_text()
    headings = {str(limit).partition(":")[0] for limit in ShardLimit}
    assert [each for each in headings if f"**{each}.**" not in manual] == []


def test_an_overrun_that_the_default_exit_prevents_is_not_excused():
    no_exit = Mutant("overrun-ends-process", removed)
    (lenient,) = (family for family in FAMILIES if family.name == "everything")
    with no_exit.applied():
        assert search(range(1000), family=lenient).failure.check == "one owner"


def test_the_judge_excuses_nothing_in_a_strict_family_of_histories():
    (lenient,) = (family for family in FAMILIES if family.name == "edits of checkpoints")
    failure = search(range(100), family=attrs.evolve(lenient, strict=True)).failure
    assert failure.check == "confirmed save"
    assert search([failure.seed], family=lenient).excused
