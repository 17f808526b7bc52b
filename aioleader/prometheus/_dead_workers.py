"""In multiprocess mode, a worker's gauges count until someone calls `mark_process_dead`. uvicorn
has no hook for that, so the living workers do it.

Each worker locks a file that is named after its process id, and the kernel frees that lock when
the worker ends. It is a POSIX record lock, which a forked child does not inherit.
"""

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from aioleader._environment import raw_variable

if sys.platform != "win32":
    import fcntl

_LOCK_NAME = re.compile(r"aioleader_([1-9][0-9]{0,8})\.lock")
_locked: set[Path] = set()


class _DeadWorkers:
    def __init__(self) -> None:
        self._due = -inf

    def sweep(self, *, at_once: bool = False) -> None:
        """Forget the workers that have ended. Without `at_once`, look at most once a second."""
        # The value is not stripped, to match prometheus_client.
        folder = raw_variable("PROMETHEUS_MULTIPROC_DIR")
        if folder and os.name == "posix" and (at_once or time.monotonic() >= self._due):
            self._due = time.monotonic() + 1
            with suppress(OSError):  # Metrics must never stop an election.
                _announce_this_worker(Path(folder))
                forget_dead_workers(Path(folder), mark_process_dead)


dead_workers = _DeadWorkers()


def _announce_this_worker(folder: Path) -> None:
    """Lock this process's file, for as long as the process lives. Raises `OSError`."""
    path = folder / f"aioleader_{os.getpid()}.lock"
    if path not in _locked:
        # Add the path before locking. Otherwise, if locking fails, each later call would try again
        # and leak a file descriptor.
        _locked.add(path)
        fcntl.lockf(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), fcntl.LOCK_EX)


def forget_dead_workers(folder: Path, forget: Callable[[int], None]) -> None:
    """Call `forget` with the id of each worker that has ended, and remove its file."""
    for path in folder.glob("aioleader_*.lock"):
        if not (name := _LOCK_NAME.fullmatch(path.name)):
            continue
        # A worker has ended only if no process has its id and its file is not locked. The lock
        # alone would miss a new worker that has reused the id and not locked the file yet. The id
        # alone would miss a worker in another container, whose ids are not ours.
        with suppress(OSError):
            try:
                os.kill(int(name[1]), 0)
            except ProcessLookupError:
                with path.open("rb") as file:
                    fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    forget(int(name[1]))
                    path.unlink()
