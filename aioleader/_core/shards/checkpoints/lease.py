"""The reads and writes of one checkpoint Lease, for loads, saves and write-backs.

Such a Lease is never held. The owner's first write puts its token there, as the *stamp*, and every
write is conditional. So no save of an earlier owner can land after the next owner has loaded. The
rules are 'shard 11', 'shard 12' and 'shard 15' in docs/protocol.md.
"""

from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, ContentRejectedError, LossReason
from aioleader._core.lease.interference import removed_saves
from aioleader._core.lease.retries import RetrySchedule
from aioleader._core.lease.saves import Saves
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.shards.checkpoints.carry_over import CarryOver
from aioleader._core.shards.checkpoints.copies import Copies
from aioleader._core.shards.checkpoints.metadata import has_label, stamp_of, with_metadata
from aioleader._core.shards.keys import Key
from aioleader._core.shards.messages import CheckFailed, CheckpointsPutBack, SchedulesCarriedOver
from aioleader._core.shards.names import LeaseNames, ShardOrKey
from aioleader._core.store import Purpose
from aioleader._core.timing import Timing

Call = m.Save | m.Load


def stores_a_value(call: Call) -> bool:
    """Whether `call` saves a value. A load or a removal needs no Lease to be created."""
    return isinstance(call, m.Save) and call.value is not None


@attrs.frozen
class Shared:
    """What all the checkpoint Leases of one member have in common."""

    names: LeaseNames
    count: int
    timing: Timing
    copies: Copies
    carry_over: CarryOver


