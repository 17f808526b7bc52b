"""Time zones: finding one by its name, and the moments at which its clocks change.

Moments and offsets are in whole seconds.
"""

import bisect
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from aioleader._core.cron import DAY
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted


def find_zone(tz: object) -> tzinfo:
    name = tz.key if isinstance(tz, ZoneInfo) else tz
    if name is None or name is UTC or name == "UTC":
        return UTC
    try:
        if isinstance(name, str):
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass
    raise ConfigurationError(
        f"tz={quoted(tz)} is no known time zone: give a name such as 'Europe/Berlin'. If that is "
        "one, this system lacks the zones: pip install tzdata"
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
