"""`Election` and `leader()`: defaults and wiring."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from typing import Literal, NoReturn, TypeVar

from aioleader._aio import Notifier, ReusableEvent
from aioleader._core.errors import ConfigurationError, LossReason, UsageError
from aioleader._core.names import check_address, check_identity, check_name, check_namespace
from aioleader._core.timing import Duration, Timing, seconds
from aioleader._runtime.listeners import (
    Job,
    Listeners,
    check_callback,
    check_job,
    is_async,
)
from aioleader._runtime.observer import Observer
from aioleader._runtime.report import Report
from aioleader._runtime.run import Run
from aioleader._runtime.settings import Settings, pod_name
from aioleader._runtime.signals import exit_on_sigterm
from aioleader._runtime.term import Term
from aioleader.backends import Backend
from aioleader.backends._base import provider_of
from aioleader.backends._choice import BackendName, check_backend, choose_backend

_Job = TypeVar("_Job", bound=Job)
_Started = TypeVar("_Started", bound=Callable[[Term], object])
_Stopped = TypeVar("_Stopped", bound=Callable[[], object])
_NewLeader = TypeVar("_NewLeader", bound=Callable[[str], object])


class Election:
    """One candidate for the Lease `name`. Making one does no I/O and needs no event loop.

    Args:
        name: The Lease's name. Replicas that give the same name compete.
        lease_duration: How long others wait for a holder that has gone silent. Whole seconds,
            at least `renew_deadline` + 1. Default 15.
        renew_deadline: How long a term lasts without a confirmed renewal. More than 1.2 times
            `retry_period`. Default 10, scaled with the duration.
        retry_period: The time between renewals. Default 2, scaled with the duration.
        identity: This replica's name in the Lease. Default: the pod or host name, `_` and a
            random suffix that differs in each process.
        backend: Where the Lease is kept: a backend, or `"kubernetes"`, `"local"` or
            `"standalone"`. Default: `AIOLEADER_BACKEND`, else Kubernetes in a pod, else local.
        namespace: The Lease's namespace. Default: the backend's.
        address: A URL at which others reach this replica while it leads.
        shutdown_grace: How long the Lease is renewed for work that is cleaning up after a
            voluntary stop.
        exit_on: `"overrun"` ends the process just before the Lease expires if work still runs,
            even with the loop blocked. `"loss"` also ends it after any involuntary loss, once
            the work has stopped. The exit status is 1.
        handle_sigterm: Whether `run()` and `leader()` answer SIGTERM by stopping the work,
            releasing and raising `SystemExit(143)`. They do so only on the main thread, and only
            where the signal has no handler yet.
        on_started_leading: See the method of this name.
        on_stopped_leading: See the method of this name.
        on_new_leader: See the method of this name.

    Raises:
        ConfigurationError: An option is wrong.
    """

    def __init__(
        self,
        name: str,
        *,
        lease_duration: Duration | None = None,
        renew_deadline: Duration | None = None,
        retry_period: Duration | None = None,
        identity: str | None = None,
        backend: Backend | BackendName | None = None,
        namespace: str | None = None,
        address: str | None = None,
        shutdown_grace: Duration = 20,
        exit_on: Literal["overrun", "loss"] | None = None,
        handle_sigterm: bool = True,
        on_started_leading: Callable[[Term], object] | None = None,
        on_stopped_leading: Callable[[], object] | None = None,
        on_new_leader: Callable[[str], object] | None = None,
    ) -> None:
        if exit_on not in (None, "overrun", "loss"):
            raise ConfigurationError(f"exit_on={exit_on!r} is unknown: use 'overrun' or 'loss'")
        self._name = check_name(name)
        self._timing = Timing.checked(lease_duration, renew_deadline, retry_period, shutdown_grace)
        self._identity = None if identity is None else check_identity(identity)
        self._backend = check_backend(backend)
        self._namespace = None if namespace is None else check_namespace(namespace)
        self._address = None if address is None else check_address(address)
        self._exit_on, self._handle_sigterm = exit_on, handle_sigterm
        self._suffixes: dict[int, str] = {}
        self._listeners = Listeners()
        self._observers: list[Observer] = []
        self._leading = ReusableEvent()
        self._pulse = Notifier()
        self._run: Run | None = None  # The current run, or else the last.
        self._backend_in_use: Backend | None = None
        if on_started_leading is not None:
            self.on_started_leading(on_started_leading)
        if on_stopped_leading is not None:
            self.on_stopped_leading(on_stopped_leading)
        if on_new_leader is not None:
            self.on_new_leader(on_new_leader)

    def __repr__(self) -> str:
        return f"Election({self._name!r}, is_leader={self.is_leader})"

    @property
    def name(self) -> str:
        """The Lease's name."""
        return self._name

    @property
    def identity(self) -> str:
        """This replica's name in the Lease."""
        if self._backend_in_use and (sole := provider_of(self._backend_in_use).sole_holder):
            return sole
        suffix = self._suffixes.setdefault(os.getpid(), os.urandom(4).hex())
        return self._identity or f"{pod_name()}_{suffix}"

    @property
    def term(self) -> Term | None:
        """The current term, or `None` unless this process leads. It reads the clock."""
        return self._run.term if self._run else None

    @property
    def is_leader(self) -> bool:
        """Whether this process leads. It reads the clock, so it holds even after a freeze."""
        return self.term is not None

    @property
    def leading(self) -> asyncio.Event:
        """Set while this process leads. It is a notification, and protects no work."""
        return self._leading

    def report(self) -> Report:
        """What this replica knows now. It does no I/O."""
        if self._run and self._run.driver:
            return self._run.driver.report()
        return Report(name=self._name, identity=self.identity)

    async def changes(self) -> AsyncIterator[Report]:
        """Yield the current report, then the latest after each change, until the election ends."""
        last = None
        while True:
            ended = self._run is not None and not self._run.active
            if (report := self.report()) != last:
                yield (last := report)
            elif ended:
                return
            else:
                await self._pulse.wait()

    def job(self, fn: _Job) -> _Job:
        """Decorate `async def fn(term)` to run in every term, and be cancelled when it ends.

        A job that returns is done for that term. One that raises is logged and ends the term:
        the process releases, stands back so that another replica can lead, and then rejoins.
        """
        check_job(fn)
        self._listeners.jobs.append(fn)
        if self._run and (term := self.term):
            self._run.dispatcher.start_job(fn, term)
        return fn

    def on_started_leading(self, fn: _Started) -> _Started:
        """Decorate `fn(term)` to be called when a term begins. An async `fn` is a job."""
        check_callback("on_started_leading", fn, "term")
        if is_async(fn):
            self.job(fn)  # type: ignore[type-var]
        else:
            self._listeners.started.append(fn)
        return fn

    def on_stopped_leading(self, fn: _Stopped) -> _Stopped:
        """Decorate `fn()`, sync or async, to be called when a term's work is told to stop."""
        check_callback("on_stopped_leading", fn)
        self._listeners.stopped.append(fn)
        return fn

    def on_new_leader(self, fn: _NewLeader) -> _NewLeader:
        """Decorate `fn(identity)`, sync or async, to hear of each new holder, this one too."""
        check_callback("on_new_leader", fn, "identity")
        self._listeners.new_leader.append(fn)
        return fn

    async def run(self) -> NoReturn:
        """Campaign, and rejoin after each loss, until cancelled.

        Raises:
            ConfigurationError: The backend's settings are wrong, such as its kubeconfig.
            SystemExit: SIGTERM came; see `handle_sigterm`.
            AioleaderError: The election crashed, and its work has stopped.
        """
        async with self._foreground() as run:
            await self._pulse.until(lambda: run.over)
            raise run.why_over()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Election"]:
        """Campaign in the background. This enters at once, and never cancels its body.

        Leaving stops the work, waits for its cleanup and releases the Lease.

        Raises:
            ConfigurationError: The backend's settings are wrong, such as its kubeconfig.
        """
        async with self._new_run().open():
            yield self

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """`running()` as an ASGI lifespan: `FastAPI(lifespan=election.lifespan)`."""
        async with self.running():
            yield

    @asynccontextmanager
    async def lead(self) -> AsyncIterator[Term]:
        """Wait for a term, and scope the block to it. Leaving the block keeps the Lease.

        Raises:
            LeadershipLost: The term ended, and the block was cancelled; or the election ended.
            RuntimeError: The election is not running.
        """
        if self._run is None or not self._run.active:
            raise UsageError(
                f"the election {self._name!r} is not running: enter "
                "'async with election.running():' first, or start election.run()"
            )
        term = await self._run.next_term()
        with term._work.block():
            yield term

    async def resign(self) -> None:
        """Stop the work, release, and stand back until another leads or a lease duration passes.

        It returns once the Lease is released, or the attempt has failed for 2 s. Called from
        leader work, it returns at once. On a replica that holds no term it does nothing.
        """
        if self._run:
            await self._run.resign()

    def _new_run(self) -> Run:
        if self._run and self._run.active:
            raise UsageError(
                f"the election {self._name!r} is already running: use election.lead() to share "
                "its terms, or make another Election for a second candidate"
            )
        backend = self._backend_in_use = choose_backend(self._backend).backend
        timing = self._timing.endless() if provider_of(backend).sole_holder else self._timing
        exit_on = self._exit_on if provider_of(backend).may_exit else None
        settings = Settings(self._name, self.identity, self._address, timing, exit_on)
        store = provider_of(backend).open_lease(self._name, self._namespace, settings.identity)
        self._run = Run(
            settings, store, self._listeners, self._observers, self._leading, self._pulse
        )
        return self._run

    @asynccontextmanager
    async def _foreground(self) -> AsyncIterator[Run]:
        run = self._new_run()
        async with exit_on_sigterm(run.stop, wanted=self._handle_sigterm), run.open():
            yield run


