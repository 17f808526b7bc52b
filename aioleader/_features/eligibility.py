"""Calls the user's `eligible` check, and gives each answer to the state machine.

The check runs in tasks of its own, so one that hangs delays no renewal. See rule 'choice 2' in
docs/protocol.md.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from typing import Any, NoReturn

from aioleader._aio import Tasks
from aioleader._core import messages as m
from aioleader._core.names import printable
from aioleader._features.user_call import NoAnswer, UserCall
from aioleader._log import log
from aioleader._runtime.driver import Driver

_SAYS_NO = "its eligible= check says no"


class Eligibility:
    """
    Args:
        period: The time between two checks, and also how long each may take.
        ready: If given, the first check waits until this is set.
    """

    def __init__(
        self,
        driver: Driver[Any],
        check: Callable[[], object],
        period: float,
        context: contextvars.Context,
        ready: asyncio.Event | None,
    ) -> None:
        self.answer: bool | None = None
        self.why_not = "its eligible= check has not answered yet"
        self.period, self._driver = period, driver
        key = (driver.store.location, driver.options.name, driver.options.identity, "eligible")
        self._check = UserCall(check, context, key)
        self._tasks = Tasks()
        self._tasks.spawn(self._run(ready))

    async def aclose(self) -> None:
        await self._tasks.close()
        await self._check.aclose()

    async def _run(self, ready: asyncio.Event | None) -> NoReturn:
        if ready is not None:
            await ready.wait()
        now = asyncio.get_running_loop().time
        while True:
            next_at = now() + self.period
            try:
                is_eligible = bool(await self._check.make(self.period))
            except NoAnswer:
                self._on_answer(f"its eligible= check took more than {self.period:g} s")
            except Exception as error:
                self._on_answer(
                    f"its eligible= check raised {printable(type(error).__name__)}", error
                )
            else:
                self._on_answer(None if is_eligible else _SAYS_NO)
            await asyncio.sleep(next_at - now())

    def _on_answer(self, why_not: str | None, error: Exception | None = None) -> None:
        """`why_not` is `None` if the replica is eligible."""
        name = self._driver.options.name
        if why_not is None and not self.answer:
            log.info("%s: this replica is eligible", name)
        elif why_not and (self.answer is not False or why_not != self.why_not):
            # A check that returns false is working as intended. One that hangs or raises is not.
            level = logging.INFO if why_not == _SAYS_NO else logging.WARNING
            log.log(level, "%s: this replica is not eligible: %s", name, why_not, exc_info=error)
        self.answer, self.why_not = why_not is None, why_not or self.why_not
        self._driver.feed_when_ready(m.Checked(self.answer))
