"""What shards and keys (*units* of work) have in common, and how logs and errors name them."""

from __future__ import annotations

from collections.abc import Collection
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


def describe_units(units: Collection[Unit]) -> str:
    """Such as "shards 0-3, 7", or "keys 'a', 'b', 'c', 'd', 'e' and 12 more"."""
    if keys := sorted(unit for unit in units if isinstance(unit, str)):
        named = ", ".join(map(quoted, keys[:KEYS_NAMED]))
        more = f" and {len(keys) - KEYS_NAMED} more" if len(keys) > KEYS_NAMED else ""
        return f"{'key' if len(keys) == 1 else 'keys'} {named}{more}"
    shards, spans = sorted(unit for unit in units if isinstance(unit, int)), []
    # Within a span of consecutive numbers, each number is the same distance from its index.
    for _, group in groupby(enumerate(shards), lambda each: each[1] - each[0]):
        first, *rest = (shard for _, shard in group)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'shard' if len(shards) == 1 else 'shards'} {', '.join(spans)}"
