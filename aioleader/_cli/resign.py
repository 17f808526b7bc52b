"""`aioleader resign`: ask the holder to step down, and see who follows."""

import asyncio
from contextlib import suppress

import attrs
import click

from aioleader._cli.follower import Follower
from aioleader._cli.leases import TIMEOUT, Leases, open_leases
from aioleader._cli.options import Where, duration_option, output_option, where_options
from aioleader._cli.output import age, paint, show_json, span
from aioleader._cli.standing import Standing, State
from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._core.store import Store
from aioleader.backends._base import provider_of

ATTEMPTS = 20
# A candidate that polls, as Go's do, needs about a third of a lease duration to see a release.
LEAST_PATIENCE, PATIENCE = 3.0, 0.5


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
    async with open_leases(backend, where.namespace, name) as leases:
        record = await leases.read_named()
        _check_holder(name, record)
        async with provider_of(backend).open_lease(name, where.namespace) as store:
            asked = await _ask(store, record)
        if not as_json:
            click.echo(f"Asked {printable(asked.spec.holder or '')} to resign from {name}.")
        handover = _Handover(name, asked)
        holder = await handover.wait(leases, timeout)
    if as_json:
        show_json({"name": name, "previous": asked.spec.holder, "holder": holder})
    else:
        leader = paint(printable(holder), "green", bold=True)
        click.echo(f"{leader} leads now, {span(handover.took)} later.")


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
    """Write the request. A renewal may get in between; a new term must not inherit it."""
    term = _term(record)
    for _ in range(ATTEMPTS):
        try:
            written = await store.write(attrs.evolve(record, resign=term), timeout=TIMEOUT)
        except BackendError as error:
            if error.refused:
                raise
            raise click.ClickException(
                f"the request may or may not have arrived ({error}): see 'aioleader status'"
            ) from None
        if isinstance(written, Record):
            return written
        latest = await store.read(timeout=TIMEOUT)
        if latest is None or _term(latest) != term:
            raise click.ClickException(
                "the term ended before the request arrived, so nobody was asked: "
                "see 'aioleader status'"
            )
        record = latest
    raise click.ClickException(
        "the Lease changes faster than this link can write to it: run this nearer to the cluster"
    )


class _Handover:
    """Follows the Lease from the request to the next term."""

    def __init__(self, name: str, asked: Record) -> None:
        self.took = 0.0
        self._name, self._asked = name, asked
        self._record: Record | None = asked
        self._now = asyncio.get_running_loop().time
        self._began = self._now()
        self._patience = max(asked.longest_duration(unknown=0) * PATIENCE, LEAST_PATIENCE)
        self._released_at: float | None = None

    async def wait(self, leases: Leases, timeout: float) -> str:
        """Return the new holder, or raise with the reason why there is none."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await Follower(leases, self._see).run({self._name: self._asked}, until=self._over)
        if (holder := self._successor) and holder != self._asked.spec.holder:
            return holder
        raise click.ClickException(self._why_not(timeout))

    def _see(self, name: str, record: Record | None) -> None:
        self._record, self.took = record, self._now() - self._began
        if record and not record.is_held and self._released_at is None:
            self._released_at = self._now()

    @property
    def _successor(self) -> str | None:
        if self._record is None or _term(self._record) == _term(self._asked):
            return None
        return self._record.spec.holder or None

    def _over(self) -> bool:
        waited = self._released_at is not None and self._now() > self._released_at + self._patience
        return waited or self._successor is not None

    def _why_not(self, timeout: float) -> str:
        old, standing = printable(self._asked.spec.holder or ""), Standing.of(self._record)
        if self._successor:
            return f"{old} resigned and leads again, as no other candidate took over: start one"
        if standing.state is State.RELEASED:
            return f"{old} released the Lease, but no other candidate has taken it: start one"
        if standing.state is State.DELETED:
            return f"the Lease was deleted, and nobody made a new one within {timeout:g} s"
        if standing.state is State.STALE:
            return (
                f"{old} has not renewed for {age(standing.renewed_ago or 0)}, so it is probably "
                "gone, and no other candidate has taken over: start one"
            )
        return (
            f"{old} has not released within {timeout:g} s, and may still be cleaning up. "
            f"The request stands: follow it with 'aioleader status {self._name} --watch'"
        )
