"""`LeaderLabel`: its options, and the switch between a leader's and a follower's duties."""

import asyncio
import itertools
from contextlib import AsyncExitStack, aclosing, suppress
from typing import NoReturn

import anyio

from aioleader._aio import Tasks, move_on_after, wait_uncancellable
from aioleader._component import Component, kubernetes_backend, pause
from aioleader._core.errors import BackendError, ConfigurationError, LeadershipLost
from aioleader._core.names import check_label, check_name, check_namespace
from aioleader._core.store import Conflict, Store
from aioleader._election.election import Election, candidate_of
from aioleader._log import LogLimiter, log
from aioleader._pod import pod_name
from aioleader._runtime.terms.term import Term
from aioleader.backends._base import provider_of
from aioleader.backends._choice import choose_backend
from aioleader.labels._own_pod import OwnPod
from aioleader.labels._pods import Pods
from aioleader.labels._reconcilers import FollowerReconciler, LeaderReconciler, retry_pause
from aioleader.labels._selector import check_selector

STEP_DOWN_BOUND = 3.0
"""For how many seconds removing the label may hold up the release of the Lease."""
RUNNING_CHECK_PERIOD = 2.0
_USER = "The election of a LeaderLabel"


class LeaderLabel(Component):
    """Keeps the label `key=true` on the leader's pod, and off the others that match `selector`.

    Enter it with `async with` on every replica, beside `election.running()`. It enters at once and
    works in the background. A leader that steps down, or leaves the block, removes its label before
    the Lease is released.

    Args:
        election: The election to follow. Its backend must be Kubernetes.
        selector: The application's pods, as for `kubectl get pods -l`. It may not be empty.
        key: The label's key. Give each election its own.
        pod: This process's pod. Default: `POD_NAME`, else the host name.
        namespace: The pods' namespace. Default: the Lease's.
    """

    def __init__(
        self,
        election: Election,
        *,
        selector: str,
        key: str = "leader",
        pod: str | None = None,
        namespace: str | None = None,
    ) -> None:
        if not isinstance(election, Election):
            raise ConfigurationError(
                f"LeaderLabel follows an Election, not a {type(election).__name__}: "
                "make one with Election('name'), and pass that"
            )
        self._candidate = candidate_of(election)
        options = self._candidate.options
        if options.backend is not None:
            kubernetes_backend(options.backend, _USER)
        check_label(key)
        self._election, self._key = election, key
        self._selector = check_selector(selector, key)
        self._pod = check_name(pod_name() if pod is None else pod, "pod name (pod= or POD_NAME)")
        self._own = OwnPod(self._pod, self._candidate.note_terminating)
        self._namespace = options.namespace if namespace is None else check_namespace(namespace)

    def __repr__(self) -> str:
        return f"LeaderLabel({self._election.name!r}, key={self._key!r}, pod={self._pod!r})"

    async def _start(self, stack: AsyncExitStack) -> None:
        candidate, options = self._candidate, self._candidate.options
        in_use = candidate.backend if candidate.running else None
        backend = kubernetes_backend(in_use or choose_backend(options.backend).backend, _USER)
        connection = await stack.enter_async_context(provider_of(backend).connect())
        lease = connection.store(options.namespace)
        namespace = self._namespace or connection.namespace
        pods = Pods(connection.client, namespace, self._key, options.timing.renew_deadline / 2)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.spawn(self._run(pods, lease))
        tasks.spawn(self._warn_while_not_running())

    async def _warn_while_not_running(self) -> NoReturn:
        """Warn if the election is found not running twice in a row. Once is normal, because the
        application may enter the `LeaderLabel` just before it starts the election."""
        election, failures, misses = self._election, LogLimiter(), 0
        while True:
            await pause(RUNNING_CHECK_PERIOD)
            misses = 0 if self._candidate.running else misses + 1
            if not misses:
                failures.reset()
            elif misses >= 2:
                failures.warn(
                    "not running",
                    "%s: the election is not running, so this pod cannot get the label: enter "
                    "election.running() beside the LeaderLabel",
                    election.name,
                )

    async def _run(self, pods: Pods, lease: Store) -> NoReturn:
        while True:
            await self._follow(pods, lease)
            if self._election.is_leader:  # The term may have ended while `_follow` was closing.
                with suppress(LeadershipLost):
                    await self._lead(pods)
            await pause(0)  # Raises a cancellation that the cleanup above swallowed.

    async def _follow(self, pods: Pods, lease: Store) -> None:
        reconciler = FollowerReconciler(pods, self._election, self._own, lease)
        async with aclosing(reconciler):
            while not self._election.is_leader:
                reconciler.review()
                await self._candidate.changed.wait()

    async def _lead(self, pods: Pods) -> None:
        async with self._election.lead() as term:  # The Lease is not released during this block.
            try:
                reconciler = LeaderReconciler(pods, self._election, self._own, self._selector, term)
                async with aclosing(reconciler):
                    await anyio.sleep_forever()
            finally:
                # A resignation and the exit from the `LeaderLabel` may each cancel this task. The
                # second cancel must not interrupt the removal of the label.
                await wait_uncancellable(asyncio.ensure_future(self._step_down(pods, term)))

    async def _step_down(self, pods: Pods, term: Term) -> None:
        """Remove the label from our pod, but only while the term is valid. Once it has ended,
        another process in this pod may lead and need the label, so the removal is left to
        `FollowerReconciler`, which first checks who holds the Lease."""
        failures = LogLimiter()
        with move_on_after(min(STEP_DOWN_BOUND, term.remaining)) as bound:
            for attempt in itertools.count(1):
                if not term.valid or await self._remove(pods, failures):
                    return
                await asyncio.sleep(retry_pause(attempt))
        if bound.cancelled_caught:
            log.warning(
                "gave up removing the leader's label from pod %s, so as not to delay the release "
                "of the Lease any longer",
                self._pod,
            )

    async def _remove(self, pods: Pods, failures: LogLimiter) -> bool:
        try:
            result = await pods.patch(self._pod, labelled=False, by=self._election.identity)
        except BackendError as error:
            failures.warn(
                error, "cannot remove the leader's label from pod %s: %s", self._pod, error
            )
            return False
        except Exception:  # If this propagated, the label would never be set again.
            log.exception(
                "unexpected error while removing the leader's label from pod %s", self._pod
            )
            return False
        return result is not Conflict.CONFLICT
