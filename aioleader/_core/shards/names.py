"""The names of the Leases that a set of shards uses, and the limits on shards and replicas."""

import re
from enum import Enum, auto
from typing import NamedTuple

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_name, quoted
from aioleader._core.shards.keys import DIGEST_LENGTH, Key
from aioleader._core.store import NameFilter

MOST_SHARDS = 4096
MOST_SEATS = 128
CHECKPOINT_LABEL = "aioleader/checkpoint"
"""The label of checkpoint Leases. There may be thousands, so the watch of the seats skips them."""
_LONGEST_NAME = 253 - len(f".checkpoint-{MOST_SHARDS - 1}-of-{MOST_SHARDS}")
_KEY_INFIX = ".checkpoint-key-"
_LONGEST_WITH_KEYS = 253 - len(_KEY_INFIX) - DIGEST_LENGTH


def check_count(count: int) -> int:
    if type(count) is int and 1 <= count <= MOST_SHARDS:
        return count
    raise ConfigurationError(
        f"count={quoted(count)} is no number of shards: give a whole number from 1 to {MOST_SHARDS}"
    )


def check_shards_name(name: str) -> str:
    if isinstance(name, str) and len(name) > _LONGEST_NAME:
        raise ConfigurationError(
            f"{quoted(name)} leaves no room for the names of its seats and checkpoints: use at "
            f"most {_LONGEST_NAME} characters"
        )
    return check_name(name, "name for shards")


class LeaseKind(Enum):
    TABLE = auto()
    SEAT = auto()
    CHECKPOINT = auto()
    REQUESTS = auto()


def split_lease_name(lease: str) -> tuple[str, LeaseKind] | None:
    """If a set of shards could use a Lease of this name, return the set's name and that use.

    This goes by the name alone, so the Lease may in fact be an election's.
    """
    name, _, ending = lease.rpartition(".")
    if not name or len(name) > _LONGEST_NAME:
        return None
    if ending == "shards":
        return name, LeaseKind.TABLE
    if ending == "shard-requests":
        return name, LeaseKind.REQUESTS
    if re.fullmatch("seat-[0-9]+", ending):
        return name, LeaseKind.SEAT
    if re.fullmatch("checkpoint-[0-9]+-of-[0-9]+", ending) or split_checkpoint_name(lease):
        return name, LeaseKind.CHECKPOINT
    return None


class Shard(NamedTuple):
    """Shard `number` of `count`. Shard 0 of 8 and shard 0 of 16 have separate checkpoints."""

    number: int
    count: int  # type: ignore[assignment]  # It hides `tuple.count`, which nothing needs.

    def number_under(self, count: int) -> int | None:
        """This shard's number, or `None` if it belongs to a total other than `count`."""
        return self.number if count == self.count else None

    def __str__(self) -> str:
        return f"shard {self.number} of {self.count}"


ShardOrKey = Shard | Key
"""Whatever has a checkpoint Lease of its own."""


def split_checkpoint_name(lease: str) -> tuple[str, ShardOrKey] | None:
    """If a set of shards would keep checkpoints in a Lease of exactly this name, return the set's
    name, and the shard or key that the Lease is for."""
    name, _, digest = lease.rpartition(_KEY_INFIX)
    if name and re.fullmatch(f"[0-9a-f]{{{DIGEST_LENGTH}}}", digest):
        return name, Key(digest)
    found = re.fullmatch(r"(.+)\.checkpoint-(0|[1-9][0-9]{0,3})-of-([1-9][0-9]{0,3})", lease)
    if found and len(found[1]) <= _LONGEST_NAME and int(found[2]) < int(found[3]) <= MOST_SHARDS:
        return found[1], Shard(int(found[2]), int(found[3]))
    return None


def check_own_lease_name(name: str, what: str = "Lease name") -> str:
    """Check the name of a Lease that is to have a holder. Refuse names that `Shards` uses.

    An outside holder of a seat (a replica's own Lease) would keep every shard from starting, and
    one of a checkpoint Lease would share that shard's saved values. Only the exact names that
    shards use are refused. `NAME.shards` is allowed: the assignment of shards to replicas and an
    election use different parts of that Lease, so both work.
    """
    shards, kind = split_lease_name(check_name(name, what)) or ("", None)
    if kind is LeaseKind.SEAT and LeaseNames(shards).seat_number(name) is not None:
        role = "a seat"
    elif split_checkpoint_name(name):
        role = "checkpoints"
    else:
        return name
    raise ConfigurationError(
        f"{quoted(name)} cannot be a {what}, since Shards({shards!r}) keeps {role} in a Lease of "
        f"that name: choose another, such as {'-'.join(name.rsplit('.', 1))!r}"
    )


@attrs.frozen
class LeaseNames:
    name: str = attrs.field(converter=check_shards_name)

    @property
    def table(self) -> str:
        return f"{self.name}.shards"

    @property
    def requests(self) -> str:
        """The Lease that queues operators' triggers, pauses, resumes and cancels of schedules.

        It is created on first use.
        """
        return f"{self.name}.shard-requests"

    def seat(self, number: int) -> str:
        return f"{self.name}.seat-{number}"

    def checkpoint(self, shard: int, count: int) -> str:
        return f"{self.name}.checkpoint-{shard}-of-{count}"

    def checkpoint_of(self, unit: ShardOrKey) -> str:
        if isinstance(unit, Key):
            return f"{self.name}{_KEY_INFIX}{unit.digest}"
        return self.checkpoint(*unit)

    def check_room_for_keys(self) -> None:
        """The names of keys' Leases are longer than any other that shards use."""
        if len(self.name) > _LONGEST_WITH_KEYS:
            raise ConfigurationError(
                f"{quoted(self.name)} leaves no room for the names of its keys' Leases: use at "
                f"most {_LONGEST_WITH_KEYS} characters"
            )

    @property
    def checkpoints(self) -> NameFilter:
        """Matches all checkpoint Leases, for any key or number of shards, and perhaps others."""
        return NameFilter(prefix=f"{self.name}.checkpoint-", label=CHECKPOINT_LABEL)

    @property
    def watched(self) -> NameFilter:
        """Matches `NAME.shards`, `NAME.seat-K` and `NAME.shard-requests`, and perhaps others."""
        return NameFilter(prefix=f"{self.name}.s", skip_label=CHECKPOINT_LABEL)

    def seat_number(self, lease: str) -> int | None:
        """The K of a Lease named `NAME.seat-K`, or `None` if it is no seat of this set of
        shards."""
        name, _, number = lease.rpartition(".seat-")
        if name == self.name and re.fullmatch("0|[1-9][0-9]{0,2}", number):
            return int(number) if int(number) < MOST_SEATS else None
        return None
