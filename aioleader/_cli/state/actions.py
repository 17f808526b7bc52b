"""What `aioleader state` does, and which Lease each of its flags changes."""

import shutil
import tempfile
from pathlib import Path
from typing import IO

import attrs
import click

from aioleader._cli.options import Where
from aioleader._cli.output import counted
from aioleader._cli.shard_status import shards_and_kind
from aioleader._cli.state.backup import make_backup, read_backup, restore
from aioleader._cli.state.change import BY_KEY, OTHER_COUNTS, Change
from aioleader._cli.state.display import show_overview, show_state
from aioleader._cli.state.leases import StateLeases, open_state
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.schedules.requests import Queue
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import (
    LeaseKind,
    LeaseNames,
    Shard,
    split_checkpoint_name,
    split_lease_name,
)


async def clear_requests(where: Where, name: str) -> str:
    """Remove the triggers, pauses, resumes and cancels that are waiting for a leader. A set of
    shards keeps the pauses that are already in effect in the same annotation, and those stay."""

    def cleared(lease: Record) -> Record:
        return attrs.evolve(lease, requests=Queue(lease.requests).changed(()).text)

    async with open_state(where, name) as leases:
        if not (leases.record or (await leases.members(name)).status):
            raise leases.no_such_lease()
        await leases.remove_requests(*await leases.queue_lease(name, leases.record), cleared)
    return f"Removed all triggers, pauses, resumes and cancels that were queued for {name}."


async def back_up(where: Where, name: str) -> str:
    async with open_state(where, name) as leases:
        return await make_backup(leases)


def save_file(path: str, text: str) -> None:
    """Write a backup. An existing file is replaced atomically, so a failure leaves it intact."""
    try:
        if path != "-" and Path(path).is_file():
            _replace_file(Path(path).resolve(), text)
        else:
            with click.open_file(path, "w") as file:
                file.write(text)
    except OSError as error:
        raise click.FileError(path, error.strerror) from None


def _replace_file(path: Path, text: str) -> None:
    # Not click's `atomic=True`, which puts the new file in place even if writing it has failed.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder, path.name)
        new.write_text(text)
        shutil.copymode(path, new)
        new.replace(path)


async def restore_file(where: Where, name: str, file: IO[bytes]) -> str:
    backup = read_backup(file, name)
    async with open_state(where, name) as leases:
        return await restore(leases, backup)


async def change_or_show(
    where: Where, name: str, shard: int | None, change: Change, *, as_json: bool
) -> None:
    unit = change.key or (None if shard is None else await _active_shard(where, name, shard))
    if change.key:
        LeaseNames(name).check_room_for_keys()
    lease = LeaseNames(name).checkpoint_of(unit) if unit else name
    async with open_state(where, lease) as leases:
        record = leases.record
        if unit and record is None and not change.checkpoints:
            if not (await leases.members(name)).status:
                raise _no_such_shards(name)
            record = Record()  # A key or a shard has no Lease until it saves.
        elif not unit and await _show_whole_shards(leases, change, as_json=as_json):
            return
        if split_checkpoint_name(lease) and (change.checkpoints or change.replaced):
            change = await _for_a_shard(leases, change)
        elif record is None and (split_lease_name(lease) or not change.checkpoints):
            raise leases.no_such_lease()
        if record is None:
            click.echo(f"There is no Lease {lease} yet, so this creates it.", err=True)
        if change or record is None:
            record = await leases.write(lease, record, change)
        _, queue_lease = await leases.queue_lease(lease, record)
    if change and not as_json:
        click.echo(change.describe(f"{unit} of {name}" if change.key else lease))
    else:
        show_state(lease, record, queue_lease, key=change.key, as_json=as_json)


