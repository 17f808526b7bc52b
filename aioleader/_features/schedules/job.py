"""A schedule as a job. It keeps one `UnitSchedule` for each unit that it runs for."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from types import NoneType
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from aioleader._core.errors import ConfigurationError, LossReason
from aioleader._core.messages import Unit
from aioleader._core.names import printable, quoted
from aioleader._core.schedules.schedule import MISSED, Schedule
from aioleader._core.schedules.timetable import make_timetable
from aioleader._core.timing import Duration, seconds
from aioleader._core.units import of_unit
from aioleader._features.jobs import Job, Jobs, name_of
from aioleader._features.schedules.unit import UnitSchedule
from aioleader._runtime.driver import Driver
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.work.sys_exit import with_exit_as_result

F = TypeVar("F", bound=Callable[..., object])


def schedule_decorator(
    jobs: Jobs,
    cron: str | None,
    *,
    every: Duration | None,
    tz: str | ZoneInfo | None,
    name: str | None,
    missed: str,
    attempts: int,
    retry_delay: Duration | None,
) -> Callable[[F], F]:
    """Check the options of `Election.schedule` or `Shards.schedule`, and return its decorator."""
    timetable, timing = make_timetable(cron, every, tz), jobs.participant.options.timing
    if missed not in MISSED:
        raise ConfigurationError(
            f"missed={quoted(missed)} is unknown: use 'latest', 'all' or 'skip'"
        )
    if type(attempts) is not int or attempts < 1:
        raise ConfigurationError(
            f"attempts={quoted(attempts)} is no count of tries: give a whole number from 1"
        )
    delay = None
    if retry_delay is not None:
        delay = round(seconds("retry_delay", retry_delay, least=0) * 1000)
    too_late, grace = 2 * timing.lease_duration * 1000, round(timing.shutdown_grace * 1000)
    schedule = Schedule(timetable, missed, attempts, too_late, delay, grace)

    def add(function: F) -> F:
        jobs.check_function(function, "run")
        job = ScheduledJob(jobs, _checked_name(name, function), function, schedule)
        jobs.add(job)
        jobs.schedule_names.add(job.name)
        jobs.participant.observe(job)
        return function

    return add


def _checked_name(name: str | None, function: object) -> str:
    name = name_of(function) if name is None else name
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise ConfigurationError(
            f"name={quoted(name)} cannot name a schedule: give 1 to 100 printable characters"
        )
    return name


class ScheduledJob(Job, Observer):
    """An election's schedule has its record in the Lease that all replicas watch, so followers
    keep track of it too. A shard's record is known only to its owner, for as long as it owns it."""

    def __init__(
        self, jobs: Jobs, name: str, function: Callable[..., object], schedule: Schedule
    ) -> None:
        super().__init__(jobs, name, function, restarts=True)
        self.wrap_task = with_exit_as_result
        self._schedule = schedule
        self._by_unit: dict[Unit, UnitSchedule] = {}
        if driver := jobs.participant.driver:
            self._follow(driver)

    async def run(self, term: TermState) -> None:
        driver, unit = self.jobs.participant.driver, term.unit
        if driver and term.leads:
            if unit not in self._by_unit:
                self._by_unit[unit] = UnitSchedule(self, self._schedule, unit, driver)
            await self._by_unit[unit].run(term)

    def describe(self, unit: Unit) -> str:
        what = f"the schedule {printable(self.name)}{of_unit(unit)}"
        return what + self._by_unit[unit].describe_try() if unit in self._by_unit else what

    def run_began(self, driver: Driver[Any], stack: AsyncExitStack) -> None:
        self._follow(driver)

    def _follow(self, driver: Driver[Any]) -> None:
        """What an election's planner remembers stays true in a later run on the same Lease."""
        known = self._by_unit.get(None)
        last = known.driver if known else None
        if known and last and not last.halted and last.store.location == driver.store.location:
            known.begin_run(driver)
        elif self.jobs.unit_type is NoneType:
            self._by_unit[None] = UnitSchedule(self, self._schedule, None, driver)

    def began(self, term: TermState) -> None:
        if known := self._by_unit.get(None):
            known.planner.begin_term()

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if term.unit is not None:
            self._by_unit.pop(term.unit, None)

    def stepped(self) -> None:
        if known := self._by_unit.get(None):
            known.follow_lease()
