"""A `Piece` is one task, thread call or child process of some work. It knows when to be stopped.

The parent of a piece is the piece that started it. A cancelled parent usually cancels its children
itself, as `gather` and `TaskGroup` do, or else needs them during its cleanup. A second cancel from
us would cut a child's cleanup short. So a child is left alone until its parent has ended.
"""

import asyncio
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from aioleader._aio import Notifier
from aioleader._runtime.stacks import task_stack
from aioleader._runtime.work import introspection


class Stage(IntEnum):
    """How far the stop of a piece has come. It only ever increases."""

    RUNNING = 0
    STOPPING = 1
    """It is cancelled or signalled once, normally after the task that started it has ended."""
    OVERDUE = 2
    """It is interrupted even if the task that started it still runs, since the term is lost or
    `shutdown_grace` is over."""
    RECANCELLING = 3
    """A task is cancelled again and again until it has ended, and a child process is killed."""


class Piece:
    """One task, `with` block, thread call or child process that runs as work.

    The defaults are class attributes. Every `create_task` inside a term makes a piece, and most
    pieces never change them, so this is faster than setting slots in `__init__`.
    """

    parent: "Piece | None" = None
    """The task or block that started this one, or else the nearest above it that still runs. One
    that has failed stays the parent until this one has stopped."""
    children: "dict[Piece, None] | None" = None
    ended = False
    stage = Stage.RUNNING
    holds = 0
    """How many open `uninterrupted()` blocks a cancel of this piece would interrupt."""
    holds_ended: Notifier | None = None
    """Notified when `holds` falls to 0. The first task that waits for that creates it."""
    is_cleanup = False
    """Whether it was started by a cleanup, that is, after its parent had been cancelled."""
    is_adopted = True
    """True if `hooks.py` saw it start. False if aioleader itself made it, as for `lead()`."""
    adopts = True
    """Whether what it starts becomes work too. `Work.disown` turns this off."""
    wrap: Callable[[Any], Any] | None = None
    """Applied to the coroutine of each task that it starts, so that `FakeCluster` can freeze it."""
    on_gone: tuple[Callable[[], object], ...] = ()
    """Called once it has ended and has no children left."""

    @property
    def is_in_tree(self) -> bool:
        return not self.ended or bool(self.children)

    @property
    def is_cancelled(self) -> bool:
        """Whether it is a task that has been cancelled, by us or by other code."""
        return False

    @property
    def runs_off_loop(self) -> bool:
        """Whether it is running in another thread or process right now. This is thread-safe."""
        return False

    def ancestry(self) -> Iterator["Piece"]:
        """This piece, its parent, and so on."""
        piece: Piece | None = self
        while piece:
            yield piece
            piece = piece.parent

    def begin_stop(self, *, lost: bool) -> None:
        """Called when the work is told to stop, before anything is cancelled or signalled, so that
        a subclass can record its state. `lost` is true if the term was lost, not given up."""

    def poll(self) -> None:
        """Called every 100 ms while the work is stopping, until this is cancelled or signalled."""

    def finish_stop(self) -> None:
        """Called if this still runs `shutdown_grace` seconds after it was asked to stop."""

    def is_due(self) -> bool:
        """During a stop, whether to cancel or signal this now, or to go on waiting."""
        return self.parent is None or self.parent.ended or self.stage >= Stage.OVERDUE

    def interrupt(self) -> None:
        raise NotImplementedError

    def describe_if_busy(self) -> str | None:
        """A name for the log if stopping the work would cut this task or process short."""
        return None

    def stack(self) -> str:
        """Where it is now, for the log."""
        raise NotImplementedError


