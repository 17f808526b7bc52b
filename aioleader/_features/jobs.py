"""Users' jobs. Each starts in every term of an election, shard or key, and may be restarted."""

from __future__ import annotations

import asyncio
import inspect
import itertools
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import cached_property, partial
from types import NoneType
from typing import TYPE_CHECKING, Any

from aioleader._core.errors import ConfigurationError, LeadershipLost, LossReason
from aioleader._core.names import printable
from aioleader._core.timing import backoff
from aioleader._core.units import of_unit
from aioleader._features.callbacks import check_job, is_blocking
from aioleader._features.job_reports import JobReports
from aioleader._features.reports import JobReport
from aioleader._log import log
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.term import Term, term_of

if TYPE_CHECKING:
    from aioleader._core.messages import Unit
    from aioleader._features.schedules.schedules import Schedules
    from aioleader._runtime.driver import Driver
    from aioleader._runtime.participant import Participant
    from aioleader._runtime.terms.state import TermState
    from aioleader._runtime.work.pieces import Scope

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
RECOVERED_AFTER = 60.0
"""Once a job has run for this many seconds, its count of failures in a row goes back to 0."""
ANNOUNCEMENT_PERIOD = 1.0
"""Summarizing a job's reports takes time for each shard or key. So with `Shards`, observers
hear of changes at most this often."""


def name_of(function: object) -> str:
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


async def call_job(
    function: Callable[[Any], Any],
    argument: object,
    term: Term,
    in_thread: Callable[[Any], object] | None = None,
) -> None:
    """Await `function(argument)`. A plain `def` gets a thread of its own. If `in_thread` is given,
    that thread calls it in place of `function`."""
    if not is_blocking(function):
        await function(argument)
    elif inspect.isawaitable(result := await term.to_thread(in_thread or function, argument)):
        await result  # The plain `def` was a decorator's wrapper around an async function.


class Job:
    """One of the user's functions, through all terms and for all shards or keys."""

    wrap_task: Callable[[Any], Any] | None = None
    """Applied to the coroutine of the job's task, and of each task that it starts."""

    def __init__(self, jobs: Jobs, name: str, function: Callable[..., Any], *, restarts: bool):
        self.jobs, self.name, self.function, self.restarts = jobs, name, function, restarts
        self.reports = JobReports()

    def function_for(self, unit: Unit) -> Callable[[Any], Any]:
        """The user's function, with the shard or key, if any, bound as its first argument."""
        return self.function if unit is None else partial(self.function, unit)

    def update(self, unit: Unit, **changes: Any) -> None:
        self.reports.update(unit, **changes)
        self.jobs.announce(self)

    async def run(self, term: TermState) -> None:
        self.update(term.unit, state="running")
        recovered = None
        if self.reports.of(term.unit).failures:
            when = term.clock.now() + RECOVERED_AFTER
            recovered = term.clock.call_at(when, partial(self.update, term.unit, failures=0))
        try:
            await call_job(self.function_for(term.unit), term_of(term), term_of(term))
        finally:
            if recovered:
                recovered.cancel()

    def describe(self, unit: Unit) -> str:
        """The subject of a line in the log, such as "the job consume of shard 3"."""
        return f"the job {printable(self.name)}{of_unit(unit)}"