def leader(
    name: str,
    *,
    acquire_timeout: Duration | None = None,
    lease_duration: Duration | None = None,
    renew_deadline: Duration | None = None,
    retry_period: Duration | None = None,
    identity: str | None = None,
    backend: Backend | BackendName | None = None,
    namespace: str | None = None,
    address: str | None = None,
    shutdown_grace: Duration = 20,
    exit_on: Literal["overrun", "loss"] | None = None,
    handle_sigterm: bool = True,
    on_started_leading: Callable[[Term], object] | None = None,
    on_stopped_leading: Callable[[], object] | None = None,
    on_new_leader: Callable[[str], object] | None = None,
) -> AbstractAsyncContextManager[Term]:
    """Wait until this process leads, run the block for that one term, and release.

    The block is cancelled if the term ends first. It excludes; it does not run once: each
    replica gets its turn. The other options are those of `Election`.

    Args:
        name: The Lease's name. Replicas that give the same name compete.
        acquire_timeout: How long to wait for the term. It does not bound the block. With 0,
            make one attempt, and give up if the Lease is held.

    Raises:
        LeadershipLost: The term ended before the block did.
        TimeoutError: `acquire_timeout` passed.
        BackendError: The backend refused this process for a whole `renew_deadline`.
        ConfigurationError: An option is wrong.
        RuntimeError: This task is already inside `leader()` for the same name.
    """
    election = Election(
        name,
        lease_duration=lease_duration,
        renew_deadline=renew_deadline,
        retry_period=retry_period,
        identity=identity,
        backend=backend,
        namespace=namespace,
        address=address,
        shutdown_grace=shutdown_grace,
        exit_on=exit_on,
        handle_sigterm=handle_sigterm,
        on_started_leading=on_started_leading,
        on_stopped_leading=on_stopped_leading,
        on_new_leader=on_new_leader,
    )
    if acquire_timeout is not None:
        acquire_timeout = seconds("acquire_timeout", acquire_timeout, least=0)
    return _one_term(election, acquire_timeout)


