"""What NodeHeartbeat, LeaderLabel and UpstreamSelector share: lifetime, option checks and loops."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import NoReturn, Self

from aioleader._core.errors import ConfigurationError, UsageError
from aioleader._core.names import quoted
from aioleader.backends import Backend, KubernetesBackend
from aioleader.backends._choice import check_backend, choose_backend

METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
"""The header that asks the API server to leave out an object's spec and status."""


class Component(ABC):
    """Runs in the background during an `async with` block.

    A different task may exit the block than the one that entered it, and it can be entered again.
    """

    _stack: AsyncExitStack | None = None

    @abstractmethod
    async def _start(self, stack: AsyncExitStack) -> None:
        """Start, and push onto `stack` whatever stops it."""

    async def __aenter__(self) -> Self:
        if self._stack:
            raise UsageError(f"this {type(self).__name__} is already running: enter it only once")
        self._stack = AsyncExitStack()
        try:
            await self._start(self._stack)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            if self._stack:
                await self._stack.aclose()
        finally:
            self._stack = None


def kubernetes_backend(backend: Backend | str | None, user: str) -> KubernetesBackend:
    """Return the Kubernetes backend that a `backend` option names. `user` is the name of the
    component, for the error message."""
    chosen = choose_backend(check_backend(backend) or "kubernetes").backend
    if isinstance(chosen, KubernetesBackend):
        return chosen
    raise ConfigurationError(
        f"{user} needs a Kubernetes cluster, which {type(chosen).__name__} is not: use "
        "backend='kubernetes' or a KubernetesBackend, or leave it out where there is no cluster"
    )


def backend_chooser(backend: Backend | str | None, user: str) -> Callable[[], KubernetesBackend]:
    """Check a `backend` option now, and return a function that resolves it at each start.

    A component is often made on import, before a test enters `FakeCluster.as_default()`. If it
    kept the backend from then, that test would reach the real cluster.
    """
    kubernetes_backend(backend, user)
    return lambda: kubernetes_backend(backend, user)


def check_count(option: str, value: int) -> int:
    if type(value) is int and value >= 1:
        return value
    raise ConfigurationError(
        f"{option}={quoted(value)} is not a count: give a whole number from 1 up"
    )


def cancel_requested() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def pause(seconds: float) -> None:
    """Sleep, or raise `CancelledError` if this task was cancelled earlier.

    A library or the user's code may have swallowed that cancel. A background loop would then run
    for ever, and whoever waits for its end would hang.
    """
    if cancel_requested():
        raise asyncio.CancelledError
    await asyncio.sleep(seconds)


async def every(interval: float, action: Callable[[], Awaitable[object]]) -> NoReturn:
    """Call `action` now and after each `interval`. A call that takes longer delays the next."""
    now = asyncio.get_running_loop().time
    while True:
        due = now() + interval
        await action()
        await pause(due - now())
