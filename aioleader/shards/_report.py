"""What one replica knows of its shards."""

from collections.abc import Mapping

import attrs

from aioleader._features.reports import JobReport, ReplicaReport


@attrs.frozen
class Owner:
    """The replica that has a shard.

    Attributes:
        identity: Its identity.
        address: Its `address`, on the same conditions as `Report.address`.
    """

    identity: str
    address: str | None = None


@attrs.frozen(kw_only=True)
class ShardsReport(ReplicaReport):
    """What this replica knows of its shards at one moment. What it does not know is `None`.

    Attributes:
        name: The name of the shards.
        identity: This replica's identity.
        count: The number of shards that this replica was given.
        active_count: The number of shards that the replicas are using now. While it differs from
            `count`, this replica gets no shards.
        is_member: Whether this replica holds a seat (its own Lease), and is not giving it up.
        owned: This replica's shards, in order.
        members: How many shards each replica has, by identity. Empty if that is unknown.
        unowned: The shards of `active_count` that no replica has, in order.
        waiting_reason: Why this replica can start no shard now, or `None` if it can.
        error: The latest failure, for as long as the backend fails.
        healthy: False when a restart would help: a shard's work runs on past `shutdown_grace` or
            the expiry of this replica's Lease, or aioleader has crashed. An outage of the backend
            leaves it true.
        eligible: The last answer of this replica's `eligible` check. True if it has none.
        jobs: Each job and schedule by name, for all of this replica's shards or keys together.
            Comparing two reports ignores it, and `failing` too.
        failing: Each key or shard of this replica on which a job or schedule is failing, with the
            report of the one that has failed most often in a row.
        keys_listed: How many keys `keys` last returned. `None` before its first valid list.
        keys_owned: How many of them this replica works on. `None` without `keys=`.
        keys_error: Why the latest call of `keys` gave no list: the error that `refresh()` would
            raise.
    """

    count: int
    active_count: int | None = None
    is_member: bool = False
    owned: tuple[int, ...] = ()
    members: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    unowned: tuple[int, ...] | None = None
    waiting_reason: str | None = None
    failing: Mapping[int | str, JobReport] = attrs.field(factory=dict, eq=False, repr=False)
    keys_listed: int | None = None
    keys_owned: int | None = None
    keys_error: Exception | None = attrs.field(default=None, eq=str)
