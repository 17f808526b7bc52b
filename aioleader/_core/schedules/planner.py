"""One schedule in one process: what it does next, from the stored records and its own memory.

The runtime and the simulation both show it the Lease with `see`, also as a follower, and drive it
like this in each term:

    begin_term()
    repeat:
        plan()                  a `Wait`, or a `Step`
        log the step, save its record, and call saved()
        if the step starts a try: run it, call try_ended(), and save the step that this returns
    when cancelled: save last_step(), if the term is still valid
"""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Any

import attrs

from aioleader._core.lease.renewals import timestamp
from aioleader._core.record import Record
from aioleader._core.schedules import renames
from aioleader._core.schedules.record import ScheduleRecord, notes_a_rename
from aioleader._core.schedules.schedule import Schedule, Step, Wait, is_ahead_of_clock


class Outcome(Enum):
    """How a try ended."""

    FINISHED = auto()
    """It returned, no cancel reached it, and it never saw that the term was ending."""
    FAILED = auto()
    """It raised, and was likewise undisturbed."""
    STOPPED = auto()
    """A voluntary stop cut it short."""
    LOST = auto()
    """A loss cut it short."""
    NOT_STARTED = auto()
    """It was recorded, and the term ended before its first line."""


@attrs.frozen
class EndedTry:
    record: ScheduleRecord
    outcome: Outcome
    started: int
    ended: int


