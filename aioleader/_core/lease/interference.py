"""Notices when something else in the cluster keeps a replica's writes from having their effect.

No request fails in these cases, so without this nobody would lead and nothing would say why. An
example is an admission policy that strips our annotations. Safety does not depend on this module:
it names the cause, and stops attempts that cannot succeed.
"""

from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.names import quoted
from aioleader._core.record import Record, Spec
from aioleader._core.store import Conflict, Purpose
from aioleader._core.timing import Timing
from aioleader._core.wire import TERM_ANNOTATION, encode

MANY_CONFLICTS = 5
"""If one write conflicts this often, over at least a retry period, we report it as an error."""
DURATIONS_REMEMBERED = 3
"""An error about interference with our writes is forgotten after this many lease durations. A
follower does not write while another replica leads, so it would otherwise never find out that the
cause has been fixed."""

_OWN_MANAGER = "aioleader"
_TRACKING_LABELS = ("app.kubernetes.io/instance", "argocd.argoproj.io/instance")


class Interference:
    """Compares each write of one replica with the answer that it gets."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._error: BackendError | None = None
        self._error_ends_at = -inf
        # The fields and annotations that the server has altered in our writes. Each stays in this
        # set until the server stores it unchanged.
        self._altered: set[str] = set()
        self._last_acquisition = Spec()
        self._conflicting_write: object = None
        self._conflicts, self._conflicts_since = 0, inf

    def error(self, now: float) -> BackendError | None:
        """The interference that we have found, if any. If its `refused` is set, no term can begin.

        It stays the same object while the cause is the same, so that callers can log it once.
        """
        return self._error if now < self._error_ends_at else None

    def is_own_write(self, record: Record | None) -> bool:
        """Whether `record` is our last acquiring write, with its term annotation stripped."""
        if record is None or record.term:
            return False
        own, shown = self._last_acquisition, record.spec
        has_our_time = shown.acquired == own.acquired or shown.renewed == own.renewed
        return own.holder is not None and shown.holder == own.holder and has_our_time

    def on_sent(self, write: m.Write) -> None:
        if _is_acquisition(write):
            self._last_acquisition = write.record.spec

    def on_answered(self, write: m.Write, result: object, now: float) -> bool:
        """Take in the backend's answer to `write`.

        Returns whether the write acquired the Lease, but the server altered its spec or its term
        annotation, so that no term can start.
        """
        if isinstance(result, Record):
            return self._on_stored(write, result, now)
        holds_lease = write.record.term_annotation and write.purpose in (
            Purpose.ACQUIRE,
            Purpose.RENEW,
        )
        if holds_lease and result is Conflict.CONFLICT:
            self._on_conflict(write, now)
        return False

    def _on_stored(self, write: m.Write, stored: Record, now: float) -> bool:
        if write.record.term_annotation:
            self._conflicting_write = None
        if self.error(now) is None:
            self._altered = set()
        altered, had_altered = altered_parts(write.record, stored), bool(self._altered)
        if had_altered:
            self._altered -= _parts(write.record).keys()
        self._altered |= altered
        is_unusable = _is_acquisition(write) and any(
            part == TERM_ANNOTATION or part.startswith("spec.") for part in altered
        )
        if altered:
            error = alteration_error(self._altered, refused=is_unusable)
            self._note(error, stored.longest_duration(unknown=0), now)
        elif not self._altered and (had_altered or write.record.term_annotation):
            self._error = None
        return is_unusable

    def _on_conflict(self, write: m.Write, now: float) -> None:
        # A write is built again after each conflict, so its bytes differ. Count it as the same
        # write until the write number in its term annotation rises (we renewed) or
        # `leaseTransitions` does (another replica won).
        record = write.record
        same = (
            write.route,
            record.spec.transitions,
            record.term_annotation and record.term_annotation.write,
        )
        if same != self._conflicting_write:
            self._conflicting_write, self._conflicts, self._conflicts_since = same, 0, now
        self._conflicts += 1
        has_lasted = now >= self._conflicts_since + self._timing.retry_period
        if self._conflicts >= MANY_CONFLICTS and has_lasted:
            message = (
                "each write of the Lease meets a conflict: look for a controller that keeps "
                "editing it, or a proxy that answers reads from a cache"
            )
            self._note(BackendError(message + _other_writers(record)), 0, now)

    def _note(self, error: BackendError, duration: int, now: float) -> None:
        known = self.error(now)
        if not (known and str(known) == str(error) and known.refused >= error.refused):
            self._error = error
        longest = max(duration, self._timing.lease_duration)
        self._error_ends_at = now + DURATIONS_REMEMBERED * longest


def _is_acquisition(write: m.Write) -> bool:
    """Whether `write` begins a term. Other writes may use `Purpose.ACQUIRE` for its priority."""
    return write.purpose is Purpose.ACQUIRE and write.record.term_annotation is not None


def altered_parts(sent: Record, stored: Record) -> set[str]:
    """The annotations and fields of ours that the reply to a write lacks, or shows changed.

    That reply is exactly what the server stored. So only admission control can have changed it.
    """
    if attrs.evolve(sent, uid=stored.uid, version=stored.version) == stored:
        return set()
    return {part for part, _ in _parts(sent).items() - _parts(stored).items()}


def removed_saves(request: m.Request, result: object) -> BackendError | None:
    """An error if the server stored a write without its saved data or `aioleader/owner`."""
    if not (isinstance(request, m.Write) and isinstance(result, Record)):
        return None
    sent = request.record
    if (sent.saved, sent.owner_token) == (result.saved, result.owner_token):
        return None
    altered = altered_parts(sent, result)
    return alteration_error(altered, refused=True) if altered else None


def _parts(record: Record) -> dict[str, object]:
    lease = encode(record, "")
    annotations = lease["metadata"]["annotations"]
    fields = {"holderIdentity", "leaseDurationSeconds", "acquireTime", "renewTime"}
    return {key: text for key, text in annotations.items() if key.startswith("aioleader/")} | {
        f"spec.{key}": value for key, value in lease["spec"].items() if key in fields
    }


def alteration_error(parts: set[str], *, refused: bool = False) -> BackendError:
    return BackendError(
        f"the server accepts writes, but removes or changes {', '.join(sorted(parts))} in them. A "
        "mutating admission policy or webhook is rewriting Leases: have it exempt them, or only "
        "add its own annotations and labels",
        refused=refused,
    )


def who_overwrites(record: Record | None) -> str:
    """Advice for the log, after another writer has changed the spec to that of `record`."""
    return (
        "If this repeats, look for a tool that applies a manifest of the Lease, and take the spec "
        f"out of that manifest{_other_writers(record)}"
    )


def who_deletes(last: Record | None) -> str:
    """Advice for the log, after the Lease was deleted. `last` is how we last saw it."""
    metadata = last.source.get("metadata", {}) if last else {}
    advice = "If this repeats, look for a tool that prunes or replaces Leases"
    for owner in metadata.get("ownerReferences") or ():
        advice += (
            f". The garbage collector deletes it if its owner {quoted(owner.get('name'))} is gone, "
            "has another uid or is in another namespace: check owner_reference="
        )
    for label in _TRACKING_LABELS:
        if label in (metadata.get("labels") or ()):
            advice += f". Argo CD may prune it for its label {label}: leave that out of labels="
    return advice + _other_writers(last)


def _other_writers(record: Record | None) -> str:
    managers = record.source.get("managers", ()) if record else ()
    others = sorted({quoted(each) for each in managers if each != _OWN_MANAGER})
    return (
        f". Its managedFields name these other writers: {', '.join(others[:5])}" if others else ""
    )
