"""`NodeHeartbeat`: its options, its loop, and the requests of one beat (one renewal)."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Literal

import anyio

from aioleader._aio import Tasks
from aioleader._component import Component, backend_chooser, check_count, every
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.names import check_name
from aioleader._core.record import Json
from aioleader._core.store import Conflict, Store
from aioleader._core.timing import Duration, backoff, seconds, whole_seconds
from aioleader._kube.client import Client
from aioleader._log import LogLimiter, log
from aioleader._presence import PresenceLease
from aioleader._runtime.clock import Clock
from aioleader.backends import KubernetesBackend
from aioleader.backends._base import provider_of
from aioleader.heartbeat._node import Node

_NAMESPACE = "kube-node-lease"
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 1.0
_LONGEST_REQUEST = 10.0
_REFUSED_BY_ADMISSION = (400, 403, 422)
_NEEDS_DELETE = "cannot set an ownerRef on a resource you can't delete"
_OWNER_PAUSE = 30.0
"""If the server refuses to make the Node the Lease's owner, renewals do not try that again for this
many seconds."""


class NodeHeartbeat(Component):
    """Renews the Lease of one Node in `kube-node-lease`.

    Inside `async with`, it sends a *beat*, which is one renewal, at once and then each `interval`,
    whatever fails. Leaving the block stops the beats, and lets the Lease expire.

    Args:
        node: The Node's name.
        lease_duration: The duration written into the Lease, in whole seconds.
        interval: The time between beats. Default: a quarter of `lease_duration`.
        update_attempts: How many updates a beat sends before it fails.
        backend: The cluster. Default: the one that `backend="kubernetes"` gives an election.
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
        self._choose_backend = backend_chooser(backend, "NodeHeartbeat")
        timeout = min(self._duration / 4, _LONGEST_REQUEST)
        self._lease = PresenceLease(self._name, self._duration, timeout)
        # A renewal may have to read the Node first. If that read hangs, it should delay the
        # renewals by about one interval at most.
        self._node = Node(self._name, min(timeout, max(self._interval, 1.0)))
        self._owner_refused_at: float | None = None
        self._failures, self._owner_failures = LogLimiter(), LogLimiter()
        self._lock = anyio.Lock()
        self._expiry: tuple[Clock, float] | None = None
        self._last_success: datetime | None = None
        self._last_error: Exception | None = None

    def __repr__(self) -> str:
        return f"NodeHeartbeat({self._name!r}, healthy={self.healthy})"

    @property
    def healthy(self) -> bool:
        """Whether the latest renewal succeeded, and did so less than `lease_duration` ago."""
        if self._expiry is None or self._last_error is not None:
            return False
        clock, expiry = self._expiry
        return clock.now() < expiry

    @property
    def last_success(self) -> datetime | None:
        """When the Lease was last renewed, in UTC; `None` if no renewal has succeeded."""
        return self._last_success

    @property
    def last_error(self) -> Exception | None:
        """Why the latest renewal of the Lease failed; `None` if it did not."""
        return self._last_error

    async def beat(self) -> None:
        """Renew the Lease once, with or without the background loop.

        Raises:
            BackendError: Every attempt failed, or the Node has been deleted.
        """
        async with self._lock:
            try:
                async with provider_of(self._choose_backend()).connect() as connection:
                    await self._renew(connection.client, connection.store(_NAMESPACE))
            except Exception as error:
                self._last_error = error
                raise
            clock = Clock()
            self._expiry = (clock, clock.now() + self._duration)
            self._last_success, self._last_error = datetime.now(UTC), None

    async def _start(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(provider_of(self._choose_backend()).connect())
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.spawn(every(self._interval, self._beat_and_log))

    async def _beat_and_log(self) -> None:
        try:
            await self.beat()
        except BackendError as error:
            self._failures.warn(error, "%s: the heartbeat failed: %s", self._name, error)
        except Exception:
            log.exception("%s: the heartbeat failed with an unexpected error", self._name)
        else:
            if self._failures.reset():
                log.info("%s: the heartbeat works again", self._name)

    async def _renew(self, client: Client, store: Store) -> None:
        # Normally the garbage collector deletes the Lease with its Node, and the failed renewal
        # tells us. That cannot happen while the Node is not the Lease's owner, so read the Node.
        retrying_owner = self._owner_refused_at is not None and not self._owner_paused
        if self._lease.cached and (retrying_owner or not self._node.found):
            await self._node.refresh(client)
        for attempt in range(1, self._attempts + 1):
            if not self._lease.cached and await self._read_or_create(client, store):
                return
            try:
                await self._write(store)
                return
            except BackendError as error:
                if attempt == self._attempts:
                    if error.status in _REFUSED_BY_ADMISSION:
                        # The server may object to something in our cached copy that someone has
                        # since corrected in the Lease. So the next beat reads it again.
                        self._lease.cached = None
                    raise
                # An API server that is starting answers 403 to everyone for a moment. Without a
                # pause, all attempts would be used up within that moment.
                wait = backoff(attempt, _FIRST_WAIT, _LONGEST_WAIT) if error.status == 403 else 0
                await asyncio.sleep(min(max(wait, error.retry_after), _LONGEST_WAIT))

    async def _read_or_create(self, client: Client, store: Store) -> bool:
        """Read the Lease, or create it if it is missing, and retry for about 1.5 s.

        Returns whether it was created. A new Lease needs no renewal until the next heartbeat.
        """
        wait = _FIRST_WAIT
        while True:
            try:
                return await self._try_read_or_create(client, store)
            except BackendError:
                if wait > _LONGEST_WAIT or self._node.deleted:
                    raise
            await asyncio.sleep(wait)
            wait *= 2

    async def _try_read_or_create(self, client: Client, store: Store) -> bool:
        exists = await self._lease.read(store)
        # We get here at the start, or when the Lease was changed or deleted. That may mean that
        # the Node was replaced or deleted too, and nothing else would tell us.
        await self._node.refresh(client)
        if exists:
            return False
        if self._node.deleted:
            raise BackendError(
                f"the Node {self._name} was deleted, and a new Lease would outlive it: "
                "register the Node again, or stop its heartbeat",
                status=404,
            )
        # A cluster that refused to change the Lease's owner may still accept one on a new Lease.
        self._owner_refused_at = None
        await self._write(store)
        return True

    @property
    def _owner_paused(self) -> bool:
        refused_at = self._owner_refused_at
        return (
            refused_at is not None and asyncio.get_running_loop().time() < refused_at + _OWNER_PAUSE
        )

    async def _write(self, store: Store) -> None:
        """Renew the Lease and make the Node its owner. If the server refuses the owner, renew the
        Lease without changing its owners."""
        current = self._lease.metadata.get("ownerReferences") or []
        owners = self._node.owners_for(current)
        if owners != current and self._owner_paused:
            await self._send(store, {})
            return
        try:
            await self._send(store, {"ownerReferences": owners} if owners else {})
        except BackendError as error:
            if owners == current or error.status not in _REFUSED_BY_ADMISSION:
                raise
            await self._send(store, {})  # If this is refused too, the owner was not the cause.
            self._owner_was_refused(error)
        else:
            self._owner_refused_at = None
            self._owner_failures.reset()

    async def _send(self, store: Store, metadata: Json) -> None:
        if await self._lease.renew(store, metadata) is Conflict.CONFLICT:
            raise BackendError(
                f"another writer changed the {store.place(self._name)}: if that goes on, "
                "look for a second agent with this Node's name",
                status=409,
            )

    def _owner_was_refused(self, error: BackendError) -> None:
        self._owner_refused_at = asyncio.get_running_loop().time()
        why = str(error)
        if _NEEDS_DELETE in why:
            # Our usual advice for a 403 is the Role from `aioleader rbac`, which has no `delete`.
            why = (
                f'the server says "{_NEEDS_DELETE}", as it runs '
                "OwnerReferencesPermissionEnforcement. Grant `delete` on this Lease"
            )
        self._owner_failures.warn(
            error,
            "%s: the Lease is still renewed, but the Node cannot be made the Lease's owner, so "
            "the Lease will not be deleted with it: %s",
            self._name,
            why,
        )
