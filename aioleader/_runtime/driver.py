"""The driver of an election: one `Campaign`, on one Lease."""

import secrets
from collections.abc import Sequence

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign
from aioleader._core.record import Record
from aioleader._core.store import NameFilter, Need, OpenWatch, Purpose, Store
from aioleader._runtime.base_driver import BaseDriver, Result
from aioleader._runtime.clock import Clock
from aioleader._runtime.memory import Memory
from aioleader._runtime.observers import Observer
from aioleader._runtime.options import Options
from aioleader._runtime.terms.table import TermManager
from aioleader.backends._process_hooks import ProcessHooks

REPLY_GRACE = 0.2
"""How long the reply to a release is awaited once the watch has confirmed it. To cancel the request
would close its connection, and cost the next election that stops a handshake."""


class Driver(BaseDriver):
    _crash_message = "the election crashed"

    def __init__(
        self,
        options: Options,
        identity: str,
        store: Store,
        clock: Clock,
        observers: Sequence[Observer],
        hooks: ProcessHooks,
        memory: Memory,
    ) -> None:
        self.store, self.memory = store, memory
        self.location = (store.location, options.name)
        self._watch: OpenWatch | None = None
        seed, preference = secrets.randbits(64), options.preference
        self.campaign = Campaign(
            identity, options.address, options.timing, seed, None, preference, memory.copy
        )
        super().__init__(options, identity, self.campaign, clock, observers, hooks)

    def _make_terms(self) -> TermManager:
        saved, feed = self.campaign.saved, self.feed
        return TermManager(
            self.options, saved, self.clock, self._observers, feed, self.loop_is_closing
        )

    async def _prepare_and_watch(self) -> None:
        await self.store.prepare()
        if not self.done.done():
            self._watch = self.store.watch(NameFilter(self.options.name), self, checked=True)

    def memory_to_keep(self) -> Memory:
        """A process that `FakeCluster` has killed remembers nothing."""
        kept = Memory(self.campaign.copy_to_remember(), self.memory.last_tries)
        return Memory() if self.killed else kept

    def start_standing_back(self, seconds: float) -> None:
        self.feed_when_ready(m.StandBack(seconds))

    def note_terminating(self) -> None:
        self.feed_when_ready(m.Terminating())

    def saw(self, name: str, record: Record | None, version: int) -> None:
        self.feed(m.Watched(record, version))

    async def _perform(self, request: m.Request, need: Need) -> Result:
        return await self._read_or_write(self.store, self.options.name, request, need)

    def _grace_for_requests(self) -> float:
        released = self._last_purpose is Purpose.RELEASE and self.campaign.holds_nothing
        return REPLY_GRACE if released else 0

    def rewatch(self, silent_for: float) -> None:
        if self._watch:
            self._watch.rewatch(silent_for)
