"""Decides how many requests for Leases may be in flight at once. Each takes a connection.

No fixed number works. When replies take 3 s, 40 elections need more than 64 connections to keep
their terms. But when the server or this process is short of CPU, each further request only makes
all of them slower, until no renewal is in time. The *unloaded round trip* tells the two cases
apart: it is the time that the quickest write takes when our own requests do not delay it.

    connections = 2 x answers a second x unloaded round trip

Half of that number carries the present traffic. So it doubles for as long as more connections
bring more answers, and then stops growing.

If round trips suddenly take seconds, terms would end before the doubling had caught up. But such a
server first answers nothing for that long, while a busy one keeps answering. So we also open many
connections at once when the server falls silent.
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
"""The seconds over which answers are counted, and the quickest round trip is found."""

LONGEST_PAUSE = 0.5
"""A healthy server may answer nothing for this many seconds, as when it collects garbage."""

ITERATIONS_PER_REQUEST = 6
"""A request takes this many iterations of the event loop, however fast the server is."""


def most_connections() -> int:
    """The most connections to open. It leaves 3/4 of the file descriptors to the application."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    if files < 0:
        return MOST_CONNECTIONS
    return max(FEWEST_CONNECTIONS, min(files // 4, MOST_CONNECTIONS))


class _Sent(NamedTuple):
    at: float
    under_load: bool
    """Whether so many of our requests were queued and in flight that they may have delayed this
    one."""


class Capacity:
    def __init__(self, most: int) -> None:
        self.most = most
        self.wanted = FEWEST_CONNECTIONS
        """How many connections the server's present speed calls for."""
        self.usual_round_trip = 0.0
        """The moving average of how many seconds a write takes. Reads are left out, as they may be
        quicker."""
        self.silence = 0.0
        """The seconds for which requests have waited in the queue since the server's last answer.
        """
        self._waited_at = 0.0
        self._silence_ended_at = -inf
        self._unloaded_round_trip = 0.0
        self._answered_at: deque[float] = deque()
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        self._iteration = 0.0  # The seconds that one iteration of the event loop takes.
        self._timing_iteration = False
        self._sent: OrderedDict[Hashable, _Sent] = OrderedDict()  # The requests in flight.
        # The end time and the duration of recent writes. A write is dropped as soon as a later one
        # is quicker, so the first entry is always the quickest.
        self._round_trips: deque[tuple[float, float]] = deque()

    @property
    def in_flight(self) -> int:
        return len(self._sent)

    @property
    def quickest_round_trip(self) -> float:
        """The seconds of the quickest recent write, which our own load has delayed the least."""
        return self._round_trips[0][1] if self._round_trips else 0.0

    @property
    def least_round_trip(self) -> float:
        """The shortest time that a new request can take, given the server and our own event
        loop."""
        return max(self.quickest_round_trip, ITERATIONS_PER_REQUEST * self._iteration)

    @property
    def server_is_silent(self) -> bool:
        return self.silence > self._overdue_after

    def has_room(self) -> bool:
        """Return whether one more request may be sent now."""
        if self.in_flight >= self.most:
            return False
        if self.in_flight < self.wanted:
            return True
        if self.silence >= max(LONGEST_PAUSE, self.usual_round_trip / 2):
            # The server has become slow, or the network is down. In case it is slow, half of the
            # connections open at once. The rest open over 8 s, so that after an outage some are
            # left to find out that the network is back.
            return self.in_flight < self.most * (1 / 2 + self.silence / 16)
        # An overdue request is probably on a dead connection, so it does not count as in flight.
        overdue, sent_before = 0, self._now() - self._overdue_after
        for sent in self._sent.values():
            if sent.at > sent_before:
                break
            overdue += 1
        return self.in_flight - overdue < self.wanted

    def waited(self, seconds: float) -> None:
        """Record that requests have been queued for another `seconds` with no answer at all.

        We add up the queue's timer periods, since a clock would blame the server for a stall of our
        own event loop. Once the server is known to be silent we do use the clock, because the queue
        is then often empty, and its timer is off.
        """
        now = self._now()
        self.silence += now - self._waited_at if self.server_is_silent else seconds
        self._waited_at = now

    def sent(self, request: Hashable, *, queued: bool) -> None:
        self._sent[request] = _Sent(self._now(), queued and self.in_flight >= FEWEST_CONNECTIONS)
        if not self._timing_iteration:
            self._timing_iteration = True
            self._loop.call_soon(self._time_iteration, self._now())

    def _time_iteration(self, began: float) -> None:
        """Measure one iteration of the event loop. The estimate rises at once, and falls slowly."""
        self._timing_iteration = False
        seconds = self._now() - began
        self._iteration = max(seconds, self._iteration + (seconds - self._iteration) / 8)

    def ended(self, request: Hashable, *, answered: bool, is_write: bool) -> None:
        """Stop counting a request as in flight. If it was answered, compute again how many
        connections to use (`wanted`)."""
        sent, now = self._sent.pop(request), self._now()
        if not answered:
            if not self._sent:
                self.silence = 0.0
            return
        if self.silence >= LONGEST_PAUSE:
            # A server whose replies become 3 s late is first silent for 3 s. So the silence is our
            # first measure of the new round trip.
            self._unloaded_round_trip = max(self._unloaded_round_trip, self.silence)
            self._silence_ended_at = now
        self.silence = 0.0

        if is_write:
            seconds, trips = now - sent.at, self._round_trips
            self.usual_round_trip += (seconds - self.usual_round_trip) / 8
            while trips and trips[-1][1] >= seconds:
                trips.pop()
            trips.append((now, seconds))
            while trips[0][0] < now - RECENT:
                trips.popleft()
            # A write that was sent under load may lower our estimate of the unloaded round trip,
            # but not raise it. Otherwise the delay that our own requests cause would make us open
            # even more connections.
            if not sent.under_load or self.quickest_round_trip < self._unloaded_round_trip:
                self._unloaded_round_trip = self.quickest_round_trip

        trip = self._unloaded_round_trip
        span = max(RECENT, trip)  # A distant server's answers come in bursts, a round trip apart.
        self._answered_at.append(now)
        while self._answered_at[0] < now - span:
            self._answered_at.popleft()
        needed = int(2 * len(self._answered_at) / span * trip)
        # After a silence, allow all connections for three round trips, so that their answers can be
        # counted. But if our own event loop is what is slow, more handshakes would slow it further.
        if (
            now - self._silence_ended_at < 3 * trip
            and trip > ITERATIONS_PER_REQUEST * self._iteration
        ):
            needed = self.most
        self.wanted = max(min(needed, self.most), FEWEST_CONNECTIONS)

    @property
    def _overdue_after(self) -> float:
        """The seconds after which an answer is overdue. A new connection needs two round trips."""
        return 1 + 2 * self.least_round_trip
