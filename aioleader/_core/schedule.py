"""What a schedule does next, from its mark and the time alone (schedules 1 to 5).

The caller logs what a step drops, saves the step's mark, and only then starts its run. So a crash
at any point leaves a mark from which the next leader neither skips a slot in silence nor repeats
one that is recorded as finished.
"""

from enum import Enum, auto
from typing import Any

import attrs

from aioleader._core.timetable import Timetable

LONGEST_CLOCK_ERROR = 60.0
"""Schedule 4: a leader whose clock is further from the API server's starts no run."""
MISSED = ("latest", "all", "skip")

_LAST_MOMENT = 200_000_000_000_000  # In the year 8307. A later one could overflow a datetime.
_RULE_KEYS = ("cron", "tz", "every")
_NUMBERS = ("through", "due", "attempt", "spared", "succeeded")


@attrs.frozen(kw_only=True)
class Mark:
    """How far one schedule has got. Times are milliseconds since the epoch."""

    rule: dict[str, Any]
    """The timetable that its slots belong to. It keeps its spelling for as long as it means the
    same as ours, because a leader of commit 1837843 drops a slot when the spelling differs."""
    through: int
    """No slot up to here is started afresh. It never moves back, so no skew can double a run."""
    due: int = 0
    """The last slot that was started."""
    attempt: int = 0
    """Its tries so far. While the slot is open, the last of them runs, raised or was cut short.
    0 once it has finished or was abandoned."""
    spared: int = 0
    """How many of those tries a voluntary stop cut short."""
    succeeded: int = 0
    """When a run last finished without an error."""
    unknown: dict[str, Any] = attrs.Factory(dict)
    """Keys of a later release."""

    @classmethod
    def decode(cls, stored: object) -> "Mark | None":
        """`None` if `stored` is no mark."""
        if not isinstance(stored, dict) or "through" not in stored:
            return None
        rest = dict(stored)
        rule = {key: rest.pop(key) for key in _RULE_KEYS if key in rest}
        numbers = {key: rest.pop(key, 0) for key in _NUMBERS}
        if not all(type(each) is int and 0 <= each < _LAST_MOMENT for each in numbers.values()):
            return None
        return cls(rule=rule, unknown=rest, **numbers)

    def encode(self) -> dict[str, Any]:
        numbers = {key: value for key in _NUMBERS if (value := getattr(self, key))}
        return self.unknown | self.rule | {"through": self.through} | numbers

    def finished(self, now: int) -> "Mark":
        return attrs.evolve(self, attempt=0, spared=0, succeeded=now)


class DropReason(Enum):
    MISSED = auto()
    CHANGED = auto()
    ABANDONED = auto()


@attrs.frozen
class Dropped:
    """Slots that will never finish. For a changed schedule, any of its old ones in that span."""

    reason: DropReason
    first: int
    last: int
    count: int


@attrs.frozen
class Step:
    mark: Mark
    """To be saved. If it has an `attempt`, that try is to be run."""
    dropped: Dropped | None = None


@attrs.frozen
class Wait:
    """No slot is due before `until`."""

    until: int


@attrs.frozen
class Schedule:
    """A timetable, and what the user chose for slots that are missed or that fail."""

    timetable: Timetable
    missed: str
    attempts: int
    too_late: int
    """For `missed="skip"`: the milliseconds after which a slot is dropped."""

    def plan(self, mark: Mark | None, now: int, unsaved: Step | None = None) -> Step | Wait:
        """`unsaved` is this term's last step, if its save failed. That may land all the same, and
        a mark that starts from now would then pass over slots in silence."""
        rule = self.timetable.rule
        if mark is None:  # Schedule 5, as is the test of the rule below.
            return unsaved or Step(Mark(rule=rule, through=now))
        if mark.attempt:
            return self._retry_or_abandon(mark)
        if not self.has_timetable_of(mark):
            unrun = Dropped(DropReason.CHANGED, mark.through, max(mark.through, now), count=0)
            return Step(attrs.evolve(mark, rule=rule, through=unrun.last), unrun)
        first = self.timetable.after(mark.through)
        if first > now:
            return Wait(first)
        return self._start(mark, first, now)

    def has_timetable_of(self, mark: Mark) -> bool:
        """Whether the record's timetable has the same slots as ours, however it is spelled."""
        return self.timetable.equals(mark.rule, since=mark.through)

    def has_tries_left(self, mark: Mark) -> bool:
        return mark.attempt - mark.spared < self.attempts

    def cut_short_by_stop(self, mark: Mark) -> Mark:
        """Schedule 1: that try does not count, unless the user asked for at most one."""
        return mark if self.attempts == 1 else attrs.evolve(mark, spared=mark.spared + 1)

    def _retry_or_abandon(self, mark: Mark) -> Step:
        """Schedule 1."""
        if self.has_tries_left(mark):
            return Step(attrs.evolve(mark, attempt=mark.attempt + 1))
        abandoned = Dropped(DropReason.ABANDONED, mark.due, mark.due, count=1)
        return Step(attrs.evolve(mark, attempt=0, spared=0), abandoned)

    def _start(self, mark: Mark, first: int, now: int) -> Step:
        """Schedule 2: `first` is due, and later slots may be too."""
        due, dropped = first, None
        if self.missed == "skip" and first < now - self.too_late:
            last = self.timetable.latest(first, now - self.too_late - 1)
            return Step(attrs.evolve(mark, through=last), self._missed(first, last))
        if self.missed == "latest" and (due := self.timetable.latest(first, now)) > first:
            dropped = self._missed(first, self.timetable.latest(first, due - 1))
        return Step(attrs.evolve(mark, through=due, due=due, attempt=1), dropped)

    def _missed(self, first: int, last: int) -> Dropped:
        return Dropped(DropReason.MISSED, first, last, self.timetable.count(first, last))
