"""An election from one entry to its exit: the store, the driver and the listeners together."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from aioleader._aio import Notifier, Tasks
from aioleader._core.errors import EXPLANATIONS, VOLUNTARY, LeadershipLost, LossReason
from aioleader._core.store import Store
from aioleader._core.timing import RELEASE_BOUND
from aioleader._runtime.exits import end_process
from aioleader._runtime.listeners import Dispatcher, Listeners
from aioleader._runtime.observer import Observer
from aioleader._runtime.settings import Settings
from aioleader._runtime.term import Term

if TYPE_CHECKING:
    from aioleader._runtime.driver import Driver


class Run(Observer):
    def __init__(
        self,
        settings: Settings,
        store: AbstractAsyncContextManager[Store],
        listeners: Listeners,
        observers: Sequence[Observer],
        leading: asyncio.Event,
        pulse: Notifier,
    ) -> None:
        self.active = True
        self.driver: Driver | None = None
        self.dispatcher = Dispatcher(settings.name, listeners, self._on_job_failure)
        self._settings, self._store, self._observers = settings, store, observers
        self._leading, self._pulse = leading, pulse
        self._stopped = False
        self._fatal_loss: LossReason | None = None
        self._tasks = Tasks()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        # With the state machine, it would add half again to the time of `import aioleader`.
        from aioleader._runtime.driver import Driver

        try:
            async with self._store as store:
                driver = self.driver = Driver(self._settings, store, self._audience, self._pulse)
                try:
                    if self._stopped:
                        self.stop()
                    yield
                finally:
                    try:
                        await driver.close()
                    finally:
                        await self._finish()
        finally:
            self.active = False
            self._pulse.notify()

    def stop(self) -> None:
        self._stopped = True
        if self.driver:
            self.driver.step_down(LossReason.STOPPED)

    def stand_back(self, seconds: float) -> None:
        if self.driver:
            self.driver.stand_back(seconds)

    @property
    def term(self) -> Term | None:
        term = self.driver.term if self.driver else None
        return term if term and term._leads else None

    @property
    def over(self) -> bool:
        return not self.active or bool(self.driver and self.driver.done.done())

    def why_over(self) -> Exception:
        return (self.driver and self.driver.crash) or LeadershipLost(LossReason.STOPPED)

    async def next_term(self) -> Term:
        while not (term := self.term):
            if self.over:
                await asyncio.sleep(0)  # Or a loop that retries on this error would never yield.
                raise self.why_over()
            await self._pulse.wait()
        return term

    async def first_term(self, timeout: float | None) -> Term:
        """`next_term` for `leader()`, which gives up on a lasting refusal or after `timeout`."""

        def decided() -> object:
            hopeless = self.driver and (
                self.driver.refusal or (timeout == 0 and self.driver.kept_waiting)
            )
            return self.term or self.over or hopeless

        with suppress(TimeoutError):
            async with asyncio.timeout(timeout or None):
                await self._pulse.until(decided)
        if self.term or self.over or not self.driver:
            return await self.next_term()
        if self.driver.refusal:
            raise self.driver.refusal
        report = self.driver.report()
        why = report.error or (f"{report.holder!r} leads" if report.holder else "it was not free")
        raise TimeoutError(f"did not get the Lease {report.name!r} within {timeout:g} s: {why}")

    async def resign(self) -> None:
        driver = self.driver
        if driver is None or (term := driver.term) is None:
            return
        driver.step_down(LossReason.RESIGNED)
        if not term._work.encloses_caller:
            await self._pulse.until(lambda: driver.term is not term)
            with suppress(TimeoutError):
                async with asyncio.timeout(RELEASE_BOUND):
                    await self._pulse.until(lambda: driver.settled or driver.term)

    def _audience(self) -> Sequence[Observer]:
        # In this order, whoever wakes on `leading` finds the jobs started.
        return (self.dispatcher, self, *self._observers)

    def began(self, term: Term) -> None:
        self._leading.set()

    def ended(self, term: Term, reason: LossReason) -> None:
        self._leading.clear()
        if self._settings.exit_on == "loss" and reason not in VOLUNTARY:
            self._fatal_loss = reason
            self.stop()
            self._tasks.spawn(self._finish())

    def _on_job_failure(self) -> None:
        if self.driver:
            self.driver.step_down(LossReason.JOB_FAILED)

    async def _finish(self) -> None:
        await self._pulse.until(lambda: self.over)
        try:
            await self.dispatcher.close()
        finally:
            if self._fatal_loss:
                why = EXPLANATIONS[self._fatal_loss]
                end_process("%s: ending the process (exit_on='loss'): %s", self._settings.name, why)
