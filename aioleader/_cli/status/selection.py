"""Which of the Leases that `aioleader status` sees it shows, and which it sums up as shards."""

from collections.abc import Sequence

from aioleader._cli.monitor import Update
from aioleader._cli.shard_status import ShardSplitter, ShardsStatus


class Selection:
    """Sorts updates into single Leases and sets of shards, and keeps those that `name` asks for.

    If `name` is a seat (a replica's own Lease in a set of shards), it is shown as a single Lease.
    """

    def __init__(self, name: str | None) -> None:
        self._name, self._splitter = name, ShardSplitter()

    def of(self, updates: Sequence[Update]) -> tuple[list[Update], list[ShardsStatus]]:
        others, shards = self._splitter.split(updates)
        if self._name is None:
            return others, list(shards.values())
        named = [update for update in updates if update.name == self._name]
        return named, [shards[self._name]] if self._name in shards else []
