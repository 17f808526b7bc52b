"""`UpstreamSelector`: its options, and which upstream it elects."""

import contextvars
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from aioleader._aio import Notifier, Tasks, wait_uncancellable
from aioleader._component import Component, check_count, every
from aioleader._core.errors import ConfigurationError, UsageError
from aioleader._core.timing import Duration, seconds
from aioleader._features.callbacks import check_callback, check_job, is_async, is_blocking
from aioleader._features.jobs import name_of
from aioleader._log import LogLimiter, log
from aioleader._runtime.work.callers import note_calling_application
from aioleader._runtime.work.hooks import hooks_installed
from aioleader.upstream._announcer import Announcer
from aioleader.upstream._cluster import ClusterUpstream, check_member, stay_connected
from aioleader.upstream._selection import Selection, U
from aioleader.upstream._types import UpstreamLost, UpstreamState, check_text

_Job = TypeVar("_Job", bound=Callable[[Any], Awaitable[object]])


class UpstreamSelector(Component, Generic[U]):
    """Announces a member to every upstream, and elects one of those that are connected.

    It runs in the background of an `async with`. Once each upstream has been tried, it picks one
    of the connected at random, and keeps it until it disconnects. Leaving the block stops the
    work and waits for its cleanup.

    Args:
        upstreams: The hubs, each with a name of its own.
        member: The name that is announced.
        interval: The time between announcements to each upstream.
        timeout: How long an announcement may take before it has failed. Default: `interval`.
        failure_threshold: How many failures in a row disconnect an upstream.
        cleanup_grace: How long cancelled work may clean up before it is cancelled again.
    """

    def __init__(
        self,
        upstreams: Iterable[U],
        *,
        member: str,
        interval: Duration = 10,
        timeout: Duration | None = None,
        failure_threshold: int = 1,
        cleanup_grace: Duration = 5,
    ) -> None:
        self._upstreams = _by_name(upstreams)
        self._clusters: list[ClusterUpstream] = [
            each for each in self._upstreams.values() if isinstance(each, ClusterUpstream)
        ]
        self._member = check_member(member) if self._clusters else check_text("member", member)
        self._interval = seconds("interval", interval)
        bound = self._interval if timeout is None else seconds("timeout", timeout)
        threshold = check_count("failure_threshold", failure_threshold)
        self._grace = seconds("cleanup_grace", cleanup_grace, least=0)
        self._announcers = {
            name: Announcer(upstream, self._member, bound, threshold)
            for name, upstream in self._upstreams.items()
        }
        self._none_connected = LogLimiter()
        self._jobs: list[Callable[[U], Awaitable[object]]] = []
        self._context = contextvars.Context()
        # The elected upstream and the work that uses it. After a disconnection this stays set until
        # that work has ended, so that no other upstream is elected before then.
        self._selection: Selection[U] | None = None
        self._running = False
        self._changed = Notifier()

    def __repr__(self) -> str:
        return f"UpstreamSelector(member={self._member!r}, elected={self._elected_name!r})"

    @property
    def elected(self) -> U | None:
        """The upstream in use; `None` if there is none, or the previous one's work is still
        stopping."""
        return self._selection.upstream if self._selection and self._selection.valid else None

    @property
    def states(self) -> Mapping[str, UpstreamState]:
        """A snapshot of each upstream's state, by name."""
        return MappingProxyType({name: each.state for name, each in self._announcers.items()})

    def job(self, fn: _Job) -> _Job:
        """Decorate `async def fn(upstream)` to run each time an upstream is elected.

        It is cancelled when that upstream disconnects, or the selector stops. A job that returns is
        not run again until the next election of an upstream. One that raises is logged, and run
        again after a pause that grows from 1 s to 30 s.
        """
        check_job(fn, "upstream")
        if is_blocking(fn):
            raise ConfigurationError(
                f"the job {name_of(fn)} must be an 'async def', since nothing could tell a thread "
                "that its upstream is gone"
            )
        self._jobs.append(fn)
        if self._selection and self._selection.valid:
            self._selection.start_job(fn, self._context)
        return fn

    @asynccontextmanager
    async def use(self) -> AsyncIterator[U]:
        """Wait until an upstream is elected, yield it, and cancel the block if it is lost.

        Raises:
            UpstreamLost: The upstream disconnected, or the selector stopped.
            RuntimeError: The selector is not running.
        """
        if not self._running:
            raise UsageError("the selector is not running: enter 'async with selector:' first")
        note_calling_application()
        while not (self._selection and self._selection.valid):
            await self._changed.wait()
            if not self._running:
                raise UpstreamLost(None)
        async with self._selection.work.repeatable_block():
            yield self._selection.upstream

    @property
    def _elected_name(self) -> str | None:
        return None if self.elected is None else self.elected.name

    async def _start(self, stack: AsyncExitStack) -> None:
        for cluster in self._clusters:
            await stay_connected(cluster, stack)
        stack.enter_context(hooks_installed())
        stack.callback(self._forget_states)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        stack.push_async_callback(self._stop_work)
        self._running, self._context = True, contextvars.copy_context()
        for name, announcer in self._announcers.items():
            # A custom `announce` is the application's code, so like a job it gets the context
            # variables of the `async with`. Our own requests get none, or they would all become
            # part of whatever trace was open there.
            is_ours = type(self._upstreams[name]) is ClusterUpstream
            announcing = every(self._interval, partial(self._send_and_review, announcer))
            tasks.spawn(announcing, None if is_ours else self._context.copy())

    async def _stop_work(self) -> None:
        self._running = False
        self._changed.notify()
        if selection := self._selection:
            selection.end()
            await wait_uncancellable(selection.done)

    def _forget_states(self) -> None:
        self._none_connected.reset()
        for announcer in self._announcers.values():
            announcer.reset()

    async def _send_and_review(self, announcer: Announcer) -> None:
        await announcer.send(self._elected_name)
        self._review()

    def _review(self) -> None:
        """Cancel the work on the elected upstream if it has disconnected. If none is elected, elect
        one of those that are connected."""
        states = self.states
        if self._selection:
            if not states[self._selection.upstream.name].connected:
                self._selection.end()
            return
        # Choose only once every upstream has been tried, or all members would pick the fastest.
        all_tried = all(state.connected or state.failures for state in states.values())
        if not (self._running and all_tried):
            return
        if connected := [name for name, state in states.items() if state.connected]:
            self._none_connected.reset()
            self._elect(secrets.choice(connected))
        else:
            self._none_connected.warn(
                "none connected",
                "%s: no upstream is connected, so no work runs; still trying %s",
                self._member,
                ", ".join(states),
            )

    def _elect(self, name: str) -> None:
        log.info("upstream %s is elected, so this process now works with it", name)
        self._selection = Selection(self._upstreams[name], self._grace, self._on_work_ended)
        for job in self._jobs:
            self._selection.start_job(job, self._context)
        self._changed.notify()

    def _on_work_ended(self) -> None:
        self._selection = None
        self._review()


def _by_name(upstreams: Iterable[U]) -> dict[str, U]:
    named: dict[str, U] = {}
    for upstream in upstreams if isinstance(upstreams, Iterable) else ():
        name = _checked_name(upstream)
        if name in named:
            raise ConfigurationError(f"two upstreams are named {name!r}: give each its own name")
        named[name] = upstream
    if not named:
        raise ConfigurationError(
            "UpstreamSelector needs a list of one or more upstreams, such as "
            "[ClusterUpstream('east', KubernetesBackend(context='east'))]"
        )
    return named


def _checked_name(upstream: Any) -> str:
    kind = type(upstream).__name__
    if not (hasattr(upstream, "name") and is_async(getattr(upstream, "announce", len))):
        raise ConfigurationError(
            f"a {kind} is not an upstream: use a ClusterUpstream, or an object with a name and "
            "'async def announce(self, member, elected)'"
        )
    check_callback(f"{kind}.announce", upstream.announce, "member", "elected")
    return check_text(f"the name of a {kind}", upstream.name)
