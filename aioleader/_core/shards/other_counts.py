"""Keeps a change of count from resetting a cursor in silence (shard 13).

Another count gives most keys another shard, so its checkpoints cannot be carried over. A shard
that went on without them would start from nothing, or from what it saved before the last change.
"""

from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.shards.checkpoint_lists import CheckpointLists
from aioleader._core.shards.copies import Copies
from aioleader._core.shards.names import LeaseNames, Shard
from aioleader._core.timing import Timing


class OtherCounts:
    """Holds a shard's first load or save until a list shows that no other count saved later."""

    def __init__(
        self, names: LeaseNames, count: int, timing: Timing, copies: Copies, lists: CheckpointLists
    ) -> None:
        self._names, self._count, self._timing = names, count, timing
        self._copies, self._lists = copies, lists
        self._latest: Shard | None = None  # The shard of another count that saved last.
        self._listed = 0  # The number of the last list that was answered.
        self._needed = 1  # No list before this one tells what other counts hold now.
        self._held: list[tuple[int, int, m.Save | m.Load]] = []  # The awaited list, shard and call.
        self._refused: set[int] = set()

    @property
    def holds_up_a_shard(self) -> bool:
        return any(map(self._is_outdated, self._refused))

    def on_first_shard_started(self) -> None:
        """Another count can run only while this member has no shard. So one list from now on does
        for all the shards that it starts, until it has none again."""
        # Safety rule (shard 13): new-list-after-having-no-shard
        self._needed = self._lists.next

    def on_ended(self, mask: int) -> None:
        self._held = [held for held in self._held if not mask >> held[1] & 1]

    def admits(self, shard: int, call: m.Save | m.Load) -> bool:
        """If not, `on_list_ended` gives the verdict."""
        lists = self._lists
        if self._listed < self._needed:
            awaited, at = max(self._needed, lists.done + 1), -inf
        elif self._is_outdated(shard):
            # Only a new list refuses, since an operator may have moved the checkpoints by now.
            awaited, at = lists.next, lists.sent_at + self._timing.retry_period
        else:
            return True
        if awaited == lists.next:
            lists.ask(at)
        self._held.append((awaited, shard, call))
        return False

    def on_list_ended(
        self, failure: BackendError | None
    ) -> list[tuple[int, m.Save | m.Load, BackendError | ConfigurationError | None]]:
        """Returns the calls that waited for that list, each with the error that refuses it."""
        done = self._lists.done
        if not failure:
            self._listed, self._latest = done, self._copies.latest_of_other_counts(self._count)
        due = [(shard, call) for awaited, shard, call in self._held if awaited <= done]
        self._held = [held for held in self._held if held[0] > done]
        return [(shard, call, failure or self._refusal(shard)) for shard, call in due]

    def _is_outdated(self, shard: int) -> bool:
        # Safety rule (shard 13): no-load-if-other-count-saved-later
        return bool(self._latest and self._copies.is_older(Shard(shard, self._count), self._latest))

    def _refusal(self, shard: int) -> ConfigurationError | None:
        if not (self._latest and self._is_outdated(shard)):
            return None
        self._refused.add(shard)
        name, lease = self._names.name, self._names.checkpoint(shard, self._count)
        return ConfigurationError(
            f"the shards {name} last saved checkpoints with count={self._latest.count}, so shard "
            f"{shard} of {self._count} has none that are up to date. Go back to "
            f"count={self._latest.count}; or move this shard's values over with 'aioleader state "
            f"{lease} --set KEY=JSON'; or discard the other count's with 'aioleader state {name} "
            "--clear other-counts'"
        )
