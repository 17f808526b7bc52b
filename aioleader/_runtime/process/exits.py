"""Ending the process for `exit_on`, whatever state it is in."""

import faulthandler
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from aioleader._aio import start_thread
from aioleader._log import LogLimiter, log
from aioleader._runtime.clock import time_awake
from aioleader._runtime.work import processes

LEAST_TIME_TO_LOG, MOST_TIME_TO_LOG = 0.05, 0.2
"""How long the exit waits for its log messages to be written. Even a late exit should say why."""


def end_process(
    message: str,
    *args: object,
    stacks: Callable[[], str] | None = None,
    within: float = MOST_TIME_TO_LOG,
) -> NoReturn:
    """Log `message` and exit with status 1, from any thread. Nothing can catch this.

    Args:
        message: The format of the log message.
        *args: Its arguments.
        stacks: Makes a second message, which is slow, and is dropped if it is not ready in time.
        within: The seconds that are left for logging. The stuck work runs on meanwhile.
    """
    logged = threading.Event()
    exit_at = time_awake() + min(within, MOST_TIME_TO_LOG)

    def say_why() -> None:
        with suppress(Exception):
            log.critical(message, *args)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if stacks:
            with suppress(Exception):
                log.critical("%s", stacks())
        logged.set()

    try:
        _kill_children()
        # Log from another thread, and wait only briefly. The stuck work may hold the log's lock, or
        # may have filled the pipe that the log goes to, and that must not prevent the exit.
        if start_thread(say_why, "aioleader exit"):
            logged.wait(max(exit_at - time_awake(), LEAST_TIME_TO_LOG))
        else:
            say_why()
        _kill_children()  # Work that saw its child die may have started another.
    finally:
        os._exit(1)


def _kill_children() -> None:
    """Kill the child processes. Outside a container they would outlive this process, and go on
    working at the same time as the next leader."""
    processes.kill_all()
    if multiprocessing := sys.modules.get("multiprocessing"):
        with suppress(Exception):
            for worker in multiprocessing.active_children():  # Such as those of a process pool.
                worker.kill()


class _Backstop:
    """Exits at a set time even while C code holds the GIL, and even as PID 1.

    Only faulthandler's timer can do that. The process has just one such timer, so it is set to the
    earliest time that any election asked for. Its stack dump goes to the null device, because
    writing to a full pipe would block the exit.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._times: dict[object, float] = {}
        self._null: int | None = None
        self._warnings = LogLimiter()

    def set(self, owner: object, seconds: float | None) -> None:
        """Exit in `seconds` unless `owner` calls again before then. `None` cancels that exit."""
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
            if self._warnings.allows():
                log.warning(
                    "cannot start the timer with which exit_on ends a process that is stuck in C "
                    "code (%s), and will try again at each renewal: check the limits on processes "
                    "and open files",
                    error,
                )
        else:
            self._warnings.reset()

    # The timer is stopped during a fork. A child that was forked while it ran would hang at its
    # exit, waiting for the timer's thread, which exists only in the parent.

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
