"""The table: who the members are, and which of them should own each shard.

It is stored in the Lease `NAME.shards` (rule 'shard 5' in docs/protocol.md), and is only a plan.
What keeps two owners apart is in `claims.py` and `seats.py`. So a wrong table can cause needless
moves and delays, but never gives a shard two owners.
"""

import json
import zlib
from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property
from typing import Any

import attrs
from attrs.validators import in_, instance_of

from aioleader._core.record import TABLE_FORMAT, Json
from aioleader._core.shards.names import MOST_SEATS, MOST_SHARDS
from aioleader._core.timing import INT32_MAX

NOBODY = 0xFF


class Unreadable(Enum):
    GARBLED = auto()
    NEWER = auto()


def _up_to(most: int) -> Any:
    return [instance_of(int), in_(range(1, most + 1))]


@attrs.frozen(kw_only=True)
class Entry:
    """What the table that assigns shards says of one member's term on its seat (its own Lease).

    Only that member changes its entry.
    """

    term: str = attrs.field(validator=instance_of(str))
    uid: str = attrs.field(validator=instance_of(str))
    """The uid of the seat's Lease. If that Lease is gone or replaced, a new replica waits
    `duration` seconds before it starts any shard."""
    token: int = attrs.field(validator=instance_of(int))
    duration: int = attrs.field(validator=_up_to(INT32_MAX))
    count: int = attrs.field(validator=_up_to(MOST_SHARDS))
    settled: bool = False
    """Whether its `settle` time has passed, so that it may take shards from live members."""
    leaving: bool = False
    stuck: bool = False
    """Whether work of a shard that it was to give up has outlasted the shutdown grace."""
    keeps_count: bool = False
    """Whether its stuck work has held up a change in the number of shards during this term."""
    unknown: Json = attrs.field(factory=dict, eq=False, repr=False)
    """The keys that a later version of aioleader has added, which are written back."""


@attrs.frozen
class Table:
    members: Mapping[int, Entry]
    """The entries, by the number of their seat."""
    owners: bytes
    """For each shard, the K of its assigned owner's Lease `NAME.seat-K`, or `NOBODY`."""
    unknown: Json = attrs.field(factory=dict, eq=False, repr=False)

    @classmethod
    def empty(cls, count: int) -> "Table":
        return cls({}, bytes([NOBODY]) * count)

    @property
    def count(self) -> int:
        return len(self.owners)

    @cached_property
    def masks(self) -> dict[int, int]:
        """Each member's shards, by seat."""
        masks = dict.fromkeys(self.members, 0)
        for shard, seat in enumerate(self.owners):
            if seat != NOBODY:
                masks[seat] |= 1 << shard
        return masks

    @cached_property
    def loads(self) -> dict[int, int]:
        """How many shards each member has, by seat."""
        return {seat: mask.bit_count() for seat, mask in self.masks.items()}


_ENTRY_KEYS = {
    "term": "term",
    "uid": "uid",
    "token": "token",
    "duration": "duration",
    "count": "count",
    "settled": "settled",
    "leaving": "leaving",
    "stuck": "stuck",
    "keepsCount": "keeps_count",
}
"""The keys of a stored entry, each with its field of `Entry`."""


def table_text(table: Table) -> str:
    members = {
        str(seat): entry.unknown
        | {key: getattr(entry, field) for key, field in _ENTRY_KEYS.items()}
        for seat, entry in table.members.items()
    }
    fields = table.unknown | {"v": TABLE_FORMAT, "members": members, "owners": table.owners.hex()}
    return _compact(fields | {"crc": _checksum(fields)})


def format_of_newer(text: str) -> int:
    """The format of a table that `read_table` found to be newer."""
    return int(json.loads(text)["v"])


def read_table(text: str) -> Table | Unreadable:
    try:
        fields = json.loads(text)
        if type(fields["v"]) is int and fields["v"] > TABLE_FORMAT:
            return Unreadable.NEWER
        # An outside edit breaks the checksum, so nobody acts on a made-up member or owner.
        checksum = fields.pop("crc")
        return _read(fields) if checksum == _checksum(fields) else Unreadable.GARBLED
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return Unreadable.GARBLED


def _read(fields: Json) -> Table | Unreadable:
    members = {
        int(seat): Entry(
            **{field: entry.pop(key) for key, field in _ENTRY_KEYS.items()}, unknown=entry
        )
        for seat, entry in fields.pop("members").items()
    }
    owners = bytes.fromhex(fields.pop("owners"))
    is_sound = (
        0 < len(owners) <= MOST_SHARDS
        and all(0 <= seat < MOST_SEATS for seat in members)
        and set(owners) <= {NOBODY, *members}
    )
    return Table(members, owners, fields) if is_sound else Unreadable.GARBLED


def _compact(fields: Any) -> str:
    return json.dumps(fields, separators=(",", ":"), sort_keys=True)


def _checksum(fields: Json) -> int:
    return zlib.crc32(_compact(fields).encode())
