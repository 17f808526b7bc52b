"""An election as the library sees it. `Election` is its public face, and `candidate_of` the way
from there to here, for components and the command line."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

import attrs

from aioleader._aio import Notifier, ReusableEvent, Tasks
from aioleader._core.errors import (
    EXPLANATIONS,
    BackendError,
    LeadershipLost,
    LossReason,
    UsageError,
)
from aioleader._core.timing import RELEASE_BOUND
from aioleader._pod import pod_name
from aioleader._runtime.clock import Clock
from aioleader._runtime.jobs import Jobs
from aioleader._runtime.listeners import ListenerCalls, Listeners
from aioleader._runtime.observers import Observer
from aioleader._runtime.process.exits import end_process
from aioleader._runtime.report import Report
from aioleader.backends._base import Provider, provider_of
from aioleader.backends._choice import choose_backend

if TYPE_CHECKING:
    from aioleader._core.proofs import Proofs
    from aioleader._core.record import Record
    from aioleader._runtime.driver import Driver
    from aioleader._runtime.options import Options
    from aioleader._runtime.term_state import TermState
    from aioleader.backends import Backend


class Candidate(Observer):
    """It runs while `open()` is entered, and may be opened again after that."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._added_observers: list[Observer] = []
        self.jobs = Jobs(options.name, self._added_observers, self.step_down)
        self.listeners = Listeners()
        self.leading = ReusableEvent()
        self.changed = Notifier()
        """Wakes its waiters after each step, and when a run ends."""
        self.running = False
        self._suffixes: dict[int, str] = {}  # Of the default identity, by process id.
        self._tasks = Tasks()
        self._reset()

    def _reset(self, backend: Backend | None = None) -> None:
        """These describe the present run, or else the last."""
        self.backend = backend
        """`None` until the first run, since the default is chosen then."""
        self.driver: Driver | None = None
        """`None` until the backend has opened."""
        self.proofs: Proofs | None = None
        self.refusal: BackendError | None = None
        self._calls = ListenerCalls(self.options.name, self.listeners, self.jobs)
        # In this order, whoever wakes on `leading` finds the jobs started.
        self._observers = [self._calls, self.jobs, self, *self._added_observers]
        self._stopped = False
        self._fatal_loss: LossReason | None = None

    def observe(self, observer: Observer) -> None:
        self._added_observers.append(observer)
        self._observers.append(observer)

    @property
    def identity(self) -> str:
        if self.backend and (sole := provider_of(self.backend).sole_holder):
            return sole
        if os.getpid() not in self._suffixes:
            self._suffixes[os.getpid()] = os.urandom(4).hex()
        return self.options.identity or f"{pod_name()}_{self._suffixes[os.getpid()]}"

    @property
    def term(self) -> TermState | None:
        """The term, while this candidate leads."""
        term = self.driver.terms.term if self.driver else None
        return term if term and term.leads else None

    @property
    def finished(self) -> bool:
        """Whether no further term will come in this run."""
        return not self.running or bool(self.driver and self.driver.done.done())

    def why_finished(self) -> Exception:
        return (self.driver and self.driver.crash) or LeadershipLost(LossReason.STOPPED)

    def report(self) -> Report:
        driver = self.driver
        if driver is None:
            return Report(name=self.options.name, identity=self.identity, jobs=self.jobs.reports())
        term, record = driver.terms.term, self._trusted_record()
        return Report(
            name=self.options.name,
            identity=driver.identity,
            is_leader=bool(term and term.leads),
            holder=(record and record.spec.holder) or None,
            address=record.address if record else None,
            error=driver.campaign.error,
            healthy=not driver.crash and not (term and term.overruns),
            jobs=self.jobs.reports(),
        )

    def _trusted_record(self) -> Record | None:
        driver = self.driver
        if driver is None or driver.crash or driver.killed or driver.done.done():
            return None
        term = driver.terms.term
        lapsed = term and driver.campaign.holding and not term.valid  # The driver has yet to see.
        return None if lapsed else driver.campaign.trusted_record

    # Running.

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Driver]:
        """Campaign. Leaving stops the work, waits for its cleanup and releases the Lease."""
        if self.running:
            raise UsageError(
                f"the election {self.options.name!r} is already running: use election.lead() to "
                "share its terms, or make another Election for a second candidate"
            )
        backend = choose_backend(self.options.backend).backend
        self._reset(backend)
        self.jobs.context = contextvars.copy_context()
        self.running = True
        try:
            async with AsyncExitStack() as stack:
                driver = self.driver = await self._start_driver(provider_of(backend), stack)
                try:
                    if self._stopped:
                        self.stop()
                    yield driver
                finally:
                    try:
                        await driver.close()
                    finally:
                        await self._finish()
        finally:
            self.running = False
            self.changed.notify()

    def _options_on(self, provider: Provider) -> Options:
        options = self.options
        timing = options.timing.endless() if provider.sole_holder else options.timing
        exit_on = options.exit_on if provider.may_exit else None
        return attrs.evolve(options, timing=timing, exit_on=exit_on)

    async def _start_driver(self, provider: Provider, stack: AsyncExitStack) -> Driver:
        # With the state machine, these would add half again to the time of `import aioleader`.
        from aioleader._runtime.driver import Driver
        from aioleader._runtime.election_log import ElectionLog
        from aioleader._runtime.event_recorder import EventRecorder
        from aioleader._runtime.fast_failover import FastFailover

        options, identity = self._options_on(provider), self.identity
        enter = stack.enter_async_context
        store = await enter(provider.open_lease(options.name, options.namespace, identity))
        if options.fast_failover:
            self.proofs = await enter(provider.open_proofs(options.namespace, identity))
        hooks = self.jobs.hooks = provider.process_hooks(store, self.proofs, identity, self._kill)
        clock = Clock(provider.wall_clock)
        driver = Driver(options, identity, store, clock, self._observers, hooks)
        self._observers += [ElectionLog(driver), EventRecorder(driver)]
        if self.proofs:
            self._observers.append(FastFailover(driver, self.proofs))
        return driver

    async def _finish(self) -> None:
        await self.changed.until(lambda: self.finished)
        try:
            await self._calls.close()
        finally:
            if self._fatal_loss:
                why = EXPLANATIONS[self._fatal_loss]
                end_process("%s: ending the process (exit_on='loss'): %s", self.options.name, why)

    def stop(self) -> None:
        """End the term and the run, without waiting for either."""
        self._stopped = True
        self.step_down(LossReason.STOPPED)

    def _kill(self) -> None:
        if self.driver:
            # A dead process calls no listener, and logs nothing.
            self._observers[:] = [self.jobs, self, *self._added_observers]
            self.driver.kill()

    def step_down(self, reason: LossReason) -> None:
        if self.driver:
            self.driver.step_down(reason)

    async def next_term(self, *, give_up_if_refused: bool = False) -> TermState:
        while not (term := self.term):
            if self.finished:
                await asyncio.sleep(0)  # Or a loop that retries on this error would never yield.
                raise self.why_finished()
            if give_up_if_refused and self.refusal:
                raise self.refusal
            await self.changed.wait()
        return term

    async def resign(self) -> None:
        driver = self.driver
        if driver is None or (term := driver.terms.term) is None:
            return
        self.step_down(LossReason.RESIGNED)
        if term.work.encloses_caller:
            return  # The release waits for the caller.
        await self.changed.until(lambda: driver.terms.term is not term)
        with suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_BOUND):
                await self.changed.until(
                    lambda: driver.campaign.settled or driver.terms.term or driver.done.done()
                )

    # As an observer of its own driver.

    def began(self, term: TermState) -> None:
        self.leading.set()

    def ended(self, term: TermState, reason: LossReason) -> None:
        self.leading.clear()

    def lost(self, term: TermState, reason: LossReason) -> None:
        if self.driver and self.driver.options.exit_on == "loss":
            self._fatal_loss = reason
            self.stop()
            self._tasks.spawn(self._finish())

    def refused(self, error: BackendError) -> None:
        self.refusal = error

    def stepped(self) -> None:
        self.changed.notify()
        if record := self._trusted_record():
            self._calls.note_holder(record.spec.holder)
