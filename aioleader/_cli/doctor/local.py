"""The checks of `aioleader doctor` on the local backend. None of them creates its file."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

from aioleader._cli.doctor.findings import Finding, Verdict, lease_findings, with_detected_shards
from aioleader._core.errors import BackendError
from aioleader._core.timing import Timing
from aioleader.backends import LocalBackend
from aioleader.backends._base import provider_of
from aioleader.backends._local.file import LeaseFile
from aioleader.backends._local.lock import create_lock


async def examine_local(
    backend: LocalBackend, namespace: str | None, name: str, timing: Timing, features: set[str]
) -> AsyncIterator[Finding]:
    yield Finding("namespace", f"{namespace} (--namespace)" if namespace else "default")
    path = provider_of(backend).path
    if LeaseFile(path).is_blank():
        yield _blank_file(path)
        return
    LeaseFile(path).check()
    yield Finding("file", f"{path} is writable")
    async with provider_of(backend).open(namespace) as store:
        features = await with_detected_shards(store, name, features)
        async for finding in lease_findings(store, name, timing, features):
            yield finding


def _blank_file(path: Path) -> Finding:
    folder = next(parent for parent in path.parents if parent.exists())
    for needed in (folder, path):
        if needed.exists() and not os.access(needed, os.W_OK):
            remedy = "Fix its permissions, or set AIOLEADER_LOCAL_PATH to another file."
            return Finding("file", f"{needed} is not writable", Verdict.FAIL, remedy)
    return Finding("file", f"{path} holds nothing yet; the first candidate sets it up")


def lock_finding(lease_path: Path) -> Finding:
    """Check that fast failover can lock a file in the folder of the Lease file."""
    real_path = Path(os.path.realpath(lease_path))
    folder = next(parent for parent in real_path.parents if parent.exists())
    try:
        lock = create_lock(folder / real_path.name)
    except BackendError as error:
        return Finding("failover", str(error), Verdict.FAIL)
    os.close(lock.descriptor)
    lock.path.unlink()
    return Finding("failover", f"a lock in {folder} will prove a process's death")
