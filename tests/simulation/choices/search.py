"""Runs many histories of choosing the leader, and sums them up."""

from tests.simulation.choices.families import family_of
from tests.simulation.choices.history import ChoiceHistory
from tests.simulation.search import TRACE_LINES, run_all


def search(seeds, trace_lines=TRACE_LINES):
    """Run one history for each seed, up to the first that fails."""
    histories = (ChoiceHistory(seed, family_of(seed)) for seed in seeds)
    return run_all(histories, trace_lines, __package__)
