"""Holds a shard's or key's first loads and saves until its checkpoint Lease may be used."""

from math import inf

import attrs

from aioleader._core.shards.checkpoints.lease import Call
from aioleader._core.shards.names import ShardOrKey

GATHER_FOR = 0.005
"""When a shard starts, thousands of its keys may load in the same iteration of the event loop.
The first of them waits this long for the others, so that one request that lists all checkpoint
Leases can answer them all."""


@attrs.define
class Waiting:
    calls: list[Call]
    list_number: int | None
    """Our requests to list the checkpoint Leases are numbered, and this is the one that these loads
    and saves wait for. It is `None` while they wait for other keys' calls, with which they may
    share such a request."""


class FirstCalls:
    def __init__(self, count: int) -> None:
        self.gathered: dict[ShardOrKey, None] = {}
        """An ordered set of the keys for which we have yet to choose between a read of each key's
        Lease and one list of all."""
        self.gather_until = inf
        self._count = count
        self._by_shard: dict[int | None, dict[ShardOrKey, Waiting]] = {}

    def _beside(self, unit: ShardOrKey) -> dict[ShardOrKey, Waiting]:
        return self._by_shard.setdefault(unit.number_under(self._count), {})

    def join(self, unit: ShardOrKey, call: Call) -> bool:
        """Put `call` behind any waiting calls of the same shard or key. Return whether any wait."""
        if waiting := self._beside(unit).get(unit):
            waiting.calls.append(call)
        return waiting is not None

    def gather(self, unit: ShardOrKey, call: Call, now: float) -> None:
        self._beside(unit)[unit] = Waiting([call], None)
        self.gathered[unit] = None
        self.gather_until = min(self.gather_until, now + GATHER_FOR)

    def hold(self, unit: ShardOrKey, calls: list[Call], list_number: int) -> None:
        self._beside(unit)[unit] = Waiting(calls, list_number)

    def take_gathered(self) -> list[tuple[ShardOrKey, list[Call]]]:
        units, self.gathered, self.gather_until = self.gathered, {}, inf
        return [(unit, self._beside(unit).pop(unit).calls) for unit in units]

    def take_listed(self, done: int) -> list[tuple[ShardOrKey, list[Call]]]:
        """Remove and return the loads and saves whose list of checkpoint Leases has ended.

        Those list requests are numbered, and `done` is the number of the last one that has ended.
        """
        due = []
        for waiting in self._by_shard.values():
            for unit, each in list(waiting.items()):
                if each.list_number is not None and each.list_number <= done:
                    due.append((unit, waiting.pop(unit).calls))
        self._by_shard = {shard: waiting for shard, waiting in self._by_shard.items() if waiting}
        return due

    def drop(self, unit: ShardOrKey) -> None:
        self._beside(unit).pop(unit, None)
        self.gathered.pop(unit, None)

    def drop_shard(self, shard: int) -> None:
        for unit in self._by_shard.pop(shard, ()):
            self.gathered.pop(unit, None)
