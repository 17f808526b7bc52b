"""Proof that a holder's process has ended, for fast failover: what a backend has to offer, and
what counts as proof in a pod's status (proofs 1 to 3)."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from aioleader._core.record import Json, ProcessId

MARK_PREFIX = "aioleader-mark-"
_MARK = re.compile(rf"{MARK_PREFIX}[0-9a-f]{{32}}")
_REASONS_OF_AN_EXIT = ("Error", "Completed", "OOMKilled")
"""Any other, such as `Unknown`, may be a runtime's guess about a container that it has lost."""


class Following(Protocol):
    def refresh(self, silent_for: float) -> None:
        """Replace whatever connection this uses, unless it showed life in the last so long."""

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
    return hashlib.sha256(mark.encode()).hexdigest()[:32]


def shares_processes(pod: Json) -> bool:
    """Proof 3: there, a container's children live on when its first process ends."""
    spec = pod.get("spec")
    return not isinstance(spec, dict) or bool(
        spec.get("shareProcessNamespace") or spec.get("hostPID")
    )


def marks_of_dead(pod: Json) -> set[str]:
    """Proof 2: the hashes of the marks that `pod`'s ended containers left in their messages."""
    if shares_processes(pod):
        return set()
    return {
        hash_of(mark)
        for ended in _terminations(pod)
        if ended.get("reason") in _REASONS_OF_AN_EXIT
        for mark in _MARK.findall(str(ended.get("message")))
    }


def _terminations(pod: Json) -> Iterator[Json]:
    # Not of ephemeral containers: one may run among another container's processes.
    for kind in ("containerStatuses", "initContainerStatuses"):
        for container in _field(_field(pod, "status", dict), kind, list):
            for when in ("state", "lastState"):
                yield _field(_field(container, when, dict), "terminated", dict)


def _field(parent: object, key: str, kind: type[dict[Any, Any] | list[Any]]) -> Any:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, kind) else kind()
