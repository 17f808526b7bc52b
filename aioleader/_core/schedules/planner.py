"""One schedule in one process: what it does next, from the stored records and its own memory.

The runtime and the simulation both show it the Lease with `see`, also as a follower, and drive it
like this in each term:

    begin_term()
    repeat:
        plan()                  gives a `Wait`, or a `Step`
        log the step, save its record, and call saved()
        if the step starts a try:
            run it. Meanwhile, save each step that during_try() gives for a new request, and cancel
            the try once a saved record no longer has its run
            call try_ended(), and save the step that this returns
    when cancelled: save last_step(), if the term is still valid

A *slot* is one time at which the schedule is due. A *run* is the work for one slot or one trigger,
and takes one or more *tries*. A *request* is an operator's trigger, pause, resume or cancel. The
schedule's *record* in the Lease says how far it has got.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import attrs

from aioleader._core.json_text import compact
from aioleader._core.record import Record, parse_time
from aioleader._core.schedules import renames
from aioleader._core.schedules.declared import Declared, decode_all
from aioleader._core.schedules.record import NO_HISTORY, Run, ScheduleRecord, TryReport
from aioleader._core.schedules.requests import Request, take_requests
from aioleader._core.schedules.schedule import Schedule, Step, Wait, is_ahead_of_clock

ROOM_FOR_RECORDS = 184 * 1024
"""A Lease's annotations may take 256 KiB. This many bytes are left for schedules' records after
checkpoints, operators' requests and triggered runs. Each schedule has an equal share, and keeps no
history that would exceed it."""


class Outcome(Enum):
    """How a try ended."""

    FINISHED = auto()
    """It returned, no cancel reached it, and it never saw that the term was ending."""
    FAILED = auto()
    """It raised, and nothing had told it to stop."""
    TIMED_OUT = auto()
    """It took longer than `timeout=`."""
    CANCELLED = auto()
    """An operator's cancel cut it short."""
    STOPPED = auto()
    """A shutdown, a resignation or another voluntary end of the term cut it short."""
    LOST = auto()
    """The loss of the term cut it short."""
    NOT_STARTED = auto()
    """The try's start was recorded, but the term ended or the schedule was paused before the
    function was called."""


_REPORTED_AS = {
    Outcome.FINISHED: "succeeded",
    Outcome.FAILED: "failed",
    Outcome.TIMED_OUT: "timed_out",
    Outcome.CANCELLED: "cancelled",
}


@attrs.frozen
class EndedTry:
    run: Run
    outcome: Outcome
    started: int
    ended: int
    error: str = ""
    """The name of the exception's type."""


