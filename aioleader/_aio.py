"""Small asyncio tools that every layer above the core shares."""

import asyncio
import concurrent.futures
import contextvars
import importlib
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import partial
from typing import Any, Generic, Literal, NoReturn, TypeVar

import anyio
import attrs

from aioleader._log import LogLimiter, log

T = TypeVar("T")

THREAD_RETRY = 0.25
"""How long to wait before trying again when the system cannot start a thread."""

_imported: set[str] = set()


async def off_loop(function: Callable[..., T], *args: object) -> T:
    """Run blocking code in a new daemon thread. A cancel returns at once, and the thread runs on.

    A thread pool is not used, because it could be full of the application's work, and would hold up
    the interpreter's exit. If no thread can be started, as at a container's limit of processes,
    this waits and tries again.
    """
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    while not start_thread(lambda: run_into(result, lambda: function(*args)), "aioleader"):
        await asyncio.sleep(THREAD_RETRY)
    return await asyncio.wrap_future(result)


class OwnThread(concurrent.futures.Executor):
    """An executor that runs one call in a new daemon thread.

    Unlike `off_loop`, it goes through `run_in_executor`, so a loop on virtual time waits for the
    call instead of moving its clock on.
    """

    def __init__(self, name: str) -> None:
        self.result: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self.started = False
        self._name = name

    def submit(self, fn: Callable[..., Any], /, *args: Any, **_: Any) -> Any:
        result = self.result
        self.started = start_thread(lambda: run_into(result, lambda: fn(*args)), self._name)
        return result

    async def start(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        """Start `function` in a copy of the caller's context, once a thread can be started."""
        call = partial(contextvars.copy_context().run, _without_stop_iteration, function)
        while True:
            future = asyncio.get_running_loop().run_in_executor(self, call)
            if self.started:
                return future
            self.result.cancel()
            self.result = concurrent.futures.Future()
            await asyncio.sleep(THREAD_RETRY)


def run_into(result: concurrent.futures.Future[T], function: Callable[[], T]) -> None:
    """Give `result` what `function` returns or raises, unless it was cancelled first."""
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)


def _without_stop_iteration(function: Callable[[], T]) -> T:
    """Call `function`. On Python 3.11, a `StopIteration` would never complete its future."""
    try:
        return function()
    except StopIteration as error:
        raise RuntimeError("the function raised StopIteration") from error


_out_of_threads = LogLimiter()


def start_thread(function: Callable[[], object], name: str) -> bool:
    """Start a daemon thread, and return False if the system cannot start one now."""
    try:
        # On free-threaded Python a thread inherits its starter's context, and the watchdog's thread
        # would keep the first election alive.
        contextvars.Context().run(threading.Thread(target=function, name=name, daemon=True).start)
    except RuntimeError as error:
        if not threading.main_thread().is_alive():
            raise  # The interpreter is shutting down, so waiting would not help.
        if _out_of_threads.allows():
            log.warning(
                "cannot start a thread, and will try again (%s): check the container's limit on "
                "processes (pids.max)",
                error,
            )
        return False
    _out_of_threads.reset()
    return True


async def import_off_loop(module: str) -> None:
    """Import a slow module without stalling the loop."""
    # `sys.modules` would not do here, as it also lists a module that is only half imported.
    if module not in _imported:
        async with _importing.use(module):
            _imported.add(module)


@contextmanager
def move_on_after(seconds: float) -> "Iterator[anyio.CancelScope]":
    """Like `anyio.move_on_after`, but a `Task.cancel()` that arrives at the deadline is raised.

    Older versions of anyio swallow such a cancel, and the task would then run on.
    """
    task = asyncio.current_task()
    cancelling = task.cancelling() if task else 0
    with anyio.move_on_after(seconds) as scope:
        yield scope
    if scope.cancelled_caught and task and task.cancelling() > cancelling:
        raise asyncio.CancelledError


async def wait_uncancellable(
    future: "asyncio.Future[T]", on_cancel: Callable[[], None] = lambda: None
) -> T:
    """Wait for `future` even if the caller is cancelled. That cancel is raised afterwards."""
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancellation = error
                on_cancel()
    if cancellation is None:
        return future.result()
    raise cancellation from (None if future.cancelled() else future.exception())


class Tasks:
    """Background tasks with one owner, who closes them.

    A task group would tie them to the task that opened it, and would die with any one of them
    when `asyncio.run` cancels every task at exit. The Lease must be released even then.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(
        self, coroutine: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> "asyncio.Task[T]":
        """Start a task, by default in an empty context.

        In a copy of the caller's context, all the task's requests would become part of whichever
        tracing span the application had open at that moment.
        """
        context = contextvars.Context() if context is None else context
        # With an eager task factory, `create_task` would run the coroutine's first step right here,
        # in the middle of whatever the caller is doing.
        task = asyncio.Task(coroutine, name="aioleader", context=context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            log.error("a background task failed", exc_info=error)

    async def close(self, grace: float = 0.0) -> None:
        """Give the tasks `grace` seconds to finish, then cancel them and wait for their end."""
        try:
            if grace and self._tasks:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(self._tasks, timeout=grace)
        finally:
            if self._tasks:
                for task in self._tasks:
                    task.cancel()
                await wait_uncancellable(asyncio.gather(*self._tasks, return_exceptions=True))


class Notifier:
    """Wakes whoever waits for some state to change. It is bound to no event loop."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}  # An ordered set.

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            del self._waiters[waiter]

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


class ReusableEvent(asyncio.Event):
    """An event for one loop after another. A plain one is bound to the first that waits on it.

    `on_seen_clear` is called whenever someone finds that the event is not set.
    """

    def __init__(self, on_seen_clear: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._was_set, self._on_seen_clear = Notifier(), on_seen_clear

    def is_set(self) -> bool:
        if not (is_set := super().is_set()):
            self._on_seen_clear()
        return is_set

    def __bool__(self) -> NoReturn:
        # A plain event is always truthy, so `if election.leading:` would let followers work.
        raise TypeError("this event is not a bool: test election.is_leader, or await its wait()")

    def set(self) -> None:
        super().set()
        self._was_set.notify()

    async def wait(self) -> Literal[True]:
        if not self.is_set():
            await self._was_set.wait()
        return True


@attrs.define
class _Opened(Generic[T]):
    lock: asyncio.Lock = attrs.Factory(asyncio.Lock)
    stack: AsyncExitStack = attrs.Factory(AsyncExitStack)
    value: T | None = None
    users: int = 0


class Shared(Generic[T]):
    """A resource for each event loop that opens with its first user and closes with its last."""

    def __init__(self, opener: Callable[..., AbstractAsyncContextManager[T]]) -> None:
        self._opener = opener
        self._opened: dict[Hashable, _Opened[T]] = {}

    @asynccontextmanager
    async def use(self, *args: Hashable) -> AsyncIterator[T]:
        """Share the resource that the opener makes from `args`."""
        key = (asyncio.get_running_loop(), args)
        opened = self._opened.setdefault(key, _Opened())
        opened.users += 1
        try:
            async with opened.lock:
                if opened.value is None:
                    opened.value = await opened.stack.enter_async_context(self._opener(*args))
            yield opened.value
        finally:
            opened.users -= 1
            if not opened.users:
                del self._opened[key]
                with anyio.CancelScope(shield=True):
                    await opened.stack.aclose()


@asynccontextmanager
async def _import(module: str) -> AsyncIterator[object]:
    yield await off_loop(importlib.import_module, module)


_importing = Shared(_import)  # A thousand elections that start together need only one thread.
