"""Some shards as the library sees them. Users get a `Shards`, and `replica_of` leads from there to
here, for the integrations."""

import secrets
from collections.abc import Mapping
from contextlib import AsyncExitStack

from aioleader._core.errors import LossReason, UsageError
from aioleader._core.shards.masks import shards_in
from aioleader._core.shards.member import Member, ShardOptions
from aioleader._core.shards.status import Status
from aioleader._features.standard import Features
from aioleader._runtime.driver import Driver
from aioleader._runtime.memory import Memory
from aioleader._runtime.options import Options
from aioleader._runtime.participant import Participant
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import Term, term_of
from aioleader.shards._log import ShardLog
from aioleader.shards._report import Owner, ShardsReport
from aioleader.shards._waiting import why_waiting


class Replica(Participant[Member]):
    def __init__(self, options: Options, shard_options: ShardOptions) -> None:
        super().__init__(options, shard_options.names.table)
        self.shard_options = shard_options
        self.features = Features(self, int, events=("took this seat", "gave up this seat"))
        self.jobs = self.features.jobs
        self._owned: dict[int, Term] = {}  # The shards that are not being given up.

    def _already_running(self) -> UsageError:
        return UsageError(
            f"the shards {self.options.name!r} are already running: make another Shards for a "
            "second member"
        )

    def _make_machine(self, options: Options, memory: Memory) -> Member:
        address, timing, seed = options.address, options.timing, secrets.randbits(64)
        return Member(self.identity, address, timing, seed, self.shard_options, options.preference)

    def run_began(self, driver: Driver[Member], stack: AsyncExitStack) -> None:
        driver.observers.append(ShardLog(driver))

    def unit_began(self, term: TermState) -> None:
        if isinstance(term.unit, int):
            self._owned[term.unit] = term_of(term)

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if isinstance(term.unit, int):
            self._owned.pop(term.unit, None)

    # The methods below may run on any thread, such as that of a sync route, while the event loop
    # changes the state.

    @property
    def is_member(self) -> bool:
        seat = self.driver.terms.term if self.driver else None
        return bool(seat and seat.leads)

    def owned(self) -> Mapping[int, Term]:
        return dict(self._owned) if self.is_member else {}

    def status(self) -> Status | None:
        """Who owns which shard. It is `None` while this replica's view may be out of date."""
        driver = self.driver
        return driver.machine.status(driver.clock.now()) if driver and driver.is_live else None

    def count_unowned(self) -> int:
        """For how many shards this replica knows no owner. It is quicker than a whole report."""
        status = self.status()
        return status.unowned.bit_count() if status else self.shard_options.count

    def owner(self, shard: int) -> Owner | None:
        driver = self.driver
        if driver is None:
            return None
        this_replica, overview = (
            Owner(driver.identity, self.options.address),
            driver.machine.overview,
        )
        if (term := driver.terms.by_unit.get(shard)) and term.leads:
            return this_replica
        status = self.status()
        seat = status.owner(shard) if status and status.count == self.shard_options.count else None
        if seat is None:
            return None
        owner = Owner(seat.record.spec.holder or "", seat.record.address)
        # Our own seat may claim a shard that is not running here. Naming ourselves as its owner
        # would make the caller forward a request to itself.
        if owner == this_replica:
            return None
        is_trusted = overview.address_is_trusted(seat.number, seat.record, driver.clock.instant())
        return owner if is_trusted else Owner(owner.identity)

    def report(self) -> ShardsReport:
        driver, fields = self.driver, self.features.common_report()
        if driver is None:
            return ShardsReport(**fields, count=self.shard_options.count)
        member = driver.machine
        if (seat_term := member.term) and seat_term.claims.stuck:
            fields["healthy"] = False
        if status := self.status():
            unowned = shards_in(status.unowned)
            fields.update(active_count=status.count, members=status.members, unowned=unowned)
        return ShardsReport(
            **fields,
            count=self.shard_options.count,
            is_member=self.is_member,
            owned=tuple(sorted(self.owned())),
            waiting_reason=None if self.finished else why_waiting(member, driver.clock.now()),
        )
