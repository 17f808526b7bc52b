"""Calls a user's function again and again, such as `eligible` or `keys`, and survives a hang."""

import asyncio
import concurrent.futures
import contextvars
import inspect
from collections.abc import Callable, Hashable

from aioleader._aio import OwnThread
from aioleader._features.callbacks import is_async

_abandoned: dict[Hashable, "concurrent.futures.Future[object]"] = {}
"""Sync calls that were still running when the replica left its election. On rejoining, it waits for
such a call. Otherwise a loop around `leader()`, with a function that hangs, would leave one more
thread behind each time."""


class NoAnswer(TimeoutError):
    """The function has not returned in time."""


class UserCall:
    """Calls a user's function, one call at a time, so none pile up behind a hung one.

    Args:
        function: An async function, or a plain one, which gets a thread.
        context: The context variables that each call gets a copy of.
        key: Identifies the replica and the option, so that after rejoining it finds a hung call.
    """

    def __init__(
        self, function: Callable[[], object], context: contextvars.Context, key: Hashable
    ) -> None:
        self._function, self._context, self._key = function, context, key
        self._task: asyncio.Task[tuple[object, Exception | None]] | None = None
        self._thread: OwnThread | None = None

    async def make(self, timeout: float) -> object:
        """Return what the function returns, or raise what it raises, or raise `NoAnswer`."""
        no_answer = NoAnswer(f"it took more than {timeout:g} s")
        if self._task and not self._task.done():
            await asyncio.wait([self._task], timeout=timeout)
            if not self._task.done():
                raise no_answer
        task = self._task = asyncio.Task(self._call(), context=self._context.copy())
        await asyncio.wait([task], timeout=timeout)
        if not task.done():
            # A cancel cannot stop a thread. It would only end the task that waits for the thread,
            # and the next call would then start a second one.
            if not self._in_thread:
                task.cancel()
            raise no_answer
        if task.cancelled():
            raise RuntimeError("other code cancelled the call")
        result, error = task.result()
        if error:
            raise error
        return result

    async def aclose(self) -> None:
        if self._thread and self._in_thread:
            _abandoned[self._key] = self._thread.result
        if self._task and self._task.cancel():
            # The function may swallow the cancel, so do not wait for it for ever.
            await asyncio.wait([self._task], timeout=1)

    async def _call(self) -> tuple[object, Exception | None]:
        """Return the function's result and its error. The error is not raised, because asyncio
        would log it as never retrieved if `make` has already timed out."""
        try:
            result = self._function() if is_async(self._function) else await self._call_in_thread()
            if inspect.isawaitable(result):  # A lambda around an async function returns one too.
                result = await result
        except Exception as error:
            return None, error
        return result, None

    async def _call_in_thread(self) -> object:
        while self._key in _abandoned and not _abandoned[self._key].done():
            await asyncio.sleep(0.02)
        _abandoned.pop(self._key, None)
        # It gets a thread of its own, because the application may have filled the loop's pool.
        self._thread = OwnThread("aioleader callback")
        return await (await self._thread.start(self._function))

    @property
    def _in_thread(self) -> bool:
        return bool(self._thread and self._thread.started and not self._thread.result.done())
