"""How many shards there are, and which replica gets which, after a change of members.

The result is the *table*, the Lease that assigns shards to replicas. Each write of it has all the
moves, so that members which act at the same time cannot move more shards than are needed. The rules
are 'shard 7' and 'shard 8' in docs/protocol.md.
"""

import heapq
from collections import Counter
from collections.abc import Mapping

import attrs

from aioleader._core.shards.table import NOBODY, Entry, Table


def replanned(table: Table, members: Mapping[int, Entry]) -> Table:
    """`table` with these members, and with the fewest moves that split the shards evenly."""
    count = _active_count(table.count, members)
    takers = _takers(members, count)
    # A member keeps its shards only while its term and the number of shards stay the same.
    keepers = {
        seat
        for seat, entry in table.members.items()
        if seat in takers and takers[seat].term == entry.term and count == table.count
    }
    had = table.owners if keepers else bytes([NOBODY]) * count
    loads = {seat: had.count(seat) if seat in keepers else 0 for seat in takers}
    room = _shares(loads, count, takers) if takers else {}
    # Each owner keeps its shards, up to the number that it is to have. The rest are dealt out.
    owners = bytearray([NOBODY]) * count
    for shard, seat in enumerate(had):
        if seat in keepers and room[seat]:
            owners[shard] = seat
            room[seat] -= 1
    places = (seat for seat, left in room.items() for _ in range(left))
    dealt = bytes(next(places, NOBODY) if seat == NOBODY else seat for seat in owners)
    return attrs.evolve(table, members=dict(members), owners=dealt)


def follows_the_rules(table: Table) -> bool:
    """Whether `replanned` could have given this table. Any other is treated as garbled, since
    otherwise an uneven split would last until the members next change."""
    takers = _takers(table.members, table.count)
    loads = {seat: table.owners.count(seat) for seat in takers}
    is_even = not takers or _shares(dict(loads), table.count, takers) == loads
    return is_even and _active_count(table.count, table.members) == table.count


def _takers(members: Mapping[int, Entry], count: int) -> dict[int, Entry]:
    """The replicas that may be given shards: configured for `count` shards, and not leaving."""
    return {
        seat: entry for seat, entry in members.items() if entry.count == count and not entry.leaving
    }


def _active_count(present: int, members: Mapping[int, Entry]) -> int:
    """The number of shards that most members are configured for, or `present` on a tie.

    Members with stuck work, which has outlasted its shutdown grace, overrule the others. No shard
    could start under a new number while that work runs, so a change would stop all shards. See
    rules 'shard 8' and 'shard 9' in docs/protocol.md.
    """
    stuck = [each.count for each in members.values() if each.stuck or each.keeps_count]
    votes = Counter(stuck or [each.count for each in members.values() if not each.leaving])
    return max([present, *votes], key=lambda count: (votes[count], count == present, count))


def _shares(loads: dict[int, int], count: int, takers: Mapping[int, Entry]) -> dict[int, int]:
    """How many shards each member is to have, by seat number. `loads` has how many it has now."""

    def load(seat: int) -> tuple[int, int]:
        """On a tie the newest member gets the shard, since in a rollout it stays the longest."""
        return loads[seat], -takers[seat].token

    ownerless = count - sum(loads.values())
    lightest = sorted((load(seat), seat) for seat in loads)
    for _ in range(ownerless):
        seat = lightest[0][1]
        loads[seat] += 1
        heapq.heapreplace(lightest, (load(seat), seat))
    # A member takes shards from others only once its `settle` time has passed, so that one in a
    # crash loop moves nothing.
    settled = [seat for seat, entry in takers.items() if entry.settled] or list(takers)
    while loads[most := max(loads, key=load)] >= loads[least := min(settled, key=load)] + 2:
        loads[most] -= 1
        loads[least] += 1
    return loads
