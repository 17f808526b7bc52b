"""Child processes that work has started through asyncio, with their own children.

A command such as `pg_dump | gzip` runs under a shell, and a signal to that shell alone would leave
both programs running. A process group would reach them, but would also cut them off from the
terminal. So on Linux the descendants are read from /proc, and elsewhere only the child is known.
"""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aioleader._runtime.work.pieces import Piece, Stage

POLL_INTERVAL = 0.02
"""How often to check whether a child's descendants have exited, since no signal tells us."""

_SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)

_alive: set["ChildProcess"] = set()


def kill_all() -> None:
    """Kill the child processes of all work, before this process exits. Any thread may call it."""
    for child in list(_alive):
        child.send(_SIGKILL)


class ChildProcess(Piece):
    """A child process. `on_end` is called when it has exited, with every descendant we know of."""

    def __init__(self, transport: asyncio.SubprocessTransport, on_end: Callable[[], None]) -> None:
        self._transport, self._on_end = transport, on_end
        self._pid, self._owner = transport.get_pid(), os.getpid()
        self._descendants: dict[int, str] = {}
        """Each descendant's start time, by pid. It tells them from new processes with that pid."""
        _alive.add(self)

    def on_exit(self) -> None:
        if self.runs_off_loop:
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self.on_exit)
        elif self in _alive:
            self.forget()
            self._on_end()

    def forget(self) -> None:
        _alive.discard(self)

    @property
    def runs_off_loop(self) -> bool:
        return bool(self._running_ids())

    def _running_ids(self) -> list[int]:
        ids = [pid for pid, began in list(self._descendants.items()) if _start_time(pid) == began]
        # While the loop is blocked the transport learns of no exit, but /proc shows it.
        has_exited = self._transport.get_returncode() is not None or (
            _start_time(self._owner) and not _start_time(self._pid)
        )
        return ids if has_exited else [self._pid, *ids]

    def find_descendants(self) -> None:
        """Call this before anyone signals the child. Once that has died, as a shell does at any
        signal, its descendants get a new parent and can no longer be found."""
        unvisited = self._running_ids()
        while unvisited:
            for pid in _children_of(unvisited.pop()):
                if (began := _start_time(pid)) and self._descendants.get(pid) != began:
                    self._descendants[pid] = began
                    unvisited.append(pid)

    def begin_stop(self, *, lost: bool) -> None:
        self.find_descendants()  # The application's cleanup may signal the child by its id.

    def finish_stop(self) -> None:
        self.stage = Stage.RECANCELLING

    def is_due(self) -> bool:
        """A process is signalled as soon as the task that started it is cancelled. That task's
        cleanup may be waiting for the process, so waiting for the task could deadlock."""
        parent_is_cancelled = bool(self.parent and self.parent.is_cancelled)
        return super().is_due() or (parent_is_cancelled and not self.is_cleanup)

    def interrupt(self) -> None:
        self.send(_SIGKILL if self.stage is Stage.RECANCELLING else signal.SIGTERM)

    def send(self, number: int) -> None:
        if os.getpid() == self._owner:  # A fork of this process must not kill our children.
            self.find_descendants()
            for pid in self._running_ids():
                with suppress(OSError):  # It has just exited, or now runs as another user.
                    os.kill(pid, number)

    def describe_if_busy(self) -> str:
        return f"the child process {self._pid}"

    def stack(self) -> str:
        return f"  ({self.describe_if_busy()})"


def _start_time(pid: int) -> str | None:
    """When a process started, from /proc. `None` if it has exited or is a zombie."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in (b"Z", b"X") else fields[18].decode()


def _children_of(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children