class Planner:
    """`declared` holds the names of this replica's schedules, and may grow."""

    def __init__(self, schedule: Schedule, name: str, declared: Collection[str]) -> None:
        self.schedule, self.name, self._declared = schedule, name, declared
        self.last_try: EndedTry | None = None
        """Schedule 7. It outlasts the term, which may end before the outcome is recorded."""
        self._unsaved: Step | None = None
        """This term's latest step, until its save is confirmed. A save that failed may land all
        the same, so the step is made again if the Lease shows either its record or none."""
        self._missing_since: float | None = None
        """When this replica first saw that there is no record. It is on the monotonic clock, or a
        wall clock that was wrong just then could make years of slots due."""
        self._renewal_when_missed: str | None = None
        self._has_had_record = False
        self._last_renewal: str | None = None
        self._held_until = 0
        """The time of the last renewal before this term, or 0."""

    def see(self, lease: Record | None, stored: Mapping[str, Any] | None, clock: float) -> None:
        """Call this after each step of the election, from the first sight of the Lease on.

        `stored` are the records, or `None` if they cannot be read. `clock` is the monotonic time.
        """
        if lease:
            self._last_renewal = lease.spec.renewed
        if stored is None:
            self._missing_since = None
        elif self.name in stored:
            self._has_had_record, self._missing_since = True, None
        elif self._missing_since is None:
            self._missing_since, self._renewal_when_missed = clock, self._last_renewal

    def begin_run(self) -> None:
        """The election is entered anew. Others may have led and edited the Lease meanwhile."""
        self._missing_since = self._last_renewal = None

    def begin_term(self) -> None:
        """Call this before `see` is shown the write that began the term."""
        # `last_try` stays as it is, since its outcome may still have to be recorded.
        # Safety rule (schedule 7): last-try-is-remembered-across-terms
        self._unsaved = None
        self._held_until = _milliseconds(self._last_renewal)

    def plan(self, stored: Mapping[str, Any], now: int, clock: float) -> Step | Wait:
        """The caller has checked that this schedule's record is not garbled."""
        record, unsaved = ScheduleRecord.decode(stored.get(self.name)), self._unsaved
        # Safety rule (schedule 5): unconfirmed-first-save-is-repeated
        if unsaved and record in (None, unsaved.record):
            return unsaved
        # Safety rule (schedule 4): slow-clock-repeats-no-slot
        if record is None:
            step: Step | Wait = self._first_step(stored, now, clock)
        else:
            if record.renamed and record.renamed.source in self._declared:
                record = attrs.evolve(record, renamed=None)  # They are two schedules after all.
            step = (
                self._step_for_last_try(record)
                or renames.skip_step(self.schedule, self.name, record, self._others(stored, now))
                or self.schedule.plan(record, now, self._held_until)
            )
        self._unsaved = step if isinstance(step, Step) else None
        return step

    def saved(self) -> None:
        self._unsaved = None

    def try_ended(
        self, record: ScheduleRecord, outcome: Outcome, started: int, now: int
    ) -> Step | None:
        """Returns the step that records this, if there is anything to record."""
        self.last_try = EndedTry(record, outcome, started, now)
        self._unsaved = self._step_for_last_try(record)
        return self._unsaved

    def last_step(self) -> Step | None:
        """What is left to save when the work is cancelled. A try whose record is still on its way
        will never start, so it must not count."""
        step = self._unsaved
        return Step(_spare(step.record), step.dropped) if step and step.starts else step

    def position(self, stored: Mapping[str, Any], now: int, clock: float) -> ScheduleRecord | None:
        """For reports: the record that this replica would go on from. `None` if it is garbled."""
        if self.name not in stored:
            return self._first_step(stored, now, clock).record
        if (record := ScheduleRecord.decode(stored[self.name])) is None:
            return None
        others = self._others(stored, now)
        while step := renames.skip_step(self.schedule, self.name, record, others):
            record = step.record
        return record

    def _step_for_last_try(self, record: ScheduleRecord) -> Step | None:
        """Schedule 7: record how this process's last try ended, unless `record` shows it."""
        last = self.last_try
        if last is None:
            return None
        due = last.record.due
        if last.outcome is Outcome.FINISHED:
            # Safety rule (schedule 7): finish-counts-after-other-tries
            # Safety rule (schedule 7): finish-closes-only-its-own-slot
            if record.attempt and record.due == due:  # Also after another leader's further tries.
                return Step(record.finished(last.ended))
            if record.previous < due <= record.due and record.succeeded < last.ended:
                # Another leader has abandoned the slot, though it had succeeded.
                return Step(attrs.evolve(record, previous=due, succeeded=last.ended))
            return None
        if record != last.record:
            return None
        if last.outcome is Outcome.FAILED:
            return self.schedule.after_failure(record, last.started, last.ended)
        # Schedule 1. With a single attempt, the user asked that no slot ever begins twice.
        is_spared = (
            last.outcome is Outcome.STOPPED
            # Safety rule (schedule 1): single-attempt-never-starts-twice
            and self.schedule.attempts > 1
        )
        return Step(_spare(record)) if is_spared or last.outcome is Outcome.NOT_STARTED else None

    def _first_step(self, stored: Mapping[str, Any], now: int, clock: float) -> Step:
        """Schedule 5. A record that was removed is meant to start afresh, and is no rename."""
        missing_for = 0.0 if self._missing_since is None else clock - self._missing_since
        others = {} if self._has_had_record else self._others(stored, now, any_name=True)
        records = _decode_all(stored, stored) if others else {}
        since, led_until = now - int(missing_for * 1000), _milliseconds(self._renewal_when_missed)
        return renames.first_step(self.schedule, records, others, since, led_until)

    def _others(
        self, stored: Mapping[str, Any], now: int, *, any_name: bool = False
    ) -> dict[str, ScheduleRecord]:
        """The records that have no schedule here, and without `any_name` only those that belong to
        a rename. Each schedule asks after each save, and to decode them all would stall the loop.

        A record that a wrong clock has put into the future must not hold this schedule up too.
        """
        names = stored.keys() - self._declared
        if not any_name:
            noted = _decode_all(
                stored, [each for each in (*names, self.name) if notes_a_rename(stored[each])]
            )
            names &= {
                *noted,
                *(record.renamed.source for record in noted.values() if record.renamed),
            }
        records = _decode_all(stored, names)
        return {
            name: record for name, record in records.items() if not is_ahead_of_clock(record, now)
        }


def _milliseconds(renew_time: str | None) -> int:
    return round((timestamp(renew_time) or 0) * 1000)


def _spare(record: ScheduleRecord) -> ScheduleRecord:
    return attrs.evolve(record, spared=record.spared + 1)


def _decode_all(stored: Mapping[str, Any], names: Collection[str]) -> dict[str, ScheduleRecord]:
    return {
        name: record for name in sorted(names) if (record := ScheduleRecord.decode(stored[name]))
    }
