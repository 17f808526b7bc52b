"""The backend protocol. A store keeps one Lease, and never decides anything."""

from collections.abc import Callable, Hashable
from enum import Enum, auto
from math import inf
from typing import Protocol

import attrs

from aioleader._core.record import Record


class Conflict(Enum):
    """The result of a write whose condition no longer holds."""

    CONFLICT = "conflict"


class Purpose(Enum):
    """What a request is for. A read that settles a write has that write's purpose.

    It also ranks requests in a queue. Shards send their upkeep as `ACQUIRE`, and their checkpoints
    as `READ`, for those ranks.
    """

    RENEW = auto()
    RELEASE = auto()
    ACQUIRE = auto()
    ASK = auto()
    """A follower's request that the holder resign. It carries the holder's claim, not its own."""
    RESTORE = auto()
    """Writes back saved data that the Lease has lost. It claims nothing."""
    READ = auto()


@attrs.frozen
class Need:
    """What a store has to know of a request when it cannot send all of them at once."""

    purpose: Purpose = Purpose.READ
    useful_for: float = inf
    """The seconds from now after which an answer comes too late. It may be negative."""
    on_queue: Callable[[bool], None] = lambda waits: None
    """Gets `True` while the request is held up only by the store's own queue, and `False` once it
    is sent, or the server has stopped answering the others too. Most requests get neither."""
    on_leaving: Callable[[], None] = lambda: None
    """May be called for a request that had to wait, if none of it has left this process yet."""


ORDINARY = Need()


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

    def server_time(self) -> float | None:
        """The time of day now by the server's clock, to a few seconds; `None` if it told none."""

    async def prepare(self) -> None:
        """Do the slow part of opening, which no caller should wait for on entry."""

    async def read(
        self, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        """The latest record, never one from a cache; `None` if there is no Lease."""

    async def write(
        self, record: Record, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | Conflict:
        """Store `record` if the Lease has its uid and version; with neither, if it is absent."""

    def watch(self, watcher: Watcher) -> None:
        """Tell `watcher` of each change from now until the store closes."""

    def rewatch(self, silent_for: float) -> None:
        """Replace the watch, unless it showed life in the last `silent_for` seconds."""

    def record_event(self, record: Record, message: str) -> None:
        """Tell operators of a change of leader, without delaying anything."""
