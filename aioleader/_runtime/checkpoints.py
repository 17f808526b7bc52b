"""One term's way to the data that is saved in its Lease."""

import asyncio
from collections.abc import Callable
from typing import Any

from aioleader._core import messages as m
from aioleader._core.campaign import Campaign
from aioleader._core.errors import BackendError, UsageError
from aioleader._core.saved import Section, unreadable_message


class Checkpoints:
    """The caller checks first that the term is valid."""

    def __init__(self, campaign: Campaign, feed: Callable[[m.Event], None]) -> None:
        self._campaign, self._feed = campaign, feed
        self._loop = asyncio.get_running_loop()
        self._unsettled: dict[m.Save, asyncio.Future[None]] = {}

    def read(self, section: Section, key: str) -> Any:
        """The value itself, which the caller must not change; or `None`."""
        values = self._campaign.saved(section).values
        if values is None:
            raise BackendError(unreadable_message(section), refused=True)
        return values.get(key)

    async def write(self, section: Section, key: str, value: object) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError(
                "term.save() must run on its election's event loop: from a thread, pass it to "
                "asyncio.run_coroutine_threadsafe()"
            )
        save = m.Save(section, key, value)
        settled = self._unsettled[save] = self._loop.create_future()
        try:
            self._feed(save)
            await settled
        finally:
            del self._unsettled[save]

    def settle(self, save: m.Save, error: Exception | None) -> None:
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
