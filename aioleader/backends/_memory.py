"""Leases in this process's memory, for the standalone backend and for users' tests."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress

import attrs

from aioleader._core.directory import DirectoryWatcher, Listing, NameFilter
from aioleader._core.record import Record
from aioleader._core.store import ORDINARY, Conflict, Need, Watcher


def next_version(last: int) -> int:
    """Microseconds of wall time, so that versions keep rising when a store starts afresh."""
    return max(last + 1, time.time_ns() // 1000)


def apply_write(stored: Record | None, record: Record, version: int) -> Record | Conflict:
    """The conditional write, as a Kubernetes API server does it."""
    base = stored or Record()
    if (base.uid, base.version) != (record.uid, record.version):
        return Conflict.CONFLICT
    return attrs.evolve(record, uid=base.uid or str(uuid.uuid4()), version=version)


class MemoryLeases:
    """All the Leases of one backend. Any thread may use them.

    They share one lock and one run of versions, as a cluster's do, so that a list is consistent.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.version = 0
        self.subscribers: list[Callable[[MemoryLease, int], None]] = []
        self._leases: dict[tuple[str, str], MemoryLease] = {}

    def lease(self, name: str, namespace: str | None) -> "MemoryLease":
        key = (namespace or "default", name)
        with self.lock:
            return self._leases.setdefault(key, MemoryLease(self, *key))

    def records(self, namespace: str, names: NameFilter) -> dict[str, Record]:
        with self.lock:
            return {
                lease.name: lease.record
                for lease in self._leases.values()
                if lease.record and lease.namespace == namespace and names.covers(lease.name)
            }


class MemoryLease:
    """The place of one Lease, which need not exist. Subscribers run in the writer's thread."""

    def __init__(self, owner: MemoryLeases, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.record: Record | None = None
        self.subscribers: list[Callable[[Record | None, int], None]] = []
        self.lock = owner.lock
        self._owner = owner

    def write(self, record: Record) -> Record | Conflict:
        with self.lock:
            result = apply_write(self.record, record, next_version(self._owner.version))
            if isinstance(result, Record):
                self._publish(result, result.version)
            return result

    def delete(self) -> None:
        with self.lock:
            self._publish(None, next_version(self._owner.version))

    def _publish(self, record: Record | None, version: int) -> None:
        self.record, self._owner.version = record, version
        for subscriber in list(self.subscribers):
            subscriber(record, version)
        for subscriber_to_all in list(self._owner.subscribers):
            subscriber_to_all(self, version)


class MemoryStore:
    """One user's access to a `MemoryLease`, on the running loop."""

    place = "a Lease in memory"

    def __init__(self, lease: MemoryLease) -> None:
        self.location: Hashable = lease
        self._lease = lease
        self._loop = asyncio.get_running_loop()
        self._watcher: Watcher | None = None

    def close(self) -> None:
        if self._watcher:
            self._watcher = None
            self._lease.subscribers.remove(self._on_change)

    def server_time(self) -> float | None:
        return None

    async def prepare(self) -> None:
        pass

    async def read(
        self, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        return self._lease.record

    async def write(
        self, record: Record, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | Conflict:
        return self._lease.write(record)

    def watch(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._lease.subscribers.append(self._on_change)

    def rewatch(self, silent_for: float) -> None:
        pass

    def record_event(self, record: Record, message: str) -> None:
        pass

    def _on_change(self, record: Record | None, version: int) -> None:
        with suppress(RuntimeError):  # That user's loop has been closed.
            self._loop.call_soon_threadsafe(self._deliver, record, version)

    def _deliver(self, record: Record | None, version: int) -> None:
        if self._watcher:
            self._watcher.saw(record, version)


class MemoryDirectory:
    """One user's view of `MemoryLeases`, on the running loop."""

    def __init__(self, leases: MemoryLeases, namespace: str, names: NameFilter) -> None:
        self.place = f"namespace {namespace} in memory"
        self._leases, self._namespace, self._names = leases, namespace, names
        self._loop = asyncio.get_running_loop()
        self._watcher: DirectoryWatcher | None = None

    def close(self) -> None:
        if self._watcher:
            self._watcher = None
            self._leases.subscribers.remove(self._on_change)

    async def list(self, *, timeout: float) -> Listing:
        with self._leases.lock:
            records = self._leases.records(self._namespace, self._names)
            return Listing(records, self._leases.version)

    def watch(self, watcher: DirectoryWatcher, *, checked: bool = False) -> None:
        self._watcher = watcher
        with self._leases.lock:
            self._leases.subscribers.append(self._on_change)
            for name, record in self._leases.records(self._namespace, self._names).items():
                self._loop.call_soon(self._deliver, name, record, record.version)

    def rewatch(self, silent_for: float) -> None:
        pass

    def _on_change(self, lease: MemoryLease, version: int) -> None:
        if lease.namespace == self._namespace and self._names.covers(lease.name):
            with suppress(RuntimeError):  # That user's loop has been closed.
                self._loop.call_soon_threadsafe(self._deliver, lease.name, lease.record, version)

    def _deliver(self, name: str, record: Record | None, version: int) -> None:
        if self._watcher:
            self._watcher.saw(name, record, version)
