"""Leader election for asyncio on Kubernetes Leases."""

from aioleader._core.errors import (
    AioleaderError,
    BackendError,
    ConfigurationError,
    LeadershipLost,
    LossReason,
)
from aioleader._election import Election, leader
from aioleader._runtime.report import Report
from aioleader._runtime.term import Term

__all__ = [
    "AioleaderError",
    "BackendError",
    "ConfigurationError",
    "Election",
    "LeadershipLost",
    "LossReason",
    "Report",
    "Term",
    "leader",
]
