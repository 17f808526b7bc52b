"""The list that the user's `keys` function returns: what is accepted, and each shard's part."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._core.shards.keys import LONGEST_KEY, MOST_KEYS, shard_of

MOST_ENTRIES = 10 * MOST_KEYS
"""The most entries that `keys=` may return, counting duplicates. It stops a generator that never
ends."""


def checked_keys(result: object) -> frozenset[str]:
    """Check what the user's `keys` function returned, and return it as a set.

    One bad entry raises `ConfigurationError` for the whole list. Skipping that entry would stop the
    work of a key that was merely given in the wrong form.
    """
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise ConfigurationError(
            f"keys= returned a value of type {type(result).__name__}: return a list of strings"
        )
    entries = list(islice(result, MOST_ENTRIES + 1))
    if set(map(type, entries)) - {str}:  # This is the quick test for the usual, good list.
        entries = [_plain_string(entry) for entry in entries]
    keys = frozenset(entries)
    if len(keys) > MOST_KEYS or len(entries) > MOST_ENTRIES:
        raise ConfigurationError(
            f"keys= returned more than {MOST_KEYS:,} keys: list fewer, or leave keys= out and "
            "have the job of each shard find its own with shard_for()"
        )
    if len(longest := max(keys, key=len, default="")) > LONGEST_KEY:
        raise ConfigurationError(
            f"keys= returned a key of {len(longest):,} characters, which begins with "
            f"{quoted(longest[:40])}: a key has at most {LONGEST_KEY:,}, so use an id or a hash"
        )
    return keys


def _plain_string(entry: object) -> str:
    """A subclass of `str`, such as a `StrEnum`, counts as its text."""
    if isinstance(entry, str):
        return str.__str__(entry)
    is_row = hasattr(entry, "__getitem__") and not isinstance(entry, bytes)
    remedy = "return one column of each row" if is_row else "convert each key to a str"
    raise ConfigurationError(
        f"keys= returned a list with an entry of type {type(entry).__name__}: {remedy}"
    )


class KeysByShard:
    def __init__(self, count: int) -> None:
        self.keys = frozenset[str]()
        self._count = count
        self._by_shard: dict[int, set[str]] = defaultdict(set)

    def of_shard(self, shard: int) -> list[str]:
        return sorted(self._by_shard.get(shard, ()))

    def replace(self, keys: frozenset[str]) -> tuple[list[str], list[str]]:
        """Switch to the list `keys`. Returns the keys that were added, and those removed."""
        added, removed = sorted(keys - self.keys), sorted(self.keys - keys)
        for key in added:
            self._by_shard[shard_of(key, self._count)].add(key)
        for key in removed:
            self._by_shard[shard_of(key, self._count)].remove(key)
        if added or removed:  # Else keep the old strings, which the running keys' terms share.
            self.keys = keys
        return added, removed
