"""The driver of some shards: one `Member`, on their table, seats and checkpoint Leases."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import cast

import attrs

from aioleader._core import messages as m
from aioleader._core.directory import Directory
from aioleader._core.errors import BackendError, ConfigurationError, LossReason
from aioleader._core.record import Record
from aioleader._core.saved import Saved
from aioleader._core.shards import messages as sm
from aioleader._core.shards.member import Member, ShardOptions
from aioleader._core.store import Need, Store
from aioleader._runtime.base_driver import BaseDriver, Result
from aioleader._runtime.clock import Clock
from aioleader._runtime.observers import Observer
from aioleader._runtime.options import Options
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.table import TermManager
from aioleader._runtime.terms.term import Term
from aioleader.backends._process_hooks import ProcessHooks
from aioleader.shards._terms import SeatWork, ShardTerm, ShardTerms


@attrs.define
class Leases:
    """All the Leases of some shards. Each store opens on first use, and closes with `stack`."""

    directory: Directory
    """Of the table and the seats."""
    checkpoints: Directory
    _open: Callable[[str], AbstractAsyncContextManager[Store]]
    _stack: AsyncExitStack
    _stores: dict[str, Store] = attrs.Factory(dict)

    async def store(self, name: str) -> Store:
        if name not in self._stores:
            self._stores[name] = await self._stack.enter_async_context(self._open(name))
        return self._stores[name]


class SeatTermManager(TermManager):
    """The seat's terms. Those of its shards end with each."""

    _work_type = SeatWork
    shards: ShardTerms | None = None

    def end(self, end: m.End) -> None:
        if self.shards:
            self.shards.end_all(end)
        super().end(end)

    def settle(self, settled: m.SaveAnswered) -> None:
        shard = settled.save.unit
        if self.shards and isinstance(shard, int) and shard in self.shards.by_shard:
            self.shards.by_shard[shard].checkpoints.settle(settled.save, settled.error)

    def retire(self) -> None:
        self.shards = None
        super().retire()


class ShardDriver(BaseDriver):
    """`on_started` gets each shard and its term, to start the jobs."""

    _crash_message = "the shards crashed"

    def __init__(
        self,
        options: Options,
        shard_options: ShardOptions,
        identity: str,
        leases: Leases,
        clock: Clock,
        observers: Sequence[Observer],
        hooks: ProcessHooks,
        on_started: Callable[[int, ShardTerm], None],
    ) -> None:
        self.leases, self._on_started = leases, on_started
        seed = secrets.randbits(64)
        self.member = Member(identity, options.address, options.timing, seed, shard_options)
        super().__init__(options, identity, self.member, clock, observers, hooks)

    def _make_terms(self) -> TermManager:
        self._seat_terms = SeatTermManager(
            self.options,
            lambda _: Saved(),
            self.clock,
            self._observers,
            self.feed,
            self.loop_is_closing,
        )
        self._seat_terms.on_units = self._on_units
        return self._seat_terms

    @property
    def shard_terms(self) -> dict[int, ShardTerm]:
        shards = self._seat_terms.shards
        return shards.by_shard if shards else {}

    def owned(self) -> dict[int, Term]:
        """A copy, since another thread may be asking."""
        seat, shards = self.terms.term, self._seat_terms.shards
        return dict(shards.owned) if seat and shards and seat.leads else {}

    async def _prepare_and_watch(self) -> None:
        table = await self.leases.store(self.member.options.names.table)
        await table.prepare()
        if not self.done.done():
            self.leases.directory.watch(self, checked=True)

    def saw(self, name: str, record: Record | None, version: int) -> None:
        self.feed(m.Watched(record, version, name))

    def rewatch(self, silent_for: float) -> None:
        self.leases.directory.rewatch(silent_for)

    async def _perform(self, request: m.Request, need: Need) -> Result:
        if isinstance(request, sm.ListCheckpoints):
            return await self.leases.checkpoints.list(timeout=self.options.timing.renew_deadline)
        if request.route is None:
            return await self.leases.directory.list(timeout=self.options.timing.renew_deadline)
        try:
            store = await self.leases.store(request.route.lease)
        except ConfigurationError as error:  # Such as a corrupt row in the local file.
            raise BackendError(str(error), refused=True) from None
        return await self._read_or_write(store, request, need)

    def notify(self, notice: m.Notice) -> None:
        if not isinstance(notice, m.ShardNotice):
            super().notify(notice)
            return
        for observer in self._observers:
            observer.shards_changed(notice)

    def _on_units(self, notice: m.UnitAction) -> None:
        if seat := self.terms.term:
            self._carry_out(notice, seat, self._shards_under(seat))
        for observer in self._observers:
            observer.shards_changed(notice)

    def _shards_under(self, seat: TermState) -> ShardTerms:
        if self._seat_terms.shards is None:
            self._seat_terms.shards = ShardTerms(
                seat,
                cast(SeatWork, seat.work),
                self.member.saved,
                self.feed,
                self._on_shard_ended,
            )
        return self._seat_terms.shards

    def _on_shard_ended(self, reason: LossReason) -> None:
        for observer in self._observers:
            observer.shard_ended(reason)

    def _carry_out(self, notice: m.UnitAction, seat: TermState, shards: ShardTerms) -> None:
        match notice:
            case m.BeginUnits(units, token):
                begin = m.Begin(token, seat.deadline, seat.expiry, Record())
                for shard in units:
                    self._on_started(shard, shards.begin(shard, begin))
            case m.EndUnits():
                shards.stop(notice, self.options.timing.shutdown_grace)
            case m.UnitsStuck(units):
                for term in shards.among(units).values():
                    term.work.start_recancelling()
