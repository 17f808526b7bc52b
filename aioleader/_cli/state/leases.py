"""The Leases that hold what an election, or a set of shards, has saved."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import attrs
import click

from aioleader._cli.leases import (
    list_if_allowed,
    list_shards,
    may_name_shards,
    no_such_lease,
    open_store,
    read_lease,
)
from aioleader._cli.options import Where
from aioleader._cli.shard_status import ShardsStatus
from aioleader._cli.state.change import Change
from aioleader._core.names import check_name
from aioleader._core.record import Record
from aioleader._core.shards.checkpoints.metadata import checkpoints_among
from aioleader._core.shards.names import LeaseNames, ShardOrKey
from aioleader._core.shards.status import MemberState
from aioleader._core.store import Store


@attrs.frozen
class Members:
    """What the seats and the table say of some shards."""

    status: ShardsStatus | None
    version: int
    """The store's resource version when they were listed, or 0 if they could not be."""

    @property
    def running_counts(self) -> set[int | None]:
        members = self.status.members if self.status else []
        return {each.count for each in members if each.state is not MemberState.STALE}


@attrs.frozen
class StateLeases:
    """The Lease `name` and the Leases of shards, as `aioleader state` reads and writes them.

    For a user who may not list Leases, as under an election's Role, no shards are found.
    """

    name: str
    record: Record | None
    """The Lease `name` itself, or `None` if there is none."""
    _store: Store

    def no_such_lease(self) -> click.ClickException:
        return no_such_lease(self._store, self.name)

    async def members(self, shards: str) -> Members:
        if listing := await list_shards(self._store, shards):
            return Members(ShardsStatus.by_clock(shards, listing), listing.version)
        return Members(None, 0)

    async def checkpoints(self, shards: str) -> dict[ShardOrKey, Record]:
        """The checkpoint Leases of the `shards`, for all counts and all keys."""
        if not may_name_shards(shards):
            return {}
        names = LeaseNames(shards)
        listing = await list_if_allowed(self._store, names.checkpoints)
        for why in listing.unreadable.values() if listing else ():
            raise click.ClickException(why)
        return checkpoints_among(names, listing.records) if listing else {}

    async def write(self, lease: str, record: Record | None, change: Change) -> Record:
        await self._store.check(lease)
        return await change.write(self._store, lease, record or Record())


@asynccontextmanager
async def open_state(where: Where, name: str) -> AsyncIterator[StateLeases]:
    check_name(name)
    async with open_store(where.choose().backend, where.namespace) as store:
        yield StateLeases(name, await read_lease(store, name), store)
