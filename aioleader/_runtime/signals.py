"""SIGTERM for `leader()` and `run()`: stop the work, release, then raise `SystemExit(143)`."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import attrs

from aioleader._aio import Notifier, log
from aioleader._core.errors import LeadershipLost


@attrs.define(eq=False)
class _Trap:
    stop: Callable[[], None]
    task: "asyncio.Task[Any] | None" = attrs.Factory(asyncio.current_task)
    loop: asyncio.AbstractEventLoop = attrs.Factory(asyncio.get_running_loop)
    sprung: bool = False

    @property
    def cancels(self) -> int:
        return self.task.cancelling() if self.task else 0


_traps: list[_Trap] = []
_trap_left = Notifier()
_forking = threading.local()


def _on_sigterm(*_: object) -> None:
    for trap in _traps:
        trap.sprung = True
        trap.loop.call_soon_threadsafe(trap.stop)


@asynccontextmanager
async def exit_on_sigterm(stop: Callable[[], None], *, wanted: bool) -> AsyncIterator[None]:
    """Call `stop` on SIGTERM and exit once the body has ended, unless the signal is spoken for."""
    ours = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _on_sigterm)
    if not (wanted and ours and threading.current_thread() is threading.main_thread()):
        yield
        return
    trap = _Trap(stop)
    _traps.append(trap)
    cancels = trap.cancels
    # Not loop.add_signal_handler: a forked child shares the loop's wake-up pipe, so its SIGTERM
    # would stop the parent; and removing that handler would also remove a later one of the host's.
    signal.signal(signal.SIGTERM, _on_sigterm)
    try:
        try:
            yield
        finally:
            _remove(trap)
    except asyncio.CancelledError:
        if not trap.sprung or any(other.sprung for other in _traps):
            raise  # An enclosing leader() is cancelling this one, and exits in its turn.
    except Exception as error:
        if not trap.sprung:
            raise
        if not isinstance(error, LeadershipLost):
            log.exception("the work raised while it was stopping for SIGTERM")
    if trap.sprung:
        # SystemExit ends the whole loop, so first let the other elections finish their cleanup.
        if not any(other.task is trap.task for other in _traps):
            if trap.cancels > cancels and any(other.sprung for other in _traps):
                raise asyncio.CancelledError  # As above: the one that cancels also waits for us.
            await _trap_left.until(lambda: not any(other.sprung for other in _traps))
        raise SystemExit(128 + signal.SIGTERM)


def _remove(trap: _Trap) -> None:
    if trap in _traps:
        _traps.remove(trap)
        _trap_left.notify()
    _restore_if_unused()


def _restore_if_unused() -> None:
    if not _traps and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


# A child gets the default back. Until it has, the signal is blocked, or an early one would be lost.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _traps else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _traps.clear()
    _restore_if_unused()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
