"""This container's termination log, which the kubelet publishes once the container has ended.

For fast failover, a replica writes a random nonce there, and the hash of the nonce into its Lease.
When the nonce appears in the pod's status, followers know that the container is dead. All functions
here block on files.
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
"""The kubelet reads this many bytes from the end of the file."""

# The kubelet makes a new file for each start of a container, and mounts it at the container's
# `terminationMessagePath`. Any other file at /dev/termination-log might be shared or reused.
_SOURCE = re.compile(
    r"(?:/pods)?/(?P<uid>[0-9a-f-]{32,36})/containers/(?P<container>[a-z0-9-]+)/[0-9a-f]+$"
)


@attrs.frozen
class TerminationLog:
    """The file in which the processes of one container keep their nonce (protocol rule 'proof 1').

    They share one nonce, since they all end with the container, and a line for each process would
    soon exceed what the kubelet publishes. Never log the nonce. The kubelet can publish a log as a
    termination message, and so another container's death could pass for this one's.
    """

    path: Path
    source: str
    """The file's path on the node, which differs for each start of each container."""
    pod_uid: str
    container: str

    def write_nonce(self) -> str:
        """Return the random nonce that identifies this container. If the termination log has none
        yet, append one."""
        if not self._own_nonces():
            self._append(self._new_nonce())
        # Processes that start together may each append a nonce. All of them then use the first.
        if nonces := self._own_nonces():
            return nonces[0]
        raise BackendError(f"the termination log {self.path} does not keep what is written to it")

    def restore(self, nonce: str, limit: int) -> bool:
        """Append `nonce` again if the kubelet would not publish it. Return whether we appended.

        When the container ends, the kubelet reads the end of this file, and copies the first
        `limit` bytes of what it read into the pod's status.
        """
        missing = self._would_append(nonce, limit)
        if missing:
            self._append(nonce)
        return missing

    def check(self, limit: int = READ_BY_KUBELET) -> None:
        """Raise `BackendError` if a nonce could not be written to the termination log, or would be
        cut from the pod's status. This writes nothing."""
        self._would_append(next(iter(self._own_nonces()), self._new_nonce()), limit)

    def _would_append(self, nonce: str, limit: int) -> bool:
        message = self._message()
        if nonce.encode() in message[:limit]:
            return False
        if nonce.encode() in (message + _line(nonce))[-READ_BY_KUBELET:][:limit]:
            return True
        raise BackendError(
            f"this pod has so many containers that the kubelet keeps only {limit} bytes of a "
            f"termination message, and other text in {self.path} fills those: write less there"
        )

    def _new_nonce(self) -> str:
        return self._signed(NONCE_PREFIX + os.urandom(12).hex())

    def _own_nonces(self) -> list[str]:
        # The application may have quoted an earlier container's message here. That container's
        # nonce already proves a death, so a living process must never take it for its own.
        nonces = NONCE.findall(self._message().decode("latin-1"))
        return [nonce for nonce in nonces if nonce == self._signed(nonce[:-8])]

    def _signed(self, start: str) -> str:
        """Complete a nonce with a checksum of eight hex digits that is valid only for this file."""
        return start + hash_of(f"{start} {self.source}")[:8]

    def _append(self, nonce: str) -> None:
        with self._opened() as file:
            file.write(_line(nonce))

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


def _line(nonce: str) -> bytes:
    return f"\n{nonce}\n".encode()


def find_termination_log() -> TerminationLog:
    """Find the termination log among the container's mounts, or raise a `BackendError` that says
    why there is no usable one."""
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
