"""All of one replica's terms, by unit (a shard or a key). The state machine begins and ends them.

The terms form a tree. Its root is the term of the Lease that the replica holds, and has the unit
`None`. An election runs its work under the root. For shards, the root is the term of the replica's
own Lease (its seat), and each shard's term is a child of it. With `keys=`, each key's term is a
child of its shard's. Ending a term ends all that lie within it.

A term stays in the table until its work and its children are gone. Only then does the machine hear
that it has ended, and may hand the unit to another replica.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf

from aioleader._core import messages as m
from aioleader._core.saved import Saved, Section
from aioleader._core.units import LEAST_GRACE
from aioleader._runtime.clock import Clock
from aioleader._runtime.observers import Observer
from aioleader._runtime.options import Options
from aioleader._runtime.process.watchdog import watchdog
from aioleader._runtime.terms.checkpoints import Checkpoints
from aioleader._runtime.terms.enforcer import Enforcer
from aioleader._runtime.terms.held_lease import HeldLease
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.work.scope import Work

STOPS_AT_A_TIME = 250


class TermTable:
    """The runtime's side of the interface `Terms` in `_core/runner.py`.

    Args:
        name: `NAMESPACE/NAME`, with which the name of each term begins.
        saved: Returns the saved data of the Lease, a shard or a key, from the state machine.
        feed: Gives the state machine an event.
    """

    def __init__(
        self,
        name: str,
        options: Options,
        clock: Clock,
        saved: Callable[[m.Unit, Section], Saved],
        feed: Callable[[m.Event], None],
        observers: Sequence[Observer],
        make_work: Callable[..., Work],
    ) -> None:
        self.term: TermState | None = None
        """The Lease's own term, from the acquisition until all work has ended."""
        self.by_unit: dict[m.Unit, TermState] = {}
        self.busy: dict[m.Unit, Work] = {}
        """The work of each term under which something is running."""
        self.stopped_by_cancel = False
        """Whether the replica is leaving because the task that runs its election was cancelled."""
        self.loop_is_closing: Callable[[], bool] = bool
        self._name, self._options, self._clock, self._observers = name, options, clock, observers
        self._saved, self._feed, self._make_work = saved, feed, make_work
        self._enforcer: Enforcer | None = None
        # Shards and keys whose work has ended, which the state machine has yet to be told.
        self._unreported: list[m.Unit] = []
        # Starting the watchdog's thread takes time, so do it now and not during a handover.
        watchdog.add(self._check)

    def close(self) -> None:
        self.retire()
        watchdog.remove(self._check)

    def _check(self) -> float:
        enforcer = self._enforcer
        return enforcer.check() if enforcer else inf

    @property
    def work_runs(self) -> bool:
        return bool(self.busy)

    @property
    def seen_lapsed(self) -> bool:
        return bool(self.term and self.term.lease.lapsed)

    @property
    def overruns(self) -> bool:
        """Whether work is still running, though another replica may already have taken over."""
        term = self.term
        return bool(term and self.busy and term.lease.expired)

    # The term of the Lease.

    def begin(self, begin: m.Begin) -> None:
        lease = HeldLease(self._name, begin, self._clock)
        term = self.term = self._add(None, begin.token, lease, parent=None)
        self._enforcer = Enforcer(lease, self.busy, self._options, self._on_overrun)
        for observer in self._observers:
            observer.unit_began(term)
            observer.began(term)

    def extend(self, extend: m.Extend) -> None:
        if self.term and self._enforcer:
            self.term.lease.deadline, self.term.lease.expiry = extend.deadline, extend.expiry
            self._enforcer.on_renewed()
        for observer in self._observers:
            observer.renewed(extend.latency)

    def end(self, end: m.End) -> None:
        term, enforcer = self.term, self._enforcer
        if not (term and enforcer):
            return
        is_first, terms = term.reason is None, term.with_descendants()
        newly_ended = _set_ended(terms, end)
        if end.lost:
            enforcer.on_lost()
        else:
            enforcer.on_stepping_down()
            self._stop_work(terms)
        self._after_end(terms, newly_ended, end)
        for observer in self._observers:
            if is_first:
                observer.ended(term, end.reason)
            if end.lost:
                observer.lost(term, end.reason)

    def retire(self) -> None:
        """Forget all terms. The Lease's term has ended, and so has all work."""
        for term in self.by_unit.values():
            _close(term)
        if self._enforcer:
            self._enforcer.close()
        self.term = self._enforcer = None
        self.by_unit.clear()
        self.busy.clear()
        self._unreported = []

    # The terms of shards and keys, which lie within the Lease's term.

    def begin_units(self, begin: m.BeginUnits) -> None:
        if self.term:
            self._notify(begin)
            self.begin_within(self.term, begin.units, begin.token)

    def begin_within(self, parent: TermState, units: Iterable[m.Unit], token: int) -> None:
        """Begin a term for each shard or key in `units`. `parent` must not be ending."""
        for unit in units:
            term = parent.children[unit] = self._add(unit, token, parent.lease, parent)
            for observer in self._observers:
                observer.unit_began(term)

    def end_units(self, end: m.EndUnits) -> None:
        terms, grace = self._terms_within(end.units), self._options.timing.shutdown_grace
        newly_ended = _set_ended(terms, end)
        if end.lost:
            for term in terms:
                term.work.cancel()
        else:
            self._stop_work(terms)
        # The state machine waits at least `LEAST_GRACE` before it reports `UnitsStuck`. With a
        # shorter grace, the cancels that were held back have to go out earlier than that.
        for term in terms if grace < LEAST_GRACE else ():
            self._clock.call_at(self._clock.now() + grace, term.work.finish_stop)
        self._after_end(terms, newly_ended, end)
        self._notify(end)

    def units_stuck(self, stuck: m.UnitsStuck) -> None:
        for term in self._terms_within(stuck.units):
            term.work.start_recancelling()
        self._notify(stuck)

    def busy_within(self, units: Iterable[m.Unit]) -> dict[m.Unit, Work]:
        return {term.unit: term.work for term in self._terms_within(units) if term.work.running}

    def answer(self, answered: m.SaveAnswered) -> None:
        if term := self.by_unit.get(answered.save.unit):
            waited = term.checkpoints.answer(answered.save, answered.error)
            if waited > self._options.timing.renew_deadline / 2 and not answered.error:
                for observer in self._observers:
                    observer.slow_checkpoint(term, waited)

    # What all terms have in common.

    def _add(
        self, unit: m.Unit, token: int, lease: HeldLease, parent: TermState | None
    ) -> TermState:
        term = TermState(unit, token, lease, Checkpoints(unit, self._saved, self._feed), parent)
        name, grace = self._options.name, self._options.timing.shutdown_grace
        on_change = partial(self._on_work_changed, term)
        term.work = self._make_work(name, grace, term.error, lambda: term.valid, on_change)
        self.by_unit[unit] = term
        return term

    def _terms_within(self, units: Iterable[m.Unit]) -> list[TermState]:
        terms = (self.by_unit[unit] for unit in units if unit in self.by_unit)
        return [each for term in terms for each in term.with_descendants()]

    def _stop_work(self, terms: list[TermState], start: int = 0) -> None:
        """Stop the work of `terms` politely, a few hundred in each iteration of the event loop.

        Cancelling tens of thousands at once would block the loop for seconds. The Lease would then
        not be renewed, and a polite stop would turn into a loss.
        """
        is_closing = self.loop_is_closing()
        end = len(terms) if is_closing else start + STOPS_AT_A_TIME
        for term in terms[start:end]:
            term.work.stop(spare_unwinding=self.stopped_by_cancel, loop_is_closing=is_closing)
        if end < len(terms):
            asyncio.get_running_loop().call_soon(self._stop_work, terms, end)

    def _after_end(
        self, terms: list[TermState], newly_ended: list[TermState], end: m.End | m.EndUnits
    ) -> None:
        for term in terms:
            if end.lost:
                term.checkpoints.fail_all(term.error)
        for term in newly_ended:
            for observer in self._observers:
                observer.unit_ended(term, end.reason)
        for term in terms:
            self._remove_if_finished(term)

    def _on_work_changed(self, term: TermState) -> None:
        """Called when the term's work goes from nothing running to something running, or back."""
        if self.by_unit.get(term.unit) is not term:
            return
        was_busy = bool(self.busy)
        if term.work.running:
            self.busy[term.unit] = term.work
        else:
            self.busy.pop(term.unit, None)
            self._remove_if_finished(term)
        if self._enforcer and bool(self.busy) != was_busy:
            self._enforcer.on_work_changed()
        if self.term and self.term.reason and not self.busy:
            # Let the state machine see that all work has ended, so that it releases the Lease.
            self._feed(m.Tick())

    def _remove_if_finished(self, term: TermState) -> None:
        """Forget a shard's or a key's term once it is ending and all work within it has ended. The
        Lease's own term is removed by `retire` instead."""
        parent, is_current = term.parent, self.by_unit.get(term.unit) is term
        if not (parent and is_current and term.reason) or term.work.running or term.children:
            return
        _close(term)
        del self.by_unit[term.unit], parent.children[term.unit]
        if not self._unreported and self.term:
            # Shards and keys that end in the same iteration of the loop are reported together, so
            # that one write can hand them all on.
            report = partial(self._report_ended, self._unreported, self.term.token)
            asyncio.get_running_loop().call_soon(report)
        self._unreported.append(term.unit)
        self._remove_if_finished(parent)

    def _report_ended(self, units: list[m.Unit], lease_token: int) -> None:
        if units is self._unreported:
            self._unreported = []
        self._feed(m.UnitsEnded(tuple(each for each in units if each is not None), lease_token))
        for observer in self._observers:
            observer.units_finished(units)

    def _on_overrun(self) -> None:
        for observer in self._observers:
            observer.overran()
        self._feed(m.Tick())

    def _notify(self, action: m.UnitAction) -> None:
        for observer in self._observers:
            observer.noticed(action)


def _set_ended(terms: list[TermState], end: m.End | m.EndUnits) -> list[TermState]:
    """Mark `terms` as ending, and return those that were not ending before. A term may end twice:
    voluntarily, and then by a loss during its cleanup. It keeps the first reason."""
    newly_ended = [term for term in terms if term.reason is None]
    for term in terms:
        term.reason, term.over = term.reason or end.reason, term.over or end.lost
    return newly_ended


def _close(term: TermState) -> None:
    term.over = True
    term.checkpoints.fail_all(term.error)
