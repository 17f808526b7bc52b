"""Which request for a Lease is sent next, when there are more than can be sent at once.

`Capacity` says how many may be in flight. The others wait here, and go in this order:

1. Releases, and renewals with time to spare: the one with the nearest deadline first.
2. Renewals that may just land in time: the likeliest first. If these always came before rank 1,
   every renewal would leave at its last moment, and one slow spell would cost every term.
3. Acquisitions that can still land in time: the newest first. A term counts from when its write
   was made, so the newest has the most of its term left.
4. Reads, and writes that are too late to be of use: the oldest first.

So an overloaded process keeps the terms that it can renew, and starts no others.

A request waits here only while the server answers others. Once the server is silent the waiting
ones fail, so that their elections report the outage, and try again as after any other failure.
"""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from math import inf

import attrs

from aioleader._aio import log
from aioleader._core.errors import BackendError
from aioleader._core.store import Need, Purpose
from aioleader._core.timing import RELEASE_BOUND
from aioleader._kube.capacity import FEWEST_CONNECTIONS, Capacity

CHECK_PERIOD = 0.05
"""How often the queue is looked at while requests wait. No reply may come to prompt that."""

WARNING_PERIOD = 60.0

RESERVE = 0.15
"""Renewals alone would fill every connection long before any term is in danger, as a holder asks
again as soon as its period is over. So rank 1 goes first only once it has less time to spare than
this share of the renew deadline. The more it has beyond that, the more turns others get."""

SHARE_FOR_OTHERS = 1.5
"""The share of the turns that others get, for each share of the deadline beyond `RESERVE`. With
less, the last terms wait long to begin. With more, so many begin that a slow spell costs some."""


@attrs.define(eq=False)
class Slot:
    """One request's place in the queue, and then among the requests in flight."""

    need: Need
    timeout: float
    """The request's own timeout. For an election, that is its renew deadline."""
    is_write: bool
    deadline: float = inf
    left_queue: asyncio.Event = attrs.Factory(asyncio.Event)
    waited: bool = False
    sent: bool = False
    held_up: bool = False
    """Whether its sender was told that it waits. A short wait is not worth the telling."""
    tell_of_send: asyncio.TimerHandle | None = None


