"""How a member lists the Leases, writes the table, and *fences* other members.

The *table* is the Lease that assigns shards to replicas, and a *seat* is a replica's own Lease. The
rules are 'shard 5' and 'shard 6' in docs/protocol.md.

To fence a member that is dead or silent is to release its seat with a conditional write. No late
renewal of that member can land afterwards, so its shards are free.

One request to the backend is in flight at a time. Each is worked out afresh from what we have last
seen, and each write is conditional, so one that arrives late does no harm.
"""

from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.lease.retries import RetrySchedule
from aioleader._core.lease.writes import released
from aioleader._core.record import Record
from aioleader._core.shards.claims import Claims
from aioleader._core.shards.messages import SeatFenced
from aioleader._core.shards.names import LeaseNames
from aioleader._core.shards.newcomers import Newcomers
from aioleader._core.shards.overview import Overview
from aioleader._core.shards.plan import replanned
from aioleader._core.shards.seats import Fate
from aioleader._core.shards.table import Entry, Table, table_text
from aioleader._core.store import Listing, Purpose
from aioleader._core.timing import Instant, Timing, backoff

DELAYS_IN_A_PERIOD = 64
"""Any member may release a dead member's Lease, or repair the table that assigns shards. So that
they do not all write at once, each waits 1/64 of a retry period, which is a few round trips, for
each live member with a lower seat number."""


@attrs.frozen
class OwnSeat:
    """What `Upkeep` needs to know of this member, while it holds a seat."""

    seat: int
    entry: Entry
    claims: Claims


