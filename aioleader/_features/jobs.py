"""Users' jobs: started in each term as part of its work, and what follows when one raises."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from aioleader._aio import log
from aioleader._core.errors import ConfigurationError, LeadershipLost, LossReason
from aioleader._core.names import printable
from aioleader._core.timing import backoff
from aioleader._features.callbacks import is_blocking
from aioleader._features.reports import JobReport
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.term import Term
from aioleader._runtime.work.pieces import Scope
from aioleader._runtime.work.tree import when_gone
from aioleader.backends._process_hooks import ProcessHooks

if TYPE_CHECKING:
    from aioleader._runtime.terms.state import TermState

JobFunction = Callable[[Term], object]
Wrapper = Callable[[Any], Any]

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
RECOVERED_AFTER = 60.0
"""A job that has run for so long is no longer failing "in a row"."""


def name_of(function: object) -> str:
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


async def call_job(
    job: Callable[[Any], Any],
    argument: object,
    term: Term,
    in_thread: Callable[[Any], object] | None = None,
) -> None:
    """A plain `def` gets a thread of its own, in which `in_thread` may stand in for it."""
    if not is_blocking(job):
        await job(argument)
    elif inspect.isawaitable(result := await term.to_thread(in_thread or job, argument)):
        await result  # It was a decorator around an async function, which hid that.


class Job:
    """One job, through all the terms of its election."""

    def __init__(self, name: str, function: Callable[[Any], Any], *, restarts: bool):
        self.name, self.function, self.restarts = name, function, restarts
        self.report = JobReport()
        self.observers: Sequence[Observer] = ()
        self.wrap_task: Wrapper | None = None
        """Applied to the coroutine of the job's task, and of each task that it starts."""

    def update(self, **changes: Any) -> None:
        self.report = attrs.evolve(self.report, **changes)
        for observer in self.observers:
            observer.job_changed(self.name, self.report)

    async def run(self, term: TermState) -> None:
        self.update(state="running")
        recovered = partial(self.update, failures=0)
        timer = term.clock.call_at(term.clock.now() + RECOVERED_AFTER, recovered)
        try:
            await call_job(self.function, term.public, term.public)
        finally:
            timer.cancel()

    def describe(self) -> str:
        """What raised, for the log."""
        return f"the job {printable(getattr(self.function, '__qualname__', self.name))}"

    def log_failure(self, election: str, error: Exception, outcome: str) -> None:
        log.error("%s: %s raised%s", election, self.describe(), outcome, exc_info=error)


class Jobs(Observer):
    """The jobs and schedules of one election.

    Args:
        observers: Who hears of their failures. The list may change later.
        step_down: Ends the term, for a job whose failure is to do that.
        loop_is_closing: Whether the loop has cancelled all tasks, as `asyncio.run` does at exit.
    """

    def __init__(
        self,
        election: str,
        observers: Sequence[Observer],
        step_down: Callable[[LossReason], None],
        loop_is_closing: Callable[[], bool],
    ) -> None:
        self.context = contextvars.Context()
        """What jobs see of context variables: those of the code that entered the election."""
        self.hooks = ProcessHooks()
        self.by_name: dict[str, Job] = {}
        self.schedule_names: set[str] = set()
        self._election, self._observers, self._step_down = election, observers, step_down
        self._loop_is_closing = loop_is_closing

    def reports(self) -> dict[str, JobReport]:
        return {name: job.report for name, job in list(self.by_name.items())}

    def unused_name(self, function: object) -> str:
        """Two plain jobs may have one name, as lambdas do. Later ones get a number."""
        name = name_of(function)
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        return next(each for each in names if each not in self.by_name)

    def add(self, job: Job, term: TermState | None) -> None:
        """Run `job` in each term from now on, and at once in `term`."""
        if job.name in self.by_name:
            raise ConfigurationError(
                f"the election {self._election!r} already has a job or schedule named "
                f"{job.name!r}: give this schedule another with name="
            )
        self.by_name[job.name], job.observers = job, self._observers
        job.update()
        if term:
            self.start(job, term)

    def began(self, term: TermState) -> None:
        for job in self.by_name.values():
            self.start(job, term)

    def ended(self, term: TermState, reason: LossReason) -> None:
        for job in self.by_name.values():
            if job.report.state in ("done", "restarting"):  # The others have a task to end first.
                job.update(state="idle")

    def start(self, job: Job, term: TermState) -> None:
        on_end = partial(self._on_end, job, term)
        wrap = _in_turn(job.wrap_task, self.hooks.wrap_task)
        term.work.spawn(partial(job.run, term), on_end, self.context, wrap)

    def _on_end(self, job: Job, term: TermState, error: BaseException | None, scope: Scope) -> None:
        if isinstance(error, asyncio.CancelledError) and not self._loop_is_closing():
            cancel, error = error, RuntimeError("other code cancelled the job's task")
            error.__cause__ = cancel
        if error is None or (not term.leads and is_only_lost_leadership(error)):
            job.update(**({"state": "done", "failures": 0} if term.leads else {"state": "idle"}))
            self._log_if_all_returned()
        elif isinstance(error, Exception):
            self._on_failure(job, term, error, scope)
        else:  # The process or the loop is shutting down.
            job.update(state="idle")
            self._step_down(LossReason.JOB_FAILED)

    def _log_if_all_returned(self) -> None:
        # No warning, since work that is done once in each term is meant to return.
        if {job.report.state for job in self.by_name.values()} == {"done"}:
            log.info(
                "%s: the last job has returned; this replica keeps the Lease, and runs no job "
                "until its next term",
                self._election,
            )

    def note_failure(self, job: Job, error: Exception, state: str, outcome: str) -> None:
        """Report, count and log it. `outcome` ends the log's line."""
        job.update(state=state, failures=job.report.failures + 1, error=error)
        for observer in self._observers:
            observer.job_failed(job.name)
        job.log_failure(self._election, error, outcome)

    def _on_failure(self, job: Job, term: TermState, error: Exception, scope: Scope) -> None:
        restarts = job.restarts and term.leads
        state = "restarting" if restarts else "failed"
        pause = backoff(job.report.failures + 1, FIRST_PAUSE, LONGEST_PAUSE)
        outcome = f"; it goes on in {pause:g} s" if restarts else ""
        self.note_failure(job, error, state, outcome)
        if restarts:
            # In a new task, because a failed one may be left with a cancel that nobody withdrew,
            # and only once all that the failed one started has ended.
            restart = partial(term.call_later_if_leading, 0, partial(self.start, job, term))
            term.call_later_if_leading(pause, partial(when_gone, scope, restart))
        elif not job.restarts:
            self._step_down(LossReason.JOB_FAILED)


def _in_turn(first: Wrapper | None, then: Wrapper | None) -> Wrapper | None:
    return (lambda coroutine: then(first(coroutine))) if first and then else first or then


def is_only_lost_leadership(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(LeadershipLost)[1] is None
    return isinstance(error, LeadershipLost)
