"""Proof that a holder's process has ended, for fast failover.

A holder in a pod writes a random *nonce* into its container's termination log, and publishes the
nonce's hash, its *fingerprint*, in the Lease. When the container ends, the kubelet copies that log
into the pod's status. A follower that finds the nonce there knows that this very container has
ended, and need not wait for the Lease to expire. Other backends have their own kinds of proof,
behind the interface `Proofs`.

These are the rules 'proof 1' to 'proof 3' in docs/protocol.md.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from aioleader._core.names import quoted
from aioleader._core.record import Json, ProcessId

NONCE_PREFIX = "aioleader-mark-"
NONCE = re.compile(rf"{NONCE_PREFIX}[0-9a-f]{{32}}")
_REASONS_OF_AN_EXIT = ("Error", "Completed", "OOMKilled")
"""Any other reason, such as `Unknown`, may be a runtime's guess about a container it has lost."""
_CODES_OF_AN_EXIT = tuple(code for code in range(255) if code != 128)
"""A runtime that has lost track of a container makes a code up, though the process may live on:
containerd gives 255, CRI-O 255 or -1, and gVisor 128. The reason is then `Error` as for a real
exit, or `OOMKilled` if some child of the container was killed earlier.

137 counts, because it is the code of every SIGKILL. containerd's clean-up after a lost shim makes
that one up too, but the part of containerd that serves the kubelet reports 255 in its place. It did
in 6 of 6 trials on containerd 1.6.20, with runc working, missing or failing."""
_BYTES_FOR_A_PODS_MESSAGES = 12 * 1024


class Following(Protocol):
    """A watch on one process, for proof of its death."""

    def refresh(self, silent_for: float) -> None:
        """Reconnect, unless the watch delivered something in the last `silent_for` seconds."""

    def why_no_proof(self) -> str:
        """What was last seen of the process, as a clause for the log."""

    def close(self) -> None: ...


class Proofs(Protocol):
    """A backend's means to prove that a process has died. If it cannot work, it logs why."""

    @property
    def own(self) -> ProcessId | None:
        """How others can follow this process, or `None` while they cannot."""

    def follow(self, process: ProcessId, on_death: Callable[[], None]) -> Following:
        """Call `on_death`, on the loop, once it is certain that `process` runs no more.

        `process` comes from the Lease, so it may be anything. Calling `on_death` for a process that
        still runs would cause two leaders.
        """


def hash_of(nonce: str) -> str:
    """The hash of the random `nonce` in a termination log. Only the hash goes into the Lease.

    The nonce in a container's termination message proves that the holder has died. If the Lease had
    the nonce itself, a sidecar that logged the Lease as it crashed would give false proof.
    """
    # Safety rule (proof 1): each-container-has-own-hash
    # Safety rule (proof 1): lease-holds-only-the-hash
    return hashlib.sha256(nonce.encode()).hexdigest()[:32]


def shares_processes(pod: Json) -> bool:
    """Whether a process in `pod` can outlive its container, whose end is then no proof."""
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
    """The fingerprints of the containers that `pod`'s status proves to have ended.

    A fingerprint is the hash of the random nonce that a holder wrote to its termination log.
    """
    if shares_processes(pod):
        return set()
    return {
        each
        for _, ended in _terminations(pod)
        if _is_an_exit(ended)
        for each in _fingerprints(ended)
    }


def why_no_proof_in(pod: Json, fingerprint: str, earlier: Json) -> str:
    """Why `pod`'s status does not prove the end of the container with this fingerprint.

    `earlier` is the pod as it was first seen. A container that had ended by then, such as an init
    container, is probably not the one that we wait for.
    """
    if shares_processes(pod):
        return "has shareProcessNamespace or hostPID, so a process can outlive its container"
    for name, ended in _terminations(pod):
        if fingerprint in _fingerprints(ended):
            return (
                f"reports that the container {quoted(name)} ended with exit code "
                f"{quoted(ended.get('exitCode'))} and reason {quoted(ended.get('reason'))}, which "
                "a runtime also reports when it has lost track of a container that still runs"
            )
    for name, ended in _terminations(pod):
        if (name, ended) not in _terminations(earlier):
            return (
                f"reports that the container {quoted(name)} ended, but without the nonce that "
                "the holder wrote to its termination log. If the holder ran there, that log was "
                "overwritten, grew too long or was lost"
            )
    return (
        "reports no end of the holder's container. The holder may be frozen or cut off, only a "
        "worker may have died in a container that lives on, or the node may be down"
    )


def _is_an_exit(ended: Json) -> bool:
    """Whether the runtime saw the container end, and did not just lose track of it."""
    return (
        # Safety rule (proof 3): unknown-reason-is-no-proof
        ended.get("reason") in _REASONS_OF_AN_EXIT
        # Safety rule (proof 3): made-up-exit-code-is-no-proof
        and ended.get("exitCode") in _CODES_OF_AN_EXIT
    )


def _fingerprints(ended: Json) -> list[str]:
    return [hash_of(nonce) for nonce in NONCE.findall(str(ended.get("message")))]


def _terminations(pod: Json) -> Iterator[tuple[str, Json]]:
    """Each reported end of a container, with that container's name."""
    # Leave out ephemeral containers. One may share another container's processes, and its end
    # then does not end the processes that it started.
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
