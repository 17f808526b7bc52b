"""The watches on the Leases of one namespace: one for each name, or one for all."""

from functools import partial

from aioleader._aio import Tasks, log
from aioleader._core.errors import BackendError
from aioleader._core.record import Json, decode
from aioleader._core.store import Watcher
from aioleader._kube.client import Client
from aioleader._kube.watch import Watch

SHARE_FROM = 5
"""A shared watch also hears every other Lease in the namespace, so a few names do without."""

# Elections notice a dead watch by its silence, so it need not be replaced often.
WATCH_SECONDS = 1800


class LeaseWatches:
    def __init__(self, client: Client, tasks: Tasks, path: str) -> None:
        self._client, self._tasks, self._path = client, tasks, path
        self._watchers: dict[str, list[Watcher]] = {}
        self._watches: dict[str | None, Watch] = {}  # By name; None is the shared one.
        self._may_share = True
        self._told_forbidden = False

    def add(self, name: str, watcher: Watcher) -> None:
        self._watchers.setdefault(name, []).append(watcher)
        if None not in self._watches:
            if self._may_share and len(self._watchers) >= SHARE_FROM:
                self._close_all()
                self._start(None)
            elif name not in self._watches:
                self._start(name)
        if self._serving(name).error:
            watcher.watching(False)

    def remove(self, name: str, watcher: Watcher) -> None:
        self._watchers[name].remove(watcher)
        if not self._watchers[name]:
            del self._watchers[name]
            if watch := self._watches.pop(name, None):
                watch.close()
        if not self._watchers:
            self._close_all()

    def restart(self, name: str, silent_for: float) -> None:
        self._serving(name).restart(silent_for)

    def _serving(self, name: str) -> Watch:
        return self._watches.get(None) or self._watches[name]

    def _start(self, name: str | None) -> None:
        self._watches[name] = Watch(
            self._client,
            self._tasks,
            self._path,
            # A Role that is limited to one name allows a watch only with this selector.
            query={"fieldSelector": f"metadata.name={name}"} if name else {},
            on_event=self._on_event,
            on_state=partial(self._on_state, name),
            seconds=WATCH_SECONDS,
        )

    def _close_all(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()

    def _on_event(self, kind: str, lease: Json) -> None:
        metadata = lease.get("metadata")
        name = metadata.get("name") if isinstance(metadata, dict) else None
        if isinstance(name, str) and (watchers := self._watchers.get(name)):
            record = decode(lease)
            for watcher in list(watchers):
                watcher.saw(None if kind == "DELETED" else record, record.version)

    def _on_state(self, name: str | None, error: BackendError | None) -> None:
        forbidden = name in self._watches and self._watches[name].forbidden
        if forbidden and name is None:
            log.info("no right to watch all of %s: watching each Lease by name", self._path)
            self._may_share = False
            self._close_all()
            for each in self._watchers:
                self._start(each)
            return
        if forbidden and not self._told_forbidden:
            self._told_forbidden = True
            log.warning(
                "%s: no right to watch, so polling, which hands over slower: %s", name, error
            )
        elif error:
            log.debug("the watch on %s broke: %s", name or self._path, error)
        for each in [name] if name else list(self._watchers):
            for watcher in list(self._watchers.get(each, ())):
                watcher.watching(error is None)
