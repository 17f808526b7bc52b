"""The state of one job or schedule on each shard or key that it runs for, and their summary."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import attrs

from aioleader._features.reports import JobReport

if TYPE_CHECKING:
    from aioleader._core.messages import Unit

IDLE = JobReport()
STATES_BY_URGENCY = (
    "stalled",
    "failed",
    "restarting",
    "running",
    "waiting",
    "paused",
    "done",
    "idle",
)


class JobReports:
    """One job's reports, by shard or key. Only the event loop writes; any thread may read."""

    def __init__(self) -> None:
        self._by_unit: dict[Unit, JobReport] = {}
        self.failing: dict[Unit, JobReport] = {}
        """The shards or keys whose last try failed. An election's entry is under `None`."""
        # Each health probe asks for the summary, which takes time for each shard or key. So it is
        # cached, with the number of changes that it covers.
        self._changes = 0
        self._summed_up = (0, IDLE)
        self.paused_since: datetime | None = None
        """Set while a schedule is paused on all shards, even if this replica owns none."""

    def of(self, unit: Unit) -> JobReport:
        return self._by_unit.get(unit, IDLE)

    def update(self, unit: Unit, **changes: Any) -> None:
        report = self._by_unit[unit] = attrs.evolve(self.of(unit), **changes)
        if report.failures:
            self.failing[unit] = report
        else:
            self.failing.pop(unit, None)
        self._changes += 1

    def remove(self, unit: Unit) -> bool:
        """Returns whether there was a report for `unit`."""
        self.failing.pop(unit, None)
        was_there = self._by_unit.pop(unit, None) is not None
        self._changes += 1
        return was_there

    def summary(self) -> JobReport:
        """One report for all shards or keys. It shows the worst, so that none can fail unseen."""
        changes, (covered, summary) = self._changes, self._summed_up
        if covered != changes:
            reports = list(self._by_unit.values()) or [IDLE]
            summary = reports[0] if len(reports) == 1 else _sum_up(reports)
            self._summed_up = changes, summary
        if since := self.paused_since:
            return attrs.evolve(summary, paused=True, paused_since=since, next_run=None)
        return summary


def _sum_up(reports: Collection[JobReport]) -> JobReport:
    worst = max(reports, key=lambda each: (each.failures, each.error is not None))
    # Many shards or keys have a run for the same due time. Of the latest runs, show one that did
    # not succeed, or else the slowest.
    ended = max(
        (each for each in reports if each.last_outcome),
        key=lambda each: (each.last_run, each.last_outcome != "succeeded", each.last_duration),
        default=IDLE,
    )
    have_failed = (each for each in reports if each.last_failure)
    failed = max(have_failed, key=attrgetter("last_failure"), default=IDLE)
    return JobReport(
        state=min({each.state for each in reports}, key=STATES_BY_URGENCY.index),
        failures=worst.failures,
        error=worst.error,
        last_run=max(_times(reports, "last_run"), default=None),
        last_success=max(_times(reports, "last_success"), default=None),
        next_run=min(_times(reports, "next_run"), default=None),
        next_retry=min(_times(reports, "next_retry"), default=None),
        running_since=min(_times(reports, "running_since"), default=None),
        last_duration=ended.last_duration,
        last_outcome=ended.last_outcome,
        last_failure=failed.last_failure,
        last_failure_type=failed.last_failure_type,
    )


def _times(reports: Collection[JobReport], field: str) -> list[datetime]:
    return [time for each in reports if (time := getattr(each, field))]
