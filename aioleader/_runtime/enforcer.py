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
from aioleader._runtime.exits import backstop, end_process
from aioleader._runtime.term import Term
from aioleader._runtime.watchdog import watchdog
from aioleader._runtime.work import thread_stack

CANCEL_EVERY = 0.1
# Shares of the margin, counted back from the expiry.
CANCEL_AGAIN, EXIT, BACKSTOP = 0.2, 0.15, 0.1
# How late the loop may be before the watchdog calls it blocked.
LOOP_SLACK = 0.1


class Enforcer:
    """Follows the terms of one election, one at a time."""

    def __init__(
        self, name: str, margin: float, *, exits: bool, on_overrun: Callable[[], None]
    ) -> None:
        self._name, self._margin, self._exits = name, margin, exits
        self._on_overrun = on_overrun
        self._loop_thread = threading.get_ident()
        self._term: Term | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._overran = self._told_overrun = self._told_blocked = False
        watchdog.add(self._patrol)

    def close(self) -> None:
        self.follow(None)
        watchdog.remove(self._patrol)

    def follow(self, term: Term | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._term, self._timer = term, None
        self._overran = self._told_overrun = self._told_blocked = False
        self.update()

    def work_changed(self) -> None:
        self.update()
        term = self._term
        if term and not term._work.running and term._clock.now() >= term._expiry:
            self._overrun(term._work.stacks)

    def update(self) -> None:
        """Keep the backstop at the expiry, for as long as there is work."""
        if self._exits:
            term = self._term
            at_risk = term and term._work.running
            backstop.set(self, self._until(term, BACKSTOP) if term and at_risk else None)

    def press(self) -> None:
        """The term is lost and its work has had its first cancel."""
        if term := self._term:
            self._timer = term._clock.call_at(
                term._expiry - self._margin * CANCEL_AGAIN, lambda: self._cancel_again(term)
            )

    def _cancel_again(self, term: Term) -> None:
        now = term._clock.now()
        if now >= term._expiry:
            self._overrun(term._work.stacks)
        term._work.cancel()
        when = now + CANCEL_EVERY
        when = min(when, term._expiry) if now < term._expiry else when
        self._timer = term._clock.call_at(when, lambda: self._cancel_again(term))

    def _overrun(self, stacks: Callable[[], str]) -> None:
        self._log_overrun(stacks)
        if not self._overran:
            self._overran = True
            self._on_overrun()

    def _log_overrun(self, stacks: Callable[[], str]) -> None:
        if not self._told_overrun:
            self._told_overrun = True
            log.error(
                "%s: overrun: work was still running when the Lease expired, so another replica "
                "may be leading beside it\n%s",
                self._name,
                stacks() or "  (it has ended since)",
            )

    def _until(self, term: Term, share: float) -> float:
        return term._expiry - self._margin * share - term._clock.now()

    def _patrol(self) -> float:
        """Runs on the watchdog's thread."""
        term = self._term
        if term is None:
            return inf
        waits = [self._look_at_loop(term)]
        if self._exits and term._work.running:
            waits.append(self._until(term, EXIT))
            if waits[-1] <= 0:
                end_process(
                    "%s: ending the process, as work still runs and the Lease is about to "
                    "expire (exit_on)\n%s\nThe event loop is at:\n%s",
                    self._name,
                    term._work.stacks(),
                    thread_stack(self._loop_thread),
                )
        return min(waits)

    def _look_at_loop(self, term: Term) -> float:
        """The loop should act at the deadline, and again at the expiry. Speak for it if not."""
        now = term._clock.now() - LOOP_SLACK
        if not (self._timer or self._told_blocked):
            if now < term._deadline:
                return term._deadline - now
            self._told_blocked = True
            log.warning(
                "%s: the term ran out while the event loop was blocked or the process frozen.\n"
                "The loop is at:\n%s",
                self._name,
                watchdog.stack_of(self._loop_thread),
            )
        if now < term._expiry:
            return term._expiry - now
        if term._work.running:
            self._log_overrun(lambda: watchdog.stack_of(self._loop_thread))
        return inf
