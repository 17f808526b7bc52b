"""`Work`: all the code that may run only during one term, and the steps that stop it."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar, cast

from aioleader._aio import OwnThread, wait_uncancellable
from aioleader._core.errors import UsageError
from aioleader._core.units import LEAST_GRACE
from aioleader._log import log
from aioleader._runtime.work.callers import is_applications
from aioleader._runtime.work.context import Scopes, adopting, blocks_around, enclosing, in_job
from aioleader._runtime.work.orphans import Orphans
from aioleader._runtime.work.pieces import Piece, Scope, Stage, TaskPiece
from aioleader._runtime.work.processes import ChildProcess
from aioleader._runtime.work.threads import PoolCall, ThreadCall, current_call
from aioleader._runtime.work.tree import Tree, descendants, stacks, until_gone, when_gone
from aioleader._runtime.work.uninterrupted import UninterruptedBlocks

T = TypeVar("T")


class Work:
    """The jobs and blocks of one term, with the tasks, thread calls and processes that they start.

    The owner stops it in these steps, and may skip any of them:

        step                 when                        what it does
        stop                 a voluntary stop begins     cancels once, and lets cleanups finish
        finish_stop          its grace is over           sends the cancels that `stop` delayed
        cancel               the term is lost            cancels everything once, cleanups too
        start_recancelling   the Lease expires soon      cancels every 100 ms, and kills processes
        cut_cleanup_short    the process is about to end cancels in each iteration of the loop

    `UpstreamSelector` uses it too, and there the selection of one upstream stands for the term.

    Args:
        name: The name of the election, for the log.
        grace: How long the tasks that a failed job leaves behind have to clean up.
        error: Makes the exception for a block that was cancelled or that outlived the term.
        valid: Whether the term still lasts.
        on_change: Called whenever `running` changes.
    """

    # A process can have one `Work` for each of thousands of shards or keys, so keep it small.
    __slots__ = (
        "_blocks",
        "_by_task",
        "_error",
        "_failed_blocks",
        "_on_task_done",
        "_starting",
        "_stopper",
        "_tree",
        "_valid",
        "grace",
        "loop",
        "name",
        "uninterrupted_blocks",
    )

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
        self._stopper = self._tree.stopper
        self.uninterrupted_blocks = UninterruptedBlocks(self._stopper)
        self._by_task: dict[object, TaskPiece] = {}
        self._blocks: dict[object, Scope] = {}
        """For each task that is inside a `block()`, the innermost such block."""
        self._failed_blocks: dict[object, Scope] = {}
        """For each task, its last `repeatable_block()`, while something that it started runs on."""
        self._starting: TaskPiece | None = None
        """Stands for the task that `create_task` is making right now. An eager task starts to run
        before that call returns."""
        self._on_task_done: tuple[Callable[[Any], None], contextvars.Context] | None = None
        """The done callback of all tasks that the work starts, and its context. They are made on
        first use, and shared because two more objects for each task would keep the garbage
        collector busy."""

    # What runs.

    @property
    def running(self) -> bool:
        return bool(self._tree.running)

    @property
    def size(self) -> int:
        """How many of its tasks, blocks, thread calls and child processes are running."""
        return len(self._tree.running)

    @property
    def is_cancelled(self) -> bool:
        return self._tree.stage is not Stage.RUNNING

    @property
    def is_recancelling(self) -> bool:
        return self._tree.stage is Stage.RECANCELLING

    @property
    def runs_off_loop(self) -> bool:
        """Whether this work has a thread or a child process running. This is thread-safe."""
        return any(piece.runs_off_loop for piece in list(self._tree.running))

    def includes(self, task: "asyncio.Task[Any] | None") -> bool:
        """Whether `task`, which the loop is running now, is part of this work. Thread-safe."""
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
        """The task, block or thread call that the caller runs in, then those that started it.

        This works in any thread, also in one of `run_in_executor`, which inherits no context.
        """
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
            # This is an eager task in its first step, for which `create_task` has not returned yet.
            piece = self._by_task[task] = self._starting
            piece.task = task
        return piece

    def stacks(self) -> str:
        """Where each of its tasks and threads is now, for the log."""
        return stacks(list(self._tree.running))

    # Stopping the work.

    def stop(self, *, spare_unwinding: bool = False, loop_is_closing: bool = False) -> None:
        """Cancel the work, but wait for its `uninterrupted()` blocks and its shielded tasks.

        Jobs and blocks are normally cancelled at once. In two cases other code has done that
        already, and a second cancel would cut their cleanup short.

        Args:
            spare_unwinding: The stop comes from a cancel of the task that runs the election, which
                may have reached the blocks too. Skip each block that is being cancelled.
            loop_is_closing: `asyncio.run` has cancelled every task. Skip such jobs as well.
        """
        if self.is_cancelled:
            return  # For example, the replica stops while it is already giving this shard up.
        self._tree.stage = Stage.STOPPING
        for piece in self._tree.running:
            if isinstance(piece, Scope):
                is_block = piece.on_end is None
                piece.heeds_other_cancels |= loop_is_closing or (spare_unwinding and is_block)
        self._stopper.stop(self._tree.running)
        self.uninterrupted_blocks.ask_to_give_way()

    def finish_stop(self) -> None:
        """`shutdown_grace` is over: send the cancels that `stop` delayed or skipped."""
        self.stop()  # With thousands of shards and a short grace, `stop` may not have run yet.
        self.uninterrupted_blocks.end(self._tree.running)
        self._stopper.finish_stop(list(self._tree.running))

    def cancel(self) -> None:
        """The term is lost: cancel all of the work now."""
        self._tree.stage = max(self._tree.stage, Stage.STOPPING)
        self.uninterrupted_blocks.end(self._tree.running)
        self._stopper.cancel(list(self._tree.running))

    def start_recancelling(self) -> None:
        """Cancel every task again and again until it has ended, as it may have swallowed a cancel,
        and kill the child processes."""
        self._tree.stage = Stage.RECANCELLING
        self.uninterrupted_blocks.end(self._tree.running)
        self._stopper.start_recancelling(list(self._tree.running))

    def cut_cleanup_short(self, iterations: int = 100) -> None:
        """Cancel in each iteration of the event loop, so that no `await` in a cleanup completes.

        The number of iterations is limited, because on virtual time the clock does not advance
        while the loop is busy, and some work can end only when the clock does.
        """
        if self.running and iterations:
            self.start_recancelling()
            self.loop.call_soon(self.cut_cleanup_short, iterations - 1)

    def _stop_leftovers(self, failed: Piece) -> None:
        """A job or a block has failed while things that it started still run. Stop those, and
        after `shutdown_grace` keep cancelling them, because the next try is waiting for their
        end."""

        def recancel_if_stuck() -> None:
            if (stuck := descendants(failed)) and not self.is_cancelled:
                log.warning(
                    "%s: failed work cannot be tried again yet, because something that it started "
                    "still runs %g s after it was told to stop\n%s",
                    *(self.name, self.grace, stacks(stuck)),
                )
                self.uninterrupted_blocks.end(stuck)
                self._stopper.start_recancelling(stuck)

        if not self.is_cancelled:
            failed.stage = Stage.STOPPING
            self._stopper.stop(descendants(failed))
            self.loop.call_later(self.grace, recancel_if_stuck)

    # Making code part of the work.

    @contextmanager
    def block(self, *, is_root: bool = True) -> Iterator[Scope]:
        """Make the body of a `with` statement part of the work.

        As with `asyncio.timeout`, a stop cancels the task and the block turns that cancel into an
        ordinary exception, `error()`. It also raises that if the body ends after the term has.
        """
        task = asyncio.current_task()
        if task is None:
            raise UsageError("leader work needs an asyncio task: start it with asyncio.run()")
        scope, outer_piece = Scope(is_root=is_root), self._piece_of(task)
        scope.task = task
        scope.ignored_cancels = cancels_on_entry = task.cancelling()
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
            if task.cancelling() > cancels_on_entry or not scope.cancels:
                raise  # Other code has cancelled the task, so the cancel has to go on.
            raise self._error() from cancellation
        except ExceptionGroup as group:
            error = self._error()
            if self._valid() or group.split(type(error))[1]:
                raise
            raise error from group  # Every error in the group says that the term has ended.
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
        """A block that may be entered again in the same term. If it raises or is cancelled,
        the next try waits until all that it started has stopped."""
        task, scope = asyncio.current_task(), None
        if earlier := self._failed_blocks.get(task):
            await until_gone(earlier)
            if not self._valid():
                raise self._error()
        try:
            with self.block() as scope:
                yield
        except Exception:
            if scope and not self.is_cancelled:
                await until_gone(scope)  # Wait now, as the next try may be in another task.
            raise
        finally:
            # After a cancel we must not wait here, or a timeout around the block would be late.
            # The task's next try waits instead.
            if scope and scope.children:
                self._failed_blocks[task] = scope
                when_gone(scope, lambda: self._failed_blocks.pop(task, None))

    def spawn(
        self,
        job: Callable[[], Awaitable[object]],
        on_end: Callable[[BaseException | None, Scope], None],
        context: contextvars.Context,
        wrap: Callable[[Any], Any] | None = None,
    ) -> None:
        """Run `job` in a new task, with a copy of `context`.

        `on_end` gets the job's error, or `None` if it returned or ended because we cancelled it.
        """
        scope, context = Scope(is_root=True), context.copy()
        scope.wrap, scope.on_end = wrap, on_end
        # The election may have been entered inside another term, whose end must not stop this job.
        context.run(enclosing.set, ())
        context.run(adopting.set, ())
        context.run(in_job.set, True)
        task = self._start(scope, self._run_job(job), context, parent=None)
        task.add_done_callback(self._end_job)

    async def _run_job(self, job: Callable[[], Awaitable[object]]) -> None:
        if self._valid():  # An earlier job may have blocked the loop until after the term's end.
            await job()

    def _end_job(self, task: "asyncio.Task[None]") -> None:
        scope = cast(Scope, self._by_task[task])
        error = _failure_of(task, cancelled_by_us=bool(scope.cancels))
        try:
            if scope.on_end:
                scope.on_end(error, scope)
        finally:
            self._end_task(task, failed=error is not None)

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """From a job, await one try of `function` in a task and a scope of its own.

        It starts only once all that the job's earlier, failed tries left behind has stopped. It
        gets a copy of the job's context variables, so no try sees what an earlier one has set.
        """

        async def run() -> T:
            if not self._valid():
                raise self._error()
            return await function()

        def done(task: "asyncio.Task[T]") -> None:
            failed = task.cancelled() or task.exception() is not None
            if not failed:
                # Detach the tasks that this try leaves running from the job. They go on until the
                # term ends, even if the job fails later.
                self._tree.move(scope, None)
            self._end_task(task, failed=failed)

        await self.wait_for_failed_calls()
        scope, caller = Scope(is_root=False), self._piece_around_caller()
        task = self._start(scope, run(), contextvars.copy_context(), parent=caller)
        task.add_done_callback(done)
        return await task

    def cancel_call(self, scope: Piece) -> None:
        """Cancel one try that `call` is running, as for a timeout. If it has not ended after
        `shutdown_grace`, it may have swallowed the cancel, so keep cancelling it and all that it
        started."""

        def recancel_if_stuck() -> None:
            if not (scope.ended or self.is_cancelled):
                stuck = [scope, *descendants(scope)]
                log.warning(
                    "%s: a run still goes on %g s after it was cancelled, and its schedule has to "
                    "wait for it\n%s",
                    *(self.name, grace, stacks(stuck)),
                )
                self.uninterrupted_blocks.end(stuck)
                self._stopper.start_recancelling(stuck)

        grace = max(self.grace, LEAST_GRACE)
        scope.interrupt()
        # Signal its child processes now, as the try's cleanup may be waiting for them.
        children = [each for each in descendants(scope) if isinstance(each, ChildProcess)]
        self._stopper.cancel([child for child in children if not _is_under_shield(child)])
        self.loop.call_later(grace, recancel_if_stuck)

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
        wrapped = scope.wrap(coroutine) if scope.wrap else coroutine
        # With an eager task factory, `create_task` would run the application's code right here,
        # before the task is tracked and in the middle of whatever the caller is doing.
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
            # Dropping work that has ended keeps a long-lived context from growing with each term.
            others = [each for each in scopes if each[0] is not self and each[0].running]
            return (*others, (self, piece))

        return {each: with_piece(each.get()) for each in (enclosing, adopting)}

    @asynccontextmanager
    async def uninterrupted(
        self, *, ends_in_cancel: bool = True, gives_way: Callable[[], bool] | None = None
    ) -> AsyncIterator[None]:
        """Delay the cancel of `stop` for the caller's task and its ancestors until the body ends.

        See `UninterruptedBlocks.block` for the arguments.
        """
        # A task that is not work yet becomes work here, or the release would not wait for it.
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
        """Run sync code in a thread of its own. A cancel is raised only once that has returned."""
        call = self.thread_call(self._piece_around_caller(), asyncio.current_task())
        call.is_adopted = False
        try:
            result = await OwnThread("aioleader work").start(partial(call.run, function))
            return await wait_uncancellable(result)
        finally:
            call.interrupt()
            self._tree.end(call)

    # The hooks in `hooks.py` call these when they see a task, a thread call or a process start.

    def parent_within(self, scope: Piece) -> tuple[bool, Piece | None]:
        """Whether what the caller is starting is part of this work, and if so its parent.

        `scope` is the job or block that the caller's context names.
        """
        task = asyncio.current_task()
        if piece := self._piece_of(task):
            return True, piece
        # The caller is a callback, or a task that was made without `create_task`. It has inherited
        # the work's context variables, but that does not make it work: it may belong to a library,
        # or be running after the term has ended.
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
        """Create a task with `create`, and track it as a child of `parent`."""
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
        self._on_task_done = self._on_task_done or (self._end_task, contextvars.Context())
        task.add_done_callback(self._on_task_done[0], context=self._on_task_done[1])
        if piece.stage:
            # On Python 3.11, `wait_for(queue.get())` swallows a cancel if its inner task has
            # finished, so a loop over a full queue could never be stopped. When recancelling, we
            # cancel each new inner task here before its first step, which ends such a loop.
            self._stopper.interrupt_if_due([piece])
        return task

    def thread_call(self, parent: Piece | None, caller: "asyncio.Task[Any] | None") -> ThreadCall:
        """Track a call that is about to be handed to a thread.

        After the term's end, the call starts only if it is cleanup, that is, if it was made after
        the work was cancelled. An earlier call is refused, as when the process wakes from a freeze.
        Once `start_recancelling` has run, cleanup is refused too, because we have to end the
        process if a thread still runs when the Lease expires.
        """

        def may_start() -> bool:
            return self._valid() or (is_cleanup and not self.is_recancelling)

        is_cleanup = self.is_cancelled
        call = ThreadCall(self._error, may_start, caller)
        call.variables = {blocks_around: blocks_around.get(), **self._variables_inside(call)}
        self.add_call(call, parent)
        return call

    def add_call(self, call: PoolCall, parent: Piece | None) -> None:
        self._tree.add(call, parent)
        call.when_done(partial(self._tree.end, call))

    def add_process(
        self, transport: asyncio.SubprocessTransport, orphans: Orphans, parent: Piece | None
    ) -> ChildProcess:
        child = ChildProcess(transport, orphans, lambda: self._tree.end(child))
        self._tree.add(child, parent)
        self._stopper.interrupt_if_due([child])
        return child

    def disown(self, scope: Scope) -> None:
        """Stop tracking what `scope` has started, so that it can outlive the term.

        Code inside its own `lead()` or `uninterrupted()` block is still tracked.
        """
        scope.adopts = False
        # Dropping a task makes whatever it started a child of `scope`, so repeat.
        while scope.children:
            for piece in list(scope.children):
                if not piece.is_adopted or piece.holds:
                    self._tree.move(piece, None)
                    self._stopper.interrupt_if_due([piece])
                    continue
                piece.adopts = False
                if isinstance(piece, ChildProcess):
                    piece.forget()
                elif isinstance(piece, TaskPiece):
                    del self._by_task[piece.task]
                self._tree.end(piece)

    def _end_task(self, task: "asyncio.Task[Any]", *, failed: bool = False) -> None:
        if piece := self._by_task.pop(task, None):  # It is missing if `disown` has dropped it.
            self._tree.end(piece, failed=failed)


def _is_under_shield(piece: Piece) -> bool:
    return any(isinstance(each, TaskPiece) and each.is_shielded for each in piece.ancestry())


def _failure_of(task: "asyncio.Task[None]", *, cancelled_by_us: bool) -> BaseException | None:
    """The error to report for a job's finished task. Ending at our own cancel is no failure."""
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
