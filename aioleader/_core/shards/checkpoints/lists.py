"""When a member lists the checkpoint Leases.

Members do not watch them, since each would then hear every save of all the others. One list shows
which of them were deleted, which keys have one, and whether any were saved under another number of
shards. The rules are 'shard 12', 'shard 13' and 'shard 15' in docs/protocol.md.
"""

from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.lease.retries import RetrySchedule
from aioleader._core.shards.messages import ListCheckpoints
from aioleader._core.shards.names import LeaseNames, ShardOrKey
from aioleader._core.store import Purpose
from aioleader._core.timing import Timing

LIST_PERIOD = 60.0
"""A member that knows of any saved values lists their Leases at least this often."""


class CheckpointLists:
    """Sends the requests that list all checkpoint Leases, one at a time, and numbers them.

    A caller that needs a list which is sent after this moment remembers `next`, calls `ask`, and
    waits until `done` reaches the remembered number.
    """

    def __init__(self, names: LeaseNames, timing: Timing, jitter: float) -> None:
        self.route = m.Route(names.checkpoints.prefix)
        self._names = names.checkpoints
        self.done = 0
        """The number of the last list request that was answered or given up."""
        self.first_current = 1
        """The number of the first list request that is recent enough to show all that was saved
        under other numbers of shards."""
        self.seen_since: set[ShardOrKey] = set()
        """The shards and keys whose Lease we have read or written since the last list was sent."""
        self.sent_at = -inf
        self.round_trip = 0.0
        """How long the last list request took. With thousands of Leases that may be seconds."""
        self.often_until = -inf
        """Until this time, we list the checkpoint Leases three times in each lease duration."""
        self._retries, self._timing = RetrySchedule(timing, jitter), timing
        # The numbers of the last list request that was sent, and of the last that succeeded.
        self._sent = self._succeeded = 0
        self._asked_for = inf
        self._failing_since = inf
        self._repeat_at = -inf

    @property
    def next(self) -> int:
        return self._sent + 1

    @property
    def is_current(self) -> bool:
        return self._succeeded >= self.first_current

    def on_lease_seen(self, unit: ShardOrKey) -> None:
        if self._sent > self.done:
            self.seen_since.add(unit)

    def ask(self, at: float) -> None:
        self._asked_for = min(self._asked_for, at)

    def ask_soon(self) -> None:
        """List the checkpoint Leases again a third of a lease duration after the last time.

        While Leases are being deleted one by one, a list after each deletion would be too many.
        """
        self.ask(self.sent_at + self._timing.lease_duration / 3)

    def request_at(self, has_values: bool) -> float:
        if self._sent > self.done:
            return max(self._retries.due_at, self._repeat_at)
        # Safety rule (shard 12): checkpoints-are-listed-periodically
        at_rest = self.sent_at + LIST_PERIOD if has_values else inf
        return max(min(self._asked_for, at_rest), self._retries.due_at)

    def send(self, now: float) -> ListCheckpoints:
        if self._sent == self.done:  # Else this repeats the list that is under way.
            self._sent, self.sent_at, self._asked_for = self._sent + 1, now, inf
            self.seen_since = set()
            if now + self._timing.lease_duration / 3 < self.often_until:
                self.ask_soon()
        # A list of thousands of Leases may take longer than other requests wait for an answer. To
        # repeat it that soon would only add to the load that makes it slow.
        self._repeat_at = now + max(2 * self.round_trip, now - self.sent_at)
        common = self._retries.attempt(now, Purpose.READ)
        return ListCheckpoints(route=self.route, names=self._names, **common)

    def on_queued(self, queued: m.Queued, now: float) -> None:
        self._retries.on_queued(queued.request, queued.waits, now)

    def is_ended_by(self, answer: m.Answered, now: float) -> bool:
        """Take in the backend's answer, and return whether it ends the list that is under way.

        A list ends when it succeeds, or once it has kept failing for a renew deadline.
        """
        retries, result = self._retries, answer.result
        if answer.request.id != retries.request_id:
            return False
        if isinstance(result, BackendError):
            self._repeat_at = -inf
            retries.on_failure(answer.request, result, now, inf)
            self._failing_since = min(self._failing_since, now)
            if now < self._failing_since + self._timing.renew_deadline:
                return False
            retries.start_new_request(now)
            self.ask(now + self._timing.lease_duration / 3)
        else:
            retries.on_success(now)
            retries.reset_back_off()
            self._succeeded = self._sent
            self.round_trip = now - self.sent_at if self._failing_since == inf else 0.0
        self.done, self._failing_since = self._sent, inf
        return True
