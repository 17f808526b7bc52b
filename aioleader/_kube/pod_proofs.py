"""Fast failover on Kubernetes, which needs proof that the holder's container has ended.

A replica writes a nonce to its own termination log. As a follower, it watches the holder's pod for
the holder's nonce, which the kubelet copies into the pod's status when that container ends.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aioleader._aio import Tasks, off_loop
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.names import check_name, quoted
from aioleader._core.proofs import (
    fingerprints_of_dead,
    hash_of,
    message_limit,
    shares_processes,
    why_no_proof_in,
)
from aioleader._core.record import Json, ProcessId
from aioleader._core.timing import backoff
from aioleader._death_watch import DeathWatch, DeathWatches, Follower
from aioleader._kube.client import Client
from aioleader._kube.termination_log import READ_BY_KUBELET, TerminationLog, find_termination_log
from aioleader._kube.watch import Watch
from aioleader._log import LogLimiter
from aioleader._pod import pod_name

POD_WATCH_SECONDS = 150
"""The seconds after which a watch on the holder's pod is reopened, in case its connection has died.
That can be rare, since it is also reopened when the holder stops renewing."""
CHECK_TIMEOUT, CHECK_AGAIN = 10.0, 45.0
REFUSALS_TO_WARN = 3
"""Warn only after this many 403s in a row, which take 1.5 s. A server that is starting refuses
everyone."""
NONCE_CHECK_PERIOD = 5.0
"""How often a process looks whether the application has overwritten the nonce that we keep in the
termination log."""
_CANNOT_WORK = "fast failover cannot work here, so %s: %s"


def pods_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


async def read_own_pod(client: Client, namespace: str) -> Json | None:
    """Return this process's pod, or `None` if `namespace` has no pod of our name."""
    with suppress(ConfigurationError):
        path = f"{pods_path(namespace)}/{check_name(pod_name())}"
        reply = await client.request("GET", path, timeout=CHECK_TIMEOUT, expect=(404,))
        return reply.body if reply.status != 404 else None
    return None


def problem_of_own_pod(pod: Json | None, namespace: str, uid: str) -> str | None:
    """Say why followers could not learn of our death from `pod`, or return `None` if they can.

    `uid` is that of the pod in which we really run, as the termination log's mount shows it.
    """
    name = pod_name()
    metadata = (pod or {}).get("metadata") or {}
    static_uid = (metadata.get("annotations") or {}).get("kubernetes.io/config.hash")
    if pod is None or uid not in (metadata.get("uid"), static_uid):
        return (
            f"this pod is not {quoted(name)} in the Lease's namespace, {namespace}: set POD_NAME "
            "from metadata.name, and keep the Lease in the pod's own namespace"
        )
    if shares_processes(pod):
        return (
            "this pod has shareProcessNamespace or hostPID, so a process can outlive its "
            "container: turn that off"
        )
    return None


