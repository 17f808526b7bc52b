"""`UpstreamSelector`: the announcements, and the choice that follows from them."""

import asyncio
import contextvars
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import anyio
import attrs

from aioleader._aio import Notifier, Tasks, log, wait_uncancellable
from aioleader._component import Component, cancel_requested, check_count, every, log_failure
from aioleader._core.errors import BackendError, ConfigurationError, UsageError
from aioleader._core.timing import Duration, seconds
from aioleader._runtime.listeners import check_callback, check_job, is_async
from aioleader.upstream._choice import Choice, U
from aioleader.upstream._cluster import ClusterUpstream, check_member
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

    Raises:
        ConfigurationError: An option is wrong, or, on entry, the settings of a hub's backend are.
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
        self._timeout = self._interval if timeout is None else seconds("timeout", timeout)
        self._threshold = check_count("failure_threshold", failure_threshold)
        self._grace = seconds("cleanup_grace", cleanup_grace, least=0)
        self._states = dict.fromkeys(self._upstreams, UpstreamState())
        self._jobs: list[Callable[[U], Awaitable[object]]] = []
        self._context = contextvars.Context()
        self._choice: Choice[U] | None = None  # From the pick until its work has ended.
        self._running = False
        self._pulse = Notifier()

    def __repr__(self) -> str:
        return f"UpstreamSelector(member={self._member!r}, elected={self._elected_name!r})"

    @property
    def elected(self) -> U | None:
        """The upstream in use; `None` if there is none, or work on the last is still stopping."""
        return self._choice.upstream if self._choice and self._choice.valid else None

    @property
    def states(self) -> Mapping[str, UpstreamState]:
        """A snapshot of each upstream's state, by name."""
        return MappingProxyType(dict(self._states))

    def job(self, fn: _Job) -> _Job:
        """Decorate `async def fn(upstream)` to run for each choice, and be cancelled with it.

        A job that returns is done for that choice. One that raises is logged, and run again
        after a pause that grows from 1 s to 30 s.
        """
        check_job(fn, "upstream")
        self._jobs.append(fn)
        if self._choice and self._choice.valid:
            self._choice.start_job(fn, self._context)
        return fn

    @asynccontextmanager
    async def use(self) -> AsyncIterator[U]:
        """Wait until an upstream is elected, and scope the block to that choice.

        Raises:
            UpstreamLost: It disconnected, and the block was cancelled; or the selector stopped.
            RuntimeError: The selector is not running.
        """
        if not self._running:
            raise UsageError("the selector is not running: enter 'async with selector:' first")
        while not (self._choice and self._choice.valid):
            await self._pulse.wait()
            if not self._running:
                raise UpstreamLost(None)
        with self._choice.work.block():
            yield self._choice.upstream

    @property
    def _elected_name(self) -> str | None:
        return None if self.elected is None else self.elected.name

    async def _start(self, stack: AsyncExitStack) -> None:
        for cluster in self._clusters:
            await cluster._stay_connected(stack)
        stack.callback(self._forget_states)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        stack.push_async_callback(self._stop_work)
        self._running, self._context = True, contextvars.copy_context()
        for name in self._upstreams:
            tasks.spawn(every(self._interval, partial(self._report_to, name)))

    async def _stop_work(self) -> None:
        self._running = False
        self._pulse.notify()
        if choice := self._choice:
            choice.end(self._grace)
            await wait_uncancellable(choice.done)

    def _forget_states(self) -> None:
        self._states = dict.fromkeys(self._upstreams, UpstreamState())

    async def _report_to(self, name: str) -> None:
        try:
            await self._announce(self._upstreams[name])
        except Exception as error:
            self._failed(name, error)
        else:
            if not self._states[name].connected:
                log.info("upstream %s is connected", name)
            self._states[name] = UpstreamState(connected=True, last_success=datetime.now(UTC))
        self._review()

    async def _announce(self, upstream: U) -> None:
        try:
            with anyio.move_on_after(self._timeout) as bound:
                await upstream.announce(self._member, self._elected_name)
        except asyncio.CancelledError:
            if cancel_requested():
                raise
            raise BackendError("the announcement awaited something that was cancelled") from None
        if bound.cancel_called:
            raise TimeoutError(f"the announcement took more than {self._timeout:g} s")

    def _failed(self, name: str, error: Exception) -> None:
        state = self._states[name]
        failures = state.failures + 1
        connected = state.connected and failures < self._threshold
        self._states[name] = attrs.evolve(
            state, connected=connected, failures=failures, last_error=error
        )
        # The text of a custom upstream's error may hold its URL, and so its credentials.
        why = error if isinstance(error, BackendError) else type(error).__name__
        news = failures == 1 or connected != state.connected
        verdict = "still connected" if connected else "not connected"
        log_failure(news, "upstream %s failed, and is %s: %s", name, verdict, why)

    def _review(self) -> None:
        if self._choice:
            if not self._states[self._choice.upstream.name].connected:
                self._choice.end(self._grace)
        elif self._running and all(s.connected or s.failures for s in self._states.values()):
            connected = [name for name, state in self._states.items() if state.connected]
            if connected:
                self._elect(secrets.choice(connected))

    def _elect(self, name: str) -> None:
        log.info("upstream %s is elected", name)
        self._choice = Choice(self._upstreams[name], self._on_work_ended)
        for job in self._jobs:
            self._choice.start_job(job, self._context)
        self._pulse.notify()

    def _on_work_ended(self) -> None:
        self._choice = None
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
