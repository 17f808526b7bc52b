"""Which pool of connections a request takes.

* **main** carries Lease reads and writes, over a bounded number of connections.
* **spare** carries the request that joins an unanswered one. Nothing on it has been answered
  yet, so it has no idle connection that could be dead. Its first answer makes it the main pool.
  One that fills up without any is replaced, as its connections may all be dead by now.
* **side** carries watches, Events and the rest, so that they never hold up a renewal.
"""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from aioleader._aio import Tasks
from aioleader._kube.target import Target

if TYPE_CHECKING:
    from aioleader._kube.transport import Pool

CONNECTIONS = 16
SPARE_SECONDS = 1.0
"""The least time between two spare pools, which bounds the connections to a slow server."""


class Lanes:
    def __init__(self, target: Target, tasks: Tasks) -> None:
        self._target, self._tasks = target, tasks
        self._pools: dict[str, Pool] = {}

    @contextmanager
    def use(self, tls: ssl.SSLContext, *, urgent: bool, fresh: bool) -> Iterator["Pool"]:
        lane = "spare" if fresh else "main" if urgent else "side"
        pool = self._pools.get(lane)
        if pool is None or pool.tls is not tls or (fresh and self._is_stuck(pool)):
            from aioleader._kube.transport import Pool

            self._retire(lane)
            pool = self._pools[lane] = Pool(self._target, tls, 0 if lane == "side" else CONNECTIONS)
        pool.users += 1
        try:
            yield pool
        finally:
            pool.users -= 1
            self._close_if_unused(pool)

    def answered(self, pool: "Pool") -> None:
        if pool is self._pools.get("spare"):
            self._retire("main")
            self._pools["main"] = self._pools.pop("spare")

    def retire_all(self) -> None:
        for lane in list(self._pools):
            self._retire(lane)

    def _is_stuck(self, spare: "Pool") -> bool:
        age = asyncio.get_running_loop().time() - spare.made_at
        return spare.users >= CONNECTIONS and age >= SPARE_SECONDS

    def _retire(self, lane: str) -> None:
        if pool := self._pools.pop(lane, None):
            self._close_if_unused(pool)

    def _close_if_unused(self, pool: "Pool") -> None:
        if not pool.users and pool not in self._pools.values():
            self._tasks.spawn(pool.aclose())
