"""What shards and keys (*units* of work) have in common, and how logs and errors name them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import groupby
from typing import TYPE_CHECKING
from urllib.parse import quote

from aioleader._core.names import quoted

if TYPE_CHECKING:
    from aioleader._core.messages import Unit

KEYS_NAMED = 5
LEAST_GRACE = 0.5
"""Work needs a moment to unwind after its last cancel, so it never counts as stuck before this many
seconds. Otherwise a `shutdown_grace` of 0 would make every move of a shard look stuck."""


def describe_unit(unit: int | str) -> str:
    """Such as "shard 3" or "key 'acme'"."""
    return f"shard {unit}" if isinstance(unit, int) else f"key {quoted(unit)}"


def term_name(name: str, unit: Unit) -> str:
    """The value of `Term.name`. Users store it in their fencing tables: never change its form."""
    if isinstance(unit, str):
        return f"{name}/key/{quote(unit, safe='', errors='surrogatepass')}"
    return name if unit is None else f"{name}/shard/{unit}"


def of_unit(unit: Unit) -> str:
    """Words to put after a job's name, such as " of shard 3". For an election they are empty."""
    return "" if unit is None else f" of {describe_unit(unit)}"


def describe_units(units: Collection[Unit], total: int = 0) -> str:
    """Such as "shards 0-3, 7", or "keys 'a', 'b', 'c', 'd', 'e' and 12 more".

    Give the `total` if `units` has only some of them.
    """
    if keys := sorted(unit for unit in units if isinstance(unit, str))[:KEYS_NAMED]:
        kind, named, shown = "key", ", ".join(map(quoted, keys)), len(keys)
    else:
        shards = sorted(unit for unit in units if isinstance(unit, int))
        kind, named, shown = "shard", as_spans(shards), len(shards)
    more = max(total, len(units)) - shown
    return f"{kind}{'' if shown == 1 else 's'} {named}{f' and {more} more' if more else ''}"


def as_spans(numbers: Iterable[int]) -> str:
    """Rising numbers as text, such as "0-3, 7"."""
    spans = []
    # Within a span of consecutive numbers, each number is the same distance from its index.
    for _, group in groupby(enumerate(numbers), lambda each: each[1] - each[0]):
        first, *rest = (number for _, number in group)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(spans)
