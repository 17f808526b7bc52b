"""The slots of a schedule: a cron expression in a time zone, or a grid from the epoch.

A slot is a whole number of milliseconds since the epoch, so that all replicas get the same ones.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._core.timing import Duration, seconds

MOST_COUNTED = 1000
"""Cron slots can only be counted one by one, and a year of them would block the loop."""
LONGEST_CRON = 500

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Timetable(ABC):
    rule: dict[str, Any]
    """As a mark stores it. Two timetables with one rule have the same slots."""
    _zone: tzinfo = UTC

    @abstractmethod
    def after(self, moment: int) -> int:
        """The first slot later than `moment`."""

    @abstractmethod
    def count(self, first: int, last: int) -> int:
        """The number of slots from the slot `first` to `last`; for cron, up to `MOST_COUNTED`."""

    def latest(self, first: int, until: int) -> int:
        """The last slot from the slot `first` to `until`.

        It bisects with `after`, since cronsim's reverse mode errs where the clocks change.
        """
        found, bound = first, until
        while (following := self.after(found)) <= bound:
            middle = (following + bound) // 2
            if (later := self.after(middle)) <= bound:
                found = later
            else:
                found, bound = following, middle
        return found

    def as_datetime(self, moment: int) -> datetime:
        """With a fixed offset. In a zone, the two passes of the repeated hour compare equal."""
        local = (_EPOCH + timedelta(milliseconds=moment)).astimezone(self._zone)
        return local.astimezone(timezone(local.utcoffset() or timedelta()))


class Grid(Timetable):
    def __init__(self, every: Duration) -> None:
        self._step = round(seconds("every", every) * 1000)
        self.rule = {"every": self._step / 1000}

    def after(self, moment: int) -> int:
        return (moment // self._step + 1) * self._step

    def count(self, first: int, last: int) -> int:
        return (last - first) // self._step + 1


class Cron(Timetable):
    def __init__(self, expression: object, tz: object) -> None:
        self._zone = UTC if tz is None else _find_zone(tz)
        try:
            if not isinstance(expression, str) or len(expression) > LONGEST_CRON:
                raise CronSimError(f"Not a str of at most {LONGEST_CRON} characters")
            self._expression = " ".join(_SHORTHANDS.get(expression, expression).split())
            # The calendar repeats every 28 years, and cronsim looks further ahead than that.
            fires = next(self._slots_after(0), None) is not None
        except (CronSimError, ValueError) as error:
            raise ConfigurationError(
                f"the cron expression {quoted(expression)} is wrong, or never fires ({error}): "
                "give minute, hour, day, month and weekday, as in '30 2 * * *', or use every="
            ) from None
        if not fires:
            raise ConfigurationError(
                f"the cron expression {quoted(expression)} never fires: check its day, month "
                "and weekday"
            )
        self.rule = {"cron": self._expression, "tz": str(self._zone)}

    def after(self, moment: int) -> int:
        return next(self._slots_after(moment))

    def count(self, first: int, last: int) -> int:
        later = itertools.takewhile(lambda slot: slot <= last, self._slots_after(first))
        return 1 + sum(1 for _ in itertools.islice(later, MOST_COUNTED - 1))

    def _slots_after(self, moment: int) -> Iterator[int]:
        for result in CronSim(self._expression, datetime.fromtimestamp(moment // 1000, self._zone)):
            # Schedule 3: from within the repeated hour, cronsim can return that hour's first pass.
            if (slot := round(result.timestamp()) * 1000) > moment:
                yield (moment := slot)


def _find_zone(tz: object) -> tzinfo:
    name = tz.key if isinstance(tz, ZoneInfo) else tz
    if name is UTC or name == "UTC":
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


def make_timetable(cron: object, every: Duration | None, tz: object) -> Timetable:
    """Check what a user gave, or what a mark's rule holds."""
    if (cron is None) == (every is None):
        raise ConfigurationError(
            "a schedule needs either a cron expression or every=, as in "
            "@election.schedule('30 2 * * *') or @election.schedule(every=300)"
        )
    if every is None:
        return Cron(cron, tz)
    if tz is not None:
        raise ConfigurationError(
            f"tz={quoted(tz)} has no effect on every=, which counts from the epoch: leave it "
            "out, or give a cron expression"
        )
    return Grid(every)
