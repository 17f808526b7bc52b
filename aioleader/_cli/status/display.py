"""The tables and sentences that `aioleader status` prints."""

from collections.abc import Iterable, Sequence

import click

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.monitor import Update
from aioleader._cli.output import Table, bold, format_age, show_json, styled
from aioleader._cli.shard_status import MemberStatus, ShardsStatus
from aioleader._core.names import printable, quoted
from aioleader._core.record import Record
from aioleader._core.shards.keys import Key
from aioleader._core.shards.masks import describe
from aioleader._core.shards.status import MemberState
from aioleader._core.units import describe_units
from aioleader._log import log

HEADER = ("NAME", "STATE", "HOLDER", "HELD", "RENEWED", "TRANSITIONS")
RANKED_HEADER = (*HEADER, "RANK")
MEMBER_HEADER = ("SEAT", "STATE", "MEMBER", "HELD", "RENEWED", "OWNS", "SHARDS")
SHARDS_HEADER = ("NAME", "SHARDS", "MEMBERS", "UNOWNED", "NOTES")
COLOURS = {LeaseState.HELD: "green", LeaseState.STALE: "red", LeaseState.DELETED: "red"}
MEMBER_COLOURS = {
    MemberState.ACTIVE: "green",
    MemberState.STUCK: "red",
    MemberState.STALE: "red",
    MemberState.UNKNOWN: "red",
}
LONGEST_CELL = 120


def show_tables(
    leases: Sequence[Update], shards: Sequence[ShardsStatus], *, with_members: bool
) -> None:
    if leases:
        ranked = any_ranked(leases)
        header = bold(*(RANKED_HEADER if ranked else HEADER))
        Table().show(header, *(lease_row(lease, ranked=ranked) for lease in leases))
    if leases and shards:
        click.echo()
    if shards and not with_members:
        Table().show(bold(*SHARDS_HEADER), *map(_shards_row, shards))
        return
    for each in shards:
        click.echo(f"{each.name}: {each.summary}")
        rows = [member_row(member) for member in each.members]
        if rows := [*rows, unowned_row(each.unowned)] if each.unowned else rows:
            Table().show(bold(*MEMBER_HEADER), *rows)
        show_failing(each.members)
        if each.table_problem:
            log.warning("%s", each.table_problem)


def show_owner(shards: ShardsStatus, key: Key, *, as_json: bool) -> None:
    """Print which shard `key` is in, given the number of shards in use, and who owns that shard."""
    if shards.count is None:
        raise click.ClickException(
            f"cannot tell how many shards {shards.name} has: no replica's Lease says so, and the "
            "Lease that assigns shards is missing or unreadable"
        )
    shard = key.number_under(shards.count)
    owner = next((each for each in shards.members if each.mask >> shard & 1), None)
    holder = owner and owner.record.spec.holder
    if as_json:
        place = {"name": shards.name, "key": key.text, "shard": shard, "activeCount": shards.count}
        seat = {"seat": owner and owner.seat, "state": owner and owner.state}
        show_json(place | seat | {"holder": holder, "address": owner and owner.record.address})
        return
    whose = "has no owner"
    if owner:
        whose = f"{printable(holder or '')} owns ({owner.seat}, {owner.state})"
    click.echo(f"The key {quoted(key.text)} is in shard {shard} of {shards.count}, which {whose}.")


def any_ranked(leases: Sequence[Update]) -> bool:
    """Whether any holder was given a `rank`, its priority for taking the Lease. If none was, the
    output has no RANK column."""
    return any(each.record and each.record.holders_rank is not None for each in leases)


def lease_row(lease: Update, *, ranked: bool) -> list[str]:
    name, record, status = lease
    rank = record.holders_rank if record else None
    return [
        printable(name),
        styled(status.state, COLOURS.get(status.state)),
        *_holder_cells(record, status),
        str(record.spec.transitions) if record else "-",
        *(["-" if rank is None else printable(str(rank), 10)] if ranked else []),
    ]


def member_row(member: MemberStatus) -> list[str]:
    shards = printable(describe(member.mask), LONGEST_CELL) or "-"
    if member.state is MemberState.STANDBY:
        shards = f"(its count is {member.count})"
    return [
        member.seat,
        styled(member.state, MEMBER_COLOURS.get(member.state)),
        *_holder_cells(member.record, member.lease),
        str(member.mask.bit_count()),
        shards,
    ]


def show_failing(members: Iterable[MemberStatus]) -> None:
    """Print lines such as "web-1 has 5 failing: keys 'acme', 'globex', 'initech' and 2 more"."""
    for member in members:
        if failing := member.failing:
            named = describe_units(failing.first, failing.count)
            holder = printable(member.record.spec.holder or "", LONGEST_CELL)
            click.echo(styled(f"{holder} has {failing.count} failing: {printable(named)}", "red"))


def unowned_row(mask: int) -> list[str]:
    state = styled("unowned", "red" if mask else None)
    shards = printable(describe(mask), LONGEST_CELL) or "-"
    return ["-", state, "<none>", "-", "-", str(mask.bit_count()), shards]


def _shards_row(shards: ShardsStatus) -> list[str]:
    unowned = "-" if shards.unowned is None else str(shards.unowned.bit_count())
    return [
        shards.name,
        str(shards.count or "-"),
        str(len(shards.members)),
        styled(unowned, "red" if shards.unowned else None),
        ", ".join(shards.notes) or "-",
    ]


def _holder_cells(record: Record | None, status: LeaseStatus) -> list[str]:
    holder = record and record.spec.holder
    return [
        printable(holder, LONGEST_CELL) if holder else "<none>",
        "-" if status.held_for is None else format_age(max(status.held_for, 0)),
        _ago(status.renewed_ago),
    ]


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"in {format_age(seconds)}" if seconds <= -1 else f"{format_age(seconds)} ago"
