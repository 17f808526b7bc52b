"""What the node heartbeat, the leader label and the upstream selector have in common."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import NoReturn, Self

import attrs

from aioleader._aio import log
from aioleader._core.errors import ConfigurationError, UsageError
from aioleader._core.record import Record, stamp
from aioleader.backends import Backend, KubernetesBackend
from aioleader.backends._choice import check_backend, choose_backend

METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}


class Component(ABC):
    """Runs in the background of an `async with`. Any task may leave it, and enter it again."""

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
    """Resolve a `backend` option that nothing but Kubernetes can serve."""
    chosen = choose_backend(check_backend(backend) or "kubernetes").backend
    if isinstance(chosen, KubernetesBackend):
        return chosen
    raise ConfigurationError(
        f"{user} needs a Kubernetes cluster, which {type(chosen).__name__} is not: use "
        "backend='kubernetes' or a KubernetesBackend, or leave it out where there is no cluster"
    )


def check_count(option: str, value: int) -> int:
    if type(value) is int and value >= 1:
        return value
    raise ConfigurationError(f"{option}={value!r} is not a count: give a whole number from 1 up")


def renewal(lease: Record, holder: str, duration: int, **metadata: object) -> Record:
    """`lease` as renewed now, with the given fields of its metadata replaced."""
    spec = attrs.evolve(lease.spec, holder=holder, duration=duration, renewed=stamp(time.time()))
    source = {**lease.source, "metadata": {**lease.source.get("metadata", {}), **metadata}}
    return attrs.evolve(lease, spec=spec, source=source)


def log_failure(first: bool, message: str, *args: object) -> None:
    """Warn of the first failure in a row, and keep its repeats for debugging."""
    log.log(logging.WARNING if first else logging.DEBUG, message, *args)


def cancel_requested() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def pause(seconds: float) -> None:
    """Sleep in a background loop, which must end even if its cancel was swallowed on the way."""
    if cancel_requested():
        raise asyncio.CancelledError
    await asyncio.sleep(seconds)


async def every(interval: float, action: Callable[[], Awaitable[object]]) -> NoReturn:
    """Start `action` now and then each `interval`, or as soon as the last one has ended."""
    now = asyncio.get_running_loop().time
    while True:
        due = now() + interval
        await action()
        await pause(due - now())
