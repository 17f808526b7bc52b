"""Some shards as the library sees them. `Shards` is their public face, and `replica_of` the way
from there to here."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

import attrs

from aioleader._core.errors import UsageError
from aioleader._core.shards.masks import shards_in
from aioleader._core.shards.member import ShardOptions
from aioleader._runtime.clock import Clock
from aioleader._runtime.jobs import Job, name_of
from aioleader._runtime.options import Options
from aioleader._runtime.participant import Participant
from aioleader._runtime.term import Term
from aioleader.backends._base import Provider
from aioleader.shards._driver import Leases, ShardDriver
from aioleader.shards._log import ShardLog
from aioleader.shards._report import Owner, ShardsReport
from aioleader.shards._terms import ShardTerm
from aioleader.shards._waiting import why_waiting

ShardJobFunction = Callable[[int, Term], Awaitable[object]]


class ShardJob(Job):
    """One job, for one term of one shard."""

    def __init__(self, function: ShardJobFunction, shard: int) -> None:
        super().__init__(name_of(function), partial(function, shard), restarts=True)
        self._shard = shard

    def describe(self) -> str:
        return f"{super().describe()} of shard {self._shard}"


class Replica(Participant[ShardDriver]):
    def __init__(self, options: Options, shard_options: ShardOptions) -> None:
        super().__init__(options)
        self.shard_options = shard_options
        self._functions: list[ShardJobFunction] = []

    def add_job(self, function: ShardJobFunction) -> None:
        self._functions.append(function)
        if self.driver:
            for shard in self.owned():
                self.jobs.start(ShardJob(function, shard), self.driver.shard_terms[shard])

    def _start_jobs(self, shard: int, term: ShardTerm) -> None:
        for function in self._functions:
            self.jobs.start(ShardJob(function, shard), term)

    def _already_running(self) -> UsageError:
        return UsageError(
            f"the shards {self.options.name!r} are already running: make another Shards for a "
            "second member"
        )

    async def _start_driver(self, provider: Provider, stack: AsyncExitStack) -> ShardDriver:
        provider = provider.for_shards()
        options, identity = self._options_on(provider), self.identity
        names, namespace = self.shard_options.names, options.namespace
        directory = provider.open_directory(names.watched, namespace, identity)
        leases = Leases(
            await stack.enter_async_context(directory),
            lambda name: provider.open_lease(name, namespace, identity),
            stack,
        )
        hooks = await self._open_process(provider, await leases.store(names.table), stack)
        clock = Clock(provider.wall_clock)
        driver = ShardDriver(
            options,
            self.shard_options,
            identity,
            leases,
            clock,
            self._observers,
            hooks,
            self._start_jobs,
        )
        self._observers.append(ShardLog(driver))
        return driver

    def owned(self) -> dict[int, Term]:
        return self.driver.owned() if self.driver else {}

    def _owners(self) -> dict[int, tuple[Owner, int]] | None:
        """Each member's shards, by seat. `None` while this replica's view may be out of date."""
        driver = self.driver
        if driver is None or driver.crash or driver.killed or driver.done.done():
            return None
        member = driver.campaign
        if member.overview.table is None or (member.error and not member.holding):
            return None
        owners = {}
        for seat, mask in member.overview.owned(driver.clock.now()).items():
            record = member.overview.seats.held[seat]
            owners[seat] = Owner(record.spec.holder or "", record.address), mask
        return owners

    def owner(self, shard: int) -> Owner | None:
        driver = self.driver
        if driver is None:
            return None
        if (term := driver.shard_terms.get(shard)) and term.leads:
            return Owner(driver.identity, self.options.address)
        table = driver.campaign.overview.table
        if table is None or table.count != self.shard_options.count:
            return None
        for seat, (owner, mask) in (self._owners() or {}).items():
            # If it is ours and does not run, a request would be sent round in a circle.
            if mask >> shard & 1 and seat != driver.campaign.seat:
                return owner
        return None

    def report(self) -> ShardsReport:
        driver, count = self.driver, self.shard_options.count
        report = ShardsReport(name=self.options.name, identity=self.identity, count=count)
        if driver is None:
            return report
        member, seat = driver.campaign, driver.terms.term
        is_stuck = bool(member.term and member.term.claims.stuck) or bool(seat and seat.overruns)
        report = attrs.evolve(
            report,
            is_member=bool(seat and seat.leads),
            owned=tuple(sorted(self.owned())),
            error=member.error,
            healthy=not driver.crash and not is_stuck,
        )
        owners, table = self._owners(), member.overview.table
        if owners is None or table is None:
            return report
        members, unowned = Counter[str](), (1 << table.count) - 1
        for owner, mask in owners.values():
            members[owner.identity] += mask.bit_count()
            unowned &= ~mask
        return attrs.evolve(
            report,
            active_count=table.count,
            members=dict(members),
            unowned=tuple(shards_in(unowned)),
            waiting=why_waiting(member, driver.clock.now()),
        )
