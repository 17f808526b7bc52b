"""Which labels a process corrects while it leads, and which while it follows."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping

from aioleader._aio import Tasks
from aioleader._component import pause
from aioleader._core.errors import BackendError
from aioleader._core.store import Store
from aioleader._core.timing import backoff
from aioleader._election.election import Election
from aioleader._log import LogLimiter, log
from aioleader._runtime.terms.term import Term
from aioleader.labels._own_pod import OwnPod
from aioleader.labels._pods import Pod, Pods, PodView, field_manager

PATCHES_AT_ONCE = 10
PATCHES_BEFORE_WARNING = 5
_UNDONE = (
    "the label %r on pod %s is still wrong after several patches: look for another writer, such "
    "as a second election with the same key=, or a mutating webhook"
)


def retry_pause(attempt: int) -> float:
    return backoff(attempt, first=0.1, longest=5.0)


class Reconciler(ABC):
    """Watches pods, and flips the label of each that is wrong, until `aclose`.

    Each pod has a task and a back-off of its own, so one that cannot be patched delays no other.
    Each patch is conditional on the pod's resourceVersion, so a patch that arrives late cannot undo
    a newer change.
    """

    def __init__(
        self, pods: Pods, election: Election, own: OwnPod, query: Mapping[str, str]
    ) -> None:
        self._pods, self._election, self._own = pods, election, own
        self._tasks = Tasks()
        self._patch_limit = asyncio.Semaphore(PATCHES_AT_ONCE)
        self._correcting: set[str] = set()
        self._own_pod_missing = LogLimiter()
        self._view = PodView(pods, self._tasks, query, self.review)

    @abstractmethod
    def _is_wrong(self, pod: Pod) -> bool:
        """Whether to flip the label of `pod` now, going by what is known without an API request."""

    @abstractmethod
    def _without_own_pod(self) -> str:
        """The warning for when this process's pod is not among those that are watched."""

    async def _confirm(self, pod: Pod) -> bool:
        """Called just before the label of `pod` is patched. Return False to skip the patch. Unlike
        `_is_wrong`, this may query the API server."""
        return True

    async def aclose(self) -> None:
        await self._tasks.close()

    def review(self) -> None:
        """Start a task to patch each pod whose label is wrong, unless it has such a task
        already."""
        if own := self._view.known.get(self._own.name):
            self._own_pod_missing.reset()
            self._own.see(own)
        elif self._view.listed:
            self._own_pod_missing.warn("missing", "%s", self._without_own_pod())
        for name in (self._view.labelled | {self._own.name}) - self._correcting:
            if self._wrong_pod(name):
                self._correcting.add(name)
                self._tasks.spawn(self._correct(name))

    def _wrong_pod(self, name: str) -> Pod | None:
        pod = self._view.known.get(name)
        return pod if pod and self._is_wrong(pod) else None

    async def _correct(self, name: str) -> None:
        failures, patches = LogLimiter(), 0
        try:
            for attempt in itertools.count(1):
                wait = retry_pause(attempt)
                async with self._patch_limit:
                    if not (pod := self._wrong_pod(name)):
                        return
                    if patches >= PATCHES_BEFORE_WARNING:
                        failures.warn("undone", _UNDONE, self._pods.key, name)
                    try:
                        patches += await self._flip(pod)
                    except BackendError as error:
                        failures.warn(error, "cannot correct the label of pod %s: %s", name, error)
                        wait = max(wait, min(error.retry_after, 60))
                    except Exception:
                        log.exception("unexpected error while correcting the label of pod %s", name)
                # Pause after a success too. Otherwise another controller that undoes each patch
                # would make us patch in a tight loop.
                await pause(wait)
        finally:
            self._correcting.remove(name)

    async def _flip(self, pod: Pod) -> bool:
        """Add the label if `pod` lacks it, or else remove it. Return whether a patch was sent."""
        if not await self._confirm(pod):
            return False
        result = await self._pods.patch(
            pod.name, labelled=not pod.labelled, by=self._election.identity, version=pod.version
        )
        self._view.patched(pod.name, result)
        return True


class LeaderReconciler(Reconciler):
    """Takes the label off every other pod that matches, and then puts it on its own.

    It sees only the pods that match, so deleting its own pod causes no handover if that no longer
    does.
    """

    def __init__(
        self, pods: Pods, election: Election, own: OwnPod, selector: str, term: Term
    ) -> None:
        super().__init__(pods, election, own, {"labelSelector": selector})
        self._selector, self._term = selector, term
        self._was_terminating = False

    def review(self) -> None:
        super().review()
        if self._own.terminating and not self._was_terminating:
            self._was_terminating = True
            # This happens in every rollout, so it is not a warning.
            log.info(
                "pod %s leads but is terminating, so it invites another replica to take over",
                self._own.name,
            )

    def _without_own_pod(self) -> str:
        return (
            f"this process leads, but no pod {self._pods.namespace}/{self._own.name} matches "
            f"{self._selector!r}, so none gets the label: check pod= or POD_NAME, namespace= "
            "and selector="
        )

    def _is_wrong(self, pod: Pod) -> bool:
        # Patch nothing once the term is ending. `stopping` reads the clock, so it is true even
        # before our task is cancelled.
        if self._term.stopping:
            return False
        if pod.name != self._own.name or pod.terminating or self._own.terminating:
            return pod.labelled
        return not self._view.labelled  # Our own pod gets the label once no other pod has it.


class FollowerReconciler(Reconciler):
    """Takes a leftover label off its own pod, unless another worker in that pod holds the Lease.

    A restarted container's predecessor looks like such a worker, so the label stays for as long as
    the Lease names it.
    """

    def __init__(self, pods: Pods, election: Election, own: OwnPod, lease: Store) -> None:
        super().__init__(pods, election, own, {"fieldSelector": f"metadata.name={own.name}"})
        self._lease = lease

    def _without_own_pod(self) -> str:
        return (
            f"there is no pod {self._pods.namespace}/{self._own.name}, so none will get the label "
            "when this process leads: check pod= or POD_NAME, and namespace="
        )

    def _is_wrong(self, pod: Pod) -> bool:
        return pod.labelled and not _may_live_in(pod, self._election.report().holder)

    async def _confirm(self, pod: Pod) -> bool:
        # Another worker in this pod may have just won and set the label. The watch on the pod
        # can show that before the watch on the Lease shows the new holder, so read the Lease.
        lease = await self._lease.read(self._election.name, timeout=self._pods.timeout)
        return not _may_live_in(pod, lease.spec.holder if lease else None)


def _may_live_in(pod: Pod, holder: str | None) -> bool:
    """Whether the Lease's `holder` may be a process in the labelled `pod`: its identity begins with
    the pod's name, or it set the label, or the server does not say who did."""
    if not holder:
        return False
    named_after = holder.partition("_")[0] == pod.name
    return named_after or not pod.labelled_by or field_manager(holder) in pod.labelled_by
