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
from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._runtime.work import caller_is_work


@attrs.define(eq=False)
class _Receiver:
    """One `leader()` or `run()` that answers SIGTERM."""

    stop: Callable[[], None]
    task: "asyncio.Task[Any] | None" = attrs.Factory(asyncio.current_task)
    loop: asyncio.AbstractEventLoop = attrs.Factory(asyncio.get_running_loop)
    signalled: bool = False

    @property
    def cancels(self) -> int:
        return self.task.cancelling() if self.task else 0


_receivers: list[_Receiver] = []
_all_left = Notifier()
_forking = threading.local()


def _on_sigterm(*_: object) -> None:
    for receiver in _receivers:
        receiver.signalled = True
        receiver.loop.call_soon_threadsafe(receiver.stop)


@asynccontextmanager
async def exit_on_sigterm(stop: Callable[[], None], *, wanted: bool) -> AsyncIterator[None]:
    """Call `stop` on SIGTERM and exit once the body has ended, unless the signal is spoken for."""
    ours = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _on_sigterm)
    if not (wanted and ours and threading.current_thread() is threading.main_thread()):
        yield
        return
    receiver = _Receiver(stop)
    _receivers.append(receiver)
    cancels = receiver.cancels
    # Not loop.add_signal_handler: a forked child shares the loop's wake-up pipe, so its SIGTERM
    # would stop the parent; and removing that handler would also remove a later one of the host's.
    signal.signal(signal.SIGTERM, _on_sigterm)
    try:
        try:
            yield
        finally:
            _remove(receiver)
    except asyncio.CancelledError:
        if not receiver.signalled or any(other.signalled for other in _receivers):
            raise  # An enclosing leader() is cancelling this one, and exits in its turn.
    except Exception as error:
        if not receiver.signalled:
            raise
        if not isinstance(error, LeadershipLost):
            log.exception("the work raised while it was stopping for SIGTERM")
    if receiver.signalled:
        # SystemExit ends the whole loop, so first let the other elections finish their cleanup.
        if not any(other.task is receiver.task for other in _receivers):
            if receiver.cancels > cancels and any(other.signalled for other in _receivers):
                raise asyncio.CancelledError  # As above: the one that cancels also waits for us.
            if caller_is_work() and any(other.signalled for other in _receivers):
                raise LeadershipLost(LossReason.STOPPED)  # So does one that holds its cancel back.
            await _all_left.until(lambda: not any(other.signalled for other in _receivers))
        raise _quiet_exit(receiver.loop)


def _quiet_exit(loop: asyncio.AbstractEventLoop) -> SystemExit:
    """`SystemExit` in a task stops the loop at once, so nobody gets to read that task's result.
    asyncio would log a traceback for it, and for each task that awaited it."""
    error, handler = SystemExit(128 + signal.SIGTERM), loop.get_exception_handler()

    def report_others(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if context.get("exception") is error:
            return
        if handler:
            handler(loop, context)
        else:
            loop.default_exception_handler(context)

    loop.set_exception_handler(report_others)
    return error


def _remove(receiver: _Receiver) -> None:
    if receiver in _receivers:
        _receivers.remove(receiver)
        # Only the last wakes those who wait. If each did, a stop of thousands would crawl.
        if receiver.signalled and not any(other.signalled for other in _receivers):
            _all_left.notify()
    _restore_if_unused()


def _restore_if_unused() -> None:
    if not _receivers and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


# A child gets the default back. Until it has, the signal is blocked, or an early one would be lost.


def _before_fork() -> None:
    _forking.mask = (
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _receivers else None
    )


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _receivers.clear()
    _restore_if_unused()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
