"""Prometheus metrics of elections and shards."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary, WeakSet

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
    from prometheus_client.multiprocess import mark_process_dead
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"aioleader.prometheus needs the extra 'prometheus', as {error.name} is missing: in a "
        'checkout of aioleader, run pip install ".[prometheus]"',
        name=error.name,
    ) from error

from aioleader._core.errors import BackendError, LossReason
from aioleader._core.messages import BeginUnits
from aioleader._election.election import Election, candidate_of
from aioleader._environment import raw_variable
from aioleader._features.jobs import Job
from aioleader._features.schedules.job import ScheduledJob
from aioleader._runtime.observers import Observer
from aioleader._runtime.process.dead_workers import announce_this_worker, forget_dead_workers
from aioleader._runtime.terms.state import TermState
from aioleader.shards._replica import Replica
from aioleader.shards._shards import Shards, replica_of

__all__ = ["instrument"]


def instrument(election: Election | Shards, registry: CollectorRegistry = REGISTRY) -> None:
    """Export the metrics of `election`, with its Lease's name as the label `name`.

    A registry takes any number of elections. Those of one name share their series, and a second
    call for the same election changes nothing. The registry keeps no election alive.

    Args:
        election: What to measure, from now on. For `Shards`, the label is their name.
        registry: Where the metrics go. Default: prometheus_client's own.
    """
    with _lock:
        if registry not in _metrics:
            _metrics[registry] = _Metrics(registry)
        if isinstance(election, Shards):
            _metrics[registry].shard_series(election.name).add(election)
        else:
            _metrics[registry].series(election.name).add(election)


class _Metrics:
    """The metrics in one registry."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"aioleader_{name}", meaning, ["name", *labels], registry=registry)

        def timestamp(name: str, meaning: str, of_workers: Literal["max", "livemax"]) -> Gauge:
            return Gauge(
                f"aioleader_schedule_{name}_timestamp_seconds",
                meaning,
                ["name", "schedule"],
                registry=registry,
                multiprocess_mode=of_workers,
            )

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
        self.by_proof = counter("takeovers_by_proof", "Terms that began on proof of a death.")
        self.ended = counter("terms_ended", "Terms that ended.", "reason")
        self.failures = counter("renewal_failures", "Requests to renew the Lease that failed.")
        self.overruns = counter("overruns", "Terms whose work still ran when the Lease expired.")
        # Not `job`, which is the label that Prometheus gives each target.
        self.job_failures = counter("job_failures", "Jobs and runs that raised.", "job_name")
        self.missed = counter("schedule_missed_runs", "Slots that were dropped.", "schedule")
        self.abandoned = counter("schedule_abandoned_runs", "Runs out of tries.", "schedule")
        self.last_success = timestamp("last_success", "When a run last succeeded, or 0.", "max")
        # A dead worker's value may come from an older rule, and lie far in the future.
        self.next_run = timestamp("next_run", "The first slot not yet started, or 0.", "livemax")
        self.owned = Gauge(
            "aioleader_shards_owned",
            "Shards that this process owns.",
            ["name"],
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.unowned = Gauge(
            "aioleader_shards_unowned",
            "Shards for which this process knows no owner.",
            ["name"],
            registry=registry,
            # Not the least: a forked child starts each gauge at 0, and a frozen worker keeps its 0.
            multiprocess_mode="livemostrecent",
        )
        self.moves = counter("shard_moves", "Shards that this process gave up or lost.", "reason")
        self._series: dict[str, _Series] = {}
        self._shard_series: dict[str, _ShardSeries] = {}

    def series(self, name: str) -> "_Series":
        if name not in self._series:
            self._series[name] = _Series(self, name)
        return self._series[name]

    def shard_series(self, name: str) -> "_ShardSeries":
        if name not in self._shard_series:
            self._shard_series[name] = _ShardSeries(self, name)
        return self._shard_series[name]


class _LeaseSeries(Observer):
    """The series of one name that an election shares with a seat.

    All counters start at 0, or `increase()` would miss their first event.
    """

    def __init__(self, metrics: _Metrics, name: str) -> None:
        self._metrics, self._name = metrics, name
        self._latency = metrics.latency.labels(name)
        self._failures = metrics.failures.labels(name)
        self._overruns = metrics.overruns.labels(name)

    def renewed(self, latency: float) -> None:
        self._latency.observe(latency)

    def renewal_failed(self, error: BackendError) -> None:
        self._failures.inc()

    def overran(self) -> None:
        self._overruns.inc()

    def stepped(self) -> None:
        _dead_workers.sweep()


class _Series(_LeaseSeries):
    """The series of the elections of one name."""

    def __init__(self, metrics: _Metrics, name: str) -> None:
        super().__init__(metrics, name)
        # The registry lives for ever, and must not keep an election that the program has dropped.
        self._elections: WeakSet[Election] = WeakSet()
        self._status = metrics.status.labels(name)
        self._begun = metrics.begun.labels(name)
        self._by_proof = metrics.by_proof.labels(name)
        self._ended = {reason: metrics.ended.labels(name, reason.value) for reason in LossReason}
        self._status.set_function(self._leads)

    def add(self, election: Election) -> None:
        if election not in self._elections:
            self._elections.add(election)
            candidate = candidate_of(election)
            candidate.observe(self)
            candidate.observe(_JobSeries(self._metrics, election.name, candidate.jobs.by_name))
            self._store_status()

    def began(self, term: TermState) -> None:
        _dead_workers.sweep(at_once=True)  # Or a killed leader and its successor would add up to 2.
        self._begun.inc()
        if term.lease.by_proof:
            self._by_proof.inc()
        self._store_status()

    def ended(self, term: TermState, reason: LossReason) -> None:
        self._ended[reason].inc()
        self._store_status()

    def _leads(self) -> bool:
        with _lock:  # A scrape may come from another thread, while an election is being added.
            elections = list(self._elections)
        return any(election.is_leader for election in elections)

    def _store_status(self) -> None:
        """A scrape calls `_leads`, except in multiprocess mode, where it reads what is stored."""
        self._status.set(self._leads())


class _JobSeries(Observer):
    """The series of one election's jobs. Only the election keeps it, as it keeps the jobs alive."""

    def __init__(self, metrics: _Metrics, name: str, jobs: Mapping[str, Job]) -> None:
        self._metrics, self._name = metrics, name
        for job in list(jobs.values()):
            self.job_changed(job)

    def job_changed(self, job: Job) -> None:
        metrics, labels, report = self._metrics, (self._name, job.name), job.reports.summary()
        metrics.job_failures.labels(*labels)  # This starts a new series at 0.
        if not isinstance(job, ScheduledJob):
            return
        metrics.missed.labels(*labels)
        metrics.abandoned.labels(*labels)
        times = {metrics.last_success: report.last_success, metrics.next_run: report.next_run}
        for gauge, moment in times.items():
            series = gauge.labels(*labels)
            if moment:  # The last known time stays, so that a garbled record shows as overdue.
                series.set(moment.timestamp())

    def job_failed(self, name: str) -> None:
        self._metrics.job_failures.labels(self._name, name).inc()

    def runs_dropped(self, name: str, count: int, *, abandoned: bool) -> None:
        counter = self._metrics.abandoned if abandoned else self._metrics.missed
        counter.labels(self._name, name).inc(count)


class _ShardSeries(_LeaseSeries):
    """The series of the shards of one name. They have no leader's status: it would always be 0."""

    def __init__(self, metrics: _Metrics, name: str) -> None:
        super().__init__(metrics, name)
        self._owned, self._unowned = metrics.owned.labels(name), metrics.unowned.labels(name)
        self._moves = {reason: metrics.moves.labels(name, reason.value) for reason in LossReason}
        # By replica. A scrape's thread cannot work it out, as the loop may be changing the seats.
        self._last_unowned: WeakKeyDictionary[Replica, int] = WeakKeyDictionary()
        self._owned.set_function(self._count_owned)

    def add(self, shards: Shards) -> None:
        replica = replica_of(shards)
        if replica not in self._last_unowned:
            self.store(replica, unowned=shards.count)
            replica.observe(self)
            replica.observe(_AfterEachStep(lambda: self.store(replica, replica.count_unowned())))
            replica.observe(_JobSeries(self._metrics, shards.name, replica.jobs.by_name))

    def store(self, replica: Replica, unowned: int) -> None:
        with _lock:
            self._last_unowned[replica] = unowned
            self._unowned.set(min(self._last_unowned.values()))
            self._owned.set(self._count_owned())  # For multiprocess mode, as with the status.

    def _count_owned(self) -> int:
        with _lock:
            return sum(len(replica.owned()) for replica in self._last_unowned)

    def noticed(self, notice: object) -> None:
        if isinstance(notice, BeginUnits):  # They may be a killed worker's, and count twice.
            _dead_workers.sweep(at_once=True)

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if isinstance(term.unit, int):
            self._moves[reason].inc()


class _AfterEachStep(Observer):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def stepped(self) -> None:
        self._call()


class _DeadWorkers:
    """In multiprocess mode, a worker's gauges count until someone calls `mark_process_dead`.

    uvicorn has no hook for that, so the living workers do it, at most once a second.
    """

    def __init__(self) -> None:
        self._due = -inf

    def sweep(self, *, at_once: bool = False) -> None:
        folder = raw_variable("PROMETHEUS_MULTIPROC_DIR")  # Exactly where prometheus_client writes.
        if folder and os.name == "posix" and (at_once or time.monotonic() >= self._due):
            self._due = time.monotonic() + 1
            with suppress(OSError):  # Metrics must never stop an election.
                announce_this_worker(Path(folder))
                forget_dead_workers(Path(folder), mark_process_dead)


_dead_workers = _DeadWorkers()
_lock = threading.RLock()
_metrics: WeakKeyDictionary[CollectorRegistry, _Metrics] = WeakKeyDictionary()
