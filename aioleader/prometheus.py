"""Prometheus metrics of elections and shards."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from math import inf
from pathlib import Path
from typing import Any, Literal, Self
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
from aioleader._election.candidate import Candidate
from aioleader._election.election import Election, candidate_of
from aioleader._environment import raw_variable
from aioleader._features.jobs import Job
from aioleader._features.reports import JobReport
from aioleader._features.schedules.job import ScheduledJob
from aioleader._runtime.observers import Observer
from aioleader._runtime.process.dead_workers import announce_this_worker, forget_dead_workers
from aioleader._runtime.terms.state import TermState
from aioleader.shards._replica import Replica
from aioleader.shards._shards import Shards, replica_of

__all__ = ["instrument"]

_Mode = Literal["max", "livemax", "livesum", "livemostrecent"]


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
        metrics = _metrics[registry]
        participant = (
            replica_of(election) if isinstance(election, Shards) else candidate_of(election)
        )
        if not any(getattr(each, "metrics", None) is metrics for each in participant.observers):
            recorder = (
                _ShardsRecorder(metrics, participant)
                if isinstance(participant, Replica)
                else _ElectionRecorder(metrics, participant)
            )
            participant.observe(recorder)
            for job in list(participant.jobs.by_name.values()):
                recorder.job_changed(job)


def _timestamp(moment: datetime | None) -> float:
    return moment.timestamp() if moment else 0


_SCHEDULE_GAUGES: list[tuple[str, str, Callable[[JobReport], float]]] = [
    (
        "paused_since_timestamp_seconds",
        "When the schedule was paused, or 0 if it is not.",
        lambda report: _timestamp(report.paused_since),
    ),
    (
        "running_since_timestamp_seconds",
        "When the try in progress began, or 0.",
        lambda report: _timestamp(report.running_since),
    ),
    (
        "last_run_timestamp_seconds",
        "The slot of the last run that was started, or 0.",
        lambda report: _timestamp(report.last_run),
    ),
    (
        "last_duration_seconds",
        "How long the last try took, or 0.",
        lambda report: report.last_duration or 0,
    ),
    (
        "last_failure_timestamp_seconds",
        "When a try last raised or timed out, or 0.",
        lambda report: _timestamp(report.last_failure),
    ),
    (
        "consecutive_failures",
        "Tries that raised or timed out since the last success.",
        lambda report: report.failures,
    ),
]
"""The gauges that only copy a field of a schedule's report: each one's name, meaning and value."""

_OUTCOMES = ("succeeded", "failed", "timed_out", "cancelled", "interrupted")


class _Metrics:
    """The metrics in one registry."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"aioleader_{name}", meaning, ["name", *labels], registry=registry)

        def gauge(name: str, meaning: str, of_workers: _Mode, *labels: str) -> Gauge:
            """`of_workers` is how multiprocess mode combines the values of several workers."""
            return Gauge(
                name, meaning, ["name", *labels], registry=registry, multiprocess_mode=of_workers
            )

        def of_schedule(name: str, meaning: str, of_workers: _Mode = "livemax") -> Gauge:
            return gauge(f"aioleader_schedule_{name}", meaning, of_workers, "schedule")

        self.recorders: defaultdict[tuple[type, str], WeakSet[Any]] = defaultdict(WeakSet)
        """The objects that feed these metrics, by their class and election name. The references are
        weak because a registry lives for ever, and must not keep an election alive that the program
        has dropped."""

        self.latency = Histogram(
            "aioleader_renewal_duration_seconds",
            "Time from the first send of a renewal to its confirmation.",
            ["name"],
            registry=registry,
        )
        self.failures = counter("renewal_failures", "Requests to renew the Lease that failed.")
        self.overruns = counter("overruns", "Terms whose work still ran when the Lease expired.")

        # The label is not `job`, because Prometheus gives that one to each scrape target.
        self.job_failures = counter("job_failures", "Jobs and runs that raised.", "job_name")
        self.missed = counter("schedule_missed_runs", "Slots that were dropped.", "schedule")
        self.abandoned = counter("schedule_abandoned_runs", "Runs out of tries.", "schedule")
        self.last_success = of_schedule(
            "last_success_timestamp_seconds", "When a run last succeeded, or 0.", "max"
        )
        # Only living workers count, as a dead one may have had a timetable with a much later slot.
        self.next_run = of_schedule("next_run_timestamp_seconds", "The next slot to start, or 0.")
        self.of_reports = {
            of_schedule(name, meaning): value_of for name, meaning, value_of in _SCHEDULE_GAUGES
        }
        self.last_outcome = gauge(
            "aioleader_schedule_last_outcome",
            "1 for how the last try ended, and 0 for the other outcomes.",
            "livemax",
            "schedule",
            "outcome",
        )

        self.status = gauge(
            "leader_election_master_status", "1 while this process leads, else 0.", "livesum"
        )
        self.begun = counter("terms_begun", "Terms that began.")
        self.by_proof = counter("takeovers_by_proof", "Terms that fast failover began early.")
        self.ended = counter("terms_ended", "Terms that ended.", "reason")

        self.owned = gauge("aioleader_shards_owned", "Shards that this process owns.", "livesum")
        # The minimum would be wrong: a forked worker starts at 0, and a frozen one keeps its 0.
        self.unowned = gauge(
            "aioleader_shards_unowned", "Shards with no known owner.", "livemostrecent"
        )
        self.moves = counter("shard_moves", "Shards that this process gave up or lost.", "reason")
        self.shards_failing = gauge(
            "aioleader_shards_failing", "Shards of this process on which a job fails.", "livesum"
        )
        self.keys_owned = gauge("aioleader_keys_owned", "Keys that this process owns.", "livesum")
        self.keys_failing = gauge(
            "aioleader_keys_failing", "Keys of this process on which a job fails.", "livesum"
        )
        self.keys_error = gauge(
            "aioleader_keys_refresh_failing", "1 if the last call of keys= failed.", "livesum"
        )


