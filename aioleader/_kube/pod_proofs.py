"""Proof of death on Kubernetes: a mark in our own termination log, and watches on holders' pods."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import attrs

from aioleader._aio import Tasks, log, off_loop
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
from aioleader._kube.client import Client
from aioleader._kube.termination_log import READ_BY_KUBELET, TerminationLog, find_termination_log
from aioleader._kube.watch import Watch
from aioleader._pod import pod_name

POD_WATCH_SECONDS = 150
"""A dead watch costs only speed, and is replaced when the holder falls silent."""
CHECK_TIMEOUT, CHECK_AGAIN = 10.0, 45.0
REFUSALS_TO_WARN = 3
"""An API server that is starting answers 403 to everyone for a moment. These span 1.5 s."""
MARK_CHECK_PERIOD = 5.0
"""How often a process looks whether the application has erased its mark."""
_CANNOT_WORK = "fast failover cannot work here, so"


def pods_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


async def read_own_pod(client: Client, namespace: str) -> Json | None:
    """`None` if the namespace has no pod of our name. Raises `BackendError` if that is unknown."""
    with suppress(ConfigurationError):
        path = f"{pods_path(namespace)}/{check_name(pod_name())}"
        reply = await client.request("GET", path, timeout=CHECK_TIMEOUT, expect=(404,))
        return reply.body if reply.status != 404 else None
    return None


def problem_of_own_pod(pod: Json | None, namespace: str, uid: str) -> str | None:
    """Why followers would find no proof in `pod`, if so. `uid` is that of the pod we run in."""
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
    """The `Proofs` of all elections in one namespace. It looks at no pod outside that."""

    def __init__(self, client: Client, tasks: Tasks, namespace: str) -> None:
        self.own: ProcessId | None = None
        self._client, self._tasks, self._namespace = client, tasks, namespace
        self._pods: dict[str, _PodWatch] = {}
        self._warned: set[str] = set()
        self._marked = asyncio.Event()
        self._message_limit = READ_BY_KUBELET  # Until we know how many containers this pod has.
        tasks.spawn(self._mark_and_check())

    async def wait_for_mark(self) -> None:
        """Until the first try to leave one is over, which sends no request."""
        await self._marked.wait()

    async def _mark_and_check(self) -> None:
        try:
            termination_log = await off_loop(find_termination_log)
        except BackendError as error:
            self._warn_about_self(error)
            self._marked.set()
            return
        while self.own is None:
            try:
                mark = await off_loop(termination_log.leave_mark)
                self.own = ProcessId(hash_of(mark), pod_name())
            except BackendError as error:
                self._warn_about_self(error)
            self._marked.set()
            await asyncio.sleep(0 if self.own else CHECK_AGAIN)
        self._tasks.spawn(self._check_own_pod(termination_log.pod_uid))
        while self.own:
            await self._keep_mark(termination_log, mark)
            await asyncio.sleep(MARK_CHECK_PERIOD)

    async def _check_own_pod(self, uid: str) -> None:
        """Safety does not rest on this: in a wrong pod, a follower would just find no mark."""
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

    async def _keep_mark(self, termination_log: TerminationLog, mark: str) -> None:
        """Put the mark back if the application's own writes have displaced it."""
        try:
            if await off_loop(termination_log.restore, mark, self._message_limit):
                self._warn_once(
                    "erased",
                    f"fast failover lost its mark, because the termination log "
                    f"{termination_log.path} was overwritten or grew by 4 KiB. The mark is back, "
                    "but a crash just after such a write will take a lease duration: only append "
                    "short messages to that file",
                )
        except BackendError as error:
            self._warn_about_self(error)

    def _warn_about_self(self, problem: object) -> None:
        effect = "a crash of this replica will take a lease duration"
        self._warn_once(str(problem), f"{_CANNOT_WORK} {effect}: {problem}")

    def _warn_if_forbidden(self, error: BackendError, refusals: int) -> None:
        """The election itself reports a server that fails in any other way."""
        if refusals >= REFUSALS_TO_WARN:
            effect = "takeovers wait for the expiry until this is mended"
            self._warn_once("forbidden", f"{_CANNOT_WORK} {effect}: {error}")

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            log.warning("%s", message)

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> "_Following":
        try:
            name = check_name(process.pod or "")
        except ConfigurationError:
            return _Following(process.fingerprint, on_death, None)
        if name not in self._pods:
            self._pods[name] = _PodWatch(self._open_watch, name, lambda: self._pods.pop(name))
        following = _Following(process.fingerprint, on_death, self._pods[name])
        self._pods[name].add(following)
        return following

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


class _PodWatch:
    """One watch on one pod, for all the elections that it leads."""

    def __init__(
        self,
        open_watch: Callable[[str, Callable[[str, Json], None]], Watch],
        name: str,
        on_close: Callable[[], object],
    ) -> None:
        self.watch = open_watch(name, self._on_event)
        self._name = name
        self._first_seen: Json = {}
        self._last_seen: Json = {}
        self._deleted = False
        self._followers: set[_Following] = set()
        self._dead: set[str] = set()
        self._on_close = on_close

    def add(self, following: "_Following") -> None:
        self._followers.add(following)
        if following.mark in self._dead:
            asyncio.get_running_loop().call_soon(following.on_death)

    def remove(self, following: "_Following") -> None:
        self._followers.remove(following)
        if not self._followers:
            self.watch.close()
            self._on_close()

    def why_no_proof(self, mark: str) -> str:
        if self.watch.error:
            return f"its pod {self._name} cannot be watched: {self.watch.error}"
        if not self._last_seen:
            return f"no pod {self._name} was seen in the Lease's namespace"
        if self._deleted:
            return f"its pod {self._name} was deleted, which does not show that its processes ended"
        return f"its pod {self._name} {why_no_proof_in(self._last_seen, mark, self._first_seen)}"

    def _on_event(self, kind: str, pod: Json) -> None:
        self._first_seen, self._last_seen = self._first_seen or pod, pod
        # A deletion proves nothing, but the status that comes with it may.
        self._deleted = kind == "DELETED"
        self._dead = fingerprints_of_dead(pod)
        for following in list(self._followers):
            if following.mark in self._dead:
                following.on_death()


@attrs.frozen(eq=False)
class _Following:
    mark: str
    on_death: Callable[[], None]
    _pod: _PodWatch | None

    def refresh(self, silent_for: float) -> None:
        if self._pod:
            self._pod.watch.restart(silent_for)

    def why_no_proof(self) -> str:
        return self._pod.why_no_proof(self.mark) if self._pod else "it names no valid pod"

    def close(self) -> None:
        if self._pod:
            self._pod.remove(self)
