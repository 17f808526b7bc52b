"""The requests and notices that only a `Member` has."""

from collections.abc import Mapping

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.shards.names import Shard


@attrs.frozen(kw_only=True)
class ListCheckpoints(m.List):
    """List the checkpoint Leases of all counts."""

    versions: Mapping[Shard, int] = attrs.field(repr=False)
    """Of the sender's copies when it asked. A copy that has changed since may be the newer."""


@attrs.frozen
class SeatFenced(m.ShardNotice):
    """Shard 6: a write to free another's seat is being sent. Each further try tells of it again."""

    seat: int
    holder: str
    version: int
    """Of the holder's last write, on which the fence is conditional."""
    has_died: bool = attrs.field(eq=False)
    """Whether there is proof of that. Else the holder has been silent for its duration."""


@attrs.frozen
class CheckpointsPutBack(m.ShardNotice):
    """The checkpoint Lease of `shard` was deleted or showed older values, and has ours again."""

    shard: Shard
    is_latest: bool
    """Whether this process was their last owner. Else it had them from a list."""


@attrs.frozen
class CheckFailed(m.ShardNotice):
    """The checkpoint Lease of `shard` could not be read or put back; with `None`, the list of all
    of them failed. It is tried again later."""

    shard: Shard | None
    error: BackendError
