"""No election at all."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import TYPE_CHECKING

from aioleader._core.errors import ConfigurationError, Option, OptionMessage
from aioleader.backends._base import Backend, Provider

if TYPE_CHECKING:
    from aioleader._core.directory import Directory, NameFilter
    from aioleader._core.store import Store


class StandaloneBackend(Backend):
    """Election switched off: every candidate leads at once, as the holder `standalone`.

    Its terms never run out, and it excludes nobody. Its tokens come from the wall clock, so they
    rise across restarts. It ignores `exit_on`, `rank` and `preempt_after`.
    """

    @property
    def _provider(self) -> Provider:
        return StandaloneProvider()


class StandaloneProvider(Provider):
    sole_holder = "standalone"
    may_exit = False

    @asynccontextmanager
    async def open_lease(
        self, name: str, namespace: str | None, identity: str = ""
    ) -> AsyncIterator[Store]:
        from aioleader.backends._memory import MemoryLeases, MemoryStore

        with closing(MemoryStore(MemoryLeases().lease(name, namespace))) as store:
            store.place = "a standalone Lease, which excludes nobody"
            store.location = ("standalone", namespace or "default", name)
            yield store

    def for_shards(self) -> Provider:
        return _PrivateLeases()

    def open_directory(
        self, names: NameFilter, namespace: str | None, identity: str = ""
    ) -> AbstractAsyncContextManager[Directory]:
        backend = Option("backend")
        raise ConfigurationError(
            OptionMessage(
                "the standalone backend keeps no Leases: use ",
                *(backend, " local or ", backend, " kubernetes"),
            )
        )


class _PrivateLeases(StandaloneProvider):
    """Leases that one member has to itself, so that it owns all shards."""

    def __init__(self) -> None:
        from aioleader.backends._memory import MemoryLeases

        self._leases = MemoryLeases()

    @asynccontextmanager
    async def open_lease(
        self, name: str, namespace: str | None, identity: str = ""
    ) -> AsyncIterator[Store]:
        from aioleader.backends._memory import MemoryStore

        with closing(MemoryStore(self._leases.lease(name, None))) as store:
            yield store

    @asynccontextmanager
    async def open_directory(
        self, names: NameFilter, namespace: str | None, identity: str = ""
    ) -> AsyncIterator[Directory]:
        from aioleader.backends._memory import MemoryDirectory

        with closing(MemoryDirectory(self._leases, "default", names)) as directory:
            directory.place = "standalone Leases, which exclude nobody"
            yield directory
