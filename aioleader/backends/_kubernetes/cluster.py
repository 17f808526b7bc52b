"""An open Kubernetes backend: what all its elections and components share."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import attrs

from aioleader._aio import Tasks, off_loop
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_namespace
from aioleader._core.record import Json
from aioleader._kube.auth.namespace import DefaultNamespace
from aioleader._kube.auth.target import locate, warn_once
from aioleader._kube.client import Client
from aioleader._kube.events import Events
from aioleader._kube.pod_proofs import PodProofs
from aioleader.backends._kubernetes.store import LeaseStore, leases_path
from aioleader.backends._kubernetes.watches import LeaseWatches


@attrs.define(eq=False)
class OpenCluster:
    client: Client
    namespace: str
    _tasks: Tasks
    _events: Events | None
    _metadata: Json
    _default: DefaultNamespace | None = None
    """How `namespace` was chosen, if the backend was given none. Its warnings are logged only if
    someone uses that namespace."""
    _watches: dict[str, LeaseWatches] = attrs.Factory(dict)
    _proofs: dict[str, PodProofs] = attrs.Factory(dict)

    def check_replicas_agree(self, namespace: str | None) -> None:
        """Raise if no namespace was given, and replicas might arrive at different defaults."""
        if self._default and self._default.conflict and not namespace:
            raise ConfigurationError(self._default.conflict)

    def proofs(self, namespace: str) -> PodProofs:
        if namespace not in self._proofs:
            self._proofs[namespace] = PodProofs(self.client, self._tasks, namespace)
        return self._proofs[namespace]

    def store(self, namespace: str | None = None) -> LeaseStore:
        """The Leases of `namespace`. A caller that watches any has to close the store."""
        if self._default and not namespace:
            for warning in self._default.warnings:
                warn_once(warning)
        namespace = namespace or self.namespace
        if namespace not in self._watches:
            self._watches[namespace] = LeaseWatches(
                self.client, self._tasks, leases_path(namespace)
            )
        watches = self._watches[namespace]
        return LeaseStore(namespace, self.client, watches, self._events, self._metadata)


@asynccontextmanager
async def connect(
    *,
    kubeconfig: str | os.PathLike[str] | None,
    context: str | None,
    configuration: object | None,
    namespace: str | None,
    metadata: Json,
    event_host: str | None,
) -> AsyncIterator[OpenCluster]:
    """Open the cluster. `metadata` has the labels and owner for its Leases. Without an
    `event_host`, no Events are recorded."""
    target = await off_loop(
        partial(locate, kubeconfig=kubeconfig, context=context, configuration=configuration)
    )
    for warning in target.server_warnings:
        warn_once(warning)
    default = None if namespace else target.default_namespace
    namespace = check_namespace(namespace or target.namespace)
    client, tasks = Client(target), Tasks()
    events = Events(client, event_host) if event_host else None
    async with AsyncExitStack() as stack:
        stack.push_async_callback(target.credentials.aclose)
        stack.push_async_callback(client.aclose)
        stack.push_async_callback(tasks.close)
        if events:
            stack.push_async_callback(events.aclose)
        yield OpenCluster(client, namespace, tasks, events, metadata, default)
