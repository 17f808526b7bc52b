"""What a heartbeat knows of its Node, which should own the Lease."""

import attrs

from aioleader._component import METADATA_ONLY
from aioleader._core.errors import BackendError
from aioleader._core.record import Json
from aioleader._core.store import ORDINARY
from aioleader._kube.client import Client
from aioleader._kube.replies import failure
from aioleader._log import LogLimiter

# Warn only after this many reads have found no Node. An agent often starts its heartbeat just
# before it registers its Node.
MISSES_BEFORE_WARNING = 3


@attrs.define
class Node:
    name: str
    timeout: float
    uid: str | None = None
    """The last uid that was read. It is kept when the Node is deleted or cannot be read."""
    found: bool = False
    """Whether the latest read found the Node."""
    deleted: bool = False
    """Whether an earlier read found the Node, and the server has since answered 404."""
    _misses: int = 0
    _failures: LogLimiter = attrs.Factory(LogLimiter)

    async def refresh(self, client: Client) -> None:
        """Read the Node. Its Lease can be renewed without that, so a failure is only logged."""
        self.found = False
        try:
            uid = await self._read_uid(client)
        except BackendError as error:
            self._failures.warn(error, "%s: cannot read the Node: %s", self.name, error)
            return
        if uid:
            self.uid, self.found, self.deleted, self._misses = uid, True, False, 0
            self._failures.reset()
            return
        self.deleted = self.uid is not None
        self._misses += 1
        if self._misses >= MISSES_BEFORE_WARNING:
            self._failures.warn(
                "missing",
                "%s: there is no Node of this name, so renewing its Lease has no effect: "
                "register the Node, or check its name and the cluster",
                self.name,
            )

    async def _read_uid(self, client: Client) -> str | None:
        path = f"/api/v1/nodes/{self.name}"
        reply = await client.request(
            "GET", path, timeout=self.timeout, headers=METADATA_ONLY, expect=(404,), need=ORDINARY
        )
        if reply.missing == "nodes":
            return None
        if uid := (reply.body.get("metadata") or {}).get("uid"):
            return str(uid)
        raise failure(reply, "GET", path)

    def owners_for(self, current: list[Json]) -> list[Json]:
        """Return a Lease's `current` owner references, with this Node in place of any other Node.
        If our uid for the Node is unknown, return them unchanged."""
        others = [owner for owner in current if owner.get("kind") != "Node"]
        # If the last read failed, our uid may be out of date. It must not replace the uid that the
        # Lease has, but it is better than no owner: if it is wrong, the garbage collector deletes
        # the Lease, and the next beat creates it again.
        if self.found or (self.uid and others == current):
            return [
                *others,
                {"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": self.uid},
            ]
        return current
