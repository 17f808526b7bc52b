"""The Leases in which shards keep their checkpoints, one for each (shard 11).

Such a Lease is never held. The owner's first write stamps its token there, and every write is
conditional. So no save of an earlier owner can land after the next has loaded.
"""

from collections import OrderedDict
from math import inf
from typing import Any

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, LossReason
from aioleader._core.record import Record
from aioleader._core.requests import RetrySchedule
from aioleader._core.saved import Saved, Section
from aioleader._core.saves import REFUSALS, Saves
from aioleader._core.shards.masks import shards_in
from aioleader._core.shards.messages import (
    CheckpointSettled,
    CheckpointsLost,
    StartShards,
    StopShards,
)
from aioleader._core.shards.names import CHECKPOINT_LABEL, LeaseNames
from aioleader._core.store import Purpose
from aioleader._core.timing import Timing

MOST_AT_ONCE = 64
"""So many shards may have a request under way, and the rest wait their turn. In an outage, the
retries of thousands would stall the loop that also has to renew the seat."""

_ABSENT = Record(source={"metadata": {"labels": {CHECKPOINT_LABEL: "true"}}})


class AllCheckpoints:
    """Those of all the shards that run under one term of a seat."""

    def __init__(self, names: LeaseNames, count: int, timing: Timing) -> None:
        self._names, self._count, self._timing = names, count, timing
        self._tokens: dict[int, int] = {}
        self._by_shard: dict[int, CheckpointLease] = {}  # Made on first use.
        self._by_route: dict[m.Route | None, CheckpointLease] = {}
        # Ordered sets, of those with calls to answer.
        self._active: dict[CheckpointLease, None] = {}
        self._queue: OrderedDict[CheckpointLease, None] = OrderedDict()

    def saved(self, shard: int) -> Saved:
        return self._by_shard[shard].saved if shard in self._by_shard else Saved()

    def on_started(self, started: StartShards) -> None:
        self._tokens |= dict.fromkeys(shards_in(started.mask), started.token)

    def on_ended(self, mask: int) -> None:
        for shard in shards_in(mask):
            self._tokens.pop(shard, None)
            if lease := self._by_shard.pop(shard, None):
                del self._by_route[lease.route]
                self._active.pop(lease, None)
                self._queue.pop(lease, None)

    def use(self, shard: int, call: m.Save | m.Load, now: float) -> list[m.Action]:
        if shard not in self._by_shard and shard in self._tokens:
            name = self._names.checkpoint(shard, self._count)
            new = CheckpointLease(shard, self._tokens[shard], name, self._timing)
            self._by_shard[shard] = self._by_route[new.route] = new
        return self._tell(self._by_shard.get(shard), call, now)

    def route(self, event: m.Answered | m.Queued | m.Leaving, now: float) -> list[m.Action]:
        return self._tell(self._by_route.get(event.request.route), event, now)

    def _tell(
        self, lease: "CheckpointLease | None", event: m.Event | m.Load, now: float
    ) -> list[m.Action]:
        if lease is None:
            return []
        actions = lease.take(event, now)
        # An answer ends its turn, or shards that never stop saving would keep the others waiting.
        is_answered = any(isinstance(action, CheckpointSettled) for action in actions)
        if not lease.is_busy or (is_answered and isinstance(event, m.Answered)):
            self._active.pop(lease, None)
        if lease.is_busy and lease not in self._active:
            self._queue[lease] = None
        return actions

    def send(self, now: float) -> list[m.Request]:
        while self._queue and len(self._active) < MOST_AT_ONCE:
            self._active[self._queue.popitem(last=False)[0]] = None
        return [lease.send(now) for lease in self._active if now >= lease.request_at]

    @property
    def wake_at(self) -> float:
        return min((lease.request_at for lease in self._active), default=inf)


