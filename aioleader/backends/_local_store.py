"""The SQLite file as stores and directories. Its calls run in threads, one at a time."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import anyio
import attrs

from aioleader._aio import off_loop
from aioleader._core.directory import DirectoryWatcher, Listing, Selection
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.store import ORDINARY, Conflict, Need, Watcher
from aioleader.backends._local_file import Key, LeaseFile, Query, Rows
from aioleader.backends._local_watch import Poller, Subscription

T = TypeVar("T")


class SharedFile:
    """What the users of one file on one event loop share."""

    def __init__(self, file: LeaseFile) -> None:
        self.file = file
        self.real_path = os.path.realpath(file.path)
        self.poller = Poller(file, self._read_rows)
        # SQLite takes one writer at a time, and makes the others sleep for longer than a write.
        self._calling = asyncio.Lock()
        # A lock of its own, so that a thousand elections that start delay no renewal.
        self._checking = asyncio.Lock()

    async def aclose(self) -> None:
        await self.poller.aclose()

    async def check(self, key: Key) -> None:
        """Raise `ConfigurationError` if the file cannot serve this Lease."""
        async with self._checking:
            await off_loop(self.file.check, key)

    async def call(self, function: Callable[..., T], *args: object, timeout: float) -> T:
        with anyio.move_on_after(timeout):
            async with self._calling:
                return await off_loop(function, *args, timeout)
        raise BackendError(f"the Lease file {self.file.path} stayed busy for {timeout:g} s")

    async def _read_rows(self, queries: Sequence[Query]) -> tuple[list[Rows], int]:
        return await self.call(self.file.read_rows, queries, timeout=1)


class LocalDirectory:
    def __init__(self, shared: SharedFile, namespace: str, selection: Selection) -> None:
        self.place = f"namespace {namespace} of {shared.file.path}"
        self._shared, self._query = shared, (namespace, selection)
        self._subscription: Subscription | None = None

    def close(self) -> None:
        if self._subscription:
            self._shared.poller.remove(self._subscription)

    async def list(self, *, timeout: float) -> Listing:
        read = self._shared.file.read_listing
        return await self._shared.call(read, *self._query, timeout=timeout)

    def watch(self, watcher: DirectoryWatcher) -> None:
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
        self._directory = LocalDirectory(shared, key[0], Selection(key[1]))

    def close(self) -> None:
        self._directory.close()

    async def prepare(self) -> None:
        pass

    async def read(
        self, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        return await self._shared.call(self._shared.file.read, self._key, timeout=timeout)

    async def write(
        self, record: Record, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | Conflict:
        file = self._shared.file
        return await self._shared.call(file.write, self._key, record, timeout=timeout)

    def watch(self, watcher: Watcher) -> None:
        self._directory.watch(_OneLeaseWatcher(watcher))

    def rewatch(self, silent_for: float) -> None:
        pass

    def record_event(self, record: Record, identity: str, leading: bool) -> None:
        pass
