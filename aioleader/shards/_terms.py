"""The terms of one replica's shards. Each lies within the term of its seat.

The seat's term is an ordinary one, whose work is all the shards' work. So an election's rules for
cancelling, for the grace and for `exit_on` hold for shards without a second copy.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._core.saved import Saved, Section
from aioleader._core.shards.member import LEAST_GRACE
from aioleader._runtime.terms.checkpoints import Checkpoints
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import Term
from aioleader._runtime.work.scope import Work

STACKS_SHOWN = 3


class ShardCheckpoints(Checkpoints):
    _fetched = False

    async def fetch(self) -> None:
        if not self._fetched:
            await self._ask(m.Load(self._unit))
            self._fetched = True


class ShardTerm(TermState):
    """It goes by the seat's deadline, so a renewal costs nothing for each shard."""

    def __init__(
        self, seat: TermState, begin: m.Begin, checkpoints: Checkpoints, on_work: Callable[[], None]
    ) -> None:
        super().__init__(seat.options, begin, seat.clock, checkpoints, on_work)
        self._seat = seat

    @property
    def remaining(self) -> float:
        return 0.0 if self.over else self._seat.remaining

    @property
    def expired(self) -> bool:
        return self._seat.expired


class SeatWork(Work):
    """The work of all of a seat's shards, as one. It has no pieces of its own."""

    def __init__(
        self,
        name: str,
        grace: float,
        error: Callable[[], Exception],
        valid: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(name, grace, error, valid, on_change)
        self._on_change = on_change
        self._busy: dict[int, Work] = {}

    def update(self, shard: int, work: Work) -> None:
        """The first piece of `work` has started, or the last has ended."""
        was_running = self.running
        if work.running:
            self._busy[shard] = work
        else:
            self._busy.pop(shard, None)
        if self.running != was_running:
            self._on_change()

    @property
    def running(self) -> bool:
        return bool(self._busy)

    @property
    def size(self) -> int:
        return sum(work.size for work in self._busy.values())

    @property
    def runs_off_loop(self) -> bool:
        return any(work.runs_off_loop for work in list(self._busy.values()))

    def includes(self, task: "asyncio.Task[Any] | None") -> bool:
        return any(work.includes(task) for work in list(self._busy.values()))

    def cancel(self) -> None:
        for work in self._busy.values():
            work.cancel()

    def stop(self, *, spare_unwinding: bool = False, loop_is_closing: bool = False) -> None:
        for work in self._busy.values():
            work.stop(spare_unwinding=spare_unwinding, loop_is_closing=loop_is_closing)

    def finish_stop(self) -> None:
        for work in self._busy.values():
            work.finish_stop()

    def start_recancelling(self) -> None:
        for work in self._busy.values():
            work.start_recancelling()

    def stacks(self) -> str:
        return stacks_of(dict(self._busy))


def stacks_of(work: dict[int, Work]) -> str:
    """Where the work of a few of these shards is now. The rest is mostly stuck on the same line."""
    shown = [f"shard {shard}:\n{work[shard].stacks()}" for shard in sorted(work)[:STACKS_SHOWN]]
    more = len(work) - len(shown)
    return "\n".join([*shown, f"and {more} more shards"] if more else shown)


class ShardTerms:
    """Begins and ends the terms of the shards under one term of the seat.

    Args:
        saved: Reads what a shard has saved.
        feed: Gives the state machine an event.
        on_end: Hears of each term as its work is first told to stop.
    """

    def __init__(
        self,
        seat: TermState,
        work: SeatWork,
        saved: Callable[[int, Section], Saved],
        feed: Callable[[m.Event], None],
        on_end: Callable[[LossReason], None],
    ) -> None:
        self.by_shard: dict[int, ShardTerm] = {}
        """From each one's beginning until its work has ended."""
        self.owned: dict[int, Term] = {}
        """Those that are not being given up. Kept ready, since each request may ask for them."""
        self._seat, self._work = seat, work
        self._saved, self._feed, self._on_end = saved, feed, on_end
        self._ended: list[int] = []  # The state machine has yet to hear of these.

    def begin(self, shard: int, begin: m.Begin) -> ShardTerm:
        checkpoints = ShardCheckpoints(partial(self._saved, shard), self._feed, shard)
        term = ShardTerm(self._seat, begin, checkpoints, partial(self._on_work_changed, shard))
        self.by_shard[shard], self.owned[shard] = term, term.public
        return term

    def among(self, shards: tuple[int, ...]) -> dict[int, ShardTerm]:
        return {shard: self.by_shard[shard] for shard in shards if shard in self.by_shard}

    def stop(self, stop: m.EndUnits, grace: float) -> None:
        clock, terms = self._seat.clock, self.among(stop.units)
        if grace < LEAST_GRACE:  # Else the cancels of `UnitsStuck` come in time.
            for term in terms.values():
                clock.call_at(clock.now() + grace, term.work.finish_stop)
        for shard, term in terms.items():
            self._end(shard, term, m.End(stop.reason, stop.lost))
            if stop.lost:
                term.work.cancel()
            else:
                term.work.stop()

    def end_all(self, end: m.End) -> None:
        """The seat's term is ending, and cancels the work itself."""
        for shard, term in list(self.by_shard.items()):
            self._end(shard, term, end)

    def _end(self, shard: int, term: ShardTerm, end: m.End) -> None:
        if term.reason is None:
            del self.owned[shard]
            self._on_end(end.reason)
        term.end(end)
        if end.lost:
            term.checkpoints.fail_all(term.error)
        self._retire_if_idle(shard, term)

    def _on_work_changed(self, shard: int) -> None:
        if term := self.by_shard.get(shard):
            self._retire_if_idle(shard, term)
            self._work.update(shard, term.work)

    def _retire_if_idle(self, shard: int, term: ShardTerm) -> None:
        if term.reason and not term.work.running:
            term.over = True
            term.checkpoints.fail_all(term.error)
            del self.by_shard[shard]
            if not self._ended:  # Those that end in the same turn of the loop share a write.
                asyncio.get_running_loop().call_soon(self._tell_ended)
            self._ended.append(shard)

    def _tell_ended(self) -> None:
        ended, self._ended = self._ended, []
        self._feed(m.UnitsEnded(tuple(ended), self._seat.token))
