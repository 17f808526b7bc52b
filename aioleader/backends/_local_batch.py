"""Calls on the local file, gathered so that all that wait share one transaction.

A transaction waits for the disk twice, however much it writes. With one for each request, a few
hundred elections would queue until their terms ran out. In batches, none waits for more than the
transactions that are ahead of its own, so no request needs to go before another.
"""

import asyncio
import copy
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import anyio

from aioleader._aio import Tasks, off_loop
from aioleader._core.errors import BackendError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Runs `function` in a thread, on all the items that came while it waited for `lock`.

    Args:
        function: Takes the items and a timeout. It returns a result or an error for each item, or
            raises one error for all.
        busy: Makes the error for an item that got no answer in time.
    """

    def __init__(
        self,
        function: Callable[[Sequence[Item], float], Sequence[Result | Exception]],
        lock: asyncio.Lock,
        busy: Callable[[], BackendError],
    ) -> None:
        self._function, self._lock, self._busy = function, lock, busy
        self._tasks = Tasks()
        self._waiting: dict[asyncio.Future[Result | Exception], Item] = {}
        self._next_batch: asyncio.Task[None] | None = None  # It has not taken its items yet.

    async def aclose(self) -> None:
        await self._tasks.close()

    async def submit(self, item: Item, timeout: float) -> Result:
        answer: asyncio.Future[Result | Exception] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = item
        # `asyncio.run` cancels every task at exit, and the releases that follow need a new one.
        if self._next_batch is None or self._next_batch.cancelling():
            self._next_batch = self._tasks.spawn(self._run_batch(timeout))
        try:
            with anyio.move_on_after(timeout):
                result = await answer
                if isinstance(result, Exception):
                    raise result
                return result
        finally:
            self._waiting.pop(answer, None)  # What nobody waits for any more is not sent.
        raise self._busy()

    async def _run_batch(self, timeout: float) -> None:
        async with self._lock:
            batch = {answer: item for answer, item in self._waiting.items() if not answer.done()}
            self._waiting, self._next_batch = {}, None
            if not batch:
                return
            # This stands if the thread hangs, or this task is cancelled.
            results: Sequence[Result | Exception] = [self._busy() for _ in batch]
            try:
                with anyio.move_on_after(timeout):
                    results = await off_loop(self._function, list(batch.values()), timeout)
            except Exception as error:
                results = [copy.copy(error) for _ in batch]  # Each raise adds to a traceback.
            finally:
                for answer, result in zip(batch, results, strict=True):
                    if not answer.done():
                        answer.set_result(result)
