"""The fields of a cron expression, and the local times that they match.

Nothing here knows of time zones: a local time is the seconds that a wall clock has counted since
the start of 1970.

This grammar also reads the expressions in stored records. So whatever an earlier version accepted
must keep its meaning here, even if `cron_input.py` now refuses it from users.
"""

import bisect
import calendar
import re
from collections.abc import Iterable
from datetime import date

import attrs

DAY = 86_400

_EPOCH = date(1970, 1, 1).toordinal()
# In these 28 years, each month occurs with every length and first weekday that it can have. So two
# expressions that match the same days in all of them always do.
_EVERY_KIND_OF_MONTH = [(year, month) for year in range(2000, 2028) for month in range(1, 13)]
_RANGE = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>\d+))?", re.ASCII)
_NTH_WEEKDAY = re.compile(r"(?P<weekday>\w+)(?:L|#0*(?P<nth>[1-5]))", re.ASCII)
_LAST = -1


class CronError(ValueError):
    """What is wrong with an expression, and what to write instead."""


@attrs.frozen
class Field:
    name: str
    lowest: int
    highest: int
    words: tuple[str, ...] = ()
    """The names of the field's values, such as JANUARY, in order from `lowest`."""

    def number(self, text: str) -> int:
        for number, word in enumerate(self.words, self.lowest):
            if len(text) >= 3 and word.startswith(text):
                return number
        if text.isdigit() and self.lowest <= int(text) <= self.highest:
            return int(text)
        raise self._unknown(text)

    def values(self, item: str) -> range:
        """The values of one item of a list, such as `5`, `MON-FRI` or `*/15`."""
        if not (found := _RANGE.fullmatch(item)):
            raise self._unknown(item)
        first = self.number(found["first"]) if found["first"] else self.lowest
        last = self.highest if found["step"] or not found["first"] else first
        if found["last"]:
            last = self.number(found["last"])
        if self is WEEKDAY and last == 0 < first:  # In SAT-SUN, Sunday stands for 7.
            last = 7
        if last < first:
            raise CronError(
                f"the range {item} runs backwards, and schedulers disagree on what that means: to "
                f"wrap around, write {first}-{self.highest},{self.lowest}-{last}"
            )
        if not (step := int(found["step"] or 1)):
            raise CronError(f"the step in {item} is 0: write 1 or more")
        return range(first, last + 1, step)

    def all_values(self, items: Iterable[str]) -> tuple[int, ...]:
        return tuple(sorted({value for item in items for value in self.values(item)}))

    def _unknown(self, text: str) -> CronError:
        names = f" or {self.words[0][:3]} to {self.words[-1][:3]}" if self.words else ""
        return CronError(
            f"{text!r} is no {self.name}: write {self.lowest} to {self.highest}{names}, or * for "
            "any, or a list such as 1,3 or 1-5 or */2"
        )


# These names are written out because those in the calendar module change with the locale.
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"

SECOND = Field("second", 0, 59)
MINUTE = Field("minute", 0, 59)
HOUR = Field("hour", 0, 23)
MONTH_DAY = Field("day of the month", 1, 31)
MONTH = Field("month", 1, 12, tuple(_MONTHS.split()))
WEEKDAY = Field("weekday", 0, 7, tuple(_WEEKDAYS.split()))
FIELDS = (SECOND, MINUTE, HOUR, MONTH_DAY, MONTH, WEEKDAY)


