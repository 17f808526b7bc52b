"""A candidate's process in the fake cluster, which a test can freeze and kill."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

from aioleader._aio import Notifier

MOST_CANCELS_HELD = 100
"""An anyio scope cancels at every turn of the loop until its task leaves it, and virtual time
stands still meanwhile. So once a frozen job has been cancelled this many times, we let it take a
step, or the test would hang."""


class FakeProcess:
    """A running candidate's pretend process. `kill`, `freeze` and `thaw` work from any thread."""

    def __init__(self, kill_candidate: Callable[[], None]) -> None:
        self.killed = self.frozen = False
        self.thawed = Notifier()
        self._kill_candidate = kill_candidate
        self._loop = asyncio.get_running_loop()
        self._held: deque[Callable[[], None]] = deque()

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            self._on_loop(self._kill_candidate)
            self.thaw()

    def freeze(self) -> None:
        self.frozen = not self.killed

    def thaw(self) -> None:
        self.frozen = False
        self._on_loop(self._wake)

    def _on_loop(self, call: Callable[[], None]) -> None:
        try:
            is_on_loop = asyncio.get_running_loop() is self._loop
        except RuntimeError:
            is_on_loop = False
        if is_on_loop:
            call()
        else:
            with suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(call)

    def _wake(self) -> None:
        # A real process may wake its jobs or its election first. Simulate the worse case: the jobs
        # take a step before the election can cancel them.
        self.thawed.notify()
        self._loop.call_soon(self._deliver_held)

    def _deliver_held(self) -> None:
        while self._held and not self.frozen:
            self._held.popleft()()

    def call_unless_frozen(self, call: Callable[[], None]) -> None:
        """During a freeze, calls are held back, and made in their order after it."""
        if self.frozen or self._held:
            self._held.append(call)
        else:
            call()


class Freezable(Coroutine[Any, Any, Any], Generator[Any, Any, Any]):
    """Stands between a job's coroutine and its task, and passes on no wake-up during a freeze."""

    def __init__(self, job: Coroutine[Any, Any, None], process: FakeProcess) -> None:
        self.__wrapped__ = self._job = job
        self._process = process
        self._error: BaseException | None = None  # What the job is to be woken with.
        self._errors_held = 0
        self._thaw: Coroutine[Any, Any, None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._job, name)  # So that a stack in the log goes on into the job.

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def send(self, value: object) -> Any:
        self._stop_waiting()
        if self._process.frozen and self._errors_held < MOST_CANCELS_HELD:
            self._thaw = self._process.thawed.wait()
            return self._thaw.send(None)
        error, self._error, self._errors_held = self._error, None, 0
        return self._job.send(None) if error is None else self._job.throw(error)

    def throw(self, error: Any, *_: Any) -> Any:
        self._error = error
        self._errors_held += 1
        return self.send(None)

    def close(self) -> None:
        self._stop_waiting()
        self._job.close()

    def _stop_waiting(self) -> None:
        if self._thaw:
            self._thaw.close()
            self._thaw = None
