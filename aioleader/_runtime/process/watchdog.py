"""One thread that checks every election's deadlines, for when their loops are blocked."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aioleader._aio import start_thread
from aioleader._log import log
from aioleader._runtime.clock import time_awake
from aioleader._runtime.stacks import thread_stack

Check = Callable[[], float]
"""Checks the deadlines of one election, and returns the seconds until it wants the next check."""


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._checks: set[Check] = set()
        self._dismissed = threading.Event()
        self._started = False
        self._shown: dict[int, float] = {}
        self._unlogged: list[Callable[[], None]] = []

    def add(self, check: Check) -> None:
        with self._lock:
            if not self._checks:
                self._dismissed, self._started = threading.Event(), False
            self._checks.add(check)
        self.start()

    def start(self) -> None:
        """Start the thread if it is not running yet. If that fails, the next call tries again."""
        with self._lock:
            if self._checks and not self._started:
                run = partial(self._run, self._dismissed)
                self._started = start_thread(run, "aioleader watchdog")

    def remove(self, check: Check) -> None:
        with self._lock:
            self._checks.discard(check)
            if not self._checks:
                self._dismissed.set()

    def stack_of(self, thread: int) -> str | None:
        """The stack of `thread` for the log, or `None` to leave it out.

        One blocked loop can end a thousand terms, and each would log the same stack. So with more
        than ten elections, a thread's stack is returned only once in five seconds.
        """
        if time_awake() < self._shown.get(thread, 0) + 5 and len(self._checks) > 10:
            return None
        self._shown[thread] = time_awake()
        return thread_stack(thread)

    def log_later(self, write: Callable[[], None]) -> None:
        """Call `write` in another thread, after this round of checks. A check must not log by
        itself: the loop may be blocked in the log, and then nothing would end the process."""
        self._unlogged.append(write)

    def _run(self, dismissed: threading.Event) -> None:
        # Every term lasts longer than `longest`, so a new term need not wake this thread early.
        pause = longest = 0.5
        while not dismissed.wait(pause):
            with self._lock:
                checks = list(self._checks)
            pause = longest
            for check in checks:
                try:
                    pause = min(pause, check())
                except Exception as error:
                    message = "the watchdog thread failed to check an election's deadlines"
                    self.log_later(partial(log.error, message, exc_info=error))
            if self._unlogged:
                writes, self._unlogged = self._unlogged, []
                with suppress(RuntimeError):  # Python is shutting down, but the checks must go on.
                    start_thread(partial(_call_each, writes), "aioleader log")


def _call_each(writes: list[Callable[[], None]]) -> None:
    for write in writes:
        write()


watchdog = _Watchdog()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watchdog.reset)
