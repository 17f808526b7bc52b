"""The observers that set the metrics from what an election or a set of shards does."""

import threading
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakSet

from prometheus_client import Gauge

from aioleader._core.errors import BackendError, LossReason
from aioleader._core.messages import BeginUnits
from aioleader._election.candidate import Candidate
from aioleader._features.jobs import Job
from aioleader._features.schedules.job import ScheduledJob
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState
from aioleader.prometheus._dead_workers import dead_workers
from aioleader.prometheus._metrics import OUTCOMES, Metrics, timestamp
from aioleader.shards._replica import Replica

lock = threading.RLock()


class _Recorder(Observer):
    """Records what elections and shards have in common: their Lease's renewals, and their jobs.

    A series exists once `labels` has been called for it. Each counter is made to exist at 0,
    because `increase()` would otherwise miss its first event.
    """

    def __init__(self, metrics: Metrics, participant: Candidate | Replica) -> None:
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
            with lock:  # A scrape may come from another thread, while a recorder is being added.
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
        dead_workers.sweep()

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
        for outcome in OUTCOMES:
            metrics.last_outcome.labels(*labels, outcome).set(outcome == report.last_outcome)
        # These two gauges keep their last known time, so that a schedule whose saved progress is
        # garbled shows as overdue. But `next_run` goes to 0 while the schedule is paused, or once
        # all of this replica's shards have moved away.
        last_success, next_run = (
            metrics.last_success.labels(*labels),
            metrics.next_run.labels(*labels),
        )
        if report.last_success:
            last_success.set(timestamp(report.last_success))
        has_no_shard = isinstance(self, ShardsRecorder) and report.state == "idle"
        if report.next_run or report.paused or has_no_shard:
            next_run.set(timestamp(report.next_run))

    def job_failed(self, name: str) -> None:
        self.metrics.job_failures.labels(self._name, name).inc()

    def runs_dropped(self, name: str, count: int, *, abandoned: bool) -> None:
        counter = self.metrics.abandoned if abandoned else self.metrics.missed
        counter.labels(self._name, name).inc(count)


class ElectionRecorder(_Recorder):
    def __init__(self, metrics: Metrics, candidate: Candidate) -> None:
        self.candidate = candidate
        super().__init__(metrics, candidate)
        self._begun = metrics.begun.labels(self._name)
        self._by_proof = metrics.by_proof.labels(self._name)
        self._ended = {each: metrics.ended.labels(self._name, each.value) for each in LossReason}
        self._store_status = self._summed(metrics.status, lambda each: bool(each.candidate.term))
        self._store_status()

    def began(self, term: TermState) -> None:
        # The last leader may have been a worker that was killed. Its status must not count too.
        dead_workers.sweep(at_once=True)
        self._begun.inc()
        if term.lease.by_proof:
            self._by_proof.inc()
        self._store_status()

    def ended(self, term: TermState, reason: LossReason) -> None:
        self._ended[reason].inc()
        self._store_status()


class ShardsRecorder(_Recorder):
    """The metrics of a `Shards`. They leave out `leader_election_master_status`, which would always
    be 0 and make the alert NoLeader fire."""

    def __init__(self, metrics: Metrics, replica: Replica) -> None:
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
        with lock:
            self._unowned.set(min(each.unowned for each in self._same_name))
        for store in self._stores:
            store()

    def noticed(self, notice: object) -> None:
        if isinstance(notice, BeginUnits):
            # The last owner may have been a worker that was killed. Its shards must not count too.
            dead_workers.sweep(at_once=True)

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if isinstance(term.unit, int):
            self._moves[reason].inc()


def _keys_owned(recorder: ShardsRecorder) -> int:
    return keys.owned_count if (keys := recorder.replica.keys) else 0


def _keys_error(recorder: ShardsRecorder) -> int:
    return keys.source.error is not None if (keys := recorder.replica.keys) else 0
