"""A schedule as a job: it carries out the steps that `_core/schedule.py` plans."""

import asyncio
import itertools
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aioleader._aio import log
from aioleader._core import messages as m
from aioleader._core.errors import (
    VOLUNTARY,
    AioleaderError,
    BackendError,
    ConfigurationError,
    LossReason,
)
from aioleader._core.names import printable, quoted
from aioleader._core.saved import Section
from aioleader._core.schedule import (
    LONGEST_CLOCK_ERROR,
    MISSED,
    Dropped,
    DropReason,
    Mark,
    Schedule,
    Step,
    Wait,
)
from aioleader._core.timetable import MOST_COUNTED, Timetable
from aioleader._core.timing import backoff
from aioleader._runtime.callbacks import check_job
from aioleader._runtime.candidate import Candidate
from aioleader._runtime.jobs import FIRST_PAUSE, LONGEST_PAUSE, Job, name_of
from aioleader._runtime.observers import Observer
from aioleader._runtime.scheduled_run import ScheduledRun
from aioleader._runtime.term_state import TermState


def checked_schedule(
    timetable: Timetable, missed: str, attempts: int, lease_duration: int
) -> Schedule:
    if missed not in MISSED:
        raise ConfigurationError(
            f"missed={quoted(missed)} is unknown: use 'latest', 'all' or 'skip'"
        )
    if type(attempts) is not int or attempts < 1:
        raise ConfigurationError(
            f"attempts={quoted(attempts)} is no count of tries: give a whole number from 1"
        )
    return Schedule(timetable, missed, attempts, too_late=2 * lease_duration * 1000)


