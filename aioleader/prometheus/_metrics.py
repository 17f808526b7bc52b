"""The name, meaning and labels of each metric."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal
from weakref import WeakSet

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from aioleader._features.reports import JobReport

_Mode = Literal["max", "livemax", "livesum", "livemostrecent"]


def timestamp(moment: datetime | None) -> float:
    return moment.timestamp() if moment else 0


_SCHEDULE_GAUGES: list[tuple[str, str, Callable[[JobReport], float]]] = [
    (
        "paused_since_timestamp_seconds",
        "When the schedule was paused, or 0 if it is not.",
        lambda report: timestamp(report.paused_since),
    ),
    (
        "running_since_timestamp_seconds",
        "When the try in progress began, or 0.",
        lambda report: timestamp(report.running_since),
    ),
    (
        "last_run_timestamp_seconds",
        "The slot of the last run that was started, or 0.",
        lambda report: timestamp(report.last_run),
    ),
    (
        "last_duration_seconds",
        "How long the last try took, or 0.",
        lambda report: report.last_duration or 0,
    ),
    (
        "last_failure_timestamp_seconds",
        "When a try last raised or timed out, or 0.",
        lambda report: timestamp(report.last_failure),
    ),
    (
        "consecutive_failures",
        "Tries that raised or timed out since the last success.",
        lambda report: report.failures,
    ),
]
"""The gauges that only copy a field of a schedule's report: each one's name, meaning and value."""

OUTCOMES = ("succeeded", "failed", "timed_out", "cancelled", "interrupted")


class Metrics:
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
