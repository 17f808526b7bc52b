"""Time zones: finding one by its name, and the moments at which its clocks change.

Moments and offsets are in whole seconds.
"""

import bisect
import difflib
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._core.schedules.cron import DAY
from aioleader._core.schedules.cron_input import as_typed

_LONGEST_NAME = 100
# These names are in the zone database, but do not mean what people expect. So they are refused.
_MISLEADING = {
    "est": "has no summer time: write 'America/New_York', or 'Etc/GMT+5' to do without it",
    "mst": "has no summer time: write 'America/Denver', or 'America/Phoenix' to do without it",
    "localtime": "can differ from one replica to the next: give a name such as 'Europe/Berlin'",
}


def find_zone(name: str) -> tzinfo | None:
    """The zone with exactly this name."""
    with suppress(KeyError, ValueError, OSError):
        return UTC if name == "UTC" else ZoneInfo(name)
    return None


def checked_zone(tz: object) -> tzinfo:
    """The zone that a user gave, whose name may be in any case and have spaces for underscores."""
    if tz is None or tz is UTC:
        return UTC
    name = tz.key if isinstance(tz, ZoneInfo) else tz
    if not isinstance(name, str) or len(name) > _LONGEST_NAME:
        raise ConfigurationError(
            f"tz={quoted(tz)} is no name of a time zone: give one such as 'Europe/Berlin'"
        )
    name = as_typed(name).replace(" ", "_")
    if problem := _MISLEADING.get(name.lower()):
        raise ConfigurationError(f"the time zone {quoted(tz)} {problem}")
    if zone := find_zone(name):
        return zone
    known = {each.lower(): each for each in available_timezones()} | {"z": "UTC"}
    if zone := find_zone(known.get(name.lower(), name)):
        return zone
    if re.fullmatch(r"(UTC|GMT)?_?[-+]_?[\d:]+", name, re.IGNORECASE):
        raise ConfigurationError(
            f"the time zone {quoted(tz)} is an offset, whose sign systems read in opposite ways: "
            "give a place, such as 'Europe/Berlin', or 'Etc/GMT-2' for always 2 hours ahead of UTC"
        )
    cities = {key.rpartition("/")[2]: known[key] for key in sorted(known) if "/" in key}
    similar = difflib.get_close_matches(name.lower().rpartition("/")[2], cities, 1, cutoff=0.8)
    raise ConfigurationError(
        f"{quoted(tz)} is no known time zone: give an area and a city, such as "
        f"{cities[similar[0]] if similar else 'Europe/Berlin'!r}"
    )


def offset_at(zone: tzinfo, moment: int) -> int:
    return int((datetime.fromtimestamp(moment, zone).utcoffset() or timedelta()).total_seconds())


def next_change(zone: tzinfo, after: int, until: int) -> int | None:
    """The first moment later than `after`, and up to `until`, at which the clocks change.

    zoneinfo does not list the changes, so this looks at one moment of each day. No zone changes its
    clocks and changes them back within a day.
    """
    offset = offset_at(zone, after)
    for start in range(after, until, DAY):
        day = range(start + 1, min(start + DAY, until) + 1)
        if offset_at(zone, day[-1]) != offset:
            return day[bisect.bisect_left(day, True, key=lambda at: offset_at(zone, at) != offset)]
    return None


def keep_the_same_time(one: tzinfo, other: tzinfo, since: int) -> bool:
    """Whether the clocks of two zones agree for the year from `since`, as those of aliases do."""
    moment, until = since, since + 366 * DAY
    while offset_at(one, moment) == offset_at(other, moment):
        changes = [change for zone in (one, other) if (change := next_change(zone, moment, until))]
        if not changes:
            return True
        moment = min(changes)
    return False
