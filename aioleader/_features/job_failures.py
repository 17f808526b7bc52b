"""Logs the failures of jobs. One job may fail on thousands of shards or keys at once."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

import attrs

from aioleader._core.units import describe_units
from aioleader._log import log

if TYPE_CHECKING:
    from aioleader._core.messages import Unit
    from aioleader._features.jobs import Job

SUMMARY_PERIOD = 60.0


@attrs.define
class _Repeats:
    """The failures of one job, with one type of exception, since its last traceback."""

    timer: asyncio.TimerHandle
    count: int = 0
    units: set[Unit] = attrs.Factory(set)


class JobFailureLog:
    """An election's job gets a traceback for each failure. A job of shards gets one for each type
    of exception, and then one line a minute that counts the further failures of that type."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._repeats: dict[tuple[Job, type], _Repeats] = {}

    def log(self, job: Job, unit: Unit, error: Exception, outcome: str) -> None:
        """`outcome` is appended to the message, as in "; it starts again in 2 s"."""
        cause = (job, type(error))
        if repeats := self._repeats.get(cause):
            repeats.count += 1
            repeats.units.add(unit)
            log.debug("%s: %s raised %r%s", self._name, job.describe(unit), error, outcome)
            return
        if unit is not None:
            loop = asyncio.get_running_loop()
            self._repeats[cause] = _Repeats(loop.call_later(SUMMARY_PERIOD, self._summarize, cause))
        log.error("%s: %s raised%s", self._name, job.describe(unit), outcome, exc_info=error)

    def summarize_all(self) -> None:
        for cause in list(self._repeats):
            self._summarize(cause)

    def _summarize(self, cause: tuple[Job, type]) -> None:
        (job, kind), repeats = cause, self._repeats.pop(cause)
        repeats.timer.cancel()
        if repeats.count:
            log.error(
                "%s: %s raised %d more %s since its last traceback, on %s",
                *(self._name, job.describe(None), repeats.count, kind.__name__),
                describe_units(repeats.units),
            )
