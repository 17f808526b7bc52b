"""The SQLite file as a store: its calls run in threads, and one poller serves every watcher."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import anyio

from aioleader._aio import Tasks, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.store import ORDINARY, Conflict, Need, Watcher
from aioleader.backends._local_file import Key, LeaseFile

T = TypeVar("T")

POLL_PERIOD = 0.01


@asynccontextmanager
async def connect(path: Path) -> AsyncIterator["Connection"]:
    connection = Connection(LeaseFile(path), await off_loop(os.path.realpath, path))
    await off_loop(connection.file.check)
    tasks = Tasks()
    tasks.spawn(connection.poll())
    try:
        yield connection
    finally:
        await tasks.close()


class Connection:
    def __init__(self, file: LeaseFile, real_path: str) -> None:
        self.file = file
        self.real_path = real_path
        self.stores: set[LocalStore] = set()
        self._closed = threading.Event()
        self._turn = asyncio.Lock()  # SQLite takes one writer at a time, and makes others sleep.

    @contextmanager
    def lease(self, name: str, namespace: str) -> Iterator["LocalStore"]:
        store = LocalStore(self, (namespace, name))
        self.stores.add(store)
        try:
            yield store
        finally:
            self.stores.remove(store)

    async def call(self, function: Callable[..., T], *args: object, timeout: float) -> T:
        with anyio.move_on_after(timeout):
            async with self._turn:
                return await off_loop(function, *args, timeout)
        raise BackendError(f"the Lease file {self.file.path} stayed busy for {timeout:g} s")

    async def poll(self) -> None:
        last: object = None
        stirring = True
        try:
            while True:
                fingerprint = await off_loop(self._next_fingerprint, last, stirring)
                with suppress(BackendError):  # The elections' own requests report it.
                    records, version = await self.call(self.file.read_all, timeout=1)
                    # Look once more after a change: two writes can share one tick of its clock.
                    last, stirring = fingerprint, fingerprint != last
                    for store in list(self.stores):
                        store.show(records.get(store.key), version)
        finally:
            self._closed.set()

    def _next_fingerprint(self, last: object, at_once: bool) -> object:
        while not self._closed.wait(POLL_PERIOD):
            if (fingerprint := self.file.fingerprint()) != last or at_once:
                return fingerprint
        return None


class LocalStore:
    def __init__(self, connection: Connection, key: Key) -> None:
        self.key = key
        self.location = (connection.real_path, *key)
        self.place = f"Lease {key[0]}/{key[1]} in {connection.file.path}"
        self._connection = connection
        self._watcher: Watcher | None = None
        self._shown: Record | None = None

    async def prepare(self) -> None:
        pass

    async def read(
        self, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        return await self._connection.call(self._connection.file.read, self.key, timeout=timeout)

    async def write(
        self, record: Record, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | Conflict:
        file = self._connection.file
        return await self._connection.call(file.write, self.key, record, timeout=timeout)

    def watch(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def show(self, record: Record | None, file_version: int) -> None:
        last = self._shown
        if self._watcher is None or record == last:
            return
        self._shown = record
        if record:
            self._watcher.saw(record, record.version)
        elif last:  # A new file starts from version 0, which would pass for old news.
            self._watcher.saw(None, max(file_version, last.version + 1))

    def rewatch(self, silent_for: float) -> None:
        pass

    def record_event(self, record: Record, identity: str, leading: bool) -> None:
        pass
