"""Leases in this process's memory, for the standalone backend and for users' tests."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import attrs

from aioleader._core.errors import BackendError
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


def next_version(last: int) -> int:
    """Microseconds of wall time, so that versions keep rising when a store starts afresh."""
    return max(last + 1, time.time_ns() // 1000)


def apply_write(
    stored: Record | None, record: Record, version: int, *, must_exist: bool = False
) -> Record | Conflict:
    """Return `record` at the new `version`, or a conflict if its uid and version are not those of
    `stored`. A Kubernetes API server checks a write in the same way."""
    base = stored or Record()
    if (base.uid, base.version) != (record.uid, record.version) or (must_exist and not stored):
        return Conflict.CONFLICT
    return attrs.evolve(record, uid=base.uid or str(uuid.uuid4()), version=version)


Subscriber = Callable[[str, Record | None, int, Record | None], None]


class MemoryLeases:
    """The Leases of one namespace. Any thread may use them, and subscribers are called in the
    thread that writes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.version = 0
        self.records: dict[str, Record] = {}
        self._subscribers: dict[str | None, list[Subscriber]] = {}  # `None` is for all names.

    def list(self, names: NameFilter) -> Listing:
        with self.lock:
            records = {name: each for name, each in self.records.items() if names.covers(name)}
            return Listing(records, self.version)

    def write(self, name: str, record: Record) -> Record | Conflict:
        with self.lock:
            result = apply_write(self.records.get(name), record, next_version(self.version))
            if isinstance(result, Record):
                self.records[name] = result
                self._publish(name, result.version)
            return result

    def delete(self, name: str, record: Record) -> Conflict | None:
        with self.lock:
            stored, version = self.records.get(name), next_version(self.version)
            if apply_write(stored, record, version, must_exist=True) is Conflict.CONFLICT:
                return Conflict.CONFLICT
            del self.records[name]
            self._publish(name, version, deleted=stored)
            return None

    def subscribe(self, name: str | None, subscriber: Subscriber) -> None:
        with self.lock:
            self._subscribers.setdefault(name, []).append(subscriber)

    def unsubscribe(self, name: str | None, subscriber: Subscriber) -> None:
        with self.lock:
            self._subscribers[name].remove(subscriber)
            if not self._subscribers[name]:
                del self._subscribers[name]

    def _publish(self, name: str, version: int, deleted: Record | None = None) -> None:
        self.version = version
        for subscriber in (*self._subscribers.get(name, ()), *self._subscribers.get(None, ())):
            subscriber(name, self.records.get(name), version, deleted)


class MemoryStore(Store):
    """One user's access to `MemoryLeases`, on the running loop.

    While `is_cut_off` returns true, requests fail and the watches are silent. With the next change
    after that, a watch catches up with the latest state of each Lease, as a real one does.
    """

    is_in_memory = True

    def __init__(
        self, leases: MemoryLeases, namespace: str, is_cut_off: Callable[[], bool] = lambda: False
    ) -> None:
        super().__init__(leases, namespace)
        self._leases, self._is_cut_off = leases, is_cut_off

    def place(self, name: str | None = None) -> str:
        return "a Lease in memory" if name else f"namespace {self.namespace} in memory"

    async def read(
        self, name: str, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        return self._reach().records.get(name)

    async def write(
        self,
        name: str,
        record: Record,
        *,
        timeout: float,
        fresh: bool = False,
        need: Need = ORDINARY,
    ) -> Record | Conflict:
        return self._reach().write(name, record)

    async def delete(self, name: str, record: Record, *, timeout: float) -> Conflict | None:
        return self._reach().delete(name, record)

    async def list(self, names: NameFilter, *, timeout: float) -> Listing:
        return self._reach().list(names)

    def watch(self, names: NameFilter, watcher: Watcher, *, checked: bool = False) -> OpenWatch:
        loop, leases = asyncio.get_running_loop(), self._leases

        def on_change(
            name: str, record: Record | None, version: int, deleted: Record | None
        ) -> None:
            if names.covers(name):
                with suppress(RuntimeError):  # The watcher's loop has been closed.
                    loop.call_soon_threadsafe(deliver, name, record, version, deleted)

        undelivered: dict[str, tuple[Record | None, int, Record | None]] = {}

        def deliver(name: str, record: Record | None, version: int, deleted: Record | None) -> None:
            undelivered.pop(name, None)
            undelivered[name] = record, version, deleted
            while undelivered and watch in self._open_watches and not self._is_cut_off():
                oldest = next(iter(undelivered))
                watcher.saw(oldest, *undelivered.pop(oldest))

        watch = self._opened(partial(leases.unsubscribe, names.name, on_change))
        with leases.lock:
            leases.subscribe(names.name, on_change)
            if not (checked and names.name):
                for name, record in leases.list(names).records.items():
                    on_change(name, record, record.version, None)
        return watch

    def _reach(self) -> MemoryLeases:
        if self._is_cut_off():
            raise BackendError("cut off from the fake cluster")
        return self._leases


class StandaloneStore(MemoryStore):
    """Leases that one candidate has to itself, so that it leads, or owns all shards, at once."""

    def __init__(self, namespace: str) -> None:
        super().__init__(MemoryLeases(), namespace)
        self.location = ("standalone", namespace)

    def place(self, name: str | None = None) -> str:
        if name:
            return "a standalone Lease, which excludes nobody"
        return "standalone Leases, which exclude nobody"