class ScheduledJob(Job, Observer):
    """As an observer, it keeps its report up with the mark in the Lease, on followers too."""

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
        self._candidate, self._schedule = candidate, schedule
        self._election = candidate.options.name
        self._trying: Mark | None = None  # The try that runs, or that has just raised.
        self._unsaved: dict[int, Step] = {}  # By token, for the latest term only.
        self._reported: Any = None  # The stored mark that the report shows.

    async def run(self, term: TermState) -> None:
        while term.leads:
            self._trying = None
            if self._resigns_over_clock(term):
                return
            mark = self._read_mark(term)
            step = self._schedule.plan(mark, self._now(term), self._unsaved.pop(term.token, None))
            if isinstance(step, Wait):
                if self.report.state != "waiting":
                    self.update(state="waiting")
                await term.clock.wall.sleep_towards(step.until / 1000)
                continue
            # From the mark on, so that a voluntary stop wastes no try that it has recorded.
            async with term.uninterrupted():
                await self._record(term, step, is_first=mark is None)
                if step.mark.attempt:
                    await self._try(term, step.mark)

    async def _record(self, term: TermState, step: Step, *, is_first: bool) -> None:
        """Schedule 2: the log comes first, so that a crash can repeat a line but not lose it."""
        if is_first:  # The schedule is new, or its mark was removed with a slot still to run.
            since = self._time(step.mark.through)
            log.info(
                "%s: %s has no mark, and starts from %s", self._election, self.describe(), since
            )
        if dropped := step.dropped:
            self._log_dropped(dropped)
        self._unsaved = {term.token: step}
        await self._write_mark(term, step.mark)
        self._unsaved = {}
        if dropped:
            abandoned = dropped.reason is DropReason.ABANDONED
            for observer in self.observers:
                observer.runs_dropped(self.name, dropped.count, abandoned=abandoned)

    async def _try(self, term: TermState, mark: Mark) -> None:
        due = self._schedule.timetable.as_datetime(mark.due)
        self._trying = mark
        self.update(state="running")
        log.debug("%s: %s starts", self._election, self.describe())
        term.check()
        try:
            run = ScheduledRun(due=due, attempt=mark.attempt, term=term.public)
            await term.work.call(partial(self.call_function, term, run))
            if term.is_stopping_for_caller:
                raise term.error()  # It was told to stop, so it may have returned half done.
        except BaseException:
            if term.reason in VOLUNTARY and term.is_stopping_for_caller and term.valid:
                with suppress(AioleaderError):
                    await self._write_mark(term, self._schedule.cut_short_by_stop(mark))
            raise
        self._trying = None
        self.update(failures=0)
        await self._write_finish(term, mark.finished(self._now(term)))

    async def _write_finish(self, term: TermState, mark: Mark) -> None:
        """Keep at it, because giving up would run a slot again that has just finished."""
        for failures in itertools.count(1):
            try:
                await self._write_mark(term, mark)
                return
            except BackendError as error:
                log.warning(
                    "%s: cannot record that %s finished, and will try again: %s",
                    *(self._election, self.describe(), error),
                )
                await asyncio.sleep(backoff(failures, FIRST_PAUSE, LONGEST_PAUSE))

    def _now(self, term: TermState) -> int:
        return round(term.clock.wall.now() * 1_000_000) // 1000

    def _read_mark(self, term: TermState) -> Mark | None:
        stored = term.checkpoints.read(Section.SCHEDULES, self.name)
        mark = Mark.decode(stored)
        if stored is not None and mark is None:
            raise BackendError(
                f"the mark of the schedule {self.name!r} is garbled. To start it from now, run: "
                f"aioleader state {self._election} --remove-schedule {shlex.quote(self.name)}",
                refused=True,
            )
        return mark

    async def _write_mark(self, term: TermState, mark: Mark) -> None:
        term.check()
        await term.checkpoints.write(Section.SCHEDULES, self.name, mark.encode())

    def _resigns_over_clock(self, term: TermState) -> bool:
        """Schedule 4: a mark from the future would hold up every later leader's runs."""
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
        driver.feed(m.Rest(2 * driver.options.timing.stand_back))
        driver.step_down(LossReason.RESIGNED)
        return True

    def pause_after_failure(self) -> float:
        if self._trying is None:  # What failed was the mark, not the user's function.
            return super().pause_after_failure()
        if not self._schedule.has_tries_left(self._trying):
            return 0.0
        return backoff(self._trying.attempt, FIRST_PAUSE, LONGEST_PAUSE)

    def describe(self) -> str:
        what = f"the schedule {printable(self.name)}"
        if mark := self._trying:
            what += f", in try {mark.attempt} of its run for {self._time(mark.due)},"
        return what

    def _time(self, moment: int) -> str:
        return self._schedule.timetable.as_datetime(moment).isoformat()

    def _log_dropped(self, dropped: Dropped) -> None:
        who = (self._election, self.name)
        first, last = self._time(dropped.first), self._time(dropped.last)
        if dropped.reason is DropReason.ABANDONED:
            log.error(
                "%s: the schedule %s has no tries left, and abandons its run for %s", *who, first
            )
        elif dropped.reason is DropReason.CHANGED:
            log.warning(
                "%s: the schedule %s has changed, and starts from %s; any slot of the old one "
                "after %s is dropped",
                *(*who, last, first),
            )
        else:
            count = f"{dropped.count}{' or more' if dropped.count == MOST_COUNTED else ''}"
            log.warning(
                "%s: the schedule %s drops missed slots (%s, from %s to %s), as missed=%r",
                *(*who, count, first, last, self._schedule.missed),
            )

    def stepped(self) -> None:
        driver = self._candidate.driver
        marks = driver.campaign.saved(Section.SCHEDULES).values if driver else None
        stored = marks.get(self.name) if marks else None
        if stored == self._reported:
            return
        self._reported, timetable = stored, self._schedule.timetable
        mark = Mark.decode(stored)
        times = (mark.due, mark.succeeded, timetable.after(mark.through)) if mark else (0, 0, 0)
        last_run, last_success, next_run = (timetable.as_datetime(t) if t else None for t in times)
        self.update(last_run=last_run, last_success=last_success, next_run=next_run)
