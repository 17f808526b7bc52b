"""When to send the next request: joining unanswered ones, and backing off from failed ones.

A candidate runs one *errand* at a time, a read or one particular write, and repeats its request
until any copy is answered. Replies to an earlier errand say nothing about the store's health.
"""

from math import inf

from aioleader._core.errors import BackendError
from aioleader._core.timing import Timing, backoff

FIRST_STAGGER, LONGEST_STAGGER = 0.004, 0.25


class Pacer:
    def __init__(self, timing: Timing, jitter: float) -> None:
        self.errand = 0
        self.due_at = -inf
        self.error: BackendError | None = None
        self.refused_since = inf
        self.races_lost = 0  # For a released Lease, since this candidate last led.
        self._timing = timing
        self._patience = timing.patience
        self._spread = 1 - jitter / 4  # Keeps candidates that failed together from retrying so.
        self._unanswered = 0
        self._silent_since = inf
        self._failures = 0
        self._jitter = jitter

    @property
    def stagger(self) -> float:
        """Follower 5: how long to let a release go by. To lose often is a sign of a crowd, whose
        writes would all conflict, and hold up the winner's."""
        if not self.races_lost:
            return 0.0
        share = (self._jitter + 0.618 * self.races_lost) % 1  # Nobody is always last.
        return share * backoff(self.races_lost, FIRST_STAGGER, LONGEST_STAGGER)

    def next_errand(self) -> None:
        self.errand += 1
        self.due_at = -inf
        self._unanswered = 0

    def send(self, now: float) -> bool:
        """Count a request. Holder 4: say whether it joins an unanswered one."""
        joins = self._unanswered > 0
        if not joins:
            self._silent_since = now
        elif not self.error and now - self._silent_since >= self._timing.renew_deadline / 2:
            self.error = BackendError(f"no answer for {now - self._silent_since:.1f} s")
        self._unanswered += 1
        self.due_at = now + self._patience
        return joins

    def succeed(self) -> None:
        self.error, self.refused_since = None, inf
        self.next_errand()

    def progress(self) -> None:
        """The candidate got somewhere, so the next failure is a first one."""
        self._failures = 0

    def fail(self, error: BackendError, now: float, deadline: float) -> None:
        self.error = error
        self.refused_since = min(self.refused_since, now) if error.refused else inf
        self._unanswered = max(self._unanswered - 1, 0)
        if not self._unanswered:
            self.pause(now, deadline, error.retry_after)

    def pause(self, now: float, deadline: float, asked: float = 0.0) -> None:
        """Back off. A holder tries more often as its `deadline` nears."""
        self._failures += 1
        first = self._patience / 10
        pause = backoff(self._failures, first, self._patience) * self._spread
        pause = max(pause, min(asked, self._timing.lease_duration))
        self.due_at = now + min(pause, max((deadline - now) / 3, first))

    def hurry(self, now: float, patience: float) -> None:
        """From now on, wait for no reply longer than `patience`."""
        self._patience = min(self._patience, patience)
        self.due_at = min(self.due_at, now + patience if self._unanswered else now)
