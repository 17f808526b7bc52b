"""A Lease that shows only that its holder is alive. It has one writer, so there is no election.

`NodeHeartbeat` and `ClusterUpstream` each renew one, and decide for themselves when to retry.
"""

import time

import attrs

from aioleader._core.record import Json, Record, format_time
from aioleader._core.store import Conflict, Need, Purpose, Store


@attrs.define
class PresenceLease:
    name: str
    """The name of the Lease, and of its holder."""
    duration: int
    timeout: float
    """The seconds that one request may take."""
    cached: Record | None = None
    """The Lease as last read or written. With it a renewal is one request, and needs no read."""
    _last_request_failed: bool = False
    """After a failure the pooled connections may all be dead, so open a new one next time."""

    async def read(self, store: Store) -> Record | None:
        # Set beforehand, so that a request that is cancelled counts as failed too.
        fresh, self._last_request_failed = self._last_request_failed, True
        self.cached = await store.read(
            self.name, timeout=self.timeout, fresh=fresh, need=self._need
        )
        self._last_request_failed = False
        return self.cached

    async def renew(self, store: Store, metadata: Json) -> Record | Conflict:
        """Write the cached Lease as renewed now, or create one if none is cached.

        `metadata` replaces the fields that it names. After a conflict, `read` before renewing.
        """
        lease = self.cached or Record()
        spec = attrs.evolve(
            lease.spec, holder=self.name, duration=self.duration, renewed=format_time(time.time())
        )
        source = {**lease.source, "metadata": self.metadata | metadata}
        renewed = attrs.evolve(lease, spec=spec, source=source)
        fresh, self._last_request_failed = self._last_request_failed, True
        result = await store.write(
            self.name, renewed, timeout=self.timeout, fresh=fresh, need=self._need
        )
        self._last_request_failed = False
        self.cached = None if result is Conflict.CONFLICT else result
        return result

    @property
    def _need(self) -> Need:
        return Need(Purpose.RENEW, useful_for=self.timeout)

    @property
    def metadata(self) -> Json:
        """A copy of the cached Lease's metadata. It is empty if no Lease is cached."""
        return dict(self.cached.source.get("metadata", {})) if self.cached else {}