class PodProofs:
    """Implements `Proofs` for all elections in one namespace. It reads no pod outside of it."""

    def __init__(self, client: Client, tasks: Tasks, namespace: str) -> None:
        self.own: ProcessId | None = None
        self._client, self._tasks, self._namespace = client, tasks, namespace
        self._pods = DeathWatches(self._watch_pod)
        self._warnings = LogLimiter()
        self._first_try_over = asyncio.Event()
        # How many bytes of the termination log reach the pod's status. `_check_own_pod` lowers this
        # if the pod has many containers.
        self._message_limit = READ_BY_KUBELET
        tasks.spawn(self._keep_nonce_written())

    async def wait_for_nonce(self) -> None:
        """Wait until the first try to write our nonce to the termination log has succeeded or
        failed. That try involves no API request."""
        await self._first_try_over.wait()

    async def _keep_nonce_written(self) -> None:
        try:
            termination_log = await off_loop(find_termination_log)
        except BackendError as error:
            self._warn_about_self(error)
            self._first_try_over.set()
            return
        while self.own is None:
            try:
                nonce = await off_loop(termination_log.write_nonce)
                self.own = ProcessId(hash_of(nonce), pod_name())
            except BackendError as error:
                self._warn_about_self(error)
            self._first_try_over.set()
            await asyncio.sleep(0 if self.own else CHECK_AGAIN)
        self._tasks.spawn(self._check_own_pod(termination_log.pod_uid))
        while self.own:
            await self._restore_nonce(termination_log, nonce)
            await asyncio.sleep(NONCE_CHECK_PERIOD)

    async def _check_own_pod(self, uid: str) -> None:
        """Warn if followers would watch the wrong pod, as when POD_NAME is wrong.

        Safety does not depend on this check. In the wrong pod they would never find our nonce, and
        would wait for the Lease to expire.
        """
        refusals = 0
        while True:
            try:
                pod = await read_own_pod(self._client, self._namespace)
                break
            except BackendError as error:
                refusals = refusals + 1 if error.status == 403 else 0
                self._warn_if_forbidden(error, refusals)
            await asyncio.sleep(backoff(refusals, 0.5, CHECK_AGAIN) if refusals else CHECK_AGAIN)
        if problem := problem_of_own_pod(pod, self._namespace, uid):
            self.own = None
            self._warn_about_self(problem)
        elif pod:
            self._message_limit = message_limit(pod)

    async def _restore_nonce(self, termination_log: TerminationLog, nonce: str) -> None:
        """Write our nonce to the termination log again if the application has overwritten it, or
        appended so much that the kubelet would not publish it."""
        try:
            if await off_loop(termination_log.restore, nonce, self._message_limit):
                self._warnings.warn(
                    "erased",
                    "fast failover lost its nonce (the line by which other replicas recognise "
                    "this container's death), because the termination log %s "
                    "was overwritten or grew by 4 KiB. The nonce is back, but after a crash that "
                    "closely follows such a write, a takeover will take a lease duration: "
                    "only append short messages to that file",
                    termination_log.path,
                )
        except BackendError as error:
            self._warn_about_self(error)

    def _warn_about_self(self, problem: object) -> None:
        effect = "a takeover after this replica crashes will take a lease duration"
        self._warnings.warn(str(problem), _CANNOT_WORK, effect, problem)

    def _warn_if_forbidden(self, error: BackendError, refusals: int) -> None:
        """Warn of a lasting 403 for pods. The election itself reports all other server failures."""
        if refusals >= REFUSALS_TO_WARN:
            effect = "takeovers wait for the Lease to expire until this is fixed"
            self._warnings.warn("forbidden", _CANNOT_WORK, effect, error)

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> Follower:
        return self._pods.follow(process.pod or "", process.fingerprint, on_death)

    def _watch_pod(self, name: str) -> DeathWatch:
        try:
            check_name(name)
        except ConfigurationError:
            return DeathWatch("it names no valid pod")
        return _PodWatch(self._open_watch, name)

    def _open_watch(self, name: str, on_event: Callable[[str, Json], None]) -> Watch:
        def on_state(error: BackendError | None) -> None:
            if error and watch.forbidden:
                self._warn_if_forbidden(error, watch.refusals)

        watch = Watch(
            self._client,
            self._tasks,
            pods_path(self._namespace),
            query={"fieldSelector": f"metadata.name={name}"},
            on_event=on_event,
            on_state=on_state,
            seconds=POD_WATCH_SECONDS,
        )
        return watch


class _PodWatch(DeathWatch):
    """One watch on one pod, shared by all elections whose holder runs in that pod."""

    def __init__(
        self, open_watch: Callable[[str, Callable[[str, Json], None]], Watch], name: str
    ) -> None:
        super().__init__()
        self.watch = open_watch(name, self._on_event)
        self._name = name
        self._first_seen: Json = {}
        self._last_seen: Json = {}
        self._deleted = False

    def refresh(self, silent_for: float) -> None:
        self.watch.restart(silent_for)

    def close(self) -> None:
        self.watch.close()

    def why_no_proof(self, fingerprint: str) -> str:
        if self.watch.error:
            return f"its pod {self._name} cannot be watched: {self.watch.error}"
        if not self._last_seen:
            return f"no pod {self._name} was seen in the Lease's namespace"
        if self._deleted:
            return f"its pod {self._name} was deleted, which does not show that its processes ended"
        why = why_no_proof_in(self._last_seen, fingerprint, self._first_seen)
        return f"its pod {self._name} {why}"

    def _on_event(self, kind: str, pod: Json) -> None:
        self._first_seen, self._last_seen = self._first_seen or pod, pod
        # A deleted pod's processes may still run, so only the status in the event counts as proof.
        self._deleted = kind == "DELETED"
        self.report_dead(fingerprints_of_dead(pod))
