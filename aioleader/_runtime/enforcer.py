"""What happens to work that does not stop: more cancels, an overrun, and the end of the process.

deadline                                   expiry
   |---------------- margin -----------------|
 cancel                          | | | | | | | | | |  a cancel every 100 ms, from the last fifth
                                   ^ ^       ^
                   exit_on: the watchdog,    an overrun
                     then the backstop
"""

import asyncio
import threading
from collections.abc import Callable
from math import inf

from aioleader._aio import log
from aioleader._runtime import wait_for
from aioleader._runtime.options import Options
from aioleader._runtime.process.exits import backstop, end_process
from aioleader._runtime.process.watchdog import watchdog
from aioleader._runtime.stacks import thread_stack
from aioleader._runtime.term_state import TermState

# Shares of the margin, counted back from the expiry.
CANCEL_AGAIN, EXIT, BACKSTOP = 0.2, 0.15, 0.1
# How late the loop may be before the watchdog calls it blocked.
LOOP_SLACK = 0.1


class Enforcer:
    """Follows one term, from its beginning until its work has ended."""

    def __init__(self, term: TermState, options: Options, on_overrun: Callable[[], None]) -> None:
        self._term, self._options, self._on_overrun = term, options, on_overrun
        self._loop_thread = threading.get_ident()
        self._timers: list[asyncio.TimerHandle] = []
        self._loop_acted = False  # On the loss. If it has not, the watchdog says where it is.
        self._overran = False
        self._logged_overrun = self._logged_blocked = False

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
        self._loop_acted = True
        self._at(self._term.expiry, self._overrun)
        self._at(self._term.before_expiry(CANCEL_AGAIN), self._term.work.start_recancelling)
        # The watchdog does this too, but the process may have had no thread for it.
        self._at(self._term.before_expiry(EXIT), self._exit_if_due)

    def _at(self, when: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._term.clock.call_at(when, callback))

    def _set_backstop(self) -> None:
        """Keep the backstop just before the expiry, for as long as there is work."""
        if self._options.exit_on:
            left = self._term.before_expiry(BACKSTOP) - self._term.clock.now()
            backstop.set(self, left if self._term.work.running else None)

    def _on_grace_ended(self) -> None:
        if self._options.log_stuck_work:
            log.warning(
                "%s: work still runs after shutdown_grace, so the Lease is no longer renewed\n%s%s",
                self._options.name,
                self._term.work.stacks(),
                wait_for.HINT,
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
        return min(self._log_if_loop_is_late(), self._exit_if_due())

    def _exit_if_due(self) -> float:
        if not (self._options.exit_on and self._term.work.running):
            return inf
        left = self._term.before_expiry(EXIT) - self._term.clock.now()
        if left <= 0:
            end_process(
                "%s: ending the process, as work still runs and the Lease is about to "
                "expire (exit_on)\n%s\nThe event loop is at:\n%s",
                self._options.name,
                self._term.work.stacks(),
                thread_stack(self._loop_thread),
            )
        return left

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
