"""One try of a scheduled run, and the evidence of how it ended (schedule 7).

A function that returns may not have finished its work: it may have returned early because its term
was ending. And a function whose term ended may have finished all the same, if it never noticed. So
we watch both ways in which a try can learn of a stop: a cancel, and a look at its term.
"""

import asyncio
import inspect
from collections.abc import Callable

from aioleader._core.errors import VOLUNTARY, LeadershipLost
from aioleader._core.schedules.planner import Outcome
from aioleader._features.jobs import call_job
from aioleader._features.schedules.run import ScheduledRun
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import term_of
from aioleader._runtime.work.sys_exit import ExitAsResult


class Try:
    def __init__(
        self, term: TermState, function: Callable[[ScheduledRun], object], run: ScheduledRun
    ) -> None:
        self.error: BaseException | None = None
        """What the function raised."""
        self._term, self._function, self._run = term, function, run
        self._started = self._was_cancelled = self._saw_stop = self._thread_returned = False

    async def make(self) -> None:
        """Return once the try has ended, in whatever way. The caller's task may have been
        cancelled meanwhile, which `is_being_cancelled` then shows."""
        try:
            await self._term.work.call(self._call)
        except (asyncio.CancelledError, LeadershipLost):
            pass
        except BaseException as error:
            if error is not self.error:
                raise

    async def _call(self) -> None:
        """This runs in a task of its own, so that each try starts with no pending cancel."""
        self._started, piece = True, self._term.work.pieces_around_caller()[0]
        self._term.on_seen_stop[piece] = self._on_stop_seen
        try:
            with ExitAsResult():
                await call_job(self._function, self._run, term_of(self._term), self._call_in_thread)
        except BaseException as error:
            self.error = error
            raise
        finally:
            del self._term.on_seen_stop[piece]
            self._was_cancelled = is_being_cancelled()

    def _call_in_thread(self, run: ScheduledRun) -> object:
        """Call a plain `def`, and note whether it returned. A cancel reaches only the task that
        waits for this thread, so that task's error says nothing about the function itself."""
        result = None
        with ExitAsResult():
            result = self._function(run)
        self._thread_returned = not inspect.isawaitable(result)
        return result

    def _on_stop_seen(self) -> None:
        self._saw_stop = True

    def outcome(self) -> Outcome:
        """Call this from the schedule's task, as soon as `make` has returned."""
        term = self._term
        if not self._started:
            return Outcome.NOT_STARTED
        was_interrupted = self._was_cancelled or isinstance(self.error, LeadershipLost)
        was_told = self._saw_stop or (was_interrupted and not self._thread_returned)
        # While the term goes on, a cancel normally comes from the run itself, as from a timeout,
        # and is a failure. But an event loop that is closing cancels all tasks before the term has
        # ended. That is a stop, and shows in the schedule's own task being cancelled too.
        if was_told and term.reason is None and term.valid and is_being_cancelled():
            return Outcome.STOPPED
        if was_told and not term.leads:
            return Outcome.STOPPED if term.reason in VOLUNTARY else Outcome.LOST
        if self._thread_returned or self.error is None:
            return Outcome.FINISHED
        # Ctrl-C, or a signal handler that exits, raises in whatever code happens to be running.
        is_shutdown = isinstance(self.error, KeyboardInterrupt | SystemExit)
        return Outcome.STOPPED if is_shutdown else Outcome.FAILED


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
