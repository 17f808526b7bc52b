"""The checkpoint Leases that a member is using, and which may be read or written now."""

from collections import OrderedDict
from math import inf

from aioleader._core import messages as m
from aioleader._core.shards.checkpoints.lease import CheckpointLease
from aioleader._core.shards.names import ShardOrKey

MOST_AT_ONCE = 64
"""At most this many Leases may have a read or write under way, and the rest wait in a queue. In an
outage, the retries of thousands would stall the event loop, which also has to renew the replica's
own Lease."""


class OpenLeases:
    """The checkpoint Leases that a member is using.

    These methods are called on every event, so none may get slower with thousands of Leases.
    """

    def __init__(self) -> None:
        self.by_unit: dict[ShardOrKey, CheckpointLease] = {}
        self.by_route: dict[m.Route | None, CheckpointLease] = {}
        self._by_shard: dict[int | None, dict[ShardOrKey, None]] = {}  # Each is an ordered set.
        self._active: dict[CheckpointLease, float] = {}  # Each with the time of its next request.
        self._queue: OrderedDict[CheckpointLease, None] = OrderedDict()

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def wake_at(self) -> float:
        return min(self._active.values(), default=inf)

    def in_shard(self, shard: int) -> list[ShardOrKey]:
        return list(self._by_shard.get(shard, ()))

    def add(self, lease: CheckpointLease) -> None:
        self.by_unit[lease.unit] = self.by_route[lease.route] = lease
        self._by_shard.setdefault(lease.shard, {})[lease.unit] = None

    def remove(self, lease: CheckpointLease) -> None:
        """Stop using `lease`. Answers to its reads and writes are ignored from now on."""
        del self.by_unit[lease.unit], self.by_route[lease.route]
        del self._by_shard[lease.shard][lease.unit]
        self._active.pop(lease, None)
        self._queue.pop(lease, None)

    def update(self, lease: CheckpointLease, *, requeue: bool = False, first: bool = False) -> None:
        """Call this after each change to `lease`.

        With `requeue` it goes behind the other Leases that wait to send a request, and with `first`
        it goes ahead of them.
        """
        if requeue or not lease.is_busy:
            self._active.pop(lease, None)
        if lease in self._active:
            self._active[lease] = lease.request_at
        elif lease.is_busy:
            self._queue[lease] = None
            if first:
                self._queue.move_to_end(lease, last=False)
        else:
            self._queue.pop(lease, None)

    def send(self, now: float) -> list[m.Request]:
        while self._queue and len(self._active) < MOST_AT_ONCE:
            lease, _ = self._queue.popitem(last=False)
            self._active[lease] = lease.request_at
        if now < self.wake_at:
            return []
        due = [lease for lease, request_at in self._active.items() if now >= request_at]
        requests = [lease.send(now) for lease in due]
        self._active |= {lease: lease.request_at for lease in due}
        return requests
