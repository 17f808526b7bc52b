"""A set of shards as the library sees it. Users get a `Shards`, and `replica_of` leads from there
to here, for the integrations."""

import secrets
from collections.abc import Mapping
from contextlib import AsyncExitStack
from types import MappingProxyType

from aioleader._aio import ReusableEvent
from aioleader._core.errors import ConfigurationError, LossReason, UsageError
from aioleader._core.messages import Draining
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.shards.keys import shard_of
from aioleader._core.shards.masks import shards_in
from aioleader._core.shards.member import Member, ShardOptions
from aioleader._core.shards.status import MemberState, Status
from aioleader._features.standard import Features
from aioleader._runtime.driver import Driver
from aioleader._runtime.memory import Memory
from aioleader._runtime.options import Options
from aioleader._runtime.participant import Participant
from aioleader._runtime.terms.state import TermState, term_of_run
from aioleader._runtime.terms.term import Term, term_of
from aioleader.shards._failing import FailingPublisher
from aioleader.shards._key_source import KeyOptions
from aioleader.shards._key_terms import KeyTerms, ShardTermAboveKeys
from aioleader.shards._log import ShardLog
from aioleader.shards._report import Owner, ShardsReport
from aioleader.shards._waiting import why_waiting


class Replica(Participant[Member]):
    def __init__(
        self, options: Options, shard_options: ShardOptions, key_options: KeyOptions | None
    ) -> None:
        super().__init__(options, shard_options.names.table)
        self.shard_options, self._key_options = shard_options, key_options
        events = ("took this seat", "gave up this seat")
        self.features = Features(self, str if key_options else int, events)
        self.jobs = self.features.jobs
        self.observe(FailingPublisher(self.jobs))
        self.keys: KeyTerms | None = None
        """The terms of our keys. `None` until the shards first start, and without `keys=`."""
        if key_options:
            self.features.ready = ReusableEvent()
        self._owned: dict[int, Term] = {}  # Our shards, except those being given up.
        self._changes_of_owned = 0
        self._copy_of_owned: tuple[int, Mapping[int, Term]] = (0, {})

    def _already_running(self) -> UsageError:
        return UsageError(
            f"the shards {self.options.name!r} are already running: make another Shards for a "
            "second replica"
        )

    def _make_machine(self, options: Options, memory: Memory) -> Member:
        address, timing, seed = options.address, options.timing, secrets.randbits(64)
        return Member(self.identity, address, timing, seed, self.shard_options, options.preference)

    def run_began(self, driver: Driver[Member], stack: AsyncExitStack) -> None:
        driver.observers.append(ShardLog(driver))
        if self._key_options and (has_list := self.features.ready) is not None:
            has_list.clear()
            self.keys = KeyTerms(driver, self._key_options, self.context, has_list)
            driver.observers.append(self.keys)
            stack.push_async_callback(self.keys.source.aclose)

    async def hand_over(self) -> None:
        await self.changed.until(self._has_successor)
        if self.driver:
            self.driver.feed(Draining(has_successor=True))

    def _has_successor(self) -> bool:
        """Whether another replica could take our shards."""
        status = self.status()
        return any(
            seat.count
            and seat.state is not MemberState.LEAVING
            and seat.record.spec.holder != self.identity
            for seat in (status.seats if status else ())
        )

    async def refresh(self) -> None:
        name = self.options.name
        if self._key_options is None:
            raise UsageError(f"the shards {name!r} have no keys to refresh: pass keys= to Shards")
        await self.changed.until(lambda: self.driver or not self.running)
        if self.keys is None or self.finished:
            raise UsageError(
                f"the shards {name!r} are not running: call refresh() inside "
                "'async with shards.running():', or after starting shards.run()"
            )
        await self.keys.wait_for_starts(refresh=True)

    def unit_began(self, term: TermState) -> None:
        if isinstance(term.unit, int):
            if self._key_options:
                term.public = ShardTermAboveKeys(term)
            self._owned[term.unit] = term_of(term)
            self._changes_of_owned += 1

    def unit_ended(self, term: TermState, reason: LossReason) -> None:
        if isinstance(term.unit, int):
            self._owned.pop(term.unit, None)
            self._changes_of_owned += 1

    # The methods below may run on any thread, such as that of a sync route, while the event loop
    # changes the state.

    @property
    def is_member(self) -> bool:
        seat = self.driver.terms.term if self.driver else None
        return bool(seat and seat.leads)

    def owned(self) -> Mapping[int, Term]:
        """This replica's shards. It may be called for every HTTP request, so all callers share one
        read-only mapping until the shards change."""
        if not self.is_member:
            return {}
        changes, copy = self._changes_of_owned, self._copy_of_owned
        if copy[0] != changes:
            copy = self._copy_of_owned = (changes, MappingProxyType(dict(self._owned)))
        return copy[1]

    def note_look_at_ownership(self) -> None:
        """A scheduled run that finds its own shard or key missing may return half done, and must
        then not be recorded as finished."""
        if (term := term_of_run.get()) and not term.leads:
            term.note_seen_stop(from_any_thread=False)

    def _own_shard_for(self, key: str | bytes | int) -> TermState | None:
        return self._own_shard(shard_of(key, self.shard_options.count))

    def _own_shard(self, number: int) -> TermState | None:
        """The term of a shard that runs here and is not being given up."""
        shard = self.driver.terms.by_unit.get(number) if self.driver else None
        if shard is None or shard.leads:
            return shard
        if (term := term_of_run.get()) and shard in (term, term.parent):
            self.note_look_at_ownership()
        return None

    def term_for(self, key: str | bytes | int) -> Term | None:
        shard = self._own_shard_for(key)
        if self._key_options is None:
            return term_of(shard) if shard else None
        text = _as_text(key)  # Reject a bad key on every replica, not only on its owner.
        return self.keys.term_for(text, shard) if shard and self.keys else None

    def seat_for(self, key: str | bytes | int) -> tuple[int, Record] | None:
        """The number and the Lease (seat) of the other replica that owns `key`, if any. It uses the
        number of shards that is in force, so it also works if we are configured for another."""
        status = self.status()
        return self._other_seat(status, shard_of(key, status.count or 1)) if status else None

    def owner_of(self, key: str | bytes | int) -> Owner | None:
        if self._own_shard_for(key):
            return self._this_replica()
        return self._owner_on(self.seat_for(key))

    def status(self) -> Status | None:
        """Who owns which shard. It is `None` while this replica's view may be out of date."""
        driver = self.driver
        return driver.machine.status(driver.clock.now()) if driver and driver.is_live else None

    def count_unowned(self) -> int:
        """For how many shards this replica knows no owner. It is quicker than a whole report."""
        status = self.status()
        return status.unowned.bit_count() if status else self.shard_options.count

    def owner(self, shard: int) -> Owner | None:
        if self._own_shard(shard):
            return self._this_replica()
        status = self.status()
        if status is None or status.count != self.shard_options.count:
            return None  # With a different number of shards, `shard` would cover other keys.
        return self._owner_on(self._other_seat(status, shard))

    def _this_replica(self) -> Owner:
        return Owner(self.identity, self.options.address)

    def _other_seat(self, status: Status, shard: int) -> tuple[int, Record] | None:
        # Our own Lease (our seat) may reserve a shard that is not running here. Naming ourselves as
        # its owner would make the caller forward an HTTP request to itself.
        seat = status.owner(shard)
        is_other = seat and _owner_in(seat.record) != self._this_replica()
        return (seat.number, seat.record) if seat and is_other else None

    def _owner_on(self, found: tuple[int, Record] | None) -> Owner | None:
        if found is None or self.driver is None:
            return None
        owner, overview = _owner_in(found[1]), self.driver.machine.overview
        is_renewing = overview.address_is_trusted(*found, self.driver.clock.instant())
        return owner if is_renewing else Owner(owner.identity)

    def report(self) -> ShardsReport:
        driver, fields = self.driver, self.features.common_report()
        if driver is None:
            return ShardsReport(**fields, count=self.shard_options.count)
        member = driver.machine
        if (seat_term := member.term) and seat_term.claims.stuck:
            fields["healthy"] = False
        waiting_reason = why_waiting(member, driver.clock.now())
        if keys := self.keys:
            fields.update(keys_owned=keys.owned_count, keys_error=keys.source.error)
            fields["healthy"] &= not keys.stuck
            if keys.has_list.is_set():
                fields["keys_listed"] = len(keys.listed.keys)
            else:
                waiting_reason = "keys= has not returned a list yet"
        if status := self.status():
            unowned = shards_in(status.unowned)
            fields.update(active_count=status.count, members=status.members, unowned=unowned)
        return ShardsReport(
            **fields,
            count=self.shard_options.count,
            is_member=self.is_member,
            owned=tuple(sorted(self.owned())),
            waiting_reason=None if self.finished else waiting_reason,
            failing={unit: job for unit, job in self.jobs.failing().items() if unit is not None},
        )


def _as_text(key: str | bytes | int) -> str:
    """`shard_of` puts 7, b"7" and "7" on one shard, so they name one key too."""
    if not isinstance(key, bytes):
        return str.__str__(key) if isinstance(key, str) else f"{key:d}"
    try:
        return key.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise ConfigurationError(
            f"the key {quoted(key)} is not UTF-8, and with keys= each key is text: pass it as "
            "keys= lists it, such as key.hex()"
        ) from None


def _owner_in(seat: Record) -> Owner:
    return Owner(seat.spec.holder or "", seat.address)
