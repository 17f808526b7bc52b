"""Calls on the local file, gathered so that all that wait share one transaction.

A transaction waits for the disk twice, however much it writes. With one for each request, a few
hundred elections would queue until their terms ran out. In batches, none waits for more than the
transactions that are ahead of its own, so no request needs to go before another.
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
    """Lets one call at a time at the file, and tells requests whom they are waiting for.

    SQLite would make our own calls wait for each other too, by sleeps longer than a write. Waiting
    for ourselves is no reason to send a copy or give up a release. Waiting for another process is.
    """

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._locked_out = False  # Whether the present call waits for another process.
        self._queued: dict[object, Need] = {}  # Those last told that they wait for us.

    @contextmanager
    def waiting(self, need: Need, *, in_company: bool) -> Iterator[None]:
        """Surround a request. `in_company` says that others are waiting for the same call."""
        key = object()
        if (in_company or self.lock.locked()) and not self._locked_out:
            self._queued[key] = need
            need.on_queue(True)
        try:
            yield
        finally:
            if self._queued.pop(key, None):
                need.on_queue(False)

    async def call(self, function: Callable[[float], Result], timeout: float) -> Result:
        """Run `function` in a thread, with how long it may wait for the file. Hold `lock`."""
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
        self._next_batch: asyncio.Task[None] | None = None  # It has not taken its items yet.

    async def aclose(self) -> None:
        await self._tasks.close()

    async def submit(self, item: Item, timeout: float, need: Need = ORDINARY) -> Result:
        answer: asyncio.Future[Result | Exception] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = item
        # `asyncio.run` cancels every task at exit, and the releases that follow need a new one.
        if self._next_batch is None or self._next_batch.cancelling():
            self._next_batch = self._tasks.spawn(self._run_batch(timeout))
        try:
            with (
                self._queue.waiting(need, in_company=len(self._waiting) > 1),
                move_on_after(timeout),
            ):
                result = await answer
                if isinstance(result, Exception):
                    raise result
                return result
        finally:
            self._waiting.pop(answer, None)  # What nobody waits for any more is not sent.
        raise self._busy()

    async def _run_batch(self, timeout: float) -> None:
        async with self._queue.lock:
            batch = {answer: item for answer, item in self._waiting.items() if not answer.done()}
            self._waiting, self._next_batch = {}, None
            if not batch:
                return
            # This stands if the thread hangs, or this task is cancelled.
            results: Sequence[Result | Exception] = [self._busy() for _ in batch]
            try:
                with move_on_after(timeout):
                    call = partial(self._function, list(batch.values()))
                    results = await self._queue.call(call, timeout)
            except Exception as error:
                results = [copy.copy(error) for _ in batch]  # Each raise adds to a traceback.
            finally:
                for answer, result in zip(batch, results, strict=True):
                    if not answer.done():
                        answer.set_result(result)
