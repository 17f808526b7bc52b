"""How long a candidate that was stopped goes on trying to release (holder 6)."""

from math import inf

import attrs

from aioleader._core.lease.requests import OwnQueue
from aioleader._core.timing import RELEASE_BOUND, Timing

RELEASE_BOUND_AFTER_DEADLINE = 0.2
"""After a missed deadline the store is probably out of reach, and the caller has to hear of its
loss before a successor starts, which may be one second later."""


@attrs.frozen
class Departure:
    """Made once the candidate has been stopped and its work has ended."""

    _queue: OwnQueue
    _due_less_queue: float
    """When to give up, on a clock that stands still while a request waits in our own queue."""
    _latest: float
    """When to give up however long that queue is."""

    @classmethod
    def start(
        cls, queue: OwnQueue, timing: Timing, now: float, round_trip: float, missed_deadline: bool
    ) -> "Departure":
        if missed_deadline:
            return cls(queue, inf, now + RELEASE_BOUND_AFTER_DEADLINE)
        # A slow server needs one round trip for the renewal in flight, and one for the release.
        due = now + RELEASE_BOUND + min(2 * round_trip, timing.renew_deadline)
        return cls(queue, due - queue.total(now), max(due, now + 2 * timing.lease_duration))

    def give_up_at(self, now: float) -> float:
        due = inf if self._queue.request else self._due_less_queue + self._queue.total(now)
        return min(due, self._latest)
