"""Decides which request for a Lease is sent next, when not all of them can be sent at once.

`Capacity` says how many may be in flight. The others wait here, in this order of priority:

1. Releases, and *safe* renewals, which have time to spare: the nearest deadline first.
2. *Tight* renewals, which can only just arrive in time: the latest deadline first. If these always
   went first, each renewal would leave at its last moment, and any slowdown would end all terms.
3. Acquiring writes that can still arrive in time: the newest first. A term counts from when its
   write was made, so the newest has the most of its term left.
4. Reads, saves of shards' checkpoints, and writes that are too late to be of use: the oldest first.

So an overloaded process keeps the terms that it can renew, and starts no others.

A request waits here only while the server answers others. Once the server is silent, the waiting
requests fail, so that their elections report the outage and retry as after any other failure.
"""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from math import inf

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.store import Need, Purpose
from aioleader._core.timing import RELEASE_BOUND
from aioleader._kube.capacity import FEWEST_CONNECTIONS, Capacity
from aioleader._log import LogLimiter, log

CHECK_PERIOD = 0.05
"""How often the queue is checked while requests wait. A silent server triggers no other check."""

RESERVE = 0.15
"""A safe renewal goes before all else once its time to spare is less than this share of the renew
deadline. If it always did, renewals would fill every connection long before any term is in danger,
and no new term could begin."""

SHARE_FOR_OTHERS = 1.5
"""The share of sends that go to priorities 3 and 4, for each share of the renew deadline that the
first safe renewal has to spare beyond `RESERVE`. With a lower value, the last elections wait long
for their terms. With a higher one, so many terms begin that a short slowdown ends some."""


@attrs.define(eq=False)
class Ticket:
    """One request's place in the queue, and then among the requests in flight."""

    need: Need
    timeout: float
    """The request's own timeout. For an election, that is its renew deadline."""
    is_write: bool
    deadline: float = inf
    left_queue: asyncio.Event = attrs.Factory(asyncio.Event)
    waited: bool = False
    sent: bool = False
    wait_reported: bool = False
    """Whether `need.on_queue(True)` has told the election that this request is still queued. A wait
    that ends before the queue's next periodic check is usually not reported."""
    report_timer: asyncio.TimerHandle | None = None


