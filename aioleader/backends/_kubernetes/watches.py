"""The watches on the Leases of one namespace.

Each election needs to hear of its own Lease. A few elections get one watch each, which a Role that
is limited to their names allows. From `SHARE_FROM` names on they share one watch on the whole
namespace, to save connections. If the Role forbids that, they go back to one each.
"""

import asyncio
from collections.abc import Callable
from functools import partial

import anyio

from aioleader._aio import Tasks
from aioleader._core.errors import BackendError
from aioleader._core.record import Json, Record
from aioleader._core.shards.names import CHECKPOINT_LABEL
from aioleader._core.store import NameFilter, Watcher
from aioleader._core.wire import decode
from aioleader._kube.client import Client
from aioleader._kube.watch import (
    CHECKED_WATCH_SECONDS,
    LONGEST_PAUSE,
    UNCHECKED_WATCH_SECONDS,
    Watch,
)
from aioleader._log import log

SHARE_FROM = 5
"""A shared watch also receives the other Leases in the namespace, except shards' checkpoints, so it
is worthwhile only with at least this many Leases to watch."""

FAILURES_TO_WARN = 8
"""Warn once a watch has failed this often in a row. That takes about 10 s, so it is no brief
fault."""


def selector(names: NameFilter) -> dict[str, str]:
    """The query that makes the server send as few other Leases as it can."""
    if names.name:  # A Role that is limited to one name allows a watch only with this selector.
        return {"fieldSelector": f"metadata.name={names.name}"}
    label = names.label or (names.skip_label and f"!{names.skip_label}")
    return {"labelSelector": label} if label else {}


def name_of(lease: Json) -> str:
    """Read only the name. Most of a namespace's Leases may be others', and decoding is costly."""
    metadata = lease.get("metadata") if isinstance(lease, dict) else None
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if not isinstance(name, str):
        raise BackendError("the store's reply is not a Lease (it has no name)")
    return name


def _report_event(watcher: Watcher, kind: str, name: str, record: Record) -> None:
    if kind == "DELETED":  # The event has the Lease's last content, and the deletion's version.
        watcher.saw(name, None, record.version, record)
    else:
        watcher.saw(name, record, record.version)


