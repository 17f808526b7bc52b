"""The flags of `aioleader resign`, and its request."""

import asyncio

import attrs
import click

from aioleader._cli.edit import Edit
from aioleader._cli.leases import (
    find_shards,
    list_leases,
    no_such_lease,
    open_leases,
    open_shards,
    read_lease,
)
from aioleader._cli.options import Where, duration_option, output_option, where_options
from aioleader._cli.output import format_seconds, show_json, styled
from aioleader._cli.resign.drain import Drain
from aioleader._cli.resign.handover import Handover
from aioleader._cli.shard_status import counted, shards_lease
from aioleader._core.names import printable
from aioleader._core.record import Json, Record
from aioleader._core.shards.names import LeaseKind
from aioleader._core.store import Store
from aioleader.backends._base import provider_of


@click.command()
@click.argument("name")
@duration_option("--timeout", "How long to wait for the new holder.", "60s")
@output_option("text")
@where_options
def resign_command(name: str, where: Where, timeout: float, output: str) -> None:
    """Ask the holder to stop its work and release.

    The request binds only the current term of the Lease NAME, and clears no claim. The exit status
    is 0 once another candidate leads, or for a seat once other members have its shards.
    """
    asyncio.run(_resign(where, name, timeout, as_json=output == "json"))


async def _resign(where: Where, name: str, timeout: float, *, as_json: bool) -> None:
    backend = where.choose().backend

    async def ask(record: Record) -> Record:
        async with provider_of(backend).open_lease(name, where.namespace) as store:
            asked = await _ask(store, record)
        if not as_json:
            click.echo(f"Asked {printable(asked.spec.holder or '')} to resign from {name}.")
        return asked

    async with open_leases(backend, where.namespace, name) as directory:
        record = await read_lease(directory, name)
        if record is None:
            if await find_shards(backend, where.namespace, name):
                raise click.ClickException(
                    f"{name} names shards, which have no leader: to drain a member, resign its "
                    f"seat, which 'aioleader status {name}' shows"
                )
            raise no_such_lease(directory, name)
        _check_holder(name, record)
        shards, kind = shards_lease(name, record) or ("", None)
        if kind is LeaseKind.SEAT:
            async with open_shards(backend, where.namespace, shards) as seats:
                first = await list_leases(seats)  # Before the request, in case it is refused.
                drain = Drain(seats, first, shards, await ask(record))
                fields, text = await _drained(drain, timeout)
        else:
            fields, text = await _handed_over(Handover(directory, name, await ask(record)), timeout)
    if as_json:
        show_json({"name": name, "previous": record.spec.holder, **fields})
    else:
        click.echo(text)


async def _handed_over(handover: Handover, timeout: float) -> tuple[Json, str]:
    holder = await handover.wait(timeout)
    leader = styled(printable(holder), "green", bold=True)
    return {"holder": holder}, f"{leader} leads now, {format_seconds(handover.took)} later."


async def _drained(drain: Drain, timeout: float) -> tuple[Json, str]:
    owners = await drain.wait(timeout)
    text = "It had no shard, and has released its seat"
    if drain.mask:
        takers = styled(printable(", ".join(owners)) or "others", "green", bold=True)
        text = f"Its {counted(drain.mask.bit_count(), 'shard')} went to {takers}"
    return {"holder": None, "owners": owners}, f"{text}, {format_seconds(drain.took)} later."


def _check_holder(name: str, record: Record) -> None:
    holder, claim = record.spec.holder, record.claim
    shards, kind = shards_lease(name, record) or ("", None)
    if not holder and kind in (LeaseKind.TABLE, LeaseKind.CHECKPOINT):
        raise click.ClickException(
            f"nobody ever holds {name}: to drain a member, resign its seat, which "
            f"'aioleader status {shards}' shows"
        )
    if not holder:
        raise click.ClickException(f"nobody holds {name}, so there is nobody to ask")
    if record.term:
        return
    why = "it does not use aioleader (a Go controller, say)"
    if claim and claim.term is None:
        why = "its annotation is garbled, or from a newer aioleader"
    raise click.ClickException(
        f"{printable(holder)} cannot be asked to resign, as {why}: stop that process instead"
    )


async def _ask(store: Store, record: Record) -> Record:
    """Write the request, and return the Lease as the term that was asked last had it.

    A renewal may get in between, and then we write again. A new term must not inherit the request.
    """
    term = record.term
    edit = Edit(store, "request", "aioleader status")

    def change(latest: Record) -> Record | None:
        nonlocal record
        if latest.term != term:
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
