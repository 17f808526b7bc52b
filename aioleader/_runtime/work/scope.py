"""`Work`: all that runs on the strength of one right, such as a term."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from aioleader._aio import OwnThread, log, wait_uncancellable
from aioleader._core.errors import UsageError
from aioleader._runtime.work.callers import is_applications
from aioleader._runtime.work.context import Scopes, adopting, blocks_around, enclosing, in_job
from aioleader._runtime.work.pieces import Piece, Scope, Stage, TaskPiece
from aioleader._runtime.work.processes import ChildProcess
from aioleader._runtime.work.threads import PoolCall, ThreadCall, current_call
from aioleader._runtime.work.tree import Tree, descendants, stacks, until_gone, when_gone
from aioleader._runtime.work.uninterrupted import UninterruptedBlocks

T = TypeVar("T")


class Work:
    """
    Args:
        name: What the right is for, in the log.
        grace: How long the tasks that a failed job leaves behind have to clean up.
        error: Makes the exception for a block that was cancelled or outlived the right.
        valid: Whether the right still lasts.
        on_change: Called when the first piece of work starts, and when the last one ends.
    """

    def __init__(
        self,
        name: str,
        grace: float,
        error: Callable[[], Exception],
        valid: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self.name, self.grace = name, grace
        self.loop = asyncio.get_running_loop()
        self._error, self._valid = error, valid
        self._tree = Tree(on_change, self._stop_leftovers)
        self._pieces, self._stopper = self._tree.running, self._tree.stopper
        self.uninterrupted_blocks = UninterruptedBlocks(self._stopper)
        self._by_task: dict[object, TaskPiece] = {}
        self._blocks: dict[object, Scope] = {}  # The innermost that each task is in.
        # Made once and not for each task, which would keep the garbage collector busy.
        self._on_task_done, self._no_context = self._end_task, contextvars.Context()
        self._cut_short: dict[object, Scope] = {}  # Each task's last block, until it is gone.
        self._starting: TaskPiece | None = None
        """The piece whose task is being made. An eager task takes its first step meanwhile."""

    # What runs.

    @property
    def running(self) -> bool:
        return bool(self._pieces)

    @property
    def size(self) -> int:
        """How many pieces of it run."""
        return len(self._pieces)

    @property
    def is_cancelled(self) -> bool:
        return self._tree.stage is not Stage.RUNNING

    @property
    def runs_off_loop(self) -> bool:
        """Whether a thread or a child process of it is running. Any thread may ask."""
        return any(piece.runs_off_loop for piece in list(self._pieces))

    def includes(self, task: "asyncio.Task[Any] | None") -> bool:
        """Whether `task`, which the loop is running now, is part of it. Any thread may ask."""
        return task in self._by_task or task in self._blocks or self._starting is not None

    @property
    def encloses_caller(self) -> bool:
        """Whether the caller is part of this work, or a task started by it."""
        return self._piece_around_caller() is not None

    @property
    def caller_is_cleaning_up(self) -> bool:
        covered = self.uninterrupted_blocks.cover_caller
        return self.is_cancelled and self.encloses_caller and not covered

    def pieces_around_caller(self) -> list[Piece]:
        """Those that the caller runs in or was started by; for a task, its own comes first. Any
        thread may ask, also one of `run_in_executor`, which passes no context on."""
        nearest = (self._piece_around_caller(), current_call())
        return [piece for each in nearest if each for piece in each.ancestry()]

    def _piece_around_caller(self) -> Piece | None:
        with suppress(RuntimeError):  # The caller is a thread with no loop.
            if piece := self._piece_of(asyncio.current_task()):
                return piece
        return self._scope_among(enclosing.get())

    def _scope_among(self, scopes: Scopes) -> Piece | None:
        return next((scope for work, scope in scopes if work is self and scope.is_in_tree), None)

    def _piece_of(self, task: "asyncio.Task[Any] | None") -> TaskPiece | None:
        piece = self._blocks.get(task) or self._by_task.get(task)
        if piece is None and task and self._starting and not hasattr(self._starting, "task"):
            piece = self._by_task[task] = self._starting
            piece.task = task
        return piece

    def stacks(self) -> str:
        """Where each piece of the work is now."""
        return stacks(list(self._pieces))

    # Stopping it.

    def stop(self, *, spare_unwinding: bool = False, loop_is_closing: bool = False) -> None:
        """Cancel the work, but wait for its `uninterrupted()` blocks and its shielded tasks.

        A second cancel would cut a cleanup short. So `spare_unwinding` leaves out the blocks that
        someone else has cancelled already, and `loop_is_closing` the jobs too.
        """
        if self.is_cancelled:
            return  # A shard that is moving when its seat stops.
        self._tree.stage = Stage.STOPPING
        for piece in self._pieces:
            if isinstance(piece, Scope) and loop_is_closing:
                piece.cancelled_above = 0
            elif isinstance(piece, Scope) and piece.is_root and spare_unwinding:
                piece.cancelled_above = piece.cancelling_on_entry
        self._stopper.stop(self._pieces)
        self.uninterrupted_blocks.ask_to_give_way()

    def finish_stop(self) -> None:
        """The grace is over: send the cancels that `stop` held back or left out."""
        self.uninterrupted_blocks.end(self._pieces)
        self._stopper.end_grace(list(self._pieces))

    def cancel(self) -> None:
        """The right is lost: cancel all of the work now."""
        self._tree.stage = max(self._tree.stage, Stage.STOPPING)
        self.uninterrupted_blocks.end(self._pieces)
        self._stopper.cancel(list(self._pieces))

    def start_recancelling(self) -> None:
        """Cancel every task again and again until it has ended, as it may have swallowed a cancel,
        and kill the child processes."""
        self._tree.stage = Stage.FORCED
        self.uninterrupted_blocks.end(self._pieces)
        self._stopper.force(list(self._pieces))

    def cut_cleanup_short(self, turns: int = 100) -> None:
        """Cancel at each turn of the loop, so that no `await` in a cleanup completes.

        Only for so many turns: virtual time stands still meanwhile, and some work waits for it.
        """
        if self.running and turns:
            self.start_recancelling()
            self.loop.call_soon(self.cut_cleanup_short, turns - 1)

    def _stop_leftovers(self, failed: Piece) -> None:
        def force_if_stuck() -> None:
            if (stuck := descendants(failed)) and not self.is_cancelled:
                log.warning(
                    "%s: failed work cannot be tried again yet, because something that it started "
                    "still runs %g s after it was told to stop\n%s",
                    *(self.name, self.grace, stacks(stuck)),
                )
                self.uninterrupted_blocks.end(stuck)
                self._stopper.force(stuck)

        if not self.is_cancelled:
            failed.stage = Stage.STOPPING
            self._stopper.stop(descendants(failed))
            self.loop.call_later(self.grace, force_if_stuck)

    # Making code part of it.

    @contextmanager
    def block(self, *, is_root: bool = True) -> Iterator[Scope]:
        """Make the body of a `with` statement part of the work."""
        task = asyncio.current_task()
        if task is None:
            raise UsageError("leader work needs an asyncio task: start it with asyncio.run()")
        scope, outer_piece = Scope(is_root=is_root), self._piece_of(task)
        scope.task, scope.cancelling_on_entry = task, task.cancelling()
        if not is_root:
            scope.cancelled_above = scope.cancelling_on_entry
        outer_scopes, adopters = enclosing.get(), adopting.get()
        outer_block, self._blocks[task] = self._blocks.get(task), scope
        self._tree.add(scope, outer_piece or self._scope_among(outer_scopes))
        self._enter(scope)
        self.uninterrupted_blocks.extend_to(scope)
        failed = True
        try:
            try:
                yield scope
            finally:
                for _ in range(scope.cancels):
                    task.uncancel()
        except asyncio.CancelledError as cancellation:
            if task.cancelling() > scope.cancelling_on_entry or not scope.cancels:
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
            failed = False
        finally:
            enclosing.set(outer_scopes)
            adopting.set(adopters)
            self._blocks.pop(task, None)
            if outer_block and not outer_block.ended:
                self._blocks[task] = outer_block
            self._tree.end(scope, failed=failed)

    @asynccontextmanager
    async def repeatable_block(self) -> AsyncIterator[None]:
        """A block that may be entered again under the same right. If it raises or is cancelled,
        the next try waits until all that it started has stopped."""
        task, scope = asyncio.current_task(), None
        if earlier := self._cut_short.get(task):
            await until_gone(earlier)
            if not self._valid():
                raise self._error()
        try:
            with self.block() as scope:
                yield
        except Exception:
            if scope and not self.is_cancelled:
                await until_gone(scope)  # Here, since the next try may be in another task.
            raise
        finally:
            if scope and scope.children:  # A cancel is not held up, so that a timeout works.
                self._cut_short[task] = scope
                when_gone(scope, lambda: self._cut_short.pop(task, None))

    def spawn(
        self,
        job: Callable[[], Awaitable[object]],
        on_end: Callable[[BaseException | None, Scope], None],
        context: contextvars.Context,
        wrap: Callable[[Any], Any] | None = None,
    ) -> None:
        """Run `job` in a task. `on_end` gets its error; `None` if it returns or obeys a cancel."""

        async def run() -> None:
            if self._valid():  # An earlier job may have blocked the loop.
                await job()

        def done(task: "asyncio.Task[None]") -> None:
            error = _failure_of(task, cancelled_by_us=bool(scope.cancels))
            try:
                on_end(error, scope)
            finally:
                self._end_task(task, failed=error is not None)

        scope, context = Scope(is_root=True), context.copy()
        scope.wrap = wrap
        # The election may have been entered inside other work, of which its jobs are no part.
        context.run(enclosing.set, ())
        context.run(adopting.set, ())
        context.run(in_job.set, True)
        self._start(scope, run(), context, parent=None).add_done_callback(done)

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """From a job, await one try of `function` in a task and a scope of its own.

        It starts only once all that the job's earlier, failed tries left behind has stopped.
        """

        async def run() -> T:
            if not self._valid():
                raise self._error()
            return await function()

        def done(task: "asyncio.Task[T]") -> None:
            failed = task.cancelled() or task.exception() is not None
            if not failed:
                # What it leaves behind outlasts a later try's failure.
                self._tree.move(scope, None)
            self._end_task(task, failed=failed)

        await self.wait_for_failed_calls()
        scope, caller = Scope(is_root=False), self._piece_around_caller()
        task = self._start(scope, run(), contextvars.copy_context(), parent=caller)
        task.add_done_callback(done)
        return await task

    async def wait_for_failed_calls(self) -> None:
        """From a job, wait until all that its failed tries left behind has stopped."""
        caller = self._piece_around_caller()
        for earlier in list(caller.children or ()) if caller else []:
            if earlier.ended:
                await until_gone(earlier)

    def _start(
        self,
        scope: Scope,
        coroutine: Coroutine[Any, Any, T],
        context: contextvars.Context,
        parent: Piece | None,
    ) -> "asyncio.Task[T]":
        context.run(self._enter, scope)
        # Not create_task: under an eager task factory the coroutine would re-enter its caller.
        wrapped = scope.wrap(coroutine) if scope.wrap else coroutine
        scope.task = asyncio.Task(wrapped, name="aioleader job", context=context)
        self._by_task[scope.task] = scope
        self._tree.add(scope, parent)
        return scope.task

    def _enter(self, scope: Scope) -> None:
        for variable, value in self._variables_inside(scope).items():
            variable.set(value)

    def _variables_inside(self, piece: Piece) -> dict[contextvars.ContextVar[Any], Any]:
        """The context variables of code that runs in `piece`, which begins where the caller is."""
        if outer := self._scope_among(adopting.get()):
            piece.wrap = outer.wrap

        def with_piece(scopes: Scopes) -> Scopes:
            others = [each for each in scopes if each[0] is not self and each[0].running]
            return (*others, (self, piece))

        return {each: with_piece(each.get()) for each in (enclosing, adopting)}

    @asynccontextmanager
    async def uninterrupted(
        self, *, ends_in_cancel: bool = True, gives_way: Callable[[], bool] | None = None
    ) -> AsyncIterator[None]:
        """Hold back the cancel of `stop` from the caller's task and from all that is above it."""
        # Any other task has to become work itself, or the release would not wait for it.
        own = self._piece_of(asyncio.current_task())
        with nullcontext(own) if own else self.block(is_root=False) as piece:
            async with self.uninterrupted_blocks.block(
                list(piece.ancestry()), ends_in_cancel=ends_in_cancel, gives_way=gives_way
            ):
                yield

    async def wait_for_busy_siblings(self) -> None:
        """During a stop, wait for the `uninterrupted()` blocks that share a job with the caller."""
        piece = self._piece_around_caller()
        if piece and any(each.holds for each in piece.ancestry()):
            await self.uninterrupted_blocks.wait_for_siblings(list(piece.ancestry()))

    async def to_thread(self, function: Callable[[], T]) -> T:
        """Run sync code in a thread of its own. A cancellation waits for it."""
        call = self.thread_call(self._piece_around_caller(), asyncio.current_task())
        call.is_adopted = False
        try:
            result = await OwnThread("aioleader work").start(partial(call.run, function))
            return await wait_uncancellable(result)
        finally:
            call.interrupt()
            self._tree.end(call)

    # What the hooks find.

    def parent_within(self, scope: Piece) -> tuple[bool, Piece | None]:
        """Whether what the caller starts now is part of this work, and if so whose child it is."""
        task = asyncio.current_task()
        if piece := self._piece_of(task):
            return True, piece
        # The caller is a callback, or a task that was made without `create_task`.
        is_over = not self.running and (self.is_cancelled or not self._valid())
        is_foreign = task and not is_applications(task.get_coro())
        if is_over or is_foreign or not scope.adopts or asyncio.get_running_loop() is not self.loop:
            return False, None
        return True, scope if scope.is_in_tree else None

    def adopt_task(
        self,
        create: Callable[[Any], "asyncio.Task[T]"],
        scope: Piece,
        parent: Piece | None,
        is_shielded: bool,
        coroutine: Any,
    ) -> "asyncio.Task[T]":
        piece, outer = TaskPiece(), self._starting
        if is_shielded and self._valid():
            piece.is_shielded = True
        self._tree.add(piece, parent)
        self._starting = piece
        try:
            task = piece.task = create(scope.wrap(coroutine) if scope.wrap else coroutine)
        except BaseException:
            self._tree.end(piece)
            raise
        finally:
            self._starting = outer
        self._by_task[task] = piece
        task.add_done_callback(self._on_task_done, context=self._no_context)
        if piece.stage:
            # On Python 3.11, `wait_for` drops a cancel if its task has finished, which over a
            # queue with a backlog it always has. Forced work gets no new task, which ends that.
            self._stopper.review([piece])
        return task

    def thread_call(self, parent: Piece | None, caller: "asyncio.Task[Any] | None") -> ThreadCall:
        # After a loss only a cleanup starts a thread. Other work is just late, as after a freeze.
        # So close to the expiry that work is being forced, any thread would end the process.
        def may_start() -> bool:
            return self._valid() or (is_cleanup and self._tree.stage is not Stage.FORCED)

        is_cleanup = self.is_cancelled
        call = ThreadCall(self._error, may_start, caller)
        call.variables = {blocks_around: blocks_around.get(), **self._variables_inside(call)}
        self.add_call(call, parent)
        return call

    def add_call(self, call: PoolCall, parent: Piece | None) -> None:
        self._tree.add(call, parent)
        call.when_done(partial(self._tree.end, call))

    def add_process(
        self, transport: asyncio.SubprocessTransport, parent: Piece | None
    ) -> ChildProcess:
        child = ChildProcess(transport, lambda: self._tree.end(child))
        self._tree.add(child, parent)
        self._stopper.review([child])
        return child

    def disown(self, scope: Scope) -> None:
        """What `scope` has started is no longer work, unless it has asked for that itself."""
        scope.adopts = False
        while scope.children:  # The children of a piece that is taken out move up to here.
            for piece in list(scope.children):
                if not piece.is_adopted or piece.holds:
                    self._tree.move(piece, None)
                    self._stopper.review([piece])
                    continue
                piece.adopts = False
                if isinstance(piece, ChildProcess):
                    piece.forget()
                elif isinstance(piece, TaskPiece):
                    del self._by_task[piece.task]
                self._tree.end(piece)

    def _end_task(self, task: "asyncio.Task[Any]", *, failed: bool = False) -> None:
        if piece := self._by_task.pop(task, None):  # Else it was disowned.
            self._tree.end(piece, failed=failed)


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
