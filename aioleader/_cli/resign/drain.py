"""Following a replica's shards to their next owners, once it was asked to resign."""

import asyncio
from collections.abc import Sequence

import click

from aioleader._cli.monitor import LeaseMonitor, Update
from aioleader._cli.shard_status import MemberStatus, ShardSplitter, ShardsStatus
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._core.shards.masks import describe
from aioleader._core.shards.names import LeaseNames
from aioleader._core.shards.status import MemberState
from aioleader._core.store import Listing, Store


class Drain:
    """Follows the set of shards `name` after one of its replicas was asked to resign.

    `asked` is that replica's own Lease (its seat), with the request to resign in it. `first` is a
    listing of the set's Leases from before that request was written.
    """

    def __init__(self, store: Store, first: Listing, name: str, asked: Record) -> None:
        self.took = 0.0
        self.mask = asked.seat_note.shards.mask if asked.seat_note else 0
        """A bit mask of the shards that the resigning replica had."""
        self._name, self._asked = name, asked
        self._monitor = LeaseMonitor(store, LeaseNames(name).watched, first)
        self._splitter = ShardSplitter()
        self._status: ShardsStatus | None = None
        self._now = asyncio.get_running_loop().time
        self._began = self._now()

    async def wait(self, timeout: float) -> list[str]:
        """Wait for other replicas to take the resigning one's shards, and return their identities.
        If they do not, raise an error that says why."""
        await self._monitor.run(self._see, self._is_over, timeout)
        if self._has_released and not self._unowned:
            return sorted(
                each.record.spec.holder or "" for each in self._others if each.mask & self.mask
            )
        raise click.ClickException(self._why_not(timeout))

    def _see(self, updates: Sequence[Update]) -> None:
        _, shards = self._splitter.split(updates)
        self._status, self.took = shards.get(self._name, self._status), self._now() - self._began

    @property
    def _members(self) -> Sequence[MemberStatus]:
        return self._status.members if self._status else ()

    @property
    def _others(self) -> list[MemberStatus]:
        own = self._asked.spec.holder
        return [each for each in self._members if each.record.spec.holder != own]

    @property
    def _has_released(self) -> bool:
        terms = [each.record.term for each in self._members]
        return self._status is not None and self._asked.term not in terms

    @property
    def _unowned(self) -> int:
        """A bit mask of the resigning replica's shards that no other replica has yet."""
        note, status = self._asked.seat_note, self._status
        if note and status and status.count != note.shards.count:
            # The number of shards has changed, so the old shard numbers mean nothing. Wait until
            # all new shards have owners.
            return self.mask if status.unowned != 0 else 0
        mask = self.mask
        for each in self._others:
            mask &= ~each.mask
        return mask

    @property
    def _nobody_is_left(self) -> bool:
        return all(each.state is MemberState.STALE for each in self._others)

    def _is_over(self) -> bool:
        return self._has_released and (not self._unowned or self._nobody_is_left)

    def _why_not(self, timeout: float) -> str:
        old = printable(self._asked.spec.holder or "")
        follow = f"'aioleader status {self._name} --watch'"
        if self._monitor.error:
            return f"cannot see what became of the shards ({self._monitor.error}): see {follow}"
        if not self._has_released:
            return (
                f"{old} has not released its seat (its own Lease) within {timeout:g} s, and may "
                f"still be cleaning up. The request to resign remains: follow it with {follow}"
            )
        if self._nobody_is_left:
            return f"{old} has resigned, but there is no other replica for its shards: start one"
        return (
            f"{old} has resigned, but no other replica has taken the shards "
            f"{printable(describe(self._unowned))} within {timeout:g} s: see {follow}"
        )
