"""What `leader()` does: run a candidate for a single term."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING

from aioleader._core.errors import UsageError
from aioleader._log import log
from aioleader._runtime.process.signals import enclosing_work_answers, exit_on_sigterm
from aioleader._runtime.terms.term import Term, term_of
from aioleader._runtime.work.tree import descendants

if TYPE_CHECKING:
    from aioleader._core.election import ElectionMachine
    from aioleader._election.candidate import Candidate
    from aioleader._runtime.driver import Driver
    from aioleader._runtime.terms.state import TermState
    from aioleader._runtime.work.pieces import Scope

LEFTOVERS_NAMED = 10

_entered: set[Hashable] = set()
"""The task and the Lease's location of each `leader()` that is waiting or leading."""
_standing_back: dict[Hashable, float] = {}
"""Until when, by the Lease's location and the option `identity`."""


@asynccontextmanager
async def one_term(candidate: Candidate, timeout: float | None) -> AsyncIterator[Term]:
    # As a lock inside other work, it leaves the signal to that work, whose run may then finish.
    wanted = candidate.options.handle_sigterm and not enclosing_work_answers()
    async with exit_on_sigterm(candidate.stop, wanted=wanted):
        with ExitStack() as after_release:
            async with candidate.open() as driver:
                after_release.enter_context(_refuse_nesting(driver))
                after_release.enter_context(_inherit_stand_back(driver))
                term = await _wait_for_term(candidate, driver, timeout)
                with term.work.block() as scope:
                    try:
                        yield term_of(term)
                    finally:
                        if term.leads:
                            _warn_of_leftovers(candidate.options.name, scope)
                        # While the block still counts as work, so that no second term begins.
                        candidate.stop()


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


@contextmanager
def _refuse_nesting(driver: Driver[ElectionMachine]) -> Iterator[None]:
    entry = (asyncio.current_task(), driver.store.location, driver.options.name)
    if entry in _entered:
        raise UsageError(
            f"leader({driver.options.name!r}) inside itself would wait for ever: pass the outer "
            "term down, or use one Election and its lead(), whose blocks share a term"
        )
    _entered.add(entry)
    try:
        yield
    finally:
        _entered.remove(entry)


@contextmanager
def _inherit_stand_back(driver: Driver[ElectionMachine]) -> Iterator[None]:
    """Each `leader()` is a new candidate. In a loop, it would take back what the last resigned."""
    key = (driver.store.location, driver.options.name, driver.options.identity)
    inherited = _standing_back.get(key)
    if inherited:
        from aioleader._core.messages import StandBack

        driver.feed_when_ready(StandBack(inherited - driver.clock.now()))
    try:
        yield
    finally:
        now = driver.clock.now()
        campaign = driver.machine.campaign
        if (inherited and campaign.view.observations) or campaign.stand_back_until > now:
            _standing_back[key] = campaign.stand_back_until
        for each, until in list(_standing_back.items()):
            if until <= now:
                _standing_back.pop(each, None)


async def _wait_for_term(
    candidate: Candidate, driver: Driver[ElectionMachine], timeout: float | None
) -> TermState:
    def is_decided() -> object:
        campaign, eligibility = driver.machine.campaign, candidate.features.eligibility
        must_wait = campaign.view.observations and campaign.available_at > driver.clock.now()
        is_ineligible = eligibility and eligibility.answer is False
        attempt_failed = timeout == 0 and (must_wait or is_ineligible or campaign.error)
        return candidate.term or candidate.finished or candidate.refusal or attempt_failed

    with suppress(TimeoutError):
        async with asyncio.timeout(timeout or None):
            await candidate.changed.until(is_decided)
    if candidate.term or candidate.finished or candidate.refusal:
        return await candidate.next_term(give_up_if_refused=True)
    why = driver.error or _why_not_free(driver)
    if candidate.features.eligibility and not candidate.features.eligibility.answer:
        why = f"this replica is not eligible: {candidate.features.eligibility.why_not}"
    raise TimeoutError(f"did not get the Lease {driver.options.name!r} within {timeout:g} s: {why}")


def _why_not_free(driver: Driver[ElectionMachine]) -> str:
    view, now = driver.machine.campaign.view, driver.clock.now()
    holder = view.record and view.record.spec.holder
    if not view.observations:
        return "the backend had not answered yet"
    if view.free_at <= now:
        if driver.machine.campaign.stand_back_until > now:
            return "this process stands back after a resignation"
        waits_its_turn = (
            driver.machine.campaign.acquire_at > now >= driver.machine.campaign.available_at
        )
        return "this replica's rank made it wait longer" if waits_its_turn else "it was not free"
    needed = f"only an acquire_timeout above {view.free_at - view.changed_at:.0f} s outlasts"
    if not holder:
        return f"it was deleted or emptied without a release, and {needed} its last holder"
    if now - view.changed_at >= view.duration / 2:
        return f"{holder!r} holds it but is not renewing, and {needed} a holder that has crashed"
    if view.changed_at > view.first_seen_at:
        return f"{holder!r} leads"
    return f"{holder!r} leads, unless it has crashed: {needed} such a holder"
