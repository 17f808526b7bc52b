"""How many requests for Leases may be in flight at once, going by how fast the server answers.

Each request in flight takes a connection. A few keep a near server busy, and more would only cost
handshakes and memory. A distant server needs many, because each spends most of its time waiting.

But round trips are also slow when the server, or this process, is short of CPU. Then each request
more only makes all of them slower, until none is in time. What tells the two apart is the *bare*
round trip: the quickest that a write takes without our own load. The rule is:

    connections = 2 x answers a second x bare round trip

Half of that carries the present traffic. So the number doubles for as long as more connections
bring more answers, and stops once they do not.

With round trips of seconds, doubling would be too late for the terms. But a server that turns so
slow first falls silent, which a busy one does not. So a silence opens many connections at once.
"""

import asyncio
import os
from collections import OrderedDict, deque
from collections.abc import Hashable
from math import inf
from typing import NamedTuple

FEWEST_CONNECTIONS = 16
MOST_CONNECTIONS = 256

RECENT = 2.0
"""The seconds over which answers are counted and compared. A slow spell of a busy machine is
shorter, so one quick answer in that time shows that the server is near."""

LONGEST_PAUSE = 0.5
"""A near server may answer nothing for this long, as when it collects garbage."""

TURNS_IN_A_REQUEST = 6
"""So many turns of the loop lie between a send and its answer, however near the server is."""


def most_connections() -> int:
    """The bound. It leaves three quarters of the process's file descriptors to the application."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    if files < 0:
        return MOST_CONNECTIONS
    return max(FEWEST_CONNECTIONS, min(files // 4, MOST_CONNECTIONS))


class _Sent(NamedTuple):
    at: float
    under_load: bool
    """Whether it or others had to wait for a turn, with more than the fewest connections in use."""


class Capacity:
    def __init__(self, most: int) -> None:
        self.most = most
        self.wanted = FEWEST_CONNECTIONS
        """How many connections the server's present speed calls for."""
        self.usual_round_trip = 0.0
        """A moving average, over writes. Reads are left out, as they may be far quicker."""
        self.silence = 0.0
        """For how long requests have waited in the queue since the last answer."""
        self._waited_at = 0.0
        self._silence_ended_at = -inf
        self._bare_round_trip = 0.0  # Under load it can only fall.
        self._answered_at: deque[float] = deque()
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        self._loop_turn = 0.0  # Its seconds while we send. It rises at once, and falls slowly.
        self._timing_a_turn = False
        self._sent: OrderedDict[Hashable, _Sent] = OrderedDict()  # The requests in flight.
        # (When it ended, its seconds) for each recent write that no later one was quicker than.
        # So the first entry is the quickest.
        self._round_trips: deque[tuple[float, float]] = deque()

    @property
    def in_flight(self) -> int:
        return len(self._sent)

    @property
    def quickest_round_trip(self) -> float:
        """Of the recent writes. The quickest shows the delay that is not of our own making."""
        return self._round_trips[0][1] if self._round_trips else 0.0

    @property
    def least_round_trip(self) -> float:
        """What a request that is sent now will take at least, on a loop as slow as ours is now."""
        return max(self.quickest_round_trip, TURNS_IN_A_REQUEST * self._loop_turn)

    @property
    def server_is_silent(self) -> bool:
        return self.silence > self._overdue_after

    def has_room(self) -> bool:
        if self.in_flight >= self.most:
            return False
        if self.in_flight < self.wanted:
            return True
        if self.silence >= max(LONGEST_PAUSE, self.usual_round_trip / 2):
            # The server has turned slow, or the network is down. Half of the connections open at
            # once, for the first case. The rest open over 8 s, so that in the second case some are
            # left to find out that it is back.
            return self.in_flight < self.most * (1 / 2 + self.silence / 16)
        # Requests on connections that have died must not keep the others waiting.
        overdue, sent_before = 0, self._now() - self._overdue_after
        for sent in self._sent.values():
            if sent.at > sent_before:
                break
            overdue += 1
        return self.in_flight - overdue < self.wanted

    def waited(self, seconds: float) -> None:
        """Requests have waited in the queue for a timer of `seconds`.

        The clock would count a stall of our own loop as the server's silence. It takes over only
        once the server is known to be silent, when the queue is empty for much of the time.
        """
        now = self._now()
        self.silence += now - self._waited_at if self.server_is_silent else seconds
        self._waited_at = now

    def sent(self, request: Hashable, *, queued: bool) -> None:
        self._sent[request] = _Sent(self._now(), queued and self.in_flight >= FEWEST_CONNECTIONS)
        if not self._timing_a_turn:
            self._timing_a_turn = True
            self._loop.call_soon(self._note_loop_turn, self._now())

    def _note_loop_turn(self, began: float) -> None:
        self._timing_a_turn = False
        seconds = self._now() - began
        self._loop_turn = max(seconds, self._loop_turn + (seconds - self._loop_turn) / 8)

    def ended(self, request: Hashable, *, answered: bool, is_write: bool) -> None:
        sent, now = self._sent.pop(request), self._now()
        if answered and self.silence >= LONGEST_PAUSE:
            # A server that turns slow by some seconds is first silent for as long.
            self._bare_round_trip = max(self._bare_round_trip, self.silence)
            self._silence_ended_at = now
        if answered or not self._sent:
            self.silence = 0.0
        if answered and is_write:
            self._note_round_trip(now - sent.at)
            if not sent.under_load or self.quickest_round_trip < self._bare_round_trip:
                self._bare_round_trip = self.quickest_round_trip
        if answered:
            self._note_answer()

    def _note_answer(self) -> None:
        now, bare = self._now(), self._bare_round_trip
        span = max(RECENT, bare)  # A distant server's answers come in bursts, a round trip apart.
        self._answered_at.append(now)
        while self._answered_at[0] < now - span:
            self._answered_at.popleft()
        needed = int(2 * len(self._answered_at) / span * bare)
        # The connections that a silence opened need three round trips to show what they carry. But
        # if our own loop is what is slow, more handshakes would only slow it further.
        if now - self._silence_ended_at < 3 * bare and bare > TURNS_IN_A_REQUEST * self._loop_turn:
            needed = self.most
        self.wanted = max(min(needed, self.most), FEWEST_CONNECTIONS)

    def _note_round_trip(self, seconds: float) -> None:
        now, trips = self._now(), self._round_trips
        self.usual_round_trip += (seconds - self.usual_round_trip) / 8
        while trips and trips[-1][1] >= seconds:
            trips.pop()
        trips.append((now, seconds))
        while trips[0][0] < now - RECENT:
            trips.popleft()

    @property
    def _overdue_after(self) -> float:
        """Twice a round trip, since a new connection takes one more for its handshake."""
        return 1 + 2 * self.least_round_trip
