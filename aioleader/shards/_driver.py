"""The driver of some shards: one `Member`, on their table, seats and checkpoint Leases."""

import secrets
from collections.abc import Callable, Sequence
from typing import cast

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._core.record import Record
from aioleader._core.saved import Saved
from aioleader._core.shards import messages as sm
from aioleader._core.shards.member import Member, ShardOptions
from aioleader._core.store import Need, OpenWatch, Store
from aioleader._runtime.base_driver import BaseDriver, Result
from aioleader._runtime.clock import Clock
from aioleader._runtime.observers import Observer
from aioleader._runtime.options import Options
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.table import TermManager
from aioleader._runtime.terms.term import Term
from aioleader.backends._process_hooks import ProcessHooks
from aioleader.shards._terms import SeatWork, ShardTerm, ShardTerms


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
        store: Store,
        clock: Clock,
        observers: Sequence[Observer],
        hooks: ProcessHooks,
        on_started: Callable[[int, ShardTerm], None],
    ) -> None:
        self.store, self._on_started = store, on_started
        self._watch: OpenWatch | None = None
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
        await self.store.prepare()
        if not self.done.done():
            self._watch = self.store.watch(self.member.options.names.watched, self, checked=True)

    def saw(self, name: str, record: Record | None, version: int) -> None:
        self.feed(m.Watched(record, version, name))

    def rewatch(self, silent_for: float) -> None:
        if self._watch:
            self._watch.rewatch(silent_for)

    async def _perform(self, request: m.Request, need: Need) -> Result:
        if isinstance(request, sm.ListCheckpoints):
            names = self.member.options.names.checkpoints
            return await self.store.list(names, timeout=self.options.timing.renew_deadline)
        if request.route is None:
            return await self.store.list(
                self.member.options.names.watched, timeout=self.options.timing.renew_deadline
            )
        return await self._read_or_write(self.store, request.route.lease, request, need)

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
