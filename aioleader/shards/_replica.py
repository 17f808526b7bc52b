"""Some shards as the library sees them. `Shards` is their public face, and `replica_of` the way
from there to here."""

from collections import Counter
from contextlib import AsyncExitStack

import attrs

from aioleader._core.errors import UsageError
from aioleader._core.record import Record
from aioleader._core.shards.masks import shards_in
from aioleader._core.shards.member import ShardOptions
from aioleader._features.reports import JobReport
from aioleader._runtime.clock import Clock
from aioleader._runtime.options import Options
from aioleader._runtime.participant import Participant
from aioleader._runtime.terms.term import Term
from aioleader.backends._base import Provider
from aioleader.shards._driver import ShardDriver
from aioleader.shards._jobs import JobOfAllShards, ShardJob, ShardJobFunction
from aioleader.shards._log import ShardLog
from aioleader.shards._report import Owner, ShardsReport
from aioleader.shards._terms import ShardTerm
from aioleader.shards._waiting import why_waiting


class Replica(Participant[ShardDriver]):
    def __init__(self, options: Options, shard_options: ShardOptions) -> None:
        super().__init__(options)
        self.shard_options = shard_options
        self._shard_jobs: list[JobOfAllShards] = []

    def add_job(self, function: ShardJobFunction) -> None:
        job = JobOfAllShards(self.options.name, function)
        self._shard_jobs.append(job)
        for observer in self._added_observers:
            observer.job_changed(job.name, JobReport())
        if self.driver:
            for shard in self.owned():
                self._start_job(job, shard, self.driver.shard_terms[shard])

    @property
    def job_names(self) -> list[str]:
        return [job.name for job in self._shard_jobs]

    def _start_jobs(self, shard: int, term: ShardTerm) -> None:
        for job in self._shard_jobs:
            self._start_job(job, shard, term)

    def _start_job(self, job: JobOfAllShards, shard: int, term: ShardTerm) -> None:
        if self.driver:
            self.jobs.start(ShardJob(job, shard), term)

    async def _after_run(self) -> None:
        for job in self._shard_jobs:
            job.summarize_all()

    def _already_running(self) -> UsageError:
        return UsageError(
            f"the shards {self.options.name!r} are already running: make another Shards for a "
            "second member"
        )

    async def _start_driver(self, provider: Provider, stack: AsyncExitStack) -> ShardDriver:
        options, identity = self._options_on(provider), self.identity
        store = await stack.enter_async_context(provider.open(options.namespace, identity))
        await store.check(self.shard_options.names.table)
        hooks = await self._open_process(provider, store, stack)
        clock = Clock(provider.wall_clock)
        driver = ShardDriver(
            options,
            self.shard_options,
            identity,
            store,
            clock,
            self._observers,
            hooks,
            self._start_jobs,
        )
        self._observers.append(ShardLog(driver))
        return driver

    # What follows may run on any thread, as a sync route does, while the loop changes the state.

    def owned(self) -> dict[int, Term]:
        driver = self.driver
        return driver.owned() if driver else {}

    def _owners(self) -> list[tuple[int, Record, int]] | None:
        """Each member's seat, record and shards. `None` while our view may be out of date."""
        driver = self.driver
        if driver is None or not driver.is_live:
            return None
        member = driver.member
        if member.overview.table is None or (member.error and not member.holding):
            return None
        owners = []
        for seat, mask in member.owned(driver.clock.now()).items():
            if record := member.overview.seats.held.get(seat):
                owners.append((seat, record, mask))
        return owners

    def count_unowned(self) -> int:
        """For how many shards this replica knows no owner. It is quicker than a report."""
        owners = self._owners()
        table = self.driver.member.overview.table if self.driver else None
        if owners is None or table is None:
            return self.shard_options.count
        return _unowned(owners, table.count).bit_count()

    def owner(self, shard: int) -> Owner | None:
        driver = self.driver
        if driver is None:
            return None
        this_replica = Owner(driver.identity, self.options.address)
        if (term := driver.shard_terms.get(shard)) and term.leads:
            return this_replica
        table = driver.member.overview.table
        if table is None or table.count != self.shard_options.count:
            return None
        for seat, record, mask in self._owners() or []:
            owner = Owner(record.spec.holder or "", record.address)
            # If it is ours and does not run, a request would be sent round in a circle.
            if mask >> shard & 1 and owner != this_replica:
                if driver.member.overview.address_is_trusted(seat, record, driver.clock.instant()):
                    return owner
                return Owner(owner.identity)
        return None

    def report(self) -> ShardsReport:
        driver, count = self.driver, self.shard_options.count
        report = ShardsReport(name=self.options.name, identity=self.identity, count=count)
        if driver is None:
            return report
        member, seat = driver.member, driver.terms.term
        seat_term = member.term
        is_stuck = bool(seat_term and seat_term.claims.stuck) or bool(seat and seat.overruns)
        report = attrs.evolve(
            report,
            is_member=bool(seat and seat.leads),
            owned=tuple(sorted(self.owned())),
            error=member.error or driver.interference_error,
            waiting_reason=None if self.finished else why_waiting(member, driver.clock.now()),
            healthy=not driver.crash and not is_stuck,
        )
        owners, table = self._owners(), member.overview.table
        if owners is None or table is None:
            return report
        members = Counter[str]()
        for _, record, mask in owners:
            members[record.spec.holder or ""] += mask.bit_count()
        return attrs.evolve(
            report,
            active_count=table.count,
            members=dict(members),
            unowned=tuple(shards_in(_unowned(owners, table.count))),
        )


def _unowned(owners: list[tuple[int, Record, int]], count: int) -> int:
    unowned = (1 << count) - 1
    for *_, mask in owners:
        unowned &= ~mask
    return unowned
