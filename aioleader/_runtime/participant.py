"""What a candidate and a member of some shards have in common: their identity, and a run from its
start on a backend to its end."""

from __future__ import annotations

import asyncio
import contextvars
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

import attrs

from aioleader._aio import Notifier, Tasks
from aioleader._core.errors import EXPLANATIONS, LeadershipLost, LossReason, UsageError
from aioleader._features.jobs import Jobs
from aioleader._pod import pod_name
from aioleader._runtime.observers import Observer
from aioleader._runtime.process.exits import end_process
from aioleader._runtime.process.signals import exit_on_sigterm
from aioleader._runtime.work.callers import note_calling_application
from aioleader.backends._base import Provider, provider_of
from aioleader.backends._choice import choose_backend

if TYPE_CHECKING:
    from aioleader._core.proofs import Proofs
    from aioleader._core.store import Store
    from aioleader._runtime.base_driver import BaseDriver
    from aioleader._runtime.options import Options
    from aioleader._runtime.terms.state import TermState
    from aioleader.backends import Backend
    from aioleader.backends._process_hooks import ProcessHooks

D = TypeVar("D", bound="BaseDriver")


class Participant(Observer, ABC, Generic[D]):
    """It runs while `open()` is entered, and may be opened again after that."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._added_observers: list[Observer] = []
        self.jobs = Jobs(options.name, self._added_observers, self.step_down, self._loop_is_closing)
        self.changed = Notifier()
        """Wakes its waiters after each step, and when a run ends."""
        self.running = False
        self._suffixes: dict[int, str] = {}  # Of the default identity, by process id.
        self._tasks = Tasks()
        self._backend_is_fallback = False
        note_calling_application()
        self._reset()

    def _reset(self, backend: Backend | None = None) -> None:
        """These describe the present run, or else the last."""
        self.backend = backend
        """`None` until the first run, since the default is chosen then."""
        self.driver: D | None = None
        """`None` until the backend has opened."""
        self.proofs: Proofs | None = None
        # In this order, whoever wakes on a change finds the jobs started.
        self._observers = [self.jobs, self, *self._added_observers]
        self._stopped = False
        self._fatal_loss: LossReason | None = None

    @abstractmethod
    async def _start_driver(self, provider: Provider, stack: AsyncExitStack) -> D:
        """Push onto `stack` whatever it needs open."""

    @abstractmethod
    def _already_running(self) -> UsageError: ...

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
    def finished(self) -> bool:
        """Whether no further term will come in this run."""
        return not self.running or bool(self.driver and self.driver.done.done())

    def why_finished(self) -> Exception:
        return (self.driver and self.driver.crash) or LeadershipLost(LossReason.STOPPED)

    async def run(self) -> NoReturn:
        async with (
            exit_on_sigterm(self.stop, wanted=self.options.handle_sigterm),
            self.open() as driver,
        ):
            await asyncio.wait([driver.done])  # Not on `changed`, which wakes at every step.
            raise self.why_finished()

    @asynccontextmanager
    async def open_until_sigterm(self) -> AsyncIterator[None]:
        """As `open`. On SIGTERM it stops, cancels the body and raises `SystemExit`."""
        async with (
            exit_on_sigterm(self.stop, wanted=self.options.handle_sigterm) as receiver,
            self.open() as driver,
        ):
            if receiver:
                receiver.cancel_body_after(driver.done)
            yield

    @asynccontextmanager
    async def open(self) -> AsyncIterator[D]:
        """Take part. Leaving stops the work, waits for its cleanup and releases the Lease."""
        from aioleader._features.fast_failover import FastFailover
        from aioleader._runtime.work.hooks import hooks_installed

        if self.running:
            raise self._already_running()
        choice = choose_backend(self.options.backend)
        backend, self._backend_is_fallback = choice.backend, choice.is_fallback
        self._reset(backend)
        self.jobs.context = contextvars.copy_context()
        self.running = True
        try:
            async with AsyncExitStack() as stack:
                stack.enter_context(hooks_installed())
                driver = self.driver = await self._start_driver(provider_of(backend), stack)
                if self.proofs:
                    self._observers.append(FastFailover(driver, self.proofs))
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
        # On a backend that nobody chose, work that stands still is mostly at a breakpoint.
        default = "never" if self._backend_is_fallback else None
        exit_on = (options.exit_on or default) if provider.may_exit else "never"
        return attrs.evolve(options, timing=timing, exit_on=exit_on)

    async def _open_process(
        self, provider: Provider, store: Store, stack: AsyncExitStack
    ) -> ProcessHooks:
        """Let others see this process die, if it asked for that; and a fake cluster kill it."""
        if self.options.fast_failover:
            proofs = provider.open_proofs(self.options.namespace, self.identity)
            self.proofs = await stack.enter_async_context(proofs)
        self.jobs.hooks = provider.process_hooks(store, self.proofs, self.identity, self._kill)
        return self.jobs.hooks

    async def _finish(self) -> None:
        await self.changed.until(lambda: self.finished)
        try:
            await self._after_run()
        finally:
            if self._fatal_loss:
                why = EXPLANATIONS[self._fatal_loss]
                end_process("%s: ending the process (exit_on='loss'): %s", self.options.name, why)

    async def _after_run(self) -> None:
        """What has to end before `exit_on` may end the process."""

    def stop(self) -> None:
        """End the term and the run, without waiting for either."""
        self._stopped = True
        self.step_down(LossReason.STOPPED)

    def _kill(self) -> None:
        if self.driver:
            # A dead process calls no listener, and logs nothing.
            self._observers[:] = [self.jobs, self, *self._added_observers]
            self.driver.kill()

    def _loop_is_closing(self) -> bool:
        return bool(self.driver and self.driver.loop_is_closing())

    def step_down(self, reason: LossReason) -> None:
        if self.driver:
            self.driver.step_down(reason)

    # As an observer of its own driver.

    def lost(self, term: TermState, reason: LossReason) -> None:
        if self.driver and self.driver.options.exit_on == "loss":
            self._fatal_loss = reason
            self.stop()
            self._tasks.spawn(self._finish())

    def stepped(self) -> None:
        self.changed.notify()
