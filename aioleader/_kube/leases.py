"""One Kubernetes Lease as a store."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.record import Json, Record
from aioleader._core.store import ORDINARY, Conflict, Need, Watcher
from aioleader._core.wire import decode, encode
from aioleader._kube.client import Client
from aioleader._kube.events import Events
from aioleader._kube.lease_watches import LeaseWatches
from aioleader._kube.replies import Reply, failure

SLOWEST_DATED_REPLY = 10.0
"""A slower reply may have waited for a blocked loop, and its date would pass for a wrong clock."""


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


@attrs.define(eq=False)
class LeaseStore:
    name: str
    namespace: str
    _client: Client
    _watches: LeaseWatches
    _events: Events | None
    _metadata: Json
    """The backend's `labels` and `ownerReferences`."""
    _watcher: Watcher | None = None
    _date: tuple[str, float] = ("", 0.0)  # The last `Date` header, and the loop's time then.

    @property
    def place(self) -> str:
        return f"Lease {self.namespace}/{self.name} at {self._client.target.server}"

    @property
    def location(self) -> Hashable:
        url = urlsplit(self._client.target.server)  # One server's address has several spellings.
        port = url.port or (443 if url.scheme == "https" else 80)
        return url.hostname, port, url.path.rstrip("/"), self.namespace, self.name

    @property
    def path(self) -> str:
        return f"{leases_path(self.namespace)}/{self.name}"

    def server_time(self) -> float | None:
        text, arrived = self._date
        try:
            date = parsedate_to_datetime(text)
        except (ValueError, OverflowError):
            return None
        then = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        return then + asyncio.get_running_loop().time() - arrived

    async def prepare(self) -> None:
        with suppress(BackendError):  # Each request tries again, and reports it.
            await self._client.prepare()

    async def read(
        self, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | None:
        reply = await self._request("GET", None, 404, timeout, fresh, need)
        if reply.status != 404:
            return decode(reply.body)
        if reply.missing == "leases":  # A proxy's 404 must not pass for a deletion.
            return None
        raise failure(reply, "GET", self.path)

    async def write(
        self, record: Record, *, timeout: float, fresh: bool = False, need: Need = ORDINARY
    ) -> Record | Conflict:
        # A creation is a PUT too: a Role that is limited to one name cannot allow a POST.
        lease = encode(record, self.name)
        if not record.uid:  # A Lease that exists gets no owner, whose deletion would take it along.
            lease["metadata"] = self._metadata | lease["metadata"]
        if labels := self._metadata.get("labels"):  # A policy may ask for them on any write.
            lease["metadata"]["labels"] = (lease["metadata"].get("labels") or {}) | labels
        reply = await self._request("PUT", lease, 409, timeout, fresh, need)
        return Conflict.CONFLICT if reply.status == 409 else decode(reply.body)

    async def _request(
        self, method: str, body: Json | None, expect: int, timeout: float, fresh: bool, need: Need
    ) -> Reply:
        now = asyncio.get_running_loop().time
        sent = now()
        reply = await self._client.request(
            method,
            self.path,
            timeout=timeout,
            body=body,
            expect=(expect,),
            need=need,
            fresh=fresh,
        )
        if now() - sent <= SLOWEST_DATED_REPLY:
            self._date = (reply.date, now())
        return reply

    def watch(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._watches.add(self.name, watcher)

    def rewatch(self, silent_for: float) -> None:
        self._watches.restart(self.name, silent_for)

    def record_event(self, record: Record, message: str) -> None:
        if self._events:
            self._events.record(self.namespace, self.name, record.uid, message)

    def close(self) -> None:
        if self._watcher:
            self._watches.remove(self.name, self._watcher)
