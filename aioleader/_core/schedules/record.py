"""What the Lease stores about one schedule. Times are milliseconds since the epoch.

An older aioleader (commit 1837843) knows only the timetable and the keys in `_NUMBERS`. It updates
those, and carries every other key along unchanged. So a newer key that describes a slot repeats the
numbers that it was written with. If they no longer match, the key is out of date, and is read as
absent. A garbled key is read as absent too.
"""

from typing import Any

import attrs

from aioleader._core.schedules.stored import from_json, is_number, to_json

_RULE_KEYS = ("cron", "tz", "every")
_NUMBERS = ("through", "due", "attempt", "spared", "succeeded")


@attrs.frozen(kw_only=True)
class Retry:
    """The delay after a try that failed. It is stored so that the next leader waits it out too."""

    due: int
    attempt: int
    """With `due`, this names the try that failed."""
    at: int
    """When the next try may start."""
    pauses: int
    """How many delays this run has had, including this one. Later delays are longer."""
    cutoff: int
    """When the next slot falls due. If a try that starts then or later fails too, the failing slot
    is abandoned, so that it does not hold up the next. The cutoff is 0 for a triggered run."""


@attrs.frozen(kw_only=True)
class Run:
    """A slot or a triggered run that has not yet succeeded, and has not been given up."""

    due: int
    request: int = 0
    """The id of the operator's trigger that asked for this run, or 0 for a slot of the
    timetable."""
    attempt: int = 0
    """How many tries have been started."""
    spared: int = 0
    """How many of the started tries do not count towards `attempts`, because they never began, or a
    voluntary end of the term, such as a shutdown or a resignation, cut them short."""
    retry: Retry | None = None
    merges: bool = False
    """Whether it was triggered without `due=`. Until it starts, further triggers without `due=`
    merge into it, and add no run."""

    @property
    def key(self) -> tuple[int, int]:
        """What tells this run from all others of the schedule. It is the same in every try."""
        return self.request, 0 if self.request else self.due

    @property
    def retry_at(self) -> int:
        """When it is to be tried again, if its latest try has failed. Otherwise 0."""
        return self.retry.at if self.retry and self.retry.attempt == self.attempt else 0

    @property
    def is_under_way(self) -> bool:
        """Whether its latest try has no recorded end: it still runs, or it was interrupted."""
        return bool(self.attempt) and not self.retry_at


@attrs.frozen(kw_only=True)
class TryReport:
    """One try, as operators see it in reports. It is only for display."""

    due: int
    request: int = 0
    attempt: int
    started: int
    replica: str = ""
    took: int = 0
    outcome: str = ""
    """As in `JobReport.last_outcome`. A try that still runs has none, unless it is cancelled."""
    error: str = ""
    """The exception's type. Its text may hold secrets, and is never stored."""

    def is_of(self, run: Run) -> bool:
        """Whether this describes the latest try of `run`."""
        return (self.due, self.request, self.attempt) == (run.due, run.request, run.attempt)


@attrs.frozen(kw_only=True)
class History:
    running: TryReport | None = None
    last: TryReport | None = None
    failure: TryReport | None = None
    """The last try that raised or timed out."""
    failures: int = 0
    """How many tries have raised or timed out since the last success."""

    def after(self, ended: TryReport) -> "History":
        if ended.outcome in ("failed", "timed_out"):
            return History(last=ended, failure=ended, failures=self.failures + 1)
        failures = 0 if ended.outcome == "succeeded" else self.failures
        return History(last=ended, failure=self.failure, failures=failures)


NO_HISTORY = History()


@attrs.frozen(kw_only=True)
class Renamed:
    """Says that a schedule was renamed, and went on from where its old name had left off."""

    source: str
    """The schedule's old name."""
    through: int
    """The time from which the schedule went on. No slot up to it has run under the new name."""


@attrs.frozen(kw_only=True)
class Success:
    due: int
    """The `due` of the run that succeeded."""
    at: int
    """When that run ended."""


