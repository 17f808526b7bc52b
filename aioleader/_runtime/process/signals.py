"""SIGTERM: stop the work of all elections together, release, then raise `SystemExit(143)`."""

import asyncio
import contextvars
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import attrs

from aioleader._aio import Notifier, log
from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._runtime.work.context import caller_is_work

STATUS = 128 + signal.SIGTERM

on_behalf_of_main = contextvars.ContextVar("aioleader_for_main_thread", default=False)
"""True in a `BackgroundThread`, for which the main thread installs the handler."""


@attrs.define(eq=False)
class Receiver:
    """One `leader()`, `run()` or `running()` that answers SIGTERM."""

    stop: Callable[[], None]
    task: "asyncio.Task[Any] | None" = attrs.Factory(asyncio.current_task)
    loop: asyncio.AbstractEventLoop = attrs.Factory(asyncio.get_running_loop)
    signalled: bool = False
    released: "asyncio.Future[None] | None" = None
    """Only for `running()`, whose body is no work and so has to be cancelled from here."""
    has_cancelled_body: bool = False

    @property
    def cancels(self) -> int:
        return self.task.cancelling() if self.task else 0

    def cancel_body_after(self, released: "asyncio.Future[None]") -> None:
        self.released = released
        released.add_done_callback(lambda _: self.on_progress())
        self.on_progress()

    def on_signal(self) -> None:
        self.stop()
        self.on_progress()

    def on_progress(self) -> None:
        """Bodies are cancelled only once every election on the loop has released. One body may
        hold what another election's cleanup needs, such as a connection pool."""
        if not self.signalled or self.has_cancelled_body:
            return
        if not all(each.released and each.released.done() for each in _signalled(self.loop)):
            return
        uncancelled = [each for each in _signalled(self.loop) if not each.has_cancelled_body]
        for receiver in uncancelled:
            receiver.has_cancelled_body = True
        for task in dict.fromkeys(each.task for each in uncancelled):
            if not (task and task.cancel()):  # A start-up hook entered the block, and returned.
                self.loop.call_soon(_exit_from_loop)


_receivers: list[Receiver] = []
_all_left: dict[asyncio.AbstractEventLoop, Notifier] = {}
_forking = threading.local()
_innermost = contextvars.ContextVar[Receiver | None]("aioleader_sigterm", default=None)
"""The receiver that the caller is inside. Jobs inherit it from the code that ran their election."""
_exiting_main = threading.Lock()
"""Held once a `BackgroundThread` has asked for the exit. A second would cut the first short."""


def _signalled(loop: asyncio.AbstractEventLoop) -> Iterator[Receiver]:
    return (each for each in list(_receivers) if each.signalled and each.loop is loop)


def _exit_from_loop() -> None:
    raise SystemExit(STATUS)


def _on_sigterm(*_: object) -> None:
    if not _receivers:  # Those of a `BackgroundThread` have ended, and cannot remove this handler.
        raise SystemExit(STATUS)
    for receiver in list(_receivers):
        receiver.signalled = True
        with suppress(RuntimeError):  # Its loop was closed without leaving the block.
            receiver.loop.call_soon_threadsafe(receiver.on_signal)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install_if_wanted() -> None:
    """Handle the signal if there is a receiver, unless the host has a handler of its own."""
    # Not loop.add_signal_handler: a forked child shares the loop's wake-up pipe, so its SIGTERM
    # would stop the parent; and removing that handler would also remove a later one of the host's.
    if _receivers and _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)
    if _exiting_main.locked() and _is_main_thread():  # The program caught that exit, and goes on.
        _exiting_main.release()


def restore_if_unused() -> None:
    if not _receivers and _is_main_thread() and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def exit_main_thread() -> None:
    """A `BackgroundThread` has stopped for the signal. Have the handler raise `SystemExit`, unless
    other receivers are left, the last of which will see to it."""
    main = threading.main_thread()
    is_handled = main.is_alive() and signal.getsignal(signal.SIGTERM) is _on_sigterm
    if not _receivers and is_handled and _exiting_main.acquire(blocking=False):
        signal.pthread_kill(main.ident or 0, signal.SIGTERM)


def enclosing_work_answers() -> bool:
    """Whether the caller is work that SIGTERM stops anyway."""
    return caller_is_work() and _innermost.get() in _receivers


@asynccontextmanager
async def exit_on_sigterm(
    stop: Callable[[], None], *, wanted: bool
) -> AsyncIterator[Receiver | None]:
    """Call `stop` on SIGTERM and exit once the body has ended, unless the signal is spoken for."""
    ours = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _on_sigterm)
    if not (wanted and ours and (_is_main_thread() or on_behalf_of_main.get())):
        yield None
        return
    receiver = Receiver(stop)
    _receivers.append(receiver)
    cancels, loop, task = receiver.cancels, receiver.loop, receiver.task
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
        if not receiver.signalled or any(other.task is task for other in _signalled(loop)):
            raise  # An enclosing block is cancelling this one, and exits in its turn.
    except Exception as error:
        if not receiver.signalled:
            raise
        if not isinstance(error, LeadershipLost):
            log.exception("the work raised while it was stopping for SIGTERM")
    if not receiver.signalled:
        return
    enclosing = [other for other in _signalled(loop) if other.task is task]
    if task and receiver.has_cancelled_body and not enclosing:
        task.uncancel()
    # SystemExit ends the whole loop, so first let the other elections finish their cleanup. An
    # enclosing leader() needs no such wait, as the exit has to pass through it.
    if any(_signalled(loop)) and all(other.released for other in enclosing):
        if receiver.cancels > cancels:
            raise asyncio.CancelledError  # As above: the one that cancels also waits for us.
        if caller_is_work():
            raise LeadershipLost(LossReason.STOPPED)  # So does one that holds its cancel back.
        await _all_left.setdefault(loop, Notifier()).until(lambda: not any(_signalled(loop)))
    raise _quiet_exit(loop)


def _quiet_exit(loop: asyncio.AbstractEventLoop) -> SystemExit:
    """`SystemExit` in a task stops the loop at once, so nobody gets to read that task's result.
    asyncio would log a traceback for it, and for each task that awaited it."""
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
        # Only the last wakes those who wait. If each did, a stop of thousands would crawl.
        if receiver.signalled and not any(_signalled(receiver.loop)):
            _all_left.pop(receiver.loop, Notifier()).notify()
        receiver.on_progress()
    restore_if_unused()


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
    restore_if_unused()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