async def _show_whole_shards(leases: StateLeases, change: Change, *, as_json: bool) -> bool:
    """If `leases.name` names a set of shards, or one of its Leases other than a checkpoint Lease,
    print what the whole set has saved and return True."""
    name, kind = shards_and_kind(leases.name, leases.record) or (leases.name, None)
    if leases.record and kind not in (LeaseKind.TABLE, LeaseKind.SEAT, LeaseKind.REQUESTS):
        return False
    members = await leases.members(name)
    found = await leases.checkpoints(name) if members.version else {}
    if not (members.status or found):
        return False
    if change:
        raise click.ClickException(
            f"the shards {name} keep their checkpoints in one Lease for each key or shard: run "
            f"'aioleader state {name}' with --key KEY or --shard NUMBER"
        )
    _, queue_lease = await leases.queue_lease(name, None)
    show_overview(name, found, queue_lease, as_json=as_json)
    return True


async def _active_shard(where: Where, name: str, number: int) -> Shard:
    async with open_state(where, name) as leases:
        status = (await leases.members(name)).status
    if not (status and status.count):
        raise _no_such_shards(name)
    if number >= status.count:
        raise click.ClickException(
            f"{name} has no shard {number}, since the number of shards in use is {status.count}: "
            f"for another number, run 'aioleader state {name}.checkpoint-{number}-of-COUNT'"
        )
    return Shard(number, status.count)


def _no_such_shards(name: str) -> click.ClickException:
    return click.ClickException(f"found no shards {name}: check the name, -n and the Role")


async def _for_a_shard(leases: StateLeases, change: Change) -> Change:
    """Mark a change as the latest data of its shard or key, so that no replica overwrites it with
    older values from its memory."""
    name, shard = split_checkpoint_name(leases.name) or ("", None)
    members = await leases.members(name)
    active = members.status and members.status.count
    if not (leases.record or members.status or change.checkpoints):
        raise leases.no_such_lease()
    if isinstance(shard, Shard) and active and active != shard.count:
        if not change.checkpoints:
            # This only tidies up. If it made the Lease the latest, a rollback to its number of
            # shards would start from nothing without an error.
            return change
        if active in members.running_counts:
            raise click.ClickException(
                f"nothing was set, since the shards {name} still run with count={active}, and save "
                f"later checkpoints: roll out count={shard.count} first, or stop all replicas"
            )
    return attrs.evolve(change, as_of=members.version)


async def clear_group(where: Where, name: str, group: str) -> str:
    """Remove checkpoints from many Leases of the set of shards `name`. Returns a sentence to print.

    `group` says whose: all keys' ("by-key"), all shards' ("by-number"), or only those saved under a
    number of shards that is no longer in use ("other-counts").

    The schedules' records stay: after the number of shards changes, the new shards' schedules
    continue from the records of the old shards.
    """
    async with open_state(where, name) as leases:
        kept = await _count_to_keep(leases) if group == OTHER_COUNTS else None
        found = await leases.checkpoints(name)
        if not (found or (await leases.members(name)).status):
            raise _no_such_shards(name)
        cleared = {
            unit: record
            for unit, record in found.items()
            if isinstance(unit, Key) == (group == BY_KEY) and unit.count != kept
            if record.saved[Section.STATE].values != {}
        }
        lease_of, clear = LeaseNames(name).checkpoint_of, Change(replaced={Section.STATE: {}})
        await leases.write_all([(lease_of(unit), each, clear) for unit, each in cleared.items()])
    whose = counted(len(cleared), "key" if group == BY_KEY else "shard")
    where_from = f"of other counts from {name}, and kept count={kept}" if kept else f"from {name}"
    return f"Removed the checkpoints of {whose} {where_from}."


async def _count_to_keep(leases: StateLeases) -> int:
    name, members = leases.name, await leases.members(leases.name)
    if not (members.status and members.status.count):
        raise click.ClickException(
            f"found no shards {name} that say which count is active: check the name, -n and "
            "the Role, and start a replica with the count to keep"
        )
    if members.running_counts - {members.status.count}:
        raise click.ClickException(
            f"nothing was removed, since the replicas of {name} have different counts of "
            "shards: let the rollout finish first"
        )
    return members.status.count
