"""The SQLite file as a store. Its calls run in threads, one at a time."""

import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from math import inf
from typing import TypeVar

from aioleader._aio import move_on_after
from aioleader._core.record import Record
from aioleader._core.store import (
    ORDINARY,
    Conflict,
    Listing,
    NameFilter,
    Need,
    OpenWatch,
    Store,
    Watcher,
)
from aioleader.backends._local.batch import Batcher, CallQueue
from aioleader.backends._local.file import Change, Key, LeaseFile, Query, Snapshot
from aioleader.backends._local.watch import Poller, Subscription

T = TypeVar("T")

POLL_TIMEOUT = 10.0  # It includes the wait behind this process's own writes.


class SharedFile:
    """The call queue and the poller that all elections on one file and one event loop share."""

    def __init__(self, file: LeaseFile) -> None:
        self.file = file
        self.real_path = os.path.realpath(file.path)
        self._queue = queue = CallQueue()
        self.reads = Batcher[Key, Record | None](file.read, queue, file.busy)
        self.writes = Batcher[Change, Record | Conflict](file.write, queue, file.busy)
        # The checks at an election's start get their own queue. Otherwise they would wait behind
        # reads and writes while another process has the file locked.
        self.checks = Batcher(file.check_rows, CallQueue(), file.busy)
        self.poller = Poller(file, self._read_rows)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for part in (self.reads, self.writes, self.checks, self.poller):
                stack.push_async_callback(part.aclose)

    async def call(self, function: Callable[[float], T], timeout: float) -> T:
        with move_on_after(timeout):
            async with self._queue.lock:
                return await self._queue.call(function, timeout)
        raise self.file.busy()

    async def _read_rows(self, queries: Sequence[Query], locked: bool) -> Snapshot | None:
        if locked:
            return await self.call(partial(self.file.read_rows, queries), POLL_TIMEOUT)
        return await self.call(lambda _: self.file.read_rows_unlocked(queries), POLL_TIMEOUT)


class LocalStore(Store):
    def __init__(self, shared: SharedFile, namespace: str) -> None:
        super().__init__(shared.real_path, namespace)
        self._shared = shared

    def place(self, name: str | None = None) -> str:
        what = f"Lease {self.namespace}/{name} in" if name else f"namespace {self.namespace} of"
        return f"{what} {self._shared.file.path}"

    async def check(self, name: str) -> None:
        await self._shared.checks.submit((self.namespace, name), timeout=inf)

    async def read(
        self, name: str, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        return await self._shared.reads.submit((self.namespace, name), timeout, need)

    async def write(
        self,
        name: str,
        record: Record,
        *,
        timeout: float,
        fresh: bool = False,
        need: Need = ORDINARY,
    ) -> Record | Conflict:
        change = Change((self.namespace, name), record)
        return await self._shared.writes.submit(change, timeout, need)

    async def delete(self, name: str, record: Record, *, timeout: float) -> Conflict | None:
        change = Change((self.namespace, name), record, deletes=True)
        result = await self._shared.writes.submit(change, timeout)
        return result if result is Conflict.CONFLICT else None

    async def list(self, names: NameFilter, *, timeout: float) -> Listing:
        read = partial(self._shared.file.read_listing, self.namespace, names)
        return await self._shared.call(read, timeout)

    def watch(self, names: NameFilter, watcher: Watcher, *, checked: bool = False) -> OpenWatch:
        subscription = Subscription(self.namespace, names, watcher)
        self._shared.poller.add(subscription)
        return self._opened(partial(self._shared.poller.remove, subscription))