class RequestQueue:
    def __init__(self, capacity: Capacity, server: str) -> None:
        self._capacity, self._server = capacity, server
        self._loop = asyncio.get_running_loop()
        self._waiting: set[Ticket] = set()
        # One group for each priority, highest first: releases and renewals with time to spare,
        # renewals with none, writes that acquire a Lease, and the rest. `_safe` is a heap by
        # deadline. A ticket that has left the queue stays in the heap until it reaches the top,
        # since removing it earlier would be slow.
        self._safe: list[tuple[float, int, Ticket]] = []
        self._tight: OrderedDict[Ticket, None] = OrderedDict()
        self._acquisitions: OrderedDict[Ticket, None] = OrderedDict()
        self._others: OrderedDict[Ticket, None] = OrderedDict()
        self._new: list[Ticket] = []  # The tickets queued since `_check` last ran.
        self._arrivals = itertools.count()
        # How many acquiring writes or reads may go before the next renewal that has time to spare.
        self._sends_owed = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._check_at = -inf
        self._warnings = LogLimiter(period=60)

    async def wait(self, ticket: Ticket) -> None:
        """Return when the request may be sent. Call `finish` afterwards, even if this raises.

        Raises `BackendError` if it has waited for its timeout, or the server is silent.
        """
        purpose = ticket.need.purpose
        # A release gets a near deadline, so only a renewal that is about to fail goes before it.
        useful_for = RELEASE_BOUND if purpose is Purpose.RELEASE else ticket.need.useful_for
        ticket.deadline = self._loop.time() + useful_for
        self._waiting.add(ticket)
        if purpose in (Purpose.RENEW, Purpose.RELEASE):
            heapq.heappush(self._safe, (ticket.deadline, next(self._arrivals), ticket))
        else:
            (self._acquisitions if purpose is Purpose.ACQUIRE else self._others)[ticket] = None
        self._send_what_fits()
        if ticket.sent:
            return
        ticket.waited = True
        self._new.append(ticket)
        if purpose is Purpose.RELEASE:
            # A stopping election gives up releasing its Lease after 2 s, unless it knows that the
            # request is only queued. Tell it now: the periodic `_check` may come too late, as an
            # event loop that stops thousands of elections is slow.
            self._report_wait(ticket)
        try:
            async with asyncio.timeout(ticket.timeout):
                await ticket.left_queue.wait()
        except TimeoutError:
            self._warn()
            raise BackendError(
                f"not sent within {ticket.timeout:g} s: {self._overload()}"
            ) from None
        if not ticket.sent:
            raise BackendError(
                f"{self._server} has answered none of {self._capacity.in_flight} requests for "
                f"{self._capacity.silence:.1f} s"
            )
        if ticket.wait_reported:
            ticket.need.on_leaving()

    def finish(self, ticket: Ticket, *, answered: bool) -> None:
        """Free the place of a request that was answered, has failed, or has given up waiting."""
        if ticket.sent:
            self._capacity.ended(ticket, answered=answered, is_write=ticket.is_write)
        elif ticket in self._waiting:
            self._remove(ticket)
        if ticket.report_timer:
            ticket.report_timer.cancel()
        self._send_what_fits()

    def _remove(self, ticket: Ticket) -> None:
        self._waiting.remove(ticket)
        for group in (self._tight, self._acquisitions, self._others):
            group.pop(ticket, None)
        ticket.left_queue.set()

    def _send(self, ticket: Ticket) -> None:
        """Let a request be sent, and keep its election from resending it too early.

        Under load a request waits at the server too, behind our other requests. If its election
        took that for a dead connection and sent the request again, it would double the load. So the
        request is reported as still queued for as long as no answer can be back.
        """
        no_answer_before = self._capacity.least_round_trip
        if (
            self._capacity.in_flight >= FEWEST_CONNECTIONS
            and no_answer_before > ticket.timeout / 10
        ):
            self._report_wait(ticket)
        self._remove(ticket)
        ticket.sent = True
        self._capacity.sent(ticket, queued=ticket.waited or bool(self._waiting))
        if ticket.wait_reported:
            ticket.report_timer = self._loop.call_later(
                no_answer_before, ticket.need.on_queue, False
            )

    def _send_what_fits(self) -> None:
        while self._waiting and self._capacity.has_room():
            self._send(self._next())
        if not self._waiting:
            self._safe.clear()
            self._new.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
        elif not self._timer:
            self._check_at = self._loop.time() + CHECK_PERIOD
            self._timer = self._loop.call_later(CHECK_PERIOD, self._check)

    def _next(self) -> Ticket:
        """Choose the request to send. The more time the most urgent renewal in `_safe` has to
        spare, the more often an acquiring write or a read may go before it."""
        safe = self._first_safe()
        plenty = self._time_to_spare(safe) / safe.timeout - RESERVE if safe else 1.0
        if safe and plenty <= 0:
            return safe
        if tight := self._last_in_time(self._tight):
            return tight
        self._sends_owed += min(SHARE_FOR_OTHERS * plenty, 1)
        if safe and self._sends_owed < 1:
            return safe
        self._sends_owed -= 1
        if acquisition := self._last_in_time(self._acquisitions):
            return acquisition
        return safe if safe and not self._others else next(iter(self._others))

    def _first_safe(self) -> Ticket | None:
        """Of the releases, and the renewals that have time to spare, return the one with the
        nearest deadline. On the way, move renewals that have no time to spare any more to
        `_tight`."""
        while self._safe:
            ticket = self._safe[0][-1]
            if ticket in self._waiting:
                if ticket.need.purpose is Purpose.RELEASE or self._time_to_spare(ticket) > 0:
                    return ticket
                self._tight[ticket] = None
                if ticket.wait_reported and ticket.need.useful_for > self._time_needed(ticket):
                    # It was queued in good time, so our queue is what endangers its term.
                    self._warn()
            heapq.heappop(self._safe)
        return None

    def _last_in_time(self, group: OrderedDict[Ticket, None]) -> Ticket | None:
        """Return the last request of `group` that can still be answered before its deadline. On the
        way, move those that cannot to the lowest priority."""
        answered_at = self._loop.time() + self._capacity.quickest_round_trip
        while group:
            ticket = next(reversed(group))
            if ticket.deadline > answered_at:
                return ticket
            del group[ticket]
            self._others[ticket] = None
        return None

    def _time_needed(self, ticket: Ticket) -> float:
        """The seconds to allow for a round trip, with a margin for a slow one."""
        return 1.5 * self._capacity.usual_round_trip + ticket.timeout / 20

    def _time_to_spare(self, ticket: Ticket) -> float:
        return ticket.deadline - self._loop.time() - self._time_needed(ticket)

    def _check(self) -> None:
        """Run on a timer while requests are queued. Fail them all if the server has stopped
        answering, or else tell their elections that they are still queued."""
        # If this call comes late, our event loop was busy, and answers may be waiting to be read.
        # So we do not add the period since the last call to how long the server has been silent.
        late = self._loop.time() - self._check_at
        self._timer = None
        self._capacity.waited(CHECK_PERIOD if late < CHECK_PERIOD else 0.0)
        self._send_what_fits()
        new, self._new = self._new, []
        if self._capacity.server_is_silent:
            for ticket in list(self._waiting):
                self._remove(ticket)
        for ticket in new:
            self._report_wait(ticket)

    def _report_wait(self, ticket: Ticket) -> None:
        """Tell the election that its request is still in our queue, so it does not resend it."""
        if (
            ticket in self._waiting
            and not ticket.wait_reported
            and not self._capacity.server_is_silent
        ):
            ticket.wait_reported = True
            ticket.need.on_queue(True)

    def _overload(self) -> str:
        return (
            f"this process is overloaded: {len(self._waiting)} requests wait in its own queue for "
            f"{self._server}, while {self._capacity.in_flight} are in flight and a write takes "
            f"{self._capacity.usual_round_trip:.2f} s. Run fewer elections in one process, give "
            "it more CPU, or lengthen renew_deadline"
        )

    def _warn(self) -> None:
        if self._warnings.allows():
            log.warning("%s", self._overload())
