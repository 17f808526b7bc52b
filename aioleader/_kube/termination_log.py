"""This container's termination log, which the kubelet publishes once the container has ended."""

import functools
import os
import re
import secrets
from pathlib import Path

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.proofs import MARK_PREFIX, hash_of

MOUNTS = Path("/proc/self/mountinfo")

# The kubelet makes a new file for each start of a container, and mounts it at the container's
# `terminationMessagePath`. Any other file at /dev/termination-log might be shared or reused.
_SOURCE = re.compile(
    r"(?:/pods)?/(?P<uid>[0-9a-f-]{32,36})/containers/(?P<container>[a-z0-9-]+)/[0-9a-f]+$"
)


@attrs.frozen
class TerminationLog:
    path: Path
    pod_uid: str
    container: str


def find_termination_log() -> TerminationLog:
    """Raises `BackendError`, which says why there is none."""
    try:
        mounts = [line.split(" ") for line in os.fsdecode(MOUNTS.read_bytes()).split("\n") if line]
    except OSError:
        mounts = []
    found = [
        TerminationLog(Path(_unescape(fields[4])), source["uid"], source["container"])
        for fields in mounts
        if (source := _SOURCE.search(fields[3]))
    ]
    if len(found) != 1:
        raise BackendError(
            f"this process is in no pod, or its container has {len(found)} termination logs "
            "where it needs exactly one"
        )
    return found[0]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


@functools.cache
def leave_mark(log: TerminationLog) -> str:
    """Proof 1: append a random mark, once in a process, and return its hash.

    The mark itself must stand nowhere else. In a log, it could reach another container's message.
    """
    mark = MARK_PREFIX + secrets.token_hex(16)
    append(log, f"\n{mark}\n")
    return hash_of(mark)


def append(log: TerminationLog, text: str) -> None:
    try:
        with os.fdopen(os.open(log.path, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(text)
    except OSError as error:
        raise BackendError(
            f"cannot write to the termination log {log.path} ({error.strerror}): make it writable"
        ) from None
