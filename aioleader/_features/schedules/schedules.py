"""All schedules of one election or set of shards, and what they share.

One observer serves them all. Observers are called after each save, so with one for each schedule, a
thousand schedules that fall due at once would cause a million calls.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from types import NoneType
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from aioleader._core.errors import ConfigurationError, LossReason, UsageError
from aioleader._core.messages import Unit
from aioleader._core.names import quoted
from aioleader._core.saved import Section
from aioleader._core.schedules.declared import Declared
from aioleader._core.schedules.requests import Pause, Queue
from aioleader._core.schedules.schedule import MISSED, Schedule
from aioleader._core.schedules.timetable import make_timetable
from aioleader._core.timing import Duration, seconds
from aioleader._features.callbacks import check_callback
from aioleader._features.jobs import Jobs, name_of
from aioleader._features.schedules.job import ScheduledJob
from aioleader._features.schedules.run import ScheduledRun
from aioleader._features.schedules.sender import Sender
from aioleader._log import log
from aioleader._runtime.driver import Driver
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState

F = TypeVar("F", bound=Callable[..., object])
Wrapper = Callable[[str, ScheduledRun], AbstractAsyncContextManager[object]]


class Schedules(Observer):
    def __init__(self, jobs: Jobs) -> None:
        self.jobs, self.name = jobs, jobs.participant.options.name
        self.by_name: dict[str, ScheduledJob] = {}
        self.declared = Declared()
        self.wrappers: list[Wrapper] = []
        """What the user has given to `around_runs`, from the outermost."""
        self.queue = Queue()
        """The queued triggers, pauses, resumes and cancels, as this replica last saw them."""
        self.pauses: Mapping[str, Pause] = {}
        """With `Shards`, the pauses by schedule name. An election instead keeps a pause in the
        schedule's saved progress."""
        self._last_seen: object = None  # Changes whenever an election's Lease or saved data does.
        self._sender: tuple[Driver[Any], Sender] | None = None
        jobs.participant.observe(self)

    def decorator(
        self,
        cron: str | None,
        every: Duration | None,
        tz: str | ZoneInfo | None,
        name: str | None,
        missed: str,
        attempts: int,
        retry_delay: Duration | None,
        timeout: Duration | None,
    ) -> Callable[[F], F]:
        """Check the options of `Election.schedule` or `Shards.schedule`. Return the decorator."""
        timetable, timing = make_timetable(cron, every, tz), self.jobs.participant.options.timing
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
        limit = None if timeout is None else seconds("timeout", timeout)

        def add(function: F) -> F:
            self.jobs.check_function(function, "run")
            self._add(ScheduledJob(self, _checked_name(name, function), function, schedule, limit))
            return function

        return add

    def _add(self, job: ScheduledJob) -> None:
        self.jobs.add(job)
        self.by_name[job.name] = job
        self.declared.add(job.name)
        job.show_pause()
        if driver := self.jobs.participant.driver:
            job.follow(driver)
            self._last_seen = None

    def add_wrapper(self, factory: Wrapper) -> None:
        check_callback("the argument of around_runs", factory, "name", "run")
        self.wrappers.append(factory)

    async def send(self, kind: str, name: str, unit: Unit = None, due: object = None) -> None:
        """Trigger, pause, resume or cancel the schedule `name`, and wait until that is recorded."""
        unsure = TimeoutError(
            f"the request to {kind} the schedule {name!r} may or may not take effect, because this "
            f"replica stopped: see 'aioleader state {self.name}' before you repeat it"
        )
        await self.jobs.participant.on_own_loop(self._send(kind, name, unit, due), unsure)

    async def _send(self, kind: str, name: str, unit: Unit, due: object) -> None:
        driver = self.jobs.participant.driver
        if not (driver and driver.is_live):
            raise UsageError(
                f"cannot {kind} the schedule {name!r}, since {self.name!r} is not running: call it "
                "inside running(), or use the command 'aioleader schedule'"
            )
        if self._sender is None or self._sender[0] is not driver:
            machine, timing = driver.machine, self.jobs.participant.options.timing
            sender = Sender(
                driver.store,
                self.name,
                None if self.jobs.unit_type is NoneType else machine.options.names,
                timing.lease_duration,
                driver.clock.wall.now,
                is_open=lambda: driver.is_live,
            )
            self._sender = driver, sender
        await self._sender[1].send(kind, name, self.lease_of(driver, unit), due)

    def lease_of(self, driver: Driver[Any], unit: Unit) -> str:
        """The name of the Lease that stores the schedules of a shard or key, by which an operator's
        trigger or cancel addresses it. It is empty for an election."""
        return "" if unit is None else str(driver.machine.lease_of(unit))

    def run_began(self, driver: Driver[Any], stack: AsyncExitStack) -> None:
        self._last_seen = None
        for job in self.by_name.values():
            job.follow(driver)

    def began(self, term: TermState) -> None:
        for job in self.by_name.values():
            if schedule := job.by_unit.get(None):
                schedule.planner.begin_term()

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if term.unit is not None:
            for job in self.by_name.values():
                job.by_unit.pop(term.unit, None)

    def stepped(self) -> None:
        driver = self.jobs.participant.driver
        if driver is None:
            return
        if self.jobs.unit_type is not NoneType:
            lease = driver.machine.overview.request_lease
            self._see_pauses(lease.pauses)
            self._see_queue(lease.queue)
            return
        campaign = driver.machine.campaign
        seen = (campaign.view.observations, campaign.holding, campaign.saved(Section.SCHEDULES))
        if campaign.view.observations and seen != self._last_seen:
            self._last_seen, lease = seen, campaign.view.record
            self._see_queue(Queue(lease.requests if lease else None))
            for job in self.by_name.values():
                job.by_unit[None].follow_lease(campaign)

    def _see_pauses(self, pauses: Mapping[str, Pause]) -> None:
        if pauses is not self.pauses:
            self.pauses = pauses
            for job in self.by_name.values():
                job.show_pause()

    def _see_queue(self, queue: Queue) -> None:
        if queue is self.queue or queue == self.queue:
            return
        if queue.is_garbled and not self.queue.is_garbled:
            log.warning(
                "%s: a queued trigger, pause, resume or cancel of a schedule is garbled, or from "
                "a newer aioleader, and is ignored. Remove it with: aioleader state %s --clear "
                "requests",
                *(self.name, self.name),
            )
        self.queue = queue
        for lease, name in queue.by_target:
            if name in self.by_name and (schedule := self.by_name[name].running.get(lease)):
                schedule.wake()


def _checked_name(name: str | None, function: object) -> str:
    name = name_of(function) if name is None else name
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        raise ConfigurationError(
            f"name={quoted(name)} cannot name a schedule: give 1 to 100 printable characters"
        )
    return name
