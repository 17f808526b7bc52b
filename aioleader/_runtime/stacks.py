"""Where a thread or a task is now, for the log."""

import asyncio
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def thread_stack(thread: int | None) -> str:
    frame = sys._current_frames().get(thread or 0)  # noqa: SLF001  A documented function.
    return "".join(traceback.format_stack(frame)) if frame else "  (a thread that has not started)"


def awaiting_frames(task: "asyncio.Task[Any]") -> Iterator[FrameType]:
    """`Task.get_stack` shows only the outermost frame of a waiting task, so follow its awaits."""
    awaited: object = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None)


def task_stack(task: "asyncio.Task[Any]") -> str:
    frames = ((frame, frame.f_lineno) for frame in awaiting_frames(task))
    return "".join(traceback.StackSummary.extract(frames).format())
