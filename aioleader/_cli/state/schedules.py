"""The part of `aioleader state` that shows schedules, and operators' pending requests to them
(triggers, pauses, resumes and cancels)."""

import shlex
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta

import attrs

from aioleader._cli.output import UNREADABLE, format_age
from aioleader._core.names import printable, quoted
from aioleader._core.record import Json, Record
from aioleader._core.saved import Section
from aioleader._core.schedules.delivery import is_recorded
from aioleader._core.schedules.record import ScheduleRecord, TryReport
from aioleader._core.schedules.requests import Queue
from aioleader._core.schedules.summary import times_of
from aioleader._core.schedules.timetable import read_timetable
from aioleader._log import log

Tables = dict[tuple[str, ...], list[list[str]]]

_TRIES = {"running": "running", "lastTry": "last", "lastFailedTry": "last failure"}


def schedules_as_json(name: str, lease: Record, queue: Queue) -> Json | None:
    """The saved state of each schedule in the Lease `name`, with `None` for whatever is garbled."""
    records = lease.saved[Section.SCHEDULES].values
    return records and {key: _schedule(name, key, records[key], queue) for key in sorted(records)}


def _schedule(name: str, schedule: str, stored: object, queue: Queue) -> Json | None:
    record = ScheduleRecord.decode(stored)
    if record is None:
        log.warning(
            "the record of a schedule is garbled: run aioleader state %s --remove-schedule %s",
            *(name, shlex.quote(printable(schedule))),
        )
        return None
    if pause := queue.pauses.get(schedule):  # A set of shards keeps its pauses in `queue`.
        record = attrs.evolve(record, paused=pause.since)
    if (timetable := read_timetable(record.rule)) is None:
        log.warning(
            "the next run of %s is unknown: its stored cron expression or interval is garbled or "
            "from a newer aioleader, or this machine lacks its time zone "
            "(pip install --upgrade tzdata)",
            quoted(schedule),
        )

    def as_text(moment: int) -> str:
        return timetable.as_datetime(moment).isoformat() if timetable else _in_utc(moment)

    history, last = record.history, record.history.last
    times = times_of(record, timetable).items()
    return (
        dict.fromkeys(("cron", "tz", "every"))
        | (timetable.rule if timetable else {})
        | {_camel_case(key): as_text(moment) if moment else None for key, moment in times}
        | {
            "openAttempt": record.attempt or None,
            "renamedFrom": record.renamed and record.renamed.source,
            "paused": bool(record.paused),
            "lastOutcome": last and last.outcome,
            "lastDuration": last and last.took / 1000,
            "failures": history.failures,
            "triggered": [as_text(run.due) for run in record.triggered],
            "running": _try(history.running, as_text, is_running=True),
            "lastTry": _try(last, as_text),
            "lastFailedTry": _try(history.failure, as_text),
        }
    )


def _try(
    report: TryReport | None, as_text: Callable[[int], str], *, is_running: bool = False
) -> Json | None:
    if report is None:
        return None
    took = max(round(time.time() * 1000) - report.started, 0) if is_running else report.took
    return {
        "due": as_text(report.due),
        "triggered": bool(report.request),
        "attempt": report.attempt,
        "started": as_text(report.started),
        "duration": took / 1000,
        "outcome": report.outcome or None,
        "error": report.error or None,
        "replica": report.replica,
    }


def requests_as_json(queue: Queue, leases: Mapping[str, Record]) -> list[Json]:
    """The triggers, pauses, resumes and cancels that no leader has recorded yet. `leases` is keyed
    by `Request.unit`: the name of a shard's or key's Lease, or "" for an election."""
    if queue.is_garbled:
        log.warning(
            "a queued trigger, pause, resume or cancel is garbled or from a newer aioleader: "
            "run 'aioleader state NAME --clear requests'"
        )
    return [
        {
            "schedule": each.schedule,
            "kind": each.kind,
            "at": _in_utc(each.at),
            "lease": each.unit or None,
        }
        for each in queue.requests
        if not is_recorded(each, leases.get(each.unit))
    ]


def pauses_as_json(queue: Queue) -> dict[str, str]:
    """For a set of shards, the time at which each paused schedule was paused, by its name."""
    return {name: _in_utc(each.since) for name, each in sorted(queue.pauses.items()) if each.since}


def schedule_tables(schedules: Json, requests: list[Json], pauses: Mapping[str, str]) -> Tables:
    tries = [
        _try_row(name, label, fields[key])
        for name, fields in schedules.items()
        for key, label in _TRIES.items()
        if fields and fields[key]
    ]
    return {
        ("SCHEDULE", "RULE", "LAST RUN", "ATTEMPT", "LAST SUCCESS", "NEXT RUN"): [
            _schedule_row(*each) for each in schedules.items()
        ],
        ("SCHEDULE", "TRY", "DUE", "STARTED", "DURATION", "OUTCOME", "REPLICA"): tries,
        ("SCHEDULE", "PAUSED SINCE"): [[printable(key), _time(at)] for key, at in pauses.items()],
        ("SCHEDULE", "WAITING REQUEST", "MADE", "LEASE"): [
            [
                printable(each["schedule"]),
                each["kind"],
                _time(each["at"]),
                printable(each["lease"] or "-"),
            ]
            for each in requests
        ],
    }


def _schedule_row(name: str, fields: Json | None) -> list[str]:
    if fields is None:
        return [printable(name), UNREADABLE, *"----"]
    rule = f"{fields['cron']} ({fields['tz']})" if fields["cron"] else UNREADABLE
    if fields["every"]:
        rule = f"every {fields['every']:.15g}s"
    attempt, source = str(fields["openAttempt"] or "-"), fields["renamedFrom"]
    if fields["nextRetry"]:
        attempt += f" (failed, retry at {_time(fields['nextRetry'])})"
    next_run = _time(fields["nextRun"])
    if fields["paused"]:
        next_run = f"paused since {_time(fields['pausedSince'])}"
    if fields["triggered"]:
        next_run += f" (and {len(fields['triggered'])} triggered)"
    return [
        printable(name) + (f" (was {printable(source)})" if source else ""),
        printable(rule),
        _time(fields["lastRun"]),
        attempt,
        _time(fields["lastSuccess"]),
        next_run,
    ]


def _try_row(name: str, label: str, fields: Json) -> list[str]:
    seconds, error = fields["duration"], fields["error"]
    return [
        printable(name),
        label,
        _time(fields["due"]) + (" (triggered)" if fields["triggered"] else ""),
        _time(fields["started"]),
        f"{seconds:g}s" if seconds < 10 else format_age(seconds),
        printable((fields["outcome"] or "-") + (f" ({error})" if error else "")),
        printable(fields["replica"]),
    ]


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


def _in_utc(moment: int) -> str:
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=moment)).isoformat()


def _time(text: str | None) -> str:
    return datetime.fromisoformat(text).isoformat(timespec="seconds") if text else "-"
