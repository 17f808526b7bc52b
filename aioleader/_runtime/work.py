"""The work scope: users' code that runs only while some right lasts, and its cancellation.

Work is cancelled with `Task.cancel()` and `uncancel()`, as `asyncio.timeout` does. An anyio
cancel scope would cancel every later await too, and so cut `finally: await flush()` short.
"""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import partial
from math import inf
from typing import Any, TypeVar

import attrs

from aioleader._aio import wait_uncancellable, without_stop_iteration
from aioleader._core.errors import UsageError
from aioleader._runtime.stacks import task_stack, thread_stack
from aioleader._runtime.uninterrupted import UninterruptedBlocks
from aioleader._runtime.wait_for import interrupt_wait_for

T = TypeVar("T")

CANCEL_EVERY = 0.1
TIME_TO_PASS_ON = 0.01
"""After a loss, how long a job has to pass its cancel on to a child before we cancel that too."""

Postpone = Callable[[Callable[[], None]], bool]
"""May put a cancel off: it then returns true, and calls its argument when the time has come."""

_enclosing: contextvars.ContextVar[tuple["_Piece", ...]] = contextvars.ContextVar(
    "aioleader_work", default=()
)
"""The blocks and jobs that the caller is inside. Tasks and threads inherit them."""
_caller_gave_up: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar(
    "aioleader_caller", default=lambda: False
)


def caller_gave_up() -> bool:
    """In a thread of `Work.to_thread`: whether the task that awaits it has been cancelled."""
    return _caller_gave_up.get()()


def caller_is_work() -> bool:
    """Whether the caller is inside some term's job or block, or a task started by one."""
    return bool(_enclosing.get())


@attrs.define(eq=False)
class _Piece:
    """A block or a job, with its task; or sync code, with its thread once it has one."""

    task: "asyncio.Task[Any] | None" = None
    thread: int | None = None
    cancels: int = 0  # How often we called `Task.cancel()`, and so must call `uncancel()`.
    postpone: Postpone | None = None
    cancelling: float = inf  # For a block: what `Task.cancelling()` gave on entry.
    spared: bool = False  # By `stop`, as it seemed to be cancelled already.
    on_end: list[Callable[[], None]] = attrs.Factory(list)


