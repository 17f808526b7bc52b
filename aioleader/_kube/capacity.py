"""How many requests for Leases may be in flight at once, going by how fast the server answers.

Each request in flight takes a connection. A few keep a near server busy, and more would only cost
handshakes. A slow server needs many, because each spends most of its time waiting.
"""

import asyncio
import os
from collections import OrderedDict, deque
from collections.abc import Hashable

FEWEST_CONNECTIONS = 16
MOST_CONNECTIONS = 256

REQUESTS_A_SECOND = 500
"""Connections are added until they could carry this many. It is about what one process can send."""

# A process that is short of CPU sees slow round trips too, and each connection that it adds makes
# them slower still. So the number shrinks while the loop runs its timers LAGGING seconds late, and
# grows back while it runs them within PROMPT.
LAGGING = 0.1
PROMPT = 0.03

RECENT = 0.25
"""The seconds over which round trips are compared, and the shortest silence that counts as one."""


def most_connections() -> int:
    """The bound. It leaves three quarters of the process's file descriptors to the application."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    if files < 0:
        return MOST_CONNECTIONS
    return max(FEWEST_CONNECTIONS, min(files // 4, MOST_CONNECTIONS))


class Capacity:
    def __init__(self, most: int) -> None:
        self.most = most
        self.usual_round_trip = 0.0
        """A moving average, over writes. Reads are left out, as they may be far quicker."""
        self.silence = 0.0
        """For how long requests have waited in the queue since the last answer."""
        self._waited_at = 0.0
        self._affordable = most  # How many requests in flight our own loop can keep up with.
        self._now = asyncio.get_running_loop().time
        self._sent_at: OrderedDict[Hashable, float] = OrderedDict()  # The requests in flight.
        # (When it ended, its seconds) for each recent write that no later one was quicker than.
        # So the first entry is the quickest.
        self._round_trips: deque[tuple[float, float]] = deque()

    @property
    def in_flight(self) -> int:
        return len(self._sent_at)

    @property
    def quickest_round_trip(self) -> float:
        """Of the recent writes. The quickest shows the delay that is not of our own making."""
        return self._round_trips[0][1] if self._round_trips else 0.0

    @property
    def wanted(self) -> int:
        """How many connections the server's present speed calls for."""
        needed = int(REQUESTS_A_SECOND * self.quickest_round_trip)
        return min(max(needed, FEWEST_CONNECTIONS), self._affordable)

    @property
    def server_is_silent(self) -> bool:
        return self.silence > self._overdue_after

    def has_room(self) -> bool:
        if self.in_flight >= self.most:
            return False
        if self.in_flight < self.wanted:
            return True
        if self.silence >= RECENT and self.in_flight < self._affordable:
            # The server has turned slow, or the network is down. Half of the connections open at
            # once, for the first case. The rest open over 8 s, so that in the second case some are
            # left to find out that it is back.
            return self.in_flight < self.most * (1 / 2 + self.silence / 16)
        # Requests on connections that have died must not keep the others waiting.
        overdue, sent_before = 0, self._now() - self._overdue_after
        for sent_at in self._sent_at.values():
            if sent_at > sent_before:
                break
            overdue += 1
        return self.in_flight - overdue < self.wanted

    def waited(self, seconds: float, lag: float) -> None:
        """Requests have waited for a timer of `seconds`, which the loop ran `lag` seconds late."""
        now = self._now()
        if now - lag - self._waited_at > 1:
            self._affordable = self.most  # Nothing has waited for a while, so that is out of date.
        if lag > LAGGING:
            fewer = min(self._affordable, self.in_flight) * 3 // 4
            self._affordable = max(fewer, FEWEST_CONNECTIONS)
        elif lag < PROMPT:
            self._affordable = min(self._affordable * 5 // 4, self.most)
        # The clock would count the lag as the server's silence. It takes over only once the server
        # is known to be silent, when the queue is empty for much of the time.
        self.silence += now - self._waited_at if self.server_is_silent else seconds
        self._waited_at = now

    def sent(self, request: Hashable) -> None:
        self._sent_at[request] = self._now()

    def ended(self, request: Hashable, *, answered: bool, is_write: bool) -> None:
        now = self._now()
        seconds = now - self._sent_at.pop(request)
        if answered or not self._sent_at:
            self.silence = 0.0
        if answered and is_write:
            self.usual_round_trip += (seconds - self.usual_round_trip) / 8
            trips = self._round_trips
            while trips and trips[-1][1] >= seconds:
                trips.pop()
            trips.append((now, seconds))
            while trips[0][0] < now - RECENT:
                trips.popleft()

    @property
    def _overdue_after(self) -> float:
        """Twice a round trip, since a new connection takes one more for its handshake."""
        return 1 + 2 * self.quickest_round_trip