class Upkeep:
    def __init__(
        self,
        names: LeaseNames,
        overview: Overview,
        newcomers: Newcomers,
        timing: Timing,
        jitter: float,
    ) -> None:
        self.retries = RetrySchedule(timing, jitter)
        self.wake_at = -inf
        self._names, self._overview, self._seats = names, overview, overview.seats
        self._newcomers = newcomers
        self._wait_for_event = timing.retry_period / 8
        self._claim = (0, -inf)  # Version and time of our last write that reserved more shards.
        # Since when our entry in `NAME.shards` has been up to date except for its flag `settled`.
        self._settled_since = inf
        self._delay_per_seat = timing.retry_period / DELAYS_IN_A_PERIOD
        self._longest_pause, self._jitter = timing.hedge_delay, jitter
        # Since when a repair of `NAME.shards`, or the release of a dead replica's Lease, has been
        # due.
        self._repair_due_since = inf
        self._failed_writes = 0  # How many writes in a row met a conflict or an error.
        self._pause_until = -inf  # The end of the back-off after a failed write.
        self._failed_write: m.Write | None = None  # See `_list_unless_explained`.
        # Our last write's error. It is kept even if a list request then succeeds.
        self._write_error: BackendError | None = None
        self._routes: dict[str, m.Route] = {}

    def has_sent(self, request: m.Request) -> bool:
        return request.route is None or request.route is self._routes.get(request.route.lease)

    @property
    def error(self) -> BackendError | None:
        return self.retries.failures.error or self._write_error

    def on_answer(self, answer: m.Answered, now: float) -> bool:
        """Take in the backend's answer to one of our lists or writes.

        Returns whether it is a list in which `NAME.shards` and all replicas' Leases were readable.
        """
        request, result = answer.request, answer.result
        if isinstance(result, Listing):
            # A replica's Lease that cannot be read may reserve any shard, so it must not be treated
            # as absent.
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
        # A write counts as failed if the table that assigns shards is still wrong after it.
        # Otherwise we would write again without a pause. That can happen: a webhook may alter each
        # table that we write, and after an etcd restore our own token may be too high for the table
        # to be valid.
        is_stored = isinstance(result, Record) and result.table == write.record.table
        if is_stored and not (write.record.table and self._overview.unreadable):
            self._failed_writes = 0
            return
        self._failed_writes, self._failed_write = self._failed_writes + 1, write
        # Rule (shard 5): failed-table-writes-back-off
        pause = backoff(self._failed_writes, self._delay_per_seat / 4, self._longest_pause)
        self._pause_until = now + pause * (1 - self._jitter / 2)

    def act(self, own: OwnSeat | None, now: Instant, may_fence: bool = True) -> list[m.Action]:
        """Send the next request to the backend, if one is due.

        A list goes first. Next comes a fence, which releases the Lease of a dead or silent member,
        and last a write of the table that assigns shards.
        """
        overview, retries = self._overview, self.retries
        if self._failed_write and now.time >= self._pause_until:
            self._list_unless_explained(self._failed_write)
        # While requests fail we keep listing, to find out when the store works again.
        list_at = -inf if retries.failures.error else overview.schedule_list(now.time)
        if own and own.claims.needs_list:
            list_at = min(list_at, self._schedule_list_after(own.claims.version, now.time))
        has_listed = overview.listed_at > -inf
        write_at = self._schedule_write(own, now.time, may_fence) if has_listed else inf
        if write_at > now.time:
            self._write_error = None
        write_at = max(write_at, self._pause_until)
        due_at = max(min(list_at, write_at), retries.due_at)
        self.wake_at = min(due_at, self._pause_until if self._failed_write else inf)
        if now.time < due_at:
            return []
        common = retries.attempt(now.time, Purpose.ACQUIRE)
        self.wake_at = retries.due_at
        if now.time >= list_at:
            after_claim = own.claims.version if own else 0
            common |= {"names": self._names.watched, "observations": overview.observations}
            return [m.ListLeases(after_claim=after_claim, **common)]
        if may_fence and (fence := self._due_fence(now.time)):
            self._repair_due_since = -inf  # We then update the table without another delay.
            record = released(self._seats.held[fence.seat], now.wall)
            route = self._route_to(self._names.seat(fence.seat))
            return [m.Write(record=record, route=route, **common), fence]
        record = self._next_table(own, now.time)
        return [m.Write(record=record, route=self._route_to(self._names.table), **common)]

    def _schedule_list_after(self, claim_version: int, now: float) -> float:
        """When to list the Leases after our write that reserved more shards.

        Rule 'shard 3' in docs/protocol.md requires that list before the shards start. If the
        watch's event for our write can replace the list, we wait for the event, but briefly: it may
        never come.
        """
        if self._claim[0] != claim_version:
            self._claim = (claim_version, now)
        return self._claim[1] + self._wait_for_event if self._overview.watch_has_versions else -inf

    def _route_to(self, lease: str) -> m.Route:
        return self._routes.setdefault(lease, m.Route(lease))

    def _list_unless_explained(self, write: m.Write) -> None:
        """Our write met a conflict, so someone else has changed that Lease. If the watch has not
        delivered that change by now, the watch may be dead, and we list."""
        self._failed_write = None
        known = [self._overview.table_record, *self._seats.held.values()]
        condition = (write.record.uid, write.record.version)
        if any((record.uid, record.version) == condition for record in known):
            self._overview.list_now()

    def _schedule_write(self, own: OwnSeat | None, now: float, may_fence: bool) -> float:
        """Return when to write the table of shards, or to release a dead or silent member's Lease.

        If any member could make the write, those with lower seat numbers get a head start, counted
        from the first call that finds it due. A change to our own entry gives them none.
        """
        seats, overview = self._seats, self._overview
        # Rule (shard 6): silent-member-is-fenced
        due = list(seats.free_at.values()) if may_fence else []
        writable_at, own_at = overview.table_writable_at, inf
        if now < writable_at:
            due.append(writable_at)
        else:
            own_at = self._schedule_own_entry(own.seat, own.entry, now) if own else inf
            if own_at <= now:
                return -inf
            due += map(seats.removable_at, seats.gone)
            if overview.unreadable and overview.table:
                due.append(-inf)
        first = min(due, default=inf)
        if first > now:
            self._repair_due_since = inf
            return min(first, own_at)
        self._repair_due_since = min(self._repair_due_since, now)
        if any(seats.views[seat].holder_has_died(now) for seat in seats.held):
            return -inf  # Do not wait for lower seats: they may lack the proof of this death.
        ahead = sum(now < at for seat, at in seats.silent_at.items() if not own or seat < own.seat)
        return min(self._repair_due_since + ahead * self._delay_per_seat, own_at)

    def _schedule_own_entry(self, seat: int, own: Entry, now: float) -> float:
        """Return when to add or update our entry in the table that assigns shards.

        Members that started together reach the end of their `settle` time together, and each has to
        record that. It moves no shard if the split is even already, so they then write one after
        another, in the order of their seats.
        """
        table, since = self._overview.table, self._settled_since
        self._settled_since = inf
        if not self._changes_own_entry(seat, own, now):
            return inf
        entry = self._overview.members.get(seat)
        if not (table and entry and entry.term == own.term):
            return self._newcomers.join_at(seat, now)
        if (
            attrs.evolve(entry, token=own.token, settled=True) == own
            and max(table.loads.values()) < table.loads[seat] + 2
        ):
            self._settled_since = min(since, now)
            return self._settled_since + seat * 4 * self._delay_per_seat
        return -inf

    def _changes_own_entry(self, seat: int, own: Entry, now: float) -> bool:
        """Whether our entry in the table that assigns shards has to be added or updated."""
        entry = self._overview.members.get(seat)
        # A list may show that our seat is lost before its campaign knows. Writing our entry then
        # would add it to the table and remove it again, over and over.
        if entry == own or self._seats.fate(seat, own) is not Fate.PRESENT:
            return False
        if entry and entry.term == own.term:
            # If another newcomer added us, the token is the version of our seat that it had seen.
            return attrs.evolve(entry, token=own.token) != own
        return not own.leaving and (entry is None or self._seats.removable_at(seat) <= now)

    def _due_fence(self, now: float) -> SeatFenced | None:
        """Find a replica's Lease to release, because it has expired or its holder is proven dead.

        Returns the notice that reports the release, or `None` if there is no such Lease.
        """
        seats = self._seats
        for seat, record in seats.held.items():
            if seats.free_at[seat] <= now:
                has_died = seats.views[seat].holder_has_died(now)
                return SeatFenced(seat, record.spec.holder or "", record.version, has_died)
        return None

    def _next_table(self, own: OwnSeat | None, now: float) -> Record:
        seats, overview = self._seats, self._overview
        members = {
            seat: each for seat, each in overview.members.items() if now < seats.removable_at(seat)
        }
        if own and self._changes_own_entry(own.seat, own.entry, now):
            if own.seat not in members:
                members |= self._newcomers.entries(own.seat, own.entry, now)
            members[own.seat] = own.entry
        table = overview.table or Table.empty(next(iter(members.values())).count)
        text = table_text(replanned(table, members))
        return attrs.evolve(overview.table_record, table=text)
