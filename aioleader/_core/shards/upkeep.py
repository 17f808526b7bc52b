"""A member's requests beyond its seat: lists, writes of the table, and fences (shards 5 and 6).

One is in flight at a time. None is repeated as it was: each is worked out afresh from the latest
sightings, and each write is conditional, so a late one does no harm.
"""

from math import inf
from typing import Any

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.lease.requests import RetrySchedule
from aioleader._core.lease.writes import released
from aioleader._core.record import Record
from aioleader._core.shards.claims import Claims
from aioleader._core.shards.messages import SeatFenced
from aioleader._core.shards.names import LeaseNames
from aioleader._core.shards.overview import Overview
from aioleader._core.shards.plan import replanned
from aioleader._core.shards.seats import Fate
from aioleader._core.shards.table import Entry, Table, table_text
from aioleader._core.store import Listing, Purpose
from aioleader._core.timing import Instant, Timing, backoff

TURNS_IN_A_PERIOD = 64
"""What any member could do is left to the one on the lowest seat. Each further one waits another
such share of the retry period, which is a few round trips, and then does whatever is left."""


@attrs.frozen
class OwnSeat:
    """This member, while it holds a term."""

    seat: int
    entry: Entry
    claims: Claims


class Upkeep:
    def __init__(
        self, names: LeaseNames, overview: Overview, timing: Timing, jitter: float
    ) -> None:
        self.retries = RetrySchedule(timing, jitter)
        self.wake_at = -inf
        self._names, self._overview, self._seats = names, overview, overview.seats
        self._turn = timing.retry_period / TURNS_IN_A_PERIOD
        self._longest_pause, self._jitter = timing.hedge_delay, jitter
        self._chores_since = inf  # Since when there has been a fence, a strike or a repair to do.
        self._setbacks = 0  # Writes in a row that met a conflict or an error.
        self._pause_until = -inf  # No write comes before this, after a setback.
        self._failed_write: m.Write | None = None  # Looked into once the pause is over.
        self._write_error: BackendError | None = None  # A list that works does not end it.
        self._routes: dict[str, m.Route] = {}

    def has_sent(self, request: m.Request) -> bool:
        return request.route is None or request.route is self._routes.get(request.route.lease)

    @property
    def error(self) -> BackendError | None:
        return self.retries.failures.error or self._write_error

    def on_answer(self, answer: m.Answered, now: float) -> bool:
        """Returns whether the answer is a list that shows the table and all the seats."""
        request, result = answer.request, answer.result
        if isinstance(result, Listing):
            # A seat that cannot be read may claim any shard, so it must not pass for absent.
            for name, why in result.unreadable.items():
                if name == self._names.table or self._names.seat_number(name) is not None:
                    result = BackendError(why, refused=True)
        if request.id == self.retries.request_id:
            if isinstance(result, BackendError):
                self.retries.on_failure(request, result, now, inf)
            else:
                self.retries.on_success(now)
                self.retries.reset_back_off()
        if isinstance(request, m.ListLeases) and isinstance(result, Listing):
            self._overview.see_listing(result, request.observations, now)
        elif isinstance(request, m.Write):
            self._on_written(request, result, now)
        return isinstance(result, Listing)

    def _on_written(self, write: m.Write, result: object, now: float) -> None:
        self._write_error = result if isinstance(result, BackendError) else None
        # A write that lands but leaves its own cause is a setback too, or we would spin. A webhook
        # may change the table, and after a restore our own token may be from the future.
        is_stored = isinstance(result, Record) and result.table == write.record.table
        if is_stored and not (write.record.table and self._overview.unreadable):
            self._setbacks = 0
            return
        self._setbacks, self._failed_write = self._setbacks + 1, write
        # Rule (shard 5): failed-table-writes-back-off
        pause = backoff(self._setbacks, self._turn / 4, self._longest_pause)
        self._pause_until = now + pause * (1 - self._jitter / 2)

    def act(self, own: OwnSeat | None, now: Instant, may_fence: bool = True) -> list[m.Action]:
        overview, retries = self._overview, self.retries
        if self._failed_write and now.time >= self._pause_until:
            self._doubt_unless_explained(self._failed_write)
        # After a failure, a list finds out when it is over.
        must_list = retries.failures.error or (own and own.claims.needs_list)
        list_at = -inf if must_list else overview.schedule_list(now.time)
        has_listed = overview.listed_at > -inf
        write_at = self._schedule_write(own, now.time, may_fence) if has_listed else inf
        if write_at > now.time:
            self._write_error = None
        write_at = max(write_at, self._pause_until)
        due_at = max(min(list_at, write_at), retries.due_at)
        self.wake_at = min(due_at, self._pause_until if self._failed_write else inf)
        if now.time < due_at:
            return []
        common: dict[str, Any] = {
            "id": retries.request_id,
            "fresh": retries.send(now.time),
            "purpose": Purpose.ACQUIRE,
            "useful_for": inf,
        }
        self.wake_at = retries.due_at
        if now.time >= list_at:
            after_claim = own.claims.version if own else 0
            common |= {"names": self._names.watched, "observations": overview.observations}
            return [m.ListLeases(after_claim=after_claim, **common)]
        if may_fence and (fence := self._due_fence(now.time)):
            self._chores_since = -inf  # Whoever fences also strikes, without waiting again.
            record = released(self._seats.held[fence.seat], now.wall)
            route = self._route_to(self._names.seat(fence.seat))
            return [m.Write(record=record, route=route, **common), fence]
        record = self._next_table(own, now.time)
        return [m.Write(record=record, route=self._route_to(self._names.table), **common)]

    def _route_to(self, lease: str) -> m.Route:
        return self._routes.setdefault(lease, m.Route(lease))

    def _doubt_unless_explained(self, write: m.Write) -> None:
        """The watch has mostly delivered the other write by now, which saves a list."""
        self._failed_write = None
        known = [self._overview.table_record, *self._seats.held.values()]
        condition = (write.record.uid, write.record.version)
        if any((record.uid, record.version) == condition for record in known):
            self._overview.doubt()

    def _schedule_write(self, own: OwnSeat | None, now: float, may_fence: bool) -> float:
        """Returns when to write. The first call that finds a chore starts the wait for our turn."""
        seats, overview = self._seats, self._overview
        # Rule (shard 6): silent-member-is-fenced
        due = list(seats.free_at.values()) if may_fence else []
        writable_at = overview.table_writable_at
        if now < writable_at:
            due.append(writable_at)
        else:
            if own and self._changes_own_entry(own.seat, own.entry, now):
                return -inf
            due += map(seats.struck_at, seats.gone)
            if overview.unreadable and overview.table:
                due.append(-inf)
        first = min(due, default=inf)
        if first > now:
            self._chores_since = inf
            return first
        self._chores_since = min(self._chores_since, now)
        if any(seats.views[seat].holder_has_died(now) for seat in seats.held):
            return -inf  # Only a few follow each member, so the lowest seat's may not know.
        ahead = sum(now < at for seat, at in seats.silent_at.items() if not own or seat < own.seat)
        return self._chores_since + ahead * self._turn

    def _changes_own_entry(self, seat: int, own: Entry, now: float) -> bool:
        entry = self._overview.members.get(seat)
        # A list may show our seat gone before its campaign knows. We would add and strike in turn.
        if entry == own or self._seats.fate(seat, own) is not Fate.PRESENT:
            return False
        if entry and entry.term == own.term:
            return True
        return not own.leaving and (entry is None or self._seats.struck_at(seat) <= now)

    def _due_fence(self, now: float) -> SeatFenced | None:
        """Shard 6: once a fence has landed, no late renewal of that member can."""
        seats = self._seats
        for seat, record in seats.held.items():
            if seats.free_at[seat] <= now:
                has_died = seats.views[seat].holder_has_died(now)
                return SeatFenced(seat, record.spec.holder or "", record.version, has_died)
        return None

    def _next_table(self, own: OwnSeat | None, now: float) -> Record:
        seats, overview = self._seats, self._overview
        members = {
            seat: each for seat, each in overview.members.items() if now < seats.struck_at(seat)
        }
        if own and self._changes_own_entry(own.seat, own.entry, now):
            members[own.seat] = own.entry
        table = overview.table or Table.empty(next(iter(members.values())).count)
        text = table_text(replanned(table, members))
        return attrs.evolve(overview.table_record, table=text)
