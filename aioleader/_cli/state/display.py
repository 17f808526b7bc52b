"""What `aioleader state` prints. Anyone who may write the Lease may have written any of it.

Saved values go to standard output alone, never into a warning.
"""

import json
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import click

from aioleader._cli.output import Table, bold, show_json
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import printable, quoted
from aioleader._core.record import Json, Record
from aioleader._core.saved import Section, copy_as_json, unreadable_message
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import LeaseNames, ShardOrKey
from aioleader._log import log

SCHEDULE_HEADER = ("SCHEDULE", "RULE", "LAST RUN", "ATTEMPT", "LAST SUCCESS", "NEXT RUN")
UNREADABLE = "<unreadable>"
LONGEST_VALUE = 120


def show_state(name: str, record: Record, *, key: Key | None, as_json: bool) -> None:
    """Print a Lease's checkpoints and schedules. In JSON, what cannot be read is `null`."""
    values, records = (record.saved[each].values for each in (Section.STATE, Section.SCHEDULES))
    checkpoints = values and {key: _checkpoint(key, values[key]) for key in sorted(values)}
    schedules = records and {key: _schedule(name, key, records[key]) for key in sorted(records)}
    unreadable = {
        section: saved.text or "" for section, saved in record.saved.items() if saved.values is None
    }
    for section in unreadable:
        log.warning("%s", unreadable_message(section))
    if as_json:
        texts = {section.value: text for section, text in unreadable.items()}
        whose = {"name": name, "key": key.text} if key else {"name": name}
        show_json(whose | {"checkpoints": checkpoints, "schedules": schedules, "unreadable": texts})
        return
    tables = {
        ("KEY", "VALUE"): [_checkpoint_row(*each) for each in (checkpoints or {}).items()],
        SCHEDULE_HEADER: [_schedule_row(*each) for each in (schedules or {}).items()],
        ("UNREADABLE", "TEXT"): [[key.value, printable(text)] for key, text in unreadable.items()],
    }
    filled = [(header, rows) for header, rows in tables.items() if rows]
    for place, (header, rows) in enumerate(filled):
        if place:
            click.echo()
        Table().show(bold(*header), *rows)
    if not filled:
        click.echo(f"{key or name} has no checkpoints and no schedules.", err=True)


def show_overview(name: str, found: Mapping[ShardOrKey, Record], *, as_json: bool) -> None:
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
    if as_json:
        show_json({"name": name, "keys": keys, "shards": shards})
        return
    if keys:
        Table().show(bold("KEY", "CHECKPOINTS", "SCHEDULES"), *map(_overview_row, keys))
    if keys and shards:
        click.echo()
    if shards:
        Table().show(bold("LEASE", "CHECKPOINTS", "SCHEDULES"), *map(_overview_row, shards))
    if not (keys or shards):
        click.echo(f"No key or shard of {name} has checkpoints or schedules.", err=True)


def _place(unit: ShardOrKey) -> tuple[int, int, str]:
    return (0, 0, unit.text or "") if isinstance(unit, Key) else (unit.count, unit.number, "")


def _overview_row(entry: Json) -> list[str]:
    """A key's Lease that no longer names its key is shown by its own name."""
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
            "did not write it. Remove it with --remove",
            quoted(key),
        )
        return None


def _checkpoint_row(key: str, value: object) -> list[str]:
    text = UNREADABLE if value is None else json.dumps(value, ensure_ascii=False)
    return [printable(key), printable(text, LONGEST_VALUE)]


def _schedule(name: str, schedule: str, stored: object) -> Json | None:
    """The JSON for one schedule's stored record, or `None` if that is garbled."""
    # These load zoneinfo, which would slow the start of every other command.
    from aioleader._core.schedules.record import ScheduleRecord
    from aioleader._core.schedules.schedule import next_start
    from aioleader._core.schedules.timetable import read_timetable

    record = ScheduleRecord.decode(stored)
    if record is None:
        log.warning(
            "the record of a schedule is garbled: run aioleader state %s --remove-schedule %s",
            *(name, shlex.quote(printable(schedule))),
        )
        return None
    moments = {
        "lastRun": record.due,
        "lastSuccess": record.succeeded,
        "nextRetry": record.retry_at,
    }
    rule: Json = {}
    times = {key: datetime.fromtimestamp(ms / 1000, UTC) for key, ms in moments.items() if ms}
    if timetable := read_timetable(record.rule):
        moments["nextRun"] = next_start(record, timetable)
        times = {key: timetable.as_datetime(ms) for key, ms in moments.items() if ms}
        rule = timetable.rule
    else:
        log.warning(
            "the next run of %s is unknown: its rule is garbled or newer, or this machine lacks "
            "its time zone (pip install --upgrade tzdata)",
            quoted(schedule),
        )
    return (
        dict.fromkeys(("cron", "tz", "every", "lastRun", "lastSuccess", "nextRun", "nextRetry"))
        | rule
        | {key: time.isoformat() for key, time in times.items()}
        | {
            "openAttempt": record.attempt or None,
            "renamedFrom": record.renamed and record.renamed.source,
        }
    )


def _schedule_row(name: str, fields: Json | None) -> list[str]:
    if fields is None:
        return [printable(name), UNREADABLE, *"----"]
    rule = f"{fields['cron']} ({fields['tz']})" if fields["cron"] else UNREADABLE
    if fields["every"]:
        rule = f"every {fields['every']:.15g}s"
    attempt, source = str(fields["openAttempt"] or "-"), fields["renamedFrom"]
    if fields["nextRetry"]:
        attempt += f" (failed, retry at {_time(fields['nextRetry'])})"
    return [
        printable(name) + (f" (was {printable(source)})" if source else ""),
        printable(rule),
        _time(fields["lastRun"]),
        attempt,
        _time(fields["lastSuccess"]),
        _time(fields["nextRun"]),
    ]


def _time(text: str | None) -> str:
    return datetime.fromisoformat(text).isoformat(timespec="seconds") if text else "-"
