"""The driver that runs on `FakeCluster`. It is the real one, but can be frozen and killed."""

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._runtime.driver import Driver, M
from aioleader._runtime.observers import Observer
from aioleader._runtime.work.pieces import Scope
from aioleader._runtime.work.scope import Work
from aioleader.testing._process import FakeProcess, Freezable


class FakeDriver(Driver[M]):
    """`arguments` are those of `Driver`, and the last of them is the participant's observers."""

    def __init__(self, process: FakeProcess, *arguments: Any) -> None:
        self._process, self._is_stopped = process, False
        self._lasting_observers: Sequence[Observer] = arguments[-1]
        self.make_work = partial(_FreezableWork, process)
        super().__init__(*arguments)

    def kill(self) -> None:
        """End the work at once, and do nothing more until the test leaves `running()`."""
        # This drops the log, the listeners and the Events, since a dead process has none of them.
        self.observers[:] = self._lasting_observers
        self.halt(LossReason.DEADLINE)
        for work in list(self.terms.busy.values()):
            work.cut_cleanup_short()

    def feed(self, event: m.Event) -> None:
        if event == m.StepDown(LossReason.STOPPED):
            self._is_stopped = True
            if self._process.frozen:
                # Without this, a test that fails during a freeze could never leave `running()`.
                self._process.thaw()
        self._process.call_unless_frozen(partial(super().feed, event))

    def _run_is_over(self) -> bool:
        return super()._run_is_over() and (self._is_stopped or not self._process.killed)


class _FreezableWork(Work):
    """Its jobs, and the tasks that they start, stand still while the process is frozen."""

    def __init__(self, process: FakeProcess, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._process = process

    def spawn(
        self,
        job: Callable[[], Awaitable[object]],
        on_end: Callable[[BaseException | None, Scope], None],
        context: contextvars.Context,
        wrap: Callable[[Any], Any] | None = None,
    ) -> None:
        def wrap_both(coroutine: Any) -> Any:
            return Freezable(wrap(coroutine) if wrap else coroutine, self._process)

        super().spawn(job, on_end, context, wrap_both)
