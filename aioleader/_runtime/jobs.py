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
from aioleader._runtime.callbacks import is_blocking
from aioleader._runtime.observers import Observer
from aioleader._runtime.report import JobReport
from aioleader._runtime.term import Term
from aioleader._runtime.work.pieces import Scope
from aioleader._runtime.work.tree import when_gone
from aioleader.backends._process_hooks import ProcessHooks

if TYPE_CHECKING:
    from aioleader._runtime.term_state import TermState

JobFunction = Callable[[Term], object]

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
RECOVERED_AFTER = 60.0
"""A job that has run for so long is no longer failing "in a row"."""


def name_of(function: object) -> str:
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


class Job:
    """One job, through all the terms of its election."""

    def __init__(self, name: str, function: Callable[[Any], Any], *, restarts: bool):
        self.name, self.function, self.restarts = name, function, restarts
        self.report = JobReport()
        self.observers: Sequence[Observer] = ()

    def update(self, **changes: Any) -> None:
        self.report = attrs.evolve(self.report, **changes)
        for observer in self.observers:
            observer.job_changed(self.name, self.report)

    async def run(self, term: TermState) -> None:
        self.update(state="running")
        recovered = partial(self.update, failures=0)
        timer = term.clock.call_at(term.clock.now() + RECOVERED_AFTER, recovered)
        try:
            await self.call_function(term, term.public)
        finally:
            timer.cancel()

    async def call_function(self, term: TermState, argument: object) -> None:
        """A plain `def` gets a thread of its own."""
        if not is_blocking(self.function):
            await self.function(argument)
        elif inspect.isawaitable(result := await term.public.to_thread(self.function, argument)):
            await result  # It was a decorator around an async function, which hid that.

    def outcome_of_cancel(self, cancel: asyncio.CancelledError) -> BaseException:
        """What a cancel counts as that came from other code, and not from the term."""
        return cancel

    def pause_after_failure(self) -> float:
        return backoff(self.report.failures, FIRST_PAUSE, LONGEST_PAUSE)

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
    """

    def __init__(
        self, election: str, observers: Sequence[Observer], step_down: Callable[[LossReason], None]
    ) -> None:
        self.context = contextvars.Context()
        """What jobs see of context variables: those of the code that entered the election."""
        self.hooks = ProcessHooks()
        self.by_name: dict[str, Job] = {}
        self._election, self._observers, self._step_down = election, observers, step_down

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
        term.work.spawn(partial(job.run, term), on_end, self.context, self.hooks.wrap_task)

    def _on_end(self, job: Job, term: TermState, error: BaseException | None, scope: Scope) -> None:
        if isinstance(error, asyncio.CancelledError):
            error = job.outcome_of_cancel(error)
        if error is None or (not term.leads and _is_only_lost_leadership(error)):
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

    def _on_failure(self, job: Job, term: TermState, error: Exception, scope: Scope) -> None:
        restarts = job.restarts and term.leads
        state = "restarting" if restarts else "failed"
        job.update(state=state, failures=job.report.failures + 1, error=error)
        for observer in self._observers:
            observer.job_failed(job.name)
        pause = job.pause_after_failure()
        outcome = f"; it goes on in {pause:g} s" if restarts else ""
        job.log_failure(self._election, error, outcome)
        if restarts:
            # In a new task, because a failed one may be left with a cancel that nobody withdrew,
            # and only once all that the failed one started has ended.
            restart = partial(term.call_later_if_leading, 0, partial(self.start, job, term))
            term.call_later_if_leading(pause, partial(when_gone, scope, restart))
        elif not job.restarts:
            self._step_down(LossReason.JOB_FAILED)


def _is_only_lost_leadership(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(LeadershipLost)[1] is None
    return isinstance(error, LeadershipLost)
