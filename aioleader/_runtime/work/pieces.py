"""The pieces that work consists of, and when each is due to be stopped.

Each piece has the piece that started it as its parent. A parent usually passes its own cancel on,
as `gather` and `TaskGroup` do, or needs its children during its cleanup. A second cancel from us
would cut the child's cleanup short. So a child is left alone until its parent has ended.
"""

import asyncio
from collections.abc import Callable, Iterator
from enum import IntEnum
from math import inf
from typing import Any

from aioleader._runtime.stacks import task_stack
from aioleader._runtime.work import introspection


class Stage(IntEnum):
    """How far the stop of a piece has come."""

    RUNNING = 0
    STOPPING = 1
    """It is stopped in its turn, once."""
    OVERDUE = 2
    """It no longer waits for its parent, since the term is lost or the grace is over."""
    FORCED = 3
    """It is cancelled again and again, or killed, until it has ended."""


class Piece:
    """One thing that runs as work. The defaults are on the class, which makes a task cheaper."""

    parent: "Piece | None" = None
    """The nearest piece above it that still runs, or that failed and so has it stopped."""
    children: "dict[Piece, None] | None" = None
    ended = False
    stage = Stage.RUNNING
    holds = 0
    """How many `uninterrupted()` blocks its cancel would interrupt."""
    is_cleanup = False
    """Whether its parent had already been cancelled when it started."""
    is_adopted = True
    """Whether a hook found it. The others were made work by a call to aioleader."""
    adopts = True
    """False once what it starts from now on has been declared to be no work."""
    wrap: Callable[[Any], Any] | None = None
    """Applied to the coroutine of each task that it starts, so that `FakeCluster` can freeze it."""
    on_gone: tuple[Callable[[], object], ...] = ()
    """Called once it has ended and has no children left."""

    @property
    def is_in_tree(self) -> bool:
        return not self.ended or bool(self.children)

    @property
    def is_orphan(self) -> bool:
        return self.parent is None or self.parent.ended

    @property
    def is_cancelled(self) -> bool:
        """Whether a stop has reached it, from us or through its parent."""
        return False

    @property
    def runs_off_loop(self) -> bool:
        """Whether it is running in another thread or process right now. Any thread may ask."""
        return False

    def ancestry(self) -> Iterator["Piece"]:
        """This piece, its parent, and so on."""
        piece: Piece | None = self
        while piece:
            yield piece
            piece = piece.parent

    def begin_stop(self, *, lost: bool) -> None:
        """Take note of its state, before any cancel of this stop is sent."""

    def look_again(self) -> None:
        """Some time has passed since the stop began, and it is still waiting for its turn."""

    def end_grace(self) -> None:
        """A voluntary stop has waited long enough."""

    def is_due(self) -> bool:
        """Whether to interrupt it now. It is asked from `Stage.STOPPING` on."""
        return self.is_orphan or self.stage >= Stage.OVERDUE

    def interrupt(self) -> None:
        raise NotImplementedError

    def describe_if_busy(self) -> str | None:
        """Its name for the log, if a stop would cut it short."""
        return None

    def stack(self) -> str:
        """Where it is now, for the log."""
        raise NotImplementedError


class TaskPiece(Piece):
    """A task that work has started."""

    task: "asyncio.Task[Any]"
    """It is missing while `create_task` has not returned."""
    is_root = False
    """True for a job or a block, which is cancelled without waiting for a parent."""
    is_shielded = False
    cancels = 0
    """How often we have called `Task.cancel()`."""
    cancelled_above: float = 0
    """While `Task.cancelling()` is higher than this, someone else has cancelled the task. That may
    be only a timeout inside it, so the count is looked at again until the task has ended."""
    _cancelling_at_stop = 0

    @property
    def is_cancelled(self) -> bool:
        if self.cancels:
            return True
        held = any(each.holds for each in self.ancestry())
        return not held and self._has_task and self.task.cancelling() > self.cancelled_above

    @property
    def _has_task(self) -> bool:
        return hasattr(self, "task")

    def begin_stop(self, *, lost: bool) -> None:
        if not self._has_task:
            return
        self._cancelling_at_stop = self.task.cancelling()
        if lost:  # A loss also cancels a cleanup that an earlier cancel began.
            self.end_grace()
        elif not self.is_root:
            self.is_shielded = self.is_shielded or introspection.is_awaited_through_shield(
                self.task
            )

    def look_again(self) -> None:
        """By now a real cancel from before the stop would show, here or in a child."""
        if (
            introspection.TASK_GROUPS_LEAK_CANCELS
            and self.is_adopted
            and self._cancelling_at_stop > self.cancelled_above
            and not any(child.is_cancelled for child in self.children or ())
            and introspection.shows_no_cancel(self.task)
        ):
            self._disbelieve_earlier_cancels()

    def end_grace(self) -> None:
        self._disbelieve_earlier_cancels()
        self.is_shielded = False

    def _disbelieve_earlier_cancels(self) -> None:
        self.cancelled_above = max(self.cancelled_above, self._cancelling_at_stop)

    def is_due(self) -> bool:
        if not self._has_task:
            return False
        if self.stage is Stage.FORCED:
            return True
        if self.holds or self.is_shielded or self.task.cancelling() > self.cancelled_above:
            return False
        return self.is_root or super().is_due()

    def interrupt(self) -> None:
        if self.task is asyncio.current_task():
            # A block may end before its next await, and the cancel would then leak out of it.
            self.task.get_loop().call_soon(self._cancel)
        else:
            self._cancel()

    def _cancel(self) -> None:
        if not self.ended and self.task.cancel():
            self.cancels += 1

    def describe_if_busy(self) -> str | None:
        task = self.task
        if task.done() or task.cancelling() or self.is_shielded:
            return None
        function = getattr(self.task.get_coro(), "__qualname__", "a coroutine")
        return f"the task {self.task.get_name()!r} ({function})"

    def stack(self) -> str:
        return task_stack(self.task) if self._has_task else "  (a task that is just starting)"


class Scope(TaskPiece):
    """A job, a scheduled run or a block. If it fails, all that it started is stopped."""

    is_adopted = False
    cancelling_on_entry: float = inf
    """For a block, what `Task.cancelling()` gave on entry."""

    def __init__(self, *, is_root: bool) -> None:
        self.is_root = is_root
        if is_root:
            self.cancelled_above = inf
