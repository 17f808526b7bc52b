"""Runs a `Campaign` on asyncio: feeds it events, and carries out what it asks for.

Nothing here awaits between an event and its consequences. In particular the work is cancelled
straight from a loop timer, which depends on no request.
"""

import asyncio
import os
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf

from aioleader._aio import Notifier, Tasks, log, wait_uncancellable
from aioleader._core import messages as m
from aioleader._core.campaign import Campaign
from aioleader._core.errors import AioleaderError, BackendError, LossReason
from aioleader._core.record import Record
from aioleader._core.store import Conflict, Need, Store
from aioleader._runtime.clock import Clock
from aioleader._runtime.enforcer import Enforcer
from aioleader._runtime.narrator import Narrator
from aioleader._runtime.observer import Observer
from aioleader._runtime.report import Report
from aioleader._runtime.settings import Settings
from aioleader._runtime.term import Term


class Driver:
    """One run of one election. `pulse` fires after every step."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        observers: Callable[[], Sequence[Observer]],
        pulse: Notifier,
    ) -> None:
        self.term: Term | None = None  # From its beginning until its work has ended.
        self.refusal: BackendError | None = None
        self.crash: AioleaderError | None = None
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._settings, self._store = settings, store
        self._observers, self._pulse = observers, pulse
        self._pid = os.getpid()
        self._clock = Clock()
        self._tasks = Tasks()
        name, identity, timing = settings.name, settings.identity, settings.timing
        self._campaign = Campaign(identity, settings.address, timing, secrets.randbits(64))
        self._narrator = Narrator(name, identity, self._campaign)
        self._enforcer = Enforcer(
            name, timing.margin, exits=bool(settings.exit_on), on_overrun=self._on_overrun
        )
        self._events: deque[m.Event] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._report: Report | None = None
        self._announced: Record | None = None
        self._closer_cancelled = False
        self._narrator.joined(store.place)
        self._main = self._tasks.spawn(self._start())

    async def _start(self) -> None:
        try:
            await self._store.prepare()
            if not self.done.done():
                self._store.watch(self)
        except Exception as error:
            self._on_crash(error)
        self._feed(m.Tick())
        await asyncio.wait([self.done])

    async def close(self) -> None:
        """Stop the work, release, and end every task. A cancellation waits for all that."""
        closer = asyncio.current_task()
        self._closer_cancelled = bool(closer and closer.cancelling())
        self.step_down(LossReason.STOPPED)
        try:
            await wait_uncancellable(self.done)
        finally:
            self._enforcer.close()
            await self._tasks.close()

    # What the election asks.

    def step_down(self, reason: LossReason) -> None:
        self._feed(m.StepDown(reason))

    def stand_back(self, seconds: float) -> None:
        self._feed(m.StandBack(seconds))

    @property
    def settled(self) -> bool:
        return self.done.done() or self._campaign.settled

    @property
    def kept_waiting(self) -> bool:
        """Whether the Lease is known not to be had at once."""
        campaign = self._campaign
        held = bool(campaign.view.sightings) and campaign.acquire_at > self._clock.now()
        return held or campaign.error is not None

    def report(self) -> Report:
        term, record = self.term, self._campaign.trusted_record
        lapsed = term and self._campaign.holding and not term.valid
        if lapsed or self.crash or self.done.done():
            record = None
        return Report(
            name=self._settings.name,
            identity=self._settings.identity,
            is_leader=bool(term and term._leads),
            holder=(record and record.spec.holder) or None,
            address=record.address if record else None,
            error=self._campaign.error,
            healthy=not self.crash and not (term and term._overruns),
        )

    # Sources of events.

    def saw(self, record: Record | None, version: int) -> None:
        self._feed(m.Watched(record, version))

    def watching(self, live: bool) -> None:
        self._feed(m.Watching(live))

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, inf
        self._feed(m.Tick())

    def _on_work(self) -> None:
        self._enforcer.work_changed()
        if self.term and self.term._reason and not self.term._work.running:
            self._feed(m.Tick())

    def _on_overrun(self) -> None:
        for observer in self._observers():
            observer.overran()
        self._feed(m.Tick())

    async def _request(self, request: m.Read | m.Write) -> None:
        timeout, fresh = self._settings.timing.renew_deadline, request.fresh
        need = Need(
            request.purpose, request.useful_for, lambda waits: self._feed(m.Queued(request, waits))
        )
        result: Record | Conflict | BackendError | None
        try:
            if isinstance(request, m.Write):
                result = await self._store.write(
                    request.record, timeout=timeout, fresh=fresh, need=need
                )
            else:
                result = await self._store.read(timeout=timeout, fresh=fresh, need=need)
        except BackendError as error:
            result = error.with_traceback(None)
        except Exception as error:
            log.exception("%s: a request met an unexpected error", self._settings.name)
            result = BackendError(f"unexpected {type(error).__name__}; see the log")
        self._feed(m.Answered(request, result))

    # The step.

    def _feed(self, event: m.Event) -> None:
        if os.getpid() != self._pid and not self.done.done():
            self.done.set_result(None)  # A forked child that unwinds must not release for us.
        if self.done.done():
            return
        self._events.append(event)
        if len(self._events) > 1:
            return  # This call comes from within a step, whose loop below picks the event up.
        while self._events:
            try:
                self._step(self._events[0])
            except Exception as error:
                self._on_crash(error)
            except BaseException as error:  # From a signal handler, such as KeyboardInterrupt.
                self._events.clear()
                self._on_crash(error)
                raise
            self._events.popleft()
        self._pulse.notify()

    def _step(self, event: m.Event) -> None:
        if self.term and self.term._over and self._campaign.holding:
            self._advance(m.StepDown(LossReason.DEADLINE))  # A thread saw it run out first.
        self._advance(event)
        if self.term and self.term._reason and not self.term._work.running:
            self._retire(self.term)
            self._advance(m.WorkEnded())
        if self._announced and self._campaign.settled:
            self._announce(None)
        if not self.done.done() and (self._campaign.finished or (self.crash and not self.term)):
            self.done.set_result(None)
            self._narrator.left()
        self._set_timer(inf if self.crash or self.done.done() else self._campaign.wake_at)
        if (report := self.report()) != self._report:
            self._report = report
            for observer in self._observers():
                observer.changed(report)

    def _advance(self, event: m.Event) -> None:
        if self.crash or self._campaign.finished:
            return
        now = self._clock.instant()
        for action in self._campaign.step(event, now):
            self._perform(action)
        self._narrator.follow(now.time)

    def _perform(self, action: m.Action) -> None:
        match action:
            case m.Read() | m.Write():
                self._tasks.spawn(self._request(action))
            case m.RenewalFailed(error):
                for observer in self._observers():
                    observer.renewal_failed(error)
            case m.Extend():
                self._extend(action)
            case m.Begin():
                self._begin(action)
            case m.End(reason, lost):
                self._end(reason, lost=lost)
            case m.Rewatch():
                self._store.rewatch(silent_for=self._settings.timing.retry_period)
            case m.Refused(error):
                self.refusal = error
                self._narrator.refused(error)

    def _set_timer(self, when: float) -> None:
        if when != self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = when
            self._timer = None if when == inf else self._clock.call_at(when, self._on_timer)

    # The life of a term.

    def _begin(self, begin: m.Begin) -> None:
        term = self.term = Term(
            begin.token, begin.deadline, begin.expiry, self._clock, self._on_work
        )
        self._enforcer.follow(term)
        for observer in self._observers():
            observer.began(term)
        self._narrator.began(term)
        self._announce(self._campaign.view.record)

    def _extend(self, extend: m.Extend) -> None:
        if self.term:
            self.term._deadline, self.term._expiry = extend.deadline, extend.expiry
        self._enforcer.update()
        self._narrator.renewed(extend.latency)
        for observer in self._observers():
            observer.renewed(extend.latency)

    def _end(self, reason: LossReason, *, lost: bool) -> None:
        term = self.term
        if term is None:
            return
        first, term._reason = term._reason is None, term._reason or reason
        if lost:
            term._over = True
            self._enforcer.press()
        # When a loop shuts down it cancels every task, ours and the work's. A second cancel
        # would cut the work's cleanup short. So it would for a block that a task group has
        # cancelled together with the election.
        if lost or not self._main.cancelling():
            term._work.cancel(spare_unwinding=self._closer_cancelled and not lost)
        self._narrator.ended(reason, lost=lost)
        if first:
            for observer in self._observers():
                observer.ended(term, reason)

    def _retire(self, term: Term) -> None:
        term._over, self.term = True, None
        self._enforcer.follow(None)

    def _announce(self, leading_on: Record | None) -> None:
        """An end is announced only after the release, to keep it off the path of the handover."""
        if self._announced:
            self._store.record_event(self._announced, self._settings.identity, leading=False)
        if leading_on:
            self._store.record_event(leading_on, self._settings.identity, leading=True)
        self._announced = leading_on

    def _on_crash(self, error: BaseException) -> None:
        """In doubt, stop leading. The state cannot be trusted, so the Lease is left to expire."""
        log.error("%s: the election crashed", self._settings.name, exc_info=error)
        if not self.crash:
            self.crash = AioleaderError(
                f"the election for {self._settings.name} crashed: {error!r}"
            )
            self.crash.__cause__ = error
            with suppress(Exception):  # The work is cancelled before anything that could raise.
                self._end(LossReason.INTERNAL_ERROR, lost=True)
            self._feed(m.Tick())
