"""Leases in this process's memory, for the standalone backend and for users' tests."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress

import attrs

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


class MemoryLease:
    """One Lease. Any thread may use it."""

    def __init__(self) -> None:
        self.record: Record | None = None
        self.subscribers: list[Callable[[Record | None, int], None]] = []
        self.lock = threading.RLock()
        self._version = 0

    def write(self, record: Record) -> Record | Conflict:
        with self.lock:
            result = apply_write(self.record, record, next_version(self._version))
            if isinstance(result, Record):
                self._publish(result, result.version)
            return result

    def delete(self) -> None:
        with self.lock:
            self._publish(None, next_version(self._version))

    def _publish(self, record: Record | None, version: int) -> None:
        self.record, self._version = record, version
        for subscriber in list(self.subscribers):
            subscriber(record, version)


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

    def record_event(self, record: Record, identity: str, leading: bool) -> None:
        pass

    def _on_change(self, record: Record | None, version: int) -> None:
        with suppress(RuntimeError):  # That user's loop was closed under it.
            self._loop.call_soon_threadsafe(self._deliver, record, version)

    def _deliver(self, record: Record | None, version: int) -> None:
        if self._watcher:
            self._watcher.saw(record, version)
