"""Calls on the local file, batched so that all waiting calls share one transaction.

A transaction waits for the disk twice, however much it writes. With one for each request, a few
hundred elections would queue until their terms ran out. In batches, a request waits only for the
transaction that is under way, so requests need no priorities.
"""

import asyncio
import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

from aioleader._aio import Tasks, move_on_after, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.store import ORDINARY, Need

Item = TypeVar("Item")
Result = TypeVar("Result")

BRIEF_WAIT = 0.25
"""A process that has the file locked for longer than this is doing more than its usual write."""


class CallQueue:
    """Runs one call on the file at a time, and reports to each request why it is waiting.

    SQLite would serialize our calls too, but with sleeps that are longer than a write. The reason
    for a wait matters to the election: behind our own calls a request is only queued, while one
    that another process has locked out counts as unanswered, and is sent again or given up.
    """

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._locked_out = False  # Whether the present call waits for another process.
        self._queued: dict[object, Need] = {}  # The requests that last got `on_queue(True)`.

    @contextmanager
    def waiting(self, need: Need, *, batched: bool) -> Iterator[None]:
        """Used around one request's wait for the file. If it waits only behind this process's own
        requests, tell its election so through `need.on_queue`. `batched` says that other requests
        will share its transaction."""
        key = object()
        if (batched or self.lock.locked()) and not self._locked_out:
            self._queued[key] = need
            need.on_queue(True)
        try:
            yield
        finally:
            if self._queued.pop(key, None):
                need.on_queue(False)

    async def call(self, function: Callable[[float], Result], timeout: float) -> Result:
        """Run `function(seconds)` in a thread. The caller has to hold `lock`.

        The first try waits only briefly for the file. If another process has it locked, the queued
        requests get `on_queue(False)`, so that their elections count them as unanswered, and the
        second try gets the whole timeout.
        """
        try:
            return await off_loop(function, min(BRIEF_WAIT, timeout))
        except BackendError as error:
            if error.refused:
                raise
        self._locked_out = True
        try:
            while self._queued:
                self._queued.popitem()[1].on_queue(False)
            return await off_loop(function, timeout)
        finally:
            self._locked_out = False


class Batcher(Generic[Item, Result]):
    """Runs `function` in a thread, on all the items that came while it waited in `queue`.

    Args:
        function: Takes the items and a timeout. It returns a result or an error for each item, or
            raises one error for all.
        busy: Makes the error for an item that got no answer in time.
    """

    def __init__(
        self,
        function: Callable[[Sequence[Item], float], Sequence[Result | Exception]],
        queue: CallQueue,
        busy: Callable[[], BackendError],
    ) -> None:
        self._function, self._queue, self._busy = function, queue, busy
        self._tasks = Tasks()
        self._waiting: dict[asyncio.Future[Result | Exception], Item] = {}
        # The task that will take the items in `_waiting` as its batch, once it gets its turn.
        self._next_batch: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        await self._tasks.close()

    async def submit(self, item: Item, timeout: float, need: Need = ORDINARY) -> Result:
        answer: asyncio.Future[Result | Exception] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = item
        # `asyncio.run` cancels every task at exit, and the Lease releases that follow need a new
        # task.
        if self._next_batch is None or self._next_batch.cancelling():
            self._next_batch = self._tasks.spawn(self._run_batch(timeout))
        try:
            with (
                self._queue.waiting(need, batched=len(self._waiting) > 1),
                move_on_after(timeout),
            ):
                result = await answer
                if isinstance(result, Exception):
                    raise result
                return result
        finally:
            self._waiting.pop(answer, None)  # If it timed out while queued, it is never sent.
        raise self._busy()

    async def _run_batch(self, timeout: float) -> None:
        async with self._queue.lock:
            batch = {answer: item for answer, item in self._waiting.items() if not answer.done()}
            self._waiting, self._next_batch = {}, None
            if not batch:
                return
            # Each item gets this "busy" error if the thread hangs, or this task is cancelled.
            results: Sequence[Result | Exception] = [self._busy() for _ in batch]
            try:
                with move_on_after(timeout):
                    call = partial(self._function, list(batch.values()))
                    results = await self._queue.call(call, timeout)
            except Exception as error:
                # Copies, because raising one exception object many times makes its traceback grow.
                results = [copy.copy(error) for _ in batch]
            finally:
                for answer, result in zip(batch, results, strict=True):
                    if not answer.done():
                        answer.set_result(result)
