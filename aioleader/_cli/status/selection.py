"""Which of the Leases that `aioleader status` sees it shows, and which it sums up as shards."""

from collections.abc import Sequence

from aioleader._cli.monitor import Update
from aioleader._cli.shard_status import ShardSplitter, ShardsStatus


class Selection:
    """`name` is the command's argument. A seat that it names is shown as any Lease is."""

    def __init__(self, name: str | None) -> None:
        self._name, self._splitter = name, ShardSplitter()

    def of(self, updates: Sequence[Update]) -> tuple[list[Update], list[ShardsStatus]]:
        others, shards = self._splitter.split(updates)
        if self._name is None:
            return others, list(shards.values())
        named = [update for update in updates if update.name == self._name]
        return named, [shards[self._name]] if self._name in shards else []