class _Recorder(Observer):
    """Records what elections and shards have in common: their Lease's renewals, and their jobs.

    A series exists once `labels` has been called for it. Each counter is made to exist at 0,
    because `increase()` would otherwise miss its first event.
    """

    def __init__(self, metrics: _Metrics, participant: Candidate | Replica) -> None:
        self.metrics, self._name = metrics, participant.options.name
        self._latency = metrics.latency.labels(self._name)
        self._failures = metrics.failures.labels(self._name)
        self._overruns = metrics.overruns.labels(self._name)
        self._same_name: WeakSet[Any] = metrics.recorders[type(self), self._name]
        """The recorders that share these series, including this one."""
        self._same_name.add(self)

    def _summed(self, gauge: Gauge, value_of: Callable[[Self], int]) -> Callable[[], None]:
        """Make `gauge` show the sum of `value_of` over the recorders of this name.

        A scrape computes that sum, so it is right even while the event loop is blocked. In
        multiprocess mode a scrape can only read a stored value. The returned function stores it.
        """
        series, recorders = gauge.labels(self._name), self._same_name

        def total() -> int:
            with _lock:  # A scrape may come from another thread, while a recorder is being added.
                return sum(map(value_of, recorders))

        series.set_function(total)
        return lambda: series.set(total())

    def renewed(self, latency: float) -> None:
        self._latency.observe(latency)

    def renewal_failed(self, error: BackendError) -> None:
        self._failures.inc()

    def overran(self) -> None:
        self._overruns.inc()

    def stepped(self) -> None:
        _dead_workers.sweep()

    def job_changed(self, job: Job) -> None:
        metrics, labels = self.metrics, (self._name, job.name)
        metrics.job_failures.labels(*labels)
        if not isinstance(job, ScheduledJob):
            return
        metrics.missed.labels(*labels)
        metrics.abandoned.labels(*labels)
        report = job.reports.summary()
        for gauge, value_of in metrics.of_reports.items():
            gauge.labels(*labels).set(value_of(report))
        for outcome in _OUTCOMES:
            metrics.last_outcome.labels(*labels, outcome).set(outcome == report.last_outcome)
        # These two gauges keep their last known time, so that a schedule whose saved progress is
        # garbled shows as overdue. But `next_run` goes to 0 while the schedule is paused, or once
        # all of this replica's shards have moved away.
        last_success, next_run = (
            metrics.last_success.labels(*labels),
            metrics.next_run.labels(*labels),
        )
        if report.last_success:
            last_success.set(_timestamp(report.last_success))
        has_no_shard = isinstance(self, _ShardsRecorder) and report.state == "idle"
        if report.next_run or report.paused or has_no_shard:
            next_run.set(_timestamp(report.next_run))

    def job_failed(self, name: str) -> None:
        self.metrics.job_failures.labels(self._name, name).inc()

    def runs_dropped(self, name: str, count: int, *, abandoned: bool) -> None:
        counter = self.metrics.abandoned if abandoned else self.metrics.missed
        counter.labels(self._name, name).inc(count)


