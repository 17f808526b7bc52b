"""A term as the library sees it. Users get a `Term`, through which they can change nothing."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._core.messages import Unit
from aioleader._runtime.terms.checkpoints import Checkpoints
from aioleader._runtime.terms.held_lease import HeldLease
from aioleader._runtime.work.pieces import Piece
from aioleader._runtime.work.scope import Work
from aioleader._runtime.work.threads import caller_gave_up

term_of_run = contextvars.ContextVar["TermState | None"]("aioleader_term_of_run", default=None)
"""In a scheduled run, the term that it runs under."""


class TermState:
    """The term of a Lease, a shard or a key. Only the `TermTable` changes it, and any thread may
    read it."""

    work: Work
    """All that runs under this term. `TermTable` sets it just after creating this object."""

    def __init__(
        self,
        unit: Unit,
        token: int,
        lease: HeldLease,
        checkpoints: Checkpoints,
        parent: "TermState | None",
    ) -> None:
        self.unit, self.token, self.checkpoints = unit, token, checkpoints
        self.lease, self.clock = lease, lease.clock
        self.parent = parent
        """The enclosing term, whose end also ends this one. For a shard that is the term of the
        replica's own Lease, and for a key the term of its shard."""
        self.children: dict[Unit, TermState] = {}
        self.reason: LossReason | None = None
        """Why the work was first told to stop."""
        self.over = False
        """Set when the term is lost, or was given up and its work has ended."""
        self.public: object = None
        """The one `Term` that users get for this state; see `term_of`."""
        self.on_seen_stop: dict[Piece, Callable[[], None]] = {}
        """For each scheduled run in progress, what to call if it finds that the term is ending."""
        self._has_refused = False

    @property
    def remaining(self) -> float:
        return 0.0 if self.over else self.lease.remaining

    @property
    def valid(self) -> bool:
        return self.remaining > 0

    @property
    def leads(self) -> bool:
        """Whether the term is valid, and is not being given up."""
        return self.reason is None and self.valid

    @property
    def is_stopping_for_caller(self) -> bool:
        """Whether the calling code should wind down; see `Term.stopping`."""
        told_to_stop = self.reason is not None and not self.work.uninterrupted_blocks.cover_caller
        return not self.valid or told_to_stop or caller_gave_up()

    def error(self) -> LeadershipLost:
        """What to raise in work that outlives the term."""
        return LeadershipLost(self.reason or LossReason.DEADLINE)

    def note_seen_stop(self, *, from_any_thread: bool = True) -> None:
        """The user's code has just found that the term is ending, and may return half done.

        A scheduled run that returns after this must not be recorded as finished. We cannot tell
        which run a bare thread belongs to, such as one of a `ThreadPoolExecutor`. So a call from
        such a thread counts for all runs in progress: it is better to repeat a run than to leave
        one half done.
        """
        if not self.on_seen_stop:
            return
        around = self.work.pieces_around_caller()
        is_bare_thread = not around and threading.get_ident() != self.lease.loop_thread
        for piece, callback in self.on_seen_stop.copy().items():
            if (from_any_thread and is_bare_thread) or piece in around:
                callback()

    def check(self) -> None:
        if not self.valid:
            self.note_seen_stop()
            raise self.error()

    async def refuse(self) -> NoReturn:
        """Raise `LeadershipLost` from a call that users await, such as `save`.

        From the second call on, it yields to the event loop first. Otherwise a loop that retries
        every error at once would block the event loop, and its cancellation could never be
        delivered.
        """
        if self._has_refused:
            await asyncio.sleep(0)
        self._has_refused = True
        self.note_seen_stop()
        raise self.error()

    @asynccontextmanager
    async def uninterrupted(self) -> AsyncIterator[None]:
        """Delay the cancel of a voluntary stop, such as a shutdown; see `Term.uninterrupted`."""
        if not self.valid or (self.reason and not self.work.uninterrupted_blocks.cover_caller):
            if self.valid:
                # Raising now would make a task group cancel our sibling tasks in the middle of
                # their own `uninterrupted()` blocks.
                await self.work.wait_for_busy_siblings()
            await self.refuse()
        async with self.work.uninterrupted():
            yield

    def call_later_if_leading(self, delay: float, callback: Callable[[], None]) -> None:
        self.clock.call_at(self.clock.now() + delay, lambda: callback() if self.leads else None)

    def with_descendants(self) -> "list[TermState]":
        """This term and all that lie within it, each before its own children."""
        terms = [self]
        for term in terms:
            terms.extend(term.children.values())
        return terms