class CheckpointLease:
    """The checkpoint Lease of one shard or key, as the owner with the fencing `token` uses it.

    With no token it serves no loads or saves, and can only write back lost values (`check`).
    """

    def __init__(self, unit: ShardOrKey, token: int | None, shared: Shared) -> None:
        self.unit, self.token = unit, token
        self.shard = unit.number_under(shared.count)
        """The shard whose owner uses this Lease, or `None` if the Lease is left from a time with
        another number of shards."""
        self.route = m.Route(shared.names.checkpoint_of(unit))
        self._shared, self._copies = shared, shared.copies
        self._is_stamped = self._is_checking = self._is_absent = False
        self._saves = Saves(shared.timing.retry_period)
        self._retries = RetrySchedule(shared.timing, jitter=(self.shard or 0) % 16 / 16)
        self._calls: dict[Call, None] = {}  # The unanswered loads and saves, in their order.
        self._record: Record | None = None  # What the next write builds on; `None` means read.
        self._write: Record | None = None  # In flight, or of unknown outcome.
        # The notice that schedules were carried over from another number of shards. It is sent once
        # our token is stored in the Lease.
        self._carried_over: SchedulesCarriedOver | None = None
        self._sent_at = self._failing_since = inf
        # The token is itself the version of a write, so a lower version reveals an etcd restore.
        # Safety rule (shard 11): token-counts-as-seen-version
        self._highest_version = token or 0
        self._actions: list[m.Action] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._calls) or self._is_checking

    @property
    def is_done(self) -> bool:
        """Whether this object can be dropped.

        The shard's owner keeps it while the Lease exists, so that the next save needs no read.
        """
        return not self.is_busy and (self.token is None or self._is_absent)

    def check(self, listed: Record | None) -> None:
        """Read the Lease, and write back any values that we remember and that it has lost.

        `listed` is this Lease as a list request has just shown it, which makes the read
        unnecessary. The shard's owner reads anyway, since the Lease may have a later owner's token.
        """
        if not self.is_busy:  # Else the next request shows what the Lease holds.
            self._record = None
            if listed and not self.token:
                self._build_on(listed)
        self._is_checking = True

    def start_from(self, record: Record | None, now: float) -> list[m.Action]:
        """Skip the first read, and go on as if it had returned `record`."""
        self._actions = []
        self._on_shown(record, now, was_written=False)
        return self._actions

    def take(self, event: m.Event, now: float) -> list[m.Action]:
        self._actions = []
        match event:
            case m.Save() | m.Load():
                self._calls[event] = None
                if self._is_stamped:
                    self._admit(event)
            case m.Answered(request, result) if request.id == self._retries.request_id:
                if isinstance(result, BackendError):
                    self._on_failure(request, result, now)
                elif error := removed_saves(request, result):
                    self._failing_since = -inf  # A webhook would remove the values from each try.
                    self._on_failure(request, error, now)
                else:
                    self._on_reply(request, result if isinstance(result, Record) else None, now)
            case m.Queued(request, waits):
                self._retries.on_queued(request, waits, now)
        return self._actions

    def _admit(self, call: Call) -> None:
        if isinstance(call, m.Load):
            self._answer([m.SaveAnswered(call, None)])
        else:
            self._answer(self._saves.add(call))

    def _answer(self, answers: list[m.SaveAnswered]) -> None:
        for each in answers:
            del self._calls[each.save]
        self._actions += answers

    def _on_failure(self, request: m.Request, error: BackendError, now: float) -> None:
        """Try again for a renew deadline, by when an outage would have ended this replica's term.
        After that the server is failing this one Lease, and the callers get the error."""
        self._retries.on_failure(request, error, now, inf)
        self._failing_since = min(self._failing_since, now)
        lasts = now >= self._failing_since + self._shared.timing.renew_deadline
        if lasts or isinstance(error, ContentRejectedError):
            self._saves.drop_all()
            self._answer([m.SaveAnswered(call, error) for call in self._calls])
            if self._is_checking:
                self._actions.append(CheckFailed(self.unit, error))
            self._retries.start_new_request(now)
            self._retries.back_off(now, inf)
            self._record, self._failing_since, self._is_checking = None, inf, False

    def _on_reply(self, request: m.Request, record: Record | None, now: float) -> None:
        """`record` is `None` for a read that found no Lease, and for a write's conflict."""
        self._retries.on_success(now)
        self._failing_since = inf
        if isinstance(request, m.Write) and record is None:
            self._record = None  # Read it, since an earlier attempt at this write may have landed.
        else:
            self._on_shown(record, now, was_written=isinstance(request, m.Write))

    def _on_shown(self, record: Record | None, now: float, *, was_written: bool) -> None:
        """Go on from what the Lease holds now: confirm the saves that it shows, and answer the
        calls that waited for our token to be stored in the Lease."""
        base, copies, unit = record or Record(), self._copies, self.unit
        self._highest_version = max(self._highest_version, base.version)
        if self.shard is not None and self._shows_a_later_owner(base):
            copies.forget(unit)  # We must not overwrite the later owner's saves.
            self._actions.append(m.EndUnits((self.shard,), LossReason.OVERWRITTEN, lost=True))
            return
        sent, self._write, were_missing = self._write, None, copies.missing(unit)
        copies.see(unit, record, self.token)
        is_missing = bool(copies.missing(unit))
        if sent and were_missing and not is_missing:
            is_latest = all(copy.is_own for copy in were_missing)
            self._actions.append(CheckpointsPutBack(unit, is_latest))
        # Checkpoint Leases are listed by their label, so a key's next owner would miss one that has
        # lost it.
        needs_write = (
            is_missing
            # Safety rule (shard 15): lost-label-is-put-back
            or (record is not None and not has_label(record))
        )
        # A write that landed ends the check whatever it shows, since a webhook may undo each one.
        if was_written or not needs_write:
            self._is_checking = False
        self._build_on(base)
        is_ours = self.token is not None and base.owner_token == self.token
        confirmed_by = record if is_ours else None
        self._answer(self._saves.on_write_finished(confirmed_by, now, now - self._sent_at))
        if sent and not (is_ours and base.saved == sent.saved):
            self._retries.back_off(now, inf)
        elif sent:
            self._retries.reset_back_off()
        # Safety rule (shard 11): load-waits-for-own-stamp
        if is_ours and not self._is_stamped:
            self._is_stamped = True
            self._actions += [self._carried_over] if self._carried_over else []
            for call in list(self._calls):
                self._admit(call)
        elif isinstance(unit, Key) and unit not in copies and not self._is_stamped:
            # A key gets no Lease until it has a value to store (rule 'shard 15' in
            # docs/protocol.md). A load need not write our token then to shut out an earlier owner,
            # since that owner would have had to create the Lease before it could save.
            self._is_absent = not any(map(stores_a_value, self._calls))
            if self._is_absent:
                self._answer([m.SaveAnswered(call, None) for call in self._calls])

    def _build_on(self, record: Record) -> None:
        """Make the next write conditional on `record`, with the latest values that we know."""
        self._record, self._saves.own = record, self._copies.saved(self.unit)

    def _shows_a_later_owner(self, record: Record) -> bool:
        if self.token is None:
            return False
        # Safety rule (shard 11): other-stamp-ends-term-after-etcd-restore
        if self._is_stamped and record.version < self._highest_version:
            # etcd was restored. Tokens went back too, so a later owner's may be the lower one.
            return (record.owner_token or 0) not in (0, self.token)
        # Safety rule (shard 11): higher-stamp-ends-term
        return stamp_of(record) > self.token

    @property
    def request_at(self) -> float:
        """When to send the next read or write. Only saves pause, to let other writers through."""
        is_saving = self._is_stamped and self._record and not (self._write or self._is_checking)
        return max(self._retries.due_at, self._saves.due_at if is_saving else -inf)

    def send(self, now: float) -> m.Request:
        # A read has the lowest priority, so that no renewal waits for a save.
        common = self._retries.attempt(now, Purpose.READ)
        if self._record is None:
            return m.Read(observations=0, route=self.route, **common)
        if self._write is None:
            self._write, self._sent_at = self._next_write(self._record, now), now
        return m.Write(record=self._write, route=self.route, **common)

    def _may_carry_saves(self, record: Record) -> bool:
        """Whether a write that builds on `record` may include new values.

        The write that creates a key's Lease may not, also after a deletion. It could arrive after
        the next owner has found no Lease, and so has written nothing that would make it conflict.
        """
        # Safety rule (shard 15): creating-write-carries-no-save
        return bool(record.uid) or not isinstance(self.unit, Key)

    def _next_write(self, record: Record, now: float) -> Record:
        # Saves are admitted only once the Lease has our token, so the first write has no new value.
        # Safety rule (shard 11): stamping-keeps-saved-values
        saved = self._saves.send(now) if self._may_carry_saves(record) else dict(self._saves.own)
        # If the number of shards has changed, the old shards' schedule records go into the same
        # write as our token. The token makes this Lease the latest, so a later write is too late.
        # Safety rule (shard 14): schedules-are-carried-over
        if self.token and not self._is_stamped and not isinstance(self.unit, Key):
            saved[Section.SCHEDULES], self._carried_over = self._shared.carry_over.records_for(
                self.unit, saved[Section.SCHEDULES]
            )
        # Writing lost values back never lowers the owner's token in the Lease, so that a later
        # owner's token still shuts out the earlier owners.
        stamp = self.token or max(stamp_of(record), self._copies.stamp(self.unit))
        return with_metadata(attrs.evolve(record, saved=saved, owner_token=stamp), self.unit)
