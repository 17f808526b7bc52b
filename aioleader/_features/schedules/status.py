"""What a replica reports and logs about one schedule of an election, a shard or a key."""

import shlex
from typing import Any

from aioleader._core.errors import BackendError
from aioleader._core.messages import Unit
from aioleader._core.names import printable
from aioleader._core.saved import Saved
from aioleader._core.schedules.planner import Planner
from aioleader._core.schedules.record import ScheduleRecord
from aioleader._core.schedules.requests import CANCEL, PAUSE, TRIGGER, Request
from aioleader._core.schedules.schedule import (
    Dropped,
    DropReason,
    Schedule,
    Step,
    is_ahead_of_clock,
)
from aioleader._core.schedules.summary import times_of
from aioleader._core.schedules.timetable import MOST_COUNTED, read_timetable
from aioleader._core.units import of_unit
from aioleader._features.jobs import Job
from aioleader._log import log


class ScheduleStatus:
    def __init__(self, job: Job, schedule: Schedule, unit: Unit) -> None:
        self._job, self._schedule, self._unit = job, schedule, unit
        self._election = job.jobs.participant.options.name
        self._who = (self._election, printable(job.name) + of_unit(unit))
        # The schedules' saved progress, from which `_position` (this schedule's) was worked out.
        self._saved: Saved | None = None
        self._position: ScheduleRecord | None = None
        self._next_try = 0  # When the leader should start a try, or 0 if one may be running.
        self._stalled: BackendError | None = None
        self._late: tuple[str, int] | None = None  # Who leads, and when its try was due.
        # When to warn that the leader is not running this schedule, on the monotonic clock.
        self._warn_at: float | None = None

    def time(self, moment: int) -> str:
        return self._schedule.timetable.as_datetime(moment).isoformat()

    def state_is(self, state: str) -> bool:
        return self._job.reports.of(self._unit).state == state

    @property
    def is_paused(self) -> bool:
        return bool(self._position and self._position.paused)

    def command_to_remove(self) -> str:
        return self._command("state", self._election, "--remove-schedule", self._job.name)

    def command_to_cancel(self) -> str:
        return self._command("schedule", "cancel", self._election, self._job.name)

    def _command(self, *words: str) -> str:
        option = "--shard" if isinstance(self._unit, int) else "--key"
        unit = [] if self._unit is None else [f"{option}={printable(str(self._unit), 1024)}"]
        return shlex.join(["aioleader", *words, *unit])

    def look_afresh(self) -> None:
        self._saved = self._late = None

    def look(self, planner: Planner, saved: Saved, now: int, clock: float) -> None:
        """Update the report from the schedules' saved progress. This is called very often, so it
        does little while `saved` stays the same."""
        if saved != self._saved:
            self._saved, stored = saved, saved.values
            position = None if stored is None else planner.position(stored, now, clock)
            if position != self._position:
                before, self._position = self._position, position
                self._report(position, before)
        self._warn_if_stalled(now)

    def _report(self, record: ScheduleRecord | None, before: ScheduleRecord | None) -> None:
        """Copy the schedule's saved progress to its `JobReport`. `record` is `None` if garbled."""
        shown = record or ScheduleRecord(rule={}, through=0)
        # During a rollout that changes the timetable, the leader may still use the old, saved one.
        timetable = (read_timetable(record.rule) or self._schedule.timetable) if record else None
        history, times = shown.history, times_of(shown, timetable)
        last, failure = history.last, history.failure
        is_busy = history.running or any(run.is_under_way for run in shown.runs)
        self._next_try = 0 if is_busy or shown.paused else shown.retry_at or times["next_run"]
        as_datetime = self._schedule.timetable.as_datetime
        changes: dict[str, Any] = {key: as_datetime(t) if t else None for key, t in times.items()}
        # This replica also counts failures that the saved progress does not show, such as a save
        # that was refused.
        if history.failures != (before.history.failures if before else 0):
            changes["failures"] = history.failures
        self._job.update(
            self._unit,
            paused=bool(shown.paused),
            last_duration=last.took / 1000 if last else None,
            last_outcome=last.outcome if last else None,
            last_failure_type=failure.error if failure else None,
            **changes,
        )

    def forget_failures_to_start(self) -> None:
        """The schedule has loaded and saved its progress, so stop counting earlier failures to do
        that. The report would otherwise show them until the next run succeeds, which may be a day
        away."""
        recorded = self._position.history.failures if self._position else 0
        if self._job.reports.of(self._unit).failures != recorded:
            self._job.update(self._unit, failures=recorded)

    def _warn_if_stalled(self, now: int) -> None:
        record = self._position
        if not (record and is_ahead_of_clock(record, now)):
            if self._stalled and self._job.reports.of(self._unit).error is self._stalled:
                self._job.update(self._unit, error=None)
            self._stalled = None
        elif not self._stalled:
            self._stalled = BackendError(
                f"the schedule {self._who[1]} has its progress recorded up to "
                f"{self.time(record.through)}, which is in the future, and runs no slot before "
                "then. Either this machine's clock is behind, or a clock was ahead. Once the "
                f"clocks are right, start it from now with: {self.command_to_remove()}",
                refused=True,
            )
            log.warning("%s: %s", self._election, self._stalled)
            self._job.update(self._unit, error=self._stalled)

    def warn_if_leader_lacks_it(self, leader: str | None, now: int, clock: float) -> None:
        """On a follower, warn if a run is long overdue though another replica leads. The wait
        starts again with each new leader, so that a handover causes no warning."""
        late = (leader, self._next_try) if leader and 0 < self._next_try <= now else None
        if late != self._late:
            self._late, self._warn_at = late, clock + self._schedule.too_late / 1000
        elif late and self._warn_at is not None and clock >= self._warn_at:
            self._warn_at = None
            log.warning(
                "%s: the schedule %s is overdue since %s, and the leader %s does not run it. "
                "Once this replica leads, missed=%r decides which runs it makes up. If that "
                "leader is another application, give the two elections different names",
                *(*self._who, self.time(late[1]), printable(late[0]), self._schedule.missed),
            )

    def log_step(self, step: Step, *, is_first: bool) -> None:
        """Log what `step` does, above all which runs it skips (rule 'schedule 2' in
        docs/protocol.md). Call this before saving the step. A crash in between can then repeat the
        log line, but no run is ever skipped without one."""
        is_fresh = step.dropped and step.dropped.reason is DropReason.UNUSED
        if is_first and (renamed := step.record.renamed) and not is_fresh:
            log.warning(
                "%s: the schedule %s has no saved progress, and is taken to be %s "
                "under a new name, since that has the same timetable and is not declared here. "
                "It goes on from %s",
                *(*self._who, printable(renamed.source), self.time(renamed.through)),
            )
        elif is_first:  # The schedule is new, or its saved progress was removed.
            since = self.time(step.record.through)
            log.info(
                "%s: the schedule %s has no saved progress, and starts from %s", *self._who, since
            )
        if is_first and step.record.paused:
            log.warning(
                "%s: the schedule %s starts paused, because it was paused under what seems to be "
                "its old name. To let it run: %s",
                *(*self._who, self._command("schedule", "resume", self._election, self._job.name)),
            )
        for request in step.requests:
            self._log_request(request)
        if step.dropped:
            self._log_dropped(step.dropped)

    def _log_request(self, request: Request) -> None:
        if request.kind == TRIGGER:
            due = self.time(request.due or request.at)
            log.info("%s: the schedule %s is triggered, to run for %s", *self._who, due)
        elif request.kind != CANCEL:
            state = "paused" if request.kind == PAUSE else "resumed"
            log.info("%s: the schedule %s is %s", *self._who, state)
        else:
            log.warning(
                "%s: the schedule %s gives up its %s, unless that has ended, since an operator has "
                "cancelled it",
                *(
                    *self._who,
                    "triggered run" if request.run else f"run for {self.time(request.due)}",
                ),
            )

    def _log_dropped(self, dropped: Dropped) -> None:
        first, last, other = self.time(dropped.first), self.time(dropped.last), dropped.other
        match dropped.reason:
            case DropReason.ABANDONED:
                message = "%s: the schedule %s has no tries left, and abandons its %s for %s"
                log.error(
                    message, *self._who, "triggered run" if dropped.is_triggered else "run", first
                )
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
                    "%s: the schedule %s does not take over the run for %s, which the schedule "
                    "%s has begun and not finished. Only a replica that declares that schedule "
                    "will try it again",
                    *(*self._who, first, printable(other)),
                )
            case DropReason.UNUSED:
                log.warning(
                    "%s: the schedule %s starts from %s, and makes up no slot of %s after %s. "
                    "That other schedule has the same timetable, but the last leader did not run "
                    "it",
                    *(*self._who, last, printable(other), first),
                )
            case DropReason.RENAMED:
                log.warning(
                    "%s: the schedule %s skips its slots from %s to %s, because they have passed "
                    "under its other name %s. If those are two different schedules, these slots "
                    "are dropped",
                    *(*self._who, first, last, printable(other)),
                )
