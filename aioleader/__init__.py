"""Leader election for asyncio on Kubernetes Leases."""

from aioleader._background import BackgroundThread
from aioleader._core.errors import (
    AioleaderError,
    BackendError,
    ConfigurationError,
    LeadershipLost,
    LossReason,
)
from aioleader._election.election import Election, leader
from aioleader._features.reports import JobReport, Report
from aioleader._features.schedules.control import ScheduleControl
from aioleader._features.schedules.run import ScheduledRun
from aioleader._runtime.terms.term import Term

__all__ = [
    "AioleaderError",
    "BackendError",
    "BackgroundThread",
    "ConfigurationError",
    "Election",
    "JobReport",
    "LeadershipLost",
    "LossReason",
    "Report",
    "ScheduleControl",
    "ScheduledRun",
    "Term",
    "leader",
]
