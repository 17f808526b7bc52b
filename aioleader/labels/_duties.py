"""Which labels a process corrects while it leads, and which while it follows."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping

from aioleader._aio import Tasks, log
from aioleader._component import log_failure, pause
from aioleader._core.errors import BackendError
from aioleader._core.store import Store
from aioleader._core.timing import backoff
from aioleader._election import Election
from aioleader._runtime.term import Term
from aioleader.labels._pods import Pod, Pods, PodView, field_manager

PATCHES_AT_ONCE = 10


def retry_pause(attempt: int) -> float:
    return backoff(attempt, first=0.1, longest=5.0)


class Duty(ABC):
    """Watches pods, and flips the label of each that is wrong, until `aclose`.

    Each pod has a task and a back-off of its own, so one that cannot be patched delays no other.
    Each patch is conditional on the version that was judged, so a late one undoes nothing newer.
    """

    def __init__(self, pods: Pods, election: Election, own: str, query: Mapping[str, str]) -> None:
        self._pods, self._election, self._own = pods, election, own
        self._tasks = Tasks()
        self._slots = asyncio.Semaphore(PATCHES_AT_ONCE)
        self._in_hand: set[str] = set()
        self._view = PodView(pods, self._tasks, query, self.review)

    @abstractmethod
    def _is_wrong(self, pod: Pod) -> bool:
        """Whether to flip the label of `pod` now, going by what is known without a request."""

    async def _confirm(self, pod: Pod) -> bool:
        return True

    async def aclose(self) -> None:
        await self._tasks.close()

    def review(self) -> None:
        for name in (self._view.labelled | {self._own}) - self._in_hand:
            if self._wrong_pod(name):
                self._in_hand.add(name)
                self._tasks.spawn(self._correct(name))

    def _wrong_pod(self, name: str) -> Pod | None:
        pod = self._view.known.get(name)
        return pod if pod and self._is_wrong(pod) else None

    async def _correct(self, name: str) -> None:
        try:
            for attempt in itertools.count(1):
                async with self._slots:
                    if not (pod := self._wrong_pod(name)):
                        return
                    asked = await self._flip(pod, attempt)
                # Also after a success, or a rival that undoes each patch would make this spin.
                await pause(max(retry_pause(attempt), min(asked, 60)))
        finally:
            self._in_hand.remove(name)

    async def _flip(self, pod: Pod, attempt: int) -> float:
        """Returns the seconds for which the server asked to be left alone."""
        try:
            if await self._confirm(pod):
                result = await self._pods.patch(
                    pod.name,
                    labelled=not pod.labelled,
                    by=self._election.identity,
                    version=pod.version,
                )
                self._view.patched(pod.name, result)
        except BackendError as error:
            log_failure(attempt == 1, "cannot correct the label of pod %s: %s", pod.name, error)
            return error.retry_after
        return 0.0


class Leading(Duty):
    """Takes the label off every other pod that matches, and then puts it on its own."""

    def __init__(self, pods: Pods, election: Election, own: str, selector: str, term: Term) -> None:
        super().__init__(pods, election, own, {"labelSelector": selector})
        self._selector, self._term = selector, term
        self._told_missing = False

    def review(self) -> None:
        super().review()
        if self._own not in self._view.known and not self._told_missing:
            self._told_missing = True
            log.warning(
                "this process leads, but no pod %s/%s matches %r, so none gets the label: "
                "check pod= or POD_NAME, namespace= and selector=",
                self._pods.namespace,
                self._own,
                self._selector,
            )

    def _is_wrong(self, pod: Pod) -> bool:
        if not self._term._leads:  # It reads the clock, so it holds even before the cancel comes.
            return False
        if pod.name != self._own or pod.terminating:
            return pod.labelled
        return not self._view.labelled


class Following(Duty):
    """Takes a leftover label off its own pod, unless another worker in that pod holds the Lease."""

    def __init__(self, pods: Pods, election: Election, own: str, lease: Store) -> None:
        super().__init__(pods, election, own, {"fieldSelector": f"metadata.name={own}"})
        self._lease = lease

    def _is_wrong(self, pod: Pod) -> bool:
        return pod.labelled and not _may_live_in(pod, self._election.report().holder)

    async def _confirm(self, pod: Pod) -> bool:
        # The label of a worker that has just won can get here before the news that it has.
        lease = await self._lease.read(timeout=self._pods.timeout)
        return not _may_live_in(pod, lease.spec.holder if lease else None)


def _may_live_in(pod: Pod, holder: str | None) -> bool:
    """Whether `holder` is named after the labelled `pod`, or may be the one who labelled it."""
    if not holder:
        return False
    named_after = holder.partition("_")[0] == pod.name
    return named_after or not pod.labelled_by or field_manager(holder) in pod.labelled_by