@attrs.frozen(kw_only=True)
class ScheduleRecord:
    """How far one schedule has got, and what operators have asked of it."""

    rule: dict[str, Any]
    """The schedule's timetable, as stored. We keep the stored spelling for as long as it means the
    same as this replica's timetable, because an older aioleader (commit 1837843) drops a slot when
    the spelling differs."""
    through: int
    """No slot up to this time gets a first try. It never moves back, so a leader whose clock is
    behind cannot run a slot a second time."""
    due: int = 0
    """The last slot that was started."""
    attempt: int = 0
    """How many tries the slot `due` has had, or 0 once it has succeeded or was given up. While this
    is above 0 the slot is *open*, and `open_slot` gives it with `spared` and `retry` as a `Run`."""
    spared: int = 0
    retry: Retry | None = None
    succeeded: int = 0
    """When a slot last succeeded."""
    previous: int = 0
    """The slot that last succeeded, or 0 if that is unknown."""
    renamed: Renamed | None = None
    request: int = 0
    """The id of the last operator's request (a trigger, pause, resume or cancel) that has taken
    effect. Requests take effect in the order of their ids, so this one number keeps each from
    taking effect twice."""
    paused: int = 0
    """When an operator paused the schedule, or 0."""
    triggered: tuple[Run, ...] = ()
    """The triggered runs that are not over, in the order in which they were triggered."""
    triggered_success: Success | None = None
    """Of the triggered runs that have succeeded, the latest `due` and the latest end."""
    history: History = NO_HISTORY
    unknown: dict[str, Any] = attrs.field(factory=dict, eq=False)
    """Keys that a later version of aioleader has added. They are written back unchanged."""

    @classmethod
    def decode(cls, stored: object) -> "ScheduleRecord | None":
        """Returns `None` if `stored` is garbled."""
        if not isinstance(stored, dict) or "through" not in stored:
            return None
        rest = dict(stored)
        rule = {key: rest.pop(key) for key in _RULE_KEYS if key in rest}
        numbers = {key: rest.pop(key, 0) for key in _NUMBERS}
        if not all(map(is_number, numbers.values())):
            return None
        due, attempt, succeeded = numbers["due"], numbers["attempt"], numbers["succeeded"]
        for key in ("request", "paused"):
            numbers[key] = value if is_number(value := rest.pop(key, 0)) else 0
        retry = from_json(Retry, rest.pop("retry", None))
        if retry and not (retry.due == due and 0 < retry.attempt <= attempt):
            retry = None
        success = from_json(Success, rest.pop("success", None))
        # An older aioleader (commit 1837843) records only the time of a success. Its slot cannot be
        # worked out from that: an earlier slot may have ended after `due`, which was then given up.
        # Safety rule (schedule 9): slot-of-last-success-is-kept
        previous = success.due if success and success.at == succeeded else 0
        listed = rest.pop("triggered", None)
        runs = [from_json(Run, each) for each in listed] if isinstance(listed, list) else []
        return cls(
            rule=rule,
            previous=previous,
            retry=retry,
            renamed=from_json(Renamed, rest.pop("renamed", None)),
            triggered=tuple(run for run in runs if run and run.request),
            triggered_success=from_json(Success, rest.pop("triggeredSuccess", None)),
            history=_decode_history(rest.pop("history", None), due, attempt),
            unknown=rest,
            **numbers,
        )

    def encode(self) -> dict[str, Any]:
        success = Success(due=self.previous, at=self.succeeded)
        history = self.history != NO_HISTORY and to_json(self.history)
        optional = {key: getattr(self, key) for key in (*_NUMBERS, "request", "paused")} | {
            "success": self.previous and to_json(success),
            "retry": self.retry and to_json(self.retry),
            "renamed": self.renamed and to_json(self.renamed),
            "triggered": [to_json(run) for run in self.triggered],
            "triggeredSuccess": self.triggered_success and to_json(self.triggered_success),
            "history": history and {"due": self.due, "attempt": self.attempt} | history,
        }
        present = {key: value for key, value in optional.items() if value}
        return self.unknown | self.rule | {"through": self.through} | present

    @property
    def open_slot(self) -> Run | None:
        if not self.attempt:
            return None
        return Run(due=self.due, attempt=self.attempt, spared=self.spared, retry=self.retry)

    @property
    def runs(self) -> tuple[Run, ...]:
        """All runs that are not over. At most one of them has a try running."""
        return (*self.triggered, slot) if (slot := self.open_slot) else self.triggered

    def find(self, key: tuple[int, int]) -> Run | None:
        return next((run for run in self.runs if run.key == key), None)

    @property
    def retry_at(self) -> int:
        """When the open slot is to be tried again, if its latest try has failed. Otherwise 0."""
        return slot.retry_at if (slot := self.open_slot) else 0

    def previous_for(self, run: Run) -> int:
        """What `ScheduledRun.previous` is for `run`, or 0.

        Users cover the time from `previous` to `due`. So a triggered run counts as a success too,
        or the next slot would cover its time again. A triggered run whose `due` is not after that
        of the last success gets 0, because we no longer know which success came before it.
        """
        triggered = self.triggered_success
        if triggered and not self.previous and self.succeeded > triggered.at:
            return 0  # A slot has succeeded since the triggered run, and we do not know which.
        latest = max(self.previous, triggered.due if triggered else 0)
        return 0 if run.request and latest >= run.due else min(latest, run.due)

    def with_run(self, run: Run) -> "ScheduleRecord":
        """The record with `run` in place of its earlier state."""
        if not run.request:
            return attrs.evolve(self, attempt=run.attempt, spared=run.spared, retry=run.retry)
        runs = tuple(run if each.key == run.key else each for each in self.triggered)
        return attrs.evolve(self, triggered=runs)

    def without(self, run: Run) -> "ScheduleRecord":
        """The record in which `run` is over, and gets no further try."""
        if not run.request:
            return attrs.evolve(self, attempt=0, spared=0, retry=None)
        others = tuple(each for each in self.triggered if each.key != run.key)
        return attrs.evolve(self, triggered=others)

    def with_success(self, run: Run, now: int) -> "ScheduleRecord":
        if not run.request:
            return attrs.evolve(self, succeeded=now, previous=run.due)
        due = max(run.due, self.triggered_success.due if self.triggered_success else 0)
        return attrs.evolve(self, triggered_success=Success(due=due, at=now))


def _decode_history(stored: Any, due: int, attempt: int) -> History:
    """Read a schedule's stored history of tries.

    `due` and `attempt` come from the schedule's record. If they have changed since the history was
    written, an older aioleader (commit 1837843) has run the schedule without updating the history,
    and only the last failure is still true.
    """
    history = from_json(History, stored)
    if history is None:
        return NO_HISTORY
    is_current = (stored.get("due"), stored.get("attempt")) == (due, attempt)
    return history if is_current else History(failure=history.failure)
