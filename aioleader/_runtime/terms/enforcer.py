"""What happens to work that does not stop: more cancels, and then the end of the process.

deadline                                   expiry
   |---------------- margin -----------------|
 cancel                          | | | | | | | | | |  a cancel every 100 ms, in the last fifth
                                   ^ ^       ^
                            the exit |       an overrun, if the process is still there
                                     faulthandler's exit, for `exit_on="overrun"` and `"loss"`

By default the process is ended only for work that is really running: a thread or a child process,
a task that blocks the loop, or a task that has ignored its cancels. A job that is asleep while
other code blocks the loop does no harm, and is cancelled as soon as the loop runs again.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Mapping
from itertools import islice
from math import inf
from typing import NoReturn

from aioleader._core.messages import Unit
from aioleader._core.units import describe_unit
from aioleader._log import log
from aioleader._runtime.options import Options
from aioleader._runtime.process.exits import backstop, end_process
from aioleader._runtime.process.watchdog import watchdog
from aioleader._runtime.stacks import thread_stack
from aioleader._runtime.terms.held_lease import HeldLease
from aioleader._runtime.work.scope import Work

# When each step happens, as a share of the time from the term's deadline to the Lease's expiry,
# counted back from the expiry. The exit waits for its log messages only until `LOG_UNTIL`.
CANCEL_AGAIN, LAST_CANCELS, EXIT, BACKSTOP, LOG_UNTIL = 0.2, 0.175, 0.15, 0.1, 0.075
LOOP_SLACK = 0.1
"""How many seconds late the event loop may be before the watchdog calls it blocked."""
TIME_TO_UNWIND = 0.5
"""After a stall of the loop, tasks get this long to obey their cancel before it counts as
ignored."""
SAMPLES_OF_A_BLOCK = 3
"""A task counts as blocking the loop if the watchdog finds it running this many times in a row.
Once is not enough: after a freeze, a job that was due takes one step before it is cancelled."""
STACKS_SHOWN = 3

WAIT_FOR_HINT = (
    "\nOn Python 3.11, asyncio.wait_for can swallow a cancel: use asyncio.timeout."
    if sys.version_info < (3, 12)
    else ""
)


def stacks_of(work: Mapping[Unit, Work]) -> str:
    """The stacks of the work of the first few shards or keys. The rest usually look the same."""
    work = dict(work)  # The watchdog's thread calls this too, while the loop may change the map.
    shown = [
        each.stacks() if unit is None else f"{describe_unit(unit)}:\n{each.stacks()}"
        for unit, each in islice(work.items(), STACKS_SHOWN)
    ]
    more = len(work) - len(shown)
    return "\n".join([*shown, f"and {more} more"] if more else shown)


class Enforcer:
    """Follows all work under one Lease, from its acquisition until that work has ended.

    Args:
        busy: The work of each term under which something is running. `TermTable` updates it.
    """

    def __init__(
        self,
        lease: HeldLease,
        busy: Mapping[Unit, Work],
        options: Options,
        on_overrun: Callable[[], None],
    ) -> None:
        self._lease, self._busy, self._options, self._on_overrun = lease, busy, options, on_overrun
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._timers: list[asyncio.TimerHandle] = []
        self._loop_handled_loss = False
        self._overran = False
        self._logged_overrun = self._logged_blocked = False
        self._is_strict = options.exit_on in ("overrun", "loss")
        self._task_on_loop: object = None
        self._samples_on_loop = 0

    def close(self) -> None:
        self._busy = {}  # `TermTable` reuses the old map for the next term.
        for timer in self._timers:
            timer.cancel()
        backstop.set(self, None)

    def on_renewed(self) -> None:
        watchdog.start()
        self._set_backstop()

    def on_work_changed(self) -> None:
        self._set_backstop()
        if not self._busy and self._lease.expired:
            self._overrun()  # The work blocked the loop until after the expiry, and then ended.

    def on_stepping_down(self) -> None:
        grace_ends = self._lease.clock.now() + self._options.timing.shutdown_grace
        self._at(grace_ends, self._on_grace_ended)

    def on_lost(self) -> None:
        """Cancel the work, and set the timers for the case that it does not stop."""
        lease, now = self._lease, self._lease.clock.now()
        self._loop_handled_loss = True
        self._at(lease.expiry, self._overrun)
        self._at(lease.before_expiry(CANCEL_AGAIN), lambda: self._each(Work.start_recancelling))
        if self._options.exit_on != "never":
            # Before ending the process, try a burst of cancels. It stops work that swallows a few.
            self._at(lease.before_expiry(LAST_CANCELS), lambda: self._each(Work.cut_cleanup_short))
            at = lease.before_expiry(EXIT)
            self._exit_at(at if self._is_strict else max(at, now + TIME_TO_UNWIND))
        # An ordinary cancel lets a parent task end before its children are cancelled. If the loss
        # is noticed late, another replica may lead already, so all tasks are cancelled at once.
        is_late = now >= lease.before_expiry(CANCEL_AGAIN)
        self._each(Work.start_recancelling if is_late else Work.cancel)

    def _all_work(self) -> list[Work]:
        return list(self._busy.values())

    def _each(self, step: Callable[[Work], None]) -> None:
        for work in self._all_work():
            step(work)

    def _at(self, when: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._lease.clock.call_at(when, callback))

    def _exit_at(self, when: float, *, size_before: float | None = None) -> None:
        """End the process at `when` if work still runs. If the loop has stood still meanwhile, the
        tasks had no chance to stop. They then get more time, for as long as they keep ending."""

        def exit_unless_unwinding() -> None:
            now, size = self._lease.clock.now(), sum(work.size for work in self._all_work())
            had_no_chance = size_before is None and now >= when + LOOP_SLACK
            is_unwinding = size_before is not None and size < size_before
            if size and not self._is_strict and (had_no_chance or is_unwinding):
                self._exit_at(now + TIME_TO_UNWIND, size_before=size)
            elif size:
                self._exit("work has not stopped though it was cancelled")

        self._at(when, exit_unless_unwinding)

    def _set_backstop(self) -> None:
        """While there is work, keep faulthandler's timer set to just before the expiry. It ends
        the process even if C code holds the GIL, so that no Python thread can run."""
        if self._is_strict:
            left = self._lease.before_expiry(BACKSTOP) - self._lease.clock.now()
            backstop.set(self, left if self._busy else None)

    def _on_grace_ended(self) -> None:
        if self._options.log_stuck_work and self._busy:
            log.warning(
                "%s: work still runs after shutdown_grace, so the Lease is no longer renewed\n%s%s",
                *(self._options.name, stacks_of(self._busy), WAIT_FOR_HINT),
            )
        self._each(Work.finish_stop)

    def _overrun(self) -> None:
        self._log_overrun(lambda: stacks_of(self._busy))
        if not self._overran:
            self._overran = True
            self._on_overrun()

    def _log_overrun(self, stacks: Callable[[], str]) -> None:
        if self._options.log_stuck_work and not self._logged_overrun:
            self._logged_overrun = True
            log.error(
                "%s: overrun: work was still running when the Lease expired, so another replica "
                "may be leading beside it\n%s",
                *(self._options.name, stacks() or "  (it has ended since)"),
            )

    def check(self) -> float:
        """The watchdog's thread calls this. It returns the seconds until the next call."""
        return min(self._exit_if_due(), self._log_if_loop_is_late())

    def _exit_if_due(self) -> float:
        if self._options.exit_on == "never" or not self._busy:
            return inf
        left = self._lease.before_expiry(EXIT) - self._lease.clock.now()
        if left > LOOP_SLACK:
            return left - LOOP_SLACK
        task, all_work = asyncio.current_task(self._loop), self._all_work()
        if task is not self._task_on_loop:
            self._task_on_loop, self._samples_on_loop = task, 0
        self._samples_on_loop += any(work.includes(task) for work in all_work)
        if left <= 0:
            if self._is_strict:
                self._exit("work still runs")
            if any(work.runs_off_loop for work in all_work):
                self._exit("a thread or a child process of the work still runs")
            if self._samples_on_loop >= SAMPLES_OF_A_BLOCK:
                self._exit("work is blocking the event loop")
        return min(LOOP_SLACK / 2, left if left > 0 else inf)

    def _exit(self, why: str) -> NoReturn:
        name = self._options.name
        end_process(
            "%s: ending the process, because %s, and another replica is about to take over "
            "(see the option exit_on)",
            *(name, why),
            stacks=lambda: (
                f"{name}: the work is at:\n{stacks_of(self._busy)}\n"
                f"The event loop is at:\n{thread_stack(self._loop_thread)}"
            ),
            within=self._lease.before_expiry(LOG_UNTIL) - self._lease.clock.now(),
        )

    def _log_if_loop_is_late(self) -> float:
        """The event loop should cancel the work at the deadline, and log an overrun at the expiry.
        If it is blocked and does neither, the watchdog logs where it is."""
        lease = self._lease
        now = lease.clock.now() - LOOP_SLACK
        if not (self._loop_handled_loss or self._logged_blocked):
            if now < lease.deadline:
                return lease.deadline - now
            self._logged_blocked = True
            watchdog.log_later(self._log_blocked)
        if now < lease.expiry:
            return lease.expiry - now
        if self._busy and self._options.log_stuck_work and not self._logged_overrun:
            watchdog.log_later(lambda: self._log_overrun(self._loop_stack))
        return inf

    def _log_blocked(self) -> None:
        if stack := watchdog.stack_of(self._loop_thread):
            log.warning(
                "%s: the term ran out while the event loop was blocked or the process frozen."
                "\nThe loop is at:\n%s",
                *(self._options.name, stack),
            )

    def _loop_stack(self) -> str:
        return watchdog.stack_of(self._loop_thread) or "  (as above)"
