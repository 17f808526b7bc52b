"""Runs many histories, and sums them up."""

import traceback
from collections import Counter

import attrs

from tests.simulation.families import family_of
from tests.simulation.history import History
from tests.simulation.limits import Violation

TRACE_LINES = 40


@attrs.frozen
class Failure:
    seed: int
    family: str
    check: str
    report: str


@attrs.define
class Summary:
    by_family: Counter = attrs.Factory(Counter)
    excused_by_family: Counter = attrs.Factory(Counter)  # Histories with anything excused.
    terms: int = 0
    slowest_recovery: float = 0.0
    excused: Counter = attrs.Factory(Counter)
    skipped: Counter = attrs.Factory(Counter)
    failure: Failure | None = None

    @property
    def histories(self):
        return self.by_family.total()

    def add(self, other):
        self.by_family += other.by_family
        self.excused_by_family += other.excused_by_family
        self.terms += other.terms
        self.slowest_recovery = max(self.slowest_recovery, other.slowest_recovery)
        self.excused += other.excused
        self.skipped += other.skipped
        self.failure = self.failure or other.failure

    def count_excuses(self, family_name, judge):
        self.excused_by_family[family_name] += bool(judge.excused)
        self.excused += judge.excused
        self.skipped += judge.skipped

    def __str__(self):
        skipped = sorted((check, str(limit), n) for (check, limit), n in self.skipped.items())
        return "\n".join(
            [
                f"{self.histories} histories, {self.terms} terms",
                f"The slowest recovery took {self.slowest_recovery:.0%} of the liveness bound.",
                "Histories, and those in which something was excused:",
                *(
                    f"{self.by_family[name]:9} {self.excused_by_family[name]:9}  {name}"
                    for name in self.by_family
                ),
                "Harm that was excused, by the limit in docs/guarantees.md that allows it:",
                *(f"{self.excused[limit]:9}  {limit}" for limit in sorted(self.excused, key=str)),
                "Checks that were skipped, each with the limit that kept it from applying:",
                *(f"{number:9}  {check} ({limit})" for check, limit, number in skipped),
            ]
        )


def search(seeds, trace_lines=TRACE_LINES, family=None):
    """Run one history for each seed, up to the first that fails. Each seed has its `family`."""
    return run_all((History(seed, family or family_of(seed)) for seed in seeds), trace_lines)


def run_all(histories, trace_lines=TRACE_LINES, package=__package__):
    summary = Summary()
    for history in histories:
        name = history.family.name
        summary.by_family[name] += 1
        try:
            history.run()
        except Exception as error:
            summary.failure = failure_of(history, error, trace_lines, package)
            break
        judge = history.world.judge
        terms = sum(true_term.token is not None for true_term in judge.terms.values())
        summary.count_excuses(name, judge)
        summary.add(Summary(terms=terms, slowest_recovery=history.recovery))
    return summary


def failure_of(history, error, trace_lines, package=__package__):
    broken = isinstance(error, Violation)
    cause = str(error) if broken else "".join(traceback.format_exception(error, limit=-3))
    report = (
        f"Seed {history.seed} ({history.family.name}) fails at {history.world.now:.3f}. {cause}\n"
        f"{history.world.format_trace(trace_lines)}\n"
        f"Again: python -m {package} --histories 1 --seed {history.seed} --lines 200"
    )
    return Failure(
        history.seed, history.family.name, error.check if broken else "no exception", report
    )
