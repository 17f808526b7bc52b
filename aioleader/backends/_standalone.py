"""No election at all."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from aioleader._core.store import Store
from aioleader.backends._base import Backend
from aioleader.backends._memory import MemoryLease, MemoryStore


class StandaloneBackend(Backend):
    """Election switched off: every candidate leads at once, as the holder `standalone`.

    Its terms never run out, and it excludes nobody. Its tokens come from the wall clock, so they
    rise across restarts.
    """

    _sole_holder = "standalone"
    _may_exit = False

    @asynccontextmanager
    async def _open(
        self, name: str, namespace: str | None, identity: str = ""
    ) -> AsyncIterator[Store]:
        with closing(MemoryStore(MemoryLease())) as store:
            store.place = "a standalone Lease, which excludes nobody"
            yield store
