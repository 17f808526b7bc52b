"""An election as the library sees it. Users get an `Election`, and `candidate_of` leads from there
to here, for components and the command line."""

from __future__ import annotations

import asyncio
import os
from contextlib import AsyncExitStack, nullcontext, suppress
from types import NoneType
from typing import TYPE_CHECKING, Any

from aioleader._aio import ReusableEvent
from aioleader._core.errors import BackendError, LossReason, UsageError
from aioleader._core.preference import is_named
from aioleader._core.timing import RELEASE_BOUND
from aioleader._features.listeners import ListenerCalls, Listeners
from aioleader._features.reports import Report
from aioleader._features.standard import Features
from aioleader._runtime.participant import Participant

if TYPE_CHECKING:
    from aioleader._core.election import ElectionMachine
    from aioleader._core.lease.campaign import Campaign
    from aioleader._core.messages import Invite, InviteAnswered
    from aioleader._core.record import Record
    from aioleader._runtime.driver import Driver
    from aioleader._runtime.memory import Memory
    from aioleader._runtime.options import Options
    from aioleader._runtime.terms.state import TermState


class Candidate(Participant["ElectionMachine"]):
    def __init__(self, options: Options) -> None:
        super().__init__(options, options.name)
        self.features = Features(self, NoneType, events=("became leader", "stopped leading"))
        self.jobs = self.features.jobs
        self.listeners = Listeners()
        self.leading = ReusableEvent(on_seen_clear=self.note_seen_stop)
        self.refusal: BackendError | None = None
        """Set once the backend has refused our requests for a whole `renew_deadline`."""
        self._quiet = False  # Whether the log's routine lines are at DEBUG.
        self._terminating = False
        self._listener_calls: ListenerCalls | None = None
        # The offer of each waiting `resign(to=)` call, and its answer once there is one.
        self._invitations: dict[Invite, InviteAnswered | None] = {}

    @property
    def term(self) -> TermState | None:
        """The term, while this candidate leads."""
        term = self.driver.terms.term if self.driver else None
        return term if term and term.leads else None

    def note_seen_stop(self) -> None:
        """The user's code has just found that we do not lead. A scheduled run that loops `while
        election.is_leader:` is about to return half done, and must not be recorded as finished."""
        if self.driver and (ending := self.driver.terms.term):
            ending.note_seen_stop(from_any_thread=False)

    def report(self) -> Report:
        common, driver, record = self.features.common_report(), self.driver, self._trusted_record()
        if driver is None or record is None:
            return Report(**common, is_leader=self.term is not None)
        now = driver.clock.instant()
        is_renewing = now.time < driver.machine.campaign.address_trusted_until(now)
        return Report(
            **common,
            is_leader=self.term is not None,
            holder=record.spec.holder or None,
            address=record.address if is_renewing else None,
            holder_rank=record.holders_rank,
        )

    def _trusted_record(self) -> Record | None:
        """The Lease as we last saw it, unless that may no longer say who leads."""
        driver = self.driver
        if driver is None or not driver.is_live:
            return None
        # After a blocked loop, our deadline may have passed before the state machine has noticed.
        term, campaign = driver.terms.term, driver.machine.campaign
        return None if term and campaign.holding and not term.valid else campaign.trusted_record

    def _holder(self) -> str | None:
        record = self._trusted_record() if self.listeners.new_leader else None
        return record.spec.holder if record else None

    # Running.

    def _already_running(self) -> UsageError:
        return UsageError(
            f"the election {self.options.name!r} is already running: use election.lead() to "
            "share its terms, or make another Election for a second candidate"
        )

    def _make_machine(self, options: Options, memory: Memory) -> ElectionMachine:
        # The state machine loads only now, to keep `import aioleader` fast.
        from aioleader._core.election import ElectionMachine

        return ElectionMachine(options.name, self._make_campaign(options, memory))

    def _make_campaign(self, options: Options, memory: Memory, **more: Any) -> Campaign:
        from aioleader._core.lease.campaign import Campaign

        address, timing, seed = options.address, options.timing, int.from_bytes(os.urandom(8))
        return Campaign(
            self.identity, address, timing, seed, None, options.preference, memory.copy, **more
        )

    def run_began(self, driver: Driver[ElectionMachine], stack: AsyncExitStack) -> None:
        from aioleader._election.log import ElectionLog

        @stack.callback
        def remember_saved_data() -> None:
            driver.memory.copy = driver.machine.campaign.copy_to_remember()

        self.refusal = None
        self._listener_calls = ListenerCalls(self.listeners, self.jobs, self._holder)
        driver.observers.insert(0, self._listener_calls)  # Listeners are called before jobs start.
        driver.observers.append(ElectionLog(driver, self.features.eligibility, quiet=self._quiet))
        if self._terminating:
            self.note_terminating()

    async def _after_run(self) -> None:
        if self._listener_calls:
            await self._listener_calls.close()

    async def next_term(self, *, give_up_if_refused: bool = False) -> TermState:
        """Wait until this candidate leads."""
        while not (term := self.term):
            if self.finished:
                # Yield first, or a loop that retries on this error would block the event loop.
                await asyncio.sleep(0)
                raise self.why_finished()
            if give_up_if_refused and self.refusal:
                raise self.refusal
            ending = self.driver.terms.term if self.driver else None
            if ending and ending.work.uninterrupted_blocks.cover_caller:
                # The caller is inside `uninterrupted()` of a term that is ending. That term waits
                # for the caller, so waiting for the next one here would be a deadlock.
                return ending if ending.valid else await ending.refuse()
            await self.changed.wait()
        return term

    def note_terminating(self) -> None:
        """This pod is being deleted, so do not seek the Lease, now or after rejoining."""
        from aioleader._core.messages import Terminating

        self._terminating = True
        if self.driver:
            self.driver.feed_when_ready(Terminating())

    async def hand_over(self) -> None:
        from aioleader._core.messages import Draining

        await self.changed.until(lambda: self.driver and not self.finished)
        if self.driver:
            # Followers write nothing, so only an invitation can show whether there is one.
            self.driver.feed_when_ready(Draining(has_successor=False))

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
            return  # The release waits for the caller, so the caller must not wait for the release.
        await self.changed.until(lambda: driver.terms.term is not term)
        campaign = driver.machine.campaign
        with suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_BOUND):
                await self.changed.until(
                    lambda: campaign.holds_nothing or driver.terms.term or driver.done.done()
                )

    async def _invite(self, driver: Driver[ElectionMachine], term: TermState, to: str) -> None:
        """Ask the replica `to` to take over. Returns once `term` is ending, and raises if that
        replica does not accept."""
        from aioleader._core.messages import Invite

        # The acceptance cancels all leader work. If the caller is such work, its cancel is held
        # back until this call has returned.
        is_work, campaign = term.work.encloses_caller and term.leads, driver.machine.campaign
        async with term.work.uninterrupted(ends_in_cancel=False) if is_work else nullcontext():
            await self.changed.until(lambda: not (term.leads and campaign.is_inviting))
            if term.reason:
                return
            invite, answers = Invite(to), self._invitations
            answers[invite] = None
            try:
                driver.feed(invite)
                await self.changed.until(lambda: answers[invite] or term.reason)
            finally:
                answer = answers.pop(invite)
        if answer and answer.error:
            raise answer.error

    # `Observer` hooks, through which the candidate hears of its own election.

    def noticed(self, notice: object) -> None:
        from aioleader._core.messages import InviteAnswered

        # The invitation is missing here if the task that called `resign` has been cancelled.
        if isinstance(notice, InviteAnswered) and notice.invite in self._invitations:
            self._invitations[notice.invite] = notice

    def began(self, term: TermState) -> None:
        self.leading.set()

    def ended(self, term: TermState, reason: LossReason) -> None:
        self.leading.clear()

    def refused(self, error: BackendError) -> None:
        self.refusal = error
