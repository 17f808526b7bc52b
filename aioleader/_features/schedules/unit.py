"""One schedule on one unit. It carries out the steps that `_core/schedules/planner.py` plans."""

import asyncio
import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError, LossReason
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.schedules.planner import Outcome, Planner
from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.schedules.schedule import (
    LONGEST_CLOCK_ERROR,
    DropReason,
    Schedule,
    Step,
    Wait,
)
from aioleader._core.timing import backoff
from aioleader._core.units import of_unit
from aioleader._features.jobs import FIRST_PAUSE, LONGEST_PAUSE, Job, is_only_lost_leadership
from aioleader._features.schedules.attempt import Try, is_being_cancelled
from aioleader._features.schedules.run import ScheduledRun
from aioleader._features.schedules.status import ScheduleStatus
from aioleader._log import log
from aioleader._runtime.driver import DrivenMachine, Driver
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import term_of

LOOK_WHILE_STALLED = 10.0
"""A schedule whose record lies in the future checks this often whether someone has removed it."""


class UnitSchedule:
    def __init__(
        self, job: Job, schedule: Schedule, unit: m.Unit, driver: Driver[DrivenMachine]
    ) -> None:
        self.planner = Planner(schedule, job.name, job.jobs.schedule_names)
        self._job, self._schedule, self._unit = job, schedule, unit
        self._status = ScheduleStatus(job, schedule, unit)
        self._trying: ScheduleRecord | None = None  # The try that runs, or that has just raised.
        self.begin_run(driver)

    def begin_run(self, driver: Driver[DrivenMachine]) -> None:
        self.driver = driver
        self.planner.begin_run()
        self._status.look_afresh()
        # An earlier run in this process may have ended a try that it could not record.
        remembered = driver.memory.last_tries.get((self._job.name, self._unit))
        self.planner.last_try = remembered or self.planner.last_try

    def follow_lease(self) -> None:
        """Keep up with an election's Lease, as leader or follower. Call this after each step."""
        campaign = self.driver.machine.campaign
        if campaign and campaign.view.observations:
            self._look(campaign.view.record)
            lease = None if campaign.holding else campaign.trusted_record
            leader = lease.spec.holder if lease else None
            self._status.warn_if_leader_lacks_it(leader, self._now(), self.driver.clock.now())

    def _look(self, lease: Record | None = None) -> None:
        """Show the stored records to the planner and to the report."""
        saved = self.driver.machine.saved(self._unit, Section.SCHEDULES)
        clock = self.driver.clock.now()
        self.planner.see(lease, saved.values, clock)
        self._status.look(self.planner, saved, self._now(), clock)

    def describe_try(self) -> str:
        if (record := self._trying) is None:
            return ""
        return f", in try {record.attempt} of its run for {self._status.time(record.due)},"

    async def run(self, term: TermState) -> None:
        await term.checkpoints.load()
        while term.leads:
            self._trying = None
            await term.work.wait_for_failed_calls()
            if not term.leads or self._resigns_over_clock():
                return
            if self._unit is not None:  # For an election, `follow_lease` has done this.
                self._look()
            stored, planner = self._read_records(term), self.planner
            step = planner.plan(stored, self._now(), term.clock.now())
            if isinstance(step, Wait):
                await self._wait(term, step)
                continue
            # Saving the record uses up a try. So from here on a voluntary stop waits for the run.
            async with term.uninterrupted():
                try:
                    self._status.log_step(step, is_first=self._job.name not in stored)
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
        if self._job.reports.of(self._unit).state != state:
            self._job.update(self._unit, state=state)
        await term.clock.wall.sleep_towards(until)

    async def _try(self, term: TermState, record: ScheduleRecord) -> None:
        job, unit, as_datetime = self._job, self._unit, self._schedule.timetable.as_datetime
        run = ScheduledRun(
            due=as_datetime(record.due),
            attempt=record.attempt,
            term=term_of(term),
            previous=as_datetime(record.previous) if record.previous else None,
        )
        self._trying = record
        job.update(unit, state="running")
        log.debug("%s: %s starts", self.driver.options.name, job.describe(unit))
        attempt, started = Try(term, job.function_for(unit), run), self._now()
        await attempt.make()
        outcome, error, now = attempt.outcome(), attempt.error, self._now()
        step = self.planner.try_ended(record, outcome, started, now)
        if self.planner.last_try:
            self.driver.memory.last_tries[job.name, unit] = self.planner.last_try
        if outcome is Outcome.FINISHED:
            job.update(unit, failures=0)
        elif error and step and outcome is Outcome.FAILED:
            pause = (step.record.paused_until - now) / 1000
            then = "" if step.dropped else f"; it is tried again in {pause:g} s"
            job.jobs.note_failure(job, unit, _as_exception(error), "restarting", then)
        elif isinstance(error, Exception) and not is_only_lost_leadership(error):
            job.jobs.note_failure(job, unit, error, "running", " while it was being stopped")
        self._trying = None
        if step:
            self._status.log_step(step, is_first=False)
            await self._save_outcome(term, step)
        if is_being_cancelled():
            raise asyncio.CancelledError

    async def _save_outcome(self, term: TermState, step: Step) -> None:
        """Retry for as long as the term lasts, or another replica would repeat a finished run."""
        for failures in itertools.count(1):
            if is_being_cancelled():
                return  # `run` makes one last attempt to save, and then lets the release go ahead.
            try:
                await self._save(term, step)
            except BackendError as error:
                log.warning(
                    "%s: cannot record how a run of %s ended, and will try again: %s",
                    *(self.driver.options.name, self._job.describe(self._unit), error),
                )
                await asyncio.sleep(backoff(failures, FIRST_PAUSE, LONGEST_PAUSE))
            else:
                if self._unit is not None:  # Units come and go, and must not pile up in memory.
                    self.driver.memory.last_tries.pop((self._job.name, self._unit), None)
                return

    async def _save(self, term: TermState, step: Step) -> None:
        term.check()
        await term.checkpoints.write(Section.SCHEDULES, self._job.name, step.record.encode())
        self.planner.saved()
        if self._unit is not None:
            self._look()
        if (dropped := step.dropped) and dropped.count:
            abandoned = dropped.reason is DropReason.ABANDONED
            for observer in self._job.jobs.participant.observers:
                observer.runs_dropped(self._job.name, dropped.count, abandoned=abandoned)

    def _read_records(self, term: TermState) -> Mapping[str, Any]:
        name, records = self._job.name, term.checkpoints.read(Section.SCHEDULES)
        if name in records and ScheduleRecord.decode(records[name]) is None:
            raise BackendError(
                f"the record of the schedule {name!r}{of_unit(self._unit)} is garbled. To start it "
                f"from now, run: {self._status.command_to_remove()}",
                refused=True,
            )
        return records

    def _resigns_over_clock(self) -> bool:
        """Schedule 4: give up the Lease if this machine's clock is far from the server's. A clock
        that is ahead would record a slot in the future, and no replica would run until then."""
        driver, server_time = self.driver, self.driver.store.server_time()
        ahead = 0.0 if server_time is None else driver.clock.wall.now() - server_time
        if abs(ahead) <= LONGEST_CLOCK_ERROR:
            return False
        log.warning(
            "%s: this machine's clock is %.0f s %s the server's, so it starts no scheduled run and "
            "resigns: fix the time synchronisation of whichever is wrong",
            *(driver.options.name, abs(ahead), "ahead of" if ahead > 0 else "behind"),
        )
        # Without the back-off, two replicas with wrong clocks would hand the Lease back and forth
        # as fast as they can write.
        driver.feed(m.BackOff(2 * driver.options.timing.stand_back))
        driver.step_down(LossReason.RESIGNED)
        return True

    def _now(self) -> int:
        """The time of day, in the milliseconds that the records use."""
        return round(self.driver.clock.wall.now() * 1_000_000) // 1000


def _as_exception(error: BaseException) -> Exception:
    if isinstance(error, Exception):
        return error
    failure = RuntimeError(f"the run ended with {error!r}")
    if isinstance(error, asyncio.CancelledError):
        failure = RuntimeError("the run, or something that it awaited, was cancelled by other code")
    failure.__cause__ = error
    return failure
