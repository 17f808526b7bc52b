"""The SQLite file as stores and directories. Its calls run in threads, one at a time."""

import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from math import inf
from typing import TypeVar

import attrs

from aioleader._aio import move_on_after
from aioleader._core.directory import DirectoryWatcher, Listing, NameFilter
from aioleader._core.record import Record
from aioleader._core.store import ORDINARY, Conflict, Need, Watcher
from aioleader.backends._local_batch import Batcher, CallQueue
from aioleader.backends._local_file import Key, LeaseFile, Query, Snapshot
from aioleader.backends._local_watch import Poller, Subscription

T = TypeVar("T")

POLL_TIMEOUT = 10.0  # It includes the wait behind this process's own writes.


class SharedFile:
    """What the users of one file on one event loop share."""

    def __init__(self, file: LeaseFile) -> None:
        self.file = file
        self.real_path = os.path.realpath(file.path)
        self._queue = queue = CallQueue()
        self.reads = Batcher[Key, Record | None](file.read, queue, file.busy)
        self.writes = Batcher[tuple[Key, Record], Record | Conflict](file.write, queue, file.busy)
        # A queue of its own, so that a file which is locked holds up no election's entry.
        self._checks = Batcher(file.check_rows, CallQueue(), file.busy)
        self.poller = Poller(file, self._read_rows)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for part in (self.reads, self.writes, self._checks, self.poller):
                stack.push_async_callback(part.aclose)

    async def check(self, key: Key) -> None:
        """Raise `ConfigurationError` if the file cannot serve this Lease."""
        await self._checks.submit(key, timeout=inf)

    async def call(self, function: Callable[[float], T], timeout: float) -> T:
        with move_on_after(timeout):
            async with self._queue.lock:
                return await self._queue.call(function, timeout)
        raise self.file.busy()

    async def _read_rows(self, queries: Sequence[Query], locked: bool) -> Snapshot | None:
        if locked:
            return await self.call(partial(self.file.read_rows, queries), POLL_TIMEOUT)
        return await self.call(lambda _: self.file.read_rows_unlocked(queries), POLL_TIMEOUT)


class LocalDirectory:
    def __init__(self, shared: SharedFile, namespace: str, names: NameFilter) -> None:
        self.place = f"namespace {namespace} of {shared.file.path}"
        self._shared, self._query = shared, (namespace, names)
        self._subscription: Subscription | None = None

    def close(self) -> None:
        if self._subscription:
            self._shared.poller.remove(self._subscription)

    async def list(self, *, timeout: float) -> Listing:
        read = partial(self._shared.file.read_listing, *self._query)
        return await self._shared.call(read, timeout)

    def watch(self, watcher: DirectoryWatcher, *, checked: bool = False) -> None:
        self._subscription = Subscription(*self._query, watcher)
        self._shared.poller.add(self._subscription)

    def rewatch(self, silent_for: float) -> None:
        pass


@attrs.frozen
class _OneLeaseWatcher:
    """Lets a store's watcher follow a directory of one Lease."""

    _watcher: Watcher

    def saw(self, name: str, record: Record | None, version: int) -> None:
        self._watcher.saw(record, version)

    def watching(self, live: bool) -> None:
        self._watcher.watching(live)


class LocalStore:
    def __init__(self, shared: SharedFile, key: Key) -> None:
        self.place = f"Lease {key[0]}/{key[1]} in {shared.file.path}"
        self.location = (shared.real_path, *key)
        self._shared, self._key = shared, key
        self._directory = LocalDirectory(shared, key[0], NameFilter(key[1]))

    def close(self) -> None:
        self._directory.close()

    def server_time(self) -> float | None:
        return None

    async def prepare(self) -> None:
        pass

    async def read(
        self, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        return await self._shared.reads.submit(self._key, timeout, need)

    async def write(
        self, record: Record, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | Conflict:
        return await self._shared.writes.submit((self._key, record), timeout, need)

    def watch(self, watcher: Watcher) -> None:
        self._directory.watch(_OneLeaseWatcher(watcher))

    def rewatch(self, silent_for: float) -> None:
        pass

    def record_event(self, record: Record, message: str) -> None:
        pass
