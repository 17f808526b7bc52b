"""How one term loads and saves the data of its election, shard or key."""

import asyncio
from collections.abc import Callable
from typing import Any

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, UsageError
from aioleader._core.saved import Saved, Section, unreadable_message


class Checkpoints:
    """Passes loads and saves to the state machine. The caller checks that the term is valid."""

    def __init__(
        self,
        unit: m.Unit,
        saved: Callable[[m.Unit, Section], Saved],
        feed: Callable[[m.Save | m.Load], None],
    ) -> None:
        self._unit, self._saved, self._feed = unit, saved, feed
        # The data in the replica's own Lease came with the write that acquired it. Shards and keys
        # keep theirs in a separate Lease, which is only read once the work asks for it.
        self._is_loaded = unit is None
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[m.Save | m.Load, tuple[asyncio.Future[None], float]] = {}

    async def load(self) -> None:
        """Fetch the data if this term has not done so yet. `read` works only after this."""
        if not self._is_loaded:
            await self._ask(m.Load(self._unit))
            self._is_loaded = True

    def read(self, section: Section) -> dict[str, Any]:
        """Returns the state machine's own dictionary, which the caller must not change."""
        values = self._saved(self._unit, section).values
        if values is None:
            raise BackendError(unreadable_message(section), refused=True)
        return values

    async def write(self, section: Section, key: str, value: object) -> None:
        await self._ask(m.Save(section, key, value, self._unit))

    async def _ask(self, call: m.Save | m.Load) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError(
                "term.save() must run on its election's event loop: from a thread, pass it to "
                "asyncio.run_coroutine_threadsafe()"
            )
        answered = self._loop.create_future()
        self._waiting[call] = answered, self._loop.time()
        try:
            self._feed(call)
            await answered
        finally:
            del self._waiting[call]

    def answer(self, call: m.Save | m.Load, error: Exception | None) -> float:
        """Wake the task that made `call`. Returns for how many seconds it has waited."""
        answered, since = self._waiting.get(call, (None, 0.0))
        if answered is None or answered.done():
            return 0.0  # The task that made the call has been cancelled.
        if error:
            answered.set_exception(error)
        else:
            answered.set_result(None)
        return self._loop.time() - since

    def fail_all(self, error: Callable[[], Exception]) -> None:
        for call in self._waiting:
            self.answer(call, error())
