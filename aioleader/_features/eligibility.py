"""Asks the user's `eligible` check, and tells the campaign each answer (choice 2).

It runs beside the election and never on its path, so a check that hangs delays nothing.
"""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
from collections.abc import Callable, Hashable
from typing import NoReturn

from aioleader._aio import OwnThread, Tasks, log
from aioleader._core import messages as m
from aioleader._core.names import printable
from aioleader._features.callbacks import is_async
from aioleader._runtime.driver import Driver

_SAYS_NO = "its check says no"

_abandoned: dict[Hashable, "concurrent.futures.Future[object]"] = {}
"""Sync calls that outlived their run, by Lease and identity. The next run waits for such a call, or
a loop around `leader()` would add a thread each time. Runs with no identity of their own are one
replica here, as they are when one stands back after a resignation."""


class Eligibility:
    """`period` is the time between checks, and how long each may take."""

    def __init__(
        self,
        driver: Driver,
        check: Callable[[], object],
        period: float,
        context: contextvars.Context,
    ) -> None:
        self.answer: bool | None = None
        self.why_not = "its check has not answered yet"
        self._driver, self._check, self._period, self._context = driver, check, period, context
        self._asking: asyncio.Task[str | None] | None = None
        self._thread: OwnThread | None = None
        self._key = (driver.location, driver.options.identity)
        self._error: Exception | None = None
        self._warned_of_vacancy = False
        self._tasks = Tasks()
        self._tasks.spawn(self._run())

    async def aclose(self) -> None:
        await self._tasks.close()
        if self._thread and self._in_thread:
            _abandoned[self._key] = self._thread.result
        if self._asking and self._asking.cancel():  # Bounded, since it may swallow that.
            await asyncio.wait([self._asking], timeout=min(self._period, 1))

    async def _run(self) -> NoReturn:
        now = asyncio.get_running_loop().time
        while True:
            next_at = now() + self._period
            self._on_answer(await self._ask_in_time())
            await asyncio.sleep(next_at - now())

    async def _ask_in_time(self) -> str | None:
        """Why it is a no, or `None` for a yes."""
        hung = f"its check took more than {self._period:g} s"
        # While the last call hangs no other is made, so that no threads or tasks pile up.
        if self._asking and not self._asking.done():
            await asyncio.wait([self._asking], timeout=self._period)
            if not self._asking.done():
                return hung
        asking = self._asking = asyncio.Task(self._ask(), context=self._context.copy())
        await asyncio.wait([asking], timeout=self._period)
        if asking.done():
            return "its check was cancelled" if asking.cancelled() else asking.result()
        if not self._in_thread:  # Cancelled, it would hide that its thread goes on.
            asking.cancel()
        return hung

    async def _ask(self) -> str | None:
        try:
            result = self._check() if is_async(self._check) else await self._call_in_thread()
            if inspect.isawaitable(result):  # Also from a lambda around an async function.
                result = await result
            return None if result else _SAYS_NO
        except Exception as error:
            self._error = error
            return f"its check raised {printable(type(error).__name__)}"

    async def _call_in_thread(self) -> object:
        while self._key in _abandoned and not _abandoned[self._key].done():
            await asyncio.sleep(self._period / 100)
        _abandoned.pop(self._key, None)
        self._thread = OwnThread("aioleader eligible")  # The loop's pool could be full.
        return await (await self._thread.start(self._check))

    @property
    def _in_thread(self) -> bool:
        return bool(self._thread and self._thread.started and not self._thread.result.done())

    def _on_answer(self, why_not: str | None) -> None:
        name, error, self._error = self._driver.options.name, self._error, None
        if why_not is None and not self.answer:
            log.info("%s: eligible to lead", name)
        elif why_not and (self.answer is not False or why_not != self.why_not):
            # A plain no is what the check is for. Any other is a fault in it.
            level = logging.INFO if why_not == _SAYS_NO else logging.WARNING
            log.log(level, "%s: not eligible to lead: %s", name, why_not, exc_info=error)
        self.answer, self.why_not = why_not is None, why_not or self.why_not
        self._driver.feed_when_ready(m.Checked(self.answer))
        self._warn_of_vacancy()

    def _warn_of_vacancy(self) -> None:
        """Any eligible replica would have filled it by now, whatever its rank."""
        vacant_for = self._driver.campaign.vacant_for(self._driver.clock.now())
        is_stuck = not self.answer and vacant_for >= 2 * self._period
        if is_stuck and not self._warned_of_vacancy:
            message = "%s: nobody leads, and this replica is not eligible: %s"
            log.warning(message, self._driver.options.name, self.why_not)
        self._warned_of_vacancy = is_stuck
