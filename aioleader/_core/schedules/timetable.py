"""The slots of a schedule: a cron expression in a time zone, or a grid from the epoch.

A slot is a whole number of milliseconds since the epoch, so that all replicas get the same ones.
"""

import functools
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._core.schedules.cron import DAY, CronError, Expression
from aioleader._core.schedules.cron_input import LONGEST_CRON, checked_cron
from aioleader._core.schedules.zones import (
    checked_zone,
    find_zone,
    keep_the_same_time,
    next_change,
    offset_at,
)
from aioleader._core.timing import Duration, seconds

MOST_COUNTED = 1000
"""We count at most this many missed cron slots. They can only be counted one by one, and a year of
them would block the event loop."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FAR_FUTURE = 4_102_444_800_000  # The year 2100, for which no zone has one-off clock changes.


class Timetable(ABC):
    rule: dict[str, Any]
    """The form that a schedule's record stores. Rules that differ can still have the same slots."""
    zone: tzinfo = UTC
    expression: Expression | None = None
    """The cron expression that has these slots, if there is one. `every=7` has none."""

    @abstractmethod
    def after(self, moment: int) -> int:
        """The first slot later than `moment`."""

    @abstractmethod
    def count(self, first: int, last: int) -> int:
        """The number of slots from the slot `first` to `last`; for cron, up to `MOST_COUNTED`."""

    def latest(self, first: int, until: int) -> int:
        """The last slot (due time) that is not after `until`. `first` is a slot to search from."""
        found, bound = first, until
        while (following := self.after(found)) <= bound:
            middle = (following + bound) // 2
            if (later := self.after(middle)) <= bound:
                found = later
            else:
                found, bound = following, middle
        return found

    def equals(self, rule: dict[str, Any], since: int) -> bool:
        """Whether a stored rule means this timetable from `since` on, however it is spelled.

        Spellings such as `*/30 2` and `0,30 2` count as equal, though they differ in the hour in
        which the clocks change. To call them different would drop a slot that both have.
        """
        if rule == self.rule:
            return True
        other = read_timetable(rule)
        return other is not None and _are_equal(self, other, since // 1000 // DAY)

    def as_datetime(self, moment: int) -> datetime:
        """The local time of `moment`, with a fixed UTC offset. With a `ZoneInfo` in its place, the
        two slots at 02:30 on the night when the clocks go back would compare equal."""
        local = (_EPOCH + timedelta(milliseconds=moment)).astimezone(self.zone)
        return local.astimezone(timezone(local.utcoffset() or timedelta()))


class Grid(Timetable):
    """The slots of `every=`: all multiples of that interval since the epoch."""

    def __init__(self, every: Duration) -> None:
        self._step = round(seconds("every", every) * 1000)
        self.rule = {"every": self._step / 1000}
        for unit, whole, template in [
            (1000, 60_000, "*/{} * * * * *"),
            (60_000, 3_600_000, "*/{} * * * *"),
            (3_600_000, 86_400_000, "0 */{} * * *"),
        ]:
            if self._step % unit == 0 and whole % self._step == 0:
                self.expression = Expression.parse(template.format(self._step // unit))

    def after(self, moment: int) -> int:
        return (moment // self._step + 1) * self._step

    def count(self, first: int, last: int) -> int:
        return (last - first) // self._step + 1


class Cron(Timetable):
    """The slots of a cron expression. Daylight saving time works as in Debian's cron.

    An interval fires whenever the wall clock shows a time that matches: never in the skipped hour,
    and in both passes of the repeated one. A fixed time fires once on both days: as soon as the
    clocks have skipped it, and only in the first pass.
    """

    expression: Expression

    def __init__(self, text: str, zone: tzinfo) -> None:
        self.expression, self.zone = Expression.parse(text), zone
        self.rule = {"cron": text, "tz": str(zone)}
        self.after(_FAR_FUTURE)  # This raises if the expression never fires.

    def after(self, moment: int) -> int:
        # Each iteration finds the next match as if the UTC offset stayed as it is. If the clocks
        # change before that match, the next iteration searches again from the change.
        since = moment // 1000
        offset = offset_at(self.zone, since)
        earliest = since + offset + 1
        while since < moment // 1000 + 50 * 366 * DAY:
            local = self.expression.first_from(earliest)
            slot = local - offset
            if (change := next_change(self.zone, since, slot)) is not None:
                since, offset = change, offset_at(self.zone, change)
                earliest = change + offset
                if self.expression.is_fixed_time and local < earliest:
                    return change * 1000
            elif self.expression.is_fixed_time and datetime.fromtimestamp(slot, self.zone).fold:
                earliest = local + 1
            else:
                return slot * 1000
        raise CronError(
            f"it never fires, since the clocks of {self.zone} skip that hour: choose another"
        )

    def count(self, first: int, last: int) -> int:
        count = 1
        while count < MOST_COUNTED and (first := self.after(first)) <= last:
            count += 1
        return count


def make_timetable(cron: object, every: Duration | None, tz: object) -> Timetable:
    """Build a timetable from a user's arguments, or raise `ConfigurationError`."""
    if (cron is None) == (every is None):
        raise ConfigurationError(
            "a schedule needs either a cron expression or every=, as in "
            "@election.schedule('30 2 * * *') or @election.schedule(every=300)"
        )
    if every is None:
        try:
            text, own_zone = checked_cron(cron)
            zone = checked_zone(own_zone or tz)
            if tz is not None and str(checked_zone(tz)) != str(zone):
                raise CronError(f"it names another zone than tz={quoted(tz)}: leave one out")
            return Cron(text, zone)
        except CronError as error:
            raise ConfigurationError(
                f"the cron expression {quoted(cron)} is wrong: {error}"
            ) from None
    if tz is not None:
        raise ConfigurationError(
            f"tz={quoted(tz)} has no effect on every=, which counts from the epoch: leave it "
            "out, or give a cron expression"
        )
    return Grid(every)


def read_timetable(rule: dict[str, Any]) -> Timetable | None:
    """The timetable of a stored record, or `None` if its rule is garbled or in a newer format."""
    match rule.get("cron"), rule.get("tz"), rule.get("every"):
        case str(cron), str() | None as tz, None if len(cron) <= LONGEST_CRON:
            return _read(cron, tz, None)
        case None, None, int() | float() as every if not isinstance(every, bool):
            return _read(None, None, every)
    return None


# A record may spell our timetable differently, as `MON-FRI` for `1-5`, and keeps that spelling. The
# two spellings are then parsed and compared before each run, which this cache and the next make
# cheap.
@functools.lru_cache(maxsize=1024)
def _read(cron: str | None, tz: str | None, every: float | None) -> Timetable | None:
    with suppress(ConfigurationError, CronError):
        if every is not None:
            return Grid(every)
        if cron is not None and (zone := find_zone("UTC" if tz is None else tz)):
            return Cron(cron, zone)
    return None


@functools.lru_cache(maxsize=1024)
def _are_equal(one: Timetable, other: Timetable, day: int) -> bool:
    if not (one.expression and other.expression and one.expression.equals(other.expression)):
        return False
    return one.zone is other.zone or keep_the_same_time(one.zone, other.zone, day * DAY)