class LeaseWatches:
    def __init__(self, client: Client, tasks: Tasks, path: str) -> None:
        self._client, self._tasks, self._path = client, tasks, path
        self._watchers: dict[str, list[Watcher]] = {}
        # We use either one watch for each Lease, or one shared watch on the whole namespace. Both
        # kinds run together only while we retry a shared watch that the Role had forbidden.
        self._by_name: dict[str, Watch] = {}
        self._shared: Watch | None = None
        self._sharing_forbidden = False
        self._retry: asyncio.Task[None] | None = None  # Waits to try the shared watch again.
        # The failing watch that we last warned of. No other warning is logged until it recovers.
        self._warned_about: Watch | None = None

    def start_own(
        self,
        names: NameFilter,
        watcher: Watcher,
        on_versions: Callable[[dict[str, int] | None], None],
        *,
        checked: bool,
    ) -> Watch:
        """Start a watch that `watcher` shares with nobody. The caller closes it.

        Each connection begins with an ADDED for every Lease, in any order. Then it has each change
        in the order of the versions, with no gap. So from the first event of another kind on, the
        events add up to the whole state, and `on_versions` gets the version of every Lease before
        `watcher` is called.
        """
        versions: dict[str, int] = {}
        is_complete = False

        def on_state(error: BackendError | None) -> None:
            nonlocal is_complete
            is_complete = False
            versions.clear()
            watcher.watching(error is None)

        def on_event(kind: str, lease: Json) -> None:
            nonlocal is_complete
            is_complete = is_complete or kind != "ADDED"
            if names.covers(name := name_of(lease)):
                record = decode(lease)
                versions[name] = record.version
                if kind == "DELETED":
                    del versions[name]
                on_versions(versions.copy() if is_complete and names.prefix else None)
                _report_event(watcher, kind, name, record)

        return Watch(
            self._client,
            self._tasks,
            self._path,
            query=selector(names),
            on_event=on_event,
            on_state=on_state,
            seconds=CHECKED_WATCH_SECONDS if checked else UNCHECKED_WATCH_SECONDS,
        )

    def add(self, name: str, watcher: Watcher, since: int) -> None:
        self._watchers.setdefault(name, []).append(watcher)
        if not self._shared and not self._sharing_forbidden and len(self._watchers) >= SHARE_FROM:
            self._close_those_by_name()
            self._shared = self._start(None)
        elif name not in self._by_name and (self._sharing_forbidden or not self._shared):
            self._by_name[name] = self._start(name, since)
        if self._serving(name).error:
            watcher.watching(False)

    def remove(self, name: str, watcher: Watcher) -> None:
        self._watchers[name].remove(watcher)
        if not self._watchers[name]:
            del self._watchers[name]
            if watch := self._by_name.pop(name, None):
                watch.close()
        if not self._watchers:
            self._stop_sharing()
            self._sharing_forbidden, self._warned_about = False, None

    def restart(self, name: str, silent_for: float) -> None:
        self._serving(name).restart(silent_for)

    def _serving(self, name: str) -> Watch:
        return self._shared if self._shared and not self._by_name else self._by_name[name]

    def _start(self, name: str | None, since: int = 0) -> Watch:
        """Watch the Lease `name`, or with `None` the namespace. Only the first connection starts
        from the resource version `since`, which may be too old by the time we reconnect."""
        versions = iter([since])

        async def start() -> str:
            return str(next(versions, 0))

        return Watch(
            self._client,
            self._tasks,
            self._path,
            query=selector(NameFilter(name, skip_label=CHECKPOINT_LABEL)),
            on_event=self._on_event,
            on_state=partial(self._on_named_state, name) if name else self._on_shared_state,
            start=start,
            seconds=CHECKED_WATCH_SECONDS,
        )

    def _close_those_by_name(self) -> None:
        while self._by_name:
            self._by_name.popitem()[1].close()

    def _stop_sharing(self) -> None:
        if self._shared:
            self._shared.close()
        if self._retry:
            self._retry.cancel()
        self._shared = self._retry = None

    def _try_sharing_after(self, seconds: float) -> None:
        async def retry() -> None:
            await anyio.sleep(seconds)
            self._shared = self._start(None)

        self._stop_sharing()
        self._retry = self._tasks.spawn(retry())

    def _on_event(self, kind: str, lease: Json) -> None:
        if watchers := self._watchers.get(name := name_of(lease)):
            record = decode(lease)
            for watcher in list(watchers):
                _report_event(watcher, kind, name, record)

    def _on_shared_state(self, error: BackendError | None) -> None:
        """Called when the watch on the whole namespace opens or fails. Switch between that watch
        and one watch for each Lease, as the Role allows."""
        if error and self._sharing_forbidden:
            self._try_sharing_after(LONGEST_PAUSE)
        elif self._shared and self._shared.forbidden:
            log.info("no right to watch all of %s: watching each Lease by name", self._path)
            self._sharing_forbidden = True
            self._try_sharing_after(LONGEST_PAUSE)
            self._by_name = {name: self._start(name) for name in self._watchers}
        elif self._shared:
            if self._sharing_forbidden:
                log.info("watching all of %s with one watch again", self._path)
                self._sharing_forbidden = False
                self._close_those_by_name()
            self._report(self._shared, self._path, list(self._watchers))

    def _on_named_state(self, name: str, error: BackendError | None) -> None:
        if watch := self._by_name.get(name):
            if not error and watch is self._warned_about and self._sharing_forbidden:
                # A watch that failed now works, so the Role may have changed for all names.
                self._try_sharing_after(0)
            self._report(watch, name, [name])

    def _report(self, watch: Watch, subject: str, names: list[str]) -> None:
        """Log the state of `watch`, and tell the watchers of the Leases `names` whether it works.
        They poll while it does not."""
        error, warned = watch.error, self._warned_about
        if warned and not error and (watch is warned or warned.closed):
            self._warned_about = None
            log.info("%s: the watch works again", subject)
        elif not warned and (watch.forbidden or watch.failures >= FAILURES_TO_WARN):
            self._warned_about = watch
            trouble = (
                "no right to watch, so polling" if watch.forbidden else "cannot watch, so polling"
            )
            log.warning(
                "%s: %s, which makes a change of leader slower: %s", subject, trouble, error
            )
        elif error:
            log.debug("the watch on %s broke: %s", subject, error)
        for name in names:
            for watcher in list(self._watchers.get(name, ())):
                watcher.watching(error is None)
