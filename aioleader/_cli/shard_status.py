"""Finds the Leases that belong to sets of shards, and describes the status of each set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import lru_cache

import attrs

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.monitor import Update, updates_by_clock
from aioleader._cli.output import counted
from aioleader._core.record import FailingUnits, Record
from aioleader._core.shards.names import LeaseKind, LeaseNames, split_lease_name
from aioleader._core.shards.status import MemberState, status_of
from aioleader._core.shards.table import Table, Unreadable, read_table
from aioleader._core.store import Listing

# `status --watch` parses the assignment of shards again whenever any replica renews.
_read_table = lru_cache(maxsize=64)(read_table)


class TableState(StrEnum):
    OK = "ok"
    MISSING = "missing"
    GARBLED = "garbled"
    NEWER = "newer"


@attrs.frozen
class MemberStatus:
    seat: str
    """The name of the replica's own Lease."""
    record: Record
    lease: LeaseStatus
    state: MemberState
    count: int | None
    """The number of shards that the replica is configured for."""
    mask: int

    @property
    def failing(self) -> FailingUnits | None:
        note = self.record.current_seat_note
        return note.failing if note and self.state is not MemberState.STALE else None


@attrs.frozen
class ShardsStatus:
    """The status of one set of shards. A field is `None` if the Leases do not show its value."""

    name: str
    table: TableState
    count: int | None
    members: Sequence[MemberStatus]
    unowned: int | None
    """A bit mask of the shards that have no owner."""

    @classmethod
    def by_clock(cls, name: str, listing: Listing) -> "ShardsStatus | None":
        """The status of the set of shards `name`, or `None` if `listing` has no such set. Whether a
        replica is stale is judged by comparing its last renewal with this machine's clock."""
        _, found = ShardSplitter().split(updates_by_clock(listing))
        return found.get(name)

    @property
    def summary(self) -> str:
        parts = [counted(self.count, "shard")] if self.count else []
        parts.append(counted(len(self.members), "member"))
        if self.unowned is not None:
            parts.append(f"{self.unowned.bit_count() or 'none'} without an owner")
        return ", ".join(parts)

    @property
    def notes(self) -> list[str]:
        """Short notes on whatever is unusual, such as "1 leaving"."""
        states = Counter(each.state for each in self.members)
        del states[MemberState.ACTIVE]
        notes = [f"{count} {state}" for state, count in sorted(states.items())]
        if failing := sum(each.failing.count for each in self.members if each.failing):
            notes.append(f"{failing} failing")
        return notes if self.table is TableState.OK else [*notes, f"table {self.table}"]

    @property
    def table_problem(self) -> str | None:
        table = f"the table that assigns shards, in the Lease {LeaseNames(self.name).table},"
        if self.table is TableState.NEWER:
            return f"{table} is from a newer aioleader: replicas of this version cannot use it"
        if self.table is not TableState.OK:
            return f"{table} is {self.table}: a running replica puts it back, and no work stops"
        return None


def shards_and_kind(name: str, record: Record | None) -> tuple[str, LeaseKind] | None:
    """If this Lease belongs to a set of shards, return the set's name and the kind of Lease.

    The Lease's name is not enough to tell, since an election may have a name of the same form.
    """
    split = split_lease_name(name)
    if split is None or record is None:
        return None
    annotations = {
        LeaseKind.TABLE: record.table,
        LeaseKind.SEAT: record.seat_note,
        LeaseKind.CHECKPOINT: record.owner_token,
        LeaseKind.REQUESTS: record.requests,
    }
    return None if annotations[split[1]] is None else split


class ShardSplitter:
    """Separates the Leases of shards from the rest, and keeps the latest version of each."""

    def __init__(self) -> None:
        # The latest update of each Lease, by the name of its set of shards and then by its own.
        self._leases: dict[str, dict[str, Update]] = {}

    def split(self, updates: Sequence[Update]) -> tuple[list[Update], dict[str, ShardsStatus]]:
        """Return the updates that belong to no set of shards, and each updated set's status."""
        others, touched = [], set()
        for update in updates:
            found = shards_and_kind(update.name, update.record)
            if found and found[1] is not LeaseKind.CHECKPOINT:
                self._leases.setdefault(found[0], {})
        for update in updates:
            # Once one Lease has shown that a set of shards exists, recognize the set's other Leases
            # by name alone, since an outside edit may have removed their annotations.
            name, kind = split_lease_name(update.name) or ("", None)
            if name in self._leases and kind is not LeaseKind.CHECKPOINT:
                self._leases[name][update.name] = update
                touched.add(name)
            elif not shards_and_kind(update.name, update.record):
                others.append(update)
        return others, {name: _status(name, self._leases[name]) for name in sorted(touched)}


def _status(name: str, leases: Mapping[str, Update]) -> ShardsStatus:
    names = LeaseNames(name)
    held = {
        number: record
        for lease, record, _ in leases.values()
        if (number := names.seat_number(lease)) is not None and record and record.is_held
    }
    judged = {seat: leases[names.seat(seat)].status for seat in held}
    stale = [seat for seat in held if judged[seat].state is not LeaseState.HELD]
    table_state, table = _table(leases[names.table].record if names.table in leases else None)
    status = status_of(table, held, stale)
    members = [
        MemberStatus(
            names.seat(each.number),
            each.record,
            judged[each.number],
            each.state,
            each.count,
            each.mask,
        )
        for each in status.seats
    ]
    is_known = status.count and all(each.state is not MemberState.UNKNOWN for each in members)
    return ShardsStatus(
        name, table_state, status.count, members, status.unowned if is_known else None
    )


def _table(record: Record | None) -> tuple[TableState, Table | None]:
    if record is None:
        return TableState.MISSING, None
    table = _read_table(record.table or "")
    if isinstance(table, Table):
        return TableState.OK, table
    return TableState.NEWER if table is Unreadable.NEWER else TableState.GARBLED, None
