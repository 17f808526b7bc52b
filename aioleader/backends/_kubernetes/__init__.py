"""Election on a cluster's Leases."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import TYPE_CHECKING

import attrs

from aioleader._aio import Shared, import_off_loop
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_bool, check_label, check_namespace, is_short_text, quoted
from aioleader._pod import pod_name
from aioleader.backends._base import Backend, Provider

if TYPE_CHECKING:
    from kubernetes_asyncio.client import Configuration

    from aioleader._core.proofs import Proofs
    from aioleader._core.record import Json
    from aioleader._core.store import Store
    from aioleader.backends._kubernetes.cluster import OpenCluster

MOST_LABELS = 256
_OWNER_KEYS = {"apiVersion", "kind", "name", "uid"}


class KubernetesBackend(Backend):
    """Keeps Leases in a Kubernetes cluster, over connections of its own.

    Args:
        namespace: Where the Leases are. Default: the pod's own, else the kubeconfig context's.
        kubeconfig: A kubeconfig file. Default: `KUBECONFIG`, else the pod's service account,
            else `~/.kube/config`.
        context: The kubeconfig context. Default: the current one.
        configuration: A kubernetes_asyncio `Configuration`, in place of a kubeconfig.
        events: Whether to record an Event on the Lease when a replica starts or stops leading.
        labels: Up to 256 labels that each write puts on its Lease. The Lease's other labels stay.
        owner_reference: The owner of the Leases that this backend creates, as in a manifest:
            `apiVersion`, `kind`, `name` and `uid`. Deleting the owner deletes them.
    """

    def __init__(
        self,
        namespace: str | None = None,
        *,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        configuration: Configuration | None = None,
        events: bool = True,
        labels: Mapping[str, str] | None = None,
        owner_reference: Mapping[str, str | bool] | None = None,
    ) -> None:
        if configuration is not None and (kubeconfig is not None or context is not None):
            raise ConfigurationError(
                "configuration= takes the place of a kubeconfig: leave out kubeconfig= and context="
            )
        if not isinstance(kubeconfig, str | os.PathLike | None):
            raise ConfigurationError("kubeconfig= takes a path: write the content to a file")
        self._kubernetes = KubernetesProvider(
            namespace=None if namespace is None else check_namespace(namespace),
            kubeconfig=kubeconfig,
            context=context,
            configuration=configuration,
            events=check_bool("events", events),
            metadata=_labels(labels) | _owner(owner_reference),
        )

    @property
    def _provider(self) -> KubernetesProvider:
        return self._kubernetes


@attrs.define(eq=False, kw_only=True, repr=False)  # A configuration holds credentials.
class KubernetesProvider(Provider):
    _namespace: str | None = None
    _kubeconfig: str | os.PathLike[str] | None = None
    _context: str | None = None
    _configuration: Configuration | None = None
    _events: bool = True
    _metadata: Json = attrs.Factory(dict)
    _clusters: Shared[OpenCluster] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._clusters = Shared(self._open_cluster)

    def connect(self) -> AbstractAsyncContextManager[OpenCluster]:
        """Open the cluster, or share it if it is open already. This reads the configuration, and
        sends no request."""
        return self._clusters.use()

    @asynccontextmanager
    async def _open_cluster(self) -> AsyncIterator[OpenCluster]:
        await import_off_loop("aioleader.backends._kubernetes.cluster")
        from aioleader.backends._kubernetes.cluster import connect

        async with connect(
            kubeconfig=self._kubeconfig,
            context=self._context,
            configuration=self._configuration,
            namespace=self._namespace,
            metadata=self._metadata,
            event_host=pod_name() if self._events else None,
        ) as cluster:
            yield cluster

    @asynccontextmanager
    async def open(self, namespace: str | None, identity: str = "") -> AsyncIterator[Store]:
        async with self.connect() as cluster:
            cluster.check_replicas_agree(namespace)
            with closing(cluster.store(namespace)) as store:
                yield store

    @asynccontextmanager
    async def open_proofs(self, namespace: str | None, identity: str) -> AsyncIterator[Proofs]:
        async with self.connect() as cluster:
            proofs = cluster.proofs(namespace or cluster.namespace)
            await proofs.wait_for_nonce()
            yield proofs


def _labels(labels: Mapping[str, str] | None) -> Json:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise ConfigurationError(
            f"labels={quoted(labels)} must be a mapping, such as {{'app': 'web'}}"
        )
    if len(labels) > MOST_LABELS:
        raise ConfigurationError(
            f"labels= has {len(labels):,} labels, and every renewal would carry them: give at most "
            f"{MOST_LABELS}"
        )
    for key, value in labels.items():
        check_label(key, value)
    from aioleader._core.shards.names import CHECKPOINT_LABEL  # Keeps `import aioleader` fast.

    if CHECKPOINT_LABEL in labels:  # `Shards` does not watch Leases with this label.
        raise ConfigurationError(
            f"labels= cannot have {CHECKPOINT_LABEL!r}, by which aioleader tells the checkpoints "
            "of shards from their seats: choose another key"
        )
    return {"labels": dict(labels)}


def _owner(owner: Mapping[str, str | bool] | None) -> Json:
    if owner is None:
        return {}
    flags = {"controller", "blockOwnerDeletion"}
    if not (
        isinstance(owner, Mapping)
        and all(is_short_text(owner.get(key)) for key in _OWNER_KEYS)
        and all(key in flags and isinstance(owner[key], bool) for key in owner.keys() - _OWNER_KEYS)
    ):
        raise ConfigurationError(
            f"owner_reference={quoted(owner)} must be a mapping with the short strings "
            "apiVersion, kind, name and uid, and at most the booleans controller and "
            "blockOwnerDeletion besides"
        )
    return {"ownerReferences": [dict(owner)]}
