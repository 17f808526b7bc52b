"""Proof that a holder's process has ended, for fast failover: what a backend has to offer, and
what counts as proof in a pod's status (proofs 1 to 3)."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from aioleader._core.names import quoted
from aioleader._core.record import Json, ProcessId

NONCE_PREFIX = "aioleader-mark-"
NONCE = re.compile(rf"{NONCE_PREFIX}[0-9a-f]{{32}}")
_REASONS_OF_AN_EXIT = ("Error", "Completed", "OOMKilled")
"""Any other, such as `Unknown`, may be a runtime's guess about a container that it has lost."""
_CODES_OF_AN_EXIT = tuple(code for code in range(255) if code != 128)
"""A runtime that has lost track of a container makes a code up, though the process may live on:
containerd gives 255, CRI-O 255 or -1, and gVisor 128. The reason is then `Error` as for a real
exit, or `OOMKilled` if some child of the container was killed earlier.

137 counts, because it is the code of every SIGKILL. containerd's clean-up after a lost shim makes
that one up too, but the part of containerd that serves the kubelet reports 255 in its place."""
_BYTES_FOR_A_PODS_MESSAGES = 12 * 1024


class Following(Protocol):
    def refresh(self, silent_for: float) -> None:
        """Replace whatever connection this uses, unless it showed life in the last so long."""

    def why_no_proof(self) -> str:
        """What was last seen of the process, as a clause for the log."""

    def close(self) -> None: ...


class Proofs(Protocol):
    """One candidate's means to prove deaths. What keeps them from working, they log."""

    @property
    def own(self) -> ProcessId | None:
        """How others can follow this process, or `None` while they cannot."""

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> Following:
        """Call `on_death`, on the loop, once it is certain that `process` runs no more.

        `process` comes from the Lease, so it may be anything. A wrong call means two leaders.
        """


def hash_of(mark: str) -> str:
    """Proof 1: only this goes into the Lease, so that nobody else can come to hold the mark."""
    # Safety rule (proof 1): each-container-has-own-hash
    # Safety rule (proof 1): lease-holds-only-the-hash
    return hashlib.sha256(mark.encode()).hexdigest()[:32]


def shares_processes(pod: Json) -> bool:
    """Proof 3: there, a container's children live on when its first process ends."""
    spec = pod.get("spec")
    return not isinstance(spec, dict) or bool(
        # Safety rule (proof 3): no-proof-with-shared-processes
        spec.get("shareProcessNamespace")
        # Safety rule (proof 3): no-proof-with-host-pid
        or spec.get("hostPID")
    )


def message_limit(pod: Json) -> int:
    """How many bytes of each container's termination message the kubelet puts in `pod`'s status."""
    kinds = ("containers", "initContainers", "ephemeralContainers")
    count = sum(len(_field(pod.get("spec"), kind, list)) for kind in kinds)
    return _BYTES_FOR_A_PODS_MESSAGES // max(count, 1)


def fingerprints_of_dead(pod: Json) -> set[str]:
    """Proof 2: the hashes of the marks that `pod`'s ended containers left in their messages."""
    if shares_processes(pod):
        return set()
    return {mark for _, ended in _terminations(pod) if _is_an_exit(ended) for mark in _marks(ended)}


def why_no_proof_in(pod: Json, mark: str, earlier: Json) -> str:
    """Why `pod`'s status does not prove the end of the container whose mark has the hash `mark`.

    `earlier` is the pod as it was first seen. A container that had ended by then, such as an init
    container, is probably not the one that we wait for.
    """
    if shares_processes(pod):
        return "has shareProcessNamespace or hostPID, so a process can outlive its container"
    for name, ended in _terminations(pod):
        if mark in _marks(ended):
            return (
                f"reports that the container {quoted(name)} ended with exit code "
                f"{quoted(ended.get('exitCode'))} and reason {quoted(ended.get('reason'))}, which "
                "a runtime also reports when it has lost track of a container that still runs"
            )
    for name, ended in _terminations(pod):
        if (name, ended) not in _terminations(earlier):
            return (
                f"reports that the container {quoted(name)} ended, but without the holder's mark. "
                "If the holder ran there, its termination log was overwritten, grew too long or "
                "was lost"
            )
    return (
        "reports no end with the holder's mark. The holder may be frozen or cut off, only a worker "
        "may have died in a container that lives on, or the node may be down"
    )


def _is_an_exit(ended: Json) -> bool:
    """Proof 3: whether the runtime saw the container end, and did not just lose track of it."""
    return (
        # Safety rule (proof 3): unknown-reason-is-no-proof
        ended.get("reason") in _REASONS_OF_AN_EXIT
        # Safety rule (proof 3): made-up-exit-code-is-no-proof
        and ended.get("exitCode") in _CODES_OF_AN_EXIT
    )


def _marks(ended: Json) -> list[str]:
    return [hash_of(mark) for mark in NONCE.findall(str(ended.get("message")))]


def _terminations(pod: Json) -> Iterator[tuple[str, Json]]:
    """Each reported end of a container, with that container's name."""
    # Not of ephemeral containers: one may run among another container's processes.
    # Safety rule (proof 3): ephemeral-container-is-no-proof
    for kind in ("containerStatuses", "initContainerStatuses"):
        for container in _field(_field(pod, "status", dict), kind, list):
            # Rule (proof 2): last-state-is-proof-too
            for when in ("state", "lastState"):
                if ended := _field(_field(container, when, dict), "terminated", dict):
                    yield container.get("name"), ended


def _field(parent: object, key: str, kind: type[dict[Any, Any] | list[Any]]) -> Any:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, kind) else kind()
