"""Runs a state machine on asyncio. It turns replies, watch events and one timer into the machine's
events, and sends the machine's requests to the backend.

Nothing here awaits between an event and its consequences. In particular, the work is cancelled
straight from a timer of the event loop, so no hung request can delay that.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Generic, Protocol, TypeVar

from aioleader._aio import Tasks, wait_uncancellable
from aioleader._core import messages as m
from aioleader._core.errors import AioleaderError, BackendError, LossReason
from aioleader._core.lease.campaign import Campaign
from aioleader._core.lease.interference import Interference
from aioleader._core.proofs import Proofs
from aioleader._core.record import Record
from aioleader._core.runner import Machine, Runner
from aioleader._core.saved import Saved, Section
from aioleader._core.store import Conflict, Listing, NameFilter, Need, OpenWatch, Purpose, Store
from aioleader._core.timing import Instant
from aioleader._log import log
from aioleader._runtime.clock import Clock
from aioleader._runtime.memory import Memory
from aioleader._runtime.observers import Observer
from aioleader._runtime.options import Options
from aioleader._runtime.terms.table import TermTable
from aioleader._runtime.work.context import caller_is_out_of_time
from aioleader._runtime.work.scope import Work
from aioleader.backends._wall_clock import WallClock

REPLY_GRACE = 0.2
"""How many seconds to wait for the reply to a release that the watch has already confirmed.
Cancelling the request would close its connection, so the next request would need a new one."""


class DrivenMachine(Machine, Protocol):
    """What the driver and the features need of a machine, beyond what the `Runner` does."""

    @property
    def campaign(self) -> Campaign | None:
        """The campaign for the Lease that this replica holds or wants, or `None` if unknown."""

    @property
    def lease_name(self) -> str | None:
        """The name of the Lease that this replica holds or wants, or `None` if unknown."""

    @property
    def watched(self) -> NameFilter | None:
        """The Leases whose changes the machine has to see, or `None` until it needs a watch."""

    @property
    def error(self) -> BackendError | None:
        """The latest failure, for as long as requests keep failing."""

    def saved(self, unit: m.Unit, section: Section) -> Saved: ...


M = TypeVar("M", bound=DrivenMachine)


class Driver(Generic[M]):
    """Drives `machine` for one run of an election or of shards. It is the `Runner`'s `Host`."""

    make_work: Callable[..., Work] = Work

    def __init__(
        self,
        options: Options,
        identity: str,
        machine: M,
        store: Store,
        proofs: Proofs | None,
        wall_clock: WallClock,
        memory: Memory,
        observers: Sequence[Observer],
    ) -> None:
        self.options, self.identity, self.machine = options, identity, machine
        self.store, self.proofs, self.memory = store, proofs, memory
        self.clock = Clock(wall_clock)
        self.observers = list(observers)
        self.interference = Interference(options.timing)
        name = f"{store.namespace}/{options.name}"
        self.terms = TermTable(
            name, options, self.clock, machine.saved, self.feed, self.observers, self.make_work
        )
        self.loop_delay = 0.0
        """How long the task of the last backend request had to wait for the event loop to start
        it."""
        self.halted = False
        """True after `halt`, as on a crash: the state machine gets no more events."""
        self.crash: AioleaderError | None = None
        """The bug in aioleader that halted this driver, if any."""
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._runner = Runner(machine, self, self.terms)
        self._watch: OpenWatch | None = None
        # Events that wait for the backend to be ready. `None` once it is.
        self._early_events: list[m.Event] | None = []
        # The state machine's queue of events. The first is being handled.
        self._events: list[m.Event] = []
        self._last_purpose: Purpose | None = None
        self._pid = os.getpid()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._tasks = Tasks()
        self._main = self._tasks.spawn(self._start())
        self.terms.loop_is_closing = self.loop_is_closing

    @property
    def is_live(self) -> bool:
        """Whether the state machine still gets events, so that what it knows is current."""
        return not (self.halted or self.done.done())

    @property
    def interference_error(self) -> BackendError | None:
        """Set while our writes succeed but have no effect, as when a policy rewrites them."""
        return self.interference.error(self.clock.now())

    @property
    def error(self) -> BackendError | None:
        return self.machine.error or self.interference_error

    def loop_is_closing(self) -> bool:
        """Whether all of the loop's tasks have been cancelled, as `asyncio.run` does at exit."""
        return bool(self._main.cancelling())

    async def _start(self) -> None:
        try:
            await self.store.prepare()
            self._open_watch_if_needed()
        except Exception as error:
            self._on_crash(error)
        early, self._early_events = self._early_events, None
        for event in early or [m.Tick()]:
            self.feed(event)
        await asyncio.wait([self.done])  # `loop_is_closing` needs this task to stay alive.

    def _open_watch_if_needed(self) -> None:
        if self._watch is None and (names := self.machine.watched) and not self.done.done():
            self._watch = self.store.watch(names, self, checked=True)

    async def close(self) -> None:
        """Stop the work, release the Lease and end every task, even if the caller is cancelled."""
        closer = asyncio.current_task()
        self.terms.stopped_by_cancel = bool(closer and closer.cancelling())
        self.step_down(LossReason.STOPPED)
        try:
            await wait_uncancellable(self.done, on_cancel=self._halt_if_out_of_time)
        finally:
            self.terms.close()
            campaign = self.machine.campaign
            released = self._last_purpose is Purpose.RELEASE and campaign and campaign.holds_nothing
            await self._tasks.close(REPLY_GRACE if released else 0)

    def _halt_if_out_of_time(self) -> None:
        """A `leader()` block may be inside the work of another term that is lost. Waiting for our
        release during an outage would keep that work running, and get the process ended."""
        if self.is_live and caller_is_out_of_time():
            self.halt(LossReason.STOPPED)

    def halt(self, reason: LossReason) -> None:
        """Cancel the work and stop the state machine. The Lease is left to expire."""
        self.halted = True
        with suppress(Exception):  # `end` cancels the work before it calls anything that may raise.
            self.terms.end(m.End(reason, lost=True))
        self.set_timer(inf)
        self.feed(m.Tick())

    def _on_crash(self, error: BaseException) -> None:
        """After a bug the state machine cannot be trusted, so this replica stops leading."""
        message = f"{self.options.name}: aioleader crashed, and this replica takes no further part"
        log.error("%s", message, exc_info=error)
        if not self.crash:
            self.crash = AioleaderError(f"{message}: {error!r}")
            self.crash.__cause__ = error
            self.halt(LossReason.INTERNAL_ERROR)

    # Events for the machine.

    def step_down(self, reason: LossReason) -> None:
        self.feed(m.StepDown(reason))

    def saw(
        self, name: str, record: Record | None, version: int, deleted: Record | None = None
    ) -> None:
        versions = self._watch.versions if self._watch else None
        self.feed(m.Watched(record, version, name, deleted, versions))

    def watching(self, live: bool) -> None:
        self.feed(m.Watching(live))

    def feed_when_ready(self, event: m.Event) -> None:
        """Like `feed`, but hold the event until the backend is ready. The first event starts the
        state machine's timeouts, and a slow start of our client would look like a silent server."""
        if self._early_events is None:
            self.feed(event)
        else:
            self._early_events.append(event)

    def feed(self, event: m.Event) -> None:
        """Give the state machine an event, and carry out its actions. If this is called while
        another event is being handled, for example by an observer, the new event waits its turn."""
        if os.getpid() != self._pid and not self.done.done():
            # This is a forked child, which must not release the Lease that its parent holds.
            self.done.set_result(None)
        if self.done.done():
            return
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            try:
                self._step(self._events[0])
            except Exception as error:
                self._on_crash(error)
            except BaseException as error:  # A signal handler raised, as for KeyboardInterrupt.
                self._events.clear()
                self._on_crash(error)
                raise
            del self._events[0]

    def _step(self, event: m.Event) -> None:
        if self.done.done():
            return
        if not self.halted:
            self._runner.step(event)
            if self._early_events is None:
                self._open_watch_if_needed()
        elif not self.terms.work_runs:
            self.terms.retire()
        if self._run_is_over():
            self.done.set_result(None)
        elif isinstance(event, m.Queued | m.Leaving):
            return  # These are frequent under load, and change nothing that an observer shows.
        for observer in self.observers:
            observer.stepped()

    def _run_is_over(self) -> bool:
        return self.machine.finished or (self.halted and not self.terms.term)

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

    def rewatch(self, silent_for: float) -> None:
        if self._watch:
            self._watch.rewatch(silent_for)

    def notify(self, notice: m.Notice) -> None:
        for observer in self.observers:
            match notice:
                case m.RenewalFailed(error):
                    observer.renewal_failed(error)
                case m.Refused(error):
                    observer.refused(error)
                case _:
                    observer.noticed(notice)

    def send(self, request: m.Request) -> None:
        self._last_purpose = request.purpose
        if isinstance(request, m.Write):
            self.interference.on_sent(request)
        self._tasks.spawn(self._request(request, asked_at=self.clock.now()))

    async def _request(self, request: m.Request, asked_at: float) -> None:
        self.loop_delay = self.clock.now() - asked_at
        result: Record | Listing | Conflict | BackendError | None
        try:
            result = await self._ask_store(request)
        except BackendError as error:
            result = error.with_traceback(None)
        except Exception as error:
            log.exception(
                "%s: a backend request failed with an unexpected error", self.options.name
            )
            result = BackendError(f"unexpected {type(error).__name__}; see the log")
        known, now = self.interference_error, self.clock.now()
        had_no_effect = isinstance(request, m.Write) and self.interference.on_answered(
            request, result, now
        )
        if (found := self.interference_error) and found.refused and found is not known:
            self.notify(m.Refused(found))
        self.feed(m.Answered(request, result))
        if had_no_effect:
            # An admission policy has undone the write. Without a pause, a `Shards` replica would at
            # once try the next seat (a per-replica Lease), and end up creating every possible one.
            self.feed(m.BackOff(self.options.timing.lease_duration))

    async def _ask_store(self, request: m.Request) -> Record | Listing | Conflict | None:
        store, timeout, fresh = self.store, self.options.timing.renew_deadline, request.fresh
        if isinstance(request, m.List):
            return await store.list(request.names, timeout=timeout)
        name = request.route.lease if request.route else self.options.name
        need = Need(
            request.purpose,
            request.useful_for - self.loop_delay,
            on_queue=lambda waits: self.feed(m.Queued(request, waits)),
            on_leaving=lambda: self.feed(m.Leaving(request)),
        )
        if isinstance(request, m.Write):
            return await store.write(name, request.record, timeout=timeout, fresh=fresh, need=need)
        return await store.read(name, timeout=timeout, fresh=fresh, need=need)
