"""How long a candidate that was stopped goes on trying to release the Lease.

This is rule 'holder 6' in docs/protocol.md.
"""

from math import inf

import attrs

from aioleader._core.lease.retries import OwnQueue
from aioleader._core.timing import RELEASE_BOUND, Timing

RELEASE_BOUND_AFTER_DEADLINE = 0.2
"""The seconds allowed for a release after a missed deadline. The store is then probably out of
reach, and the caller must get `LeadershipLost` before a successor starts, which may be one second
later."""


@attrs.frozen
class Departure:
    """The time limit for a release. It starts once the candidate is stopped and its work has ended.

    Time that the release spends in this process's own request queue does not count, or a process
    that stops thousands of elections at once would give up releases that it never sent.
    """

    _queue: OwnQueue
    _due_less_queue: float
    """When to give up, on a clock that is paused while a request waits in our own queue."""
    _latest: float
    """When to give up, even if the release is still waiting in our own request queue."""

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
