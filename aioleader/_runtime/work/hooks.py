"""The hooks through which we learn that work has started a task, a thread or a child process.

They are in place only while an election runs on the loop. Outside work, each only reads one
context variable and calls the original.

    loop.create_task                      create_task, ensure_future, gather, shield, task groups
    loop.get_task_factory                 anyio's task groups, when tasks are eager
    loop.run_in_executor                  run_in_executor, asyncio.to_thread
    loop.subprocess_exec and _shell       create_subprocess_exec and _shell, anyio's processes
    anyio's run_sync_in_worker_thread     anyio.to_thread, and with it Starlette's thread calls

The loop's methods are replaced on the loop object itself. A task factory would be lost as soon as
the application set one of its own, as it does to get eager tasks. This way all factories work as
before, whenever they are set.
"""

import asyncio
import concurrent.futures
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import partial
from typing import Any

import anyio.abc
import anyio.to_thread

from aioleader._aio import wait_uncancellable
from aioleader._runtime.work.callers import Caller, caller_of, is_applications
from aioleader._runtime.work.context import adopting
from aioleader._runtime.work.orphans import Orphans
from aioleader._runtime.work.pieces import Piece
from aioleader._runtime.work.processes import ChildProcess
from aioleader._runtime.work.scope import Work
from aioleader._runtime.work.threads import PoolCall, ThreadCall

Function = Callable[..., Any]

_frame = sys._getframe  # noqa: SLF001  A documented function.
_lock = threading.Lock()
_installed: dict[Hashable, tuple[int, Callable[[], bool]]] = {}
"""For each hooked method, the number of its users, and how to put the original back."""


@contextmanager
def hooks_installed() -> Iterator[None]:
    """Hook the running loop and anyio, until the last `hooks_installed()` block is left."""
    loop = asyncio.get_running_loop()
    anyio.to_thread.current_default_thread_limiter()  # This makes anyio load its backend.
    with ExitStack() as stack:
        stack.enter_context(_hooked(loop, "create_task", _create_task))
        if sys.version_info >= (3, 12):
            stack.enter_context(_hooked(loop, "get_task_factory", _get_task_factory))
        stack.enter_context(_hooked(loop, "run_in_executor", _run_in_executor))
        stack.enter_context(_hooked(loop, "subprocess_exec", _start_subprocess))
        stack.enter_context(_hooked(loop, "subprocess_shell", _start_subprocess))
        for backend in anyio.abc.AsyncBackend.__subclasses__():
            if "asyncio" in backend.__module__:
                stack.enter_context(_hooked(backend, "run_sync_in_worker_thread", _run_in_anyio))
        yield


@contextmanager
def _hooked(target: object, name: str, make_hook: Callable[[Function], Function]) -> Iterator[None]:
    key = (target, name)
    with _lock:
        users, undo = _installed.get(key) or (0, _replace(target, name, make_hook))
        _installed[key] = (users + 1, undo)
    try:
        yield
    finally:
        with _lock:
            users, undo = _installed.pop(key)
            if users > 1 or not undo():
                _installed[key] = (users - 1, undo)


def _replace(
    target: object, name: str, make_hook: Callable[[Function], Function]
) -> Callable[[], bool]:
    """Replace the method `name` of `target` with a hook, and return a function that undoes this.

    That function does nothing and returns False if other code has wrapped our hook meanwhile, since
    putting the original back would remove that code's wrapper too.
    """
    before, hook = vars(target).get(name), make_hook(getattr(target, name))
    installed = staticmethod(hook) if inspect.isclass(target) else hook
    setattr(target, name, installed)

    def undo() -> bool:
        if vars(target).get(name) is not installed:
            return False
        if before is None:
            delattr(target, name)
        else:
            setattr(target, name, before)
        return True

    return undo


def _owners(frame: Any) -> list[tuple[Work, Piece | None]]:
    """Each `Work` that a new thread call or process belongs to, with its parent in that work.

    Unlike a task, such a call is work also when a library starts it, as Django does for each query
    of an async job. It is part of what the calling task is doing.
    """
    scopes = adopting.get()
    if not scopes or caller_of(frame) is Caller.INTERNAL:
        return []
    found = [(work, *work.parent_within(scope)) for work, scope in scopes]
    return [(work, parent) for work, belongs, parent in found if belongs]


