"""`aioleader resign`: ask the holder to step down, and see who follows."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import attrs
import click

from aioleader._cli.edit import Edit
from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.leases import open_leases, read_lease
from aioleader._cli.monitor import LeaseMonitor, Update
from aioleader._cli.options import Where, duration_option, output_option, where_options
from aioleader._cli.output import format_age, format_seconds, show_json, styled
from aioleader._core.directory import Directory, Listing
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._core.store import Store
from aioleader.backends._base import provider_of

# How long a released Lease may stay free before we conclude that there is no other candidate: a
# share of the lease duration, but at least some seconds. A candidate that polls, as Go's do, needs
# about a third of a lease duration to see a release.
VACANCY_SHARE, LEAST_VACANCY = 0.5, 3.0


@click.command()
@click.argument("name")
@duration_option("--timeout", "How long to wait for the new holder.", "60s")
@output_option("text")
@where_options
def resign_command(name: str, where: Where, timeout: float, output: str) -> None:
    """Ask the holder to stop its work and release.

    The request binds only the current term of the Lease NAME, and clears no claim. The exit status
    is 0 once another candidate leads.
    """
    asyncio.run(_resign(where, name, timeout, as_json=output == "json"))


async def _resign(where: Where, name: str, timeout: float, *, as_json: bool) -> None:
    backend = where.choose().backend
    async with open_leases(backend, where.namespace, name) as directory:
        record = await read_lease(directory, name)
        _check_holder(name, record)
        async with provider_of(backend).open_lease(name, where.namespace) as store:
            asked = await _ask(store, record)
        if not as_json:
            click.echo(f"Asked {printable(asked.spec.holder or '')} to resign from {name}.")
        handover = _Handover(directory, name, asked)
        holder = await handover.wait(timeout)
    if as_json:
        show_json({"name": name, "previous": asked.spec.holder, "holder": holder})
    else:
        leader = styled(printable(holder), "green", bold=True)
        click.echo(f"{leader} leads now, {format_seconds(handover.took)} later.")


def _check_holder(name: str, record: Record) -> None:
    holder, claim = record.spec.holder, record.claim
    if not holder:
        raise click.ClickException(f"nobody holds {name}, so there is nobody to ask")
    if _term(record):
        return
    why = "it does not use aioleader (a Go controller, say)"
    if claim and claim.term is None:
        why = "its annotation is garbled, or from a newer aioleader"
    raise click.ClickException(
        f"{printable(holder)} cannot be asked to resign, as {why}: stop that process instead"
    )


def _term(record: Record | None) -> str | None:
    """The id of the holder's term. A Go holder carries along its predecessor's, which is not."""
    if record and record.claim and record.claim.holder == record.spec.holder:
        return record.claim.term
    return None


async def _ask(store: Store, record: Record) -> Record:
    """Write the request, and return the Lease as the term that was asked last had it.

    A renewal may get in between, and then we write again. A new term must not inherit the request.
    """
    term = _term(record)
    edit = Edit(store, "request", "aioleader status")

    def change(latest: Record) -> Record | None:
        nonlocal record
        if _term(latest) != term:
            return None
        record = latest
        return attrs.evolve(latest, resign=term)

    if written := await edit.apply(record, change):
        return written
    if edit.may_have_arrived:  # It may be our request that ended the term.
        return record
    raise click.ClickException(
        "the term ended before the request arrived, so nobody was asked: see 'aioleader status'"
    )


class _Handover:
    """Follows the Lease from the request to the next term."""

    def __init__(self, directory: Directory, name: str, asked: Record) -> None:
        self.took = 0.0
        self._name, self._asked = name, asked
        self._monitor = LeaseMonitor(directory, Listing({name: asked}, asked.version))
        self._record: Record | None = asked
        self._now = asyncio.get_running_loop().time
        self._began = self._now()
        self._longest_vacancy = max(
            asked.longest_duration(unknown=0) * VACANCY_SHARE, LEAST_VACANCY
        )
        self._give_up_at = inf  # Set once the Lease is seen released.

    async def wait(self, timeout: float) -> str:
        """Return the new holder, or raise with the reason why there is none."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._monitor.run(self._see, until=self._is_over)
        if (holder := self._successor) and holder != self._asked.spec.holder:
            return holder
        raise click.ClickException(self._why_not(timeout))

    def _see(self, updates: Sequence[Update]) -> None:
        for _, record, _ in updates:
            self._record, self.took = record, self._now() - self._began
            if record and not record.is_held:
                self._give_up_at = min(self._give_up_at, self._now() + self._longest_vacancy)

    @property
    def _successor(self) -> str | None:
        if self._record is None or _term(self._record) == _term(self._asked):
            return None
        return self._record.spec.holder or None

    def _is_over(self) -> bool:
        return self._successor is not None or self._now() > self._give_up_at

    def _why_not(self, timeout: float) -> str:
        old, seen = printable(self._asked.spec.holder or ""), self._monitor.status(self._name)
        request_stands = (
            f"The request stands: follow it with 'aioleader status {self._name} --watch'"
        )
        if self._successor:
            return f"{old} resigned and leads again, as no other candidate took over: start one"
        if self._monitor.error:
            return f"cannot see what became of the Lease ({self._monitor.error}). {request_stands}"
        if seen.state is LeaseState.RELEASED:
            return f"{old} released the Lease, but no other candidate has taken it: start one"
        if seen.state is LeaseState.DELETED:
            return f"the Lease was deleted, and nobody made a new one within {timeout:g} s"
        if seen.state is LeaseState.STALE:
            return (
                f"{old} has not renewed for {format_age(self._monitor.silence(self._name))}, so "
                "it is probably gone, and no other candidate has taken over: start one"
            )
        # The wait was too short to tell a slow holder from a dead one, unless it showed a renewal.
        renewed = self._record and self._record.spec.renewed != self._asked.spec.renewed
        if not renewed and LeaseStatus.by_clock(self._record).state is LeaseState.STALE:
            return (
                f"{old} has not released or renewed within {timeout:g} s. Its last renewal is "
                f"dated {format_age(seen.renewed_ago or 0)} ago, so unless its clock is behind, "
                f"it is probably gone. {request_stands}"
            )
        return (
            f"{old} has not released within {timeout:g} s, and may still be cleaning up. "
            f"{request_stands}"
        )
