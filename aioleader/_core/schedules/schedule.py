"""What a schedule does next, from its record in the Lease and the time alone.

The rules are 'schedule 1' to 'schedule 6', 'schedule 11' and 'schedule 12' in docs/protocol.md.

The caller logs the slots that a step drops, saves the step's record, and only then starts its run.
So whenever the process crashes, the next leader finds a record from which it neither skips a slot
without a log line nor repeats one that has succeeded. `planner.py` adds what only one process
knows.
"""

from enum import Enum, auto

import attrs

from aioleader._core.schedules.record import Retry, Run, ScheduleRecord
from aioleader._core.schedules.requests import Request
from aioleader._core.schedules.timetable import Timetable

LONGEST_CLOCK_ERROR = 60.0
"""A leader whose clock is more seconds than this from the API server's starts no run (rule
'schedule 4' in docs/protocol.md). It could otherwise record a slot in the future, and hold up all
later leaders until then."""
MISSED = ("latest", "all", "skip")
SHORTEST_DELAY, LONGEST_DELAY = 500, 3_600_000
"""The bounds of the default delay between two tries, in milliseconds."""


class DropReason(Enum):
    """Why a schedule gives up one or more slots, which are the times at which it is due."""

    MISSED = auto()
    """They were not started in time, and `missed=` says not to make them up."""
    CHANGED = auto()
    """They belong to the timetable that the schedule had before."""
    ABANDONED = auto()
    """The run has used up its tries."""
    RENAMED = auto()
    """The schedule has already run them under another name."""
    LEFT_OPEN = auto()
    """The slot was started but not finished before a rename. The new name does not retry it."""
    UNUSED = auto()
    """They are overdue under another name that has the same timetable. The last leader did not run
    that schedule, so it was probably deleted, and not renamed to this one."""


@attrs.frozen
class Dropped:
    """The slots from `first` to `last`, which this schedule will never finish."""

    reason: DropReason
    first: int
    last: int
    count: int
    """How many dropped slots to count in the metrics. It is 0 where that is unknown, or they may
    have run."""
    other: str = ""
    """For a rename, the schedule that had these slots."""
    is_triggered: bool = False
    """Whether what was dropped is a run that an operator triggered, rather than a slot."""


@attrs.frozen
class Step:
    record: ScheduleRecord
    """The record to save."""
    dropped: Dropped | None = None
    starts: Run | None = None
    """The run whose next try is to start once the record is saved."""
    requests: tuple[Request, ...] = ()
    """The operators' triggers, pauses, resumes and cancels that take effect with this record."""


@attrs.frozen
class Wait:
    """No try is due before `until`, unless an operator triggers or resumes the schedule."""

    until: int | None
    """It is `None` while the schedule is paused."""
    for_retry: bool = False
    is_stalled: bool = False
    """Whether the wait is so long because a wrong clock has put the record into the future."""


def is_ahead_of_clock(record: ScheduleRecord, now: int) -> bool:
    """Whether `record` is further in the future than two leaders' clocks may differ."""
    return record.through > now + 2 * LONGEST_CLOCK_ERROR * 1000


