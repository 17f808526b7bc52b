"""Where `FakeCluster` steps in to freeze or kill a candidate."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioleader._core import messages as m


class ProcessHooks:
    """These pass everything straight on. Only `FakeCluster` overrides them."""

    wrap_task: Callable[[Any], Any] | None = None
    """Applied to the coroutine of every job, and of every task that a job starts."""

    def deliver(self, event: m.Event, handle: Callable[[m.Event], None]) -> None:
        """Every event of the candidate passes through here."""
        handle(event)
