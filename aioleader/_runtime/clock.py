"""The time that terms are measured in: the loop's, plus the time the machine spent suspended."""

import asyncio
import contextvars
import sys
import time
from collections.abc import Callable

from aioleader._core.timing import Instant
from aioleader.backends._base import Provider
from aioleader.backends._wall_clock import WallClock

# The system's clocks are read by their ids, because tools such as freezegun replace
# `time.monotonic`, and a term would mistake that jump for years passing without a renewal.
if sys.platform == "darwin":
    _WHILE_AWAKE, _WITH_SUSPENDS = time.CLOCK_UPTIME_RAW, time.CLOCK_MONOTONIC
else:
    _WHILE_AWAKE = getattr(time, "CLOCK_MONOTONIC", None)
    _WITH_SUSPENDS = getattr(time, "CLOCK_BOOTTIME", None)


def time_awake() -> float:
    """Real time that only rises, whatever the loop's clock does."""
    return time.monotonic() if _WHILE_AWAKE is None else time.clock_gettime(_WHILE_AWAKE)


def _time_suspended() -> float:
    return 0.0 if _WITH_SUSPENDS is None else time.clock_gettime(_WITH_SUSPENDS) - time_awake()


class Clock:
    """The clock for terms. Create it on the running loop; any thread may then read it."""

    def __init__(self, wall: WallClock = Provider.wall_clock) -> None:
        self.wall = wall
        self._loop = asyncio.get_running_loop()
        # Another kind of loop may cache its time, or round it, as uvloop does.
        self._loop_time_is_exact = isinstance(self._loop, asyncio.BaseEventLoop)
        # `_time_suspended` reads two clocks, and a pause between the readings makes its result too
        # low. That is unlikely to happen twice in a row.
        self._start = self._suspended = max(_time_suspended(), _time_suspended())

    def now(self) -> float:
        suspended = _time_suspended()
        if suspended > self._suspended + 0.01:  # Anything less is noise between the two readings.
            self._suspended = suspended
        awake = self._loop.time() if self._loop_time_is_exact else time_awake()
        return awake + (self._suspended - self._start)

    def instant(self) -> Instant:
        return Instant(self.now(), self.wall.now())

    def call_at(self, when: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        """Call `callback` at `when`, in an empty context, outside the caller's tracing span."""
        # A virtual clock rounds to microseconds, and would never reach a time between two.
        delay = max(when - self.now(), 0) + 1e-6
        return self._loop.call_later(delay, callback, context=contextvars.Context())
