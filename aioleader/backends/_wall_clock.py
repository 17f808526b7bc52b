"""The time of day, as a backend's candidates see it. `FakeCluster` has a clock of its own."""

import asyncio
import time

LONGEST_SLEEP = 10.0
"""A sleep goes by the loop's clock, which knows nothing of a wall clock that is set meanwhile."""


class WallClock:
    def now(self) -> float:
        return time.time()

    async def sleep_towards(self, moment: float) -> None:
        """Sleep until `moment`, or less long. The caller has to look at the time again."""
        await asyncio.sleep(min(moment - self.now(), LONGEST_SLEEP))
