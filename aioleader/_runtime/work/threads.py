"""Calls that work makes in a thread or a pool. They cannot be cancelled, so they are waited for."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar, cast

from aioleader._runtime.stacks import thread_stack
from aioleader._runtime.work.context import in_job
from aioleader._runtime.work.pieces import Piece
from aioleader._runtime.work.sys_exit import ExitAsResult

T = TypeVar("T")

# The call that each thread is running. A context variable would not do: on free-threaded Python a
# new thread inherits those, so a pool's thread that started during a call would keep it for ever.
_running = threading.local()


def caller_gave_up() -> bool:
    """Whether this thread runs a call from leader work that has since been cancelled."""
    call = current_call()
    return bool(call and call.is_unwanted)


def current_call() -> "ThreadCall | None":
    return getattr(_running, "call", None)


class PoolCall(Piece):
    """A call that was submitted to an executor, such as a process pool, which returned `future`."""

    def __init__(self, future: concurrent.futures.Future[Any]) -> None:
        self.future = future

    def when_done(self, callback: Callable[[], None]) -> None:
        """Call `callback` on this loop once the call has returned, or can no longer start."""
        loop = asyncio.get_running_loop()

        def on_any_thread(_: object) -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(callback)

        self.future.add_done_callback(on_any_thread)

    @property
    def runs_off_loop(self) -> bool:
        return self.future.running()

    def interrupt(self) -> None:
        """Keep a call that is still queued from starting. A running call cannot be interrupted."""
        self.future.cancel()

    def stack(self) -> str:
        return "  (a call in an executor)"


class ThreadCall(PoolCall):
    """A call in a thread of this process. The thread has to call the function through `run`.

    Args:
        error: Makes the exception for a call that may no longer start.
        may_start: Checked in the thread, as the call may have been queued until the term ended.
        caller: The task whose cancellation means that the result is no longer wanted.
    """

    def __init__(
        self,
        error: Callable[[], Exception],
        may_start: Callable[[], bool],
        caller: "asyncio.Task[Any] | None",
    ) -> None:
        super().__init__(concurrent.futures.Future())
        self._error, self._may_start = error, may_start
        self._caller, self._cancelling = caller, caller.cancelling() if caller else 0
        self._interrupted, self._is_in_job = False, in_job.get()
        self._thread: int | None = None
        self.variables: dict[contextvars.ContextVar[Any], Any] = {}
        """The context variables that say which work the call belongs to. `run` sets them in the
        thread, because `run_in_executor` does not copy the caller's context."""

    @property
    def is_unwanted(self) -> bool:
        caller = self._caller
        return self._interrupted or bool(caller and caller.cancelling() > self._cancelling)

    def run(self, function: Callable[..., T], *args: object) -> T:
        if not self.future.set_running_or_notify_cancel():
            raise self._error()
        outer = current_call()
        self._thread, _running.call = threading.get_ident(), self
        tokens = [variable.set(value) for variable, value in self.variables.items()]
        try:
            if not self._may_start():
                raise self._error()
            with ExitAsResult() if self._is_in_job else nullcontext():
                return function(*args)
            return cast(T, None)  # The function called `sys.exit(0)`.
        finally:
            for token in tokens:
                token.var.reset(token)
            _running.call = outer
            self.future.set_result(None)

    def interrupt(self) -> None:
        self._interrupted = True
        super().interrupt()

    def stack(self) -> str:
        return thread_stack(self._thread)
