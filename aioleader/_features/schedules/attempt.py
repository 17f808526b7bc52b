"""One try of a scheduled run, and the evidence of how it ended (schedule 7).

That a function has returned does not show that it has finished: it may have been told to stop. Nor
does the end of the term show that it has not, since it may never have noticed. So a try is watched
for each way in which a stop can reach it: a cancel, and a look at its term.
"""

import asyncio
import inspect
from collections.abc import Callable

from aioleader._core.errors import VOLUNTARY, LeadershipLost
from aioleader._core.schedules.planner import Outcome
from aioleader._features.jobs import call_job
from aioleader._features.schedules.run import ScheduledRun
from aioleader._features.schedules.sys_exit import ExitAsResult
from aioleader._runtime.terms.state import TermState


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
        """This is the try's own task."""
        self._started, piece = True, self._term.work.pieces_around_caller()[0]
        self._term.on_seen_stop[piece] = self._on_stop_seen
        try:
            with ExitAsResult():
                await call_job(self._function, self._run, self._term.public, self._call_in_thread)
        except BaseException as error:
            self.error = error
            raise
        finally:
            del self._term.on_seen_stop[piece]
            self._was_cancelled = is_being_cancelled()

    def _call_in_thread(self, run: ScheduledRun) -> object:
        """A cancel reaches only the task that waits for a plain `def`, and not the function."""
        result = None
        with ExitAsResult():
            result = self._function(run)
        self._thread_returned = not inspect.isawaitable(result)
        return result

    def _on_stop_seen(self) -> None:
        self._saw_stop = True

    def outcome(self) -> Outcome:
        """Ask from the schedule's own task, as soon as the try's has ended."""
        term = self._term
        if not self._started:
            return Outcome.NOT_STARTED
        was_interrupted = self._was_cancelled or isinstance(self.error, LeadershipLost)
        was_told = self._saw_stop or (was_interrupted and not self._thread_returned)
        # While the term goes on, a cancel is the run's own affair, such as a timeout inside it.
        # A closing event loop cancels the schedule's task before the term has a reason to end.
        if was_told and term.reason is None and term.valid and is_being_cancelled():
            return Outcome.STOPPED
        if was_told and not term.leads:
            return Outcome.STOPPED if term.reason in VOLUNTARY else Outcome.LOST
        if self._thread_returned or self.error is None:
            return Outcome.FINISHED
        # A signal handler's exit, or Ctrl-C, strikes in whatever code happens to run.
        is_shutdown = isinstance(self.error, KeyboardInterrupt | SystemExit)
        return Outcome.STOPPED if is_shutdown else Outcome.FAILED


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
