"""One try of a scheduled run, and how it ended (rule 'schedule 7' in docs/protocol.md).

A function that returns may not have finished its work: it may have returned early because its term
was ending. And a function whose term ended may have finished all the same, if it never noticed. So
we watch both ways in which a try can learn of a stop: a cancel, and a look at its term.
"""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from aioleader._core.errors import VOLUNTARY, LeadershipLost
from aioleader._core.schedules.planner import Outcome
from aioleader._features.jobs import call_job
from aioleader._features.schedules.run import ScheduledRun
from aioleader._runtime.terms.state import TermState, term_of_run
from aioleader._runtime.terms.term import term_of
from aioleader._runtime.work.pieces import Piece
from aioleader._runtime.work.sys_exit import ExitAsResult
from aioleader._runtime.work.tree import descendants, stacks


class Try:
    """One call of a scheduled function, inside the context managers that `wrappers` make (see
    `around_runs`). `timeout` covers the wrappers too."""

    def __init__(
        self,
        term: TermState,
        function: Callable[[ScheduledRun], object],
        run: ScheduledRun,
        wrappers: Sequence[Callable[[ScheduledRun], AbstractAsyncContextManager[object]]],
        timeout: float | None,
    ) -> None:
        self.error: BaseException | None = None
        """What the function or a wrapper raised."""
        self._term, self._function, self._run = term, function, run
        self._wrappers, self._timeout = wrappers, timeout
        self._started = self._was_cancelled = self._saw_stop = self._thread_returned = False
        self._schedules_task = asyncio.current_task()
        self._piece: Piece | None = None  # The try's own task, while that runs.
        self._interrupted_as: Outcome | None = None

    def interrupt(self, outcome: Outcome) -> None:
        """Cancel the try because it has timed out or an operator has asked, unless it has ended.

        If the term's end has cancelled it already, a second cancel would cut its cleanup short.
        """
        piece, term = self._piece, self._term
        if piece and self._interrupted_as is None and (term.leads or not piece.is_cancelled):
            self._interrupted_as = outcome
            term.work.cancel_call(piece)
        elif piece and outcome is Outcome.CANCELLED:
            self._interrupted_as = outcome

    def stacks(self) -> str:
        """Where the try, and each task or thread that it has started, is now."""
        return stacks([self._piece, *descendants(self._piece)]) if self._piece else ""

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
        """Call the scheduled function inside its wrappers. This runs in a task of its own, so that
        each try starts with no pending cancel."""
        term, timer = self._term, None
        piece = self._piece = term.work.pieces_around_caller()[0]
        self._started, term.on_seen_stop[piece] = True, self._on_stop_seen
        term_of_run.set(term)
        if self._timeout is not None:
            timeout_at = term.clock.now() + self._timeout
            timer = term.clock.call_at(timeout_at, lambda: self.interrupt(Outcome.TIMED_OUT))
        try:
            async with AsyncExitStack() as stack:
                for wrapper in self._wrappers:
                    await stack.enter_async_context(wrapper(self._run))
                await self._call_function()
            if self.error:  # A wrapper swallowed the error, but the run has still failed.
                raise self.error
        except BaseException as error:
            self.error = error
            raise
        finally:
            del term.on_seen_stop[piece]
            self._piece = None
            self._was_cancelled = is_being_cancelled() and self._is_schedule_cancelled
            if timer:
                timer.cancel()

    async def _call_function(self) -> None:
        """After a timeout or an operator's cancel this raises, even if the function has caught the
        cancel and returned. The `around_runs` wrappers then see a failure, and everything that the
        function started is stopped."""
        try:
            try:
                with ExitAsResult():
                    term = term_of(self._term)
                    await call_job(self._function, self._run, term, self._call_in_thread)
                if self._interrupted_as:
                    raise asyncio.CancelledError
            except asyncio.CancelledError as cancel:
                if self._interrupted_as is Outcome.TIMED_OUT:
                    raise self.timeout_error() from cancel
                raise
        except BaseException as error:
            self.error = error
            raise

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the run took longer than its timeout of {self._timeout:g} s")

    def _call_in_thread(self, run: ScheduledRun) -> object:
        """Call a plain `def`, and note whether it returned. A cancel reaches only the task that
        waits for this thread, so that task's error says nothing about the function itself."""
        result = None
        with ExitAsResult():
            result = self._function(run)
        self._thread_returned = not inspect.isawaitable(result)
        return result

    @property
    def _is_schedule_cancelled(self) -> bool:
        """A stop cancels a try through the schedule's task. Any other cancel is the run's own
        affair, such as that of a thread call it gave up on, or of a `TaskGroup` that failed."""
        return bool(self._schedules_task and self._schedules_task.cancelling())

    def _on_stop_seen(self) -> None:
        if not self._term.leads or self._is_schedule_cancelled:
            self._saw_stop = True

    def outcome(self) -> Outcome:
        """How the try ended. Call this from the schedule's task, as soon as `make` has returned."""
        term = self._term
        if not self._started:
            return Outcome.NOT_STARTED
        if self._interrupted_as:
            return self._interrupted_as
        was_interrupted = self._was_cancelled or isinstance(self.error, LeadershipLost)
        was_told = self._saw_stop or (was_interrupted and not self._thread_returned)
        # While the term goes on, a cancel normally comes from the run itself, as from a timeout,
        # and is a failure. But an event loop that is closing cancels all tasks before the term has
        # ended. That is a stop, and shows in the schedule's own task being cancelled too.
        if was_told and term.reason is None and term.valid and is_being_cancelled():
            return Outcome.STOPPED
        if was_told and not term.leads:
            return Outcome.STOPPED if term.reason in VOLUNTARY else Outcome.LOST
        is_runs_error = isinstance(self.error, Exception) and not was_interrupted
        if self.error is None or (self._thread_returned and not is_runs_error):
            return Outcome.FINISHED
        # Ctrl-C, or a signal handler that exits, raises in whatever code happens to be running.
        is_shutdown = isinstance(self.error, KeyboardInterrupt | SystemExit)
        return Outcome.STOPPED if is_shutdown else Outcome.FAILED


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
