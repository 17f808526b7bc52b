"""An election as the library sees it. `Election` is its public face, and `candidate_of` the way
from there to here, for components and the command line."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack, nullcontext, suppress
from typing import TYPE_CHECKING

import attrs

from aioleader._aio import ReusableEvent
from aioleader._core.errors import BackendError, LossReason, UsageError
from aioleader._core.preference import is_named
from aioleader._core.timing import RELEASE_BOUND
from aioleader._features.listeners import ListenerCalls, Listeners
from aioleader._features.reports import Report
from aioleader._pod import pod_name
from aioleader._runtime.clock import Clock
from aioleader._runtime.participant import Participant
from aioleader.backends._base import Provider

if TYPE_CHECKING:
    from aioleader._core.messages import Invite, InviteAnswered
    from aioleader._core.record import Record
    from aioleader._features.eligibility import Eligibility
    from aioleader._runtime.driver import Driver
    from aioleader._runtime.options import Options
    from aioleader._runtime.terms.state import TermState
    from aioleader.backends import Backend


class Candidate(Participant["Driver"]):
    def __init__(self, options: Options) -> None:
        self.listeners = Listeners()
        self.leading = ReusableEvent()
        self._terminating = False
        super().__init__(options)

    def _reset(self, backend: Backend | None = None) -> None:
        super()._reset(backend)
        self.refusal: BackendError | None = None
        self.eligibility: Eligibility | None = None
        """`None` without a check."""
        self._outcomes: dict[Invite, InviteAnswered | None] = {}  # Of calls of `resign(to=)`.
        self._calls = ListenerCalls(self.options.name, self.listeners, self.jobs)
        self._observers.insert(0, self._calls)

    @property
    def term(self) -> TermState | None:
        """The term, while this candidate leads."""
        term = self.driver.terms.term if self.driver else None
        return term if term and term.leads else None

    def report(self) -> Report:
        driver = self.driver
        if driver is None:
            return Report(
                name=self.options.name,
                identity=self.identity,
                jobs=self.jobs.reports(),
                eligible=None if self.options.eligible else True,
            )
        term, record = driver.terms.term, self._trusted_record()
        now = driver.clock.instant()
        is_renewing = now.time < driver.campaign.address_trusted_until(now)
        return Report(
            name=self.options.name,
            identity=driver.identity,
            is_leader=bool(term and term.leads),
            holder=(record and record.spec.holder) or None,
            address=record.address if record and is_renewing else None,
            error=driver.campaign.error or driver.interference_error,
            healthy=not driver.crash and not (term and term.overruns),
            jobs=self.jobs.reports(),
            holder_rank=record.holders_rank if record else None,
            eligible=self.eligibility.answer if self.eligibility else True,
        )

    def _trusted_record(self) -> Record | None:
        driver = self.driver
        if driver is None or not driver.is_live:
            return None
        term = driver.terms.term
        lapsed = term and driver.campaign.holding and not term.valid  # The driver has yet to see.
        return None if lapsed else driver.campaign.trusted_record

    # Running.

    def _already_running(self) -> UsageError:
        return UsageError(
            f"the election {self.options.name!r} is already running: use election.lead() to "
            "share its terms, or make another Election for a second candidate"
        )

    async def _start_driver(self, provider: Provider, stack: AsyncExitStack) -> Driver:
        # With the state machine, these would add half again to the time of `import aioleader`.
        from aioleader._election.log import ElectionLog
        from aioleader._features.events import EventRecorder
        from aioleader._runtime.driver import Driver
        from aioleader._runtime.memory import recall, remember

        options, identity = self._options_on(provider), self.identity
        preference = attrs.evolve(options.preference, pod=pod_name())
        if provider.sole_holder:  # There is no better rank to wait for.
            preference = attrs.evolve(preference, rank=None, preempt_after=None)
        options = attrs.evolve(options, preference=preference)
        store = await stack.enter_async_context(provider.open(options.namespace, identity))
        await store.check(options.name)
        hooks = await self._open_process(provider, store, stack)
        clock = Clock(provider.wall_clock)
        key = (store.location, options.name, options.identity)
        driver = Driver(options, identity, store, clock, self._observers, hooks, recall(key))
        if not provider.sole_holder:  # There, each run has a new Lease of its own.
            stack.callback(lambda: remember(key, driver.memory_to_keep()))
        self._observers += [ElectionLog(driver), EventRecorder(driver)]
        if self._terminating:
            driver.note_terminating()
        if options.eligible:
            from aioleader._features.eligibility import Eligibility

            period = self.options.timing.retry_period  # As given: on standalone it is endless.
            self.eligibility = Eligibility(driver, options.eligible, period, self.jobs.context)
            stack.push_async_callback(self.eligibility.aclose)
        return driver

    async def _after_run(self) -> None:
        await self._calls.close()

    async def next_term(self, *, give_up_if_refused: bool = False) -> TermState:
        while not (term := self.term):
            if self.finished:
                await asyncio.sleep(0)  # Or a loop that retries on this error would never yield.
                raise self.why_finished()
            if give_up_if_refused and self.refusal:
                raise self.refusal
            ending = self.driver.terms.term if self.driver else None
            if ending and ending.work.uninterrupted_blocks.cover_caller:
                # The stop waits for the caller, and so does the next term.
                return ending if ending.valid else await ending.refuse()
            await self.changed.wait()
        return term

    def note_terminating(self) -> None:
        """This pod is being deleted. That holds for later runs too."""
        is_news, self._terminating = not self._terminating, True
        if is_news and self.driver:
            self.driver.note_terminating()

    async def resign(self, to: str | None = None) -> None:
        driver = self.driver
        if driver is None or (term := driver.terms.term) is None:
            return
        if to is None:
            self.step_down(LossReason.RESIGNED)
        elif is_named(to, driver.identity, driver.options.preference.pod):
            return
        else:
            await self._invite(driver, term, to)
        if term.work.encloses_caller:
            return  # The release waits for the caller.
        await self.changed.until(lambda: driver.terms.term is not term)
        with suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_BOUND):
                await self.changed.until(
                    lambda: driver.campaign.holds_nothing or driver.terms.term or driver.done.done()
                )

    async def _invite(self, driver: Driver, term: TermState, to: str) -> None:
        """Returns once `term` is ending."""
        from aioleader._core.messages import Invite

        # The acceptance cancels leader work. That cancel waits until this call has returned.
        is_work = term.work.encloses_caller and term.leads
        async with term.work.uninterrupted(ends_in_cancel=False) if is_work else nullcontext():
            await self.changed.until(lambda: not (term.leads and driver.campaign.is_inviting))
            if term.reason:
                return
            invite, outcomes = Invite(to), self._outcomes
            outcomes[invite] = None
            try:
                driver.feed(invite)
                await self.changed.until(lambda: outcomes[invite] or term.reason)
            finally:
                outcome = outcomes.pop(invite)
        if outcome and outcome.error:
            raise outcome.error

    # As an observer of its own driver.

    def invite_answered(self, settled: InviteAnswered) -> None:
        if settled.invite in self._outcomes:  # Else its caller was cancelled.
            self._outcomes[settled.invite] = settled

    def began(self, term: TermState) -> None:
        self.leading.set()

    def ended(self, term: TermState, reason: LossReason) -> None:
        self.leading.clear()

    def refused(self, error: BackendError) -> None:
        self.refusal = error

    def stepped(self) -> None:
        super().stepped()
        shown = self.driver.campaign.view.record if self.driver else None
        if shown and shown.spec.holder != self._calls.last_holder and self._trusted_record():
            self._calls.note_holder(shown.spec.holder)
