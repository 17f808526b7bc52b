"""`aioleader status`: who holds which Lease."""

import asyncio
import time
from collections.abc import Sequence

import click

from aioleader._cli.follower import Follower
from aioleader._cli.leases import open_leases
from aioleader._cli.options import Where, output_option, where_options
from aioleader._cli.output import Table, age, paint, show_json
from aioleader._cli.standing import Standing, State
from aioleader._core.names import printable
from aioleader._core.record import Json, Record, stamp

HEADER = ("NAME", "STATE", "HOLDER", "HELD", "RENEWED", "TRANSITIONS")
COLOURS = {State.HELD: "green", State.STALE: "red", State.DELETED: "red"}
LONGEST_HOLDER = 120


@click.command()
@click.argument("name", required=False)
@click.option("-w", "--watch", is_flag=True, help="Go on, and print each change of leader.")
@output_option("table")
@where_options
def status_command(name: str | None, where: Where, watch: bool, output: str) -> None:
    """Show who holds each Lease, or the Lease NAME.

    A Lease looks stale once its last renewal is older than its duration, by this machine's clock.
    """
    show = _watch if watch else _show
    asyncio.run(show(where, name, as_json=output == "json"))


async def _show(where: Where, name: str | None, *, as_json: bool) -> None:
    async with open_leases(where.choose().backend, where.namespace, name) as leases:
        found = (
            [(name, await leases.read_named())] if name else sorted((await leases.read()).items())
        )
    if as_json:
        items = [_fields(*lease) for lease in found]
        show_json(items[0] if name else {"items": items})
    elif found:
        Table().show(_bold(*HEADER), *(_row(*lease) for lease in found))
    else:
        click.echo(f"No Leases in {printable(leases.place)}.", err=True)


async def _watch(where: Where, name: str | None, *, as_json: bool) -> None:
    async with open_leases(where.choose().backend, where.namespace, name) as leases:
        first = await leases.read()
        if not first:
            click.echo(f"Waiting for {name or 'a Lease'} in {printable(leases.place)}.", err=True)
        changes = _Changes(len(name) if name else 16, as_json=as_json)
        changes.show(sorted(first.items()))
        follower = Follower(leases, lambda *lease: changes.show([lease]))
        await follower.run(first, in_doubt=changes.any_look_different)


class _Changes:
    """Prints a Lease when its state or its term changes, and not for a renewal."""

    def __init__(self, name_width: int, *, as_json: bool) -> None:
        self._as_json = as_json
        # With room for the rows to come, which cannot move those above them.
        self._table = Table(0, name_width, len(State.RELEASED), 32, len("10m10s"), 10)
        self._header = [_bold("TIME", *HEADER)]
        self._last: dict[str, tuple[Record | None, object]] = {}

    def any_look_different(self) -> bool:
        """Whether a Lease seems to have gone stale, which only a read can confirm."""
        return any(_essence(record) != shown for record, shown in self._last.values())

    def show(self, leases: Sequence[tuple[str, Record | None]]) -> None:
        changed = [lease for lease in leases if self._note(*lease)]
        if self._as_json:
            for lease in changed:
                show_json({"time": stamp(time.time()), **_fields(*lease)}, one_line=True)
        elif changed:
            clock = paint(time.strftime("%H:%M:%S"), dim=True)
            self._table.show(*self._header, *([clock, *_row(*lease)] for lease in changed))
            self._header = []

    def _note(self, name: str, record: Record | None) -> bool:
        _, shown = self._last.get(name, (None, _essence(None)))
        self._last[name] = record, _essence(record)
        return self._last[name][1] != shown


def _essence(record: Record | None) -> object:
    state = Standing.of(record).state
    holder = record and record.spec.holder
    return (state, holder, record.spec.acquired) if record and holder else state


def _bold(*cells: str) -> list[str]:
    return [paint(cell, bold=True) for cell in cells]


def _row(name: str, record: Record | None) -> list[str]:
    standing, holder = Standing.of(record), record and record.spec.holder
    return [
        printable(name),
        paint(standing.state, COLOURS.get(standing.state)),
        printable(holder, LONGEST_HOLDER) if holder else "<none>",
        "-" if standing.held_for is None else age(max(standing.held_for, 0)),
        _ago(standing.renewed_ago),
        str(record.spec.transitions) if record else "-",
    ]


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"in {age(seconds)}" if seconds <= -1 else f"{age(seconds)} ago"


def _fields(name: str, record: Record | None) -> Json:
    standing, lease = Standing.of(record), record or Record()
    return {
        "name": name,
        "state": standing.state,
        "holder": lease.spec.holder or None,
        "address": lease.address,
        "acquireTime": lease.spec.acquired,
        "renewTime": lease.spec.renewed,
        "leaseDurationSeconds": lease.spec.duration,
        "transitions": lease.spec.transitions,
    }
