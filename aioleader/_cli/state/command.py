"""The flags of `aioleader state`, and which Lease each of them changes."""

import asyncio
import json
import os
from pathlib import Path
from typing import IO, Any

import attrs
import click

from aioleader._cli.options import Where, output_option, where_options
from aioleader._cli.output import counted
from aioleader._cli.shard_status import shards_and_kind
from aioleader._cli.state.backup import make_backup, read_backup, restore
from aioleader._cli.state.change import Change
from aioleader._cli.state.display import show_state
from aioleader._cli.state.leases import StateLeases, open_state
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.saved import Section, check_key, copy_as_json
from aioleader._core.shards.names import (
    LeaseKind,
    LeaseNames,
    split_checkpoint_name,
    split_lease_name,
)

OTHER_COUNTS = "other-counts"


def parse_setting(text: str) -> tuple[str, Any]:
    """The errors never show the value, which may be a secret."""
    key, has_value, typed = text.partition("=")
    if not has_value:
        raise click.BadParameter("write it as KEY=JSON, such as cursor=4182.")
    key = check_key(key.strip())
    try:
        value = json.loads(os.fsencode(typed))  # As bytes, it may have the BOM of a saved file.
    except (ValueError, RecursionError):
        raise click.BadParameter(
            f"the value of {quoted(key)} is not JSON. A string needs double quotes that the shell "
            "leaves alone, as in 'cursor=\"abc\"'."
        ) from None
    if value is None:
        raise click.BadParameter(f"null is no value: to remove {quoted(key)}, use --remove.")
    return key, copy_as_json(key, value)


@click.command()
@click.argument("name")
@click.option(
    "--set",
    "settings",
    metavar="KEY=JSON",
    multiple=True,
    help="Set this checkpoint, and create the Lease if there is none.",
)
@click.option("--remove", metavar="KEY", multiple=True, help="Remove this checkpoint.")
@click.option(
    "--remove-schedule",
    metavar="SCHEDULE",
    multiple=True,
    help="Remove this schedule's record, so that it starts from now.",
)
@click.option(
    "--clear",
    type=click.Choice([*(section.contents for section in Section), "all", OTHER_COUNTS]),
    multiple=True,
    help="Remove all of these, even if they cannot be read. other-counts are the checkpoints that "
    "the shards NAME saved under any count but the active one.",
)
@click.option(
    "--backup",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="Write all that the election or the shards NAME have saved to this file.",
)
@click.option(
    "--restore",
    type=click.File("rb"),
    metavar="FILE",
    help="Put a backup back, in any cluster or backend. Stop the replicas first.",
)
@output_option("table")
@where_options
def state_command(
    name: str,
    *,
    where: Where,
    settings: tuple[str, ...],
    remove: tuple[str, ...],
    remove_schedule: tuple[str, ...],
    clear: tuple[str, ...],
    backup: str | None,
    restore: IO[bytes] | None,
    output: str,
) -> None:
    """Show, change or back up checkpoints and schedules' records.

    They are kept in the Lease NAME, which for a shard is SHARDS.checkpoint-SHARD-of-COUNT. A
    running leader takes a change over, but may save the same key again.
    """
    change = Change(
        replaced={each: {} for each in Section if each.contents in clear or "all" in clear},
        removed={Section.STATE: remove, Section.SCHEDULES: remove_schedule},
        checkpoints=dict(map(parse_setting, settings)),
    )
    whole = [backup is not None, restore is not None, OTHER_COUNTS in clear]
    if any(whole) and sum([*whole, bool(change), output == "json"]) > 1:
        raise click.UsageError(
            "--backup, --restore and --clear other-counts each take a command of their own, with "
            "no other change and no -o."
        )
    if backup is not None:
        _save(backup, asyncio.run(_backup(where, name)))
    elif restore is not None:
        click.echo(asyncio.run(_restore(where, name, restore)))
    elif OTHER_COUNTS in clear:
        click.echo(asyncio.run(_clear_other_counts(where, name)))
    else:
        record = asyncio.run(_state(where, name, change))
        if change and output != "json":
            click.echo(change.describe(name))
        else:
            show_state(name, record, as_json=output == "json")


async def _backup(where: Where, name: str) -> str:
    async with open_state(where, name) as leases:
        return await make_backup(leases)


def _save(path: str, text: str) -> None:
    """A backup that fails leaves the last one as it was."""
    try:
        with click.open_file(path, "w", atomic=Path(path).is_file()) as file:
            file.write(text)
    except OSError as error:
        raise click.FileError(path, error.strerror) from None


async def _restore(where: Where, name: str, file: IO[bytes]) -> str:
    backup = read_backup(file, name)
    async with open_state(where, name) as leases:
        return await restore(leases, backup)


async def _state(where: Where, name: str, change: Change) -> Record:
    """The Lease, after any change."""
    async with open_state(where, name) as leases:
        record = leases.record
        shards, kind = shards_and_kind(name, record) or (name, None)
        if record is None or kind in (LeaseKind.TABLE, LeaseKind.SEAT):
            await _refuse_whole_shards(leases, shards)
        if split_checkpoint_name(name) and (change.checkpoints or Section.STATE in change.replaced):
            change = await _for_a_shard(leases, change)
        elif record is None and (split_lease_name(name) or not change.checkpoints):
            raise leases.no_such_lease()
        if record and not change:
            return record
        if record is None:
            click.echo(f"There is no Lease {name} yet, so this creates it.", err=True)
        return await leases.write(name, record, change)


async def _refuse_whole_shards(leases: StateLeases, name: str) -> None:
    if shards := (await leases.members(name)).status:
        raise click.ClickException(
            f"the shards {name} keep their checkpoints in one Lease for each shard: for shard 0, "
            f"run 'aioleader state {name}.checkpoint-0-of-{shards.count or 'COUNT'}'"
        )


async def _for_a_shard(leases: StateLeases, change: Change) -> Change:
    """What an operator sets or clears counts as that shard's latest checkpoints."""
    name, shard = split_checkpoint_name(leases.name) or ("", None)
    members = await leases.members(name)
    active = members.status and members.status.count
    if not (leases.record or members.status or change.checkpoints):
        raise leases.no_such_lease()
    if shard and change.checkpoints and active in members.running_counts - {shard.count, None}:
        raise click.ClickException(
            f"nothing was set, since the shards {name} still run with count={active}, and save "
            f"later checkpoints: roll out count={shard.count} first, or stop all replicas"
        )
    return attrs.evolve(change, as_of=members.version)


async def _clear_other_counts(where: Where, name: str) -> str:
    async with open_state(where, name) as leases:
        members = await leases.members(name)
        count = members.status and members.status.count
        if not count:
            raise click.ClickException(
                f"found no shards {name} that say which count is active: check the name, -n and "
                "the Role, and start a replica with the count to keep"
            )
        if members.running_counts - {count}:
            raise click.ClickException(
                f"nothing was removed, since the replicas of {name} have different counts: let "
                "the rollout finish first"
            )
        others = {
            shard: record
            for shard, record in (await leases.checkpoints()).items()
            if shard.count != count and record.saved[Section.STATE].values != {}
        }
        for shard, record in others.items():
            lease = LeaseNames(name).checkpoint(*shard)
            await leases.write(lease, record, Change(replaced={Section.STATE: {}}))
    shards = counted(len(others), "shard")
    return (
        f"Removed the checkpoints of {shards} of other counts from {name}, and kept count={count}."
    )
