"""Users' listeners. They are called one at a time and in order, in a task of their own."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from aioleader._aio import Tasks
from aioleader._features.jobs import Job, Jobs, name_of
from aioleader._log import log
from aioleader._runtime.observers import Observer
from aioleader._runtime.terms.term import Term, term_of

if TYPE_CHECKING:
    from aioleader._core.errors import LossReason
    from aioleader._runtime.terms.state import TermState

LISTENER_GRACE = 5.0


class Listeners:
    """The user's `on_started_leading`, `on_stopped_leading` and `on_new_leader` functions."""

    def __init__(self) -> None:
        self.started: list[Callable[[Term], object]] = []
        self.stopped: list[Callable[[], object]] = []
        self.new_leader: list[Callable[[str], object]] = []


class ListenerCalls(Observer):
    """Calls `listeners` while the election runs. `holder` says who holds the Lease, if that is
    known."""

    def __init__(self, listeners: Listeners, jobs: Jobs, holder: Callable[[], str | None]) -> None:
        self._listeners, self._jobs, self._holder = listeners, jobs, holder
        self._tasks = Tasks()
        self._calls: list[Callable[[], object]] = []
        self._calling: asyncio.Task[None] | None = None
        self._last_holder: str | None = None

    async def close(self) -> None:
        """Wait for the queued calls of listeners, but not for ever: a listener may itself be
        waiting for the election to end."""
        calling = self._calling
        if calling is None or calling.done() or calling is asyncio.current_task():
            return
        with anyio.CancelScope(shield=True):
            try:
                await asyncio.wait([calling], timeout=LISTENER_GRACE)
            finally:
                if calling.cancel():
                    await asyncio.wait([calling], timeout=LISTENER_GRACE)

    def began(self, term: TermState) -> None:
        for listener in self._listeners.started:
            self._enqueue(partial(self._call_started, listener, term))

    def ended(self, term: TermState, reason: LossReason) -> None:
        for listener in self._listeners.stopped:
            self._enqueue(listener)

    def stepped(self) -> None:
        if (holder := self._holder()) and holder != self._last_holder:
            self._last_holder = holder
            for listener in self._listeners.new_leader:
                self._enqueue(partial(listener, holder))

    def _call_started(self, listener: Callable[[Term], Any], term: TermState) -> None:
        result = listener(term_of(term))
        # A lambda around an async function returns a coroutine. That is leader work, so it runs
        # as a job and is cancelled with the term.
        if inspect.iscoroutine(result) and term.leads:
            job = Job(self._jobs, name_of(result), lambda _: result, restarts=False)
            self._jobs.start(job, term)
        elif inspect.iscoroutine(result):
            result.close()

    def _enqueue(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if self._calling is None or self._calling.done():
            context = self._jobs.participant.context.copy()
            self._calling = self._tasks.spawn(self._call_all(), context)

    async def _call_all(self) -> None:
        while self._calls:
            try:
                result = self._calls.pop(0)()
                if inspect.isawaitable(result):
                    await result
            except (Exception, asyncio.CancelledError) as error:
                is_cancel = isinstance(error, asyncio.CancelledError)
                if is_cancel and self._calling and self._calling.cancelling():
                    raise  # `close` cancelled us. Any other cancel came from inside the listener.
                log.exception(
                    "%s: a listener raised (on_started_leading, on_stopped_leading or "
                    "on_new_leader)",
                    self._jobs.participant.options.name,
                )