class RequestQueue:
    def __init__(self, capacity: Capacity, server: str) -> None:
        self._capacity, self._server = capacity, server
        self._loop = asyncio.get_running_loop()
        self._waiting: set[Slot] = set()
        # The four ranks. The first is a heap, in which a request that has left stays until it
        # comes to the top.
        self._safe: list[tuple[float, int, Slot]] = []
        self._tight: OrderedDict[Slot, None] = OrderedDict()
        self._acquisitions: OrderedDict[Slot, None] = OrderedDict()
        self._others: OrderedDict[Slot, None] = OrderedDict()
        self._new: list[Slot] = []  # Those that began to wait since the last check.
        self._arrivals = itertools.count()
        self._turns_owed = 0.0  # To ranks 3 and 4.
        self._timer: asyncio.TimerHandle | None = None
        self._check_at = self._warned_at = -inf

    async def wait_for_turn(self, slot: Slot) -> None:
        """Return when the request may be sent. Whatever happens, `finish` must follow.

        Raises `BackendError` if it has waited for its timeout, or the server is silent.
        """
        self._add(slot)
        self._send_what_fits()
        if slot.sent:
            return
        slot.waited = True
        self._new.append(slot)
        if slot.need.purpose is Purpose.RELEASE:
            self._hold_up(slot)  # Its time runs now, and a loop that stops many is slow to check.
        try:
            async with asyncio.timeout(slot.timeout):
                await slot.left_queue.wait()
        except TimeoutError:
            self._warn()
            raise BackendError(f"not sent within {slot.timeout:g} s: {self._overload()}") from None
        if not slot.sent:
            raise BackendError(
                f"{self._server} has answered none of {self._capacity.in_flight} requests for "
                f"{self._capacity.silence:.1f} s"
            )
        if slot.held_up:
            slot.need.on_leaving()

    def finish(self, slot: Slot, *, answered: bool) -> None:
        """The request is over: it was answered, it failed, or it gave up waiting.

        Its sender needs no word that the wait has ended, since it gets the result next.
        """
        if slot.sent:
            self._capacity.ended(slot, answered=answered, is_write=slot.is_write)
        elif slot in self._waiting:
            self._remove(slot)
        if slot.tell_of_send:
            slot.tell_of_send.cancel()
        self._send_what_fits()

    def _add(self, slot: Slot) -> None:
        purpose = slot.need.purpose
        # Before a release goes only a renewal that is about to fail.
        useful_for = RELEASE_BOUND if purpose is Purpose.RELEASE else slot.need.useful_for
        slot.deadline = self._loop.time() + useful_for
        self._waiting.add(slot)
        if purpose in (Purpose.RENEW, Purpose.RELEASE):
            heapq.heappush(self._safe, (slot.deadline, next(self._arrivals), slot))
        else:
            (self._acquisitions if purpose is Purpose.ACQUIRE else self._others)[slot] = None

    def _remove(self, slot: Slot) -> None:
        self._waiting.remove(slot)
        for rank in (self._tight, self._acquisitions, self._others):
            rank.pop(slot, None)
        slot.left_queue.set()

    def _send(self, slot: Slot) -> None:
        no_answer_before = self._capacity.least_round_trip
        if self._capacity.in_flight >= FEWEST_CONNECTIONS and no_answer_before > slot.timeout / 10:
            self._hold_up(slot)  # For the same reason as below, though it may not have waited.
        self._remove(slot)
        slot.sent = True
        self._capacity.sent(slot, queued=slot.waited or bool(self._waiting))
        if slot.held_up:
            # At the server it waits behind our other requests again. Told of the send at once, its
            # sender might add a copy before any answer could be back, and so double the load.
            slot.tell_of_send = self._loop.call_later(no_answer_before, self._end_hold_up, slot)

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

    def _next(self) -> Slot:
        safe = self._first_safe()
        plenty = self._time_to_spare(safe) / safe.timeout - RESERVE if safe else 1.0
        if safe and plenty <= 0:
            return safe
        if tight := self._last_in_time(self._tight):
            return tight
        self._turns_owed += min(SHARE_FOR_OTHERS * plenty, 1)
        if safe and self._turns_owed < 1:
            return safe
        self._turns_owed -= 1
        if acquisition := self._last_in_time(self._acquisitions):
            return acquisition
        return safe if safe and not self._others else next(iter(self._others))

    def _first_safe(self) -> Slot | None:
        """The first of rank 1. Renewals that have run out of time to spare move to rank 2."""
        while self._safe:
            slot = self._safe[0][-1]
            if slot in self._waiting:
                if slot.need.purpose is Purpose.RELEASE or self._time_to_spare(slot) > 0:
                    return slot
                self._tight[slot] = None
                if slot.held_up and slot.need.useful_for > self._time_needed(slot):
                    self._warn()  # It came in good time, so the wait is what endangers its term.
            heapq.heappop(self._safe)
        return None

    def _last_in_time(self, rank: OrderedDict[Slot, None]) -> Slot | None:
        """The last of `rank` that can still land in time. Those that cannot move to rank 4."""
        answered_at = self._loop.time() + self._capacity.quickest_round_trip
        while rank:
            slot = next(reversed(rank))
            if slot.deadline > answered_at:
                return slot
            del rank[slot]
            self._others[slot] = None
        return None

    def _time_needed(self, slot: Slot) -> float:
        """A round trip, with a margin for one that is slower than usual."""
        return 1.5 * self._capacity.usual_round_trip + slot.timeout / 20

    def _time_to_spare(self, slot: Slot) -> float:
        return slot.deadline - self._loop.time() - self._time_needed(slot)

    def _check(self) -> None:
        # While the loop is so busy that this timer is late, answers may be waiting to be read.
        late = self._loop.time() - self._check_at
        self._timer = None
        self._capacity.waited(CHECK_PERIOD if late < CHECK_PERIOD else 0.0)
        self._send_what_fits()
        new, self._new = self._new, []
        if self._capacity.server_is_silent:
            for slot in list(self._waiting):
                self._remove(slot)
        for slot in new:
            self._hold_up(slot)

    def _hold_up(self, slot: Slot) -> None:
        if slot in self._waiting and not slot.held_up and not self._capacity.server_is_silent:
            slot.held_up = True
            slot.need.on_queue(True)

    def _end_hold_up(self, slot: Slot) -> None:
        if slot.held_up:
            slot.held_up = False
            slot.need.on_queue(False)

    def _overload(self) -> str:
        return (
            f"this process is overloaded: {len(self._waiting)} requests wait in its own queue for "
            f"{self._server}, while {self._capacity.in_flight} are in flight and a write takes "
            f"{self._capacity.usual_round_trip:.2f} s. Run fewer elections in one process, give "
            "it more CPU, or lengthen renew_deadline"
        )

    def _warn(self) -> None:
        if self._loop.time() - self._warned_at >= WARNING_PERIOD:
            self._warned_at = self._loop.time()
            log.warning("%s", self._overload())
