"""The requests to the backend, and the notices, that only a `Member` has."""

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.shards.names import Shard, ShardOrKey


@attrs.frozen(kw_only=True)
class ListCheckpoints(m.List):
    """List the checkpoint Leases of all keys and shards, also from other numbers of shards."""


@attrs.frozen
class SeatFenced(m.ShardNotice):
    """This replica is releasing the seat (the own Lease) of another that has died or stopped
    renewing, to free its shards (rule 'shard 6' in docs/protocol.md). The notice is repeated with
    each try of that write."""

    seat: int
    holder: str
    version: int
    """The version of the holder's last write, on which the release is conditional."""
    has_died: bool = attrs.field(eq=False)
    """Whether there is proof that the holder died. Else it has not renewed for its lease
    duration."""


@attrs.frozen
class CheckpointsPutBack(m.ShardNotice):
    """The checkpoint Lease of the shard or key `unit` was deleted or showed older values, and this
    replica has written back the values that it remembered."""

    unit: ShardOrKey
    is_latest: bool
    """Whether this process was the last owner of the shard or key. Else it knew the values only
    from listing the Leases, and they may be out of date."""


@attrs.frozen
class CheckFailed(m.ShardNotice):
    """The checkpoint Lease of the shard or key `unit` could not be read or restored. If `unit` is
    `None`, the list of all such Leases failed. Either is tried again later."""

    unit: ShardOrKey | None
    error: BackendError


@attrs.frozen
class SchedulesCarriedOver(m.ShardNotice):
    """The number of shards has changed from `from_count`, and the schedules of `shard` go on from
    where the old shards left off (rule 'shard 14' in docs/protocol.md)."""

    shard: Shard
    from_count: int
    unfinished: tuple[str, ...]
    """The schedules whose last slot only part of the old shards had finished."""
    dropped_triggers: tuple[str, ...]
    """The schedules for which one of the old shards still had a triggered run to do."""
