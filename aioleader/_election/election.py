"""`Election` and `leader()`, which users call. They check options and leave the rest to a
`Candidate`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from math import inf
from typing import TYPE_CHECKING, Literal, NoReturn, TypeVar, overload

from aioleader._core.errors import ConfigurationError, UsageError
from aioleader._core.names import check_name, check_successor, quoted
from aioleader._core.preference import Preference
from aioleader._core.timing import Duration, Timing, seconds
from aioleader._election.candidate import Candidate
from aioleader._features.callbacks import check_callback, is_async
from aioleader._features.reports import Report
from aioleader._features.schedules.control import Controls, ScheduleControl
from aioleader._features.schedules.run import ScheduledRun
from aioleader._runtime.options import Options
from aioleader._runtime.terms.term import Term, term_of
from aioleader._runtime.work.callers import note_calling_application
from aioleader.backends import Backend

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

_Job = TypeVar("_Job", bound=Callable[[Term], object])
_Scheduled = TypeVar("_Scheduled", bound=Callable[[ScheduledRun], object])
_Wrapper = TypeVar(
    "_Wrapper", bound=Callable[[str, ScheduledRun], AbstractAsyncContextManager[object]]
)
_Started = TypeVar("_Started", bound=Callable[[Term], object])
_Stopped = TypeVar("_Stopped", bound=Callable[[], object])
_NewLeader = TypeVar("_NewLeader", bound=Callable[[str], object])


class Election:
    """One candidate for the Lease `name`. Making one does no I/O and needs no event loop.

    Args:
        name: The Lease's name. Replicas that give the same name compete. Names that `Shards` uses
            for its own Leases, such as `mail.seat-0`, are refused.
        lease_duration: How long others wait for a holder that has gone silent. Whole seconds,
            at least `renew_deadline` + 1. Default 15.
        renew_deadline: How long a term lasts without a confirmed renewal. More than 1.2 times
            `retry_period`. Default 10, scaled with the duration.
        retry_period: The time between renewals. Default 2, scaled with the duration.
        identity: This replica's name in the Lease. Default: the pod or host name, `_` and a
            random suffix that differs in each process.
        backend: Where the Lease is kept: a backend, a `postgresql://` URL, or `"kubernetes"`,
            `"postgres"`, `"local"` or `"standalone"`. By default it is
            [chosen from the environment](backends.md#the-default).
        namespace: The Lease's namespace. Default: the backend's.
        address: A URL of up to 1,024 characters at which others reach this replica while it leads.
        shutdown_grace: How long the Lease is renewed for work that is cleaning up after a voluntary
            stop, such as a shutdown or resignation.
        exit_on: When to end the process, with status 1. By default, it ends just before the Lease
            expires if a thread or a child process of the work still runs, or a task blocks the loop
            or has ignored its cancel. With `"overrun"`, it ends at that moment if any work is left,
            even a sleeping job, and even while C code holds the GIL. `"loss"` adds an exit after
            every loss, once the work has stopped. `"never"` lets stuck work run beside the next
            leader, and is the default when aioleader falls back to the local backend.
        handle_sigterm: Whether `run()`, `running()` and `leader()` answer SIGTERM by stopping the
            work, releasing and raising `SystemExit(143)`. They do so only on the main thread or
            in a `BackgroundThread`, and only where the signal has no handler yet.
        fast_failover: Take over as soon as there is proof that the holder's process has ended, and
            let the others prove the same of this process.
        rank: Who takes a free Lease first. 0 is the first choice, as is a replica with no rank.
            Each further rank, up to 8, waits an eighth of `retry_period` longer.
        preempt_after: Ask a holder of a worse rank to resign, once this replica has been running
            and eligible for this long during that holder's term. It needs `rank`. Default: never.
        eligible: A function, async or run in a thread, that says whether this replica may lead.
            It is asked each `retry_period`. An error, or no answer within that time, is a no. A
            replica acquires only after a yes, and a leader steps down after three noes in a row.
        on_started_leading: A listener, as for the method of this name. So are `on_stopped_leading`
            and `on_new_leader`.
    """

    def __init__(
        self,
        name: str,
        *,
        lease_duration: Duration | None = None,
        renew_deadline: Duration | None = None,
        retry_period: Duration | None = None,
        identity: str | None = None,
        backend: Backend | str | None = None,
        namespace: str | None = None,
        address: str | None = None,
        shutdown_grace: Duration = 20,
        exit_on: Literal["never", "overrun", "loss"] | None = None,
        handle_sigterm: bool = True,
        fast_failover: bool = False,
        rank: int | None = None,
        preempt_after: Duration | None = None,
        eligible: Callable[[], bool | Awaitable[bool]] | None = None,
        on_started_leading: Callable[[Term], object] | None = None,
        on_stopped_leading: Callable[[], object] | None = None,
        on_new_leader: Callable[[str], object] | None = None,
    ) -> None:
        if eligible is not None:
            check_callback("eligible", eligible)
        options = Options(
            name=_checked_name(name),
            timing=Timing.checked(lease_duration, renew_deadline, retry_period, shutdown_grace),
            identity=identity,
            backend=backend,
            namespace=namespace,
            address=address,
            exit_on=exit_on,
            handle_sigterm=handle_sigterm,
            fast_failover=fast_failover,
            preference=Preference.checked(rank, preempt_after, has_check=eligible is not None),
            eligible=eligible,
        )
        self._candidate = Candidate(options)
        if on_started_leading is not None:
            self.on_started_leading(on_started_leading)
        if on_stopped_leading is not None:
            self.on_stopped_leading(on_stopped_leading)
        if on_new_leader is not None:
            self.on_new_leader(on_new_leader)

    def __repr__(self) -> str:
        return f"Election({self.name!r}, is_leader={self._candidate.term is not None})"

    @property
    def name(self) -> str:
        """The Lease's name."""
        return self._candidate.options.name

    @property
    def identity(self) -> str:
        """This replica's name in the Lease."""
        return self._candidate.identity

    @property
    def term(self) -> Term | None:
        """The current term, or `None` unless this process leads. It is right even after the process
        was frozen.
        """
        if term := self._candidate.term:
            return term_of(term)
        self._candidate.note_seen_stop()
        return None

    @property
    def is_leader(self) -> bool:
        """Whether `term` is not `None`."""
        return self.term is not None

    @property
    def leading(self) -> asyncio.Event:
        """Set while this process leads. Code that waits on it is not cancelled at a loss."""
        return self._candidate.leading

    def report(self) -> Report:
        """What this replica knows now. It does no I/O."""
        report = self._candidate.report()
        if not report.is_leader:
            self._candidate.note_seen_stop()
        return report

    async def changes(self) -> AsyncIterator[Report]:
        """Yield the current report, then the latest after each change, until the election ends."""
        candidate, last = self._candidate, None
        while True:
            ended = candidate.backend and not candidate.running
            if (report := self.report()) != last:
                yield (last := report)
            elif ended:
                return
            else:
                await candidate.changed.wait()

    @overload
    def job(self, fn: _Job, *, on_error: Literal["resign", "restart"] = "resign") -> _Job: ...

    @overload
    def job(
        self, *, on_error: Literal["resign", "restart"] = "resign"
    ) -> Callable[[_Job], _Job]: ...

    def job(
        self, fn: _Job | None = None, *, on_error: Literal["resign", "restart"] = "resign"
    ) -> _Job | Callable[[_Job], _Job]:
        """Decorate `async def fn(term)` to run in every term, and be cancelled when it ends.

        A plain `def` runs in a thread of its own, and should return once `term.stopping` is true.

        Args:
            fn: The job. Leave it out to pass options: `@election.job(on_error="restart")`.
            on_error: What follows when the job raises. `"resign"` ends the term, and this replica
                stays out of the election for a third of a lease duration, doubling to four
                durations while the failures go on. `"restart"` starts only this job again, after
                0.5 s, doubling to 30 s.
        """
        if on_error not in ("resign", "restart"):
            raise ConfigurationError(
                f"on_error={quoted(on_error)} is unknown: use 'resign' or 'restart'"
            )

        def add(fn: _Job) -> _Job:
            self._candidate.jobs.add_function(fn, restarts=on_error == "restart")
            return fn

        return add if fn is None else add(fn)

    def schedule(
        self,
        cron: str | None = None,
        *,
        every: Duration | None = None,
        tz: "str | ZoneInfo | None" = None,
        name: str | None = None,
        missed: Literal["latest", "all", "skip"] = "latest",
        attempts: int = 3,
        retry_delay: Duration | None = None,
        timeout: Duration | None = None,
    ) -> Callable[[_Scheduled], _Scheduled]:
        """Decorate `async def fn(run)` to run on the leader at each slot of a timetable.

        A plain `def` runs in a thread of its own.

        Args:
            cron: A cron expression, such as `"30 2 * * *"`.
            every: In place of `cron`, the time between slots, counted from the epoch.
            tz: The time zone of `cron`, such as `"Europe/Berlin"`. Default: UTC.
            name: The unique name under which the schedule is recorded. Default: the function's
                name.
            missed: For slots that passed with no leader, or during a run: `"latest"` runs once for
                all of them, `"all"` runs each in order, and `"skip"` drops those that are more than
                two lease durations late, and any retry that is as late.
            attempts: The most tries for one slot. With 1 it runs at most once. With more, a try
                that is cut short by a voluntary stop, such as a shutdown, does not count.
            retry_delay: The pause after a run has raised, which doubles with each further failure.
                By default the first pause is 1% of the time from this slot to the next, and later
                ones are 10%, each from 0.5 s to one hour. When the next slot falls due, any pause
                ends, and the failed slot gets one last try.
            timeout: Cancel a try that takes longer, and count it as a failure. The next try starts
                only once it has ended, with all that it started.
        """
        return self._candidate.jobs.schedules.decorator(
            cron, every, tz, name, missed, attempts, retry_delay, timeout
        )

    @property
    def schedules(self) -> Mapping[str, ScheduleControl]:
        """Each schedule by its name, to trigger, pause, resume or cancel it from any replica."""
        return Controls(self._candidate.jobs.schedules, ScheduleControl)

    def around_runs(self, factory: _Wrapper) -> _Wrapper:
        """Run each try of each schedule inside `async with factory(name, run):`.

        It returns `factory`, so it works as a decorator. The first that is added is the outermost.
        A wrapper runs in the try's task and within its `timeout`. If it raises, the try has failed.
        It sees the run's exception, but cannot turn that into a success.
        """
        self._candidate.jobs.schedules.add_wrapper(factory)
        return factory

    def on_started_leading(self, fn: _Started) -> _Started:
        """Decorate `fn(term)` to be called when a term begins. An async `fn` is a job."""
        check_callback("on_started_leading", fn, "term")
        if is_async(fn):
            self.job(fn)
        else:
            self._candidate.listeners.started.append(fn)
        return fn

    def on_stopped_leading(self, fn: _Stopped) -> _Stopped:
        """Decorate `fn()`, sync or async, to be called when a term's work is told to stop."""
        check_callback("on_stopped_leading", fn)
        self._candidate.listeners.stopped.append(fn)
        return fn

    def on_new_leader(self, fn: _NewLeader) -> _NewLeader:
        """Decorate `fn(identity)`, sync or async, to be called when the Lease has a new holder,
        which may be this replica."""
        check_callback("on_new_leader", fn, "identity")
        self._candidate.listeners.new_leader.append(fn)
        return fn

    async def run(self) -> NoReturn:
        """Take part in the election, and rejoin after each loss, until cancelled.

        Raises:
            SystemExit: SIGTERM came; see `handle_sigterm`.
            AioleaderError: The election crashed, and its work has stopped.
        """
        await self._candidate.run()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Election"]:
        """Take part in the background. This enters at once, and no loss cancels its body.

        Leaving stops the work, waits for its cleanup and releases the Lease. So does SIGTERM, which
        then cancels the body and raises `SystemExit`.
        """
        async with self._candidate.open_until_sigterm():
            yield self

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """`running()` as an ASGI lifespan: `FastAPI(lifespan=election.lifespan)`.

        It leaves SIGTERM to the server.
        """
        async with self._candidate.open():
            yield

    @asynccontextmanager
    async def lead(self) -> AsyncIterator[Term]:
        """Wait until this replica leads, then run the block, which is cancelled if that term ends.
        Leaving the block keeps the Lease.

        Raises:
            LeadershipLost: The term ended, and the block was cancelled; or the election ended.
            RuntimeError: The election is not running.
        """
        if not self._candidate.running:
            raise UsageError(
                f"the election {self.name!r} is not running: enter "
                "'async with election.running():' first, or start election.run()"
            )
        note_calling_application()
        term = await self._candidate.next_term()
        async with term.work.repeatable_block():
            yield term_of(term)

    async def resign(self, *, to: str | None = None) -> None:
        """Stop the work, release, and stay out of the election until another leads or a lease
        duration passes.

        It returns once the Lease is released, or after trying for 2 s. Called from leader work, it
        returns at once. On a replica that holds no term it does nothing.

        Args:
            to: The identity or the pod's name of a successor. This replica then works on until that
                one accepts, and from leader work the call returns only then. With a successor, it
                stays out for two retry periods at most. If `to` names this replica, nothing
                happens.

        Raises:
            TimeoutError: Nobody accepted within a quarter of `lease_duration`, or 1 s if that is
                longer, not counting an outage. This replica never stopped, and leads on.
            BackendError: The offer to `to` could not be withdrawn, so it may yet be accepted.
            LeadershipLost: The Lease was deleted or overwritten while the offer to `to` was open.
        """
        await self._candidate.resign(None if to is None else check_successor(to))


def candidate_of(election: Election) -> Candidate:
    """The internal object behind a public `Election`, for components and the command line."""
    return election._candidate  # noqa: SLF001  This function is the interface.


def leader(
    name: str,
    *,
    key: str | int | None = None,
    acquire_timeout: Duration | None = None,
    lease_duration: Duration | None = None,
    renew_deadline: Duration | None = None,
    retry_period: Duration | None = None,
    identity: str | None = None,
    backend: Backend | str | None = None,
    namespace: str | None = None,
    address: str | None = None,
    shutdown_grace: Duration = 20,
    exit_on: Literal["never", "overrun", "loss"] | None = None,
    handle_sigterm: bool = True,
    fast_failover: bool = False,
    rank: int | None = None,
    preempt_after: Duration | None = None,
    eligible: Callable[[], bool | Awaitable[bool]] | None = None,
    on_started_leading: Callable[[Term], object] | None = None,
    on_stopped_leading: Callable[[], object] | None = None,
    on_new_leader: Callable[[str], object] | None = None,
) -> AbstractAsyncContextManager[Term]:
    """Wait until this process leads, run the block for that one term, and release.

    The block is cancelled if the term ends first. The options that are not listed here are those of
    `Election`.

    Args:
        key: Gives each string or integer a lock of its own under `name`. 42 is the same key as
            `"42"`. Its Lease is deleted after use, so the term has no checkpoints.
        acquire_timeout: How long to wait for the term. With 0, make one attempt, and give up if the
            Lease is held. If the holder seems to have crashed, the call waits for up to one more
            `lease_duration`, and then takes over.

    Raises:
        LeadershipLost: The term ended before the block did.
        TimeoutError: `acquire_timeout` passed, and the Lease was not free for this call.
        BackendError: `acquire_timeout` passed while the backend could not be asked, or the backend
            refused this process for a whole `renew_deadline`.
        RuntimeError: This task is already inside `leader()` for the same Lease.
    """
    options = dict(locals())  # The signature lists them, so that editors can offer them.
    del options["key"], options["acquire_timeout"]
    election = Election(**options)
    timeout = (
        inf if acquire_timeout is None else seconds("acquire_timeout", acquire_timeout, least=0)
    )
    # This loads the state machine, which `import aioleader` leaves out for speed.
    from aioleader._election.lock import Contender

    return Contender(candidate_of(election), key, timeout).one_term()


def _checked_name(name: str) -> str:
    """Only a name with a dot can be one that shards use. Other names skip that check, since its
    module would add a quarter to the time that `import aioleader` takes."""
    if "." not in check_name(name):
        return name
    from aioleader._core.shards.names import check_own_lease_name

    return check_own_lease_name(name)
