"""Calls the user's `keys` function: at the start, in each period, and early when asked to."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn, cast

import anyio
import attrs

from aioleader._aio import Notifier, Tasks
from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._core.shards.key_list import MOST_ENTRIES, checked_keys
from aioleader._core.shards.member import Member
from aioleader._core.timing import backoff
from aioleader._features.callbacks import is_async
from aioleader._features.jobs import FIRST_PAUSE
from aioleader._features.user_call import NoAnswer, UserCall
from aioleader._log import LogLimiter, log
from aioleader._runtime.driver import Driver

LEAST_TIMEOUT = 30.0
"""A call of `keys` counts as hung after `keys_every` or this many seconds, whichever is longer."""

LEAST_PAUSE = 1.0
"""The least seconds between two calls of `keys`, unless `Shards.refresh()` asks for one. A key that
is not listed also causes a call, and any web client can name such keys as fast as it likes."""


@attrs.frozen
class KeyOptions:
    function: Callable[[], object]
    period: float


class KeySource:
    """Calls `keys` for as long as the shards run, and passes each valid list to `on_list`."""

    def __init__(
        self,
        driver: Driver[Member],
        options: KeyOptions,
        context: contextvars.Context,
        on_list: Callable[[frozenset[str]], None],
    ) -> None:
        self.error: Exception | None = None
        """Why the latest call of the user's `keys` function failed, or `None` if it did not."""
        self._name, self._period, self._on_list = driver.options.name, options.period, on_list
        read = _read_on_loop if is_async(options.function) else _read_in_thread
        key = (driver.store.location, driver.options.name, driver.options.identity, "keys")
        self._call = UserCall(partial(read, options.function), context, key)
        self._calls_begun = self._calls_ended = 0
        self._is_wanted, self._has_list, self._is_closed = asyncio.Event(), False, False
        self._is_urgent = asyncio.Event()
        self._call_ended, self._failures = Notifier(), LogLimiter()
        self._tasks = Tasks()
        self._tasks.spawn(self._run())

    async def aclose(self) -> None:
        self._is_closed = True
        self._call_ended.notify()
        await self._tasks.close()
        await self._call.aclose()

    def call_soon(self) -> None:
        self._is_wanted.set()

    async def refresh(self, *, at_once: bool) -> None:
        """Wait for a new call of the user's `keys` function, since one in progress may miss a key
        that was just added. All who ask before the new call begins share it."""
        wanted = self._calls_begun + 1
        self.call_soon()
        if at_once:
            self._is_urgent.set()
        await self._call_ended.until(lambda: self._calls_ended >= wanted or self._is_closed)
        if self._calls_ended < wanted:
            raise LeadershipLost(LossReason.STOPPED)
        if self.error:
            raise self.error

    async def _run(self) -> NoReturn:
        failures = 0
        while True:
            self._is_wanted.clear()
            self._is_urgent.clear()
            self._calls_begun += 1
            await self._fetch()
            self._calls_ended += 1
            self._call_ended.notify()
            failures = failures + 1 if self.error else 0
            pause = backoff(failures, FIRST_PAUSE, self._period) if failures else self._period
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    with anyio.move_on_after(LEAST_PAUSE):
                        await self._is_urgent.wait()
                    await self._is_wanted.wait()

    async def _fetch(self) -> None:
        timeout = max(self._period, LEAST_TIMEOUT)
        try:
            keys = cast(frozenset[str], await self._call.make(timeout))
        except NoAnswer:
            self._on_failure(TimeoutError(f"keys= did not return within {timeout:g} s"))
        except Exception as error:
            self._on_failure(error)
        else:
            if self._failures.reset():
                log.info("%s: keys= works again", self._name)
            self.error, self._has_list = None, True
            self._on_list(keys)

    def _on_failure(self, error: Exception) -> None:
        self.error = error
        if self._failures.allows(error):
            effect = "the last list stays in force" if self._has_list else "no shard is taken yet"
            log.error("%s: keys= failed, so %s", self._name, effect, exc_info=error)


def _read_in_thread(function: Callable[[], object]) -> object:
    """Call a sync `keys` function. If it returns a generator, consume that in this thread too,
    because it may block on each entry."""
    result = function()
    is_for_the_loop = inspect.isawaitable(result) or isinstance(result, AsyncIterable)
    return _read_on_loop(lambda: result) if is_for_the_loop else checked_keys(result)


async def _read_on_loop(function: Callable[[], object]) -> frozenset[str]:
    result = function()
    if inspect.isawaitable(result):
        result = await result
    if not isinstance(result, AsyncIterable):
        return checked_keys(result)
    entries = []
    async for entry in result:
        entries.append(entry)
        if len(entries) > MOST_ENTRIES:
            break
    return checked_keys(entries)