_Entry = tuple[object, str, str | None]  # A task, and a Lease's name and namespace.
_entered: set[_Entry] = set()
# Each `leader()` is a new candidate. In a loop, it would take back what the last one resigned.
_resting: ContextVar[tuple[tuple[_Entry, float], ...]] = ContextVar("aioleader_resting")


@asynccontextmanager
async def _one_term(election: Election, timeout: float | None) -> AsyncIterator[Term]:
    entry = (asyncio.current_task(), election.name, election._namespace)
    if entry in _entered:
        raise UsageError(
            f"leader({election.name!r}) inside itself would wait for ever: pass the outer term "
            "down, or use one Election and its lead(), whose blocks share a term"
        )
    _entered.add(entry)
    try:
        async with election._foreground() as run:
            now, resting = asyncio.get_running_loop().time, dict(_resting.get(()))
            if entry in resting:
                run.stand_back(resting.pop(entry) - now())
            term = await run.first_term(timeout)
            with term._work.block():
                try:
                    yield term
                finally:
                    if term._reason is LossReason.RESIGNED:
                        resting[entry] = now() + election._timing.stand_back
                    _resting.set(tuple(resting.items()))
                    run.stop()  # While the block still counts as work, so no second term begins.
    finally:
        _entered.remove(entry)