class CheckpointLease:
    """That of one shard, as one owner uses it."""

    def __init__(self, shard: int, token: int, lease: str, timing: Timing) -> None:
        self._shard, self.route = shard, m.Route(lease)
        self._token, self._timing = token, timing
        self._saves = Saves(timing.retry_period)
        self._retries = RetrySchedule(timing, jitter=shard % 16 / 16)
        self._calls: list[m.Save | m.Load] = []  # Those that have no answer yet.
        self._record: Record | None = None  # What the next write builds on; `None` means read.
        self._write: Record | None = None  # In flight, or of unknown outcome.
        self._sent_at = self._failing_since = inf
        self._stamped = self._lost = False
        self._highest_version = token  # A token is the version of a write.
        self._actions: list[m.Action] = []

    @property
    def saved(self) -> Saved:
        return self._saves.own[Section.STATE]

    @property
    def is_busy(self) -> bool:
        return bool(self._calls) and not self._lost

    def take(self, event: m.Event | m.Load, now: float) -> list[m.Action]:
        self._actions = []
        match event:
            case m.Save() | m.Load():
                self._calls.append(event)
                if self._stamped:
                    self._admit(event)
            case m.Answered(request, result) if request.id == self._retries.request_id:
                if isinstance(result, BackendError):
                    self._on_failure(request, result, now)
                else:
                    self._on_reply(request, result if isinstance(result, Record) else None, now)
            case m.Queued(request, waits):
                self._retries.on_queued(request, waits, now)
        return self._actions

    def _admit(self, call: m.Save | m.Load) -> None:
        if isinstance(call, m.Load):
            self._settle([m.SaveSettled(call, None)])
        else:
            self._settle(self._saves.add(call))

    def _settle(self, outcomes: list[m.SaveSettled]) -> None:
        for each in outcomes:
            self._calls.remove(each.save)
            self._actions.append(CheckpointSettled(self._shard, each.save, each.error))

    def _on_failure(self, request: m.Request, error: BackendError, now: float) -> None:
        """An outage is waited out, since it ends the seat's term if it lasts. But the server may
        fail this one Lease for good."""
        self._retries.on_failure(request, error, now, inf)
        self._failing_since = min(self._failing_since, now)
        lasts = now >= self._failing_since + self._timing.renew_deadline
        if lasts or error.status in REFUSALS:
            self._saves.drop_all()
            self._settle([m.SaveSettled(call, error) for call in self._calls])
            self._retries.start_new_request(now)
            self._retries.back_off(now, inf)
            self._record, self._failing_since = None, inf

    def _on_reply(self, request: m.Request, record: Record | None, now: float) -> None:
        self._retries.on_success(now)
        self._failing_since = inf
        if isinstance(request, m.Write) and record is None:
            self._record = None  # The conflict may be with an earlier copy of that very write.
            return
        base = self._record = record or _ABSENT
        self._highest_version = max(self._highest_version, base.version)
        if self._shows_a_rival(base):
            self._lost = True
            self._actions.append(StopShards(1 << self._shard, LossReason.OVERWRITTEN, lost=True))
            return
        if self._saves.see(record, ours=self._stamped):
            self._actions.append(CheckpointsLost(self._shard))
        is_ours, sent, self._write = base.owner_token == self._token, self._write, None
        round_trip = now - self._sent_at
        self._settle(self._saves.on_write_settled(record if is_ours else None, now, round_trip))
        if sent and not (is_ours and base.saved == sent.saved):
            self._retries.back_off(now, inf)
        elif sent:
            self._retries.reset_back_off()
        if is_ours and not self._stamped:
            self._stamped = True
            for call in list(self._calls):
                self._admit(call)

    def _shows_a_rival(self, record: Record) -> bool:
        stamp = record.owner_token or 0
        if self._stamped and record.version < self._highest_version:
            # etcd was restored. Tokens went back too, so a later owner's may be the lower one.
            return stamp not in (0, self._token)
        # A stamp above the Lease's own version comes from another store's history, and is void.
        return self._token < stamp <= record.version

    @property
    def request_at(self) -> float:
        is_under_way = self._write or self._record is None or not self._stamped
        return max(self._retries.due_at, -inf if is_under_way else self._saves.due_at)

    def send(self, now: float) -> m.Request:
        common: dict[str, Any] = {
            "id": self._retries.request_id,
            "fresh": self._retries.send(now),
            "purpose": Purpose.READ,  # The lowest, so that no seat's renewal waits for a save.
            "useful_for": inf,
            "route": self.route,
        }
        if self._record is None:
            return m.Read(sightings=0, **common)
        if self._write is None:
            saved, self._sent_at = self._saves.send(now), now
            self._write = attrs.evolve(self._record, saved=saved, owner_token=self._token)
        return m.Write(record=self._write, **common)
