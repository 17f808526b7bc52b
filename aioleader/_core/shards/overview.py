"""What one process has seen of the table and the seats, and when it has to look again."""

from collections.abc import Mapping
from math import inf

from aioleader._core.lease.view import View
from aioleader._core.record import Record
from aioleader._core.shards.names import LeaseNames
from aioleader._core.shards.plan import follows_the_rules, replanned
from aioleader._core.shards.seats import Seats
from aioleader._core.shards.table import Entry, Table, Unreadable, format_of_newer, read_table
from aioleader._core.store import Listing
from aioleader._core.timing import Instant, Timing


class Overview:
    def __init__(self, names: LeaseNames, timing: Timing) -> None:
        self.seats = Seats(timing.lease_duration)
        self.table: Table | None = None
        """Shard 5: the last one that could be read. Work goes on by it while the Lease has none."""
        self.unreadable: Unreadable | None = None
        """Why the Lease does not hold `table`. One that is gone counts as garbled."""
        self.watch_is_live = True
        self.listed_at = -inf
        self._table_view = View(timing.lease_duration)
        self._names, self._timing = names, timing
        self._in_doubt = True  # A request has shown, or may have caused, a change that we missed.
        self._unrest_since = inf  # Since when the seats and the table have disagreed.
        self._newer_format = 0  # Of the Lease's table, if that is newer than we can read.
        self._newer_since = inf

    @property
    def table_record(self) -> Record:
        """What a write of the table is conditional on."""
        return self._table_view.record or Record()

    @property
    def table_writable_at(self) -> float:
        """Shard 5: a table in a newer format is replaced once no seat's holder can read it.

        It may be the only trace of a member whose seat was deleted, and who still works. So it
        also stands for a lease duration from our first sight of it.
        """
        if self.unreadable is not Unreadable.NEWER:
            return -inf
        notes = (record.current_seat_note for record in self.seats.held.values())
        if any(note is None or note.table_format >= self._newer_format for note in notes):
            return inf
        # Safety rule (shard 5): newer-table-stands-for-a-duration
        return self._newer_since + self._timing.lease_duration

    @property
    def reset_ends_at(self) -> float:
        """A lease duration after the last deletion or reset of the table or a seat."""
        return max(self._table_view.reset_ends_at, self.seats.reset_ends_at)

    @property
    def members(self) -> Mapping[int, Entry]:
        return self.table.members if self.table else {}

    @property
    def observations(self) -> dict[str, int]:
        seats = {
            self._names.seat(seat): view.observations for seat, view in self.seats.views.items()
        }
        return seats | {self._names.table: self._table_view.observations}

    def see(
        self,
        name: str,
        record: Record | None,
        version: int,
        now: float,
        asked_after: int | None = None,
    ) -> None:
        """Follower 2 holds for each Lease; see `View.is_newer`."""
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
        # A token from the future comes from another store's history, as after a restore. No
        # sighting would ever show that member gone.
        if self.table and version and any(each.token > version for each in self.members.values()):
            members = {seat: each for seat, each in self.members.items() if each.token <= version}
            self.table = replanned(self.table, members)
            self.unreadable = self.unreadable or Unreadable.GARBLED
        self.seats.see_members(self.members, now)

    def see_listing(self, listing: Listing, sightings: Mapping[str, int], now: float) -> None:
        """`sightings` is what that property gave when the list was asked for."""
        known = [self._names.seat(seat) for seat, view in self.seats.views.items() if view.record]
        for name in dict.fromkeys([*listing.records, *known, self._names.table]):
            record = listing.records.get(name)
            version = record.version if record else listing.version
            self.see(name, record, version, now, sightings.get(name, 0))
        self.seats.on_listed(listing.version, now)
        self.listed_at, self._in_doubt = now, False

    def doubt(self) -> None:
        self._in_doubt = True

    def on_own_seat_seen(self, seat: int, version: int) -> None:
        """Shard 10: the seat's campaign has news. If that is older than what is known here, etcd
        may have been restored. Only a list can tell, as no other sighting may lower a version."""
        if version < self.seats.view(seat).version:
            self.doubt()

    def schedule_list(self, now: float) -> float:
        """Shard 10: returns when to list. At rest that is never, since the watch tells all.

        The first call that finds the seats and the table at odds starts the wait for them to agree.
        """
        if self._in_doubt:
            return -inf
        timing, listed_at = self._timing, self.listed_at
        times = [at for at in self.seats.silent_at.values() if at > listed_at]
        if not self.watch_is_live:
            times.append(listed_at + timing.retry_period)
            # A seat can seem to expire between two lists, and we would try to fence the living.
            times += [at for at in self.seats.free_at.values() if at > listed_at]
        # Rule (shard 10): no-list-at-rest
        if self._is_at_rest():
            self._unrest_since = inf
        else:
            self._unrest_since = min(self._unrest_since, now)
            agree_by = self._unrest_since + timing.retry_period
            times.append(max(agree_by, listed_at + timing.lease_duration / 2))
        return min(times, default=inf)

    def _is_at_rest(self) -> bool:
        """Whether each seat claims what the table gives it. If not, we may have missed a change."""
        if not self.table or self.unreadable:
            return False
        # A seat with no shards may be missing from the table for long, and no list would mend that.
        return not any(mask for _, mask in self.table.masks.items() ^ self.seats.masks.items())

    def address_is_trusted(self, seat: int, record: Record, now: Instant) -> bool:
        """Follower 6: whether the member that wrote `record` is still renewing that seat."""
        period, polling = self._timing.retry_period, not self.watch_is_live
        renewals = self.seats.views[seat].renewals
        return now.time < renewals.trusted_until(record, now, period, polling)