class Jobs(Observer):
    """The jobs and schedules of one `Election` or `Shards`. `unit_type` says what they run for:
    `NoneType` for an election, `int` for each shard, and `str` for each key."""

    def __init__(self, participant: Participant[Any], unit_type: type) -> None:
        self.participant, self.unit_type = participant, unit_type
        self.by_name: dict[str, Job] = {}
        self._name = participant.options.name
        self._unannounced: dict[Job, asyncio.TimerHandle] = {}

    @cached_property
    def schedules(self) -> Schedules:
        # This is imported on first use, so that programs without schedules do not pay for it.
        from aioleader._features.schedules.schedules import Schedules

        return Schedules(self)

    def reports(self) -> dict[str, JobReport]:
        return {name: job.reports.summary() for name, job in list(self.by_name.items())}

    def failing(self) -> dict[Unit, JobReport]:
        """Each shard or key on which a job or schedule is failing, with the worst report."""
        worst: dict[Unit, JobReport] = {}
        for job in list(self.by_name.values()):
            for unit, report in job.reports.failing.copy().items():
                if unit not in worst or report.failures > worst[unit].failures:
                    worst[unit] = report
        return worst

    def check_function(self, function: Callable[..., object], last_argument: str) -> None:
        unit_argument = {int: ["shard"], str: ["key"]}.get(self.unit_type, [])
        check_job(function, *unit_argument, last_argument)

    def add_function(self, function: Callable[..., object], *, restarts: bool) -> None:
        """Add a plain job. Functions may share a name, as lambdas do: later ones get a number."""
        self.check_function(function, "term")
        name = name_of(function)
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        name = next(each for each in names if each not in self.by_name)
        self.add(Job(self, name, function, restarts=restarts))

    def add(self, job: Job) -> None:
        """Run `job` in every later term, and start it at once in the present ones."""
        if job.name in self.by_name:
            raise ConfigurationError(
                f"{self._name!r} already has a job or schedule named {job.name!r}: give this "
                "schedule another with name="
            )
        self.by_name[job.name] = job
        self._announce_now(job)
        driver = self.participant.driver
        for term in list(driver.terms.by_unit.values()) if driver else []:
            if type(term.unit) is self.unit_type and term.leads:
                self.start(job, term)

    def announce(self, job: Job) -> None:
        """Let the observers know that the job's report has changed."""
        if self.unit_type is NoneType:
            self._announce_now(job)
        elif job not in self._unannounced:
            loop = asyncio.get_running_loop()
            self._unannounced[job] = loop.call_later(ANNOUNCEMENT_PERIOD, self._announce_now, job)

    def _announce_now(self, job: Job) -> None:
        if timer := self._unannounced.pop(job, None):
            timer.cancel()
        for observer in self.participant.observers:
            observer.job_changed(job)

    def run_began(self, driver: Driver[Any], stack: AsyncExitStack) -> None:
        # This is imported only now, to keep `import aioleader` fast.
        from aioleader._features.job_failures import JobFailureLog

        self._failure_log = JobFailureLog(self._name)

        def flush() -> None:
            self._failure_log.summarize_all()
            for job in list(self._unannounced):
                self._announce_now(job)

        stack.callback(flush)

    def unit_began(self, term: TermState) -> None:
        if type(term.unit) is self.unit_type:
            for job in self.by_name.values():
                self.start(job, term)

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        for job in self.by_name.values():
            # In any other state the job has a task, and `_on_end` is called once that has ended.
            if job.reports.of(term.unit).state in ("done", "restarting"):
                self._show_as_stopped(job, term.unit, "idle")

    def start(self, job: Job, term: TermState) -> None:
        on_end = partial(self._on_end, job, term)
        term.work.spawn(partial(job.run, term), on_end, self.participant.context, job.wrap_task)

    def _on_end(self, job: Job, term: TermState, error: BaseException | None, scope: Scope) -> None:
        driver = self.participant.driver
        if isinstance(error, asyncio.CancelledError) and not (driver and driver.loop_is_closing()):
            cancel, error = error, RuntimeError("other code cancelled the job's task")
            error.__cause__ = cancel
        if error is None and term.leads:
            job.update(term.unit, state="done", failures=0)
            self._log_if_all_returned()
        elif error is None or (not term.leads and is_only_lost_leadership(error)):
            self._show_as_stopped(job, term.unit, "idle")
        elif isinstance(error, Exception):
            self._on_failure(job, term, error, scope)
        else:  # The process is exiting, or the event loop is cancelling all tasks.
            self._show_as_stopped(job, term.unit, "idle")
            self.participant.step_down(LossReason.JOB_FAILED)

    def _show_as_stopped(self, job: Job, unit: Unit, state: str) -> None:
        """The job does not run again in this term. A shard then moves to another replica, so its
        report is dropped. An election's report stays, with its failures, until the next term."""
        if unit is None:
            job.update(unit, state=state)
        elif job.reports.remove(unit):
            self.announce(job)

    def _log_if_all_returned(self) -> None:
        # This is no warning, because work that is needed once in each term is meant to return.
        if all(job.reports.of(None).state == "done" for job in reversed(self.by_name.values())):
            log.info(
                "%s: the last job has returned; this replica keeps the Lease, and runs no job "
                "until its next term",
                self._name,
            )

    def note_failure(
        self, job: Job, unit: Unit, error: Exception, state: str, outcome: str
    ) -> None:
        """Report, count and log a failure. `outcome` is appended to the log message."""
        job.update(unit, state=state, failures=job.reports.of(unit).failures + 1, error=error)
        for observer in self.participant.observers:
            observer.job_failed(job.name)
        self._failure_log.log(job, unit, error, outcome)

    def _on_failure(self, job: Job, term: TermState, error: Exception, scope: Scope) -> None:
        if not (job.restarts and term.leads):
            self.note_failure(job, term.unit, error, "failed", "")
            self._show_as_stopped(job, term.unit, "failed")
            if not job.restarts:
                self.participant.step_down(LossReason.JOB_FAILED)
            return
        from aioleader._runtime.work.tree import when_gone  # Keeps `import aioleader` fast.

        pause = backoff(job.reports.of(term.unit).failures + 1, FIRST_PAUSE, LONGEST_PAUSE)
        self.note_failure(job, term.unit, error, "restarting", f"; it starts again in {pause:g} s")
        # The job restarts only once everything that the failed try started has ended. It gets a
        # new task, because the failed one may be left with a cancel that nobody withdrew.
        restart = partial(term.call_later_if_leading, 0, partial(self.start, job, term))
        term.call_later_if_leading(pause, partial(when_gone, scope, restart))


def is_only_lost_leadership(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(LeadershipLost)[1] is None
    return isinstance(error, LeadershipLost)
