"""The state of one job or schedule on each unit that it runs for, and their summary."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import TYPE_CHECKING, Any

import attrs

from aioleader._features.reports import JobReport

if TYPE_CHECKING:
    from aioleader._core.messages import Unit

IDLE = JobReport()
STATES_BY_URGENCY = ("stalled", "failed", "restarting", "running", "waiting", "done", "idle")


class JobReports:
    """Only the event loop changes it. Any thread may read it."""

    def __init__(self) -> None:
        self.by_unit: dict[Unit, JobReport] = {}

    def of(self, unit: Unit) -> JobReport:
        return self.by_unit.get(unit, IDLE)

    def update(self, unit: Unit, **changes: Any) -> None:
        self.by_unit[unit] = attrs.evolve(self.of(unit), **changes)

    def summary(self) -> JobReport:
        """One report for all units. It shows the worst of them, so that none can fail unseen."""
        reports = list(self.by_unit.values())
        if len(reports) <= 1:
            return reports[0] if reports else IDLE
        worst = max(reports, key=lambda each: (each.failures, each.error is not None))
        return JobReport(
            state=min({each.state for each in reports}, key=STATES_BY_URGENCY.index),
            failures=worst.failures,
            error=worst.error,
            last_run=max(_times(reports, "last_run"), default=None),
            last_success=max(_times(reports, "last_success"), default=None),
            next_run=min(_times(reports, "next_run"), default=None),
            next_retry=min(_times(reports, "next_retry"), default=None),
        )


def _times(reports: Collection[JobReport], field: str) -> list[datetime]:
    return [time for each in reports if (time := getattr(each, field))]
