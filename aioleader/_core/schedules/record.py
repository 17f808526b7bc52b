"""A schedule's record in the Lease. Times are milliseconds since the epoch.

Leaders of commit 1837843 know only the timetable and the keys in `_NUMBERS`. They move those on,
and carry every other key along unchanged. So each later key repeats the numbers that it describes,
and is void once they no longer match. A void or garbled one is read as absent.
"""

from typing import Any, TypeVar

import attrs

_LAST_MOMENT = 200_000_000_000_000  # In the year 8307. A later one could overflow a datetime.
_RULE_KEYS = ("cron", "tz", "every")
_NUMBERS = ("through", "due", "attempt", "spared", "succeeded")


@attrs.frozen(kw_only=True)
class Retry:
    """The pause after the latest try that raised."""

    due: int
    attempt: int
    """With `due`, the try that raised."""
    at: int
    """When the pause ends."""
    pauses: int
    """How many pauses this slot has had, including this one."""
    cutoff: int
    """When the next slot falls due. A try that starts then or later is the last to follow a
    failure. It is stored, since for a slot that is made up it depends on when that began."""


@attrs.frozen(kw_only=True)
class Renamed:
    """Where a schedule's first position came from."""

    source: str
    """The name of the record that it was copied from."""
    through: int
    """That position. This schedule has run no slot up to it."""


@attrs.frozen(kw_only=True)
class _Success:
    due: int
    at: int
    """The value of `succeeded` that this describes."""


_Part = TypeVar("_Part", Retry, Renamed, _Success)


@attrs.frozen(kw_only=True)
class ScheduleRecord:
    """How far one schedule has got."""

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
    """How many of those tries do not count: a voluntary stop cut them short, or they never ran."""
    succeeded: int = 0
    """When a run last finished without an error."""
    previous: int = 0
    """The slot of that run, if it is known."""
    retry: Retry | None = None
    """Only while the slot is open, and one of its tries has raised."""
    renamed: Renamed | None = None
    unknown: dict[str, Any] = attrs.field(factory=dict, eq=False)
    """Keys of a later version."""

    @classmethod
    def decode(cls, stored: object) -> "ScheduleRecord | None":
        """`None` if `stored` is no record."""
        if not isinstance(stored, dict) or "through" not in stored:
            return None
        rest = dict(stored)
        rule = {key: rest.pop(key) for key in _RULE_KEYS if key in rest}
        numbers = {key: rest.pop(key, 0) for key in _NUMBERS}
        if not all(map(_is_number, numbers.values())):
            return None
        due, attempt, succeeded = numbers["due"], numbers["attempt"], numbers["succeeded"]
        retry = _decode(Retry, rest.pop("retry", None))
        if retry and not (retry.due == due and 0 < retry.attempt <= attempt):
            retry = None
        success = _decode(_Success, rest.pop("success", None))
        # Safety rule (schedule 9): slot-of-last-success-is-kept
        if success and success.at == succeeded:
            previous = success.due
        else:  # A leader of commit 1837843 has recorded the last success, and not its slot.
            previous = due if succeeded >= due and not attempt else 0
        renamed = _decode(Renamed, rest.pop("renamed", None))
        return cls(
            rule=rule, previous=previous, retry=retry, renamed=renamed, unknown=rest, **numbers
        )

    def encode(self) -> dict[str, Any]:
        numbers = {key: value for key in _NUMBERS if (value := getattr(self, key))}
        success = _Success(due=self.previous, at=self.succeeded)
        may_be_misread = 0 < self.due <= self.succeeded  # As that `due` has succeeded.
        parts = {
            "success": success if self.previous or may_be_misread else None,
            "retry": self.retry,
            "renamed": self.renamed,
        }
        later = {key: attrs.asdict(part) for key, part in parts.items() if part}
        return self.unknown | self.rule | {"through": self.through} | numbers | later

    @property
    def paused_until(self) -> int:
        """When the open slot is to be tried again, if its latest try has raised. Else 0."""
        return self.retry.at if self.retry and self.retry.attempt == self.attempt else 0

    def closed(self) -> "ScheduleRecord":
        return attrs.evolve(self, attempt=0, spared=0, retry=None)

    def finished(self, now: int) -> "ScheduleRecord":
        # Safety rule (schedule 1): finish-closes-slot
        return attrs.evolve(self.closed(), succeeded=now, previous=self.due)


def notes_a_rename(stored: object) -> bool:
    """A quick look, without decoding the record."""
    return isinstance(stored, dict) and "renamed" in stored


def _is_number(value: object) -> bool:
    return type(value) is int and 0 <= value < _LAST_MOMENT


def _decode(kind: type[_Part], stored: object) -> _Part | None:
    if not isinstance(stored, dict):
        return None
    fields: dict[str, Any] = {}
    for field in attrs.fields(kind):
        value = fields[field.name] = stored.get(field.name)
        if not (isinstance(value, str) if field.type is str else _is_number(value)):
            return None
    return kind(**fields)
