"""This container's termination log, which the kubelet publishes once the container has ended.

Its functions block.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.names import quoted
from aioleader._core.proofs import NONCE, NONCE_PREFIX, hash_of
from aioleader._kube.auth.pod import service_host

MOUNTS = Path("/proc/self/mountinfo")
NO_POD = "this process is in no pod"
READ_BY_KUBELET = 4096
"""The kubelet reads so many bytes from the end of the file."""

# The kubelet makes a new file for each start of a container, and mounts it at the container's
# `terminationMessagePath`. Any other file at /dev/termination-log might be shared or reused.
_SOURCE = re.compile(
    r"(?:/pods)?/(?P<uid>[0-9a-f-]{32,36})/containers/(?P<container>[a-z0-9-]+)/[0-9a-f]+$"
)


@attrs.frozen
class TerminationLog:
    """Proof 1: the file in which the processes of one container keep their mark.

    They share one, since they all end with the container. A line for each process would soon
    exceed what the kubelet publishes. The mark must stand nowhere else: from a log, it could reach
    another container's message.
    """

    path: Path
    source: str
    """The file's path on the node, which differs for each start of each container."""
    pod_uid: str
    container: str

    def leave_mark(self) -> str:
        """Return the container's mark, which is appended if this process is the first."""
        if not self._own_marks():
            self._append(self._new_mark())
        # Processes that start together may each append a mark. All of them then use the first.
        if marks := self._own_marks():
            return marks[0]
        raise BackendError(f"the termination log {self.path} does not keep what is written to it")

    def restore(self, mark: str, limit: int) -> bool:
        """Append `mark` again if the pod's status would lack it, and return whether it did.

        The status keeps the first `limit` bytes of what the kubelet reads.
        """
        missing = self._would_append(mark, limit)
        if missing:
            self._append(mark)
        return missing

    def check(self, limit: int = READ_BY_KUBELET) -> None:
        """Raise `BackendError` where a candidate would meet one, but write nothing."""
        self._would_append(next(iter(self._own_marks()), self._new_mark()), limit)

    def _would_append(self, mark: str, limit: int) -> bool:
        message = self._message()
        if mark.encode() in message[:limit]:
            return False
        if mark.encode() in (message + _line(mark))[-READ_BY_KUBELET:][:limit]:
            return True
        raise BackendError(
            f"this pod has so many containers that the kubelet keeps only {limit} bytes of a "
            f"termination message, and other text in {self.path} fills those: write less there"
        )

    def _new_mark(self) -> str:
        return self._signed(NONCE_PREFIX + os.urandom(12).hex())

    def _own_marks(self) -> list[str]:
        # The application may have quoted an earlier container's message here. That container's
        # mark already proves a death, so a living process must never take it for its own.
        marks = NONCE.findall(self._message().decode("latin-1"))
        return [mark for mark in marks if mark == self._signed(mark[:-8])]

    def _signed(self, start: str) -> str:
        """Complete a mark with eight digits that tie it to this file."""
        return start + hash_of(f"{start} {self.source}")[:8]

    def _append(self, mark: str) -> None:
        with self._opened() as file:
            file.write(_line(mark))

    def _message(self) -> bytes:
        with self._opened() as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - READ_BY_KUBELET))
            return file.read(READ_BY_KUBELET)

    @contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:
            with FileIO(os.open(self.path, os.O_RDWR | os.O_APPEND), "r+") as file:
                yield file
        except OSError as error:
            raise BackendError(
                f"cannot write to the termination log {self.path} ({error.strerror}): "
                "make it writable"
            ) from None


def _line(mark: str) -> bytes:
    return f"\n{mark}\n".encode()


def find_termination_log() -> TerminationLog:
    """Raises `BackendError`, which says why there is none."""
    try:
        lines = os.fsdecode(MOUNTS.read_bytes()).split("\n")
    except OSError as error:
        problem = f"{MOUNTS}, which shows the termination log, is unreadable ({error.strerror})"
        raise _if_in_a_pod(f"{problem}: allow the container to read it") from None
    mounts = [[_unescape(field) for field in line.split(" ")[3:5]] for line in lines if line]
    found = [
        TerminationLog(Path(target), match[0], match["uid"], match["container"])
        for source, target in mounts
        if (match := _SOURCE.search(source))
    ]
    if len(found) == 1:
        return found[0]
    if found:
        raise BackendError(
            f"this container has {len(found)} termination logs, and its own cannot be told from "
            "the others: remove the volumes that mount files from the kubelet's folder"
        )
    sandbox = (
        "as under a sandboxed runtime such as Kata or gVisor: use a runtimeClassName that runs "
        "runc or crun, or turn fast failover off"
    )
    for source, target in mounts:
        if source.endswith("termination-log") or target == "/dev/termination-log":
            raise BackendError(
                f"the termination log {target} is mounted from {quoted(source)} and not from the "
                f"kubelet's own file, {sandbox}"
            )
    raise _if_in_a_pod(f"the kubelet's termination log is not mounted in this container, {sandbox}")


def _if_in_a_pod(problem: str) -> BackendError:
    return BackendError(problem if service_host() else NO_POD)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
