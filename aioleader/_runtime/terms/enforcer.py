"""What happens to work that does not stop: more cancels, and then the end of the process.

deadline                                   expiry
   |---------------- margin -----------------|
 cancel                          | | | | | | | | | |  a cancel every 100 ms, from the last fifth
                                   ^ ^       ^
                            the exit |       an overrun, if the process is still there
                                     the backstop, for `exit_on="overrun"` and `"loss"`

By default the process is ended only for work that is really running: a thread or a child process,
a task that blocks the loop, or a task that has outlived its cancels. A job that is asleep while
other code blocks the loop does no harm, and is cancelled as soon as the loop turns again.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from math import inf
from typing import NoReturn

from aioleader._aio import log
from aioleader._runtime.options import Options
from aioleader._runtime.process.exits import backstop, end_process
from aioleader._runtime.process.watchdog import watchdog
from aioleader._runtime.stacks import thread_stack
from aioleader._runtime.terms.state import TermState

# Shares of the margin, counted back from the expiry.
CANCEL_AGAIN, LAST_CANCELS, EXIT, BACKSTOP = 0.2, 0.175, 0.15, 0.1
# How late the loop may be before the watchdog calls it blocked.
LOOP_SLACK = 0.1
TIME_TO_UNWIND = 0.5
"""What tasks get to obey their cancel after a stall, before that counts as ignoring it."""
SIGHTINGS_OF_A_BLOCK = 3
"""A task blocks the loop if the watchdog finds it there this often in a row, within `LOOP_SLACK`.
Once would not do: after a freeze, a job that was due takes one step before it is cancelled."""

WAIT_FOR_HINT = (
    "\nOn Python 3.11, asyncio.wait_for can swallow a cancel: use asyncio.timeout."
    if sys.version_info < (3, 12)
    else ""
)


class Enforcer:
    """Follows one term, from its beginning until its work has ended."""

    def __init__(self, term: TermState, options: Options, on_overrun: Callable[[], None]) -> None:
        self._term, self._options, self._on_overrun = term, options, on_overrun
        self._loop_thread = threading.get_ident()
        self._timers: list[asyncio.TimerHandle] = []
        self._loop_acted = False  # On the loss. If it has not, the watchdog says where it is.
        self._overran = False
        self._logged_overrun = self._logged_blocked = False
        self._is_strict = options.exit_on in ("overrun", "loss")
        self._task_on_loop: object = None
        self._sightings_on_loop = 0

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        backstop.set(self, None)

    def on_renewed(self) -> None:
        watchdog.start()
        self._set_backstop()

    def on_work_changed(self) -> None:
        self._set_backstop()
        if not self._term.work.running and self._term.expired:
            self._overrun()

    def on_stepping_down(self) -> None:
        grace_ends = self._term.clock.now() + self._options.timing.shutdown_grace
        self._at(grace_ends, self._on_grace_ended)

    def on_lost(self) -> None:
        """Cancel the work, and plan for the case that it does not stop."""
        term, now = self._term, self._term.clock.now()
        self._loop_acted = True
        self._at(term.expiry, self._overrun)
        self._at(term.before_expiry(CANCEL_AGAIN), term.work.start_recancelling)
        if self._options.exit_on != "never":
            # Work that swallows only a few cancels is not worth the whole process.
            self._at(term.before_expiry(LAST_CANCELS), term.work.cut_cleanup_short)
            at = term.before_expiry(EXIT)
            self._exit_at(at if self._is_strict else max(at, now + TIME_TO_UNWIND))
        if now < term.before_expiry(CANCEL_AGAIN):
            term.work.cancel()
        else:
            # Another replica may lead already, so no task waits for its parent.
            term.work.start_recancelling()

    def _at(self, when: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._term.clock.call_at(when, callback))

    def _exit_at(self, when: float, *, pieces_before: float | None = None) -> None:
        """End the process at `when` if work still runs. If the loop has stood still meanwhile, the
        tasks had no chance to stop. They then get more time, for as long as they keep ending."""

        def exit_unless_unwinding() -> None:
            now, pieces = self._term.clock.now(), self._term.work.size
            had_no_chance = pieces_before is None and now >= when + LOOP_SLACK
            is_unwinding = pieces_before is not None and pieces < pieces_before
            if pieces and not self._is_strict and (had_no_chance or is_unwinding):
                self._exit_at(now + TIME_TO_UNWIND, pieces_before=pieces)
            elif pieces:
                self._exit("work has not stopped though it was cancelled")

        self._at(when, exit_unless_unwinding)

    def _set_backstop(self) -> None:
        """Keep the backstop just before the expiry, for as long as there is work."""
        if self._is_strict:
            left = self._term.before_expiry(BACKSTOP) - self._term.clock.now()
            backstop.set(self, left if self._term.work.running else None)

    def _on_grace_ended(self) -> None:
        if self._options.log_stuck_work:
            log.warning(
                "%s: work still runs after shutdown_grace, so the Lease is no longer renewed\n%s%s",
                self._options.name,
                self._term.work.stacks(),
                WAIT_FOR_HINT,
            )
        self._term.work.finish_stop()

    def _overrun(self) -> None:
        self._log_overrun(self._term.work.stacks)
        if not self._overran:
            self._overran = True
            self._on_overrun()

    def _log_overrun(self, stacks: Callable[[], str]) -> None:
        if self._options.log_stuck_work and not self._logged_overrun:
            self._logged_overrun = True
            log.error(
                "%s: overrun: work was still running when the Lease expired, so another replica "
                "may be leading beside it\n%s",
                self._options.name,
                stacks() or "  (it has ended since)",
            )

    def check(self) -> float:
        """Runs on the watchdog's thread, and returns the seconds until it should again."""
        return min(self._exit_if_due(), self._log_if_loop_is_late())

    def _exit_if_due(self) -> float:
        work = self._term.work
        if self._options.exit_on == "never" or not work.running:
            return inf
        left = self._term.before_expiry(EXIT) - self._term.clock.now()
        if left > LOOP_SLACK:
            return left - LOOP_SLACK
        task = asyncio.current_task(work.loop)
        if task is not self._task_on_loop:
            self._task_on_loop, self._sightings_on_loop = task, 0
        self._sightings_on_loop += work.includes(task)
        if left <= 0:
            if self._is_strict:
                self._exit("work still runs")
            if work.runs_off_loop:
                self._exit("a thread or a child process of the work still runs")
            if self._sightings_on_loop >= SIGHTINGS_OF_A_BLOCK:
                self._exit("work is blocking the event loop")
        return min(LOOP_SLACK / 2, left if left > 0 else inf)

    def _exit(self, why: str) -> NoReturn:
        end_process(
            "%s: ending the process, because %s, and another replica is about to take over "
            "(see the option exit_on)\n%s\nThe event loop is at:\n%s",
            *(self._options.name, why, self._term.work.stacks(), thread_stack(self._loop_thread)),
        )

    def _log_if_loop_is_late(self) -> float:
        """The loop should act at the deadline, and again at the expiry."""
        term = self._term
        now = term.clock.now() - LOOP_SLACK
        if not (self._loop_acted or self._logged_blocked):
            if now < term.deadline:
                return term.deadline - now
            self._logged_blocked = True
            if stack := watchdog.stack_of(self._loop_thread):
                log.warning(
                    "%s: the term ran out while the event loop was blocked or the process frozen."
                    "\nThe loop is at:\n%s",
                    self._options.name,
                    stack,
                )
        if now < term.expiry:
            return term.expiry - now
        if term.work.running:
            self._log_overrun(lambda: watchdog.stack_of(self._loop_thread) or "  (as above)")
        return inf
