"""A term as the library sees it. Users get its `public` face, which can change nothing."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NoReturn

from aioleader._core import messages as m
from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._runtime.clock import Clock
from aioleader._runtime.terms.term import Term
from aioleader._runtime.work.pieces import Piece
from aioleader._runtime.work.scope import Work
from aioleader._runtime.work.threads import caller_gave_up

if TYPE_CHECKING:
    from aioleader._runtime.options import Options
    from aioleader._runtime.terms.checkpoints import Checkpoints


class TermState:
    """Only `TermManager` changes it, on the loop. Any thread may read it.

    Args:
        on_work: Called when the first piece of the term's work starts, and when the last ends.
    """

    def __init__(
        self,
        options: "Options",
        begin: m.Begin,
        clock: Clock,
        checkpoints: "Checkpoints",
        on_work: Callable[[], None],
        work_type: type[Work] = Work,
    ) -> None:
        self.options = options
        self.token, self.by_proof = begin.token, begin.by_proof
        self.deadline = begin.deadline
        """When the term stops being valid, on `clock`."""
        self.expiry = begin.expiry
        """When another replica may begin to lead, on `clock`."""
        self.clock, self.checkpoints = clock, checkpoints
        self.reason: LossReason | None = None
        """Why the work was first told to stop."""
        self.over = False
        """Set by a loss, and by whoever first finds the deadline passed. Without it, a renewal
        that the loop confirms just then could make the term valid again."""
        grace = options.timing.shutdown_grace
        self.work = work_type(options.name, grace, self.error, lambda: self.valid, on_work)
        self.public = Term(self)
        self._has_refused = False
        self.on_seen_stop: dict[Piece, Callable[[], None]] = {}
        """For each scheduled run in progress, what to call if it finds that the term is ending."""
        self._pid, self._loop_thread = os.getpid(), threading.get_ident()

    @property
    def remaining(self) -> float:
        left = self.deadline - self.clock.now()
        if left <= 0 or os.getpid() != self._pid:  # A forked child would not hear of a release.
            self.over = True
        return 0.0 if self.over else left

    @property
    def valid(self) -> bool:
        return self.remaining > 0

    @property
    def leads(self) -> bool:
        """Whether it is valid, and is not being given up."""
        return self.reason is None and self.valid

    @property
    def is_stopping_for_caller(self) -> bool:
        """See `Term.stopping`."""
        told_to_stop = self.reason is not None and not self.work.uninterrupted_blocks.cover_caller
        return not self.valid or told_to_stop or caller_gave_up()

    @property
    def expired(self) -> bool:
        return self.clock.now() >= self.expiry

    @property
    def overruns(self) -> bool:
        return self.work.running and self.expired

    def before_expiry(self, share: float) -> float:
        """The time so far before the expiry, as a share of the time from the deadline to it."""
        return self.expiry - (self.expiry - self.deadline) * share

    def error(self) -> LeadershipLost:
        """What to raise in work that outlives the term."""
        return LeadershipLost(self.reason or LossReason.DEADLINE)

    def note_seen_stop(self, *, from_any_thread: bool = True) -> None:
        """Users' code has found that the term is ending, and may now return half done.

        Nothing shows who started a bare thread, such as one of a `ThreadPoolExecutor`. It counts
        for every run in progress, since a repeat is better than half a run that passes for whole.
        """
        if not self.on_seen_stop:
            return
        around = self.work.pieces_around_caller()
        is_anyones = from_any_thread and not around and threading.get_ident() != self._loop_thread
        for piece, callback in self.on_seen_stop.copy().items():
            if is_anyones or piece in around:
                callback()

    def check(self) -> None:
        if not self.valid:
            self.note_seen_stop()
            raise self.error()

    async def refuse(self) -> NoReturn:
        """Raise `error()` from a call that users await. From the second time on, yield first: a
        loop that retries every error at once would block the event loop, and never be cancelled."""
        if self._has_refused:
            await asyncio.sleep(0)
        self._has_refused = True
        self.note_seen_stop()
        raise self.error()

    @asynccontextmanager
    async def uninterrupted(self) -> AsyncIterator[None]:
        """See `Term.uninterrupted`."""
        if not self.valid or (self.reason and not self.work.uninterrupted_blocks.cover_caller):
            if self.valid:
                await self.work.wait_for_busy_siblings()
            await self.refuse()
        async with self.work.uninterrupted():
            yield

    def call_later_if_leading(self, delay: float, callback: Callable[[], None]) -> None:
        self.clock.call_at(self.clock.now() + delay, lambda: callback() if self.leads else None)

    def extend(self, extend: m.Extend) -> None:
        self.deadline, self.expiry = extend.deadline, extend.expiry

    def end(self, end: m.End) -> None:
        self.reason = self.reason or end.reason
        self.over = self.over or end.lost
