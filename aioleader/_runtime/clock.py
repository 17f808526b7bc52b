"""The time that terms are measured in: the loop's, plus the time the machine spent suspended."""

import asyncio
import sys
import time
from collections.abc import Callable

from aioleader._core.timing import Instant

_COUNTS_SUSPEND: int | None = getattr(
    time, "CLOCK_MONOTONIC" if sys.platform == "darwin" else "CLOCK_BOOTTIME", None
)


def _time_suspended() -> float:
    if _COUNTS_SUSPEND is None:
        return 0.0
    return time.clock_gettime(_COUNTS_SUSPEND) - time.monotonic()


class Clock:
    """Made on the running loop, and read from any thread."""

    def __init__(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        # Another kind of loop may cache its time, or round it, as uvloop does.
        self._base = loop.time if isinstance(loop, asyncio.BaseEventLoop) else time.monotonic
        self._start = self._suspended = max(_time_suspended(), _time_suspended())

    def now(self) -> float:
        suspended = _time_suspended()
        if suspended > self._suspended + 0.01:  # Anything less is noise between the two readings.
            self._suspended = suspended
        return self._base() + (self._suspended - self._start)

    def instant(self) -> Instant:
        return Instant(self.now(), time.time())

    def call_at(self, when: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        # A virtual clock rounds to microseconds, and would never reach a time between two.
        return self._loop.call_later(max(when - self.now(), 0) + 1e-6, callback)
