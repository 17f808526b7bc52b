"""Keep a Node alive by renewing its Lease, as the kubelet does."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Literal

import anyio
import attrs

from aioleader._aio import Tasks, log
from aioleader._component import (
    METADATA_ONLY,
    Component,
    check_count,
    every,
    kubernetes_backend,
    log_failure,
    renewal,
)
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.names import check_name
from aioleader._core.record import Json, Record
from aioleader._core.store import Conflict, Store
from aioleader._core.timing import Duration, seconds, whole_seconds
from aioleader._kube.client import Client
from aioleader._kube.lanes import Ticket
from aioleader._kube.replies import failure
from aioleader._runtime.clock import Clock
from aioleader.backends import KubernetesBackend
from aioleader.backends._base import provider_of

__all__ = ["NodeHeartbeat"]

_NAMESPACE = "kube-node-lease"
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 1.0
_LONGEST_REQUEST = 10.0


class NodeHeartbeat(Component):
    """Renews the Lease of one Node in `kube-node-lease`.

    `async with` beats in the background, at once and then each `interval`. That loop outlives
    every failure. Leaving it stops the beats, and leaves the Lease to run out.

    Args:
        node: The Node's name.
        lease_duration: The duration written into the Lease, in whole seconds.
        interval: The time between beats. Default: a quarter of `lease_duration`.
        update_attempts: How many updates a beat sends before it fails.
        backend: The cluster. Default: the one that `backend="kubernetes"` gives an election.

    Raises:
        ConfigurationError: An option is wrong, or, on entry, the backend's settings are.
    """

    def __init__(
        self,
        node: str,
        *,
        lease_duration: Duration = 40,
        interval: Duration | None = None,
        update_attempts: int = 5,
        backend: KubernetesBackend | Literal["kubernetes"] | None = None,
    ) -> None:
        self._name = check_name(node, "Node name")
        self._duration = whole_seconds("lease_duration", lease_duration)
        self._interval = self._duration / 4 if interval is None else seconds("interval", interval)
        if self._interval >= self._duration:
            raise ConfigurationError(
                f"interval ({self._interval:g} s) must be shorter than lease_duration "
                f"({self._duration} s), or the Lease runs out between beats: "
                f"try interval={self._duration / 4:g}"
            )
        self._attempts = check_count("update_attempts", update_attempts)
        self._backend = kubernetes_backend(backend, "NodeHeartbeat")
        self._timeout = min(self._duration / 4, _LONGEST_REQUEST)
        self._node = _Node(self._name)
        self._lease: Record | None = None
        self._fresh = False  # Whether the last request failed, perhaps on a dead connection.
        self._lock = anyio.Lock()
        self._expiry: tuple[Clock, float] | None = None
        self._last_success: datetime | None = None
        self._last_error: Exception | None = None

    def __repr__(self) -> str:
        return f"NodeHeartbeat({self._name!r}, healthy={self.healthy})"

    @property
    def healthy(self) -> bool:
        """Whether the latest beat succeeded, less than `lease_duration` ago. It reads the clock."""
        if self._expiry is None or self._last_error is not None:
            return False
        clock, expiry = self._expiry
        return clock.now() < expiry

    @property
    def last_success(self) -> datetime | None:
        """When a beat last succeeded, in UTC; `None` if none has."""
        return self._last_success

    @property
    def last_error(self) -> Exception | None:
        """Why the latest beat failed; `None` if it did not."""
        return self._last_error

    async def beat(self) -> None:
        """Renew the Lease once, with or without the background loop.

        Raises:
            BackendError: Every attempt failed, or the Node has been deleted.
            ConfigurationError: The backend's settings are wrong, such as its kubeconfig.
        """
        async with self._lock:
            try:
                async with provider_of(self._backend).connect() as connection:
                    with connection.lease(self._name, _NAMESPACE) as store:
                        await self._renew(connection.client, store)
            except Exception as error:
                self._last_error = error
                raise
            clock = Clock()
            self._expiry = (clock, clock.now() + self._duration)
            self._last_success, self._last_error = datetime.now(UTC), None

    async def _start(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(provider_of(self._backend).connect())
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.spawn(every(self._interval, self._beat_and_log))

    async def _beat_and_log(self) -> None:
        worked = self._last_error is None
        try:
            await self.beat()
        except BackendError as error:
            log_failure(worked, "%s: the heartbeat failed: %s", self._name, error)
        except Exception:
            log.exception("%s: the heartbeat met an unexpected error", self._name)
        else:
            if not worked:
                log.info("%s: the heartbeat works again", self._name)

    async def _renew(self, client: Client, store: Store) -> None:
        if self._lease and not self._node.found:
            await self._node.look(client, self._timeout)
        for attempts_left in reversed(range(self._attempts)):
            lease = self._lease or await self._get_or_create(client, store)
            try:
                if lease:
                    await self._write(store, lease)
                return
            except BackendError as error:
                if not attempts_left:
                    raise
                await asyncio.sleep(min(error.retry_after, _LONGEST_WAIT))

    async def _get_or_create(self, client: Client, store: Store) -> Record | None:
        """The Lease to update; `None` if it had to be created, which is a beat in itself."""
        wait = _FIRST_WAIT
        while True:
            try:
                return await self._try_get_or_create(client, store)
            except BackendError:
                if wait > _LONGEST_WAIT or self._node.gone:
                    raise
            await asyncio.sleep(wait)
            wait *= 2

    async def _try_get_or_create(self, client: Client, store: Store) -> Record | None:
        fresh, self._fresh = self._fresh, True
        self._lease = await store.read(timeout=self._timeout, fresh=fresh)
        self._fresh = False
        # A Lease that changed or vanished is the only sign that its Node did.
        await self._node.look(client, self._timeout)
        if self._lease:
            return self._lease
        if self._node.gone:
            raise BackendError(
                f"the Node {self._name} was deleted, and a new Lease would outlive it: "
                "register the Node again, or stop its heartbeat",
                status=404,
            )
        await self._write(store, Record())
        return None

    async def _write(self, store: Store, lease: Record) -> None:
        wanted = renewal(lease, self._name, self._duration, **self._node.ownership(lease))
        fresh, self._fresh = self._fresh, True
        result = await store.write(wanted, timeout=self._timeout, fresh=fresh)
        self._fresh = False
        if result is Conflict.CONFLICT:
            self._lease = None
            raise BackendError(
                f"another writer changed the {store.place}: if that goes on, look for a second "
                "agent with this Node's name",
                status=409,
            )
        self._lease = result


@attrs.define
class _Node:
    """What is known of the Lease's owner."""

    name: str
    uid: str | None = None
    """The last that was seen."""
    found: bool = False
    """Whether the latest look found it."""
    gone: bool = False
    """Whether it was seen once, and the server has since said that there is none."""
    warned: bool = False

    async def look(self, client: Client, timeout: float) -> None:
        """Read the Node if that can be done. A beat does not depend on it."""
        self.found = False
        try:
            uid = await self._read_uid(client, timeout)
        except BackendError as error:
            log_failure(not self.warned, "%s: cannot read the Node: %s", self.name, error)
            self.warned = True
            return
        self.found, self.gone = bool(uid), bool(self.uid and not uid)
        self.uid, self.warned = uid or self.uid, False

    async def _read_uid(self, client: Client, timeout: float) -> str | None:
        path = f"/api/v1/nodes/{self.name}"
        reply = await client.request(
            "GET", path, timeout=timeout, headers=METADATA_ONLY, expect=(404,), ticket=Ticket()
        )
        if reply.missing == "nodes":
            return None
        if uid := (reply.body.get("metadata") or {}).get("uid"):
            return str(uid)
        raise failure(reply, "GET", path)

    def ownership(self, lease: Record) -> Json:
        """The metadata that makes this Node the owner of `lease`, beside any others."""
        owners = lease.source.get("metadata", {}).get("ownerReferences") or []
        others = [owner for owner in owners if owner.get("kind") != "Node"]
        # A uid that may be out of date beats none, as the garbage collector then has the last word.
        if self.found or (self.uid and others == owners):
            node = {"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": self.uid}
            return {"ownerReferences": [*others, node]}
        return {}
