"""The Leases that hold what an election, or a set of shards, has saved."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import attrs
import click

from aioleader._cli.edit import Edit
from aioleader._cli.leases import (
    list_if_allowed,
    list_shards,
    may_name_shards,
    no_such_lease,
    open_store,
    read_lease,
)
from aioleader._cli.options import Where
from aioleader._cli.shard_status import ShardsStatus, shards_and_kind
from aioleader._cli.state.change import Change
from aioleader._core.names import check_name
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.schedules.delivery import is_recorded, without_requests
from aioleader._core.schedules.requests import Queue
from aioleader._core.shards.checkpoints.metadata import checkpoints_among
from aioleader._core.shards.names import LeaseNames, ShardOrKey, split_checkpoint_name
from aioleader._core.shards.status import MemberState
from aioleader._core.store import Store

WRITES_AT_ONCE = 32


@attrs.frozen
class Members:
    """The replicas of a set of shards, according to one listing of its Leases."""

    status: ShardsStatus | None
    version: int
    """The store's resource version at that listing, or 0 if the Leases could not be listed."""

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
        """The checkpoint Leases of the set `shards`: every key's, and every shard's, including
        those saved under a different number of shards."""
        if not may_name_shards(shards):
            return {}
        names = LeaseNames(shards)
        listing = await list_if_allowed(self._store, names.checkpoints)
        for why in listing.unreadable.values() if listing else ():
            raise click.ClickException(why)
        return checkpoints_among(names, listing.records) if listing else {}

    async def queue_lease(self, lease: str, record: Record | None) -> tuple[str, Record]:
        """Return the name and content of the Lease that queues operators' triggers, pauses, resumes
        and cancels for the schedules in `lease`."""
        shards, _ = split_checkpoint_name(lease) or shards_and_kind(lease, record) or (lease, None)
        if record and shards == lease:
            return lease, record
        name = LeaseNames(shards).requests
        return name, await read_lease(self._store, name) or Record()

    async def remove_requests(
        self, name: str, lease: Record, change: Callable[[Record], Record | None]
    ) -> None:
        if lease.requests is not None:
            await Edit(self._store, name, "change", f"aioleader state {self.name}").apply(
                lease, change
            )

    async def write(self, lease: str, record: Record | None, change: Change) -> Record:
        await self._store.check(lease)
        if record and (
            Section.SCHEDULES in change.replaced or change.removed.get(Section.SCHEDULES)
        ):
            await self._remove_recorded_requests(lease, record)
        return await change.write(self._store, lease, record or Record())

    async def write_all(self, changes: Sequence[tuple[str, Record | None, Change]]) -> int:
        """Call `write` for each, several at a time. Returns the highest version that was written.

        The first write goes alone, so that a 403 Forbidden is retried and reported only once.
        """
        starts, version = range(1, len(changes), WRITES_AT_ONCE), 0
        for batch in [changes[:1], *(changes[n : n + WRITES_AT_ONCE] for n in starts)]:
            writes = (self.write(*each) for each in batch)
            for written in await asyncio.gather(*writes, return_exceptions=True):
                if isinstance(written, BaseException):
                    raise written
                version = max(version, written.version)
        return version

    async def _remove_recorded_requests(self, lease: str, record: Record) -> None:
        """Dequeue operators' requests (triggers, pauses, resumes, cancels) that have taken effect.
        One stays queued if its sender gave up waiting. Only the schedule's record then shows that
        it was carried out, so it would be carried out again once that record is removed."""
        name, queue_lease = await self.queue_lease(lease, record)
        ours = (each for each in Queue(queue_lease.requests).requests if each.unit in ("", lease))
        recorded = [each for each in ours if is_recorded(each, record)]
        await self.remove_requests(name, queue_lease, lambda each: without_requests(each, recorded))


@asynccontextmanager
async def open_state(where: Where, name: str) -> AsyncIterator[StateLeases]:
    check_name(name)
    async with open_store(where) as store:
        yield StateLeases(name, await read_lease(store, name), store)
