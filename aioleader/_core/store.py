"""The one interface between aioleader and a backend: the Leases of one namespace.

A store reads, writes, deletes, lists and watches. It never decides who leads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from enum import Enum, auto
from math import inf
from typing import Protocol

import attrs

from aioleader._core.record import Record


class Conflict(Enum):
    """The result of a write or a deletion whose condition no longer holds."""

    CONFLICT = "conflict"


class Purpose(Enum):
    """What a request is for, which sets its priority when requests have to queue.

    A read that finds out whether a write arrived has that write's purpose. `Shards` write shard
    assignments as `ACQUIRE` and checkpoints as `READ`, only to get those priorities.
    """

    RENEW = auto()
    RELEASE = auto()
    ACQUIRE = auto()
    ASK = auto()
    """A follower's request that the holder resign. It repeats the holder's term annotation."""
    RESTORE = auto()
    """Writes back saved data that the Lease has lost, without acquiring the Lease."""
    READ = auto()


@attrs.frozen
class Need:
    """What a store has to know of a request when it cannot send all of them at once."""

    purpose: Purpose = Purpose.READ
    useful_for: float = inf
    """The seconds from now after which an answer comes too late. It may be negative."""
    on_queue: Callable[[bool], None] = lambda waits: None
    """Called with `True` when the request is held up only by this process's own queue. Called with
    `False` once it is sent, or once the server stops answering the requests ahead of it. For most
    requests it is never called."""
    on_leaving: Callable[[], None] = lambda: None
    """May be called for a request that had to wait, just before any of it leaves this process."""


ORDINARY = Need()


@attrs.frozen
class NameFilter:
    """Selects the Lease with `name`, or else all whose names start with `prefix`.

    On Kubernetes a `name` needs rights on that Lease only. Any other filter needs rights on all
    Leases in the namespace.
    """

    name: str | None = None
    prefix: str = ""
    skip_label: str | None = None
    """A hint: no Lease that the caller wants has this label, so a server need not send those."""
    label: str | None = None
    """A hint: every Lease that the caller wants has this label, so a server need send no other. A
    list is then one request, even if there are thousands of such Leases."""
    since: int = 0
    """A hint for a watch: the caller has seen this version, and would like every change after it.
    Otherwise it hears nothing of a Lease that is deleted before the watch has opened."""

    def covers(self, name: str) -> bool:
        return name == self.name if self.name else name.startswith(self.prefix)


@attrs.frozen
class Listing:
    """The selected Leases as they all were at one moment."""

    records: Mapping[str, Record]
    version: int
    """Every later write has a higher version. It is 0 where the backend does not say, as for a
    `name` that is absent."""
    unreadable: Mapping[str, str] = attrs.Factory(dict)
    """The Leases that exist but cannot be read, each with the reason. Such a Lease may well be
    held, so it must not be taken for absent."""


class Watcher(Protocol):
    """Receives the changes to watched Leases. They may be late, repeated, out of order or
    missing."""

    def saw(
        self, name: str, record: Record | None, version: int, deleted: Record | None = None
    ) -> None:
        """The Lease `name` became `record` at `version`; `None` is a deletion. `deleted` is then
        the Lease as it was when it was deleted, if the backend knows that."""

    def watching(self, live: bool) -> None:
        """Called with `False` when the watch breaks, and with `True` when it works again.

        In between, the watcher has to poll.
        """


@attrs.define(eq=False)
class OpenWatch:
    """The handle that `Store.watch` returns. Once it is closed, its methods do nothing."""

    _open_watches: set["OpenWatch"]
    _stop: Callable[[], None]
    _restart: Callable[[float], None] | None
    versions: Mapping[str, int] | None = None
    """The version of each selected Lease that existed just after the change which the watch last
    reported. It is what a list would have shown at that moment. A backend sets it only where a list
    is costly, and only while it is sure that its watch has missed nothing."""

    def rewatch(self, silent_for: float) -> None:
        """Replace the watch's connection, unless it delivered data in the last `silent_for` s."""
        if self._restart and self in self._open_watches:
            self._restart(silent_for)

    def close(self) -> None:
        if self in self._open_watches:
            self._open_watches.remove(self)
            self._stop()


class Store(ABC):
    """One user's access to the Leases of one namespace. It keeps no state for each name.

    Versions rise with each write, across all Leases and also past a deletion. A request raises
    `BackendError` after `timeout` seconds at the latest. A write or a deletion that raised may
    still take effect. `fresh` asks for a connection that no earlier request has used.
    """

    is_in_memory = False
    """Whether opening the store and watching it cost nothing, so callers may do both at once."""

    def __init__(self, home: Hashable, namespace: str) -> None:
        """`home` identifies the cluster, database or file that has the namespace."""
        self.namespace = namespace
        self.location: Hashable = (home, namespace)
        """Equal for two stores of one namespace, even if they come from two backend objects."""
        self._open_watches: set[OpenWatch] = set()

    @abstractmethod
    def place(self, name: str | None = None) -> str:
        """Where the Lease `name` is kept, or else the namespace, in words for messages."""

    @abstractmethod
    async def read(
        self, name: str, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        """The latest record, never one from a cache; `None` if there is no such Lease."""

    @abstractmethod
    async def write(
        self,
        name: str,
        record: Record,
        *,
        timeout: float,
        fresh: bool = False,
        need: Need = ORDINARY,
    ) -> Record | Conflict:
        """Store `record` if the Lease has its uid and version; with neither, if it is absent."""

    @abstractmethod
    async def delete(self, name: str, record: Record, *, timeout: float) -> Conflict | None:
        """Delete the Lease if it has the uid and version of `record`. An absent one conflicts."""

    @abstractmethod
    async def list(self, names: NameFilter, *, timeout: float) -> Listing:
        """The latest records, never from a cache. `timeout` is for each request that this takes.

        Raises `BackendError`, also if the filter is for one `name` that cannot be read.
        """

    @abstractmethod
    def watch(self, names: NameFilter, watcher: Watcher, *, checked: bool = False) -> OpenWatch:
        """Report each Lease that exists, and then each change, until the watch or store closes.

        `checked` says that the caller notices a dead watch by itself, and calls `rewatch`. Any
        other watch is replaced every minute, in case it has died. A checked watch of one `name`
        may share a connection that is open already, and then starts with the next change.
        """

    async def check(self, name: str) -> None:  # noqa: B027  Most backends have nothing to check.
        """Raise `ConfigurationError` if it is plain, without asking any server, that this process
        cannot keep the Lease `name`. A candidate calls this as its `async with` is entered. It may
        create files."""

    async def prepare(self) -> None:  # noqa: B027
        """Do the slow part of opening the store.

        A candidate calls this in the background as it starts, so entering `async with` does not
        wait for it.
        """

    def server_time(self) -> float | None:
        """The time of day now by the server's clock, to a few seconds; `None` if it is unknown."""
        return None

    def record_event(self, name: str, record: Record, message: str) -> None:  # noqa: B027
        """Report a change of leader to operators, without delaying anything."""

    def close(self) -> None:
        """Close the store's watches. The provider that opened the store calls this."""
        for watch in tuple(self._open_watches):
            watch.close()

    def _opened(
        self, stop: Callable[[], None], restart: Callable[[float], None] | None = None
    ) -> OpenWatch:
        """Make the handle for a watch that has just started."""
        watch = OpenWatch(self._open_watches, stop, restart)
        self._open_watches.add(watch)
        return watch
