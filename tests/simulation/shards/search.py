"""Runs many histories of shards, and sums them up."""

from tests.simulation.search import TRACE_LINES, Summary, failure_of
from tests.simulation.shards.families import family_of
from tests.simulation.shards.history import ShardHistory


def search(seeds, trace_lines=TRACE_LINES, family=None):
    """Run one history for each seed, up to the first that fails."""
    summary = Summary()
    for seed in seeds:
        history = ShardHistory(seed, family or family_of(seed))
        name, judge = history.family.name, history.world.judge
        summary.by_family[name] += 1
        try:
            history.run()
        except Exception as error:
            summary.failure = failure_of(history, error, trace_lines, __package__)
            break
        summary.count_excuses(name, judge)
        summary.add(Summary(terms=judge.terms, slowest_recovery=history.recovery))
    return summary
