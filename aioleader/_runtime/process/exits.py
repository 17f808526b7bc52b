"""Ending the process for `exit_on`, whatever state it is in."""

import faulthandler
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from aioleader._aio import log, start_thread
from aioleader._runtime.clock import time_awake
from aioleader._runtime.work import processes

TIME_TO_LOG = 0.2


def end_process(message: str, *args: object) -> NoReturn:
    """Log `message` and exit with status 1, from any thread. Nothing can catch this."""
    logged = threading.Event()

    def say_why() -> None:
        with suppress(Exception):
            log.critical(message, *args)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        logged.set()

    try:
        _kill_children()
        # The stuck work may hold the log's lock, or have filled the pipe that the log goes to.
        if start_thread(say_why, "aioleader exit"):
            logged.wait(TIME_TO_LOG)
        else:
            say_why()
        _kill_children()  # Work that saw its child die may have started another.
    finally:
        os._exit(1)


def _kill_children() -> None:
    """Outside a container they would outlive this process, and work on beside the next leader."""
    processes.kill_all()
    if multiprocessing := sys.modules.get("multiprocessing"):
        with suppress(Exception):
            for worker in multiprocessing.active_children():  # Such as those of a process pool.
                worker.kill()


class _Backstop:
    """Exits at a set time even while C code holds the GIL, and even as PID 1.

    Only faulthandler's timer can do that. The process has one, so it is set to the earliest time
    that anyone asked for. It dumps to the null device, since a full pipe would block it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._times: dict[object, float] = {}
        self._null: int | None = None
        self._failing = False

    def set(self, owner: object, seconds: float | None) -> None:
        """Exit in `seconds`, or with `None` not on `owner`'s account."""
        with self._lock:
            if seconds is not None:
                self._times[owner] = time_awake() + seconds
                self._arm()
            elif self._times.pop(owner, None) is not None:
                self._arm()

    def _arm(self) -> None:
        if not self._times:
            faulthandler.cancel_dump_traceback_later()
            return
        seconds = max(min(self._times.values()) - time_awake(), 0.001)
        try:
            if self._null is None:
                self._null = os.open(os.devnull, os.O_WRONLY)
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._null)
        except (RuntimeError, OSError) as error:  # The process is out of threads, or of files.
            if not self._failing:
                log.warning(
                    "exit_on cannot end a process that is stuck in C code for now, and tries "
                    "again at each renewal (%s): check the limits on processes and open files",
                    error,
                )
            self._failing = True
        else:
            self._failing = False

    # A child forked while the timer runs hangs at exit, waiting for a thread that it never had.

    def before_fork(self) -> None:
        self._lock.acquire()
        if self._times:
            faulthandler.cancel_dump_traceback_later()

    def after_fork_in_parent(self) -> None:
        if self._times:
            self._arm()
        self._lock.release()

    def after_fork_in_child(self) -> None:
        self._lock, self._times = threading.RLock(), {}


backstop = _Backstop()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=backstop.before_fork,
        after_in_parent=backstop.after_fork_in_parent,
        after_in_child=backstop.after_fork_in_child,
    )
