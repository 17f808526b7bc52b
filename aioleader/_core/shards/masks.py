"""Sets of shards as integers: shard N is in the set if bit N is.

A member compares such sets whenever any member renews its Lease. As integers, that costs next to
nothing even for thousands of shards.
"""

import re
from collections.abc import Iterable

from aioleader._core.units import as_spans

ALL = -1


def mask_of(shards: Iterable[int]) -> int:
    return sum(1 << shard for shard in set(shards))


def shards_in(mask: int) -> tuple[int, ...]:
    """The numbers of the shards in `mask`. The search skips unset bits faster than a loop would."""
    return tuple(bit.start() for bit in re.finditer("1", f"{mask:b}"[::-1]))


def describe(mask: int) -> str:
    """The shards in `mask` as text, such as "0-3, 7"."""
    return as_spans(shards_in(mask))
