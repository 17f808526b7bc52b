"""Lists this replica's failing keys or shards in its own Lease, for `aioleader status`."""

import heapq
from math import inf

from aioleader._core.messages import UnitsFailing
from aioleader._core.record import FailingUnits
from aioleader._core.shards.member import Member
from aioleader._features.jobs import Job, Jobs
from aioleader._runtime.driver import Driver
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.state import TermState

UNITS_NAMED = 3
LONGEST_NAME = 60
"""Every replica receives each renewal of every other's Lease, so a long key is cut short."""


class FailingPublisher(Observer):
    """Publishes which shards or keys are failing. Each change costs an early renewal of this
    replica's Lease, so at most one is published in each `retry_period`."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._published: FailingUnits | None = None
        self._may_have_changed, self._next_at = False, -inf

    def began(self, term: TermState) -> None:
        self._published = None

    def job_changed(self, job: Job) -> None:
        self._may_have_changed = True

    def stepped(self) -> None:
        driver: Driver[Member] | None = self._jobs.participant.driver
        if not (driver and self._may_have_changed) or (now := driver.clock.now()) < self._next_at:
            return
        self._may_have_changed, self._next_at = False, now + driver.options.timing.retry_period
        units = [unit for unit in self._jobs.failing() if unit is not None]
        first = tuple(map(_cut_short, heapq.nsmallest(UNITS_NAMED, units)))
        failing = FailingUnits(len(units), first) if units else None
        if failing != self._published:
            self._published = failing
            driver.feed(UnitsFailing(failing))


def _cut_short(unit: int | str) -> int | str:
    is_long = isinstance(unit, str) and len(unit) > LONGEST_NAME
    return f"{str(unit)[:LONGEST_NAME]}..." if is_long else unit