class _ElectionRecorder(_Recorder):
    def __init__(self, metrics: _Metrics, candidate: Candidate) -> None:
        self.candidate = candidate
        super().__init__(metrics, candidate)
        self._begun = metrics.begun.labels(self._name)
        self._by_proof = metrics.by_proof.labels(self._name)
        self._ended = {each: metrics.ended.labels(self._name, each.value) for each in LossReason}
        self._store_status = self._summed(metrics.status, lambda each: bool(each.candidate.term))
        self._store_status()

    def began(self, term: TermState) -> None:
        # The last leader may have been a worker that was killed. Its status must not count too.
        _dead_workers.sweep(at_once=True)
        self._begun.inc()
        if term.lease.by_proof:
            self._by_proof.inc()
        self._store_status()

    def ended(self, term: TermState, reason: LossReason) -> None:
        self._ended[reason].inc()
        self._store_status()


class _ShardsRecorder(_Recorder):
    """The metrics of a `Shards`. They leave out `leader_election_master_status`, which would always
    be 0 and make the alert NoLeader fire."""

    def __init__(self, metrics: _Metrics, replica: Replica) -> None:
        self.replica, self.unowned = replica, replica.shard_options.count
        super().__init__(metrics, replica)
        self._moves = {each: metrics.moves.labels(self._name, each.value) for each in LossReason}
        self._unowned = metrics.unowned.labels(self._name)
        self._stores = [self._summed(metrics.owned, lambda each: len(each.replica.owned()))]
        has_keys = replica.jobs.unit_type is str
        if has_keys:
            self._stores.append(self._summed(metrics.keys_owned, _keys_owned))
            self._stores.append(self._summed(metrics.keys_error, _keys_error))
        failing = metrics.keys_failing if has_keys else metrics.shards_failing
        self._store_failing = self._summed(failing, lambda each: len(each.replica.jobs.failing()))
        self._store()

    def job_changed(self, job: Job) -> None:
        super().job_changed(job)
        self._store_failing()  # Here and not in `stepped`, because it looks at every key.

    def stepped(self) -> None:
        super().stepped()
        # Count here, on the event loop. A scrape's thread could not do it safely, as the loop may
        # be updating who owns which shard.
        self.unowned = self.replica.count_unowned()
        self._store()

    def _store(self) -> None:
        with _lock:
            self._unowned.set(min(each.unowned for each in self._same_name))
        for store in self._stores:
            store()

    def noticed(self, notice: object) -> None:
        if isinstance(notice, BeginUnits):
            # The last owner may have been a worker that was killed. Its shards must not count too.
            _dead_workers.sweep(at_once=True)

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if isinstance(term.unit, int):
            self._moves[reason].inc()


def _keys_owned(recorder: _ShardsRecorder) -> int:
    return keys.owned_count if (keys := recorder.replica.keys) else 0


def _keys_error(recorder: _ShardsRecorder) -> int:
    return keys.source.error is not None if (keys := recorder.replica.keys) else 0


class _DeadWorkers:
    """In multiprocess mode, a worker's gauges count until someone calls `mark_process_dead`.

    uvicorn has no hook for that, so the living workers do it, at most once a second.
    """

    def __init__(self) -> None:
        self._due = -inf

    def sweep(self, *, at_once: bool = False) -> None:
        folder = raw_variable(
            "PROMETHEUS_MULTIPROC_DIR"
        )  # Not stripped, to match prometheus_client.
        if folder and os.name == "posix" and (at_once or time.monotonic() >= self._due):
            self._due = time.monotonic() + 1
            with suppress(OSError):  # Metrics must never stop an election.
                announce_this_worker(Path(folder))
                forget_dead_workers(Path(folder), mark_process_dead)


_dead_workers = _DeadWorkers()
_lock = threading.RLock()
_metrics: WeakKeyDictionary[CollectorRegistry, _Metrics] = WeakKeyDictionary()
