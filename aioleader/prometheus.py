"""Prometheus metrics of elections."""

import threading
from weakref import WeakKeyDictionary, WeakSet

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"aioleader.prometheus needs the extra 'prometheus', as {error.name} is missing: in a "
        'checkout of aioleader, run pip install ".[prometheus]"',
        name=error.name,
    ) from error

from aioleader._core.errors import BackendError, LossReason
from aioleader._election import Election, candidate_of
from aioleader._runtime.observers import Observer
from aioleader._runtime.term_state import TermState

__all__ = ["instrument"]


def instrument(election: Election, registry: CollectorRegistry = REGISTRY) -> None:
    """Export the metrics of `election`, with its Lease's name as the label `name`.

    A registry takes any number of elections. Those of one name share their series, and a second
    call for the same election changes nothing. The registry keeps no election alive.

    Args:
        election: What to measure, from now on.
        registry: Where the metrics go. Default: prometheus_client's own.
    """
    with _lock:
        if registry not in _metrics:
            _metrics[registry] = _Metrics(registry)
        _metrics[registry].series(election.name).add(election)


class _Metrics:
    """The metrics in one registry."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"aioleader_{name}", meaning, ["name", *labels], registry=registry)

        self.status = Gauge(
            "leader_election_master_status",
            "1 while this process leads, else 0.",
            ["name"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.latency = Histogram(
            "aioleader_renewal_duration_seconds",
            "Time from the first send of a renewal to its confirmation.",
            ["name"],
            registry=registry,
        )
        self.begun = counter("terms_begun", "Terms that began.")
        self.ended = counter("terms_ended", "Terms that ended.", "reason")
        self.failures = counter("renewal_failures", "Requests to renew the Lease that failed.")
        self.overruns = counter("overruns", "Terms whose work still ran when the Lease expired.")
        self._series: dict[str, _Series] = {}

    def series(self, name: str) -> "_Series":
        if name not in self._series:
            self._series[name] = _Series(self, name)
        return self._series[name]


class _Series(Observer):
    """The series of one name. All start at 0, or `increase()` would miss their first event."""

    def __init__(self, metrics: _Metrics, name: str) -> None:
        # The registry lives for ever, and must not keep an election that the program has dropped.
        self._elections: WeakSet[Election] = WeakSet()
        self._status = metrics.status.labels(name)
        self._latency = metrics.latency.labels(name)
        self._begun = metrics.begun.labels(name)
        self._ended = {reason: metrics.ended.labels(name, reason.value) for reason in LossReason}
        self._failures = metrics.failures.labels(name)
        self._overruns = metrics.overruns.labels(name)
        self._status.set_function(self._leads)

    def add(self, election: Election) -> None:
        if election not in self._elections:
            self._elections.add(election)
            candidate_of(election).observe(self)
            self._store_status()

    def began(self, term: TermState) -> None:
        self._begun.inc()
        self._store_status()

    def ended(self, term: TermState, reason: LossReason) -> None:
        self._ended[reason].inc()
        self._store_status()

    def renewed(self, latency: float) -> None:
        self._latency.observe(latency)

    def renewal_failed(self, error: BackendError) -> None:
        self._failures.inc()

    def overran(self) -> None:
        self._overruns.inc()

    def _leads(self) -> bool:
        with _lock:  # A scrape may come from another thread, while an election is being added.
            elections = list(self._elections)
        return any(election.is_leader for election in elections)

    def _store_status(self) -> None:
        """A scrape calls `_leads`, except in multiprocess mode, where it reads what is stored."""
        self._status.set(self._leads())


_lock = threading.RLock()
_metrics: WeakKeyDictionary[CollectorRegistry, _Metrics] = WeakKeyDictionary()
