"""The Leases of one Kubernetes namespace as a store."""

import asyncio
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import partial
from urllib.parse import urlsplit

from aioleader._core.errors import BackendError
from aioleader._core.record import Json, Record
from aioleader._core.store import (
    ORDINARY,
    Conflict,
    Listing,
    NameFilter,
    Need,
    OpenWatch,
    Store,
    Watcher,
)
from aioleader._core.wire import decode, encode
from aioleader._kube.client import Client
from aioleader._kube.events import Events
from aioleader._kube.replies import Reply, failure
from aioleader.backends._kubernetes.watches import LeaseWatches, name_of, selector

SLOWEST_DATED_REPLY = 10.0
"""The `Date` header of a slower reply is ignored. The reply may have waited for a blocked loop, and
its old date would make this machine's clock look wrong."""


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class LeaseStore(Store):
    """`metadata` has the `labels` and `ownerReferences` that the backend puts on its Leases."""

    def __init__(
        self,
        namespace: str,
        client: Client,
        watches: LeaseWatches,
        events: Events | None,
        metadata: Json,
    ) -> None:
        target = client.target
        url = urlsplit(target.server)  # One server's address has several spellings.
        port = url.port or (443 if url.scheme == "https" else 80)
        # One address may lead to several clusters: by the proxy, by the name in TLS, or by the user
        # of a kubeconfig's context. One cluster's saved data must never be restored in another.
        route = target.proxy, target.tls_server_name, target.source
        super().__init__((url.hostname, port, url.path.rstrip("/"), route), namespace)
        self._client, self._watches = client, watches
        self._events, self._metadata = events, metadata
        self._date = ("", 0.0)  # The last `Date` header, and the loop's time when it arrived.

    def place(self, name: str | None = None) -> str:
        what = f"Lease {self.namespace}/{name}" if name else f"namespace {self.namespace}"
        return f"{what} at {self._client.target.server}"

    def path(self, name: str) -> str:
        return f"{leases_path(self.namespace)}/{name}"

    def server_time(self) -> float | None:
        text, arrived = self._date
        try:
            date = parsedate_to_datetime(text)
        except (ValueError, OverflowError):
            return None
        then = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        return then + asyncio.get_running_loop().time() - arrived

    async def prepare(self) -> None:
        with suppress(BackendError):  # Each request prepares again, and reports a failure.
            await self._client.prepare()

    async def read(
        self, name: str, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        reply = await self._request("GET", name, None, (404,), timeout, fresh, need)
        return None if reply.status == 404 else decode(reply.body)

    async def write(
        self,
        name: str,
        record: Record,
        *,
        timeout: float,
        fresh: bool = False,
        need: Need = ORDINARY,
    ) -> Record | Conflict:
        # A creation is a PUT too: a Role that is limited to one name cannot allow a POST.
        lease = encode(record, name)
        # Only a new Lease gets the owner reference, since deleting the owner deletes the Lease.
        if not record.uid:
            lease["metadata"] = self._metadata | lease["metadata"]
        if labels := self._metadata.get("labels"):  # A policy may require them on every write.
            lease["metadata"]["labels"] = (lease["metadata"].get("labels") or {}) | labels
        reply = await self._request("PUT", name, lease, (409,), timeout, fresh, need)
        return Conflict.CONFLICT if reply.status == 409 else decode(reply.body)

    async def delete(self, name: str, record: Record, *, timeout: float) -> Conflict | None:
        options = {"preconditions": {"uid": record.uid, "resourceVersion": str(record.version)}}
        reply = await self._request("DELETE", name, options, (404, 409), timeout)
        return Conflict.CONFLICT if reply.status in (404, 409) else None

    async def _request(
        self,
        method: str,
        name: str,
        body: Json | None,
        expect: tuple[int, ...],
        timeout: float,
        fresh: bool = False,
        need: Need = ORDINARY,
    ) -> Reply:
        now = asyncio.get_running_loop().time
        path, sent = self.path(name), now()
        reply = await self._client.request(
            method, path, timeout=timeout, body=body, expect=expect, need=need, fresh=fresh
        )
        if now() - sent <= SLOWEST_DATED_REPLY:
            self._date = (reply.date, now())
        if reply.status == 404 and reply.missing != "leases":
            raise failure(reply, method, path)  # A proxy's 404 does not show that a Lease is gone.
        return reply

    async def list(self, names: NameFilter, *, timeout: float) -> Listing:
        if names.name:  # The Role of an election allows `get`, but not `list`.
            record = await self.read(names.name, timeout=timeout)
            return Listing({names.name: record}, record.version) if record else Listing({}, 0)
        # The server cannot select by a prefix, so it sends other Leases too, and we drop those.
        items, version = await self._client.list(
            leases_path(self.namespace),
            timeout=timeout,
            query=selector(names),
            large=bool(names.label),
        )
        records = {name: decode(each) for each in items if names.covers(name := name_of(each))}
        return Listing(records, int(version) if str(version).isdecimal() else 0)

    def watch(self, names: NameFilter, watcher: Watcher, *, checked: bool = False) -> OpenWatch:
        watches = self._watches
        if checked and (name := names.name):
            watches.add(name, watcher, names.since)
            return self._opened(
                partial(watches.remove, name, watcher), partial(watches.restart, name)
            )

        def on_versions(versions: dict[str, int] | None) -> None:
            opened.versions = versions

        watch = watches.start_own(names, watcher, on_versions, checked=checked)
        opened = self._opened(watch.close, watch.restart)
        return opened

    def record_event(self, name: str, record: Record, message: str) -> None:
        if self._events:
            self._events.record(self.namespace, name, record.uid, message)
