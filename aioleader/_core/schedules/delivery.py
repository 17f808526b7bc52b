"""How a replica or the command line sends an operator's trigger, pause, resume or cancel.

Each of these is a *request*, which waits in a queue in a Lease until the leader records its effect
(rules 'schedule 10' and 'schedule 12' in docs/protocol.md).

The sender reads the Leases, shows them to `Delivery.next_write`, and makes the write that this
returns, if any. It repeats that until `is_recorded`. Every write is conditional, and changes only
the queue, so it costs no holder its term.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.schedules.record import Run, ScheduleRecord
from aioleader._core.schedules.requests import (
    CANCEL,
    PAUSE,
    TRIGGER,
    Pause,
    Queue,
    Request,
    run_to_cancel,
)

MOST_TRIGGERED = 100
"""At most this many triggered runs may wait in one election, shard or key."""
MOST_QUEUED, LARGEST_QUEUE = 128, 24 * 1024
"""At most this many operators' requests, and this many bytes of them, may wait for a leader. The
number is higher than `MOST_TRIGGERED`, so that there is room for a pause or a cancel after the last
trigger."""


class Delivery:
    """The sending of one request: an operator's trigger, pause, resume or cancel.

    `name` is that of the `Election` or `Shards`. `patience` is how many seconds the sender waits
    for the leader to record the request.
    """

    def __init__(self, request: Request, name: str, patience: float) -> None:
        self.request, self._name, self.patience = request, name, patience
        self.is_stored = False
        """Whether we have seen the operator's request in the Lease's queue."""
        self.may_be_stored = False
        """Whether a write of the operator's request failed, but may have been stored anyway."""
        self.is_recorded = False
        self._first_uid: str | None = None
        self._has_chosen_run = False

    def next_write(
        self, lease: Record, records: Mapping[str, Any], *, is_late: bool = False
    ) -> Record | None:
        """The write that queues the operator's request in `lease`, or `None` if none is needed.

        `records` are the stored schedule records of the election, shard or key. They must not have
        been read after `lease`. A record has only the id of the last request that took effect. An
        id above ours proves that our request took effect too, but only if ours was still queued
        when the record was read.

        `is_late` says that the user's call was a while ago, so a cancel must spare any run that has
        begun since.
        """
        queue, request = self._readable_queue(lease), self.request
        record = ScheduleRecord.decode(records.get(request.schedule))
        last_recorded = record.request if record else 0
        # Safety rule (schedule 10): request-is-queued-once
        if ours := next((each for each in queue.requests if each.nonce == request.nonce), None):
            self.request, self.is_stored = ours, True
            # Safety rule (schedule 10): sender-waits-for-record
            self.is_recorded = last_recorded >= ours.id
            return None
        if self.is_stored and last_recorded == request.id:
            self.is_recorded = True
            return None
        if self.is_stored or (self.may_be_stored and self._first_uid not in (lease.uid, "")):
            raise BackendError(
                f"the request to {self.describe()} was removed before a leader confirmed it, as "
                "happens when its Lease is deleted or replaced. See with 'aioleader state "
                f"{self._name}' whether it has taken effect, and else make it again"
            )
        self._first_uid = lease.uid
        # A cancel is for the run that was in progress when we first read the record, however long
        # it then takes to get the request written.
        # Safety rule (schedule 13): cancel-keeps-its-first-target
        if request.kind == CANCEL and not self._has_chosen_run:
            run = record and run_to_cancel(record)
            if record and run and is_late and _began_after(request.at, run, record):
                run = None
            triggered_by, due = run.key if run else (0, 0)
            request, self._has_chosen_run = attrs.evolve(request, run=triggered_by, due=due), True
        # Using the request's time as a minimum keeps ids rising even if the queue is deleted before
        # a leader has seen it.
        # Safety rule (schedule 10): request-ids-rise
        new_id = max(queue.last_id + 1, last_recorded + 1, request.at)
        self.request = attrs.evolve(request, id=new_id)
        return attrs.evolve(lease, requests=self._with_request(queue, records).text)

    def _with_request(self, queue: Queue, records: Mapping[str, Any]) -> Queue:
        """Return `queue` with the operator's request added, or raise if there is no room.

        Old requests that have taken effect, but that their senders failed to remove, are dropped.
        """
        request = self.request
        decoded = {name: ScheduleRecord.decode(stored) for name, stored in records.items()}
        recorded = {name: record.request for name, record in decoded.items() if record}
        same_unit = [each for each in queue.requests if each.unit == request.unit]
        waiting = [each for each in same_unit if each.id > recorded.get(each.schedule, 0)]
        if request.kind == TRIGGER:
            runs = sum(len(record.triggered) for record in decoded.values() if record)
            if runs + sum(each.kind == TRIGGER for each in waiting) >= MOST_TRIGGERED:
                raise self._refusal(f"{MOST_TRIGGERED} triggered runs are waiting already")
        done = {each for each in same_unit if self.is_left_over(each)}.difference(waiting)
        changed = queue.changed([*(each for each in queue.requests if each not in done), request])
        if len(changed.requests) > MOST_QUEUED or len(changed.text or "") > LARGEST_QUEUE:
            raise self._refusal(
                f"the queue is full, at {MOST_QUEUED} requests or {LARGEST_QUEUE // 1024} KiB"
            )
        return changed

    def is_left_over(self, other: Request) -> bool:
        """Whether another operator's request is so old that its sender has stopped waiting."""
        return other.at < self.request.at - 2000 * self.patience

    def next_write_for_all_shards(
        self, lease: Record | None, seats: Iterable[Record]
    ) -> Record | None:
        """As `next_write`, for a pause or a resume of a schedule that runs on shards.

        The queue itself then says that the schedule is paused. Each replica writes the id of the
        last pause or resume that it has seen into its seat (its own Lease). Ours counts as recorded
        once every replica that reserves shards has seen it. A replica that reserves its first
        shards later will see it too, since it lists the Leases before it starts them. `seats` must
        come from the same list as `lease`.
        """
        lease = lease or Record()
        queue, request = self._readable_queue(lease), self.request
        pause = queue.pauses.get(request.schedule, Pause(id=0))
        if request.id and pause.id >= request.id and (self.is_stored or self._is_effect(pause)):
            claims = (seat.current_seat_note for seat in seats if seat.is_held)
            seen = [each.seen_pause for each in claims if each and each.shards.mask]
            # `None` is from an older aioleader (commit 1837843), which does not say what it has
            # seen. It runs no schedule on shards, so we need not wait for it.
            self.is_stored = True
            self.is_recorded = all(each is None or each >= request.id for each in seen)
            return None
        self.request = attrs.evolve(request, id=max(queue.last_id + 1, request.at))
        since = (pause.since or request.at) if request.kind == PAUSE else 0
        pauses = {request.schedule: Pause(id=self.request.id, since=since)}
        return attrs.evolve(lease, requests=queue.changed(queue.requests, pauses).text)

    def _is_effect(self, pause: Pause) -> bool:
        return bool(pause.since) == (self.request.kind == PAUSE)

    def _readable_queue(self, lease: Record) -> Queue:
        if (queue := Queue(lease.requests)).is_newer:
            raise BackendError(
                f"cannot {self.describe()}, because the queue of operators' requests is in the "
                "format of a newer aioleader: upgrade aioleader here, or run "
                f"'aioleader state {self._name} --clear requests'",
                refused=True,
            )
        return queue

    def _refusal(self, why: str) -> ConfigurationError:
        return ConfigurationError(
            f"cannot {self.describe()}: {why}. Ask again when some are done. 'aioleader state "
            f"{self._name}' shows them, and 'aioleader state {self._name} --clear requests' "
            "removes those that no leader takes"
        )

    def describe(self) -> str:
        return f"{self.request.kind} the schedule {self.request.schedule!r} of {self._name}"

    def timeout_error(self, cause: BackendError | None) -> TimeoutError:
        """The error for an operator's request that no leader has confirmed in time.

        It says whether the request may still take effect. `cause` is the backend's last failure.
        """
        what, wait = f"the request to {self.describe()}", f"within {self.patience:g} s"
        why = f" ({cause})" if cause else ""
        if self.is_stored:
            return TimeoutError(
                f"{what} was not confirmed {wait}{why}. It is still queued, and takes effect once "
                "a replica that has this schedule and this version of aioleader is in charge of "
                f"it, however late, so do not repeat it. 'aioleader state {self._name}' shows what "
                "is queued, and with '--clear requests' withdraws all of that"
            )
        if self.may_be_stored:
            return TimeoutError(
                f"{what} may or may not take effect, because the backend did not confirm it "
                f"{wait}{why}: see 'aioleader state {self._name}' before you repeat it"
            )
        why = why or " (the Lease does not exist, or changes too fast)"
        return TimeoutError(f"{what} could not be stored {wait}{why}. It was not queued: ask again")


def _began_after(moment: int, run: Run, record: ScheduleRecord) -> bool:
    """Whether `run` began after `moment`, the time at which an operator asked to cancel.

    This compares the clocks of two machines. So it is used only if the first read of the schedule's
    record was delayed, as by an outage, and may show a run that the operator never meant.
    """
    running = record.history.running
    if running and running.is_of(run) and run.attempt == 1:
        return running.started > moment
    return run.due > moment


def is_recorded(request: Request, lease: Record | None) -> bool:
    """Whether an operator's `request` has taken effect.

    `lease` has the schedule records of the election, shard or key that the request is for.
    """
    records = (lease and lease.saved[Section.SCHEDULES].values) or {}
    record = ScheduleRecord.decode(records.get(request.schedule))
    return record is not None and record.request >= request.id


def without_requests(lease: Record, unwanted: Iterable[Request]) -> Record | None:
    """The write that removes these operators' requests from the queue, or `None` if it has none."""
    queue, nonces = Queue(lease.requests), {each.nonce for each in unwanted}
    kept = [each for each in queue.requests if each.nonce not in nonces]
    if len(kept) == len(queue.requests):
        return None
    return attrs.evolve(lease, requests=queue.changed(kept).text)
