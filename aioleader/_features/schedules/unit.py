"""Runs one schedule for one unit: an election, a shard or a key. It carries out the steps that
`_core/schedules/planner.py` plans."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from aioleader._aio import Tasks, wait_uncancellable
from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError, LossReason
from aioleader._core.lease.campaign import Campaign
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.schedules.planner import Outcome, Planner
from aioleader._core.schedules.record import Run, ScheduleRecord
from aioleader._core.schedules.requests import Request
from aioleader._core.schedules.schedule import LONGEST_CLOCK_ERROR, DropReason, Step, Wait
from aioleader._core.timing import backoff
from aioleader._core.units import of_unit
from aioleader._features.jobs import FIRST_PAUSE, LONGEST_PAUSE, is_only_lost_leadership
from aioleader._features.schedules.attempt import Try, is_being_cancelled
from aioleader._features.schedules.run import ScheduledRun
from aioleader._features.schedules.status import ScheduleStatus
from aioleader._log import log
from aioleader._runtime.driver import DrivenMachine, Driver
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import term_of

if TYPE_CHECKING:
    from aioleader._features.schedules.job import ScheduledJob

LOOK_WHILE_STALLED = 10.0
"""If a wrong clock has saved a schedule's progress as a time in the future, the schedule checks
this often whether an operator has removed that record."""
LOOK_WHILE_PAUSED = 3600.0
"""A paused schedule sleeps for this long at a time. Resuming it wakes it sooner."""
_FAILURES = (Outcome.FAILED, Outcome.TIMED_OUT)


class UnitSchedule:
    def __init__(self, job: ScheduledJob, unit: m.Unit, driver: Driver[DrivenMachine]) -> None:
        self.planner = Planner(job.schedule, job.name, job.schedules.declared)
        self.lease = job.schedules.lease_of(driver, unit)
        """The Lease name by which an operator's trigger or cancel addresses this shard or key. It
        is empty for an election."""
        self._job, self._unit = job, unit
        self._status = ScheduleStatus(job, job.schedule, unit)
        self._trying: tuple[Run, Try] | None = None  # The try that runs, or that has just raised.
        # Set while the schedule sleeps until its next try.
        self._sleep: asyncio.Timeout | None = None
        # The term, while the schedule waits for a try to end.
        self._busy_in: TermState | None = None
        self._record: ScheduleRecord | None = None  # The progress that we last tried to save.
        self._request_task: asyncio.Task[None] | None = None
        self.begin_run(driver)

    def begin_run(self, driver: Driver[DrivenMachine]) -> None:
        self.driver = driver
        self.planner.begin_run()
        self.planner.replica = driver.identity
        self._status.look_afresh()
        # When this process last took part in the election, it may have ended a try without being
        # able to save the outcome.
        remembered = driver.memory.last_tries.get((self._job.name, self.lease))
        self.planner.last_try = remembered or self.planner.last_try

    def follow_lease(self, campaign: Campaign) -> None:
        """Keep up with an election's Lease, as leader or follower. Call this when it changes."""
        self._look(campaign.view.record)
        lease = None if campaign.holding else campaign.trusted_record
        leader = lease.spec.holder if lease else None
        self._status.warn_if_leader_lacks_it(leader, self._now(), self.driver.clock.now())
        if self._status.state_is("paused") and not self._status.is_paused:
            self.wake()  # An operator has removed the saved progress, which held the pause.

    def _look(self, lease: Record | None = None) -> None:
        """Pass the schedules' saved progress to the planner and to this schedule's `JobReport`."""
        saved = self.driver.machine.saved(self._unit, Section.SCHEDULES)
        clock = self.driver.clock.now()
        self.planner.see(lease, saved.values, clock)
        self._status.look(self.planner, saved, self._now(), clock)

    def describe_try(self) -> str:
        if self._trying is None:
            return ""
        run, _ = self._trying
        kind = "triggered run" if run.request else "run"
        return f", in try {run.attempt} of its {kind} for {self._status.time(run.due)},"

    async def run(self, term: TermState) -> None:
        await term.checkpoints.load()
        has_waited = False
        while term.leads and not self._resigns_over_clock():
            if self._unit is not None:  # For an election, `follow_lease` has done this.
                self._look()
            stored, planner = self._read_records(term), self.planner
            if self._unit is not None:
                self._job.note_other_names(planner.other_names(stored))
            is_paused = bool(self._job.paused_for_all_since)
            now, clock = self._now(), term.clock.now()
            step = planner.plan(stored, now, clock, self._requests, paused=is_paused)
            if isinstance(step, Wait):
                if not has_waited:
                    has_waited = True
                    self._status.forget_failures_to_start()
                await self._wait(term, step)
                continue
            # Saving that a run starts uses up one of its tries. So from here on, a voluntary stop,
            # such as a shutdown, waits for the run.
            async with term.uninterrupted():
                try:
                    self._status.log_step(step, is_first=self._job.name not in stored)
                    await self._save(term, step)
                    if step.starts:
                        await self._try(term, step.starts, step.record)
                except BaseException:
                    if is_being_cancelled() and (last := planner.last_step()):
                        await self._save_last(term, last)
                    raise
            # A try that failed may have left a thread or a task behind. Wait for its end.
            if step.starts:
                with self._taking_requests(term):
                    await term.work.wait_for_failed_calls()

    async def _wait(self, term: TermState, wait: Wait) -> None:
        wall = term.clock.wall
        if wait.until is None:
            state, until = "paused", wall.now() + LOOK_WHILE_PAUSED
        elif wait.is_stalled:
            state, until = "stalled", wall.now() + LOOK_WHILE_STALLED
        else:
            state, until = "restarting" if wait.for_retry else "waiting", wait.until / 1000
        if not self._status.state_is(state):
            self._job.update(self._unit, state=state)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._sleep:  # `wake` makes it expire.
                    await wall.sleep_towards(until)
        finally:
            self._sleep = None

    async def _try(self, term: TermState, run: Run, record: ScheduleRecord) -> None:
        job, unit, as_datetime = self._job, self._unit, self._job.schedule.timetable.as_datetime
        previous = record.previous_for(run)
        argument = ScheduledRun(
            due=as_datetime(run.due),
            attempt=run.attempt,
            term=term_of(term),
            previous=as_datetime(previous) if previous else None,
            triggered=bool(run.request),
        )
        wrappers = [partial(factory, job.name) for factory in job.schedules.wrappers]
        attempt, started = (
            Try(term, job.function_for(unit), argument, wrappers, job.timeout),
            self._now(),
        )
        self._trying = run, attempt
        # With `Shards`, an operator may have paused the schedule while we were saving the start of
        # this try. This replica may already have confirmed the pause, so only a run that an
        # operator triggered (`run.request`) may still start.
        if run.request or not job.paused_for_all_since:
            job.update(unit, state="running")
            log.debug("%s: %s starts", self.driver.options.name, job.describe(unit))
            until_next_slot = (job.schedule.timetable.after(started) - started) / 1000
            overrun = term.clock.call_at(term.clock.now() + until_next_slot, self._log_overrun)
            try:
                with self._taking_requests(term):
                    await attempt.make()
            finally:
                overrun.cancel()
        outcome, error, now = attempt.outcome(), attempt.error, self._now()
        if outcome is Outcome.TIMED_OUT and not isinstance(error, Exception):
            error = attempt.timeout_error()
        failure = _as_exception(error) if error and outcome in _FAILURES else None
        kind = type(failure).__name__ if failure else ""
        step = self.planner.try_ended(self._record or record, outcome, started, now, kind)
        if self.planner.last_try:
            self.driver.memory.last_tries[job.name, self.lease] = self.planner.last_try
        if outcome is Outcome.FINISHED:
            job.update(unit, failures=0)
        elif failure:
            again = step and step.record.find(run.key)
            then = f"; it is tried again in {(again.retry_at - now) / 1000:g} s" if again else ""
            job.jobs.note_failure(job, unit, failure, "restarting", then)
        elif isinstance(error, Exception) and not is_only_lost_leadership(error):
            job.jobs.note_failure(job, unit, error, "running", " while it was being stopped")
        self._trying = None
        # If we have been cancelled, `_keep_saving` returns at once. `self.run` then makes one last
        # attempt to save, so that retries do not delay the release of the Lease.
        if step:
            self._status.log_step(step, is_first=False)
            await self._keep_saving(term, step, "how a run of %s ended")
        if is_being_cancelled():
            raise asyncio.CancelledError

    def _log_overrun(self) -> None:
        job = self._job
        if self._trying and job.overrun_log.allows() and (stacks := self._trying[1].stacks()):
            log.warning(
                "%s: %s is still running when its next slot falls due, and holds that up. If it "
                "hangs, cancel it with '%s', and give the schedule a timeout=. It is here:\n%s",
                *(job.schedules.name, job.describe(self._unit)),
                *(self._status.command_to_cancel(), stacks),
            )

    # Requests: an operator's trigger, pause, resume or cancel.

    @property
    def _requests(self) -> Sequence[Request]:
        return self._job.schedules.queue.by_target.get((self.lease, self._job.name), ())

    def wake(self) -> None:
        """Called when an operator may have triggered, paused, resumed or cancelled the schedule."""
        if self._sleep and not self._sleep.expired():
            self._sleep.reschedule(0)
        elif self._busy_in and self._requests and not self._request_task:
            self._request_task = Tasks().spawn(self._take_requests(self._busy_in))

    @contextmanager
    def _taking_requests(self, term: TermState) -> Iterator[None]:
        """While the schedule's own task waits for a try to end, let a second task record any
        trigger, pause, resume or cancel from an operator.

        The second task is cancelled before the first goes on, so only one of them plans at a time.
        Its last save may still be in flight then. That is harmless, as the next save builds on it.
        """
        self._busy_in = term
        self.wake()
        try:
            yield
        finally:
            if self._request_task:
                self._request_task.cancel()
            self._busy_in = self._request_task = None

    async def _take_requests(self, term: TermState) -> None:
        # The term has ended. The next leader handles the operator's remaining triggers, pauses,
        # resumes and cancels.
        with suppress(AioleaderError):
            while self._record and (step := self.planner.during_try(self._record, self._requests)):
                self._status.log_step(step, is_first=False)
                await self._keep_saving(
                    term, step, "an operator's trigger, pause, resume or cancel of %s"
                )
                if self._trying and not step.record.find(self._trying[0].key):
                    self._trying[1].interrupt(Outcome.CANCELLED)
        self._request_task = None

    # Saving.

    async def _keep_saving(self, term: TermState, step: Step, what: str) -> None:
        """Save `step`, and retry until the term ends or this task is cancelled. If it is not saved,
        another replica may repeat a finished run."""
        for failures in itertools.count(1):
            if is_being_cancelled():
                break
            try:
                await self._save(term, step)
            except BackendError as error:
                log.warning(
                    "%s: cannot record %s, and will try again: %s",
                    *(self.driver.options.name, what % self._job.describe(self._unit), error),
                )
                await asyncio.sleep(backoff(failures, FIRST_PAUSE, LONGEST_PAUSE))
            else:
                break

    async def _save_last(self, term: TermState, step: Step) -> None:
        """We have been cancelled, and make one attempt to record how far the run has got.

        After `shutdown_grace`, the work of a shard that moves or of a key that was removed is
        cancelled every 100 ms. With many keys the saves take longer than that, and without its save
        an interrupted try counts against `attempts`. So in those two cases the save ignores further
        cancels, for up to `retry_period`.
        """

        async def save(timeout: float | None) -> None:
            with suppress(AioleaderError, TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._save(term, step)

        if term.reason in (LossReason.MOVED, LossReason.REMOVED):
            timeout = self._job.jobs.participant.options.timing.retry_period
            await wait_uncancellable(Tasks().spawn(save(timeout)))
        else:
            await save(None)

    async def _save(self, term: TermState, step: Step) -> None:
        self._record = step.record
        term.check()
        await term.checkpoints.write(Section.SCHEDULES, self._job.name, step.record.encode())
        self.planner.saved()
        if self._unit is not None:
            self._look()
            # The outcome of the last try is saved now, so drop it from memory. Otherwise entries
            # would pile up as keys come and go.
            self.driver.memory.last_tries.pop((self._job.name, self.lease), None)
        if (dropped := step.dropped) and dropped.count:
            abandoned = dropped.reason is DropReason.ABANDONED
            for observer in self._job.jobs.participant.observers:
                observer.runs_dropped(self._job.name, dropped.count, abandoned=abandoned)

    def _read_records(self, term: TermState) -> Mapping[str, Any]:
        name, records = self._job.name, term.checkpoints.read(Section.SCHEDULES)
        if name in records and ScheduleRecord.decode(records[name]) is None:
            raise BackendError(
                f"the saved progress of the schedule {name!r}{of_unit(self._unit)} is garbled. To "
                f"start it from now, run: {self._status.command_to_remove()}",
                refused=True,
            )
        return records

    def _resigns_over_clock(self) -> bool:
        """Give up the Lease if this machine's clock is far from the server's (rule 'schedule 4' in
        docs/protocol.md). A clock that is ahead would record a future run as done, and no replica
        would run the schedule until real time had caught up."""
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
        """The time of day in milliseconds since the epoch, as schedules store it."""
        return round(self.driver.clock.wall.now() * 1_000_000) // 1000


def _as_exception(error: BaseException) -> Exception:
    if isinstance(error, Exception):
        return error
    failure = RuntimeError(f"the run ended with {error!r}")
    if isinstance(error, asyncio.CancelledError):
        failure = RuntimeError("the run, or something that it awaited, was cancelled by other code")
    failure.__cause__ = error
    return failure
