"""Keeps a change of count from resetting a cursor in silence (shard 13).

Another count gives most keys another shard, so checkpoints by shard number cannot be carried over.
A shard that went on without them would start from nothing, or from what it saved before the last
change. The same holds when an application changes from shard numbers to keys, or back.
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
        self._refused: dict[int, ShardOrKey] = {}  # For each shard, itself or one of its keys.

    def on_listed(self) -> None:
        self._latest = {}
        for unit in self._copies.with_values:
            if (copy := self._copies.get(unit, Section.STATE)) and copy.has_values:
                latest = self._latest.get(unit.count, copy.recency)
                self._latest[unit.count] = max(latest, copy.recency)

    @property
    def holds_up_a_shard(self) -> bool:
        """Whether a shard or a key that was refused would still be refused."""
        return any(self.later_count(unit) is not None for unit in self._refused.values())

    def later_count(self, unit: ShardOrKey) -> int | None:
        """The other count that saved checkpoints last, if that was after `unit` did."""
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
        """The error for a first load or save of `unit`, if it must not go on."""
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
