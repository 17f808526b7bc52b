"""What a replica says about one schedule, in its report and its log, whether it leads or not."""

import shlex
from typing import Any

from aioleader._aio import log
from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader._core.saved import Saved, Section
from aioleader._core.schedules.planner import Planner
from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.schedules.schedule import (
    Dropped,
    DropReason,
    Schedule,
    Step,
    is_ahead_of_clock,
    next_start,
)
from aioleader._core.schedules.timetable import MOST_COUNTED, read_timetable
from aioleader._features.jobs import Job
from aioleader._runtime.driver import Driver


class ScheduleStatus:
    def __init__(self, election: str, job: Job, schedule: Schedule) -> None:
        self._election, self._job, self._schedule = election, job, schedule
        self._who = (election, printable(job.name))
        self._saved: Saved | None = None  # The records from which `_position` was worked out.
        self._position: ScheduleRecord | None = None
        self._next_try = 0  # When the leader should start a try, or 0 if one may be running.
        self._stalled: BackendError | None = None
        self._late: tuple[str, int] | None = None  # The leader, and the try that it has not begun.
        self._warn_at: float | None = None  # On the monotonic clock.

    def time(self, moment: int) -> str:
        return self._schedule.timetable.as_datetime(moment).isoformat()

    def command_to_remove(self) -> str:
        return f"aioleader state {self._election} --remove-schedule {shlex.quote(self._job.name)}"

    def look_afresh(self) -> None:
        self._saved = self._late = None

    def look(self, planner: Planner, driver: Driver, now: int) -> None:
        """It runs after each step of the election, so it is cheap while the records stand still."""
        saved, clock = driver.campaign.saved(Section.SCHEDULES), driver.clock.now()
        if saved != self._saved:
            self._saved, stored = saved, saved.values
            position = None if stored is None else planner.position(stored, now, clock)
            if position != self._position:
                self._position = position
                self._report(position)
        self._warn_if_stalled(now)
        lease = driver.campaign.trusted_record
        leader = lease.spec.holder if lease and not driver.campaign.holding else None
        self._warn_if_leader_lacks_it(leader, now, clock)

    def _report(self, record: ScheduleRecord | None) -> None:
        times = dict.fromkeys(("last_run", "last_success", "next_run", "next_retry"), 0)
        self._next_try = 0
        if record:
            # While a changed timetable is rolled out, the leader goes by the stored one.
            next_run = next_start(record, read_timetable(record.rule) or self._schedule.timetable)
            self._next_try = record.paused_until if record.attempt else next_run
            times.update(last_run=record.due, last_success=record.succeeded)
            times.update(next_run=next_run, next_retry=record.paused_until)
        as_datetime = self._schedule.timetable.as_datetime
        changes: dict[str, Any] = {key: as_datetime(t) if t else None for key, t in times.items()}
        self._job.update(**changes)

    def _warn_if_stalled(self, now: int) -> None:
        record = self._position
        if not (record and is_ahead_of_clock(record, now)):
            if self._stalled and self._job.report.error is self._stalled:
                self._job.update(error=None)
            self._stalled = None
        elif not self._stalled:
            self._stalled = BackendError(
                f"the schedule {self._who[1]} is recorded up to {self.time(record.through)}, which "
                "is in the future, and runs no slot before then. Either this machine's clock is "
                "behind, or a clock was ahead. Once the clocks are right, start it from now with: "
                f"{self.command_to_remove()}",
                refused=True,
            )
            log.warning("%s: %s", self._election, self._stalled)
            self._job.update(error=self._stalled)

    def _warn_if_leader_lacks_it(self, leader: str | None, now: int, clock: float) -> None:
        """The time counts from when this leader could have begun, so a handover is no cause."""
        late = (leader, self._next_try) if leader and 0 < self._next_try <= now else None
        if late != self._late:
            self._late, self._warn_at = late, clock + self._schedule.too_late / 1000
        elif late and self._warn_at is not None and clock >= self._warn_at:
            self._warn_at = None
            log.warning(
                "%s: the schedule %s is overdue since %s, and the leader %s does not run it. This "
                "replica makes it up, as missed=%r says, when it leads. If that leader is another "
                "application, give the two elections different names",
                *(*self._who, self.time(late[1]), printable(late[0]), self._schedule.missed),
            )

    def log_step(self, step: Step, *, is_first: bool) -> None:
        """Schedule 2: this precedes the save, so that a crash can repeat a line but not lose it."""
        is_fresh = step.dropped and step.dropped.reason is DropReason.UNUSED
        if is_first and (renamed := step.record.renamed) and not is_fresh:
            log.warning(
                "%s: the schedule %s has no record, and is taken to be %s under a new name, since "
                "that has the same timetable and is not declared here. It goes on from %s",
                *(*self._who, printable(renamed.source), self.time(renamed.through)),
            )
        elif is_first:  # The schedule is new, or its record was removed.
            since = self.time(step.record.through)
            log.info("%s: the schedule %s has no record, and starts from %s", *self._who, since)
        if step.dropped:
            self._log_dropped(step.dropped)

    def _log_dropped(self, dropped: Dropped) -> None:
        first, last, other = self.time(dropped.first), self.time(dropped.last), dropped.other
        match dropped.reason:
            case DropReason.ABANDONED:
                message = "%s: the schedule %s has no tries left, and abandons its run for %s"
                log.error(message, *self._who, first)
            case DropReason.CHANGED:
                log.warning(
                    "%s: the schedule %s has changed, and starts from %s; any slot of the old one "
                    "after %s is dropped",
                    *(*self._who, last, first),
                )
            case DropReason.MISSED:
                count = f"{dropped.count}{' or more' if dropped.count == MOST_COUNTED else ''}"
                log.warning(
                    "%s: the schedule %s drops missed slots (%s, from %s to %s), as missed=%r",
                    *(*self._who, count, first, last, self._schedule.missed),
                )
            case DropReason.LEFT_OPEN:
                log.warning(
                    "%s: the schedule %s does not take over the run for %s, which %s has begun and "
                    "not finished. Only a replica with that name will try it again",
                    *(*self._who, first, printable(other)),
                )
            case DropReason.UNUSED:
                log.warning(
                    "%s: the schedule %s starts from %s, and makes up no slot of %s after %s. That "
                    "has the same timetable, but the last leader did not run it",
                    *(*self._who, last, printable(other), first),
                )
            case DropReason.RENAMED:
                log.warning(
                    "%s: the schedule %s skips its slots from %s to %s, because they have passed "
                    "under its other name %s. If those are two different schedules, these slots "
                    "are dropped",
                    *(*self._who, first, last, printable(other)),
                )
