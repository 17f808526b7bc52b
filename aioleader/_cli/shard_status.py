"""What the command line says of some shards: their members, and who has which shard."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache

import attrs

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.monitor import Update, updates_by_clock
from aioleader._cli.output import counted
from aioleader._core.record import Record
from aioleader._core.shards.names import MOST_SHARDS, LeaseKind, LeaseNames, split_lease_name
from aioleader._core.shards.table import Entry, Table, Unreadable, read_table
from aioleader._core.store import Listing

_read_table = lru_cache(maxsize=64)(read_table)  # A watch asks again at each renewal of each seat.


class TableState(StrEnum):
    OK = "ok"
    MISSING = "missing"
    GARBLED = "garbled"
    NEWER = "newer"


class MemberState(StrEnum):
    ACTIVE = "active"
    JOINING = "joining"
    STANDBY = "standby"
    LEAVING = "leaving"
    STUCK = "stuck"
    STALE = "stale"
    UNKNOWN = "unknown"


@attrs.frozen
class MemberStatus:
    seat: str
    """The name of its Lease."""
    record: Record
    lease: LeaseStatus
    state: MemberState
    count: int | None
    """The number of shards that it was given."""
    mask: int


@attrs.frozen
class ShardsStatus:
    """Unknown is `None`."""

    name: str
    table: TableState
    count: int | None
    members: Sequence[MemberStatus]
    unowned: int | None
    """As a mask."""

    @classmethod
    def by_clock(cls, name: str, listing: Listing) -> "ShardsStatus | None":
        """`None` if there are no such shards."""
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
        """Whatever is not as it is at rest."""
        states = Counter(each.state for each in self.members)
        del states[MemberState.ACTIVE]
        notes = [f"{count} {state}" for state, count in sorted(states.items())]
        return notes if self.table is TableState.OK else [*notes, f"table {self.table}"]

    @property
    def table_problem(self) -> str | None:
        table = f"the table, in the Lease {LeaseNames(self.name).table},"
        if self.table is TableState.NEWER:
            return f"{table} is from a newer aioleader: members of this release own no shard by it"
        if self.table is not TableState.OK:
            return f"{table} is {self.table}: a running member puts it back, and no work stops"
        return None


def shards_and_kind(name: str, record: Record | None) -> tuple[str, LeaseKind] | None:
    """The shards that wrote this Lease, and what for. Its name alone may be an election's."""
    split = split_lease_name(name)
    if split is None or record is None:
        return None
    marks = {
        LeaseKind.TABLE: record.table,
        LeaseKind.SEAT: record.seat_note,
        LeaseKind.CHECKPOINT: record.owner_token,
    }
    return None if marks[split[1]] is None else split


class ShardSplitter:
    """Tells the Leases of shards from the rest, and keeps the latest of each."""

    def __init__(self) -> None:
        self._leases: dict[str, dict[str, Update]] = {}  # By the shards' name, then by their own.

    def split(self, updates: Sequence[Update]) -> tuple[list[Update], dict[str, ShardsStatus]]:
        """The other Leases among `updates`, and the status of the shards that they touch."""
        others, touched = [], set()
        for update in updates:
            marked = shards_and_kind(update.name, update.record)
            if marked and marked[1] is not LeaseKind.CHECKPOINT:
                self._leases.setdefault(marked[0], {})
        for update in updates:
            # Beside one marked Lease, the name is enough: a hand may have unmarked the others.
            name, kind = split_lease_name(update.name) or ("", None)
            if name in self._leases and kind is not LeaseKind.CHECKPOINT:
                self._leases[name][update.name] = update
                touched.add(name)
            elif not shards_and_kind(update.name, update.record):
                others.append(update)
        return others, {name: _status(name, self._leases[name]) for name in sorted(touched)}


def _status(name: str, leases: Mapping[str, Update]) -> ShardsStatus:
    names = LeaseNames(name)
    seats = {
        number: (record, status)
        for lease, record, status in leases.values()
        if (number := names.seat_number(lease)) is not None and record and record.is_held
    }
    # As for the members, a seat that has gone unrenewed for its duration owns nothing.
    live = {seat: record for seat, (record, its) in seats.items() if its.state is LeaseState.HELD}
    notes = {seat: record.current_seat_note for seat, record in live.items()}
    claims = {seat: note.shards for seat, note in notes.items() if note}
    claims = {seat: claim for seat, claim in claims.items() if claim.count <= MOST_SHARDS}
    table_state, table = _table(leases[names.table].record if names.table in leases else None)
    count = table.count if table else _commonest(claim.count for claim in claims.values())
    everything = unowned = (1 << (count or 0)) - 1
    masks = (table or Table.empty(count or 0)).owned(claims)
    members = []
    for seat, (record, lease) in sorted(seats.items()):
        mask, own_count = masks.get(seat, 0) & everything, None
        unowned &= ~mask
        if seat not in live:
            state = MemberState.STALE
        elif seat not in claims:
            state = MemberState.UNKNOWN
        else:
            own_count = claims[seat].count
            state = _planned_state(table, seat, record, stands_by=own_count != count)
        members.append(MemberStatus(names.seat(seat), record, lease, state, own_count, mask))
    is_known = count and claims.keys() == live.keys()
    return ShardsStatus(name, table_state, count, members, unowned if is_known else None)


def _table(record: Record | None) -> tuple[TableState, Table | None]:
    if record is None:
        return TableState.MISSING, None
    table = _read_table(record.table or "")
    if isinstance(table, Table):
        return TableState.OK, table
    return TableState.NEWER if table is Unreadable.NEWER else TableState.GARBLED, None


def _commonest(counts: Iterable[int]) -> int | None:
    return next((count for count, _ in Counter(counts).most_common(1)), None)


def _planned_state(
    table: Table | None, seat: int, record: Record, *, stands_by: bool
) -> MemberState:
    entry: Entry | None = table.members.get(seat) if table else None
    if table and (entry is None or entry.term != record.term):
        return MemberState.JOINING
    if entry and entry.stuck:
        return MemberState.STUCK
    if entry and entry.leaving:
        return MemberState.LEAVING
    return MemberState.STANDBY if stands_by else MemberState.ACTIVE
