"""Several Leases of one namespace, to list and to watch. Writing to one takes its `Store`."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from aioleader._core.record import Record


@attrs.frozen
class NameFilter:
    """Which Leases a directory covers: the one with `name`, else all that start with `prefix`.

    On Kubernetes a `name` needs rights on that Lease only. Anything else needs them on all.
    """

    name: str | None = None
    prefix: str = ""
    skip_label: str | None = None
    """Only Leases that are not covered have this label. It spares a server sending them."""
    label: str | None = None
    """All Leases that are covered have this label, which spares a server sending the others.
    There may be thousands of them, and a list is still one request."""

    def covers(self, name: str) -> bool:
        return name == self.name if self.name else name.startswith(self.prefix)


@attrs.frozen
class Listing:
    """The selected Leases as they all stood at one moment."""

    records: Mapping[str, Record]
    version: int
    """Every later write has a higher version. It is 0 where the backend does not say, as for a
    `name` that is absent."""
    unreadable: Mapping[str, str] = attrs.Factory(dict)
    """The Leases that exist but cannot be read, each with the reason. One may well be held, so it
    must not pass for absent."""


class DirectoryWatcher(Protocol):
    """Whoever follows a directory. Changes may be late, repeated, out of order or missing."""

    def saw(self, name: str, record: Record | None, version: int) -> None:
        """The Lease `name` became `record` at `version`; `None` is a deletion."""

    def watching(self, live: bool) -> None:
        """The watch broke, so that the watcher has to poll, or it works again."""


class Directory(Protocol):
    """Some Leases in an open backend. The versions of all of them can be compared."""

    @property
    def place(self) -> str:
        """Where the Leases are kept, for messages."""

    async def list(self, *, timeout: float) -> Listing:
        """The latest records, never from a cache. `timeout` is for each request that this takes.

        Raises `BackendError`, also if the filter is for one `name` that cannot be read.
        """

    def watch(self, watcher: DirectoryWatcher, *, checked: bool = False) -> None:
        """Tell `watcher` of each Lease that exists, then of each change until the directory
        closes. One watch serves them all. Call this at most once.

        `checked` says that the caller notices a dead watch by itself, and calls `rewatch`. Any
        other watch is replaced every minute, in case it has died."""

    def rewatch(self, silent_for: float) -> None:
        """Replace the watch, unless it showed life in the last `silent_for` seconds."""
