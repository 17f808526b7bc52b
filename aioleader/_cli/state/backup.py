"""`aioleader state --backup` and `--restore`. docs/protocol.md has the format of the file.

A backup holds only the saved values. A Lease's holder, owner annotation and sequence numbers mean
nothing in another cluster or backend. In the original one, restoring them would bring back an old
term.
"""

import json
from itertools import groupby
from typing import IO, Any, NoReturn

import attrs
import click

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.output import counted
from aioleader._cli.state.change import Change
from aioleader._cli.state.leases import StateLeases
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section, unreadable_message
from aioleader._core.shards.checkpoints.copies import recency
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import LeaseNames, split_checkpoint_name

FORMAT = 1
LARGEST_FILE = 256 * 2**20

Backup = dict[str, Change]
"""The change that restores each Lease, by its name. The Leases of shards come in the order in which
they were saved. A restore keeps that order, since it decides which checkpoints are the latest if
the number of shards has changed.
"""


async def make_backup(leases: StateLeases) -> str:
    found = await leases.checkpoints(leases.name)
    entries = [_entry(leases.name, leases.record)] if leases.record else []
    for unit in sorted(found, key=lambda unit: recency(found[unit], Section.STATE)):
        entry = _entry(LeaseNames(leases.name).checkpoint_of(unit), found[unit])
        entries.append(entry | {"key": unit.text} if isinstance(unit, Key) else entry)
    if not entries:
        raise leases.no_such_lease()
    # One line for each Lease. Indenting the values too would make the file several times larger.
    return f'{{"v": {FORMAT}, "leases": [\n' + ",\n".join(map(json.dumps, entries)) + "\n]}\n"


def _entry(name: str, record: Record) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": name}
    for section, saved in record.saved.items():
        if saved.values is None:
            raise click.ClickException(f"cannot back up {name}: {unreadable_message(section)}")
        if saved.values or section is Section.STATE or not split_checkpoint_name(name):
            entry[section.contents] = saved.values
    return entry


def read_backup(file: IO[bytes], name: str) -> Backup:
    """Parse a backup and check all of it, so that a bad file does not get half restored."""

    def refuse(problem: str) -> NoReturn:
        raise click.ClickException(
            f"nothing was restored, since the file {problem}: give one that "
            f"'aioleader state {name} --backup FILE' wrote"
        )

    content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        refuse(f"is larger than {LARGEST_FILE >> 20} MiB")
    try:
        fields = json.loads(content)
        if fields["v"] != FORMAT:
            refuse("is in the format of a newer aioleader")
        backup = {}
        for entry in fields["leases"]:
            lease, key = entry["name"], None if entry.get("key") is None else Key.of(entry["key"])
            sections = {each: entry[each.contents] for each in Section if each.contents in entry}
            backup[lease] = Change(replaced=sections, key=key)
            shards, unit = split_checkpoint_name(lease) or (None, None)
            if name not in (lease, shards):
                refuse(f"is a backup of {quoted(shards or lease)}")
            if key and key != unit:
                refuse(f"has {key} in the Lease of another key, {quoted(lease)}")
            for section, values in sections.items():
                saved = Saved().changed(values.items())
                # Allow twice the limit, since a leader may let schedule records grow past it.
                if saved.values is None or len(saved.text or "") > 2 * section.size_limit:
                    refuse(f"has {section.contents} for {lease} that are too large or too deep")
    except json.JSONDecodeError as error:
        refuse(f"is not JSON in line {error.lineno}")
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        refuse("is not a backup")
    return backup


async def restore(leases: StateLeases, backup: Backup) -> str:
    """Write the backup's values to their Leases, and return a sentence for the user."""
    name, members = leases.name, await leases.members(leases.name)
    is_led = name in backup and LeaseStatus.by_clock(leases.record).state is LeaseState.HELD
    if is_led or (members.running_counts and backup.keys() - {name}):
        raise click.ClickException(
            f"nothing was restored, since {name} is running, and its jobs would save their own "
            "values again: stop all replicas first"
        )
    checkpoints = (await leases.checkpoints(name)).items()
    found = {LeaseNames(name).checkpoint_of(unit): record for unit, record in checkpoints}
    version = members.version
    if name in backup:
        version = (await leases.write(name, leases.record, backup[name])).version
    # Order matters only between Leases that were saved under different numbers of shards, so
    # consecutive Leases with the same number are written concurrently.
    for _, group in groupby((lease for lease in backup if lease != name), key=_count_of):
        version = await leases.write_all(
            [(each, found.get(each), attrs.evolve(backup[each], as_of=version)) for each in group]
        )
    return f"Restored {counted(len(backup), 'Lease')} of {name}."


def _count_of(lease: str) -> int | None:
    split = split_checkpoint_name(lease)
    return split[1].count if split else None