class TaskPiece(Piece):
    """A task that work has started.

    We do not cancel a task that other code is cancelling already, because a second cancel would
    interrupt its cleanup. The sign of that is `Task.cancelling()`, which counts the cancels that
    have not been withdrawn. But a count above 0 does not always mean that the task is ending:

        the cancel came from                        so we
        an `asyncio.timeout` inside the task        poll, and cancel when the count has fallen again
        a `TaskGroup` that never withdrew it        ignore it, once `poll` finds no cleanup running
        anyone, before a stop whose grace is over   ignore it: that cleanup has had its time
        anyone, before a loss                       ignore it: there is no time for that cleanup

    To ignore cancels is to raise `ignored_cancels` to their count. Only a higher count then spares
    the task, as when its parent passes our own cancel on.
    """

    task: "asyncio.Task[Any]"
    """This attribute is missing until `create_task` has returned."""
    is_root = False
    """True for a job or a block, which is cancelled without waiting for a parent."""
    is_shielded = False
    """True under `asyncio.shield`. Unless the term is lost, a stop gives it `shutdown_grace`."""
    cancels = 0
    """How often we have called `Task.cancel()`."""
    ignored_cancels = 0
    """How many of the cancels in `Task.cancelling()` do not mean that the task is ending."""
    _cancels_before_stop = 0

    @property
    def _has_task(self) -> bool:
        return hasattr(self, "task")

    @property
    def _is_being_cancelled(self) -> bool:
        return self._has_task and self.task.cancelling() > self.ignored_cancels

    @property
    def is_cancelled(self) -> bool:
        if self.cancels:
            return True
        # Our stop does not reach tasks that an `uninterrupted()` block protects. So a cancel of
        # such a task comes from something else, such as a timeout, and does not count.
        return self._is_being_cancelled and not any(each.holds for each in self.ancestry())

    def begin_stop(self, *, lost: bool) -> None:
        if not self._has_task:
            return
        self._cancels_before_stop = self.task.cancelling()
        if lost:  # A loss leaves no grace, for an earlier cleanup or for a shielded task.
            self.finish_stop()
        elif not (self.is_root or self.is_shielded):
            self.is_shielded = introspection.is_awaited_through_shield(self.task)

    def poll(self) -> None:
        """Before Python 3.13, a failed `TaskGroup` can leave `Task.cancelling()` raised for good.

        If the task had really been cancelled before our stop began, it would now be in its cleanup,
        or a task that it started would be cancelled. If neither is so, the value is stale, and we
        ignore it.
        """
        if (
            introspection.TASK_GROUPS_LEAK_CANCELS
            and self.is_adopted
            and self._cancels_before_stop > self.ignored_cancels
            and not any(child.is_cancelled for child in self.children or ())
            and introspection.shows_no_cancel(self.task)
        ):
            self.ignored_cancels = self._cancels_before_stop

    def finish_stop(self) -> None:
        self.ignored_cancels = max(self.ignored_cancels, self._cancels_before_stop)
        self.is_shielded = False

    def is_due(self) -> bool:
        if not self._has_task:
            return False
        if self.stage is Stage.RECANCELLING:
            return True
        if self.holds or self.is_shielded or self._is_being_cancelled:
            return False
        return self.is_root or super().is_due()

    def interrupt(self) -> None:
        if self.task is asyncio.current_task():
            # A block may end before its next await, and the cancel would then hit the code after
            # it. So wait until the task has yielded, and check then that the block is still open.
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
        function = getattr(task.get_coro(), "__qualname__", "a coroutine")
        return f"the task {task.get_name()!r} ({function})"

    def stack(self) -> str:
        return task_stack(self.task) if self._has_task else "  (a task that is just starting)"


class Scope(TaskPiece):
    """A job, a scheduled run or a block. If it fails, all that it started is stopped."""

    is_adopted = False
    on_end: "Callable[[BaseException | None, Scope], None] | None" = None
    """Only a job has this callback. See `Work.spawn`."""

    def __init__(self, *, is_root: bool) -> None:
        self.is_root = is_root
        self.heeds_other_cancels = not is_root
        """A job or a block is cancelled at once, even if other code has cancelled it too, since
        that is usually just a timeout inside it. `Work.stop` sets this flag in the two cases where
        that other cancel must be left to finish."""

    @property
    def _is_being_cancelled(self) -> bool:
        return self.heeds_other_cancels and super()._is_being_cancelled
