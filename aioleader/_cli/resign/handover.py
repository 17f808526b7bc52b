"""Following a Lease to its next holder, once the present one was asked to resign."""

import asyncio
from collections.abc import Sequence
from math import inf

import click

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.monitor import LeaseMonitor, Update
from aioleader._cli.output import format_age
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._core.store import Listing, NameFilter, Store

# How long a released Lease may stay free before we conclude that there is no other candidate: a
# share of the lease duration, but at least some seconds. A candidate that polls, as Go's do, needs
# about a third of a lease duration to see a release.
FREE_SHARE, LEAST_FREE_TIME = 0.5, 3.0


class Handover:
    """Follows the Lease from the request to resign until the next term."""

    def __init__(self, store: Store, name: str, asked: Record) -> None:
        self.took = 0.0
        self._name, self._asked = name, asked
        self._monitor = LeaseMonitor(store, NameFilter(name), Listing({name: asked}, asked.version))
        self._record: Record | None = asked
        self._now = asyncio.get_running_loop().time
        self._began = self._now()
        self._longest_free = max(asked.longest_duration(unknown=0) * FREE_SHARE, LEAST_FREE_TIME)
        # When to stop waiting for a new holder. It is set once we see the Lease released.
        self._give_up_at = inf

    async def wait(self, timeout: float) -> str:
        """Return the new holder, or raise with the reason why there is none."""
        await self._monitor.run(self._see, self._is_over, timeout)
        if (holder := self._successor) and holder != self._asked.spec.holder:
            return holder
        raise click.ClickException(self._why_not(timeout))

    def _see(self, updates: Sequence[Update]) -> None:
        for _, record, _ in updates:
            self._record, self.took = record, self._now() - self._began
            if record and not record.is_held:
                self._give_up_at = min(self._give_up_at, self._now() + self._longest_free)

    @property
    def _successor(self) -> str | None:
        if self._record is None or self._record.term == self._asked.term:
            return None
        return self._record.spec.holder or None

    def _is_over(self) -> bool:
        return self._successor is not None or self._now() > self._give_up_at

    def _why_not(self, timeout: float) -> str:
        old, seen = printable(self._asked.spec.holder or ""), self._monitor.status(self._name)
        request_remains = (
            f"The request to resign remains: follow it with 'aioleader status {self._name} --watch'"
        )
        if self._successor:
            return f"{old} resigned and leads again, as no other candidate took over: start one"
        if self._monitor.error:
            return f"cannot see what became of the Lease ({self._monitor.error}). {request_remains}"
        if seen.state is LeaseState.RELEASED:
            return f"{old} released the Lease, but no other candidate has taken it: start one"
        if seen.state is LeaseState.DELETED:
            return f"the Lease was deleted, and nobody made a new one within {timeout:g} s"
        if seen.state is LeaseState.STALE:
            return (
                f"{old} has not renewed for {format_age(self._monitor.silence(self._name))}, so "
                "it is probably gone, and no other candidate has taken over: start one"
            )
        # We have not watched for long enough to call the holder stale. If we saw no renewal at all,
        # the timestamp in the Lease is the best hint of whether it is dead or only slow.
        renewed = self._record and self._record.spec.renewed != self._asked.spec.renewed
        if not renewed and LeaseStatus.by_clock(self._record).state is LeaseState.STALE:
            return (
                f"{old} has not released or renewed within {timeout:g} s. Its last renewal is "
                f"dated {format_age(seen.renewed_ago or 0)} ago, so unless its clock is behind, "
                f"it is probably gone. {request_remains}"
            )
        return (
            f"{old} has not released within {timeout:g} s, and may still be cleaning up. "
            f"{request_remains}"
        )
