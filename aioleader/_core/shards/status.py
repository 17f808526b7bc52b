"""Who owns which shard, as the table and the seats show it.

The reports, the routes, the metrics and `aioleader status` all go by this one model. The *table* is
the Lease that assigns shards to replicas, and a *seat* is a replica's own Lease. The model is for
display and for routing: whether a shard may start is decided in `claims.py` and `seats.py`.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from enum import StrEnum

import attrs

from aioleader._core.record import Record, ShardSet
from aioleader._core.shards.masks import ALL
from aioleader._core.shards.names import MOST_SHARDS
from aioleader._core.shards.table import Table


class MemberState(StrEnum):
    ACTIVE = "active"
    JOINING = "joining"
    """The replica holds its own Lease, but is not yet in the table that assigns shards."""
    STANDBY = "standby"
    """It is configured for a different number of shards than the one in use."""
    LEAVING = "leaving"
    STUCK = "stuck"
    """The work of a shard that it has to give up has outlasted the shutdown grace."""
    STALE = "stale"
    """It has not renewed its own Lease for a lease duration."""
    UNKNOWN = "unknown"
    """Its own Lease does not say which shards it reserves."""


@attrs.frozen
class SeatStatus:
    number: int
    record: Record
    state: MemberState
    count: int | None = None
    """The number of shards that the replica is configured for. It is `None` if the replica's Lease
    has expired or does not say."""
    mask: int = 0
    """The shards that it owns."""


@attrs.frozen
class Status:
    count: int | None
    """The number of shards in use, or `None` if no Lease says it."""
    seats: tuple[SeatStatus, ...]
    """The replicas' own Leases (seats) that are held, in the order of their numbers."""
    unowned: int
    """The mask of the shards that no replica is known to own."""

    def owner(self, shard: int) -> SeatStatus | None:
        return next((seat for seat in self.seats if seat.mask >> shard & 1), None)

    @property
    def members(self) -> dict[str, int]:
        """How many shards each live member owns, by its identity."""
        owned = Counter[str]()
        for seat in self.seats:
            if seat.count:
                owned[seat.record.spec.holder or ""] += seat.mask.bit_count()
        return dict(owned)


def status_of(
    table: Table | None,
    held: Mapping[int, Record],
    stale: Collection[int],
    at_most: Mapping[int, int] | None = None,
) -> Status:
    """Work out who owns each shard, from the assignment in `table` and the `held` seats.

    A seat is a replica's own Lease. The caller judges which seats are `stale`, since a member and
    the command line have different clocks to go by. `at_most` has a mask for each seat that the
    caller knows to run fewer shards than it reserves.
    """
    notes = {seat: record.current_seat_note for seat, record in held.items() if seat not in stale}
    claims = {
        seat: note.shards
        for seat, note in notes.items()
        if note and note.shards.count <= MOST_SHARDS
    }
    counts = Counter(claim.count for claim in claims.values())
    count = table.count if table else max(counts, key=counts.__getitem__, default=0)
    masks = owned_by_seat(table or Table.empty(count), claims)
    seats, unowned = [], (1 << count) - 1
    for seat, record in sorted(held.items()):
        if claim := claims.get(seat):
            mask = masks[seat] & (at_most or {}).get(seat, ALL) & ((1 << count) - 1)
            state = _state_in(table, seat, record, stands_by=claim.count != count)
            seats.append(SeatStatus(seat, record, state, claim.count, mask))
            unowned &= ~mask
        else:
            state = MemberState.STALE if seat in stale else MemberState.UNKNOWN
            seats.append(SeatStatus(seat, record, state))
    return Status(count or None, tuple(seats), unowned)


def owned_by_seat(table: Table, claims: Mapping[int, ShardSet]) -> dict[int, int]:
    """The mask of the shards that each replica owns, by the number of its seat (its own Lease).

    `table` says where each shard should go, and `claims` which shards each replica reserves. A
    shard that is moving is reserved by both its old and its new owner. It counts as the old owner's
    until that replica stops reserving it.
    """
    masks = {seat: each.mask for seat, each in claims.items() if each.count == table.count}
    if any(each.mask for seat, each in claims.items() if seat not in masks):
        # The number of shards has changed, and none starts until the old shards' work has ended.
        return dict.fromkeys(claims, 0)
    moving = 0
    for seat, mask in masks.items():
        moving |= mask & ~table.masks.get(seat, 0)
    return {seat: masks.get(seat, 0) & ~(moving & table.masks.get(seat, 0)) for seat in claims}


def _state_in(table: Table | None, seat: int, record: Record, *, stands_by: bool) -> MemberState:
    entry = table.members.get(seat) if table else None
    if table and (entry is None or entry.term != record.term):
        return MemberState.JOINING
    if entry and entry.stuck:
        return MemberState.STUCK
    if entry and entry.leaving:
        return MemberState.LEAVING
    return MemberState.STANDBY if stands_by else MemberState.ACTIVE
