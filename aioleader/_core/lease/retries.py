"""When to send a request again (rule 'holder 4' in docs/protocol.md)."""

from math import inf
from typing import Any

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.store import Purpose
from aioleader._core.timing import Timing, backoff

LEAST_PATIENCE = 2.0
"""A near deadline shortens the wait for an answer to no less than this, the default hedge delay."""


class Failures:
    """Tracks whether this candidate's requests are failing, and for how long they were refused."""

    def __init__(self, report_after: float) -> None:
        self.error: BackendError | None = None
        """The latest failure, until a request succeeds."""
        self.lasting_refusal_at = inf
        """When the store will have refused our requests for long enough that we report it, or give
        up trying to release the Lease. An API server that is starting refuses everyone for a
        moment, so a single refusal is not enough."""
        self._report_after = report_after
        self.reported = False

    @property
    def report_at(self) -> float:
        """When to report that the store keeps refusing us. We report each run of refusals once."""
        return inf if self.reported else self.lasting_refusal_at

    def note(self, error: BackendError | None, now: float) -> None:
        """Take the outcome of a request: its error, or `None` for a success."""
        self.error = error
        if error and error.refused:
            self.lasting_refusal_at = min(self.lasting_refusal_at, now + self._report_after)
        else:
            self.lasting_refusal_at, self.reported = inf, False


class OwnQueue:
    """How long this candidate's requests have waited in this process's own request queue.

    That time says nothing about the server. Counted as silence, it would make an overloaded
    process send every request twice, and give up releases that it never sent.
    """

    def __init__(self) -> None:
        self.request: m.Request | None = None
        """Our request that is waiting in the process's own queue now, if any."""
        self._since = 0.0
        self._total = 0.0

    def total(self, now: float) -> float:
        return self._total + (now - self._since if self.request else 0.0)

    def set(self, request: m.Request | None, now: float) -> None:
        self._total, self._since, self.request = self.total(now), now, request


class RetrySchedule:
    """Decides when to send the current request again.

    A candidate has one request at a time, a read or one particular write, and repeats it until any
    attempt is answered. If an attempt gets no answer, the next follows after the *hedge delay*, on
    a new connection. If it fails, the next follows after a back-off.
    """

    def __init__(self, timing: Timing, jitter: float) -> None:
        self.request_id = 0
        """The id of the current request. The answer to an earlier one may have been delayed, so
        it says nothing about whether the store works now."""
        self.failures = Failures(report_after=timing.renew_deadline)
        self.queue = OwnQueue()
        self._timing = timing
        self._hedge_delay = timing.hedge_delay
        # Each candidate's pauses differ a little, so those that failed together retry apart.
        self._shortening = 1 - jitter / 4
        self._due_at = -inf
        self._deadline = inf  # That of our term at the last attempt, if we held one.
        self._unanswered = 0  # How many attempts at the current request are in flight.
        self._silent_since = inf  # When the first unanswered attempt left this process.
        self._setbacks = 0  # Failures and conflicts in a row, for the back-off.

    @property
    def due_at(self) -> float:
        # Rule (holder 4): queued-request-is-not-sent-twice
        return inf if self.queue.request else self._due_at

    def start_new_request(self, now: float) -> None:
        self.request_id += 1
        self._due_at, self._unanswered = -inf, 0
        self.queue.set(None, now)

    def send(self, now: float, deadline: float = inf) -> bool:
        """Count one more attempt at the request. Returns whether an earlier one is unanswered."""
        joins, silence = self._unanswered > 0, now - self._silent_since
        if not joins:
            self._silent_since = now
        elif not self.failures.error and silence >= self._timing.renew_deadline / 2:
            self.failures.note(BackendError(f"no answer for {silence:.1f} s"), now)
        self._unanswered += 1
        self._deadline = deadline
        self._due_at = now + self._patience(now)
        return joins

    def _patience(self, now: float) -> float:
        """How long to wait for an answer. A holder waits less as its deadline nears.

        With a lease of 120 s the hedge delay is 16 s. At that pace, a holder would lose its term to
        a silence that had ended 15 s before the deadline.
        """
        return min(self._hedge_delay, max((self._deadline - now) / 3, LEAST_PATIENCE))

    def attempt(self, now: float, purpose: Purpose) -> dict[str, Any]:
        """Like `send`, but return the fields of an `m.Request` whose answer is never too late."""
        fresh = self.send(now)
        return {"id": self.request_id, "fresh": fresh, "purpose": purpose, "useful_for": inf}

    def on_queued(self, request: m.Request, waits: bool, now: float) -> None:
        if waits and request.id == self.request_id:
            self.queue.set(request, now)
        elif request is self.queue.request:
            self.queue.set(None, now)
            self._due_at = now + self._patience(now)
            if not request.fresh:
                self._silent_since = now

    def on_success(self, now: float) -> None:
        self.failures.note(None, now)
        self.start_new_request(now)

    def on_failure(
        self, request: m.Request, error: BackendError, now: float, deadline: float
    ) -> None:
        self.on_queued(request, False, now)
        self.failures.note(error, now)
        self._unanswered = max(self._unanswered - 1, 0)
        if not self._unanswered:
            self.back_off(now, deadline, error.retry_after)

    def back_off(self, now: float, deadline: float, retry_after: float = 0.0) -> None:
        """Pause before the next attempt. A holder tries more often as its `deadline` nears."""
        self._setbacks += 1
        shortest = self._hedge_delay / 10
        pause = backoff(self._setbacks, shortest, self._hedge_delay) * self._shortening
        pause = max(pause, min(retry_after, self._timing.lease_duration))
        # Rule (holder 4): failed-requests-back-off
        self._due_at = now + min(pause, max((deadline - now) / 3, shortest))

    def reset_back_off(self) -> None:
        self._setbacks = 0

    def hurry(self, now: float, hedge_delay: float) -> None:
        """From now on, wait for no answer longer than `hedge_delay`, and end any back-off."""
        self._hedge_delay = min(self._hedge_delay, hedge_delay)
        self._due_at = min(self._due_at, now + hedge_delay if self._unanswered else now)