# Tasks.


def _create_task(original: Function) -> Function:
    current_scopes = adopting.get

    def create_task(coro: Any, **options: Any) -> Any:
        if not (scopes := current_scopes()):
            return original(coro, **options) if options else original(coro)
        if options and (context := options.get("context")) is not None:
            scopes = context.get(adopting, ())  # With an empty context, the task is not work.
        caller = caller_of(_frame(1))
        # The loop closes an abandoned async generator in a task. That task is all cleanup, which
        # a cancel would cut short.
        is_shielded = caller is Caller.APPLICATION_UNDER_SHIELD or _closes_a_generator(coro)
        create = unadopted = partial(original, **options) if options else original
        if caller is Caller.APPLICATION or is_shielded or _is_work_callback(caller, coro):
            for work, scope in scopes:
                belongs, parent = work.parent_within(scope)
                if belongs and len(scopes) == 1:  # The usual case needs no partial.
                    return work.adopt_task(create, scope, parent, is_shielded, coro)
                if belongs:
                    create = partial(work.adopt_task, create, scope, parent, is_shielded)
        if create is not unadopted:
            return create(coro)
        # The task is not work. It copies this context, so nothing that it starts is work either.
        token = adopting.set(())
        try:
            return create(coro)
        finally:
            adopting.reset(token)

    return create_task


if sys.version_info >= (3, 12):

    def _get_task_factory(original: Function) -> Function:
        """With an eager task factory, anyio bypasses `loop.create_task`: it takes the task
        constructor from the factory's closure. So give anyio a factory whose constructor is hooked.
        """

        def get_task_factory() -> Any:
            factory = original()
            is_eager = getattr(factory, "__code__", None) is asyncio.eager_task_factory.__code__
            if is_eager and _frame(1).f_globals.get("__name__", "").startswith("anyio."):
                constructor = factory.__closure__[0].cell_contents
                return asyncio.create_eager_task_factory(_create_task(constructor))
            return factory

        return get_task_factory


def _closes_a_generator(coroutine: object) -> bool:
    return type(coroutine).__name__ == "async_generator_athrow"


def _is_work_callback(caller: Caller, coroutine: object) -> bool:
    """Whether a loop callback is starting the application's coroutine.

    After `run_coroutine_threadsafe` the stack does not show who asked, so judge by the coroutine.
    """
    return caller is Caller.LOOP and is_applications(coroutine)


# Threads and pools.


def _run_in_executor(original: Function) -> Function:
    def run_in_executor(executor: Any, func: Function, *args: Any) -> Any:
        if not (owners := _owners(_frame(1))):
            return original(executor, func, *args)
        if executor is not None and type(executor) is not concurrent.futures.ThreadPoolExecutor:
            return original(_WatchedExecutor(executor, owners), func, *args)
        if inspect.iscoroutinefunction(func):
            return original(executor, func, *args)  # Unwrapped, so the loop can reject it.
        calls = [work.thread_call(parent, caller=None) for work, parent in owners]
        for call in calls:
            func = _wrap_in_call(call, func)
        try:
            return _cancellable_copy(original(executor, func, *args), calls)
        except BaseException:
            _interrupt_all(calls)
            raise

    return run_in_executor


def _wrap_in_call(call: ThreadCall, func: Function) -> Function:
    """Return a function that runs `func` through `call.run`.

    `asyncio.to_thread` passes `partial(context.run, ...)`. Then `call.run` has to go inside
    `context.run`, or that context would hide the variables that `call.run` sets.
    """
    if isinstance(func, partial) and isinstance(getattr(func.func, "__self__", None), Context):
        function, *args = func.args
        return partial(func.func, call.run, partial(function, *args, **func.keywords))
    return partial(call.run, func)


