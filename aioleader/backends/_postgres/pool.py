"""Gathers the requests of any number of elections into batches, on at most three connections.

Reads and writes each have a `Lane`, which runs one statement at a time for all the requests that
arrived during the previous statement. So a thousand renewals cost a few commits, and no list delays
a renewal.

A connection can die without an error. An election then sends a `fresh` copy of its request. The
lane stops waiting for its statement, and goes on with a new connection. One such overdue statement
is left running on the third connection, in case the server is only slow.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

import attrs

from aioleader._aio import Tasks, move_on_after
from aioleader._core.errors import BackendError
from aioleader.backends._postgres.connection import Connection
from aioleader.backends._postgres.settings import Settings

Item = TypeVar("Item")
Result = TypeVar("Result")

BATCH_SIZE = 500
LEAST_PATIENCE = 0.25
"""We wait at least this many seconds for a statement before we try another connection. A connection
that has answered this recently counts as alive, so even a request that asks for a `fresh`
connection may use it."""
PAUSE_AFTER_FAILED_CONNECT = 0.2


@attrs.define(eq=False)
class _Request:
    item: Any
    fresh: bool
    made_at: float
    deadline: float
    answer: asyncio.Future[Any]

    def finish(self, result: object) -> None:
        if not self.answer.done():
            # Raising one exception object many times would make its traceback grow.
            self.answer.set_result(copy.copy(result) if isinstance(result, Exception) else result)


@attrs.define(eq=False)
class Lane(Generic[Item, Result]):
    """The queue for either reads or writes, which are sent in batches. `run` returns a result or an
    error for each item, or raises for all."""

    run: Callable[[Connection, Sequence[Item]], Awaitable[Sequence[Result | BackendError]]]
    waiting: dict[_Request, None] = attrs.Factory(dict)  # An ordered set.
    statement: asyncio.Task[Any] | None = None
    started_at: float = 0.0
    last_duration: float = 0.0


class Pool:
    """`on_shut_out` is called when the pool has no connection, and cannot open one."""

    def __init__(
        self, settings: Settings, lanes: Sequence[Lane[Any, Any]], on_shut_out: Callable[[], None]
    ) -> None:
        self._settings, self._lanes, self._on_shut_out = settings, lanes, on_shut_out
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        # The idle connections, each with the time of its last answer, oldest first.
        self._idle: list[tuple[float, Connection]] = []
        self._connecting: asyncio.Task[None] | None = None
        self._overdue: asyncio.Task[Any] | None = None
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        try:
            await self._tasks.close()
        finally:
            if self._timer:
                self._timer.cancel()
            self._close_idle()

    async def submit(
        self, lane: Lane[Item, Result], item: Item, timeout: float, *, fresh: bool = False
    ) -> Result:
        now = self._loop.time()
        request = _Request(item, fresh, now, now + timeout, self._loop.create_future())
        lane.waiting[request] = None
        # Dispatch a moment later, so that the requests of this iteration of the loop share a
        # statement.
        self._soon = self._soon or self._loop.call_soon(self._dispatch)
        try:
            with move_on_after(timeout):
                result: Result | Exception = await request.answer
                if isinstance(result, Exception):
                    raise result
                return result
        finally:
            lane.waiting.pop(request, None)  # If it timed out while waiting, it is never sent.
        raise self._no_answer(request)

    def _no_answer(self, request: _Request) -> BackendError:
        """The error for a request that timed out, or whose statement we have given up."""
        waited = min(self._loop.time(), request.deadline) - request.made_at
        return BackendError(f"{self._settings.place} did not answer within {round(waited, 2):g} s")

    def _dispatch(self) -> None:
        """Start a statement for the waiting reads, and one for the waiting writes. If no connection
        is idle, open one first."""
        self._soon = None
        busy = [lane for lane in self._lanes if lane.waiting and not self._closed]
        # The oldest request goes first, so that reads and writes take turns on a single connection.
        for lane in sorted(busy, key=lambda lane: next(iter(lane.waiting)).made_at):
            fresh = next((each for each in lane.waiting if each.fresh), None)
            if lane.statement and not (fresh and self._give_up_if_overdue(lane, lane.statement)):
                continue
            if fresh:
                self._close_idle(answered_before=fresh.made_at - LEAST_PATIENCE)
            while self._idle and self._idle[-1][1].has_ended():
                self._idle.pop()[1].close()
            if self._idle:
                self._start(lane, self._idle.pop()[1])
            elif not self._connecting:
                self._connecting = self._tasks.spawn(self._connect())
                self._connecting.add_done_callback(self._on_connect_ended)

    def _give_up_if_overdue(self, lane: Lane[Any, Any], statement: asyncio.Task[Any]) -> bool:
        overdue_at = lane.started_at + max(LEAST_PATIENCE, 2 * lane.last_duration)
        if self._loop.time() < overdue_at:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(LEAST_PATIENCE / 4, self._dispatch)
            return False
        lane.statement = None
        if self._overdue and not self._overdue.done():
            # Only one overdue statement may run on. Keep the older one, as on a slow server it will
            # finish first.
            statement.cancel()
        else:
            self._overdue = statement
        return True

    def _start(self, lane: Lane[Any, Any], connection: Connection) -> None:
        batch = list(islice(lane.waiting, BATCH_SIZE))
        for request in batch:
            del lane.waiting[request]
        lane.started_at = self._loop.time()
        lane.statement = self._tasks.spawn(self._run(lane, connection, batch))
        # A callback, because `asyncio.run` may cancel the task before its first step, and the
        # releases that follow still have to get through.
        lane.statement.add_done_callback(partial(self._on_ended, lane, connection, batch))

    async def _run(
        self, lane: Lane[Any, Any], connection: Connection, batch: list[_Request]
    ) -> bool:
        """Run one statement for the requests in `batch`, and give each its result. Return whether
        the connection can be used again."""
        began = self._loop.time()
        try:
            with move_on_after(max(request.deadline for request in batch) - began):
                results = await lane.run(connection, [request.item for request in batch])
                lane.last_duration = self._loop.time() - began
                for request, result in zip(batch, results, strict=True):
                    request.finish(result)
                return True
        except BackendError as error:
            for request in batch:
                request.finish(error)
        return False

    def _on_ended(
        self,
        lane: Lane[Any, Any],
        connection: Connection,
        batch: list[_Request],
        task: asyncio.Task[bool],
    ) -> None:
        if lane.statement is task:
            lane.statement = None
        if not task.cancelled() and not task.exception() and task.result():
            self._keep(connection)
        else:
            # After any error the next try connects anew, as the URL may now lead to another server.
            connection.close()
            for request in batch:
                request.finish(self._no_answer(request))
        self._dispatch()

    async def _connect(self) -> None:
        try:
            self._keep(await Connection.open(self._settings))
        except BackendError as error:
            # At a full connection limit, reads and writes take turns on the one connection that we
            # have.
            if not (self._idle or any(lane.statement for lane in self._lanes)):
                self._on_shut_out()
                for lane in self._lanes:
                    for request in lane.waiting:
                        request.finish(error)
                    lane.waiting.clear()
            await asyncio.sleep(PAUSE_AFTER_FAILED_CONNECT)

    def _on_connect_ended(self, _: object) -> None:
        self._connecting = None
        self._dispatch()

    def _keep(self, connection: Connection) -> None:
        """Keep a connection for reuse, or close it if reads and writes each have one already."""
        free_lanes = sum(not lane.statement for lane in self._lanes)
        if len(self._idle) < free_lanes and not self._closed:
            self._idle.append((self._loop.time(), connection))
        else:
            connection.close()

    def _close_idle(self, answered_before: float = float("inf")) -> None:
        while self._idle and self._idle[0][0] < answered_before:
            self._idle.pop(0)[1].close()
