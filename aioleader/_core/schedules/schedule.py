"""What a schedule does next, from its record and the time alone (schedules 1 to 6).

The caller logs what a step drops, saves the step's record, and only then starts its run. So a crash
at any point leaves a record from which the next leader neither skips a slot in silence nor repeats
one that is recorded as finished. `planner.py` adds what only one process knows.
"""

from enum import Enum, auto

import attrs

from aioleader._core.schedules.record import Retry, ScheduleRecord
from aioleader._core.schedules.timetable import Timetable

LONGEST_CLOCK_ERROR = 60.0
"""Schedule 4: a leader whose clock is further from the API server's starts no run."""
MISSED = ("latest", "all", "skip")
SHORTEST_PAUSE, LONGEST_PAUSE = 500, 3_600_000
"""Schedule 6: the bounds of a pause between tries, unless the user has chosen its length."""


class DropReason(Enum):
    MISSED = auto()
    CHANGED = auto()
    ABANDONED = auto()
    RENAMED = auto()
    """They have passed under another name."""
    LEFT_OPEN = auto()
    """It was started under the old name, and a rename takes over no open slot."""
    UNUSED = auto()
    """They are of a record with the same timetable, whose schedule the last leader did not run."""


@attrs.frozen
class Dropped:
    """Slots that this schedule will never finish. If it has changed, any of its old ones in that
    span."""

    reason: DropReason
    first: int
    last: int
    count: int
    other: str = ""
    """For a rename, the schedule that had these slots."""


@attrs.frozen
class Step:
    record: ScheduleRecord
    """To be saved."""
    dropped: Dropped | None = None
    starts: bool = False
    """Whether the record's open try is then to be run."""


@attrs.frozen
class Wait:
    """No try is due before `until`."""

    until: int
    for_retry: bool = False
    is_stalled: bool = False
    """Whether that is so because the record lies in the future."""


def is_ahead_of_clock(record: ScheduleRecord, now: int) -> bool:
    """Schedule 4: whether `record` is further in the future than skew between leaders explains."""
    return record.through > now + 2 * LONGEST_CLOCK_ERROR * 1000


def next_start(record: ScheduleRecord, timetable: Timetable) -> int:
    """The first slot that is not started yet. A slot that is made up can have a planned pause while
    the next is already due. That one is not late until the pause has ended."""
    return max(timetable.after(record.through), record.paused_until)


@attrs.frozen
class Schedule:
    """A timetable, and what the user chose for slots that are missed or that fail."""

    timetable: Timetable
    missed: str
    attempts: int
    too_late: int
    """For `missed="skip"`: the milliseconds after which a slot is dropped."""
    retry_delay: int | None = None
    grace: int = 0
    """For how long a leader that is stopping still renews the Lease, and starts no run."""

    def plan(self, record: ScheduleRecord, now: int, held_until: int = 0) -> Step | Wait:
        """`held_until` is the last renewal before this term. A try that is open and has not
        raised may have run until then."""
        # Safety rule (schedule 1): open-slot-is-tried-again
        if record.attempt:
            return self._go_on(record, now, held_until)
        if not self.has_timetable_of(record):  # Schedule 5.
            # Safety rule (schedule 5): change-of-timetable-repeats-no-slot
            unrun = Dropped(DropReason.CHANGED, record.through, max(record.through, now), count=0)
            # Safety rule (schedule 5): change-of-timetable-is-logged
            return Step(attrs.evolve(record, rule=self.timetable.rule, through=unrun.last), unrun)
        first = self.timetable.after(record.through)
        if first > now:
            return Wait(first, is_stalled=is_ahead_of_clock(record, now))
        return self._start(record, first, now)

    def has_timetable_of(self, record: ScheduleRecord) -> bool:
        """Whether the record's timetable has the same slots as ours, however it is spelled."""
        return self.timetable.equals(record.rule, since=record.through)

    def has_tries_left(self, record: ScheduleRecord) -> bool:
        # Safety rule (schedule 1): tries-are-bounded
        return record.attempt - record.spared < self.attempts

    def after_failure(self, record: ScheduleRecord, started: int, now: int) -> Step:
        """Schedule 6: the open try, which began at `started`, has raised. Plan the next.

        While slots are made up, the next one is always due already. So the cutoff is the first
        slot after this try began, or each would lose its tries within a moment.
        """
        last = record.retry
        cutoff = last.cutoff if last else self.timetable.after(max(record.due, started))
        if started >= cutoff or not self.has_tries_left(record):
            return self._abandon(record)
        pauses = last.pauses + 1 if last else 1
        at = max(now, min(now + self._pause(record.due, pauses), cutoff))
        retry = Retry(due=record.due, attempt=record.attempt, at=at, pauses=pauses, cutoff=cutoff)
        return Step(attrs.evolve(record, retry=retry))

    def _pause(self, due: int, number: int) -> int:
        if self.retry_delay is not None:
            return self.retry_delay << min(number - 1, 48)
        period = self.timetable.after(due) - due
        return min(max(period // (100 if number == 1 else 10), SHORTEST_PAUSE), LONGEST_PAUSE)

    def _go_on(self, record: ScheduleRecord, now: int, held_until: int) -> Step | Wait:
        """Schedule 1: the slot is open, and no try of it runs."""
        if not self.has_tries_left(record):
            return self._abandon(record)
        # Safety rule (schedule 6): retry-waits-for-pause
        if now < record.paused_until:
            return Wait(
                record.paused_until, for_retry=True, is_stalled=is_ahead_of_clock(record, now)
            )
        # Schedule 2. Neither a planned pause nor the time in which a try ran makes a slot late.
        late_since = record.paused_until or max(record.due, held_until)
        if self.missed == "skip" and late_since < now - self.too_late:
            # Safety rule (schedule 2): skipped-retry-is-logged
            return Step(
                record.closed(), Dropped(DropReason.MISSED, record.due, record.due, count=1)
            )
        # Safety rule (schedule 1): each-try-is-counted
        return Step(attrs.evolve(record, attempt=record.attempt + 1), starts=True)

    def _abandon(self, record: ScheduleRecord) -> Step:
        abandoned = Dropped(DropReason.ABANDONED, record.due, record.due, count=1)
        # Safety rule (schedule 1): abandoned-slot-is-logged
        return Step(record.closed(), abandoned)

    def _start(self, record: ScheduleRecord, first: int, now: int) -> Step:
        """Schedule 2: `first` is due, and later slots may be too."""
        due, dropped = first, None
        if self.missed == "skip" and first < now - self.too_late:
            last = self.timetable.latest(first, now - self.too_late - 1)
            # Safety rule (schedule 2): skipped-slots-are-logged
            return Step(attrs.evolve(record, through=last), self._missed(first, last))
        if self.missed == "latest" and (due := self.timetable.latest(first, now)) > first:
            # Safety rule (schedule 2): slots-before-latest-are-logged
            dropped = self._missed(first, self.timetable.latest(first, due - 1))
        # Safety rule (schedule 2): start-skips-no-later-slot
        # Safety rule (schedule 4): start-advances-position
        return Step(attrs.evolve(record, through=due, due=due, attempt=1), dropped, starts=True)

    def _missed(self, first: int, last: int) -> Dropped:
        return Dropped(DropReason.MISSED, first, last, self.timetable.count(first, last))
