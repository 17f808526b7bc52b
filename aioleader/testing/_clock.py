"""The fake cluster's time of day."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from aioleader.backends._wall_clock import WallClock


class FakeWallClock(WallClock):
    """A time of day that advances with an event loop's time, which may be virtual.

    Any thread may use it. It follows the first loop that reads it, and once that loop is closed,
    the next one, so that one `FakeCluster` can serve several calls of `asyncio.run`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_time = 0.0  # The loop's time at which the time of day was `_shown`.
        self._shown: float | None = None
        self._sleepers: set[Callable[[], object]] = set()

    def now(self) -> float:
        with self._lock:
            if self._shown is None:
                self._shown = time.time()
            now = self._shown + (self._loop.time() - self._loop_time if self._loop else 0.0)
            if self._loop is None or self._loop.is_closed():
                self._show(now)
            return now

    def set(self, moment: float) -> None:
        with self._lock:
            self._show(moment)
            sleepers = list(self._sleepers)
        for wake in sleepers:
            with suppress(RuntimeError):  # The sleeper's loop has been closed.
                wake()

    def _show(self, moment: float) -> None:
        if self._loop is None or self._loop.is_closed():
            self._loop = None
            with suppress(RuntimeError):  # With no loop, the clock is stopped until one reads it.
                self._loop = asyncio.get_running_loop()
        self._shown, self._loop_time = moment, self._loop.time() if self._loop else 0.0

    async def sleep_towards(self, moment: float) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            loop.call_soon_threadsafe(woken.set)

        with self._lock:
            self._sleepers.add(wake)
        # A virtual clock rounds to microseconds, and would never reach a time between two.
        timer = loop.call_later(moment - self.now() + 1e-6, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            with self._lock:
                self._sleepers.remove(wake)
