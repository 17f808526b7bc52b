"""SIGTERM: stop the work of all elections together, release, then raise `SystemExit(143)`.

1. The signal handler asks every `Receiver` to stop, on its own loop.
2. Each stops its work and releases its Lease. That ends `leader()` and `run()` by itself.
3. Once all have released, the bodies of the `running()` blocks are cancelled.
4. As each block is left, `exit_on_sigterm` decides whether it is the one to raise `SystemExit`.
"""

import asyncio
import contextvars
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

import attrs

from aioleader._aio import Notifier
from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._log import log
from aioleader._runtime.process import wakeup
from aioleader._runtime.work.context import caller_is_work

STATUS = 128 + signal.SIGTERM

on_behalf_of_main = contextvars.ContextVar("aioleader_for_main_thread", default=False)
"""True in a `BackgroundThread`, for which the main thread installs the handler."""


@attrs.define(eq=False)
class Receiver:
    """One `leader()`, `run()` or `running()` that handles SIGTERM."""

    stop: Callable[[], None]
    task: "asyncio.Task[Any] | None" = attrs.Factory(asyncio.current_task)
    loop: asyncio.AbstractEventLoop = attrs.Factory(asyncio.get_running_loop)
    signalled: bool = False
    released: "asyncio.Future[None] | None" = None
    """Done once the Lease is released. Only `running()` has it: its body is not leader work, so
    stopping the election does not cancel that body, and `cancel_bodies_if_released` has to."""
    has_cancelled_body: bool = False

    def cancel_body_after(self, released: "asyncio.Future[None]") -> None:
        """On SIGTERM, cancel the body of `running()`, but not before `released` is done."""
        self.released = released
        released.add_done_callback(lambda _: self.cancel_bodies_if_released())
        self.cancel_bodies_if_released()

    def on_signal(self) -> None:
        self.stop()
        self.cancel_bodies_if_released()

    def cancel_bodies_if_released(self) -> None:
        """Cancel the bodies of the `running()` blocks, if every election on the loop has released.

        Not sooner, as one body may own what another election's cleanup needs, such as a pool.
        """
        if not self.signalled or self.has_cancelled_body:
            return
        if not all(each.released and each.released.done() for each in _signalled(self.loop)):
            return
        uncancelled = [each for each in _signalled(self.loop) if not each.has_cancelled_body]
        for receiver in uncancelled:
            receiver.has_cancelled_body = True
        for task in dict.fromkeys(each.task for each in uncancelled):
            if not (task and task.cancel()):
                # The task has ended without leaving `running()`, as a server's start-up hook does.
                # Nothing will pass through `exit_on_sigterm`, so exit from a callback instead.
                self.loop.call_soon(_exit_from_loop)


_receivers: list[Receiver] = []
_all_left: dict[asyncio.AbstractEventLoop, Notifier] = {}
"""For each loop, notified when every `leader()`, `run()` and `running()` on it that got SIGTERM has
ended."""
_forking = threading.local()
_innermost = contextvars.ContextVar[Receiver | None]("aioleader_sigterm", default=None)
"""The innermost `leader()`, `run()` or `running()` around the caller that handles SIGTERM. Jobs
inherit it from the code that ran their election."""
_exiting_main = threading.Lock()
"""Held once a `BackgroundThread` has asked the main thread to exit. If another one asked too, the
second `SystemExit` would interrupt the `finally` blocks that the first is running."""


def _signalled(loop: asyncio.AbstractEventLoop) -> Iterator[Receiver]:
    return (each for each in list(_receivers) if each.signalled and each.loop is loop)


def _exit_from_loop() -> None:
    raise SystemExit(STATUS)


def _on_sigterm(*_: object) -> None:
    wakeup.take_sigterm()  # It has not been missed, so it must not be sent again.
    if not _receivers:
        # A `BackgroundThread` has stopped, and could not remove this handler, as only the main
        # thread can. Or it has sent the signal itself, from `exit_main_thread`.
        raise SystemExit(STATUS)
    for receiver in list(_receivers):
        receiver.signalled = True
        with suppress(RuntimeError):  # Its loop was closed while its election was still running.
            receiver.loop.call_soon_threadsafe(receiver.on_signal)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install_if_wanted() -> None:
    """Install our SIGTERM handler if an election wants it and the application has set none."""
    # `loop.add_signal_handler` would not do. A forked child shares the loop's wake-up pipe, so a
    # SIGTERM to the child would stop the parent. And removing such a handler would also remove one
    # that the application had set after ours.
    if _receivers and _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)
    if _exiting_main.locked() and _is_main_thread():
        _exiting_main.release()  # The program caught an earlier `SystemExit`, and is starting anew.


def install_for_background_thread() -> None:
    """As `install_if_wanted`, for a main thread that has no loop whose timers would wake it."""
    install_if_wanted()
    if _is_main_thread() and _is_installed():
        wakeup.install()


def resend_if_missed() -> None:
    """Interrupt the main thread, if a SIGTERM has arrived and the handler has not run for it."""
    has_arrived, receivers = wakeup.take_sigterm(), list(_receivers)
    # With no receiver the handler raises `SystemExit`, which must not happen twice.
    if has_arrived and receivers and not any(each.signalled for each in receivers):
        _signal_main_thread()


def restore_if_unused() -> None:
    if not _receivers and _is_main_thread():
        wakeup.remove()
        if _is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_installed() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def _signal_main_thread() -> None:
    if (main := threading.main_thread()).is_alive() and _is_installed():
        signal.pthread_kill(main.ident or 0, signal.SIGTERM)


