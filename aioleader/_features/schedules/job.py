"""A schedule as a job: it carries out the steps that `_core/schedules` plans."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from aioleader._aio import log
from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError, ConfigurationError, LossReason
from aioleader._core.names import printable, quoted
from aioleader._core.saved import Section
from aioleader._core.schedules.planner import Outcome, Planner
from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.schedules.schedule import (
    LONGEST_CLOCK_ERROR,
    MISSED,
    DropReason,
    Schedule,
    Step,
    Wait,
)
from aioleader._core.schedules.timetable import Timetable
from aioleader._core.timing import Duration, Timing, backoff, seconds
from aioleader._election.candidate import Candidate
from aioleader._features.callbacks import check_job
from aioleader._features.jobs import (
    FIRST_PAUSE,
    LONGEST_PAUSE,
    Job,
    is_only_lost_leadership,
    name_of,
)
from aioleader._features.schedules.attempt import Try, is_being_cancelled
from aioleader._features.schedules.run import ScheduledRun
from aioleader._features.schedules.status import ScheduleStatus
from aioleader._features.schedules.sys_exit import with_exit_as_result
from aioleader._runtime.clock import Clock
from aioleader._runtime.driver import Driver
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState

LOOK_WHILE_STALLED = 10.0
"""How often a schedule whose record lies in the future sees whether that has been removed."""


def checked_schedule(
    timetable: Timetable,
    missed: str,
    attempts: int,
    retry_delay: Duration | None,
    timing: Timing,
) -> Schedule:
    if missed not in MISSED:
        raise ConfigurationError(
            f"missed={quoted(missed)} is unknown: use 'latest', 'all' or 'skip'"
        )
    if type(attempts) is not int or attempts < 1:
        raise ConfigurationError(
            f"attempts={quoted(attempts)} is no count of tries: give a whole number from 1"
        )
    delay = None
    if retry_delay is not None:
        delay = round(seconds("retry_delay", retry_delay, least=0) * 1000)
    too_late, grace = 2 * timing.lease_duration * 1000, round(timing.shutdown_grace * 1000)
    return Schedule(timetable, missed, attempts, too_late, delay, grace)


class ScheduledJob(Job, Observer):
    """As an observer, it follows the records in the Lease, on followers too."""

    def __init__(
        self,
        candidate: Candidate,
        schedule: Schedule,
        function: Callable[[ScheduledRun], object],
        name: str | None,
    ) -> None:
        check_job(function, "run")
        name = name_of(function) if name is None else name
        if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
            raise ConfigurationError(
                f"name={quoted(name)} cannot name a schedule: give 1 to 100 printable characters"
            )
        super().__init__(name, function, restarts=True)
        self.wrap_task = with_exit_as_result
        self._candidate, self._schedule = candidate, schedule
        self._election = candidate.options.name
        self._status = ScheduleStatus(self._election, self, schedule)
        self._planner = Planner(schedule, name, candidate.jobs.schedule_names)
        self._driver: Driver | None = None  # That of the latest run of the election.
        self._trying: ScheduleRecord | None = None  # The try that runs, or that has just raised.

    async def run(self, term: TermState) -> None:
        while term.leads:
            self._trying = None
            await term.work.wait_for_failed_calls()
            if not term.leads or self._resigns_over_clock(term):
                return
            stored, planner = self._read_records(term), self._planner
            step = planner.plan(stored, _now(term.clock), term.clock.now())
            if isinstance(step, Wait):
                await self._wait(term, step)
                continue
            # From the record on, so that a voluntary stop wastes no try that it has recorded.
            async with term.uninterrupted():
                try:
                    self._status.log_step(step, is_first=self.name not in stored)
                    await self._save(term, step)
                    if step.starts:
                        await self._try(term, step.record)
                except BaseException:
                    if is_being_cancelled() and (last := planner.last_step()):
                        with suppress(AioleaderError):
                            await self._save(term, last)
                    raise

    async def _wait(self, term: TermState, wait: Wait) -> None:
        state, until = "restarting" if wait.for_retry else "waiting", wait.until / 1000
        if wait.is_stalled:
            state, until = "stalled", term.clock.wall.now() + LOOK_WHILE_STALLED
        if self.report.state != state:
            self.update(state=state)
        await term.clock.wall.sleep_towards(until)

    async def _try(self, term: TermState, record: ScheduleRecord) -> None:
        as_datetime = self._schedule.timetable.as_datetime
        run = ScheduledRun(
            due=as_datetime(record.due),
            attempt=record.attempt,
            term=term.public,
            previous=as_datetime(record.previous) if record.previous else None,
        )
        self._trying = record
        self.update(state="running")
        log.debug("%s: %s starts", self._election, self.describe())
        attempt, started = Try(term, self.function, run), _now(term.clock)
        await attempt.make()
        outcome, error, now = attempt.outcome(), attempt.error, _now(term.clock)
        step, jobs = self._planner.try_ended(record, outcome, started, now), self._candidate.jobs
        if self._driver and self._planner.last_try:
            self._driver.memory.last_tries[self.name] = self._planner.last_try
        if outcome is Outcome.FINISHED:
            self.update(failures=0)
        elif error and step and outcome is Outcome.FAILED:
            pause = (step.record.paused_until - now) / 1000
            then = "" if step.dropped else f"; it is tried again in {pause:g} s"
            jobs.note_failure(self, _as_exception(error), "restarting", then)
        elif isinstance(error, Exception) and not is_only_lost_leadership(error):
            jobs.note_failure(self, error, "running", " while it was being stopped")
        self._trying = None
        if step:
            self._status.log_step(step, is_first=False)
            await self._save_outcome(term, step)
        if is_being_cancelled():
            raise asyncio.CancelledError

    async def _save_outcome(self, term: TermState, step: Step) -> None:
        """Keep at it while the term lasts, or another replica would repeat a run that finished."""
        for failures in itertools.count(1):
            if is_being_cancelled():
                return  # The caller saves once more, and holds up the release no longer.
            try:
                await self._save(term, step)
                return
            except BackendError as error:
                log.warning(
                    "%s: cannot record how a run of %s ended, and will try again: %s",
                    *(self._election, self.describe(), error),
                )
                await asyncio.sleep(backoff(failures, FIRST_PAUSE, LONGEST_PAUSE))

    async def _save(self, term: TermState, step: Step) -> None:
        term.check()
        await term.checkpoints.write(Section.SCHEDULES, self.name, step.record.encode())
        self._planner.saved()
        if (dropped := step.dropped) and dropped.count:
            abandoned = dropped.reason is DropReason.ABANDONED
            for observer in self.observers:
                observer.runs_dropped(self.name, dropped.count, abandoned=abandoned)

    def _read_records(self, term: TermState) -> Mapping[str, Any]:
        records = term.checkpoints.read_all(Section.SCHEDULES)
        if self.name in records and ScheduleRecord.decode(records[self.name]) is None:
            raise BackendError(
                f"the record of the schedule {self.name!r} is garbled. To start it from now, run: "
                f"{self._status.command_to_remove()}",
                refused=True,
            )
        return records

    def _resigns_over_clock(self, term: TermState) -> bool:
        """Schedule 4: a record from the future would hold up every later leader's runs."""
        driver = self._candidate.driver
        server_time = driver.store.server_time() if driver else None
        ahead = 0.0 if server_time is None else term.clock.wall.now() - server_time
        if driver is None or abs(ahead) <= LONGEST_CLOCK_ERROR:
            return False
        log.warning(
            "%s: this machine's clock is %.0f s %s the API server's, so it starts no scheduled "
            "run and resigns: mend the time synchronisation of whichever is wrong",
            *(self._election, abs(ahead), "ahead of" if ahead > 0 else "behind"),
        )
        # Without the rest, two replicas with wrong clocks would hand the Lease back and forth as
        # fast as they can write.
        driver.feed(m.BackOff(2 * driver.options.timing.stand_back))
        driver.step_down(LossReason.RESIGNED)
        return True

    def describe(self) -> str:
        what = f"the schedule {printable(self.name)}"
        if record := self._trying:
            what += f", in try {record.attempt} of its run for {self._status.time(record.due)},"
        return what

    # As an observer.

    def began(self, term: TermState) -> None:
        self._follow_driver()
        self._planner.begin_term()

    def stepped(self) -> None:
        driver = self._follow_driver()
        if driver is None or not driver.campaign.view.observations:
            return
        campaign, clock = driver.campaign, driver.clock
        stored = campaign.saved(Section.SCHEDULES).values
        self._planner.see(campaign.view.record, stored, clock.now())
        self._status.look(self._planner, driver, _now(clock))

    def _follow_driver(self) -> Driver | None:
        """What the planner remembers lasts through later runs of the election on the same Lease."""
        driver, last = self._candidate.driver, self._driver
        if driver and last and driver is not last:
            if last.killed or last.location != driver.location:
                self._planner = Planner(
                    self._schedule, self.name, self._candidate.jobs.schedule_names
                )
            self._planner.begin_run()
            self._status.look_afresh()
        if driver and driver is not last and self.name in driver.memory.last_tries:
            self._planner.last_try = driver.memory.last_tries[self.name]  # Of any `Election`.
        self._driver = driver or last
        return driver


def _now(clock: Clock) -> int:
    return round(clock.wall.now() * 1_000_000) // 1000


def _as_exception(error: BaseException) -> Exception:
    if isinstance(error, Exception):
        return error
    failure = RuntimeError(f"the run ended with {error!r}")
    if isinstance(error, asyncio.CancelledError):
        failure = RuntimeError("the run, or something that it awaited, was cancelled by other code")
    failure.__cause__ = error
    return failure
