"""The requests and notices that only a `Member` has."""

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.shards.names import Shard, ShardOrKey


@attrs.frozen(kw_only=True)
class ListCheckpoints(m.List):
    """List the checkpoint Leases of all counts and all keys."""


@attrs.frozen
class SeatFenced(m.ShardNotice):
    """This member is releasing the seat of another that is dead or silent (shard 6). The notice
    is repeated with each try of that write."""

    seat: int
    holder: str
    version: int
    """The version of the holder's last write, on which the release is conditional."""
    has_died: bool = attrs.field(eq=False)
    """Whether there is proof that it died. Else it has not renewed for its lease duration."""


@attrs.frozen
class CheckpointsPutBack(m.ShardNotice):
    """The checkpoint Lease of `unit` was deleted or showed older values, and this member has
    written its copy back."""

    unit: ShardOrKey
    is_latest: bool
    """Whether this process was the last owner. Else its copy came from a list, and may be old."""


@attrs.frozen
class CheckFailed(m.ShardNotice):
    """The checkpoint Lease of `unit` could not be read or written back. With `None`, the list of
    all such Leases failed. Either is tried again later."""

    unit: ShardOrKey | None
    error: BackendError


@attrs.frozen
class SchedulesCarriedOver(m.ShardNotice):
    """The schedules of `shard` go on from where the shards of `from_count` left off (shard 14)."""

    shard: Shard
    from_count: int
    unfinished: tuple[str, ...]
    """The schedules whose last slot only some of those shards had finished."""
    dropped_triggers: tuple[str, ...]
    """The schedules for which one of those shards still had a triggered run to do."""
