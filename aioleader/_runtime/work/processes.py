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

from aioleader._runtime.work import procfs
from aioleader._runtime.work.orphans import Orphans, search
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

    def __init__(
        self, transport: asyncio.SubprocessTransport, orphans: Orphans, on_end: Callable[[], None]
    ) -> None:
        self._transport, self._orphans, self._on_end = transport, orphans, on_end
        self.pid, self._owner = transport.get_pid(), os.getpid()
        self._descendants: dict[int, bytes] = {}
        """Each descendant's start time, by pid."""
        self._last_signal: int | None = None
        self._signalled: set[int] = set()
        _alive.add(self)

    def on_exit(self) -> None:
        """The child itself has exited. Poll until all of its descendants have too."""
        if self not in _alive:
            return
        # Ask again after the search, since another thread's search may have been first.
        if self._running_ids() or not _search_for_orphans() or self._running_ids():
            if self._last_signal:  # An orphan that was found only now has missed it.
                self._signal(set(self._running_ids()) - self._signalled, self._last_signal)
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self.on_exit)
        else:
            self.forget()
            self._on_end()

    def forget(self) -> None:
        _alive.discard(self)

    @property
    def runs_off_loop(self) -> bool:
        if self._running_ids():
            return True
        _search_for_orphans()  # While the loop is blocked, `on_exit` does not run.
        return bool(self._running_ids())

    def _running_ids(self) -> list[int]:
        known = list(self._descendants.items())
        ids = {pid for pid, began in known if procfs.start_time(pid) == began}
        ids.update(self._orphans.running(self.pid))
        # While the loop is blocked the transport learns of no exit, but /proc shows it.
        has_exited = self._transport.get_returncode() is not None or (
            procfs.start_time(self._owner) and not procfs.start_time(self.pid)
        )
        return list(ids) if has_exited else [self.pid, *ids]

    def find_descendants(self) -> None:
        """Call this before anyone signals the child. Once that has died, as a shell does at any
        signal, those that have changed their session or environment can no longer be found."""
        unvisited = self._running_ids()
        while unvisited:
            for pid in procfs.children(unvisited.pop()):
                if (began := procfs.start_time(pid)) and self._descendants.get(pid) != began:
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
            _search_for_orphans()
            self.find_descendants()
            self._signal(set(self._running_ids()), number)

    def _signal(self, pids: set[int], number: int) -> None:
        self._last_signal = number
        self._signalled |= pids
        # The child goes first, so that it cannot answer a descendant's end by starting another.
        for pid in sorted(pids, key=lambda pid: pid != self.pid):
            with suppress(OSError):  # It has just exited, or now runs as another user.
                os.kill(pid, number)

    def describe_if_busy(self) -> str | None:
        running = self._running_ids()
        return f"the child process {running[0]}" if running else None

    def stack(self) -> str:
        return f"  ({self.describe_if_busy() or 'a child process that has just exited'})"


def _search_for_orphans() -> bool:
    return search({child.pid for child in list(_alive)})