class Work:
    """All that runs on the strength of one right, such as a term.

    Args:
        error: Makes the exception for a block that was cancelled or outlived the right.
        valid: Whether the right still lasts.
        on_change: Called when the first piece of work starts, and when the last one ends.
    """

    def __init__(
        self,
        error: Callable[[], Exception],
        valid: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self.uninterrupted_blocks = UninterruptedBlocks()
        self._cancelled = False
        self._error, self._valid, self._on_change = error, valid, on_change
        self._pieces: set[_Piece] = set()
        self._recancelling = ExitStack()  # Closed when the last piece ends.
        self._recancel_timer: asyncio.TimerHandle | None = None

    @property
    def running(self) -> bool:
        return bool(self._pieces)

    @property
    def encloses_caller(self) -> bool:
        """Whether the caller is part of this work, or a task started by it."""
        return not self._pieces.isdisjoint(_enclosing.get())

    @property
    def caller_is_cleaning_up(self) -> bool:
        return (
            self._cancelled and self.encloses_caller and not self.uninterrupted_blocks.cover_caller
        )

    def cancel(self) -> None:
        """Cancel all of the work now."""
        self._cancelled = True
        self.uninterrupted_blocks.end(deliver=False)
        for piece in self._pieces:
            self._cancel_safely(piece)

    def stop(self, *, spare_unwinding: bool) -> None:
        """Cancel the work, but wait for its `uninterrupted()` blocks.

        `spare_unwinding` leaves out the blocks that someone else has cancelled already.
        """
        if self._cancelled:
            return  # A shard that is moving when its seat stops. Its cleanup is not cut short.
        self._cancelled = True
        for piece in self._pieces:
            if spare_unwinding and piece.task and piece.task.cancelling() > piece.cancelling:
                piece.spared = True
            elif not self.uninterrupted_blocks.hold_back(
                piece, partial(self._cancel_safely, piece)
            ):
                self._cancel_safely(piece)

    def finish_stop(self) -> None:
        """The grace is over: send the cancels that `stop` held back or left out."""
        self.uninterrupted_blocks.end(deliver=True)
        for piece in self._pieces:
            if piece.spared and not piece.cancels:
                self._cancel_safely(piece)

    @asynccontextmanager
    async def uninterrupted(self, *, ends_in_cancel: bool = True) -> AsyncIterator[None]:
        """Hold back the cancel of `stop` from the jobs and blocks that the caller is inside."""
        around, task = self._pieces.intersection(_enclosing.get()), asyncio.current_task()
        cancelling, parents = task.cancelling() if task else 0, set(around)

        def leave_to_parent(retry: Callable[[], None]) -> bool:
            """A parent mostly passes its cancel on, and ours would then be a second one."""

            def retry_unless_passed_on() -> None:
                if task and task.cancelling() <= cancelling:
                    retry()

            def stop_waiting() -> None:
                parents.clear()
                retry_unless_passed_on()

            parent = next(iter(self._pieces & parents), None)
            if parent:
                parent.on_end.append(retry_unless_passed_on)
                if not self._valid():
                    asyncio.get_running_loop().call_later(TIME_TO_PASS_ON, stop_waiting)
            return parent is not None

        # Any other task has to become work itself, or the release would not wait for it once
        # those have ended.
        is_work = any(piece.task is task for piece in around)
        with nullcontext() if is_work else self.block(postpone=leave_to_parent):
            pieces = self._pieces.intersection(_enclosing.get())
            async with self.uninterrupted_blocks.block(pieces, ends_in_cancel=ends_in_cancel):
                yield

    def start_recancelling(self) -> None:
        """Cancel the work again and again until it has ended, as it may have swallowed a cancel."""
        if self.running and not self._recancel_timer:
            self._recancelling.enter_context(interrupt_wait_for(lambda: self.encloses_caller))
            self._cancel_again()

    def cut_cleanup_short(self, turns: int = 100) -> None:
        """For `FakeCluster.kill`: cancel at each turn, so that no `await` in a cleanup completes.

        Only for so many turns: virtual time stands still meanwhile, and some work waits for it.
        """
        if self.running and turns:
            self.cancel()
            asyncio.get_running_loop().call_soon(self.cut_cleanup_short, turns - 1)
        else:
            self.start_recancelling()

    def _cancel_again(self) -> None:
        loop = asyncio.get_running_loop()
        self._recancel_timer = loop.call_later(CANCEL_EVERY, self._cancel_again)
        self.cancel()

    def _cancel_safely(self, piece: _Piece) -> None:
        if piece.task is asyncio.current_task():
            # The block may end before its next await, and the cancel would then leak out.
            asyncio.get_running_loop().call_soon(self._cancel, piece)
        else:
            self._cancel(piece)

    def _cancel(self, piece: _Piece) -> None:
        if piece not in self._pieces or piece.task is None:
            return
        if (
            not (piece.postpone and piece.postpone(lambda: self._cancel(piece)))
            and piece.task.cancel()
        ):
            piece.cancels += 1

    @contextmanager
    def block(self, postpone: Postpone | None = None) -> Iterator[None]:
        """Make the body of a `with` statement part of the work."""
        task = asyncio.current_task()
        if task is None:
            raise UsageError("leader work needs an asyncio task: start it with asyncio.run()")
        cancelling, outside = task.cancelling(), _enclosing.get()
        piece = _Piece(task, postpone=postpone, cancelling=cancelling)
        _enclosing.set((*outside, piece))
        self.uninterrupted_blocks.extend_to(piece)
        self._add(piece)
        try:
            try:
                yield
            finally:
                for _ in range(piece.cancels):
                    task.uncancel()
        except asyncio.CancelledError as cancellation:
            if task.cancelling() > cancelling or not piece.cancels:
                raise
            raise self._error() from cancellation
        except ExceptionGroup as group:
            error = self._error()
            if self._valid() or group.split(type(error))[1]:
                raise
            raise error from group  # The tasks of a task group found the right gone.
        else:
            if not self._valid():
                raise self._error()
        finally:
            _enclosing.set(outside)
            self._remove(piece)

    def spawn(
        self,
        job: Callable[[], Awaitable[object]],
        on_end: Callable[[BaseException | None], None],
        context: contextvars.Context,
    ) -> None:
        """Run `job` in a task. `on_end` gets its error; `None` if it returns or obeys `cancel`."""

        async def run() -> None:
            _enclosing.set((piece,))
            if self._valid():  # An earlier job may have blocked the loop.
                await job()

        def done(task: "asyncio.Task[None]") -> None:
            try:
                on_end(_failure_of(task, cancelled_by_us=bool(piece.cancels)))
            finally:
                self._remove(piece)

        task = asyncio.Task(run(), name="aioleader job", context=context.copy())
        task.add_done_callback(done)
        piece = _Piece(task)
        self._add(piece)

    async def to_thread(self, function: Callable[[], T]) -> T:
        """Run sync code as work. It cannot be cancelled, so a cancellation waits for it."""

        def run() -> T:
            piece.thread = threading.get_ident()
            _caller_gave_up.set(lambda: bool(caller and caller.cancelling() > cancelling))
            return without_stop_iteration(function)

        piece, caller = _Piece(), asyncio.current_task()
        cancelling = caller.cancelling() if caller else 0
        self._add(piece)
        try:
            context = contextvars.copy_context()
            return await wait_uncancellable(
                asyncio.get_running_loop().run_in_executor(None, context.run, run)
            )
        finally:
            self._remove(piece)

    def _add(self, piece: _Piece) -> None:
        self._pieces.add(piece)
        if len(self._pieces) == 1:
            self._on_change()

    def _remove(self, piece: _Piece) -> None:
        self._pieces.remove(piece)
        for callback in piece.on_end:
            callback()
        if not self._pieces:
            if self._recancel_timer:
                self._recancel_timer.cancel()
            self._recancelling.close()
            self._on_change()

    def stacks(self) -> str:
        """Where each piece of the work is now."""
        return "\n".join(
            task_stack(piece.task) if piece.task else thread_stack(piece.thread)
            for piece in list(self._pieces)
        )


def _failure_of(task: "asyncio.Task[None]", *, cancelled_by_us: bool) -> BaseException | None:
    try:
        task.result()
    except asyncio.CancelledError as error:
        if task.cancelling():
            return None if cancelled_by_us else error
        stray = RuntimeError("something that the job awaited was cancelled")
        stray.__cause__ = error
        return stray
    except BaseException as error:
        return error
    return None
