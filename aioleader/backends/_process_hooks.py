"""Where `FakeCluster` steps in to freeze or kill a candidate."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioleader._core import messages as m


class ProcessHooks:
    """These pass everything straight on. Only `FakeCluster` overrides them."""

    def deliver(self, event: m.Event, handle: Callable[[m.Event], None]) -> None:
        """Every event of the candidate passes through here."""
        handle(event)

    def run_job(self, job: Coroutine[Any, Any, None]) -> Awaitable[None]:
        """Every job is awaited through this."""
        return job
