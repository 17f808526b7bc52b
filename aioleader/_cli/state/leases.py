"""The Leases that hold what an election, or a set of shards, has saved."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import attrs
import click

from aioleader._cli.leases import (
    list_if_allowed,
    may_name_shards,
    no_such_lease,
    open_leases,
    open_shards,
    read_lease,
)
from aioleader._cli.options import Where
from aioleader._cli.shard_status import MemberState, ShardsStatus
from aioleader._cli.state.change import Change
from aioleader._core.directory import Directory
from aioleader._core.record import Record
from aioleader._core.shards.names import LeaseNames, Shard
from aioleader.backends._base import Backend, provider_of


@attrs.frozen
class Members:
    """What the seats and the table say of some shards."""

    status: ShardsStatus | None
    version: int
    """The store's, when they were listed."""

    @property
    def running_counts(self) -> set[int | None]:
        members = self.status.members if self.status else []
        return {each.count for each in members if each.state is not MemberState.STALE}


@attrs.frozen
class StateLeases:
    """Under the Role of an election, which allows no list, there seem to be no shards."""

    name: str
    record: Record | None
    """Of the Lease `name` itself."""
    _backend: Backend
    _namespace: str | None
    _directory: Directory

    def no_such_lease(self) -> click.ClickException:
        return no_such_lease(self._directory, self.name)

    async def members(self, shards: str) -> Members:
        if may_name_shards(shards):
            async with open_shards(self._backend, self._namespace, shards) as directory:
                if listing := await list_if_allowed(directory):
                    return Members(ShardsStatus.by_clock(shards, listing), listing.version)
        return Members(None, 0)

    async def checkpoints(self) -> dict[Shard, Record]:
        """Those of all counts of the shards `name`."""
        if not may_name_shards(self.name):
            return {}
        names, provider = LeaseNames(self.name), provider_of(self._backend)
        async with provider.open_directory(names.checkpoints, self._namespace) as directory:
            listing = await list_if_allowed(directory)
        for why in listing.unreadable.values() if listing else ():
            raise click.ClickException(why)
        return names.checkpoints_among(listing.records) if listing else {}

    async def write(self, lease: str, record: Record | None, change: Change) -> Record:
        async with provider_of(self._backend).open_lease(lease, self._namespace) as store:
            return await change.write(store, lease, record or Record())


@asynccontextmanager
async def open_state(where: Where, name: str) -> AsyncIterator[StateLeases]:
    backend = where.choose().backend
    async with open_leases(backend, where.namespace, name) as directory:
        record = await read_lease(directory, name)
        yield StateLeases(name, record, backend, where.namespace, directory)
