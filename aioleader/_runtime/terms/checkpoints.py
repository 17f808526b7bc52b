"""One term's way to the data that is saved in its Lease."""

import asyncio
from collections.abc import Callable
from typing import Any

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, UsageError
from aioleader._core.saved import Saved, Section, unreadable_message


class Checkpoints:
    """The caller checks first that the term is valid."""

    def __init__(
        self, saved: Callable[[Section], Saved], feed: Callable[[Any], None], unit: m.Unit = None
    ) -> None:
        self._saved, self._feed, self._unit = saved, feed, unit
        self._loop = asyncio.get_running_loop()
        self._unsettled: dict[m.Save | m.Load, asyncio.Future[None]] = {}

    async def fetch(self) -> None:
        """Make `read` work. An election's data came with its acquiring write."""

    def read(self, section: Section, key: str) -> Any:
        """The value itself, which the caller must not change; or `None`."""
        return self.read_all(section).get(key)

    def read_all(self, section: Section) -> dict[str, Any]:
        values = self._saved(section).values
        if values is None:
            raise BackendError(unreadable_message(section), refused=True)
        return values

    async def write(self, section: Section, key: str, value: object) -> None:
        await self._ask(m.Save(section, key, value, self._unit))

    async def _ask(self, save: m.Save | m.Load) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError(
                "term.save() must run on its election's event loop: from a thread, pass it to "
                "asyncio.run_coroutine_threadsafe()"
            )
        settled = self._unsettled[save] = self._loop.create_future()
        try:
            self._feed(save)
            await settled
        finally:
            del self._unsettled[save]

    def settle(self, save: m.Save | m.Load, error: Exception | None) -> None:
        settled = self._unsettled.get(save)
        if settled is None or settled.done():
            return  # Its caller was cancelled.
        if error:
            settled.set_exception(error)
        else:
            settled.set_result(None)

    def fail_all(self, error: Callable[[], Exception]) -> None:
        for save in self._unsettled:
            self.settle(save, error())
