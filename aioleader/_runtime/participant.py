"""One replica's part in an election or a set of shards: its identity, and each run on a backend."""

from __future__ import annotations

import asyncio
import contextvars
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import attrs

from aioleader._aio import Notifier, Tasks
from aioleader._core.errors import EXPLANATIONS, LeadershipLost, LossReason, UsageError
from aioleader._pod import pod_name
from aioleader._runtime.observers import Observer
from aioleader._runtime.process.exits import end_process
from aioleader._runtime.process.signals import exit_on_sigterm
from aioleader._runtime.work.callers import note_calling_application
from aioleader.backends._base import Provider, provider_of
from aioleader.backends._choice import choose_backend

if TYPE_CHECKING:
    from aioleader._runtime.driver import DrivenMachine, Driver
    from aioleader._runtime.memory import Memory
    from aioleader._runtime.options import Options
    from aioleader._runtime.terms.state import TermState
    from aioleader.backends import Backend

M = TypeVar("M", bound="DrivenMachine")


class Participant(Observer, ABC, Generic[M]):
    """One replica of an election or of a set of shards. It takes part while `open()` is entered,
    which is called one *run*, and it may run again after that.

    A subclass supplies the state machine. Everything else is added as an observer.
    """

    def __init__(self, options: Options, main_lease: str) -> None:
        """`main_lease` is the election's Lease, or the Lease that assigns shards to replicas."""
        self.options, self._main_lease = options, main_lease
        self.observers: list[Observer] = [self]
        """The observers that stay when the replica leaves and rejoins. `driver.observers` has
        these, and also those that last only until it leaves."""
        self.changed = Notifier()
        """Notified after each event that the state machine handles, and when the replica leaves."""
        self.running = False
        # These are set each time the replica starts to take part, and stay after it has left.
        self.backend: Backend | None = None
        """`None` until the replica first starts, as the default backend is only chosen then."""
        self.driver: Driver[M] | None = None
        """Runs the state machine. `None` until the backend has opened."""
        self.context = contextvars.Context()
        """The context variables of the code that called `open`. Users' functions get a copy."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_requested = False
        self._fatal_loss: LossReason | None = None
        self._identity_suffixes: dict[int, str] = {}  # By process id, so a fork gets a new one.
        self._tasks = Tasks()
        note_calling_application()

    @abstractmethod
    def _make_machine(self, options: Options, memory: Memory) -> M: ...

    @abstractmethod
    def _already_running(self) -> UsageError: ...

    @abstractmethod
    async def hand_over(self) -> None:
        """Have the work move to another replica as soon as there is one, because our web server is
        shutting down. Keep following the Leases, so that requests can still be forwarded."""

    async def _after_run(self) -> None:
        """Called once this replica has left the election, and before `exit_on="loss"` ends the
        process. A subclass waits here for what must finish first, such as the user's listeners."""

    def observe(self, observer: Observer) -> None:
        """Report to `observer` from now on, also after the replica leaves and rejoins."""
        self.observers.append(observer)
        if self.driver:
            self.driver.observers.append(observer)

    @property
    def identity(self) -> str:
        if self.backend and (sole := provider_of(self.backend).sole_holder):
            return sole
        if os.getpid() not in self._identity_suffixes:
            self._identity_suffixes[os.getpid()] = os.urandom(4).hex()
        return self.options.identity or f"{pod_name()}_{self._identity_suffixes[os.getpid()]}"

    @property
    def finished(self) -> bool:
        """Whether the replica is not taking part, so no term begins until it is started again."""
        return not self.running or bool(self.driver and self.driver.done.done())

    def why_finished(self) -> Exception:
        return (self.driver and self.driver.crash) or LeadershipLost(LossReason.STOPPED)

    async def on_own_loop(self, call: Coroutine[Any, Any, None], if_closed: Exception) -> None:
        """Await `call` on the loop that this replica runs on. Sync code in another thread has a
        loop of its own, from `asyncio.run`, and gets `if_closed` if ours closes during the call."""
        loop, caller = self._loop if self.running else None, asyncio.current_task()
        if loop is None or loop is asyncio.get_running_loop():
            await call
            return
        try:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, loop))
        except asyncio.CancelledError:
            if caller and caller.cancelling():
                raise
            raise if_closed from None

    async def run(self) -> NoReturn:
        async with (
            exit_on_sigterm(self.stop, wanted=self.options.handle_sigterm),
            self.open() as driver,
        ):
            await asyncio.wait([driver.done])
            raise self.why_finished()

    @asynccontextmanager
    async def open_until_sigterm(self) -> AsyncIterator[None]:
        """Like `open`, but SIGTERM stops the work, cancels the body and raises `SystemExit`."""
        async with (
            exit_on_sigterm(self.stop, wanted=self.options.handle_sigterm) as receiver,
            self.open() as driver,
        ):
            if receiver:
                receiver.cancel_body_after(driver.done)
            yield

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Driver[M]]:
        """Take part. Leaving stops the work, waits for its cleanup and releases the Lease."""
        if self.running:
            raise self._already_running()
        choice = choose_backend(self.options.backend)
        self.backend, self.driver, self.context = choice.backend, None, contextvars.copy_context()
        self._loop = asyncio.get_running_loop()
        self.running, self._stop_requested, self._fatal_loss = True, False, None
        try:
            async with AsyncExitStack() as stack:
                provider = provider_of(choice.backend)
                options = self._options_on(provider, is_fallback=choice.is_fallback)
                driver = self.driver = await self._open_driver(provider, options, stack)
                try:
                    for observer in self.observers:
                        observer.run_began(driver, stack)
                    if self._stop_requested:  # `stop` was called while the backend was opening.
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

    def _options_on(self, provider: Provider, *, is_fallback: bool) -> Options:
        """The user's options, adjusted to what this backend can do."""
        options = self.options
        timing, preference = options.timing, attrs.evolve(options.preference, pod=pod_name())
        if provider.sole_holder:  # With no other replica, nothing expires and nobody outranks us.
            timing = timing.endless()
            preference = attrs.evolve(preference, rank=None, preempt_after=None)
        # If nobody chose a backend, this is a developer's machine, where work that does not stop
        # is usually at a breakpoint. Ending the process for that would only get in the way.
        default_exit = "never" if is_fallback else None
        exit_on = (options.exit_on or default_exit) if provider.may_exit else "never"
        return attrs.evolve(options, timing=timing, exit_on=exit_on, preference=preference)

    async def _open_driver(
        self, provider: Provider, options: Options, stack: AsyncExitStack
    ) -> Driver[M]:
        # These load the state machine, which would make `import aioleader` take 50% longer.
        from aioleader._runtime.driver import Driver
        from aioleader._runtime.memory import recall, remember
        from aioleader._runtime.work.hooks import hooks_installed

        stack.enter_context(hooks_installed())
        identity, proofs = self.identity, None
        store = await stack.enter_async_context(provider.open(options.namespace, identity))
        await store.check(self._main_lease)
        if options.fast_failover:
            opening = provider.open_proofs(options.namespace, identity)
            proofs = await stack.enter_async_context(opening)
        key = (store.location, options.name, options.identity)
        memory = recall(key)
        machine = self._make_machine(options, memory)
        driver: Driver[M] = (provider.driver_factory or Driver)(
            options, identity, machine, store, proofs, provider.wall_clock, memory, self.observers
        )
        if not provider.sole_holder:  # On the standalone backend no Lease outlasts its election.
            stack.callback(lambda: remember(key, None if driver.halted else memory))
        return driver

    async def _finish(self) -> None:
        await self.changed.until(lambda: self.finished)
        try:
            await self._after_run()
        finally:
            if self._fatal_loss:
                why = EXPLANATIONS[self._fatal_loss]
                end_process("%s: ending the process (exit_on='loss'): %s", self.options.name, why)

    def stop(self) -> None:
        """Begin to stop the work and leave the election. It does not wait for either."""
        self._stop_requested = True
        self.step_down(LossReason.STOPPED)

    def step_down(self, reason: LossReason) -> None:
        if self.driver:
            self.driver.step_down(reason)

    # `Observer` hooks, through which the participant hears of its own election.

    def lost(self, term: TermState, reason: LossReason) -> None:
        if self.driver and self.driver.options.exit_on == "loss":
            self._fatal_loss = reason
            self.stop()
            self._tasks.spawn(self._finish())  # The body of `open()` may never return by itself.

    def stepped(self) -> None:
        self.changed.notify()
