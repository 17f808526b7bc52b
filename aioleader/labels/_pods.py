"""One label on the pods of one namespace: reading it, following it and patching it."""

import hashlib
from collections.abc import Callable, Mapping

import attrs

from aioleader._aio import Tasks
from aioleader._component import METADATA_ONLY
from aioleader._core.errors import BackendError
from aioleader._core.record import Json
from aioleader._core.store import Conflict
from aioleader._kube.client import Client
from aioleader._kube.pod_proofs import pods_path
from aioleader._kube.replies import failure
from aioleader._kube.watch import Watch
from aioleader._log import LogLimiter

_LIST_HEADERS = {"Accept": METADATA_ONLY["Accept"].replace("Metadata", "MetadataList")}
_PATCH_HEADERS = {**METADATA_ONLY, "Content-Type": "application/merge-patch+json"}
_MIRROR = "kubernetes.io/config.mirror"

# A patch that conflicts proves that a pod has changed. A watch that has been silent for this many
# seconds by then has missed that change, so it is replaced.
SILENCE = 2.0


def field_manager(identity: str) -> str:
    """The name under which the server records a replica's patches in `managedFields`. It is a
    hash, because an identity may be longer than the 128 characters that the server allows."""
    return f"aioleader-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


@attrs.frozen
class Pod:
    name: str
    uid: str
    version: int
    labelled: bool
    terminating: bool
    is_mirror: bool
    """Whether this is a static pod's mirror. Deleting a mirror does not stop the containers."""
    labelled_by: frozenset[str]
    """The field managers that own the label."""


@attrs.frozen
class Pods:
    client: Client
    namespace: str
    key: str
    timeout: float

    @property
    def path(self) -> str:
        return pods_path(self.namespace)

    async def patch(
        self, name: str, *, labelled: bool, by: str, version: int | None = None
    ) -> Pod | Conflict | None:
        """Set or remove the label, if the pod is still at `version`. Returns `None` if the pod is
        gone."""
        path = f"{self.path}/{name}"
        metadata: Json = {"labels": {self.key: "true" if labelled else None}}
        if version is not None:
            metadata["resourceVersion"] = str(version)
        reply = await self.client.request(
            "PATCH",
            path,
            timeout=self.timeout,
            query={"fieldManager": field_manager(by)},
            body={"metadata": metadata},
            headers=_PATCH_HEADERS,
            expect=(404, 409),
        )
        if reply.missing == "pods":
            return None
        if reply.status == 404:  # This 404 is from a proxy, so the pod may well exist.
            raise failure(reply, "PATCH", path)
        return Conflict.CONFLICT if reply.status == 409 else self.decode(reply.body)

    def decode(self, pod: Json) -> Pod:
        try:
            metadata = pod["metadata"]
            return Pod(
                name=metadata["name"],
                uid=metadata["uid"],
                version=int(metadata["resourceVersion"]),
                labelled=(metadata.get("labels") or {}).get(self.key) == "true",
                terminating=bool(metadata.get("deletionTimestamp")),
                is_mirror=_MIRROR in (metadata.get("annotations") or ()),
                labelled_by=self._managers(metadata),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BackendError(f"the reply from {self.path} is not a pod ({error!r})") from None

    def _managers(self, metadata: Json) -> frozenset[str]:
        return frozenset(
            entry.get("manager", "")
            for entry in metadata.get("managedFields") or ()
            if f"f:{self.key}"
            in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:labels", ())
        )


class PodView:
    """A cache of the pods that match `query`, fed by a list, a watch and our own patches."""

    def __init__(
        self, pods: Pods, tasks: Tasks, query: Mapping[str, str], on_change: Callable[[], None]
    ) -> None:
        self.known: dict[str, Pod] = {}
        self.labelled: set[str] = set()
        self._pods, self._query, self._on_change = pods, query, on_change
        # The resourceVersion from which the watch resumes. If `None`, the pods are listed first.
        self._version: str | None = None
        self._failures = LogLimiter()
        self._watch = Watch(
            pods.client,
            tasks,
            pods.path,
            query=query,
            headers=METADATA_ONLY,
            start=self._start,
            on_event=self._on_event,
            on_state=self._on_state,
        )

    @property
    def listed(self) -> bool:
        return self._version is not None

    def patched(self, name: str, result: Pod | Conflict | None) -> None:
        if result is Conflict.CONFLICT:
            if self.listed:
                self._watch.restart(silent_for=SILENCE)
        elif name in self.known:  # A late reply must not bring back a pod that has left.
            self._store(name, result)
            self._on_change()

    async def _start(self) -> str:
        if self._version is None:
            pods = self._pods
            items, version = await pods.client.list(
                pods.path, timeout=pods.timeout, query=self._query, headers=_LIST_HEADERS
            )
            self.known = {pod.name: pod for pod in map(pods.decode, items)}
            self.labelled = {name for name, pod in self.known.items() if pod.labelled}
            self._version = version
            self._on_change()
        return self._version

    def _on_event(self, kind: str, subject: Json) -> None:
        pod = self._pods.decode(subject)
        self._version = str(pod.version)
        self._store(pod.name, None if kind == "DELETED" else pod)
        self._on_change()

    def _on_state(self, error: BackendError | None) -> None:
        if error is None:
            self._failures.reset()
            return
        self._version = None
        if error.status != 410:  # 410 is routine: our version is too old, and we list again.
            message = "cannot watch which pods have the label %r: %s"
            self._failures.warn(error, message, self._pods.key, error)

    def _store(self, name: str, pod: Pod | None) -> None:
        if pod is None:
            self.known.pop(name, None)
        elif name not in self.known or self.known[name].version < pod.version:
            self.known[name] = pod
        if name in self.known and self.known[name].labelled:
            self.labelled.add(name)
        else:
            self.labelled.discard(name)
