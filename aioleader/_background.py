"""`BackgroundThread`: elections in a program that has no event loop."""

import asyncio
import contextvars
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import ParamSpec, Protocol, TypeVar

from aioleader._aio import run_into
from aioleader._core.errors import ConfigurationError, UsageError
from aioleader._log import log
from aioleader._runtime.process import signals

T = TypeVar("T")
P = ParamSpec("P")

POLL_INTERVAL = 0.1
"""How often the thread checks whether to stop. It has to poll for the end of the main thread."""

_enclosing: contextvars.ContextVar["_Run"] = contextvars.ContextVar("aioleader_background")
"""The `_Run` that the caller is part of. Jobs, listeners and their threads inherit it."""


class Runnable(Protocol):
    def running(self) -> AbstractAsyncContextManager[object]: ...


class BackgroundThread:
    """Runs elections for sync code, on a thread with an event loop of its own.

    Making one starts nothing, so that is safe at import and before a fork. If it is started
    from the main thread and SIGTERM has no handler, it answers that signal: it stops the work,
    releases, and raises `SystemExit(143)` in the main thread.

    Args:
        *elections: One or more, such as an `Election` and a `Shards`. They are entered in this
            order, and left in the reverse.
    """

    def __init__(self, *elections: Runnable) -> None:
        if not elections or not all(callable(getattr(each, "running", None)) for each in elections):
            raise ConfigurationError(
                "BackgroundThread takes one or more objects that have running(), as in "
                "BackgroundThread(election), and got "
                + (", ".join(type(each).__name__ for each in elections) or "none")
            )
        self._elections = elections
        self._lock = threading.Lock()
        self._run: _Run | None = None

    def start(self) -> None:
        """Join the elections, without waiting to lead. If it runs already, this does nothing.

        It runs until `stop()`, or else until the main thread ends, and may be started again.

        Raises:
            RuntimeError: This is gunicorn's master, or a child that was forked while it ran.
        """
        if _is_preloading_in_gunicorn():
            raise UsageError(
                "with --preload this is gunicorn's master, which would lead in place of its "
                "workers: call start() from post_worker_init in gunicorn.conf.py"
            )
        if last := self._run:
            if last.pid != os.getpid() and not last.ended:
                raise UsageError(
                    "this process was forked while its parent's election ran, and cannot take "
                    "that over: call start() only after the fork"
                )
            if last.stopping:
                last.wait()
        with self._lock:
            if self._run is None or self._run.ended:
                self._run = _Run(self._elections)
            run = self._run
        run.entered.result()
        signals.install_for_background_thread()

    def stop(self) -> None:
        """Stop the work, wait for its cleanup and release. If it does not run, this does nothing.

        Called from a job or a listener, it returns at once, because it would otherwise wait for its
        own caller.
        """
        if run := self._run:
            run.stopping = True
            run.wait()
            signals.restore_if_unused()


class _Run:
    """One run of a `BackgroundThread`: its thread, from `start()` until that thread ends."""

    def __init__(self, elections: Sequence[Runnable]) -> None:
        self.pid = os.getpid()
        self.entered: Future[None] = Future()
        self.stopping = self.ended = False
        # The thread is not a daemon, so Python waits at exit until it has released the Lease. An
        # atexit hook could not do that: from 3.12 it can start no thread, and backends need them.
        run = partial(contextvars.copy_context().run, self._run, elections)
        self._thread = threading.Thread(target=run, name="aioleader background", daemon=False)
        self._thread.start()

    def wait(self) -> None:
        """Join the thread, unless we are a forked child, or a job or listener that the thread is
        waiting for."""
        if self.pid == os.getpid() and _enclosing.get(None) is not self:
            self._thread.join()

    def _run(self, elections: Sequence[Runnable]) -> None:
        _enclosing.set(self)
        signals.on_behalf_of_main.set(True)
        try:
            asyncio.run(self._campaign(elections))
        except BaseException as error:  # A thread would drop a job's SystemExit silently.
            self.ended = True  # Set before `start()` raises, so a retry starts a new thread.
            if isinstance(error, SystemExit) and error.code == signals.STATUS:
                signals.exit_main_thread()
            elif self.entered.done():
                log.exception("the background thread failed, and its elections have stopped")
            if not self.entered.done():
                self.entered.set_exception(error)
        else:
            self.ended = True

    async def _campaign(self, elections: Sequence[Runnable]) -> None:
        asyncio.get_running_loop().set_default_executor(_ThreadPerCall())
        async with AsyncExitStack() as stack:
            for each in elections:
                await stack.enter_async_context(each.running())
            self.entered.set_result(None)
            while not self.stopping and threading.main_thread().is_alive():
                await asyncio.sleep(POLL_INTERVAL)
                signals.resend_if_missed()


class _ThreadPerCall(ThreadPoolExecutor):
    """The loop's default executor, which starts a plain thread for each call.

    At exit, Python waits for every real pool before it marks the main thread as ended. A sync job
    in a pool would then never be told to stop, and a cleanup could not submit a call. This inherits
    from `ThreadPoolExecutor` only because `set_default_executor` demands that.
    """

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        result: Future[T] = Future()
        call = partial(fn, *args, **kwargs)
        threading.Thread(target=run_into, args=(result, call), name="aioleader call").start()
        return result


def _is_preloading_in_gunicorn() -> bool:
    """Whether gunicorn's master is importing the application, as it does with `--preload`.

    Only the call stack shows this. Workers inherit every variable that the master has set by then.
    """
    return any(
        frame.f_globals.get("__name__") == "gunicorn.arbiter" and frame.f_code.co_name == "setup"
        for frame, _ in traceback.walk_stack(None)
    )