@attrs.frozen
class Dates:
    """The dates that a cron expression's day, month and weekday fields match."""

    days: tuple[int, ...]
    last_days: frozenset[str]
    """`L` for the last day of the month, and `LW` for its last day from Monday to Friday."""
    months: tuple[int, ...]
    weekdays: frozenset[tuple[int, int]]
    """Pairs of a weekday, with 0 for Sunday, and its occurrence in the month: 1 to 5, or `_LAST`.
    So `FRI#2` is (5, 2)."""
    needs_both: bool
    """Whether the day and the weekday must both match. Otherwise either is enough."""

    @classmethod
    def parse(cls, day: str, month: str, weekday: str) -> "Dates":
        days = [re.sub(r"^(LW?)/\d+$", r"\1", item) for item in day.split(",")]
        last_days = frozenset(days) & {"L", "LW"}
        weekdays: set[tuple[int, int]] = set()
        for item in weekday.removeprefix("+").split(","):
            if found := _NTH_WEEKDAY.fullmatch(item):
                weekdays.add((WEEKDAY.number(found["weekday"]) % 7, int(found["nth"] or _LAST)))
            else:
                weekdays |= {(each % 7, n) for each in WEEKDAY.values(item) for n in range(1, 6)}
        return cls(
            MONTH_DAY.all_values(item for item in days if item not in last_days),
            last_days,
            MONTH.all_values(month.split(",")),
            frozenset(weekdays),
            needs_both=day.startswith("*") or weekday.startswith(("*", "+")),
        )

    def days_in(self, year: int, month: int) -> list[int]:
        if month not in self.months:
            return []
        weekday_before, length = calendar.monthrange(year, month)
        weekday_of = {day: (weekday_before + day) % 7 for day in range(1, length + 1)}
        by_day = weekday_of.keys() & self.days
        if "L" in self.last_days:
            by_day.add(length)
        if "LW" in self.last_days:
            by_day.add(max(day for day, weekday in weekday_of.items() if 1 <= weekday <= 5))
        by_weekday = {
            day
            for day, weekday in weekday_of.items()
            if (weekday, (day + 6) // 7) in self.weekdays
            or (day + 7 > length and (weekday, _LAST) in self.weekdays)
        }
        return sorted(by_day & by_weekday if self.needs_both else by_day | by_weekday)

    def first_from(self, start: date) -> date:
        # Search 41 years ahead. The rarest date, a 29 February on a given weekday, can take 40.
        for months_later in range(41 * 12):
            year, month = divmod(start.year * 12 + start.month - 1 + months_later, 12)
            for day in self.days_in(year, month + 1):
                if months_later or day >= start.day:
                    return date(year, month + 1, day)
        raise CronError(
            "it never fires, since no date has that day, month and weekday: check them, and "
            "write L for the last day of a month"
        )

    def equals(self, other: "Dates") -> bool:
        return self == other or all(
            self.days_in(*month) == other.days_in(*month) for month in _EVERY_KIND_OF_MONTH
        )


@attrs.frozen
class Expression:
    times: tuple[tuple[int, ...], ...]
    """The hours, the minutes and the seconds, each in order."""
    dates: Dates
    is_fixed_time: bool
    """Whether it names times of day, as `30 2 * * *` does, or an interval, as `*/5 * * * *` does.
    The two kinds behave differently when daylight saving time starts or ends."""

    @classmethod
    def parse(cls, text: str) -> "Expression":
        second, minute, hour, day, month, weekday = six_fields(text)
        seconds = SECOND.all_values(second.split(","))
        minutes = MINUTE.all_values(minute.split(","))
        hours = HOUR.all_values(hour.split(","))
        is_interval = minute.startswith("*") or hour.startswith("*") or len(hours) == 24
        return cls((hours, minutes, seconds), Dates.parse(day, month, weekday), not is_interval)

    def first_from(self, local: int) -> int:
        """The first local time that matches, from `local` on."""
        today, time = divmod(local, DAY)
        hours, minutes, seconds = self.times

        def time_at(index: int) -> int:
            rest, second = divmod(index, len(seconds))
            hour, minute = divmod(rest, len(minutes))
            return hours[hour] * 3600 + minutes[minute] * 60 + seconds[second]

        # Up to 86,400 times of a day can match, so bisect over their indexes and build no list.
        count = len(hours) * len(minutes) * len(seconds)
        index = bisect.bisect_left(range(count), time, key=time_at)
        start = date.fromordinal(_EPOCH + today + (index == count))
        day = self.dates.first_from(start).toordinal() - _EPOCH
        return day * DAY + time_at(index if day == today else 0)

    def equals(self, other: "Expression") -> bool:
        """Whether both match the same local times."""
        return self.times == other.times and self.dates.equals(other.dates)


def six_fields(text: str) -> list[str]:
    """The fields in upper case, with the seconds first, and with `*` for `?`."""
    fields = text.upper().replace("?", "*").split()
    if len(fields) not in (5, 6):
        raise CronError(
            "it needs five fields with spaces between them: write minute, hour, day, month and "
            "weekday, as in '30 2 * * *', or use every="
        )
    return ["0", *fields][-6:]