class Planner:
    """`replica` is this replica's identity, for the history."""

    def __init__(
        self, schedule: Schedule, name: str, declared: Declared, replica: str = ""
    ) -> None:
        self.schedule, self.name, self._declared, self.replica = schedule, name, declared, replica
        self.last_try: EndedTry | None = None
        """How this process's last try ended. It is kept across terms, since a term may end before
        the outcome is saved. This process would otherwise repeat a slot that it has just
        finished."""
        self._trying: Run | None = None  # The run of which our latest `Step` starts a try.
        self._unsaved: Step | None = None
        """This term's latest change to the schedule's record, until its save is confirmed. A save
        that failed may be stored all the same, so the step is repeated if the Lease shows the
        step's record, or has no record for this schedule."""
        self._missing_since: float | None = None
        """When this replica first saw that the schedule has no record. It is on the monotonic
        clock, because a wall clock that was wrong just then could make years of slots due."""
        self._renewal_when_missed: str | None = None  # `renewTime` at `_missing_since`.
        self._has_had_record = False
        self._last_renewal: str | None = None
        self._held_until = 0  # The time of the last renewal before this term, or 0.
        self._room = ROOM_FOR_RECORDS  # How many bytes this schedule's record may take.

    def see(self, lease: Record | None, stored: Mapping[str, Any] | None, clock: float) -> None:
        """Note when the Lease was last renewed, and since when this schedule has had no record.

        Call it whenever the Lease has changed. `stored` are the records by name, or `None` if they
        cannot be read. `clock` is the monotonic time.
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
        """Call this each time that this process starts to take part in the election.

        It forgets what was seen of the Lease, which others may have changed while we were away.
        """
        self._missing_since = self._last_renewal = None

    def begin_term(self, last_renewal: str | None = None) -> None:
        """Call this before `see` is shown the write that began the term, so that the last renewal
        is still the previous leader's. The Lease of a shard or a key is never renewed, so for those
        give as `last_renewal` the `renewTime` of the previous owner's own Lease (its seat)."""
        self._last_renewal = last_renewal or self._last_renewal
        # `last_try` stays as it is, since its outcome may still have to be recorded.
        # Safety rule (schedule 7): last-try-is-remembered-across-terms
        self._unsaved = None
        self._held_until = _milliseconds(self._last_renewal)

    def plan(
        self,
        stored: Mapping[str, Any],
        now: int,
        clock: float,
        requests: Sequence[Request] = (),
        *,
        paused: bool = False,
    ) -> Step | Wait:
        """What the schedule does next: save a changed record and perhaps start a try, or wait.

        Call this only while no try runs, and only if the schedule's stored record is not garbled.

        `requests` are the operators' triggers, pauses, resumes and cancels that are queued for this
        schedule. `paused` is for a schedule on shards, whose pause is not stored in its record.
        """
        record, unsaved = ScheduleRecord.decode(stored.get(self.name)), self._unsaved
        self._room = ROOM_FOR_RECORDS // max(len(stored), len(self._declared.names), 1)
        # Safety rule (schedule 5): unconfirmed-first-save-is-repeated
        if unsaved and record in (None, unsaved.record):
            return unsaved
        # Safety rule (schedule 4): slow-clock-repeats-no-slot
        if record is None:
            return self._to_save(self._first_step(stored, now, clock))
        if record.renamed and record.renamed.source in self._declared.names:
            # This replica declares both names, so they are two schedules, and it was no rename.
            record = attrs.evolve(record, renamed=None)
        # Our last save failed, but may yet be stored. An operator's request in it would then be
        # seen as recorded, and be removed from the queue. The step that replaces that save must not
        # undo the request.
        # Safety rule (schedule 10): request-of-failed-save-is-kept
        if unsaved:
            requests = sorted({*unsaved.requests, *requests}, key=lambda request: request.id)
        linked = self._declared.linked_to(stored, self.name, record)
        current = renames.with_latest_pause(record, linked)
        if ended := self._step_for_last_try(current):
            changed, taken = take_requests(ended.record, requests)
            return self._to_save(Step(changed, ended.dropped, requests=taken))
        changed, taken = take_requests(self._with_interrupted_try(current), requests)
        skip = renames.skip_step(self.schedule, self.name, changed, _not_in_future(linked, now))
        step = skip or self.schedule.plan(changed, now, self._held_until, paused=paused)
        if isinstance(step, Wait):
            if changed == record:
                self._unsaved = None
                return step
            step = Step(changed)
        changed, self._trying = step.record, step.starts
        if step.starts:
            running = self._report(step.starts, started=now)
            changed = attrs.evolve(changed, history=attrs.evolve(changed.history, running=running))
        return self._to_save(attrs.evolve(step, record=changed, requests=taken))

    def saved(self) -> None:
        self._unsaved = None

    def during_try(self, record: ScheduleRecord, requests: Sequence[Request]) -> Step | None:
        """The step that applies any new trigger, pause, resume or cancel while a try runs.

        `record` is the schedule's record as of the last step.
        """
        changed, taken = take_requests(record, requests)
        return self._to_save(Step(changed, requests=taken)) if taken else None

    def try_ended(
        self, record: ScheduleRecord, outcome: Outcome, started: int, now: int, error: str = ""
    ) -> Step | None:
        """Called when a try has ended. Returns the step that saves its outcome, if any.

        `record` is the schedule's record as of the last step, whether or not its save was
        confirmed.
        """
        if self._trying is None:
            raise RuntimeError("a try has ended that the planner did not start")
        self.last_try = EndedTry(self._trying, outcome, started, now, error)
        step = None if outcome is Outcome.LOST else self._step_for_last_try(record)
        return self._to_save(step) if step else None

    def last_step(self) -> Step | None:
        """What is left to save when the schedule's task is cancelled.

        A try whose start is still being saved will never run, so it must not count towards
        `attempts`.
        """
        step = self._unsaved
        if not (step and step.starts):
            return step
        history = attrs.evolve(step.record.history, running=None)
        record = attrs.evolve(_spare(step.record, step.starts), history=history)
        return attrs.evolve(step, record=record, starts=None)

    def position(self, stored: Mapping[str, Any], now: int, clock: float) -> ScheduleRecord | None:
        """For reports: the schedule's record as this replica would use it if it led now.

        Returns `None` if the stored record is garbled.
        """
        if self.name not in stored:
            return self._first_step(stored, now, clock).record
        if (record := ScheduleRecord.decode(stored[self.name])) is None:
            return None
        linked = self._declared.linked_to(stored, self.name, record)
        record, others = renames.with_latest_pause(record, linked), _not_in_future(linked, now)
        while step := renames.skip_step(self.schedule, self.name, record, others):
            record = step.record
        return record

    def other_names(self, stored: Mapping[str, Any]) -> set[str]:
        """The names that the schedule had before a rename, or before the rollback of one."""
        record = ScheduleRecord.decode(stored.get(self.name))
        return set(self._declared.linked_to(stored, self.name, record) if record else ())

    def _to_save(self, step: Step) -> Step:
        """Remember `step` until it is saved. Leave its history out if the Lease has no room."""
        fields = {self.name: step.record.encode() | {"triggered": 0}}
        if len(compact(fields)) > self._room:
            step = attrs.evolve(step, record=attrs.evolve(step.record, history=NO_HISTORY))
        self._unsaved = step
        return step

    def _step_for_last_try(self, record: ScheduleRecord) -> Step | None:
        """The step that records how this process's last try ended, unless `record` shows that.

        The term may have ended first, and other leaders may have changed the record since. A
        success is recorded whatever they did. Any other outcome is recorded only if no leader has
        started a further try of the run, or it would be taken for the outcome of that later try.
        """
        last = self.last_try
        if last is None:
            return None
        run, outcome, step = last.run, last.outcome, Step(record)
        # Safety rule (schedule 7): finish-closes-only-its-own-slot
        still_open = record.find(run.key)
        if outcome is Outcome.FINISHED:
            # Safety rule (schedule 7): finish-counts-after-other-tries
            if still_open:
                # Safety rule (schedule 1): finish-closes-slot
                step = Step(record.without(run).with_success(run, last.ended))
            elif _lacks_success(record, last):
                step = Step(record.with_success(run, last.ended))
        elif still_open == run:
            if outcome in (Outcome.FAILED, Outcome.TIMED_OUT):
                step = self.schedule.after_failure(record, run, last.started, last.ended)
            elif outcome is Outcome.NOT_STARTED or (
                outcome is Outcome.STOPPED
                # With `attempts=1`, the user has asked that no slot ever begins twice.
                # Safety rule (schedule 1): single-attempt-never-starts-twice
                and self.schedule.attempts > 1
            ):
                step = Step(_spare(record, run))
        history = record.history
        is_shown_running = history.running and history.running.is_of(run)
        if outcome is Outcome.NOT_STARTED:
            history = attrs.evolve(history, running=None) if is_shown_running else history
        elif is_shown_running or step.record != record:
            report = attrs.evolve(
                self._report(run, last.started),
                took=max(last.ended - last.started, 0),
                outcome=_REPORTED_AS.get(outcome, "interrupted"),
                error=last.error[:100],
            )
            history = history.after(report)
        changed = attrs.evolve(step.record, history=history)
        return None if changed == record else Step(changed, step.dropped)

    def _with_interrupted_try(self, record: ScheduleRecord) -> ScheduleRecord:
        """Return `record` with any try that it shows as running marked as ended.

        This is called only while no try runs here, so such a try has ended with its leader's term.
        """
        if (running := record.history.running) is None:
            return record
        took = max(self._held_until - running.started, 0)
        ended = attrs.evolve(running, took=took, outcome=running.outcome or "interrupted")
        return attrs.evolve(record, history=record.history.after(ended))

    def _report(self, run: Run, started: int) -> TryReport:
        return TryReport(
            due=run.due,
            request=run.request,
            attempt=run.attempt,
            started=started,
            replica=self.replica,
        )

    def _first_step(self, stored: Mapping[str, Any], now: int, clock: float) -> Step:
        """Make the first record of a schedule. Its slots count from when we saw it had none.

        If we have seen a record under this name before, an operator has removed it so that the
        schedule starts afresh. It must then not be taken for a renamed one (rules 'schedule 5' and
        'schedule 8' in docs/protocol.md).
        """
        missing_for = 0.0 if self._missing_since is None else clock - self._missing_since
        undeclared = {} if self._has_had_record else self._declared.undeclared(stored)
        others = _not_in_future(undeclared, now)
        records = decode_all(stored, stored) if others else {}
        since, led_until = now - int(missing_for * 1000), _milliseconds(self._renewal_when_missed)
        return renames.first_step(self.schedule, records, others, since, led_until)


def _not_in_future(records: Mapping[str, ScheduleRecord], now: int) -> dict[str, ScheduleRecord]:
    """Leave out records that a wrong clock has put into the future. If a schedule went on from
    such a record after a rename, it would be held up until then too."""
    return {name: each for name, each in records.items() if not is_ahead_of_clock(each, now)}


def _lacks_success(record: ScheduleRecord, last: EndedTry) -> bool:
    """Whether `record` is past the run of `last`, and shows no success as recent as that one.

    The caller knows that `last` succeeded and that its run is no longer open. So another leader,
    which did not hear of the success, has abandoned or cancelled that run.
    """
    run, success = last.run, record.triggered_success
    if run.request:
        is_latest = success is None or (success.at < last.ended and success.due < run.due)
        return run.request <= record.request and is_latest
    return record.previous < run.due <= record.due and record.succeeded < last.ended


def _spare(record: ScheduleRecord, run: Run) -> ScheduleRecord:
    """The record in which the latest try of `run` does not count towards `attempts`."""
    return record.with_run(attrs.evolve(run, spared=run.spared + 1))


def _milliseconds(renew_time: str | None) -> int:
    return round((parse_time(renew_time) or 0) * 1000)
