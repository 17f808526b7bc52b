"""`aioleader status`: who holds which Lease."""

import asyncio
import time
from collections.abc import Sequence

import click

from aioleader._aio import log
from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.leases import list_leases, open_leases, read_lease
from aioleader._cli.monitor import LeaseMonitor, Update
from aioleader._cli.options import Where, output_option, where_options
from aioleader._cli.output import Table, bold, format_age, show_json, styled
from aioleader._core.directory import Listing
from aioleader._core.names import printable
from aioleader._core.record import Json, Record, stamp

HEADER = ("NAME", "STATE", "HOLDER", "HELD", "RENEWED", "TRANSITIONS")
COLOURS = {LeaseState.HELD: "green", LeaseState.STALE: "red", LeaseState.DELETED: "red"}
LONGEST_HOLDER = 120
CLOCK_NOTE = (
    "These states compare the holders' clocks with this machine's, and are wrong if those differ. "
    "--watch judges by the renewals that it sees."
)


@click.command()
@click.argument("name", required=False)
@click.option("-w", "--watch", is_flag=True, help="Go on, and print each change of leader.")
@output_option("table")
@where_options
def status_command(name: str | None, where: Where, watch: bool, output: str) -> None:
    """Show who holds each Lease, or the Lease NAME.

    A Lease looks stale once its last renewal is older than its duration, by this machine's clock.
    With --watch, only the renewals that are seen count, and no clocks are compared.
    """
    show = _watch if watch else _show
    asyncio.run(show(where, name, as_json=output == "json"))


async def _show(where: Where, name: str | None, *, as_json: bool) -> None:
    async with open_leases(where.choose().backend, where.namespace, name) as directory:
        if name:
            listing = Listing({name: await read_lease(directory, name)}, 0)
        else:
            listing = await list_leases(directory, name)
    found = [
        (key, each, LeaseStatus.by_clock(each)) for key, each in sorted(listing.records.items())
    ]
    if as_json:
        items = [_fields(*lease) for lease in found]
        show_json(items[0] if name else {"items": items})
    elif found:
        Table().show(bold(*HEADER), *(_row(*lease) for lease in found))
    elif not listing.unreadable:
        click.echo(f"No Leases in {printable(directory.place)}.", err=True)
    for problem in listing.unreadable.values():
        log.warning("%s", problem)
    if not as_json and any(status.clocks_may_differ for _, _, status in found):
        click.echo(CLOCK_NOTE, err=True)


async def _watch(where: Where, name: str | None, *, as_json: bool) -> None:
    async with open_leases(where.choose().backend, where.namespace, name) as directory:
        first = await list_leases(directory, name)
        if not first.records:
            place = printable(directory.place)
            click.echo(f"Waiting for {name or 'a Lease'} in {place}.", err=True)
        changes = _Changes(len(name) if name else 16, as_json=as_json)
        await LeaseMonitor(directory, first).run(changes.show)


class _Changes:
    """Prints a Lease when its state or its term changes, and not for a renewal."""

    def __init__(self, name_width: int, *, as_json: bool) -> None:
        self._as_json = as_json
        # With room for the rows to come, which cannot move those above them.
        self._table = Table(0, name_width, len(LeaseState.RELEASED), 32, len("10m10s"), 10)
        self._header = [bold("TIME", *HEADER)]
        self._printed: dict[str, object] = {}  # The state and term in each Lease's last row.

    def show(self, leases: Sequence[Update]) -> None:
        changed = [lease for lease in leases if self._is_change(*lease)]
        if self._as_json:
            for lease in changed:
                show_json({"time": stamp(time.time()), **_fields(*lease)}, one_line=True)
        elif changed:
            clock = styled(time.strftime("%H:%M:%S"), dim=True)
            self._table.show(*self._header, *([clock, *_row(*lease)] for lease in changed))
            self._header = []

    def _is_change(self, name: str, record: Record | None, status: LeaseStatus) -> bool:
        if record is None:
            return self._printed.pop(name, None) is not None
        term = (record.spec.holder, record.spec.acquired) if record.spec.holder else None
        last, self._printed[name] = self._printed.get(name), (status.state, term)
        return self._printed[name] != last


def _row(name: str, record: Record | None, status: LeaseStatus) -> list[str]:
    holder = record and record.spec.holder
    return [
        printable(name),
        styled(status.state, COLOURS.get(status.state)),
        printable(holder, LONGEST_HOLDER) if holder else "<none>",
        "-" if status.held_for is None else format_age(max(status.held_for, 0)),
        _ago(status.renewed_ago),
        str(record.spec.transitions) if record else "-",
    ]


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"in {format_age(seconds)}" if seconds <= -1 else f"{format_age(seconds)} ago"


def _fields(name: str, record: Record | None, status: LeaseStatus) -> Json:
    lease = record or Record()
    return {
        "name": name,
        "state": status.state,
        "holder": lease.spec.holder or None,
        "address": lease.address,
        "acquireTime": lease.spec.acquired,
        "renewTime": lease.spec.renewed,
        "leaseDurationSeconds": lease.spec.duration,
        "transitions": lease.spec.transitions,
    }
