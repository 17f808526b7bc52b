"""One thread that keeps an eye on every election, for when their loops cannot."""

import os
import threading
import time
from collections.abc import Callable

from aioleader._aio import log
from aioleader._runtime.work import thread_stack

Patrol = Callable[[], float]
"""Looks at one election, and returns the seconds until the next look."""


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._patrols: set[Patrol] = set()
        self._dismissed = threading.Event()
        self._shown: dict[int, float] = {}

    def add(self, patrol: Patrol) -> None:
        with self._lock:
            if not self._patrols:
                self._dismissed = dismissed = threading.Event()
                threading.Thread(
                    target=self._run, args=(dismissed,), name="aioleader watchdog", daemon=True
                ).start()
            self._patrols.add(patrol)

    def remove(self, patrol: Patrol) -> None:
        with self._lock:
            self._patrols.discard(patrol)
            if not self._patrols:
                self._dismissed.set()

    def stack_of(self, thread: int) -> str:
        """One blocked loop may end a thousand terms. Its stack is worth showing once."""
        if time.monotonic() < self._shown.get(thread, 0) + 0.5 and len(self._patrols) > 10:
            return "  (as above)"
        self._shown[thread] = time.monotonic()
        return thread_stack(thread)

    def _run(self, dismissed: threading.Event) -> None:
        # A new term has more than this to live, so nobody needs to wake the thread for one.
        pause = longest = 0.5
        while not dismissed.wait(pause):
            with self._lock:
                patrols = list(self._patrols)
            pause = longest
            for patrol in patrols:
                try:
                    pause = min(pause, patrol())
                except Exception:
                    log.exception("the watchdog failed to check an election")


watchdog = _Watchdog()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watchdog.reset)
