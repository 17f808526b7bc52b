"""Keeps a change in the number of shards (the *count*) from silently losing checkpoints.

Another count gives most keys another shard, so checkpoints by shard number cannot be carried over.
A shard that went on without them would start from nothing, or from what it saved before the last
change. The same holds when an application changes from shard numbers to keys, or back. See rule
'shard 13' in docs/protocol.md.
"""

from aioleader._core.errors import ConfigurationError
from aioleader._core.saved import Section
from aioleader._core.shards.checkpoints.copies import Copies, Recency
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import LeaseNames, ShardOrKey


class OtherCounts:
    def __init__(self, names: LeaseNames, copies: Copies) -> None:
        self._names, self._copies = names, copies
        # For each number of shards that has been in use, how recently any of them saved.
        self._latest: dict[int, Recency] = {}
        self._refused: dict[int, ShardOrKey] = {}  # By shard, the last shard or key refused.

    def on_listed(self) -> None:
        self._latest = {}
        for unit in self._copies.with_values:
            if (copy := self._copies.get(unit, Section.STATE)) and copy.has_values:
                latest = self._latest.get(unit.count, copy.recency)
                self._latest[unit.count] = max(latest, copy.recency)

    @property
    def holds_up_a_shard(self) -> bool:
        """Whether a shard or key still cannot load, since another number of shards saved later."""
        return any(self.later_count(unit) is not None for unit in self._refused.values())

    def later_count(self, unit: ShardOrKey) -> int | None:
        """The other number of shards under which checkpoints were last saved, if that was after the
        shard or key `unit` last saved. The number 0 stands for checkpoints by key."""
        others = [(at, count) for count, at in self._latest.items() if count != unit.count]
        # Safety rule (shard 13): no-load-if-other-count-saved-later
        if others:
            (saved_at, count), own = max(others), self._copies.get(unit, Section.STATE)
            if (
                own is None
                # Safety rule (shard 13): own-checkpoints-may-be-outdated
                or own.recency < saved_at
            ):
                return count
        return None

    def refusal(self, unit: ShardOrKey, shard: int) -> ConfigurationError | None:
        """The error for a shard's or key's first load or save, if its checkpoints are outdated."""
        if (count := self.later_count(unit)) is None:
            return None
        self._refused[shard], name = unit, self._names.name
        target = self._names.checkpoint_of(unit)
        if isinstance(unit, Key):
            saved, back, clear = "by shard number", "a version without keys=", "by-number"
            target = f"{name} --key KEY"
        elif count == Key.count:
            saved, back, clear = "by key", "a version with keys=", "by-key"
        else:
            saved, back, clear = f"with count={count}", f"count={count}", "other-counts"
        return ConfigurationError(
            f"the shards {name} last saved checkpoints {saved}, so {unit} has none that are up to "
            f"date. Go back to {back}; or move its values over with 'aioleader state {target} "
            f"--set {'NAME' if isinstance(unit, Key) else 'KEY'}=JSON'; or discard the old ones "
            f"with 'aioleader state {name} --clear {clear}'"
        )
