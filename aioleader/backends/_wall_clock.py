"""The time of day, as a backend's candidates see it. `FakeCluster` has a clock of its own."""

import asyncio
import time

LONGEST_SLEEP = 10.0
"""Sleeps use the loop's monotonic clock. We keep them short, to notice if the wall clock jumps."""


class WallClock:
    def now(self) -> float:
        return time.time()

    async def sleep_towards(self, moment: float) -> None:
        """Sleep until `moment`, or for less time, so the caller has to check the time again."""
        await asyncio.sleep(min(moment - self.now(), LONGEST_SLEEP))
