"""Which pool of connections a request takes, and when.

* **main** carries Lease reads and writes. Those beyond its connections queue, in order.
* **spare** carries the request that joins an unanswered one. Nothing on it has been answered
  yet, so it has no idle connection that could be dead. Its first answer makes it the main pool,
  and the queue moves to it. One that fills up without any is replaced, as its connections may
  all be dead by now.
* **side** carries watches, Events and the rest, so that they never hold up a renewal.
"""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import TYPE_CHECKING

import attrs

from aioleader._aio import Tasks
from aioleader._kube.auth.target import Target

if TYPE_CHECKING:
    from aioleader._kube.transport import Pool

CONNECTIONS = 16
SPARE_SECONDS = 1.0
"""The least time between two spare pools, which bounds the connections to a slow server."""


@attrs.define(eq=False)
class Ticket:
    """One request's claim to a place in the main pool."""

    left_queue_at: float | None = None


class Lanes:
    def __init__(self, target: Target, tasks: Tasks) -> None:
        self._target, self._tasks = target, tasks
        self._now = asyncio.get_running_loop().time
        self._pools: dict[str, Pool] = {}
        self._free = asyncio.Semaphore(CONNECTIONS)
        self._admitted: set[Ticket] = set()
        self._tried_at = -inf

    async def admit(self, ticket: Ticket) -> None:
        """Wait for a place in the main pool, which `ticket` then has until `dismiss`."""
        queues = self._free.locked()
        await self._free.acquire()
        self._admitted.add(ticket)
        ticket.left_queue_at = self._now() if queues else -inf

    def dismiss(self, ticket: Ticket) -> None:
        if ticket in self._admitted:
            self._admitted.remove(ticket)
            self._free.release()
        ticket.left_queue_at = -inf

    def held_up(self, ticket: Ticket) -> bool:
        """Whether the queue explains why a request has no answer yet.

        A queue that stands still explains nothing, so that a spare pool is tried once a second.
        """
        moved_at = self._tried_at if ticket.left_queue_at is None else ticket.left_queue_at
        return self._now() - moved_at < SPARE_SECONDS

    @contextmanager
    def use(self, tls: ssl.SSLContext, *, urgent: bool, fresh: bool) -> Iterator["Pool"]:
        lane = "spare" if fresh else "main" if urgent else "side"
        pool = self._pools.get(lane)
        if pool is None or pool.tls is not tls or (fresh and self._is_stuck(pool)):
            from aioleader._kube.transport import Pool

            self._retire(lane)
            pool = self._pools[lane] = Pool(self._target, tls, 0 if lane == "side" else CONNECTIONS)
        if lane != "side":
            self._tried_at = self._now()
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
            for ticket in list(self._admitted):  # Their places were in the old pool.
                self.dismiss(ticket)

    def retire_all(self) -> None:
        for lane in list(self._pools):
            self._retire(lane)

    def _is_stuck(self, spare: "Pool") -> bool:
        return spare.users >= CONNECTIONS and self._now() - spare.made_at >= SPARE_SECONDS

    def _retire(self, lane: str) -> None:
        if pool := self._pools.pop(lane, None):
            self._close_if_unused(pool)

    def _close_if_unused(self, pool: "Pool") -> None:
        if not pool.users and pool not in self._pools.values():
            self._tasks.spawn(pool.aclose())
