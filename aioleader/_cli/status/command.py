"""The flags of `aioleader status`, and which Leases it looks at."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import click

from aioleader._cli.leases import (
    list_if_allowed,
    list_leases,
    may_name_shards,
    no_such_lease,
    open_store,
)
from aioleader._cli.monitor import LeaseMonitor, Update, updates_by_clock
from aioleader._cli.options import Where, output_option, parse_key, where_options
from aioleader._cli.output import show_json
from aioleader._cli.shard_status import shards_and_kind
from aioleader._cli.status import display
from aioleader._cli.status.as_json import all_as_json, one_as_json
from aioleader._cli.status.changes import Changes
from aioleader._cli.status.selection import Selection
from aioleader._core.errors import BackendError
from aioleader._core.names import check_name, printable
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import CHECKPOINT_LABEL, LeaseKind, LeaseNames
from aioleader._core.store import Listing, NameFilter, Store
from aioleader._log import log

CLOCK_NOTE = (
    "These states compare the holders' clocks with this machine's, and are wrong if those differ. "
    "--watch judges by the renewals that it sees."
)


class _Source(NamedTuple):
    store: Store
    names: NameFilter
    first: Listing


@click.command()
@click.argument("name", required=False)
@click.option(
    "-w", "--watch", is_flag=True, help="Keep running, and print each change of leader or owner."
)
@click.option("--key", callback=parse_key, help="Name the owner of this key of the shards NAME.")
@output_option("table")
@where_options
def status_command(
    name: str | None, where: Where, watch: bool, key: Key | None, output: str
) -> None:
    """Show who holds each Lease, or the Lease or shards NAME.

    A Lease looks stale once its last renewal is older than its duration, by this machine's clock.
    With --watch, only the renewals that are seen count, and no clocks are compared.
    """
    if key is None:
        show = _watch if watch else _show
        asyncio.run(show(where, name, as_json=output == "json"))
    elif name is None or watch:
        raise click.UsageError(
            "--key needs the NAME of a set of shards, and cannot go with --watch."
        )
    else:
        asyncio.run(_show_owner(where, name, key, as_json=output == "json"))


async def _show_owner(where: Where, name: str, key: Key, *, as_json: bool) -> None:
    async with _open(where, name) as sources:
        _, shards = Selection(name).of(_first_updates(sources))
    if not shards:
        raise click.ClickException(
            f"there are no shards {name!r} in {sources[0].store.place()}: check the name, -n and "
            "--context"
        )
    display.show_owner(shards[0], key, as_json=as_json)
    if any(member.lease.clocks_may_differ for member in shards[0].members):
        click.echo(CLOCK_NOTE, err=True)


async def _show(where: Where, name: str | None, *, as_json: bool) -> None:
    async with _open(where, name) as sources:
        updates = _first_updates(sources)
    leases, shards = Selection(name).of(updates)
    unreadable = [problem for *_, first in sources for problem in first.unreadable.values()]
    for problem in unreadable:
        log.warning("%s", problem)
    if name and not (leases or shards):
        raise no_such_lease(sources[0].store, name)
    if as_json:
        show_json(one_as_json(name, leases, shards) if name else all_as_json(leases, shards))
        return
    display.show_tables(leases, shards, with_members=bool(name))
    if not (leases or shards or unreadable):
        click.echo(f"No Leases in {printable(sources[0].store.place())}.", err=True)
    for lease, record, _ in leases:
        if (part := shards_and_kind(lease, record)) and part[1] is not LeaseKind.SEAT:
            click.echo(f"Nobody ever holds this Lease: see 'aioleader status {part[0]}'.", err=True)
    judged = [lease.status for lease in leases]
    judged += [member.lease for each in shards for member in each.members]
    if any(status.clocks_may_differ for status in judged):
        click.echo(CLOCK_NOTE, err=True)


async def _watch(where: Where, name: str | None, *, as_json: bool) -> None:
    async with _open(where, name) as sources:
        if not any(Selection(name).of(_first_updates(sources))):
            place = printable(sources[0].store.place())
            click.echo(f"Waiting for {name or 'a Lease'} in {place}.", err=True)
        show = Changes(name, as_json=as_json).show
        monitors = [asyncio.create_task(LeaseMonitor(*each).run(show)) for each in sources]
        try:
            # A task group would wrap a BrokenPipeError in a group, which click would not recognize.
            await asyncio.gather(*monitors)
        finally:
            for monitor in monitors:
                monitor.cancel()


def _first_updates(sources: list[_Source]) -> list[Update]:
    return [update for source in sources for update in updates_by_clock(source.first)]


@asynccontextmanager
async def _open(where: Where, name: str | None) -> AsyncIterator[list[_Source]]:
    """List the Leases to show: with no `name`, the whole namespace.

    A `name` can mean a Lease, a set of shards or both. So the result has one listing for the Lease
    of that name, and may have a second for the Leases of the set.
    """
    names = (
        NameFilter(skip_label=CHECKPOINT_LABEL) if name is None else NameFilter(check_name(name))
    )
    async with open_store(where) as store:
        first = await (list_leases(store, names) if name else _list_all(store, names))
        sources = [_Source(store, names, first)]
        if name and may_name_shards(name):
            shards = LeaseNames(name)
            table = await list_if_allowed(store, NameFilter(shards.table))
            has_table = bool(table and table.records)
            # Finding each replica's own Lease takes a list of the whole namespace, which may be
            # large. Skip it if `name` is an election's Lease, and no Lease that assigns shards (a
            # table) exists for that name.
            if has_table or not first.records:
                if listing := await list_if_allowed(store, shards.watched):
                    sources.append(_Source(store, shards.watched, listing))
                elif has_table:
                    problem = (
                        f"{name} has shards, but you may not list the Leases in {store.place()}: "
                        "'aioleader rbac --shards' prints a Role that may"
                    )
                    if not first.records:
                        raise click.ClickException(problem)
                    log.warning("%s", problem)
        yield sources


async def _list_all(store: Store, names: NameFilter) -> Listing:
    try:
        return await list_leases(store, names)
    except BackendError as error:
        if error.status != 403:
            raise
        # The Role that `aioleader rbac` prints for an election does not grant `list`.
        raise click.ClickException(
            f"you may not list the Leases in {store.place()}: give a NAME ({error})"
        ) from None
