"""The Leases of one Kubernetes namespace as a directory."""

from aioleader._aio import Tasks
from aioleader._core.directory import DirectoryWatcher, Listing, NameFilter
from aioleader._core.record import Json, Record
from aioleader._core.wire import decode
from aioleader._kube.leases import leases_path
from aioleader._kube.open_cluster import OpenCluster
from aioleader._kube.watch import CHECKED_WATCH_SECONDS, UNCHECKED_WATCH_SECONDS, Watch


class LeaseDirectory:
    """The server cannot select by a prefix, so it sends every Lease, and the rest are dropped."""

    def __init__(self, cluster: OpenCluster, namespace: str, names: NameFilter) -> None:
        self.place = f"namespace {namespace} at {cluster.client.target.server}"
        self._cluster, self._namespace, self._names = cluster, namespace, names
        selector = names.label or (names.skip_label and f"!{names.skip_label}")
        self._query = {"labelSelector": selector} if selector else {}
        self._tasks = Tasks()
        self._watch: Watch | None = None

    async def aclose(self) -> None:
        self._watch = None
        await self._tasks.close()

    async def list(self, *, timeout: float) -> Listing:
        if name := self._names.name:  # The Role of an election allows `get`, but not `list`.
            with self._cluster.lease(name, self._namespace) as store:
                record = await store.read(timeout=timeout)
            return Listing({name: record}, record.version) if record else Listing({}, 0)
        path = leases_path(self._namespace)
        items, version = await self._cluster.client.list(
            path, timeout=timeout, query=self._query, large=bool(self._names.label)
        )
        records = {name: each for name, each in map(_named, items) if self._names.covers(name)}
        return Listing(records, int(version) if str(version).isdecimal() else 0)

    def watch(self, watcher: DirectoryWatcher, *, checked: bool = False) -> None:
        def on_event(kind: str, lease: Json) -> None:
            name, record = _named(lease)
            if self._names.covers(name):
                watcher.saw(name, None if kind == "DELETED" else record, record.version)

        only = self._names.name
        self._watch = Watch(
            self._cluster.client,
            self._tasks,
            leases_path(self._namespace),
            query={"fieldSelector": f"metadata.name={only}"} if only else self._query,
            on_event=on_event,
            on_state=lambda error: watcher.watching(error is None),
            seconds=CHECKED_WATCH_SECONDS if checked else UNCHECKED_WATCH_SECONDS,
        )

    def rewatch(self, silent_for: float) -> None:
        if self._watch:
            self._watch.restart(silent_for)


def _named(lease: Json) -> tuple[str, Record]:
    record = decode(lease)
    return str(record.source["metadata"].get("name")), record
