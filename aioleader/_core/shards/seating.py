"""Which seat, of the Leases `NAME.seat-K`, a process campaigns for.

The campaign itself is an ordinary one. See rule 'shard 1' in docs/protocol.md.
"""

import hashlib
from collections.abc import Callable
from itertools import islice
from math import inf

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign, Role
from aioleader._core.shards.names import MOST_SEATS, LeaseNames
from aioleader._core.shards.overview import Overview


class Seating:
    """`new_campaign` makes the campaign for one seat, from a random seed and that seat's route."""

    def __init__(
        self,
        names: LeaseNames,
        overview: Overview,
        seed: int,
        new_campaign: Callable[[int, m.Route], Campaign],
    ) -> None:
        self.seat: int | None = None
        self.campaign: Campaign | None = None
        self.route: m.Route | None = None
        self._names, self._overview = names, overview
        self._seed, self._new_campaign = seed, new_campaign
        self._tries = 0  # How many Leases `NAME.seat-K` we have tried for since we last held one.

    def move_if_needed(self, now: float) -> Campaign | None:
        """If we have no seat (a Lease `NAME.seat-K` of our own), or another process has acquired
        the one that we tried for, choose a free seat and return a new campaign for it."""
        overview, seats, campaign = self._overview, self._overview.seats, self.campaign
        if campaign and self.seat is not None:
            if campaign.role is not Role.FOLLOWER:
                self._tries = 0
            if not campaign.holds_nothing or seats.is_free(self.seat, now):
                return None
        self.seat = self.campaign = self.route = None
        if overview.listed_at == -inf:
            return None
        # Replicas that start together all try the lowest seat. After each lost race they choose
        # among twice as many, so that they spread out in a few tries.
        free = list(islice(seats.free(now), min(2**self._tries, MOST_SEATS)))
        if not free:
            return None
        self._tries = min(self._tries + 1, MOST_SEATS)
        # Each campaign needs a new seed, since its term ids come from that. A hash also keeps two
        # replicas that chose the same seat once from doing so again and again.
        self._seed = int.from_bytes(hashlib.sha256(b"%d" % self._seed).digest()[:8])
        self.seat = free[self._seed % len(free)]
        self.route = m.Route(self._names.seat(self.seat))
        self.campaign = self._new_campaign(self._seed, self.route)
        return self.campaign
