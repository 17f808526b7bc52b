"""What `aioleader state` prints. Anyone who may write the Lease may have written any of it.

Saved values go to standard output alone, never into a warning.
"""

import json
from collections.abc import Mapping
from typing import Any

import click

from aioleader._cli.output import UNREADABLE, Table, bold, show_json
from aioleader._cli.state.schedules import (
    Tables,
    pauses_as_json,
    requests_as_json,
    schedule_tables,
    schedules_as_json,
)
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import printable, quoted
from aioleader._core.record import Json, Record
from aioleader._core.saved import Section, copy_as_json, unreadable_message
from aioleader._core.schedules.requests import Queue
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import LeaseNames, ShardOrKey
from aioleader._log import log

LONGEST_VALUE = 120


def show_state(
    name: str, record: Record, queue_lease: Record, *, key: Key | None, as_json: bool
) -> None:
    """Print a Lease's checkpoints and schedules. In JSON, what cannot be read is `null`.

    `queue_lease` is the Lease that holds operators' triggers, pauses, resumes and cancels. For an
    election, that is `record` itself.
    """
    values, queue = record.saved[Section.STATE].values, Queue(queue_lease.requests)
    unit = "" if queue_lease is record else name
    requests = requests_as_json(queue, {unit: record})
    requests = [each for each in requests if (each["lease"] or "") == unit]
    checkpoints = values and {key: _checkpoint(key, values[key]) for key in sorted(values)}
    schedules = schedules_as_json(name, record, queue)
    unreadable = {
        section: saved.text or "" for section, saved in record.saved.items() if saved.values is None
    }
    for section in unreadable:
        log.warning("%s", unreadable_message(section))
    if as_json:
        texts = {section.value: text for section, text in unreadable.items()}
        whose = {"name": name, "key": key.text} if key else {"name": name}
        saved = {"checkpoints": checkpoints, "schedules": schedules, "unreadable": texts}
        show_json(whose | saved | {"requests": requests})
        return
    tables: Tables = {
        ("KEY", "VALUE"): [_checkpoint_row(*each) for each in (checkpoints or {}).items()],
        **schedule_tables(schedules or {}, requests, {}),
        ("UNREADABLE", "TEXT"): [[key.value, printable(text)] for key, text in unreadable.items()],
    }
    _show_tables(tables, f"{key or name} has no checkpoints and no schedules.")


def _show_tables(tables: Tables, if_empty: str) -> None:
    filled = [(header, rows) for header, rows in tables.items() if rows]
    for place, (header, rows) in enumerate(filled):
        if place:
            click.echo()
        Table().show(bold(*header), *rows)
    if not filled:
        click.echo(if_empty, err=True)


def show_overview(
    name: str, found: Mapping[ShardOrKey, Record], queue_lease: Record, *, as_json: bool
) -> None:
    """List the keys and shards that have saved anything, with the names of what they saved."""
    keys: list[Json] = []
    shards: list[Json] = []
    for unit, record in sorted(found.items(), key=lambda each: _place(each[0])):
        if any(saved.values != {} for saved in record.saved.values()):
            entry: Json = {"lease": LeaseNames(name).checkpoint_of(unit)}
            for section, saved in record.saved.items():
                entry[section.contents] = None if saved.values is None else sorted(saved.values)
            if isinstance(unit, Key):
                keys.append({"key": unit.text} | entry)
            else:
                shards.append({"shard": unit.number, "count": unit.count} | entry)
    queue = Queue(queue_lease.requests)
    by_lease = {LeaseNames(name).checkpoint_of(unit): record for unit, record in found.items()}
    requests, pauses = requests_as_json(queue, by_lease), pauses_as_json(queue)
    if as_json:
        units = {"name": name, "keys": keys, "shards": shards}
        show_json(units | {"pausedSince": pauses, "requests": requests})
        return
    tables: Tables = {
        ("KEY", "CHECKPOINTS", "SCHEDULES"): list(map(_overview_row, keys)),
        ("LEASE", "CHECKPOINTS", "SCHEDULES"): list(map(_overview_row, shards)),
        **schedule_tables({}, requests, pauses),
    }
    _show_tables(tables, f"No key or shard of {name} has checkpoints or schedules.")


def _place(unit: ShardOrKey) -> tuple[int, int, str]:
    return (0, 0, unit.text or "") if isinstance(unit, Key) else (unit.count, unit.number, "")


def _overview_row(entry: Json) -> list[str]:
    """The row for one shard or key. It starts with the key if known, or else the Lease's name."""
    whose = entry["lease"] if entry.get("key") is None else entry["key"]
    names = (entry[section.contents] for section in Section)
    cells = (UNREADABLE if each is None else ", ".join(each) or "-" for each in names)
    return [printable(cell, LONGEST_VALUE) for cell in (whose, *cells)]


def _checkpoint(key: str, value: object) -> Any:
    try:
        return copy_as_json(key, value)
    except ConfigurationError:
        log.warning(
            "the checkpoint %s is not shown: it is too large, too deep or not JSON, so term.save() "
            "did not write it. Remove it with 'aioleader state NAME --remove KEY'",
            quoted(key),
        )
        return None


def _checkpoint_row(key: str, value: object) -> list[str]:
    text = UNREADABLE if value is None else json.dumps(value, ensure_ascii=False)
    return [printable(key), printable(text, LONGEST_VALUE)]
