"""The requests for one shard's checkpoint Lease: loads, saves and write-backs (shards 11 and 12).

Such a Lease is never held. The owner's first write stamps its token there, and every write is
conditional. So no save of an earlier owner can land after the next has loaded.
"""

from math import inf
from typing import Any

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, LossReason
from aioleader._core.lease.interference import removed_saves
from aioleader._core.lease.requests import RetrySchedule
from aioleader._core.lease.saves import BAD_CONTENT, Saves
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.shards import messages as sm
from aioleader._core.shards.copies import Copies, stamp_of
from aioleader._core.shards.names import CHECKPOINT_LABEL, Shard
from aioleader._core.store import Purpose
from aioleader._core.timing import Timing


def with_checkpoint_label(record: Record) -> Record:
    """Every write sets the label, since a Lease that was replaced from a manifest may lack it."""
    metadata = record.source.get("metadata", {})
    labels = (metadata.get("labels") or {}) | {CHECKPOINT_LABEL: "true"}
    source = {**record.source, "metadata": metadata | {"labels": labels}}
    return attrs.evolve(record, source=source)


class CheckpointLease:
    """One Lease, as the owner with `token` uses it. With no token it can only `check`."""

    def __init__(
        self, shard: Shard, token: int | None, lease: str, copies: Copies, timing: Timing
    ) -> None:
        self.shard, self.token, self.route = shard, token, m.Route(lease)
        self.is_stamped = False
        self.is_checking = False
        self._copies, self._timing = copies, timing
        self._saves = Saves(timing.retry_period)
        self._retries = RetrySchedule(timing, jitter=shard.number % 16 / 16)
        self._calls: list[m.Save | m.Load] = []  # Those that have no answer yet.
        self._record: Record | None = None  # What the next write builds on; `None` means read.
        self._write: Record | None = None  # In flight, or of unknown outcome.
        self._sent_at = self._failing_since = inf
        self._lost = False
        # Safety rule (shard 11): token-counts-as-seen-version
        self._highest_version = token or 0  # A token is the version of a write.
        self._actions: list[m.Action] = []

    @property
    def is_busy(self) -> bool:
        return (bool(self._calls) or self.is_checking) and not self._lost

    def check(self, listed: Record | None) -> None:
        """Read the Lease, and write this process's copy back if the Lease lacks it.

        A record from a list that lacks it saves the read. An owner still reads, to look for rivals.
        """
        if not self.is_busy:  # Else the next request shows what the Lease holds.
            self._record = None
            if listed and not self.token:
                self._build_on(listed)
        self.is_checking = True

    def take(self, event: m.Event, now: float) -> list[m.Action]:
        self._actions = []
        match event:
            case m.Save() | m.Load():
                self._calls.append(event)
                if self.is_stamped:
                    self._admit(event)
            case m.Answered(request, result) if request.id == self._retries.request_id:
                if isinstance(result, BackendError):
                    self._on_failure(request, result, now)
                elif error := removed_saves(request, result):
                    self._failing_since = -inf  # Another try would only be removed again.
                    self._on_failure(request, error, now)
                else:
                    self._on_reply(request, result if isinstance(result, Record) else None, now)
            case m.Queued(request, waits):
                self._retries.on_queued(request, waits, now)
        return self._actions

    def _admit(self, call: m.Save | m.Load) -> None:
        if isinstance(call, m.Load):
            self._settle([m.SaveAnswered(call, None)])
        else:
            self._settle(self._saves.add(call))

    def _settle(self, outcomes: list[m.SaveAnswered]) -> None:
        for each in outcomes:
            self._calls.remove(each.save)
            self._actions.append(each)

    def _on_failure(self, request: m.Request, error: BackendError, now: float) -> None:
        """An outage is waited out, since it ends the seat's term if it lasts. But the server may
        fail this one Lease for good."""
        self._retries.on_failure(request, error, now, inf)
        self._failing_since = min(self._failing_since, now)
        lasts = now >= self._failing_since + self._timing.renew_deadline
        if lasts or error.status in BAD_CONTENT:
            self._saves.drop_all()
            self._settle([m.SaveAnswered(call, error) for call in self._calls])
            if self.is_checking:
                self._actions.append(sm.CheckFailed(self.shard, error))
            self._retries.start_new_request(now)
            self._retries.back_off(now, inf)
            self._record, self._failing_since, self.is_checking = None, inf, False

    def _on_reply(self, request: m.Request, record: Record | None, now: float) -> None:
        self._retries.on_success(now)
        self._failing_since = inf
        if isinstance(request, m.Write) and record is None:
            self._record = None  # The conflict may be with an earlier copy of that very write.
            return
        base = record or Record()
        self._highest_version = max(self._highest_version, base.version)
        if self._shows_a_rival(base):
            self._lost = True
            self._copies.pop(self.shard, None)  # It must not be written over the rival's saves.
            self._actions.append(
                m.EndUnits((self.shard.number,), LossReason.OVERWRITTEN, lost=True)
            )
            return
        sent, self._write, round_trip = self._write, None, now - self._sent_at
        copy = self._copies.get(self.shard)
        self._copies.see(self.shard, record, self.token)
        is_missing = self._copies.is_missing(self.shard)
        if sent and copy and copy.is_missing and not is_missing:
            self._actions.append(sm.CheckpointsPutBack(self.shard, is_latest=copy.is_own))
        # A write that landed ends the check whatever it shows, since a webhook may undo each one.
        if isinstance(request, m.Write) or not is_missing:
            self.is_checking = False
        self._build_on(base)
        is_ours = self.token is not None and base.owner_token == self.token
        self._settle(self._saves.on_write_finished(record if is_ours else None, now, round_trip))
        if sent and not (is_ours and base.saved == sent.saved):
            self._retries.back_off(now, inf)
        elif sent:
            self._retries.reset_back_off()
        # Safety rule (shard 11): load-waits-for-own-stamp
        if is_ours and not self.is_stamped:
            self.is_stamped = True
            for call in list(self._calls):
                self._admit(call)

    def _build_on(self, record: Record) -> None:
        """The next write is conditional on `record`, and carries the latest values that we know."""
        self._record = record
        self._saves.own = {**record.saved, Section.STATE: self._copies.saved(self.shard)}

    def _shows_a_rival(self, record: Record) -> bool:
        if self.token is None:
            return False
        # Safety rule (shard 11): other-stamp-ends-term-after-etcd-restore
        if self.is_stamped and record.version < self._highest_version:
            # etcd was restored. Tokens went back too, so a later owner's may be the lower one.
            return (record.owner_token or 0) not in (0, self.token)
        # Safety rule (shard 11): higher-stamp-ends-term
        return stamp_of(record) > self.token

    @property
    def request_at(self) -> float:
        is_saving = self.is_stamped and self._record and not (self._write or self.is_checking)
        return max(self._retries.due_at, self._saves.due_at if is_saving else -inf)

    def send(self, now: float) -> m.Request:
        common: dict[str, Any] = {
            "id": self._retries.request_id,
            "fresh": self._retries.send(now),
            "purpose": Purpose.READ,  # The lowest, so that no seat's renewal waits for a save.
            "useful_for": inf,
            "route": self.route,
        }
        if self._record is None:
            return m.Read(observations=0, **common)
        if self._write is None:
            # Safety rule (shard 11): stamping-keeps-saved-values
            saved, self._sent_at = self._saves.send(now), now
            # A write-back lowers no stamp. That of a later owner still shuts earlier ones out.
            stamp = self.token or max(stamp_of(self._record), self._copies.stamp(self.shard))
            record = attrs.evolve(self._record, saved=saved, owner_token=stamp)
            self._write = with_checkpoint_label(record)
        return m.Write(record=self._write, **common)
