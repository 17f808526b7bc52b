"""The backend protocol. A store keeps one Lease, and never decides anything."""

from collections.abc import Hashable
from enum import Enum
from typing import Protocol

from aioleader._core.record import Record


class Conflict(Enum):
    """The result of a write whose condition no longer holds."""

    CONFLICT = "conflict"


class Watcher(Protocol):
    """Whoever follows a Lease. Changes may be late, repeated, out of order or missing."""

    def saw(self, record: Record | None, version: int) -> None:
        """The Lease became `record` at `version`; `None` is a deletion."""

    def watching(self, live: bool) -> None:
        """The watch broke, so that the watcher has to poll, or it works again."""


class Store(Protocol):
    """One Lease in an open backend. Versions rise with each write, also past a deletion.

    A request raises `BackendError` after `timeout` seconds at the latest. A write that raised
    may still take effect. `fresh` asks for a connection that no earlier request has used.
    """

    @property
    def place(self) -> str:
        """Where the Lease is kept, for logs."""

    @property
    def location(self) -> Hashable:
        """Equal for two stores of the same Lease, even if they come from two backend objects."""

    @property
    def queued(self) -> bool:
        """Whether a request is unanswered only because it waits its turn to be sent."""

    async def prepare(self) -> None:
        """Do the slow part of opening, which no caller should wait for on entry."""

    async def read(self, *, timeout: float, fresh: bool = False) -> Record | None:
        """The latest record, never one from a cache; `None` if there is no Lease."""

    async def write(
        self, record: Record, *, timeout: float, fresh: bool = False
    ) -> Record | Conflict:
        """Store `record` if the Lease has its uid and version; with neither, if it is absent."""

    def watch(self, watcher: Watcher) -> None:
        """Tell `watcher` of each change from now until the store closes."""

    def rewatch(self, silent_for: float) -> None:
        """Replace the watch, unless it showed life in the last `silent_for` seconds."""

    def announce(self, record: Record, identity: str, leading: bool) -> None:
        """Tell operators, without delaying anything, that `identity` began or ceased to lead."""
