"""The checks of `aioleader doctor --fast-failover` in a pod.

They are the checks that an election makes at its start, but write nothing to the termination log.
"""

from collections.abc import AsyncIterator
from functools import partial

from aioleader._cli.doctor.findings import Finding, Verdict
from aioleader._cli.retries import probing
from aioleader._core.errors import BackendError
from aioleader._core.proofs import message_limit
from aioleader._core.record import Json
from aioleader._kube.pod_proofs import problem_of_own_pod, read_own_pod
from aioleader._kube.termination_log import NO_POD, find_termination_log
from aioleader.backends._kubernetes.cluster import OpenCluster

_finding = partial(Finding, "failover")


async def examine_pod(cluster: OpenCluster, *, may_read: bool) -> AsyncIterator[Finding]:
    """Check that fast failover would work in this pod, and yield each result, up to the first
    failure. `may_read` is whether the user may read pods."""
    try:
        log = find_termination_log()
        log.check()
        yield _finding(f"the termination log {log.path} is writable")
        if not may_read:  # The missing right to read pods has already been reported.
            return
        try:
            pod = await probing(partial(read_own_pod, cluster.client, cluster.namespace))
        except BackendError as error:
            raise BackendError(f"cannot read this pod: {error}") from None
        if problem := problem_of_own_pod(pod, cluster.namespace, log.pod_uid):
            raise BackendError(problem)
        if not pod:
            return
        log.check(message_limit(pod))
    except BackendError as error:
        remedy = "Run doctor in the candidate's container." if str(error) == NO_POD else None
        yield _finding(str(error), Verdict.FAIL, remedy)
        return
    yield _finding(f"the status of pod {pod['metadata']['name']} will prove a container's end")
    if _falls_back_to_logs(pod, log.container):
        detail = (
            f"the container {log.container} has FallbackToLogsOnError, but fast failover writes to "
            "its termination log: after a crash, its message holds no log lines"
        )
        yield _finding(detail, Verdict.WARN, "Read them with kubectl logs --previous.")


def _falls_back_to_logs(pod: Json, name: str) -> bool:
    return any(
        (each["name"], each.get("terminationMessagePolicy")) == (name, "FallbackToLogsOnError")
        for kind in ("containers", "initContainers")
        for each in pod["spec"].get(kind, ())
    )
