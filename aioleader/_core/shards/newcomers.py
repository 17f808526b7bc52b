"""How members that start together join the table in one write.

The *table* is the Lease that assigns shards to replicas, and a *seat* is a replica's own Lease. The
rules are 'shard 5' and 'shard 7' in docs/protocol.md.

If each wrote its own entry at once, most writes would meet a conflict. Each write that succeeded
would also move shards that had only just started. So while other seats are still being taken, a
newcomer waits briefly. One of them then adds them all. A member that starts alone never waits.

None of this bears on safety, since the table is only a plan.
"""

from math import inf

from aioleader._core.shards.names import MOST_SHARDS
from aioleader._core.shards.overview import Overview
from aioleader._core.shards.table import Entry
from aioleader._core.timing import Timing

PAUSES_IN_A_PERIOD = 32
MOST_PAUSES = 16
"""A new replica waits until no further replica has arrived for a while: 1/32 of a retry period for
each other newcomer, and half a period at most. The more newcomers there are, the busier the server
is, and the more a wait saves."""


class Newcomers:
    def __init__(self, overview: Overview, timing: Timing) -> None:
        self._overview, self._seats, self._timing = overview, overview.seats, timing
        self._pause = timing.retry_period / PAUSES_IN_A_PERIOD
        self._waits_until = -inf

    def on_seated(self, now: float) -> None:
        """Called when this replica has acquired a seat, its own Lease.

        It waits for other newcomers only during the next half lease duration, so that a replica in
        a crash loop cannot hold up the rest.
        """
        self._waits_until = now + self._timing.lease_duration / 2

    def join_at(self, own_seat: int, now: float) -> float:
        """When to add this replica to the table that assigns shards.

        The newcomer with the lowest seat number goes first. Each later one waits a little longer,
        and steps in if those before it have died.
        """
        others = self._others(own_seat, now)
        ahead = sum(seat < own_seat for seat in others)
        return self._after_last(others, min(len(others), MOST_PAUSES) + 4 * min(ahead, 8))

    def start_at(self, own_seat: int, now: float) -> float:
        """When to start our shards even if other new replicas have yet to be assigned theirs.

        Those replicas will take most of our shards when they join, so we wait for twice as long as
        they delay their joining.
        """
        others = self._seats.seen_taken & self._others(own_seat, now)
        return self._after_last(others, 2 * min(len(others), MOST_PAUSES))

    def entries(self, own_seat: int, own: Entry, now: float) -> dict[int, Entry]:
        """Entries for the other new replicas in the table that assigns shards, by seat number.

        We leave out a seat that was held before we came, since its holder may have died long ago.
        We also leave out one whose lease duration differs from ours. That may be a typing error in
        an outside edit, and in the table it would outlast the seat and hold up all shards for that
        long.

        A seat does not say whether its holder's `settle` time has passed, so we copy our own flag.
        Replicas that start together usually have the same `settle`, and each corrects its own entry
        if not.
        """
        entries = {}
        for seat in self._seats.seen_taken & self._others(own_seat, now):
            record = self._seats.held[seat]
            if record.longest_duration(unknown=0) == own.duration:
                entries[seat] = Entry(
                    term=record.term or "",
                    uid=record.uid,
                    token=record.version,
                    duration=own.duration,
                    count=self._seats.claims[seat].count,
                    settled=own.settled,
                )
        return entries

    def _after_last(self, others: set[int], pauses: int) -> float:
        at = self._seats.last_taken_at + pauses * self._pause
        return min(at, self._waits_until) if others else -inf

    def _others(self, own_seat: int, now: float) -> set[int]:
        """The seat numbers of the other newcomers: replicas that renew their Lease, reserve no
        shard yet, and are missing from the table that assigns shards."""
        if now >= self._waits_until:
            return set()
        seats, members = self._seats, self._overview.members
        return {
            seat
            for seat, claim in seats.claims.items()
            if (seat not in members or seats.removable_at(seat) <= now)
            and seat != own_seat
            and not claim.mask
            and claim.count <= MOST_SHARDS
            and now < seats.silent_at.get(seat, -inf)
        }
