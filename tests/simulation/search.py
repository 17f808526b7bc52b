"""Runs many histories, and sums them up."""

import traceback
from collections import Counter

import attrs

from tests.simulation.history import History
from tests.simulation.judge import Limit, Violation

TRACE_LINES = 40


@attrs.frozen
class Failure:
    seed: int
    check: str
    report: str


@attrs.define
class Summary:
    histories: int = 0
    terms: int = 0
    slowest_recovery: float = 0.0
    excused: Counter = attrs.Factory(Counter)
    failure: Failure | None = None

    def add(self, other):
        self.histories += other.histories
        self.terms += other.terms
        self.slowest_recovery = max(self.slowest_recovery, other.slowest_recovery)
        self.excused += other.excused
        self.failure = self.failure or other.failure

    def __str__(self):
        return "\n".join(
            [
                f"{self.histories} histories, {self.terms} terms",
                f"The slowest recovery took {self.slowest_recovery:.0%} of the liveness bound.",
                "Overlaps and falling tokens within the limits of a lease:",
                *(f"{self.excused[limit]:9}  {limit}" for limit in Limit),
            ]
        )


def search(seeds, trace_lines=TRACE_LINES):
    """Run one history for each seed, up to the first that fails."""
    summary = Summary()
    for seed in seeds:
        history = History(seed)
        summary.histories += 1
        try:
            history.run()
        except Exception as error:
            summary.failure = _failure(history, error, trace_lines)
            break
        judge = history.world.judge
        terms = sum(tenure.token is not None for tenure in judge.terms.values())
        summary.add(Summary(0, terms, history.recovery, judge.excused))
    return summary


def _failure(history, error, trace_lines):
    broken = isinstance(error, Violation)
    cause = str(error) if broken else "".join(traceback.format_exception(error, limit=-3))
    report = (
        f"Seed {history.seed} fails at {history.world.now:.3f}. {cause}\n"
        f"{history.world.story(trace_lines)}\n"
        f"Again: python -m tests.simulation --histories 1 --seed {history.seed} --lines 200"
    )
    return Failure(history.seed, error.check if broken else "no exception", report)
