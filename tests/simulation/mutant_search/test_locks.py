"""The simulation of locks notices each condition of the deletion rule that is missing."""

import pytest

from tests.simulation.locks.history import search
from tests.simulation.locks.rules import MUTANTS
from tests.simulation.rules.edits import becomes
from tests.simulation.rules.mutant import Mutant

# The stores keep this condition, and tests/backends/test_contract.py checks that they do.
UNCONDITIONAL = Mutant("deletion-is-conditional", becomes("not stored"))


@pytest.mark.parametrize(
    "mutant",
    [UNCONDITIONAL, *(each for each in MUTANTS if each.safety)],
    ids=lambda each: each.rule,
)
def test_the_search_of_locks_misses_no_rule_of_safety(mutant):
    with mutant.applied():
        failure = search(range(10_000)).failure
    assert failure.check in ("one leader", "sound claim", "harmless deletion")
    assert not search([failure.seed]).failure, "that history fails with the rule too"