@attrs.frozen
class Schedule:
    """A timetable, and what the user chose for slots that are missed or that fail."""

    timetable: Timetable
    missed: str
    attempts: int
    too_late: int
    """For `missed="skip"`: how many milliseconds late a slot may be before it is dropped."""
    retry_delay: int | None = None
    grace: int = 0
    """The shutdown grace in milliseconds. For this long, a leader that is stopping may keep
    renewing the Lease although it starts no run."""

    def plan(
        self, record: ScheduleRecord, now: int, held_until: int = 0, *, paused: bool = False
    ) -> Step | Wait:
        """What the schedule does next: save a changed record and perhaps start a try, or wait.

        Call this only while no try of this schedule runs.

        `held_until` is the time of the last renewal before this term, up to which an interrupted
        try may have been running. `paused` adds a pause that is not in the record.

        A run that was interrupted goes first. Otherwise, when both are ready, slots and triggered
        runs alternate. So a schedule that is always behind still gets to its triggered runs, and a
        long list of those holds up no slot by more than one run.
        """
        slot: Step | Wait = Wait(None)
        # Safety rule (schedule 12): pause-starts-no-slot
        if not (paused or record.paused):
            slot = self._plan_slot(record, now, held_until)
        # Safety rule (schedule 11): triggered-run-is-started
        if not record.triggered:
            return slot
        run = min(record.triggered, key=lambda run: (not run.is_under_way, run.retry_at > now))
        if run.retry_at > now:
            retry_at = min(each.retry_at for each in record.triggered)
            is_first = isinstance(slot, Wait) and (slot.until is None or retry_at < slot.until)
            return Wait(retry_at, for_retry=True) if is_first else slot
        last, open_slot = record.history.last, record.open_slot
        slot_is_next = (open_slot and open_slot.is_under_way) or (last and last.request)
        if isinstance(slot, Step) and slot_is_next and not run.is_under_way:
            return slot
        return self._next_try(record, run)

    def _plan_slot(self, record: ScheduleRecord, now: int, held_until: int) -> Step | Wait:
        # Safety rule (schedule 1): open-slot-is-tried-again
        if slot := record.open_slot:
            return self._plan_open_slot(record, slot, now, held_until)
        if not self.has_timetable_of(record):
            # The user has changed the timetable. The new one starts from now, or from the recorded
            # position if our clock is behind that, so that no time is covered twice.
            # Safety rule (schedule 5): change-of-timetable-repeats-no-slot
            unrun = Dropped(DropReason.CHANGED, record.through, max(record.through, now), count=0)
            # Safety rule (schedule 5): change-of-timetable-is-logged
            return Step(attrs.evolve(record, rule=self.timetable.rule, through=unrun.last), unrun)
        first = self.timetable.after(record.through)
        if first > now:
            return Wait(first, is_stalled=is_ahead_of_clock(record, now))
        return self._start_slot(record, first, now)

    def _plan_open_slot(
        self, record: ScheduleRecord, slot: Run, now: int, held_until: int
    ) -> Step | Wait:
        """The last try of `slot` has failed or was interrupted. Try again, wait, or give up."""
        if self.has_tries_left(slot):
            # Safety rule (schedule 6): retry-waits-for-pause
            if now < slot.retry_at:
                is_stalled = is_ahead_of_clock(record, now)
                return Wait(slot.retry_at, for_retry=True, is_stalled=is_stalled)
            # Neither a planned delay nor the time in which a try was running makes a slot late.
            last = record.history.last
            ran_until = last.started + last.took if last and last.is_of(slot) else held_until
            late_since = slot.retry_at or max(slot.due, ran_until)
            if self.missed == "skip" and late_since < now - self.too_late:
                # Safety rule (schedule 2): skipped-retry-is-logged
                return Step(record.without(slot), self._missed(slot.due, slot.due))
        return self._next_try(record, slot)

    def _start_slot(self, record: ScheduleRecord, first: int, now: int) -> Step:
        """The slot `first` is due, and later ones may be too. `missed=` says which of them run."""
        due, dropped = first, None
        if self.missed == "skip" and first < now - self.too_late:
            last = self.timetable.latest(first, now - self.too_late - 1)
            # Safety rule (schedule 2): skipped-slots-are-logged
            return Step(attrs.evolve(record, through=last), self._missed(first, last))
        if self.missed == "latest" and (due := self.timetable.latest(first, now)) > first:
            # Safety rule (schedule 2): slots-before-latest-are-logged
            dropped = self._missed(first, self.timetable.latest(first, due - 1))
        started = attrs.evolve(record, through=due, due=due, attempt=1)
        # Safety rule (schedule 2): start-skips-no-later-slot
        # Safety rule (schedule 4): start-advances-position
        return Step(started, dropped, starts=started.open_slot)

    def _next_try(self, record: ScheduleRecord, run: Run) -> Step:
        if not self.has_tries_left(run):
            return _abandon(record, run)
        run = attrs.evolve(run, attempt=run.attempt + 1)
        # Safety rule (schedule 1): each-try-is-counted
        return Step(record.with_run(run), starts=run)

    def has_timetable_of(self, record: ScheduleRecord) -> bool:
        """Whether the record's timetable has the same slots as ours, however it is spelled."""
        return self.timetable.equals(record.rule, since=record.through)

    def has_tries_left(self, run: Run) -> bool:
        # Safety rule (schedule 1): tries-are-bounded
        return run.attempt - run.spared < self.attempts

    def after_failure(self, record: ScheduleRecord, run: Run, started: int, now: int) -> Step:
        """The try of `run` that began at `started` has failed. Plan its retry, or abandon it.

        A slot's retries must not hold up the next slot, so they end at a cutoff (rule 'schedule 6'
        in docs/protocol.md). The cutoff is the first slot after the first failed try began. It is
        not simply the slot after `run.due`: while missed slots are made up, that slot is due
        already, so each missed slot would get only one try. A triggered run holds up no slot while
        it waits, so it needs no cutoff.
        """
        after, last = self.timetable.after, run.retry
        count = last.pauses + 1 if last else 1
        if run.request:
            cutoff, period = 0, after(after(run.due)) - after(run.due)
            latest = now + max(period, LONGEST_DELAY, self.retry_delay or 0)
        else:
            latest = cutoff = last.cutoff if last else after(max(run.due, started))
            period = after(run.due) - run.due
        if 0 < cutoff <= started or not self.has_tries_left(run):
            return _abandon(record, run)
        if self.retry_delay is not None:
            delay = self.retry_delay << min(count - 1, 48)
        else:
            delay = min(max(period // (100 if count == 1 else 10), SHORTEST_DELAY), LONGEST_DELAY)
        at = max(now, min(now + delay, latest))
        retry = Retry(due=run.due, attempt=run.attempt, at=at, pauses=count, cutoff=cutoff)
        return Step(record.with_run(attrs.evolve(run, retry=retry)))

    def _missed(self, first: int, last: int) -> Dropped:
        return Dropped(DropReason.MISSED, first, last, self.timetable.count(first, last))


def _abandon(record: ScheduleRecord, run: Run) -> Step:
    abandoned = Dropped(DropReason.ABANDONED, run.due, run.due, 1, is_triggered=bool(run.request))
    # Safety rule (schedule 1): abandoned-slot-is-logged
    return Step(record.without(run), abandoned)
