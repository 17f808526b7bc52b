"""A schedule as a job. It keeps one `UnitSchedule` for the election, or for each shard or key."""

from __future__ import annotations

from collections.abc import Callable
from types import NoneType
from typing import TYPE_CHECKING, Any

from aioleader._core.messages import Unit
from aioleader._core.names import printable
from aioleader._core.schedules.schedule import Schedule
from aioleader._core.units import of_unit
from aioleader._features.jobs import Job
from aioleader._features.schedules.unit import UnitSchedule
from aioleader._log import LogLimiter, log
from aioleader._runtime.driver import Driver
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.work.sys_exit import with_exit_as_result

if TYPE_CHECKING:
    from aioleader._features.schedules.schedules import Schedules


class ScheduledJob(Job):
    """An election's schedule saves its progress in the Lease that all replicas watch, so followers
    keep track of it too. A shard's progress is known only to its owner, for as long as it owns
    it."""

    def __init__(
        self,
        schedules: Schedules,
        name: str,
        function: Callable[..., object],
        schedule: Schedule,
        timeout: float | None,
    ) -> None:
        super().__init__(schedules.jobs, name, function, restarts=True)
        self.wrap_task = with_exit_as_result
        self.schedules, self.schedule, self.timeout = schedules, schedule, timeout
        self.by_unit: dict[Unit, UnitSchedule] = {}
        self.running: dict[str, UnitSchedule] = {}
        """The entries of `by_unit` that have a task in this replica now, by their `lease`."""
        self.overrun_log = LogLimiter(period=60)
        self._names = {name}  # With `Shards`, also those that it had before a rename or a rollback.

    @property
    def paused_for_all_since(self) -> int:
        """When the schedule was paused on all shards, or 0."""
        pauses = filter(None, map(self.schedules.pauses.get, self._names))
        latest = max(pauses, key=lambda pause: pause.id, default=None)
        return latest.since if latest else 0

    def note_other_names(self, names: set[str]) -> None:
        """With `Shards`, a pause is stored by name, and has to hold under these names too."""
        if not names <= self._names:
            self._names |= names
            self.show_pause()

    async def run(self, term: TermState) -> None:
        driver, unit = self.jobs.participant.driver, term.unit
        if driver and term.leads:
            if unit not in self.by_unit:
                self.by_unit[unit] = UnitSchedule(self, unit, driver)
                self.by_unit[unit].planner.begin_term(driver.machine.overview.seats.worked_until)
            schedule = self.running[self.by_unit[unit].lease] = self.by_unit[unit]
            try:
                await schedule.run(term)
            finally:
                if self.running.get(schedule.lease) is schedule:
                    del self.running[schedule.lease]

    def describe(self, unit: Unit) -> str:
        what = f"the schedule {printable(self.name)}{of_unit(unit)}"
        return what + self.by_unit[unit].describe_try() if unit in self.by_unit else what

    def follow(self, driver: Driver[Any]) -> None:
        """Called when the election starts, or when this schedule is added to one that has started.
        If the election uses the same Lease as when it last ran, keep the schedule's planner, since
        what that remembers is still true."""
        known = self.by_unit.get(None)
        last = known.driver if known else None
        if known and last and not last.halted and last.store.location == driver.store.location:
            known.begin_run(driver)
        elif self.jobs.unit_type is NoneType:
            self.by_unit[None] = UnitSchedule(self, None, driver)

    def show_pause(self) -> None:
        """With `Shards`, report and log a pause or resume, and wake each shard's or key's task."""
        since = self.paused_for_all_since
        paused_since = self.schedule.timetable.as_datetime(since) if since else None
        if paused_since != self.reports.paused_since:
            self.reports.paused_since = paused_since
            self.jobs.announce(self)
            state = "paused" if since else "resumed"
            log.info("%s: %s is %s", self.schedules.name, self.describe(None), state)
            for schedule in self.running.values():
                schedule.wake()