def exit_main_thread() -> None:
    """Raise `SystemExit` in the main thread, after a `BackgroundThread` has stopped for SIGTERM.

    Only a signal handler can do that, so send the signal again. If other elections are still
    stopping, do nothing: the last of them will exit. If some have started since the first signal,
    this one stops them, and they exit.
    """
    others = list(_receivers)
    if any(each.signalled for each in others):
        return
    if others or _exiting_main.acquire(blocking=False):
        _signal_main_thread()


@contextmanager
def beside_servers_handler(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` on this loop whenever the web server's own handler gets SIGTERM.

    This does nothing if the server has no handler in Python, or runs on another thread.
    """
    servers, loop = signal.getsignal(signal.SIGTERM), asyncio.get_running_loop()
    if not (callable(servers) and servers is not _on_sigterm and _is_main_thread()):
        yield
        return

    def both(number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(callback)
        servers(number, frame)

    signal.signal(signal.SIGTERM, both)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is both:
            signal.signal(signal.SIGTERM, servers)


def enclosing_work_answers() -> bool:
    """Whether the caller is leader work of an election that already handles SIGTERM."""
    return caller_is_work() and _innermost.get() in _receivers


@asynccontextmanager
async def exit_on_sigterm(
    stop: Callable[[], None], *, wanted: bool
) -> AsyncIterator[Receiver | None]:
    """Call `stop` on SIGTERM, and raise `SystemExit(143)` once the body has ended.

    This yields `None` and does nothing if the application has its own handler for the signal, or
    if the caller is on a thread for which we cannot install one.
    """
    ours = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _on_sigterm)
    if not (wanted and ours and (_is_main_thread() or on_behalf_of_main.get())):
        yield None
        return
    receiver = Receiver(stop)
    _receivers.append(receiver)
    cancels_on_entry = receiver.task.cancelling() if receiver.task else 0
    install_if_wanted()
    outer = _innermost.get()
    _innermost.set(receiver)
    try:
        try:
            yield receiver
        finally:
            _innermost.set(outer)
            _remove(receiver)
    except asyncio.CancelledError:
        # If this task is also inside an outer `exit_on_sigterm` block, pass the cancel on, because
        # it is meant for that block's body as well.
        if not receiver.signalled or _outer_blocks(receiver):
            raise
    except Exception as error:
        if not receiver.signalled:
            raise
        if not isinstance(error, LeadershipLost):
            log.exception("the work raised an error while it was stopping for SIGTERM")
    if receiver.signalled:
        await _exit_after_others(receiver, cancels_on_entry)


def _outer_blocks(receiver: Receiver) -> list[Receiver]:
    """The `leader()`, `run()` or `running()` calls that got SIGTERM, and that `receiver`, which is
    another such call, is nested inside in the same task."""
    return [other for other in _signalled(receiver.loop) if other.task is receiver.task]


async def _exit_after_others(receiver: Receiver, cancels_on_entry: int) -> NoReturn:
    """Leave a `leader()`, `run()` or `running()` that has stopped for SIGTERM.

    `SystemExit` in a task ends the whole event loop, so it has to wait until the other elections on
    the loop have released. But if one of those is waiting for this very task, that would deadlock.
    Then we raise an ordinary error and leave the exit to that election. The first match applies:

        case                                                       what happens
        1. No other election on the loop is still stopping.        exit
        2. This task is inside a `leader()`, which the exit has    exit
           to pass through, and which then waits for the others.
        3. Other code has cancelled this task, such as an          CancelledError
           election whose job it is, and is waiting for its end.
        4. This task is another election's work, and has not been  LeadershipLost
           cancelled yet, as inside `uninterrupted()`.
        5. Nobody is waiting for this task.                        wait for the others, then exit
    """
    task, loop, outer_blocks = receiver.task, receiver.loop, _outer_blocks(receiver)
    if task and receiver.has_cancelled_body and not outer_blocks:
        # We sent one cancel for all the task's nested `running()` blocks. The outermost withdraws
        # it.
        task.uncancel()
    is_inside_leader = any(other.released is None for other in outer_blocks)
    if any(_signalled(loop)) and not is_inside_leader:
        if task and task.cancelling() > cancels_on_entry:
            raise asyncio.CancelledError
        if caller_is_work():
            raise LeadershipLost(LossReason.STOPPED)
        await _all_left.setdefault(loop, Notifier()).until(lambda: not any(_signalled(loop)))
    raise _quiet_exit(loop)


def _quiet_exit(loop: asyncio.AbstractEventLoop) -> SystemExit:
    """Make a `SystemExit` that the loop's exception handler will not log.

    `SystemExit` in a task stops the loop at once, so nobody reads that task's result. asyncio would
    log "Task exception was never retrieved" for it, and for each task that awaited it.
    """
    error, handler = SystemExit(STATUS), loop.get_exception_handler()

    def report_others(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if context.get("exception") is error:
            return
        if handler:
            handler(loop, context)
        else:
            loop.default_exception_handler(context)

    loop.set_exception_handler(report_others)
    return error


def _remove(receiver: Receiver) -> None:
    if receiver in _receivers:
        _receivers.remove(receiver)
        # Only the last election to stop wakes the tasks that wait to exit. If each did, stopping
        # thousands of elections would take quadratic time.
        if receiver.signalled and not any(_signalled(receiver.loop)):
            _all_left.pop(receiver.loop, Notifier()).notify()
        receiver.cancel_bodies_if_released()
    restore_if_unused()


# A forked child runs no election, so it gets the default handler back. SIGTERM is blocked during
# the fork, because a signal that reached the child while it still had our handler would be lost.


def _before_fork() -> None:
    _forking.mask = (
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _receivers else None
    )


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _receivers.clear()
    wakeup.forget_after_fork()
    restore_if_unused()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
