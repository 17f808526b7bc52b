"""What one process has seen of the table and the seats, and when it has to list them again.

The *table* is the Lease that assigns shards to replicas. A *seat* is a replica's own Lease, in
which it *claims* (reserves) its shards.
"""

from collections.abc import Mapping
from math import inf

from aioleader._core.lease.view import View
from aioleader._core.record import Record
from aioleader._core.shards.names import LeaseNames
from aioleader._core.shards.plan import follows_the_rules, replanned
from aioleader._core.shards.request_lease import RequestLease
from aioleader._core.shards.seats import Seats
from aioleader._core.shards.table import Entry, Table, Unreadable, format_of_newer, read_table
from aioleader._core.store import Listing
from aioleader._core.timing import Instant, Timing


class Overview:
    def __init__(self, names: LeaseNames, timing: Timing) -> None:
        self.seats = Seats(timing.lease_duration)
        self.request_lease = RequestLease(names.requests, timing)
        self.table: Table | None = None
        """The last readable assignment of shards to replicas. We keep following it if its Lease is
        deleted or garbled."""
        self.unreadable: Unreadable | None = None
        """Why `NAME.shards` has no usable assignment of shards, or `None` if it has one. A deleted
        Lease counts as garbled."""
        self.watch_is_live = True
        self.watch_has_versions = False
        """Whether the watch's last event came with the version of every watched Lease. Such an
        event can save us a list request."""
        self.listed_at = -inf
        self._table_view = View(timing.lease_duration)
        self._names, self._timing = names, timing
        self._must_list = True  # The watch may have missed a change.
        # Since when the shards that replicas reserve have differed from those assigned to them.
        self._disagree_since = inf
        self._newer_format = 0  # The format of `NAME.shards`, if it is too new for us to read.
        self._newer_since = inf

    @property
    def table_record(self) -> Record:
        """The Lease `NAME.shards` as we last saw it. Our next write is conditional on this."""
        return self._table_view.record or Record()

    @property
    def table_writable_at(self) -> float:
        """When we may write the table that assigns shards: at once, unless its format is newer.

        Such a table is replaced once no current member can read it, as after a rollback. But it may
        be the only trace of a member whose own Lease was deleted, and who still works. So we also
        leave it alone for a lease duration after we first saw it.
        """
        if self.unreadable is not Unreadable.NEWER:
            return -inf
        notes = (record.current_seat_note for record in self.seats.held.values())
        if any(note is None or note.table_format >= self._newer_format for note in notes):
            return inf
        # Safety rule (shard 5): newer-table-stays-for-a-duration
        return self._newer_since + self._timing.lease_duration

    @property
    def reset_ends_at(self) -> float:
        """When the wait ends after `NAME.shards` or a replica's own Lease was deleted or reset."""
        return max(self._table_view.reset_ends_at, self.seats.reset_ends_at)

    @property
    def members(self) -> Mapping[int, Entry]:
        return self.table.members if self.table else {}

    @property
    def observations(self) -> dict[str, int]:
        seats = {
            self._names.seat(seat): view.observations for seat, view in self.seats.views.items()
        }
        return seats | {
            self._names.table: self._table_view.observations,
            self._names.requests: self.request_lease.view.observations,
        }

    def see(
        self,
        name: str,
        record: Record | None,
        version: int,
        now: float,
        asked_after: int | None = None,
    ) -> None:
        """Take in a version of one of the watched Leases, unless we have seen a later one."""
        if name == self._names.requests:
            if self.request_lease.view.is_newer(version, asked_after):
                self.request_lease.see(record, version, now)
            return
        if name == self._names.table:
            if self._table_view.is_newer(version, asked_after):
                self._see_table(record, version, now)
            return
        seat = self._names.seat_number(name)
        if seat is not None and self.seats.view(seat).is_newer(version, asked_after):
            self.seats.see(seat, record, version, now)

    def _see_table(self, record: Record | None, version: int, now: float) -> None:
        last = self._table_view.see(record, version, now).before
        if record is None or record.table is None:
            self.unreadable = Unreadable.GARBLED
        elif last is None or last.table != record.table:
            table = read_table(record.table)
            if table is Unreadable.NEWER:
                self._newer_format = format_of_newer(record.table)
                self._newer_since = self._newer_since if self.unreadable is table else now
            if isinstance(table, Unreadable):
                self.unreadable = table
            elif follows_the_rules(table):
                self.table, self.unreadable = table, None
            else:
                self.unreadable = Unreadable.GARBLED
        # A member's token is a version of its own Lease from before it was added to the table. So
        # it cannot be above the table's version, unless the table was copied from another cluster
        # or etcd was restored. We remove such a member here, since its seat would never reach a
        # version that shows its term to be over.
        if self.table and version and any(each.token > version for each in self.members.values()):
            members = {seat: each for seat, each in self.members.items() if each.token <= version}
            self.table = replanned(self.table, members)
            self.unreadable = self.unreadable or Unreadable.GARBLED
        self.seats.see_members(self.members, now)

    def see_listing(self, listing: Listing, observations: Mapping[str, int], now: float) -> None:
        """Take in a list of the Leases. `observations` is `self.observations` as of sending it."""
        known = [self._names.seat(seat) for seat, view in self.seats.views.items() if view.record]
        for name in dict.fromkeys(
            [*listing.records, *known, self._names.table, self._names.requests]
        ):
            record = listing.records.get(name)
            version = record.version if record else listing.version
            self.see(name, record, version, now, observations.get(name, 0))
        self.seats.on_listed(listing.version, now)
        self.listed_at, self._must_list = now, False

    def see_versions(self, versions: Mapping[str, int], now: float) -> bool:
        """Whether the Leases and `versions` that the watch reports are exactly the ones we know.

        If so, a list would have shown nothing new. If not, we ask for one. For example, a replica's
        Lease may have been deleted between two of the watch's connections, and no event says so.
        """
        names = self._names
        views = {names.seat(seat): view for seat, view in self.seats.views.items()}
        views |= {names.table: self._table_view, names.requests: self.request_lease.view}
        known = {name: view.record.version for name, view in views.items() if view.record}
        shown = {
            name: version
            for name, version in versions.items()
            if name in views or names.seat_number(name) is not None
        }
        # Safety rule (shard 3): watch-replaces-list-only-if-all-versions-match
        if known != shown:
            self.list_now()
            return False
        # Safety rule (shard 6): watch-reveals-absent-seat-as-a-list-does
        self.seats.on_listed(max(shown.values(), default=0), now)
        return True

    def list_now(self) -> None:
        """Have the watched Leases listed again, because the watch may have missed a change."""
        self._must_list = True

    def on_own_seat_seen(self, seat: int, version: int) -> None:
        """Called when the campaign sees a new `version` of our seat (our own Lease).

        If we know of a higher version, etcd may have been restored. We list then, since only a list
        may lower the versions that we know.
        """
        if version < self.seats.view(seat).version:
            self.list_now()

    def schedule_list(self, now: float) -> float:
        """Return when to list the table (`NAME.shards`) and the seats (the replicas' own Leases).

        Usually that is never, since the watch delivers each change. But a watch can die unnoticed.
        So we list when a seat seems to have stopped renewing, and when the shards that the seats
        reserve have differed for a retry period from those that the table assigns. That period runs
        from the first call that finds a difference.
        """
        if self._must_list:
            return -inf
        timing, listed_at = self._timing, self.listed_at
        times = [at for at in self.seats.silent_at.values() if at > listed_at]
        if not self.watch_is_live:
            times.append(listed_at + timing.retry_period)
            # A live seat can seem to expire between two lists. List again before freeing it.
            times += [at for at in self.seats.free_at.values() if at > listed_at]
        # Rule (shard 10): no-list-at-rest
        if self._seats_match_table():
            self._disagree_since = inf
        else:
            self._disagree_since = min(self._disagree_since, now)
            agree_by = self._disagree_since + timing.retry_period
            times.append(max(agree_by, listed_at + timing.lease_duration / 2))
        return min(times, default=inf)

    def _seats_match_table(self) -> bool:
        """Whether each replica reserves exactly the shards assigned to it.

        If not, we may have missed a change.
        """
        if not self.table or self.unreadable:
            return False
        if self.table.masks == self.seats.masks:
            return True
        # A seat with no shards may be missing from the table for long, and a list would not help.
        return not any(mask for _, mask in self.table.masks.items() ^ self.seats.masks.items())

    def address_is_trusted(self, seat: int, record: Record, now: Instant) -> bool:
        """Whether the member that wrote `record` is still renewing that Lease. If not, its address
        may by now belong to another pod (rule 'follower 6' in docs/protocol.md)."""
        period, polling = self._timing.retry_period, not self.watch_is_live
        renewals = self.seats.views[seat].renewals
        return now.time < renewals.trusted_until(record, now, period, polling)
