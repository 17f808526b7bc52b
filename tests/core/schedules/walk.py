"""Check the slots of cron expressions against a walk through every minute, in every time zone.

The walk shares no code with aioleader. It reads the wall clock once a minute, as a cron daemon
does, and what each expression means is written out below as a function.
"""

import argparse
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

from aioleader._core.schedules.timetable import make_timetable

MINUTE, HOUR, DAY = 60, 3600, 86_400
START = int(datetime(2027, 1, 1, tzinfo=UTC).timestamp())
ZONES = sorted(available_timezones() - {"EST", "MST", "localtime"})  # These three are refused.

# Each of these fires whenever the wall clock shows a minute that matches.
INTERVALS = {
    "* * * * *": lambda t: True,
    "0 * * * *": lambda t: t.minute == 0,
    "45 0-23 * * *": lambda t: t.minute == 45,
    "*/20 0 * * *": lambda t: t.hour == 0 and t.minute % 20 == 0,
    "*/15 2 * * *": lambda t: t.hour == 2 and t.minute % 15 == 0,
    "*/7 1,3,23 * * *": lambda t: t.hour in (1, 3, 23) and t.minute % 7 == 0,
    "0 */6 * * 0": lambda t: t.isoweekday() == 7 and t.hour % 6 == 0 and t.minute == 0,
    "30 */2 * * sat": lambda t: t.isoweekday() == 6 and t.hour % 2 == 0 and t.minute == 30,
    "0 10 * * * *": lambda t: t.minute == 10,
}
# Each of these fires when the wall clock first reaches or passes a minute that matches.
FIXED_TIMES = {
    **{
        f"{minute} {hour} * * *": lambda t, time=(hour, minute): (t.hour, t.minute) == time
        for hour in (22, 23, 0, 1, 2, 3, 4)
        for minute in (0, 30, 59)
    },
    "0 30 2 * * *": lambda t: (t.hour, t.minute) == (2, 30),
    "0,15,45 0-3 * * *": lambda t: t.hour <= 3 and t.minute in (0, 15, 45),
    "0-59 1-2 * * *": lambda t: t.hour in (1, 2),
    "0 0 * * 0": lambda t: t.isoweekday() == 7 and (t.hour, t.minute) == (0, 0),
    "30 23 * * sat": lambda t: t.isoweekday() == 6 and (t.hour, t.minute) == (23, 30),
    "15 2 1-31/2 * fri": lambda t: (
        (t.day % 2 or t.weekday() == 4) and (t.hour, t.minute) == (2, 15)
    ),
}


def wall_clock(zone, moment):
    return datetime.fromtimestamp(moment, ZoneInfo(zone)).replace(tzinfo=None)


def changes(zone, start=START, years=2):
    """The start of each hour in which the clocks change."""
    hours = range(start, start + years * 366 * DAY, HOUR)
    offsets = [datetime.fromtimestamp(hour, ZoneInfo(zone)).utcoffset() for hour in hours]
    return [hour for hour, (a, b) in zip(hours, pairwise(offsets), strict=False) if a != b]


def walk(zone, moments):
    """For each minute: the wall clock, and the local minutes that it has newly reached."""
    highest = wall_clock(zone, moments[0] - MINUTE)
    for moment in moments:
        now, reached = wall_clock(zone, moment), []
        while highest < now:
            highest += timedelta(minutes=1)
            reached.append(highest)
        yield moment, now, reached


def check(zone, middle, expressions=(*INTERVALS, *FIXED_TIMES)):
    """Compare the two days on either side of `middle`, and return the number of slots."""
    moments = range(middle - 2 * DAY, middle + 2 * DAY, MINUTE)
    minutes, total = list(walk(zone, moments)), 0
    for cron in expressions:
        if matches := INTERVALS.get(cron):
            slots = [at * 1000 for at, now, _ in minutes if matches(now)]
        else:
            matches = FIXED_TIMES[cron]
            slots = [at * 1000 for at, _, reached in minutes if any(map(matches, reached))]
        timetable, case = make_timetable(cron, None, zone), f"{cron!r} in {zone}"
        # A leader asks from the last slot, and a new schedule from any moment near the change.
        near = range((middle - 3 * HOUR) * 1000, (middle + 4 * HOUR) * 1000, 5 * MINUTE * 1000)
        starts = sorted({moments[0] * 1000 - 1, *slots, *near, *(each - 1 for each in near)})
        later = list(reversed(slots))
        for start in starts:
            while later and later[-1] <= start:
                later.pop()
            found = timetable.after(start)
            is_right = found == later[-1] if later else found > moments[-1] * 1000
            assert is_right, f"{case} gives {timetable.as_datetime(found)} after {start}"
        for until in near[::12]:
            if passed := [slot for slot in slots if slot <= until]:
                assert timetable.latest(slots[0], until) == passed[-1], f"{case} until {until}"
        total += len(slots)
    return total


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.core.schedules.walk", description=__doc__
    )
    parser.add_argument("--year", type=int, default=datetime.now(UTC).year, help="the first year")
    parser.add_argument("--years", type=int, default=2)
    options = parser.parse_args()
    start = int(datetime(options.year, 1, 1, tzinfo=UTC).timestamp())
    seen = slots = 0
    for zone in ZONES:
        hours = changes(zone, start, options.years)
        seen += len(hours)
        # A zone whose clocks never change is checked around the start.
        slots += sum(check(zone, hour) for hour in hours or [start])
    print(f"{len(ZONES)} zones, {seen} changes of the clocks, {slots} slots: all agree")


if __name__ == "__main__":
    main()
