"""What `leader()` does: queue behind this process's other calls, and campaign for a single term.

`_core/lock.py` makes the decisions, and `lock_store.py` keeps the backend open between calls.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import lru_cache
from math import inf
from weakref import WeakValueDictionary

import attrs

from aioleader._core.errors import BackendError, LeadershipLost, LossReason, UsageError
from aioleader._core.lock import KeyNote, LockHistory, LockMachine
from aioleader._core.lock_names import key_text, lock_lease_name
from aioleader._core.names import quoted
from aioleader._core.store import Store
from aioleader._election.candidate import Candidate
from aioleader._election.lock_store import open_lock_store
from aioleader._log import log
from aioleader._runtime.clock import Clock
from aioleader._runtime.memory import MOST_LEASES, Memory
from aioleader._runtime.options import Options
from aioleader._runtime.process.signals import enclosing_work_answers, exit_on_sigterm
from aioleader._runtime.terms.state import TermState
from aioleader._runtime.terms.term import Term, term_of
from aioleader._runtime.work.pieces import Scope
from aioleader._runtime.work.tree import descendants
from aioleader.backends._base import provider_of
from aioleader.backends._choice import choose_backend

LEFTOVERS_NAMED = 10

_entered: set[Hashable] = set()
"""The task and the Lease of each `leader()` call that is waiting or leading."""
_queues: dict[Hashable, deque["Contender"]] = {}
"""The `leader()` calls for one Lease on one event loop, in order of arrival. Only the first
campaigns."""
_histories: WeakValueDictionary[Hashable, LockHistory] = WeakValueDictionary()
"""Each history that the cache of `_history_of`, a call or a wait after a reset still needs."""


class Contender(Candidate):
    """One call of `leader()`. `checked` is a `Candidate` that never runs, and only supplies the
    validated options and the listeners."""

    # These are set as the call gets under way.
    _now: Callable[[], float]
    _is_standalone: bool
    _store: Store
    _history: LockHistory
    _stand_back_until: float
    _machine: LockMachine

    def __init__(self, checked: Candidate, key: object, timeout: float) -> None:
        options, name = checked.options, checked.options.name
        self._note = None if key is None else KeyNote(name, key_text(key))
        self._subject = f"the Lease {name!r}"
        if self._note:
            options = attrs.evolve(options, name=lock_lease_name(name, self._note.key))
            self._subject = f"the lock {name!r} for the key {quoted(self._note.key)}"
        super().__init__(options)
        self.listeners = checked.listeners
        self._quiet = bool(self._note)  # A service may take such a lock for every request.
        self._timeout, self._deadline = timeout, inf

    def _make_machine(self, options: Options, memory: Memory) -> LockMachine:
        campaign = self._make_campaign(options, memory, note=self._note, deletable=bool(self._note))
        # After a resignation, this process holds off so that another can take the Lease. That does
        # not apply to a call that was already waiting at the time.
        campaign.takeover.stand_back_until = min(
            self._stand_back_until, self._history.stand_back_until
        )
        self._machine = LockMachine(
            options.name,
            campaign,
            self._history,
            self._timeout,
            self._deadline,
            in_memory=self._store.is_in_memory,
        )
        return self._machine

    def stop(self) -> None:
        super().stop()
        # Wake a `leader()` call that is still queued behind others, as nothing else would.
        self.changed.notify()

    @asynccontextmanager
    async def one_term(self) -> AsyncIterator[Term]:
        options, loop = self.options, asyncio.get_running_loop()
        self._now = Clock().now  # The clock of terms, which on uvloop is not the loop's.
        # Inside another election's work, leave SIGTERM to that election. It may let the work
        # finish, and stopping this lock would cut that short.
        wanted = options.handle_sigterm and not enclosing_work_answers()
        async with exit_on_sigterm(self.stop, wanted=wanted), AsyncExitStack() as stack:
            provider = provider_of(choose_backend(options.backend).backend)
            # On the standalone backend each call has its own Lease, which ends with the call.
            self._is_standalone = bool(provider.sole_holder)
            must_delete = bool(self._note) and not self._is_standalone
            opened = await stack.enter_async_context(
                open_lock_store(provider, options.namespace, must_delete=must_delete)
            )
            self._deadline = self._now() + self._timeout
            lease = (opened.store.location, options.name)
            self._refuse_nesting(lease, stack)
            self._history = _history_of((*lease, options.identity))
            self._store, self._stand_back_until = opened.store, self._history.stand_back_until
            await self._wait_for_turn((loop, *lease, options.identity), stack)

            @stack.callback
            def after_release() -> None:
                if self.driver and not self.driver.halted:
                    self._machine.update_history(self.driver.clock.now())
                    if (wait := self._history.reset_ends_at - self._now()) > 0:
                        # This timer only keeps the history, however many other keys are used.
                        loop.call_later(wait, lambda history: None, self._history)
                    if must_delete and (release := self._machine.release_to_delete):
                        opened.delete_later(options.name, release)

            self.features.records_events = not self._note and self._history.wants_events(
                self._now()
            )
            await stack.enter_async_context(self.open())
            term = await self._wait_for_term()
            with term.work.block() as scope:
                try:
                    yield term_of(term)
                finally:
                    if term.leads:
                        _warn_of_leftovers(options.name, scope)
                    # Stop while the block still counts as work, so that no second term begins.
                    self.stop()

    def _refuse_nesting(self, lease: Hashable, stack: AsyncExitStack) -> None:
        entry = (asyncio.current_task(), lease)
        if entry in _entered:
            raise UsageError(
                f"leader() inside itself would wait for ever for {self._subject}: pass the outer "
                "term down, or use one Election and its lead(), whose blocks share a term"
            )
        _entered.add(entry)
        stack.callback(_entered.remove, entry)

    async def _wait_for_turn(self, key: Hashable, stack: AsyncExitStack) -> None:
        """Wait until this process's earlier `leader()` calls for the Lease have ended, and other
        processes have had a chance to take it.

        If the timeout passes first and no earlier call holds the Lease, stop queueing and return.
        Only the backend can then say whether the Lease is held, or its holder dead, or the backend
        down. On the standalone backend, nothing but this queue keeps the calls apart.
        """
        # A call that is not eligible would hold up those behind it, so such calls do not queue.
        if self.options.eligible is None or self._is_standalone:
            queue = _queues.setdefault(key, deque())
            queue.append(self)

            @stack.callback
            def leave() -> None:
                queue.remove(self)
                if queue:
                    queue[0].changed.notify()
                else:
                    del _queues[key]

            if queue[0] is not self:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timeout if self._timeout < inf else None):
                        await self.changed.until(lambda: queue[0] is self or self._stop_requested)
            self._raise_if_stopped()
            # A block whose term was lost may still be cleaning up, while the Lease looks free.
            first = queue[0]
            is_working = first.driver and first.driver.terms.term
            if first is not self and (is_working or self._is_standalone):
                raise TimeoutError(self._failure("another task of this process holds it"))
        now = self._now()
        if (pause := self._history.start_at(now) - now) > 0:
            await asyncio.sleep(pause)
        self._raise_if_stopped()  # Check here, because `open` resets the stop flag.

    def _raise_if_stopped(self) -> None:
        if self._stop_requested:
            raise LeadershipLost(LossReason.STOPPED)

    async def _wait_for_term(self) -> TermState:
        driver, eligibility = self.driver, self.features.eligibility
        while driver and not (self.term or self.finished or self.refusal):
            now = driver.clock.instant()
            left = self._machine.gives_up_at(now) - now.time
            is_ineligible = eligibility and eligibility.answer is False
            if left > 0 and not (is_ineligible and now.time >= self._deadline):
                with suppress(TimeoutError):
                    # A virtual clock rounds to microseconds, and would never pass a shorter time.
                    async with asyncio.timeout(left + 1e-6 if left < inf else None):
                        await self.changed.wait()
            elif eligibility and not eligibility.answer:
                raise TimeoutError(
                    self._failure(f"this replica is not eligible: {eligibility.why_not}")
                )
            elif error := driver.error:
                message = self._failure(str(error))
                raise BackendError(
                    message,
                    status=error.status,
                    refused=error.refused,
                    retry_after=error.retry_after,
                ) from error
            elif why := self._machine.why_not_free(now):
                raise TimeoutError(self._failure(why))
            else:
                raise BackendError(self._failure("the backend has not answered"))
        return await self.next_term(give_up_if_refused=True)

    def _failure(self, why: str) -> str:
        return f"did not get {self._subject} within {self._timeout:g} s: {why}"


@lru_cache(maxsize=MOST_LEASES)
def _history_of(key: Hashable) -> LockHistory:
    """What earlier `leader()` calls learned about a Lease, by Lease and `identity`. The cache keeps
    that from one call to the next, for the most recently used Leases."""
    return _histories.setdefault(key, LockHistory())


def _warn_of_leftovers(name: str, scope: Scope) -> None:
    busy = [each for piece in descendants(scope) if (each := piece.describe_if_busy())]
    if busy:
        more = f", and {len(busy) - LEFTOVERS_NAMED} more" if len(busy) > LEFTOVERS_NAMED else ""
        log.warning(
            "%s: leaving leader() ends the term, and so stops what the block left running: %s%s. "
            "Await it inside the block. For a task that is to outlive the term, pass "
            "context=contextvars.Context() to create_task",
            *(name, ", ".join(busy[:LEFTOVERS_NAMED]), more),
        )
