"""Users' listeners, called one at a time and in order, apart from the driver's step."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from aioleader._aio import Tasks, log
from aioleader._features.jobs import Job, Jobs, name_of
from aioleader._runtime.observers import Observer

if TYPE_CHECKING:
    from aioleader._core.errors import LossReason
    from aioleader._runtime.terms.state import TermState
    from aioleader._runtime.terms.term import Term

LISTENER_GRACE = 5.0


class Listeners:
    """The listeners of one election."""

    def __init__(self) -> None:
        self.started: list[Callable[[Term], object]] = []
        self.stopped: list[Callable[[], object]] = []
        self.new_leader: list[Callable[[str], object]] = []


class ListenerCalls(Observer):
    """The calls to them during one run of it."""

    def __init__(self, name: str, listeners: Listeners, jobs: Jobs) -> None:
        self._name, self._listeners, self._jobs = name, listeners, jobs
        self._tasks = Tasks()
        self._calls: list[Callable[[], object]] = []
        self._calling: asyncio.Task[None] | None = None
        self.last_holder: str | None = None

    async def close(self) -> None:
        """Every wait is bounded, because a listener may itself be waiting for this close."""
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

    def note_holder(self, holder: str | None) -> None:
        if holder and holder != self.last_holder:
            self.last_holder = holder
            for listener in self._listeners.new_leader:
                self._enqueue(partial(listener, holder))

    def _call_started(self, listener: Callable[[Term], Any], term: TermState) -> None:
        result = listener(term.public)
        if inspect.iscoroutine(result):  # Such as a lambda around an async function: a job.
            if term.leads:
                self._jobs.start(Job(name_of(result), lambda _: result, restarts=False), term)
            else:
                result.close()

    def _enqueue(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if self._calling is None or self._calling.done():
            self._calling = self._tasks.spawn(self._call_all(), self._jobs.context.copy())

    async def _call_all(self) -> None:
        while self._calls:
            try:
                result = self._calls.pop(0)()
                if inspect.isawaitable(result):
                    await result
            except asyncio.CancelledError:
                if self._calling and self._calling.cancelling():
                    raise
                log.exception("%s: a listener raised", self._name)
            except Exception:
                log.exception("%s: a listener raised", self._name)
