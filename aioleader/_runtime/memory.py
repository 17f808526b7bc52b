"""What this process remembers of a Lease from one run of an election to the next.

Each `leader()` call is a new candidate, and so is each new `Election`. Without this they would
forget the saved data that they may have to restore (save 7), and the runs that they finished but
could not record (schedule 7).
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
"""A program may use any number of names, so those that it used longest ago are forgotten."""


@attrs.frozen
class Memory:
    copy: Record = attrs.Factory(Record)
    """Only its `saved` data, and the `version` up to which the Lease was seen."""
    last_tries: dict[str, EndedTry] = attrs.Factory(dict)
    """By the name of the schedule."""


_memories: dict[Hashable, Memory] = {}


def recall(key: Hashable) -> Memory:
    known = _memories.get(key) or Memory()
    return Memory(known.copy, dict(known.last_tries))


def remember(key: Hashable, memory: Memory) -> None:
    """This replaces what was remembered under `key`."""
    _memories.pop(key, None)
    if memory.copy.saved != NOTHING_SAVED:
        _memories[key] = memory
    for oldest in list(_memories)[:-MOST_LEASES]:
        _memories.pop(oldest, None)  # Another thread may have been quicker.
