"""Proof of death on the local backend: we lock a file of our own, and poll each holder's."""

import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from aioleader._aio import Tasks, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.record import ProcessId
from aioleader._death_watch import DeathWatch, DeathWatches, Follower
from aioleader._log import LogLimiter
from aioleader.backends._local.lock import (
    NO_LOCK_FILE,
    ProcessLock,
    doubt_of_death,
    is_fingerprint,
    lock_own_file,
    sweep,
)

if TYPE_CHECKING:
    from aioleader.backends._local.store import SharedFile

POLL_PERIOD = 0.01

_warnings = LogLimiter()


@asynccontextmanager
async def open_local_proofs(shared: "SharedFile") -> AsyncIterator["LocalProofs | None"]:
    lease_path = Path(shared.real_path)  # Processes that use a symlink must see the same locks.
    try:
        lock = await off_loop(lock_own_file, lease_path)
    except BackendError as error:
        message = (
            "fast failover cannot work here, so a takeover after a crash will take a lease "
            "duration: %s"
        )
        _warnings.warn(str(error), message, error)
        lock = None
    if lock is None:  # Where our own lock does not work, a holder's free lock proves nothing.
        yield None
        return
    await off_loop(sweep, lease_path, shared.file)
    tasks = Tasks()
    try:
        yield LocalProofs(lease_path, lock, tasks)
    finally:
        await tasks.close()


class LocalProofs:
    """Detects that a holder's process has died, for all elections on one file and event loop."""

    def __init__(self, lease_path: Path, lock: ProcessLock, tasks: Tasks) -> None:
        self.lock = lock
        self.own = ProcessId(lock.fingerprint)
        self._watches = DeathWatches(lambda fingerprint: _LockWatch(lease_path, fingerprint, tasks))

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> Follower:
        return self._watches.follow(process.fingerprint, process.fingerprint, on_death)


class _LockWatch(DeathWatch):
    """A thread that polls one process's lock file. A blocking flock could not be interrupted."""

    def __init__(self, lease_path: Path, fingerprint: str, tasks: Tasks) -> None:
        super().__init__(NO_LOCK_FILE)
        self._lease_path, self._fingerprint = lease_path, fingerprint
        self._closed = threading.Event()
        if is_fingerprint(fingerprint):
            tasks.spawn(self._run())

    def close(self) -> None:
        self._closed.set()

    async def _run(self) -> None:
        try:
            if await off_loop(self._wait_for_death):
                self.report_dead({self._fingerprint})
        finally:
            self.close()  # If this task is cancelled, the thread has to end too.

    def _wait_for_death(self) -> bool:
        while doubt := doubt_of_death(self._lease_path, self._fingerprint):
            self.doubt = doubt
            if self._closed.wait(POLL_PERIOD):
                return False
        return True
