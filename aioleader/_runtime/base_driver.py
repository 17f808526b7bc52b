"""Runs a state machine on asyncio: turns replies, watch events and one timer into its events, and
sends its requests.

Nothing here awaits between an event and its consequences. In particular the work is cancelled
straight from a loop timer, which depends on no request.
"""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from math import inf

from aioleader._aio import Tasks, log, wait_uncancellable
from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError, LossReason
from aioleader._core.lease.interference import Interference
from aioleader._core.record import Record
from aioleader._core.runner import Machine, Runner
from aioleader._core.store import Conflict, Listing, Need, Purpose, Store
from aioleader._core.timing import Instant
from aioleader._runtime.clock import Clock
from aioleader._runtime.observers import Observer
from aioleader._runtime.options import Options
from aioleader._runtime.terms.table import TermManager
from aioleader.backends._process_hooks import ProcessHooks

Result = Record | Listing | Conflict | None


class BaseDriver(ABC):
    """The runtime's `Host` (see `_core/runner.py`), for one run of an election or of shards."""

    _crash_message: str

    def __init__(
        self,
        options: Options,
        identity: str,
        machine: Machine,
        clock: Clock,
        observers: Sequence[Observer],
        hooks: ProcessHooks,
    ) -> None:
        self.options, self.identity, self.clock = options, identity, clock
        self.machine = machine
        self.interference = Interference(options.timing)
        self._observers, self._hooks = observers, hooks
        self.terms = self._make_terms()
        self._until_ready: list[m.Event] | None = []
        self.loop_turn = 0.0
        """How long the last request had to wait for the event loop."""
        self.crash: AioleaderError | None = None
        """Set by a bug of ours. The machine gets no more events, and the work is cancelled."""
        self.killed = False
        """As `crash`, but by `FakeCluster.kill`, and in silence."""
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stopped = False
        self._last_purpose: Purpose | None = None
        self._runner = Runner(self.machine, self, self.terms)
        self._pid = os.getpid()
        self._events: list[m.Event] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._tasks = Tasks()
        self._main = self._tasks.spawn(self._start())

    @abstractmethod
    def _make_terms(self) -> TermManager: ...

    @abstractmethod
    async def _prepare_and_watch(self) -> None: ...

    @abstractmethod
    async def _perform(self, request: m.Request, need: Need) -> Result:
        """Raises `BackendError`."""

    @abstractmethod
    def rewatch(self, silent_for: float) -> None: ...

    @property
    def is_live(self) -> bool:
        """Whether the machine still gets events, so that what it knows is current."""
        return not (self.crash or self.killed or self.done.done())

    @property
    def interference_error(self) -> BackendError | None:
        """What keeps this replica's writes from having their effect, though none of them fails."""
        return self.interference.error(self.clock.now())

    def loop_is_closing(self) -> bool:
        return bool(self._main.cancelling())

    async def _start(self) -> None:
        try:
            await self._prepare_and_watch()
        except Exception as error:
            self._on_crash(error)
        held, self._until_ready = self._until_ready, None
        for event in held or [m.Tick()]:
            self.feed(event)
        await asyncio.wait([self.done])  # This task stays, to show when the loop cancels all.

    async def close(self) -> None:
        """Stop the work, release, and end every task. A cancellation waits for all that."""
        closer = asyncio.current_task()
        self.terms.stopped_by_cancel = bool(closer and closer.cancelling())
        self.step_down(LossReason.STOPPED)
        try:
            await wait_uncancellable(self.done)
        finally:
            self.terms.close()
            await self._tasks.close(self._grace_for_requests())

    def _grace_for_requests(self) -> float:
        return 0

    def kill(self) -> None:
        """Play dead, for `FakeCluster`: end the work, and do nothing more until stopped."""
        self.killed = True
        self.set_timer(inf)
        if term := self.terms.term:
            self.terms.end(m.End(LossReason.DEADLINE, lost=True))
            term.work.cut_cleanup_short()
        self.feed(m.Tick())

    # Events.

    def step_down(self, reason: LossReason) -> None:
        self.feed(m.StepDown(reason))

    def watching(self, live: bool) -> None:
        self.feed(m.Watching(live))

    def feed_when_ready(self, event: m.Event) -> None:
        """The first event sets the machine going, and the slow part of opening the store would
        then pass for a server that does not answer."""
        if self._until_ready is None:
            self.feed(event)
        else:
            self._until_ready.append(event)

    def feed(self, event: m.Event) -> None:
        self._hooks.deliver(event, self._handle)

    def _handle(self, event: m.Event) -> None:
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
            del self._events[0]

    def _step(self, event: m.Event) -> None:
        if self.done.done():
            return
        if isinstance(event, m.StepDown) and event.reason is LossReason.STOPPED:
            self._stopped = True
        if not (self.crash or self.killed):
            self._runner.step(event)
        elif not self.terms.work_runs:
            self.terms.retire()
        gives_up = self.crash or (self.killed and self._stopped)
        if self.machine.finished or (gives_up and not self.terms.term):
            self.done.set_result(None)
        elif isinstance(event, m.Queued | m.Leaving):
            return  # Under load these are many. Whatever they set off, the next step shows.
        for observer in self._observers:
            observer.stepped()

    def _on_crash(self, error: BaseException) -> None:
        """In doubt, stop leading. The state cannot be trusted, so the Lease is left to expire."""
        name = self.options.name
        log.error("%s: %s", name, self._crash_message, exc_info=error)
        if not self.crash:
            self.crash = AioleaderError(f"{name}: {self._crash_message}: {error!r}")
            self.crash.__cause__ = error
            with suppress(Exception):  # The work is cancelled before anything that could raise.
                self.terms.end(m.End(LossReason.INTERNAL_ERROR, lost=True))
            self.set_timer(inf)
            self.feed(m.Tick())

    # What the machine asks for.

    def now(self) -> Instant:
        return self.clock.instant()

    def set_timer(self, when: float) -> None:
        if when != self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = when
            self._timer = None if when == inf else self.clock.call_at(when, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, inf
        self.feed(m.Tick())

    def send(self, request: m.Request) -> None:
        self._last_purpose = request.purpose
        if isinstance(request, m.Write):
            self.interference.on_sent(request)
        self._tasks.spawn(self._request(request, asked_at=self.clock.now()))

    async def _request(self, request: m.Request, asked_at: float) -> None:
        self.loop_turn = self.clock.now() - asked_at
        need = Need(
            request.purpose,
            request.useful_for - self.loop_turn,
            on_queue=lambda waits: self.feed(m.Queued(request, waits)),
            on_leaving=lambda: self.feed(m.Leaving(request)),
        )
        result: Result | BackendError
        try:
            result = await self._perform(request, need)
        except BackendError as error:
            result = error.with_traceback(None)
        except Exception as error:
            log.exception("%s: a request met an unexpected error", self.options.name)
            result = BackendError(f"unexpected {type(error).__name__}; see the log")
        known, now = self.interference_error, self.clock.now()
        is_void = isinstance(request, m.Write) and self.interference.on_answered(
            request, result, now
        )
        if (found := self.interference_error) and found.refused and found is not known:
            self.notify(m.Refused(found))
        self.feed(m.Answered(request, result))
        if is_void:  # Or a member of some shards would go on to create every seat, at full speed.
            self.feed(m.BackOff(self.options.timing.lease_duration))

    async def _read_or_write(
        self, store: Store, name: str, request: m.Request, need: Need
    ) -> Result:
        timeout, fresh = self.options.timing.renew_deadline, request.fresh
        if isinstance(request, m.Write):
            return await store.write(name, request.record, timeout=timeout, fresh=fresh, need=need)
        return await store.read(name, timeout=timeout, fresh=fresh, need=need)

    def notify(self, notice: m.Notice) -> None:
        for observer in self._observers:
            match notice:
                case m.RenewalFailed(error):
                    observer.renewal_failed(error)
                case m.Refused(error):
                    observer.refused(error)
                case m.SavesLost():
                    observer.saves_lost(notice)
                case m.SavesRestored():
                    observer.saves_restored(notice)
                case m.InviteAnswered():
                    observer.invite_answered(notice)
