"""Calls the user's `eligible` check, and gives each answer to the state machine (choice 2).

The check runs in tasks of its own, so one that hangs delays no renewal.
"""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from aioleader._aio import OwnThread, Tasks
from aioleader._core import messages as m
from aioleader._core.names import printable
from aioleader._features.callbacks import is_async
from aioleader._log import log
from aioleader._runtime.driver import Driver

_SAYS_NO = "its check says no"

_abandoned: dict[Hashable, "concurrent.futures.Future[object]"] = {}
"""Sync checks that were still running when their run ended, by Lease and `identity` option. The
next run waits for such a call. Otherwise a loop around `leader()`, with a check that hangs, would
leave one more thread behind each time."""


class Eligibility:
    """`period` is the time between two checks, and also how long each may take."""

    def __init__(
        self,
        driver: Driver[Any],
        check: Callable[[], object],
        period: float,
        context: contextvars.Context,
    ) -> None:
        self.answer: bool | None = None
        self.why_not = "its check has not answered yet"
        self._driver, self._check, self.period, self._context = driver, check, period, context
        self._asking: asyncio.Task[str | None] | None = None
        self._thread: OwnThread | None = None
        self._key = (driver.store.location, driver.options.name, driver.options.identity)
        self._error: Exception | None = None
        self._tasks = Tasks()
        self._tasks.spawn(self._run())

    async def aclose(self) -> None:
        await self._tasks.close()
        if self._thread and self._in_thread:
            _abandoned[self._key] = self._thread.result
        if self._asking and self._asking.cancel():
            # The check may swallow the cancel, so do not wait for it for ever.
            await asyncio.wait([self._asking], timeout=min(self.period, 1))

    async def _run(self) -> NoReturn:
        now = asyncio.get_running_loop().time
        while True:
            next_at = now() + self.period
            self._on_answer(await self._ask_in_time())
            await asyncio.sleep(next_at - now())

    async def _ask_in_time(self) -> str | None:
        """Returns `None` if the replica is eligible, and else the reason why it is not."""
        hung = f"its check took more than {self.period:g} s"
        # While the last call hangs no other is made, so that threads or tasks do not pile up.
        if self._asking and not self._asking.done():
            await asyncio.wait([self._asking], timeout=self.period)
            if not self._asking.done():
                return hung
        asking = self._asking = asyncio.Task(self._ask(), context=self._context.copy())
        await asyncio.wait([asking], timeout=self.period)
        if asking.done():
            return "its check was cancelled" if asking.cancelled() else asking.result()
        # A cancel cannot stop a thread. It would only end the task that waits for the thread, and
        # the next call of this method would then start a second one.
        if not self._in_thread:
            asking.cancel()
        return hung

    async def _ask(self) -> str | None:
        try:
            result = self._check() if is_async(self._check) else await self._call_in_thread()
            if inspect.isawaitable(result):  # A lambda around an async function returns one too.
                result = await result
            return None if result else _SAYS_NO
        except Exception as error:
            self._error = error
            return f"its check raised {printable(type(error).__name__)}"

    async def _call_in_thread(self) -> object:
        while self._key in _abandoned and not _abandoned[self._key].done():
            await asyncio.sleep(self.period / 100)
        _abandoned.pop(self._key, None)
        # It gets a thread of its own, because the application may have filled the loop's pool.
        self._thread = OwnThread("aioleader eligible")
        return await (await self._thread.start(self._check))

    @property
    def _in_thread(self) -> bool:
        return bool(self._thread and self._thread.started and not self._thread.result.done())

    def _on_answer(self, why_not: str | None) -> None:
        name, error, self._error = self._driver.options.name, self._error, None
        if why_not is None and not self.answer:
            log.info("%s: this replica is eligible", name)
        elif why_not and (self.answer is not False or why_not != self.why_not):
            # A check that returns false is working as intended. One that hangs or raises is not.
            level = logging.INFO if why_not == _SAYS_NO else logging.WARNING
            log.log(level, "%s: this replica is not eligible: %s", name, why_not, exc_info=error)
        self.answer, self.why_not = why_not is None, why_not or self.why_not
        self._driver.feed_when_ready(m.Checked(self.answer))
