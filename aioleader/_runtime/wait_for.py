"""Stopping a loop around Python 3.11's `asyncio.wait_for`.

There, `wait_for` runs what it awaits in a new task, and drops a cancel if that task has finished.
Over a queue with a backlog it always has, so no number of cancels gets through. Cancelling the new
task before its first step does. Python 3.12 mended this.
"""

import asyncio
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

AFFECTED = sys.version_info < (3, 12)

HINT = (
    "\nOn Python 3.11, asyncio.wait_for can swallow a cancel: use asyncio.timeout."
    if AFFECTED
    else ""
)


class _TaskFactory:
    """Makes tasks as the loop did before, and cancels those of a `wait_for` that is to stop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.previous: Any = loop.get_task_factory()
        self.conditions: list[Callable[[], bool]] = []

    def __call__(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any
    ) -> "asyncio.Task[Any]":
        if self.previous:
            task: asyncio.Task[Any] = self.previous(loop, coroutine, **options)
        else:
            task = asyncio.Task(coroutine, loop=loop, **options)
        # Another task may serve code outside the work too, as a shared connection's does.
        if any(condition() for condition in self.conditions) and _called_by_wait_for():
            task.cancel()
        return task


def _called_by_wait_for() -> bool:
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 8)
    return any(frame.f_code is asyncio.wait_for.__code__ for frame, _ in callers)


@contextmanager
def interrupt_wait_for(caller_must_stop: Callable[[], bool]) -> Iterator[None]:
    """While this is open, `wait_for` raises `CancelledError` in each caller that must stop."""
    if not AFFECTED:
        yield
        return
    loop = asyncio.get_running_loop()
    found = loop.get_task_factory()
    factory = found if isinstance(found, _TaskFactory) else _TaskFactory(loop)
    loop.set_task_factory(factory)
    factory.conditions.append(caller_must_stop)
    try:
        yield
    finally:
        factory.conditions.remove(caller_must_stop)
        if not factory.conditions and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.previous)
