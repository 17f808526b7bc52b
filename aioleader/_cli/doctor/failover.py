"""The checks of `aioleader doctor --fast-failover`. They are the library's, but leave no mark."""

import os
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from aioleader._cli.doctor.findings import Finding, Verdict
from aioleader._cli.retries import probing
from aioleader._core.errors import BackendError
from aioleader._core.proofs import message_limit
from aioleader._core.record import Json
from aioleader.backends._local.lock import create_lock

if TYPE_CHECKING:
    from aioleader.backends._kubernetes.cluster import OpenCluster

_finding = partial(Finding, "failover")


def lock_finding(lease_path: Path) -> Finding:
    """Whether a process can lock a file where the Lease file is, or is going to be."""
    real_path = Path(os.path.realpath(lease_path))
    folder = next(parent for parent in real_path.parents if parent.exists())
    try:
        lock = create_lock(folder / real_path.name)
    except BackendError as error:
        return _finding(str(error), Verdict.FAIL)
    os.close(lock.descriptor)
    lock.path.unlink()
    return _finding(f"a lock in {folder} will prove a process's death")


async def examine_pod(cluster: "OpenCluster", *, may_read: bool) -> AsyncIterator[Finding]:
    # Imported this late, so that the other commands need not load the Kubernetes client.
    from aioleader._kube.pod_proofs import problem_of_own_pod, read_own_pod
    from aioleader._kube.termination_log import NO_POD, find_termination_log

    try:
        log = find_termination_log()
    except BackendError as error:
        remedy = "Run doctor in the candidate's container." if str(error) == NO_POD else None
        yield _finding(str(error), Verdict.FAIL, remedy)
        return
    try:
        log.check()
        yield _finding(f"the termination log {log.path} is writable")
    except BackendError as error:
        yield _finding(str(error), Verdict.FAIL)
        return
    if not may_read:  # The check of the rights has said so.
        return
    try:
        pod = await probing(partial(read_own_pod, cluster.client, cluster.namespace))
    except BackendError as error:
        yield _finding(f"cannot read this pod: {error}", Verdict.FAIL)
        return
    if problem := problem_of_own_pod(pod, cluster.namespace, log.pod_uid):
        yield _finding(problem, Verdict.FAIL)
    elif pod:
        try:
            log.check(message_limit(pod))
        except BackendError as error:
            yield _finding(str(error), Verdict.FAIL)
            return
        yield _finding(f"the status of pod {pod['metadata']['name']} will prove a container's end")
        if _falls_back_to_logs(pod, log.container):
            detail = (
                f"the container {log.container} has FallbackToLogsOnError, which the mark "
                "displaces: after a crash, its message holds no log lines"
            )
            yield _finding(detail, Verdict.WARN, "Read them with kubectl logs --previous.")


def _falls_back_to_logs(pod: Json, name: str) -> bool:
    return any(
        (each["name"], each.get("terminationMessagePolicy")) == (name, "FallbackToLogsOnError")
        for kind in ("containers", "initContainers")
        for each in pod["spec"].get(kind, ())
    )
