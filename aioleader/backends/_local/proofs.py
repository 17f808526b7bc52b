"""Proof of death on the local backend: our own lock file, and a look at each holder's."""

import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from aioleader._aio import Tasks, log, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.record import ProcessId
from aioleader.backends._local.lock import (
    NO_LOCK_FILE,
    ProcessLock,
    doubt_of_death,
    is_mark,
    lock_own_file,
    sweep,
)

if TYPE_CHECKING:
    from aioleader.backends._local.store import SharedFile

POLL_PERIOD = 0.01


@asynccontextmanager
async def open_local_proofs(shared: "SharedFile") -> AsyncIterator["LocalProofs | None"]:
    lease_path = Path(shared.real_path)  # So that all who reach it by links see the same locks.
    try:
        lock = await off_loop(lock_own_file, lease_path)
    except BackendError as error:
        _warn_once(str(error))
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


@cache
def _warn_once(cause: str) -> None:
    log.warning("fast failover cannot work here, so a crash will take a lease duration: %s", cause)


class LocalProofs:
    """The `Proofs` of all elections on one file and one event loop."""

    def __init__(self, lease_path: Path, lock: ProcessLock, tasks: Tasks) -> None:
        self.lock = lock
        self.own = ProcessId(lock.mark)
        self._lease_path, self._tasks = lease_path, tasks
        self._watches: dict[str, _LockWatch] = {}

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> "_Following":
        mark = process.fingerprint
        watch = self._watches.get(mark)
        if watch is None or watch.over.is_set():
            watch = _LockWatch()
            if is_mark(mark):
                self._watches[mark] = watch
                self._tasks.spawn(self._watch(mark, watch))
        following = _Following(on_death, watch)
        watch.followers.add(following)
        return following

    async def _watch(self, mark: str, watch: "_LockWatch") -> None:
        try:
            died = await off_loop(self._wait_for_death, mark, watch)
        finally:
            watch.over.set()
            if self._watches.get(mark) is watch:
                del self._watches[mark]
        for following in list(watch.followers) if died else ():
            following.on_death()

    def _wait_for_death(self, mark: str, watch: "_LockWatch") -> bool:
        # Not a blocking flock, which nothing could end while the holder lives.
        while doubt := doubt_of_death(self._lease_path, mark):
            watch.doubt = doubt
            if watch.over.wait(POLL_PERIOD):
                return False
        return True


@attrs.define
class _LockWatch:
    """One thread that looks at one process's file, for all the elections that it leads."""

    followers: set["_Following"] = attrs.Factory(set)
    over: threading.Event = attrs.Factory(threading.Event)
    doubt: str = NO_LOCK_FILE
    """Why the thread's last look gave no proof."""


@attrs.frozen(eq=False)
class _Following:
    on_death: Callable[[], None]
    _watch: _LockWatch

    def refresh(self, silent_for: float) -> None:
        pass

    def why_no_proof(self) -> str:
        return self._watch.doubt

    def close(self) -> None:
        self._watch.followers.remove(self)
        if not self._watch.followers:
            self._watch.over.set()
