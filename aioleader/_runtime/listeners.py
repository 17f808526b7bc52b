"""Users' jobs and listeners, and the running of them."""

import asyncio
import contextvars
import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import attrs

from aioleader._aio import Tasks, log
from aioleader._core.errors import ConfigurationError, LeadershipLost, LossReason
from aioleader._runtime.observer import Observer
from aioleader._runtime.report import Report
from aioleader._runtime.term import Term

Job = Callable[[Term], Awaitable[object]]

LISTENER_GRACE = 5.0


@attrs.frozen
class Listeners:
    jobs: list[Job] = attrs.Factory(list)
    started: list[Callable[[Term], object]] = attrs.Factory(list)
    stopped: list[Callable[[], object]] = attrs.Factory(list)
    new_leader: list[Callable[[str], object]] = attrs.Factory(list)


def is_async(function: Callable[..., object]) -> bool:
    return any(inspect.iscoroutinefunction(each) for each in (function, type(function).__call__))


def check_callback(role: str, function: Callable[..., object], *arguments: str) -> None:
    """Refuse now what would only fail at the first change of leader."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except ValueError:
        pass  # A built-in that keeps its signature to itself.
    except TypeError:
        raise ConfigurationError(
            f"{role} must be a function that can be called as f({', '.join(arguments)}), "
            f"which {function!r} is not"
        ) from None


def check_job(job: Callable[..., object], argument: str = "term") -> None:
    check_callback("a job", job, argument)
    inner = inspect.unwrap(job)
    if (
        inspect.isfunction(inner)
        and inner.__name__ != "<lambda>"
        and not (is_async(job) or is_async(inner))
    ):
        raise ConfigurationError(
            f"the job {inner.__name__} must be an 'async def', or it would block the event loop: "
            "run sync code from an async job, in a thread"
        )


class Dispatcher(Observer):
    """Starts the jobs in each term, and calls the listeners one at a time, in order."""

    def __init__(self, name: str, listeners: Listeners, on_job_failure: Callable[[], None]) -> None:
        self._name, self._listeners, self._on_job_failure = name, listeners, on_job_failure
        self._context = contextvars.copy_context()
        self._tasks = Tasks()
        self._calls: deque[Callable[[], object]] = deque()
        self._calling: asyncio.Task[None] | None = None
        self._last_holder: str | None = None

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

    def began(self, term: Term) -> None:
        for listener in self._listeners.started:
            self._enqueue(partial(self._call_started, listener, term))
        for job in self._listeners.jobs:
            self.start_job(job, term)

    def ended(self, term: Term, reason: LossReason) -> None:
        for listener in self._listeners.stopped:
            self._enqueue(listener)

    def changed(self, report: Report) -> None:
        if report.holder and report.holder != self._last_holder:
            self._last_holder = report.holder
            for listener in self._listeners.new_leader:
                self._enqueue(partial(listener, report.holder))

    def start_job(self, job: Job, term: Term) -> None:
        term._work.spawn(partial(job, term), partial(self._job_failed, job, term), self._context)

    def _job_failed(self, job: Job, term: Term, error: BaseException) -> None:
        # Anything but an Exception is the process or the loop shutting down.
        if isinstance(error, Exception) and (term.valid or not isinstance(error, LeadershipLost)):
            name = getattr(job, "__qualname__", "")
            log.error("%s: the job %s raised", self._name, name, exc_info=error)
        self._on_job_failure()

    def _call_started(self, listener: Callable[[Term], Any], term: Term) -> None:
        result = listener(term)
        if inspect.iscoroutine(result):  # Such as a lambda around an async function: a job.
            if term._leads:
                self.start_job(lambda _: result, term)
            else:
                result.close()

    def _enqueue(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if self._calling is None or self._calling.done():
            self._calling = self._tasks.spawn(self._call_all(), self._context.copy())

    async def _call_all(self) -> None:
        while self._calls:
            try:
                result = self._calls.popleft()()
                if inspect.isawaitable(result):
                    await result
            except (Exception, asyncio.CancelledError) as error:
                if (
                    not isinstance(error, Exception)
                    and self._calling
                    and self._calling.cancelling()
                ):
                    raise
                log.exception("%s: a listener raised", self._name)
