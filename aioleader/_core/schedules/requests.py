"""Operators' requests to trigger, pause, resume or cancel a schedule.

The rules are 'schedule 10' to 'schedule 13' in docs/protocol.md.

Only the leader may change a schedule's record. So anyone else adds a request to a queue, which is
the annotation `aioleader/requests`. The leader then saves the request's id and its effect in one
record. `delivery.py` has the side of whoever sends a request.

An election keeps the queue in its own Lease, and shards keep it in `NAME.shard-requests`.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import attrs

from aioleader._core.json_text import compact, fields_of
from aioleader._core.schedules.record import Run, ScheduleRecord
from aioleader._core.schedules.stored import from_json, is_number, to_json

FORMAT = 1
TRIGGER, PAUSE, RESUME, CANCEL = KINDS = ("trigger", "pause", "resume", "cancel")


@attrs.frozen(kw_only=True)
class Request:
    """An operator's trigger, pause, resume or cancel of one schedule."""

    id: int = 0
    """Each request gets a higher id than all before it, when it is added to the queue."""
    nonce: str
    """A random text, by which the sender finds this request in the queue if a reply is lost."""
    kind: str
    schedule: str
    unit: str = ""
    """For shards, the name of the Lease that has the record of the shard or key in question."""
    at: int
    """When the operator asked, in milliseconds since the epoch by the sender's clock."""
    due: int = 0
    """For a trigger, the `due=` that the user gave. For a cancel, the slot to cancel."""
    run: int = 0
    """For a cancel of a triggered run, the id of the trigger that asked for that run."""

    @property
    def cancels_nothing(self) -> bool:
        """Whether this is a cancel whose sender found no run to cancel."""
        return self.kind == CANCEL and not (self.due or self.run)


@attrs.frozen(kw_only=True)
class Pause:
    """The latest pause or resume of a schedule that runs on shards."""

    id: int
    since: int = 0
    """When the schedule was paused, or 0 if it has been resumed."""


@attrs.frozen
class Queue:
    """The operators' triggers, pauses, resumes and cancels in the annotation `aioleader/requests`.

    Garbled parts of the annotation are ignored.
    """

    text: str | None = None

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return fields_of(self.text or "{}")

    def _get(self, key: str, kind: type) -> Any:
        value = self._fields.get(key) if self._fields.get("v") == FORMAT else None
        return value if isinstance(value, kind) else kind()

    @property
    def is_newer(self) -> bool:
        """Whether a later version of aioleader wrote the queue, in a format that we cannot read."""
        return is_number(version := self._fields.get("v", 0)) and version > FORMAT

    @property
    def is_garbled(self) -> bool:
        """Whether any part of the queue cannot be read."""
        listed = self._fields.get("requests")
        is_whole = self._fields.get("v") == FORMAT and isinstance(listed, list)
        return self.text is not None and not (is_whole and len(listed or ()) == len(self.requests))

    @cached_property
    def requests(self) -> tuple[Request, ...]:
        """The operators' requests that can be read, in the order of their ids."""
        decoded = (from_json(Request, each) for each in self._get("requests", list))
        valid = (each for each in decoded if each and each.id and each.kind in KINDS)
        return tuple(sorted(valid, key=lambda request: request.id))

    @cached_property
    def pauses(self) -> dict[str, Pause]:
        """The latest pause or resume of each schedule that runs on shards, by the schedule's name.

        A pause holds for all shards, so it is kept here and not in each shard's record.
        """
        stored = self._get("pauses", dict)
        return {name: pause for name in stored if (pause := from_json(Pause, stored[name]))}

    @property
    def last_id(self) -> int:
        """The highest id ever given to an operator's request, even one that has left the queue."""
        last = last if is_number(last := self._get("last", int)) else 0
        pauses = (each.id for each in self.pauses.values())
        return max([last, *pauses, *(each.id for each in self.requests)])

    @cached_property
    def by_target(self) -> dict[tuple[str, str], list[Request]]:
        """The operators' requests, by `unit` (which shard or key, if any) and by schedule name."""
        found: dict[tuple[str, str], list[Request]] = {}
        for request in self.requests:
            found.setdefault((request.unit, request.schedule), []).append(request)
        return found

    def changed(
        self, requests: Iterable[Request], pauses: Mapping[str, Pause] | None = None
    ) -> "Queue":
        """A copy of the queue with exactly these `requests`, and with `pauses` added to its own."""
        requests, pauses = list(requests), self.pauses | dict(pauses or {})
        fields = {
            "v": FORMAT,
            "last": max([self.last_id, *(each.id for each in requests)]),
            "requests": [to_json(each) for each in requests],
        }
        if pauses:
            fields["pauses"] = {name: to_json(pause) for name, pause in pauses.items()}
        return Queue(compact(fields))


def take_requests(
    record: ScheduleRecord, requests: Iterable[Request]
) -> tuple[ScheduleRecord, tuple[Request, ...]]:
    """Apply each operator's trigger, pause, resume or cancel that `record` does not yet reflect.

    Returns the new record, and the requests that were applied.
    """
    taken = []
    for request in requests:
        # A request stays in the queue until its sender has seen it recorded, and for longer if the
        # sender has died. So every leader meets requests that have already taken effect.
        # Safety rule (schedule 10): request-takes-effect-once
        if request.id > record.request:
            # Safety rule (schedule 10): request-is-recorded-with-its-effect
            record = _with_effect(record, request)
            record = attrs.evolve(record, request=request.id)
            taken.append(request)
    return record, tuple(taken)


def _with_effect(record: ScheduleRecord, request: Request) -> ScheduleRecord:
    if request.kind == PAUSE:
        return attrs.evolve(record, paused=record.paused or request.at or 1)
    if request.kind == RESUME:
        return attrs.evolve(record, paused=0)
    if request.kind == CANCEL:
        # The sender has named the run that it saw. If that one is over, nothing is cancelled.
        # Safety rule (schedule 13): cancel-names-its-run
        run = record.find((request.run, request.due))
        return _cancelled(record, run) if run else record
    new = Run(due=request.due or request.at, request=request.id, merges=not request.due)
    # Safety rule (schedule 11): trigger-merges-only-with-waiting-run
    waiting = next((run for run in record.triggered if run.merges and not run.attempt), None)
    if new.merges and waiting:
        return record.with_run(attrs.evolve(waiting, due=max(waiting.due, new.due)))
    return attrs.evolve(record, triggered=(*record.triggered, new))


def _cancelled(record: ScheduleRecord, run: Run) -> ScheduleRecord:
    """Return `record` with `run` cancelled.

    The run is removed at once, so that no leader of any version tries it again. But a try that is
    running is still shown as running, until it has really ended.
    """
    history = record.history
    if history.running and history.running.is_of(run):
        history = attrs.evolve(history, running=attrs.evolve(history.running, outcome="cancelled"))
    elif history.last and history.last.is_of(run):
        history = attrs.evolve(history, last=attrs.evolve(history.last, outcome="cancelled"))
    # Safety rule (schedule 13): cancelled-run-gets-no-further-try
    return attrs.evolve(record.without(run), history=history)


def run_to_cancel(record: ScheduleRecord) -> Run | None:
    """The run that an operator's cancel applies to, if any.

    That is the run in progress, or else the one whose retry comes first, or else the next triggered
    run.

    If the run in progress is already cancelled and slow to end, a second cancel must not hit
    another run in its place.
    """
    if record.history.running and record.history.running.outcome:
        return None
    return min(
        record.runs,
        key=lambda run: (not run.is_under_way, not run.attempt, run.retry_at),
        default=None,
    )
