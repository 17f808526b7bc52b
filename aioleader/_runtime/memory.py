"""What this process remembers of a Lease from one run to the next.

Each `leader()` call is a new participant, and so is each new `Election`. Without this they would
forget the saved data that they may have to restore after a deletion, and the scheduled runs that
they finished but could not record (rules 'save 7' and 'schedule 7' in docs/protocol.md).
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import attrs

from aioleader._core.record import Record
from aioleader._core.saved import NOTHING_SAVED

if TYPE_CHECKING:
    from aioleader._core.schedules.planner import EndedTry

MOST_LEASES = 256
"""A program may use any number of names, so the least recently used Leases are forgotten."""


@attrs.define
class Memory:
    copy: Record = attrs.Factory(Record)
    """An election's `saved` data, and the `version` up to which it has seen the Lease."""
    last_tries: dict[tuple[str, str], EndedTry] = attrs.Factory(dict)
    """How the latest try ended, by the schedule's name and the Lease of the shard or key that it
    ran for. A shard's number would not do, since it covers other keys once the number of shards
    changes."""


_memories: dict[Hashable, Memory] = {}


def recall(key: Hashable) -> Memory:
    """What this process remembers of the Lease `key`. It is a copy, since two elections in one
    process may use the same Lease at once."""
    known = _memories.get(key) or Memory()
    return Memory(known.copy, dict(known.last_tries))


def remember(key: Hashable, memory: Memory | None) -> None:
    """Replace what is remembered under `key`. `None` forgets it."""
    _memories.pop(key, None)
    if memory and (memory.last_tries or memory.copy.saved != NOTHING_SAVED):
        _memories[key] = memory
    for oldest in list(_memories)[:-MOST_LEASES]:
        _memories.pop(oldest, None)  # An election in another thread may have removed it already.
