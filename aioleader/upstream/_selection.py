"""The time for which one upstream is elected, and the work that may run only during it."""

import asyncio
import contextvars
import itertools
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from aioleader._component import cancel_requested
from aioleader._core.timing import backoff
from aioleader._log import log
from aioleader._runtime.work.scope import Work
from aioleader.upstream._types import Upstream, UpstreamLost

U = TypeVar("U", bound=Upstream)

LONGEST_JOB_PAUSE = 30.0


class Selection(Generic[U]):
    """The choice of one upstream, which is valid until `end` is called.

    `on_done` is called once the choice has ended and all the work under it has stopped.
    """

    def __init__(self, upstream: U, grace: float, on_done: Callable[[], None]) -> None:
        self.upstream = upstream
        self.valid = True
        self.work = Work(
            f"upstream {upstream.name}",
            grace,
            partial(UpstreamLost, upstream.name),
            lambda: self.valid,
            self._finish_if_idle,
        )
        self._loop = asyncio.get_running_loop()
        self.done: asyncio.Future[None] = self._loop.create_future()
        self._on_done = on_done
        self._timer: asyncio.TimerHandle | None = None

    def start_job(
        self, job: Callable[[U], Awaitable[object]], context: contextvars.Context
    ) -> None:
        # `_run_job` logs and retries each failure. Only a cancel or an exit of the process gets
        # past it, so there is nothing left for the callback to do.
        self.work.spawn(partial(self._run_job, job), lambda *_: None, context)

    def end(self) -> None:
        """Cancel the work. Whatever still runs after `cleanup_grace` is cancelled repeatedly."""
        if self.valid:
            self.valid = False
            self._timer = self._loop.call_later(self.work.grace, self._start_recancelling)
            self.work.cancel()
            self._finish_if_idle()

    async def _run_job(self, job: Callable[[U], Awaitable[object]]) -> None:
        for failures in itertools.count(1):
            try:
                await self.work.call(partial(job, self.upstream))
                return
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and cancel_requested():
                    raise
                if self.valid or not isinstance(error, UpstreamLost):
                    name = getattr(job, "__qualname__", "")
                    log.exception("upstream %s: the job %s raised", self.upstream.name, name)
            if not self.valid:
                return
            await asyncio.sleep(backoff(failures, first=1.0, longest=LONGEST_JOB_PAUSE))

    def _start_recancelling(self) -> None:
        log.warning(
            "upstream %s: work still runs after cleanup_grace, and is now cancelled repeatedly\n%s",
            self.upstream.name,
            self.work.stacks(),
        )
        self.work.start_recancelling()

    def _finish_if_idle(self) -> None:
        if self._timer and not self.work.running:
            self._timer.cancel()
            self.done.set_result(None)
            self._on_done()
