"""No election at all."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING

from aioleader.backends._base import Backend, Provider

if TYPE_CHECKING:
    from aioleader._core.store import Store


class StandaloneBackend(Backend):
    """Switches the election off: every candidate leads at once, as the holder `standalone`.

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
    async def open(self, namespace: str | None, identity: str = "") -> AsyncIterator[Store]:
        from aioleader.backends._memory import StandaloneStore

        with closing(StandaloneStore(namespace or "default")) as store:
            yield store
