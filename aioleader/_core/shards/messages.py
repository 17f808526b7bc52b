"""The events and actions of a `Member`, beyond those of its seat's campaign."""

from collections.abc import Mapping

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError, LossReason
from aioleader._core.record import Record
from aioleader._core.shards.names import Shard


@attrs.frozen
class LeaseWatched(m.ShardEvent):
    """The watch delivered a record of the Lease `name`, or its deletion."""

    name: str
    record: Record | None
    version: int


@attrs.frozen
class ShardsEnded(m.ShardEvent):
    """The last work of these shards has ended, after a `StopShards` or the seat's `End`."""

    mask: int
    seat_token: int
    """Of the seat's term that they ran under. The news may come when that is over."""


@attrs.frozen
class UseCheckpoints(m.ShardEvent):
    """The work of `shard`, whose term is valid, wants to save or to load."""

    shard: int
    call: m.Save | m.Load


@attrs.frozen(kw_only=True)
class ListCheckpoints(m.Request):
    """List the checkpoint Leases of all counts."""

    versions: Mapping[Shard, int] = attrs.field(repr=False)
    """Of the sender's copies when it asked. A copy that has changed since may be the newer."""


@attrs.frozen
class StartShards(m.ShardNotice):
    """Begin a term for each of these shards. It is valid for no longer than the seat's."""

    mask: int
    token: int


@attrs.frozen
class StopShards(m.ShardNotice):
    """As `End`, for these shards alone. Report `ShardsEnded`."""

    mask: int
    reason: LossReason
    lost: bool


@attrs.frozen
class ShardsStuck(m.ShardNotice):
    """The work of these shards has outlasted the grace. Cancel it again and again."""

    mask: int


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
class CheckpointSettled(m.ShardNotice):
    """`call` is confirmed, or refused with `error`. One that outlives its term gets no answer."""

    shard: int
    call: m.Save | m.Load
    error: AioleaderError | None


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
