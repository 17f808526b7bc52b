"""A Kubernetes cluster as an upstream."""

from contextlib import AsyncExitStack
from typing import Literal

from aioleader._component import backend_chooser
from aioleader._core.errors import BackendError
from aioleader._core.record import Json
from aioleader._core.shards.names import check_own_lease_name
from aioleader._core.store import Conflict
from aioleader._core.timing import Duration, whole_seconds
from aioleader._presence import PresenceLease
from aioleader.backends import KubernetesBackend
from aioleader.backends._base import provider_of
from aioleader.upstream._types import check_text

ANNOTATION = "aioleader/upstream"
"""Its value is the plain name of the elected upstream. A new format would need a new key."""
WRITES = 3
"""How many writes one announcement tries while each ends in a conflict."""


class ClusterUpstream:
    """A hub cluster, in which the member renews a Lease that is named after it.

    The annotation `aioleader/upstream` holds the name of the elected upstream, if there is one.

    Args:
        name: What the member calls this hub.
        backend: The hub, with the credentials for it and the Lease's namespace. Default: the
            one that `backend="kubernetes"` gives an election.
        lease_duration: How long the hub should believe an announcement, in whole seconds.
    """

    def __init__(
        self,
        name: str,
        backend: KubernetesBackend | Literal["kubernetes"] | None = None,
        *,
        lease_duration: Duration = 40,
    ) -> None:
        self._name = check_text("an upstream's name", name)
        self._choose_backend = backend_chooser(backend, "ClusterUpstream")
        self._duration = whole_seconds("lease_duration", lease_duration)
        self._leases: dict[str, PresenceLease] = {}  # By member.

    def __repr__(self) -> str:
        return f"ClusterUpstream({self._name!r})"

    @property
    def name(self) -> str:
        """This hub's name, as it appears in announcements and in `UpstreamSelector.states`."""
        return self._name

    async def announce(self, member: str, elected: str | None) -> None:
        """Renew or create the Lease `member`, with `elected` in its annotation.

        Raises:
            BackendError: The hub cannot be reached, or refuses.
        """
        check_member(member)
        # `Provider.open` raises if replicas might choose different default namespaces. No election
        # depends on this Lease, so we use `connect`, which does not check that.
        async with provider_of(self._choose_backend()).connect() as hub:
            store = hub.store()
            lease = self._leases.setdefault(
                member, PresenceLease(member, self._duration, timeout=self._duration)
            )
            try:
                # After a failure this takes a new connection, a read and a write, all of which the
                # selector's `timeout` has to cover.
                for _ in range(WRITES):
                    if not lease.cached:
                        await lease.read(store)
                    result = await lease.renew(store, _annotated(lease, elected))
                    if result is not Conflict.CONFLICT:
                        return
            except BaseException:
                lease.cached = None  # The write may have landed, and the next would then conflict.
                raise
            raise BackendError(
                f"another writer keeps changing the {store.place(member)}: "
                "give each member its own name",
                status=409,
            )


def _annotated(lease: PresenceLease, elected: str | None) -> Json:
    annotations = dict(lease.metadata.get("annotations") or {})
    annotations.pop(ANNOTATION, None)
    if elected is not None:
        annotations[ANNOTATION] = elected
    return {"annotations": annotations}


async def stay_connected(hub: ClusterUpstream, stack: AsyncExitStack) -> None:
    """Keep the hub's connection open until `stack` closes. Also import the Kubernetes client now,
    so that this slow import does not count against the first announcement's timeout."""
    backend = hub._choose_backend()  # noqa: SLF001  A method would be public API.
    connection = await stack.enter_async_context(provider_of(backend).connect())
    await connection.client.prepare()


def check_member(member: str) -> str:
    return check_own_lease_name(member, "member name for a ClusterUpstream's Lease")
