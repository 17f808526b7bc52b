"""Begins, extends and ends one candidate's terms, as its campaign decides."""

from collections.abc import Callable, Sequence
from math import inf

from aioleader._core import messages as m
from aioleader._core.saved import Saved, Section
from aioleader._runtime.clock import Clock
from aioleader._runtime.observers import Observer
from aioleader._runtime.options import Options
from aioleader._runtime.process.watchdog import watchdog
from aioleader._runtime.terms.checkpoints import Checkpoints
from aioleader._runtime.terms.enforcer import Enforcer
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.work.scope import Work


class TermManager:
    """The runtime's `Terms`; see `_core/runner.py`.

    Args:
        saved: Reads what the campaign knows to be saved.
        feed: Gives the campaign an event.
        loop_is_closing: Whether the loop has cancelled all tasks, as `asyncio.run` does at exit.
    """

    _work_type = Work

    def __init__(
        self,
        options: Options,
        saved: Callable[[Section], Saved],
        clock: Clock,
        observers: Sequence[Observer],
        feed: Callable[[m.Event], None],
        loop_is_closing: Callable[[], bool],
    ) -> None:
        self.term: TermState | None = None
        """From its beginning until its work has ended."""
        self.stopped_by_cancel = False
        """Whether the election is left because its own task was cancelled."""
        self._options, self._clock, self._observers = options, clock, observers
        self._saved, self._feed, self._loop_is_closing = saved, feed, loop_is_closing
        self._enforcer: Enforcer | None = None
        self.on_units: Callable[[m.UnitAction], None] = lambda _: None
        watchdog.add(self._check)  # Now, to keep the start of a thread off a handover's path.

    def close(self) -> None:
        self.retire()
        watchdog.remove(self._check)

    def _check(self) -> float:
        enforcer = self._enforcer
        return enforcer.check() if enforcer else inf

    @property
    def work_runs(self) -> bool:
        return bool(self.term and self.term.work.running)

    @property
    def seen_lapsed(self) -> bool:
        return bool(self.term and self.term.over)

    def begin(self, begin: m.Begin) -> None:
        checkpoints = Checkpoints(self._saved, self._feed)
        term = self.term = TermState(
            self._options, begin, self._clock, checkpoints, self._on_work_changed, self._work_type
        )
        self._enforcer = Enforcer(term, self._options, self._on_overrun)
        for observer in self._observers:
            observer.began(term)

    def extend(self, extend: m.Extend) -> None:
        if self.term and self._enforcer:
            self.term.extend(extend)
            self._enforcer.on_renewed()
        for observer in self._observers:
            observer.renewed(extend.latency)

    def end(self, end: m.End) -> None:
        term, enforcer = self.term, self._enforcer
        if not (term and enforcer):
            return
        first = term.reason is None
        term.end(end)
        if end.lost:
            enforcer.on_lost()
            term.checkpoints.fail_all(term.error)
        else:
            enforcer.on_stepping_down()
            term.work.stop(
                spare_unwinding=self.stopped_by_cancel, loop_is_closing=self._loop_is_closing()
            )
        for observer in self._observers:
            if first:
                observer.ended(term, end.reason)
            if end.lost:
                observer.lost(term, end.reason)

    def begin_units(self, action: m.BeginUnits) -> None:
        self.on_units(action)

    def end_units(self, action: m.EndUnits) -> None:
        self.on_units(action)

    def units_stuck(self, action: m.UnitsStuck) -> None:
        self.on_units(action)

    def settle(self, settled: m.SaveAnswered) -> None:
        if self.term:
            self.term.checkpoints.settle(settled.save, settled.error)

    def retire(self) -> None:
        if self.term:
            self.term.over = True
            self.term.checkpoints.fail_all(self.term.error)
        if self._enforcer:
            self._enforcer.close()
        self.term = self._enforcer = None

    def _on_work_changed(self) -> None:
        if self._enforcer:
            self._enforcer.on_work_changed()
        if self.term and self.term.reason and not self.work_runs:
            self._feed(m.Tick())

    def _on_overrun(self) -> None:
        for observer in self._observers:
            observer.overran()
        self._feed(m.Tick())