def _cancellable_copy(
    actual: "asyncio.Future[Any]", calls: list[ThreadCall]
) -> "asyncio.Future[Any]":
    """Return a future that gets the result of `actual`, and that the caller may cancel.

    `actual` itself stays pending while its thread runs, even after that cancel. A loop on virtual
    time relies on this to wait for the thread.
    """
    given = actual.get_loop().create_future()

    def on_result(_: object) -> None:
        _interrupt_all(calls)
        if actual.cancelled():
            given.cancel()
        elif (error := actual.exception()) is not None and not given.done():
            given.set_exception(error)
        elif not given.done():
            given.set_result(actual.result())

    def on_given_done(_: object) -> None:
        _interrupt_all(calls)
        if calls[-1].future.cancelled():
            actual.cancel()

    actual.add_done_callback(on_result)
    given.add_done_callback(on_given_done)
    return given


def _interrupt_all(calls: list[ThreadCall]) -> None:
    for call in reversed(calls):
        call.interrupt()


class _WatchedExecutor:
    """Tracks calls by their futures. A process pool pickles each call, so we cannot wrap it."""

    def __init__(self, executor: Any, owners: list[tuple[Work, Piece | None]]) -> None:
        self._executor, self._owners = executor, owners

    def submit(self, function: Function, *args: Any) -> Any:
        future = self._executor.submit(function, *args)
        for work, parent in self._owners:
            work.add_call(PoolCall(future), parent)
        return future


def _run_in_anyio(original: Function) -> Function:
    async def run_sync_in_worker_thread(func: Function, *args: Any, **options: Any) -> Any:
        owners, caller = _owners(_frame(1)), asyncio.current_task()
        if not owners:
            return await original(func, *args, **options)
        calls = [work.thread_call(parent, caller) for work, parent in owners]
        for call in calls:
            func = partial(call.run, func)
        try:
            return await original(func, *args, **options)
        except asyncio.CancelledError:
            _interrupt_all(calls)
            # Older versions of anyio abandon the thread at our cancel. FastAPI would then close
            # a request's database session while its sync handler is still using it.
            by_us = any(work.is_cancelled for work, _ in owners)
            if by_us and calls[0].runs_off_loop and not options.get("abandon_on_cancel"):
                await wait_uncancellable(asyncio.wrap_future(calls[0].future))
            raise
        finally:
            _interrupt_all(calls)

    return run_sync_in_worker_thread


# Child processes.


def _start_subprocess(original: Function) -> Function:
    async def start_subprocess(protocol_factory: Function, *args: Any, **options: Any) -> Any:
        if not _owners(_frame(1)):
            return await original(protocol_factory, *args, **options)
        watcher, orphans = _ExitWatcher(protocol_factory), Orphans()
        options["env"] = orphans.mark(options.get("env"))
        transport, _ = await original(watcher.make_protocol, *args, **options)
        owners = _owners(_frame(1))  # Look again: the work may have ended during the await.
        watcher.children = [work.add_process(transport, orphans, parent) for work, parent in owners]
        if transport.get_returncode() is not None:
            for child in watcher.children:
                child.on_exit()
        return _SignalWatcher(transport, watcher.children), watcher.protocol

    return start_subprocess


class _SignalWatcher:
    """Wraps a subprocess's transport, so that we learn when the application signals the process."""

    def __init__(self, transport: asyncio.SubprocessTransport, children: list[ChildProcess]):
        self._transport, self._children = transport, children

    def __getattr__(self, name: str) -> Any:
        if name in ("kill", "terminate", "send_signal", "close"):
            for child in self._children:
                child.find_descendants()
        return getattr(self._transport, name)


class _ExitWatcher:
    """Wraps a subprocess's protocol, so that we learn when the process exits."""

    def __init__(self, protocol_factory: Function) -> None:
        self._factory = protocol_factory
        self.children: list[ChildProcess] = []

    def make_protocol(self) -> "_ExitWatcher":
        self.protocol = self._factory()
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.protocol, name)

    def process_exited(self) -> None:
        try:
            self.protocol.process_exited()
        finally:
            for child in self.children:
                child.on_exit()
