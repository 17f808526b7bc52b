"""Watches on the local file. SQLite has no notifications, so one poller looks for changes."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence

import attrs

from aioleader._aio import Tasks, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.store import NameFilter, Watcher
from aioleader._log import log
from aioleader.backends._local.file import LeaseFile, Query, Rows, Snapshot, parse_row

POLL_PERIOD = 0.01
PAUSE_AFTER_FAILURE = 0.25
UNLOCKED_TRIES = 20
"""The poller normally reads without locking the file. After this many reads in a row have
overlapped a write, it takes the lock. That gets it past writers that never pause, and undoes the
half-done write of one that was killed."""


@attrs.define(eq=False)
class Subscription:
    """One watcher, and the rows that were last reported to it."""

    namespace: str
    names: NameFilter
    watcher: Watcher
    _rows: Rows = attrs.Factory(dict)  # As last read. Only a row that differs is parsed.
    # By name, the version of each Lease as it was last reported to the watcher.
    _versions: dict[str, int] = attrs.Factory(dict)

    def update(self, rows: Rows, file_version: int) -> None:
        """Tell the watcher how `rows` differ from those of the previous call, oldest change
        first."""
        before, self._rows = self._rows, rows
        # A corrupt row is passed over: it is no deletion, and a read of it says what is wrong.
        changed = [
            (name, record)
            for name, row in rows.items()
            if row != before.get(name) and (record := parse_row(row))
        ]
        for name, record in sorted(changed, key=lambda change: change[1].version):
            self._versions[name] = record.version
            self.watcher.saw(name, record, record.version)
        for name in self._versions.keys() - rows.keys():
            # A removed file has version 0, which the watcher would ignore as outdated.
            self.watcher.saw(name, None, max(file_version, self._versions.pop(name) + 1))


class Poller:
    """Reads the watched rows, and no others, whenever the file's size or time changes.

    `read` takes the queries, and whether to lock the file. Without the lock it returns `None` if a
    write disturbed it.
    """

    def __init__(
        self,
        file: LeaseFile,
        read: Callable[[Sequence[Query], bool], Awaitable[Snapshot | None]],
    ) -> None:
        self._file, self._read = file, read
        self._subscriptions: set[Subscription] = set()
        self._tasks = Tasks()
        self._started = False
        self._failing = False
        # `LeaseFile.change_token()` from just before the last read.
        self._change_token: object = None
        self._read_anyway = False
        self._disturbed_reads = 0
        self._closed = threading.Event()

    def add(self, subscription: Subscription) -> None:
        self._subscriptions.add(subscription)
        self._read_anyway = True
        if not self._started:
            self._started = True
            self._tasks.spawn(self._run())
        if self._failing:
            subscription.watcher.watching(False)

    def remove(self, subscription: Subscription) -> None:
        self._subscriptions.discard(subscription)

    async def aclose(self) -> None:
        await self._tasks.close()

    async def _run(self) -> None:
        try:
            while True:
                try:
                    await self._poll()
                except Exception as error:  # The watchers then poll, and get the error themselves.
                    if not (isinstance(error, BackendError) or self._failing):
                        log.exception("the watch on %s met an unexpected error", self._file.path)
                    self._read_anyway = True
                    self._set_failing(True)
                    await asyncio.sleep(PAUSE_AFTER_FAILURE)
        finally:
            self._closed.set()

    async def _poll(self) -> None:
        token = await off_loop(self._wait_for_change)
        # Two writes in quick succession can leave the file with the same size and mtime, so each
        # change is followed by one more read.
        self._read_anyway = token != self._change_token
        self._change_token = token
        subscriptions = list(self._subscriptions)
        queries = [(each.namespace, each.names) for each in subscriptions]
        snapshot = await self._read(queries, self._disturbed_reads >= UNLOCKED_TRIES)
        if snapshot is None:
            self._disturbed_reads += 1
            self._read_anyway = True
            return
        found, version = snapshot
        self._disturbed_reads = 0
        self._set_failing(False)
        for subscription, rows in zip(subscriptions, found, strict=True):
            if subscription in self._subscriptions:
                subscription.update(rows, version)

    def _wait_for_change(self) -> object:
        while not self._closed.wait(POLL_PERIOD):
            token = self._file.change_token()
            if token != self._change_token or self._read_anyway:
                return token
        return None

    def _set_failing(self, failing: bool) -> None:
        if failing != self._failing:
            self._failing = failing
            for subscription in list(self._subscriptions):
                subscription.watcher.watching(not failing)
