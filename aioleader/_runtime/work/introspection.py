"""Facts about a task that asyncio has no public API for, read from its private state.

If a later Python hides that state, each answer here becomes false. A task is then cancelled when it
could have been waited for, or waited for until the grace ends. Neither lets work outlive its term.
"""

import asyncio
import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

TASK_GROUPS_LEAK_CANCELS = sys.version_info < (3, 13)
"""When a task of a `TaskGroup` fails, the group cancels its parent, and may never withdraw that.
`Task.cancelling()` then stays raised for good, as if the parent were still being cancelled."""


def is_awaited_through_shield(task: "asyncio.Task[Any]") -> bool:
    """Whether some code awaits `shield(task)`, `shield(gather(task, ...))` or the like.

    A future that waits for another one adds a done callback to it. So follow the callbacks from
    future to future, and look for one that `asyncio.shield` has added.
    """
    futures: list[asyncio.Future[Any]] = [task]
    for future in futures:
        for callback, _ in getattr(future, "_callbacks", None) or ():
            if getattr(callback, "__qualname__", "").startswith("shield."):
                return True
            futures += [each for each in _futures_in(callback) if each not in futures]
    return False


def _futures_in(callback: object) -> Iterator["asyncio.Future[Any]"]:
    held = [getattr(callback, "__self__", None)]
    for cell in getattr(callback, "__closure__", None) or ():
        with suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    return (each for each in held if isinstance(each, asyncio.Future))


def shows_no_cancel(task: "asyncio.Task[Any]") -> bool:
    """Whether none of the task's coroutines is in a `finally` or an `except` for a cancel."""
    awaited: object = task.get_coro()
    while hasattr(awaited, "__wrapped__"):
        awaited = awaited.__wrapped__
    if not inspect.iscoroutine(awaited):
        return False
    while inspect.iscoroutine(awaited):
        if any(isinstance(each, asyncio.CancelledError) for each in gc.get_referents(awaited)):
            return False
        awaited = awaited.cr_await
    return True
