"""A Lease as the protocol sees it, and its form on the wire."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.saved import NOTHING_SAVED, Saved, Section
from aioleader._core.timing import INT32_MAX

TERM_ANNOTATION = "aioleader/term"
RESIGN_ANNOTATION = "aioleader/resign"
PROCESS_ANNOTATION = "aioleader/process"
FORMAT = 1

Json = dict[str, Any]


@attrs.frozen
class Spec:
    """The fields that client-go shares with us. Times stay text: they are only compared."""

    holder: str | None = None
    duration: int | None = None
    acquired: str | None = None
    renewed: str | None = None
    transitions: int = 0

    @property
    def released(self) -> bool:
        """Whether this is what client-go's release leaves."""
        return self.holder == "" and self.duration == 1

    def is_same_write(self, other: "Spec") -> bool:
        """Whether the two are equal in all that says who holds the Lease, and for how long.

        The count of transitions is for people only, and some charts set it to 0 on each apply.
        """
        mine = (self.holder, self.duration, self.acquired, self.renewed)
        return mine == (other.holder, other.duration, other.acquired, other.renewed)


@attrs.frozen
class Claim:
    """The `aioleader/term` annotation. One that is garbled or newer has no `term`."""

    term: str | None = None
    write: int | None = None
    duration: int | None = None
    holder: str | None = None
    address: str | None = None


@attrs.frozen
class ProcessId:
    """What a follower needs to find proof that a holder's process has ended."""

    mark: str
    """In a pod, the hash of the mark in its termination log. Other backends have their own."""
    pod: str | None = None


@attrs.frozen
class ProcessNote:
    """The `aioleader/process` annotation: which process made one particular write."""

    term: str
    renewed: str | None
    process: ProcessId


@attrs.frozen
class Record:
    """One version of a Lease. As the argument of a write, `uid` and `version` are its condition.

    `Record()` stands for a Lease that is yet to be created.
    """

    spec: Spec = Spec()
    claim: Claim | None = None
    resign: str | None = None
    """The id of the term that an operator asks to end."""
    uid: str = ""
    version: int = 0
    saved: Mapping[Section, Saved] = attrs.field(default=NOTHING_SAVED, hash=False)
    process_note: ProcessNote | None = None
    source: Mapping[str, Any] = attrs.field(factory=dict, eq=False, repr=False)
    """The object as it was read. A write carries along all of it that is not ours."""

    @property
    def is_held(self) -> bool:
        return bool(self.spec.holder) or self.claim is not None

    @property
    def is_release(self) -> bool:
        return self.spec.released and self.claim is None

    @property
    def holders_claim(self) -> Claim | None:
        """The annotation, if it is the holder's. A Go holder carries along its predecessor's."""
        claim, holder = self.claim, self.spec.holder
        return claim if claim and holder and claim.holder == holder else None

    @property
    def term(self) -> str | None:
        """The id of the holder's term."""
        return claim.term if (claim := self.holders_claim) else None

    @property
    def address(self) -> str | None:
        return claim.address if (claim := self.holders_claim) else None

    @property
    def holders_process(self) -> ProcessId | None:
        """Proof 4: the process that made this very write, if it said so.

        Other holders carry the annotation along, perhaps under the same identity. But none of
        them writes the time that it repeats.
        """
        note = self.process_note
        is_current = note and (note.term, note.renewed) == (self.term, self.spec.renewed)
        return note.process if note and is_current else None

    def longest_duration(self, unknown: int) -> int:
        """The longer of the spec's and the annotation's; one that cannot be read is `unknown`."""
        if self.claim is None:
            return self.spec.duration or unknown
        return max(self.spec.duration or 0, self.claim.duration or unknown)


def stamp(wall: float) -> str:
    """A Kubernetes MicroTime, which is refused unless it has exactly six fraction digits."""
    return datetime.fromtimestamp(wall, UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def decode(lease: object) -> Record:
    """Read a Lease object. Raises `BackendError` if it is none."""
    try:
        return _decode(lease)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BackendError(f"the store's reply is not a Lease ({error!r})") from None


def _decode(lease: Any) -> Record:
    # The server restores managedFields by itself, and they are most of a Lease's size.
    metadata = {key: value for key, value in lease["metadata"].items() if key != "managedFields"}
    annotations = metadata.get("annotations") or {}
    spec = lease.get("spec") or {}
    claim, resign = annotations.get(TERM_ANNOTATION), annotations.get(RESIGN_ANNOTATION)
    return Record(
        spec=Spec(
            holder=_text(spec.get("holderIdentity")),
            duration=_count(spec.get("leaseDurationSeconds")),
            acquired=_text(spec.get("acquireTime")),
            renewed=_text(spec.get("renewTime")),
            transitions=_count(spec.get("leaseTransitions")) or 0,
        ),
        claim=None if claim is None else _decode_claim(_fields(claim)),
        resign=None if resign is None else _term(_fields(resign)),
        saved=_decode_saved(annotations),
        uid=str(metadata["uid"]),
        version=int(str(metadata["resourceVersion"])),
        process_note=_decode_process_note(annotations.get(PROCESS_ANNOTATION)),
        source={"metadata": metadata, "spec": spec},
    )


def _decode_claim(fields: Json) -> Claim:
    duration = _count(fields.get("duration"))
    term = _term(fields)
    if term is None:
        return Claim(duration=duration)  # Every format keeps this key and its meaning.
    holder, address = _text(fields.get("holder")), _text(fields.get("address"))
    return Claim(term, _count(fields.get("write")), duration, holder, address)


def _decode_saved(annotations: Json) -> Mapping[Section, Saved]:
    if annotations.keys().isdisjoint(NOTHING_SAVED):
        return NOTHING_SAVED
    return {section: Saved(_text(annotations.get(section))) for section in Section}


def _decode_process_note(annotation: str | None) -> ProcessNote | None:
    fields = _fields(annotation) if annotation else {}
    term, renewed, mark = _term(fields), _text(fields.get("renewTime")), _text(fields.get("mark"))
    if not (term and renewed and mark):
        return None
    return ProcessNote(term, renewed, ProcessId(mark, _text(fields.get("pod"))))


def _fields(annotation: str) -> Json:
    try:
        fields = json.loads(annotation)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _term(fields: Json) -> str | None:
    return _text(fields.get("term")) if fields.get("v") == FORMAT else None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _count(value: object) -> int | None:
    return min(value, INT32_MAX) if type(value) is int and value > 0 else None


def encode(record: Record, name: str) -> Json:
    """The Lease object that stores `record`."""
    metadata = {**record.source.get("metadata", {}), "name": name}
    metadata["annotations"] = _encode_annotations(record, metadata.get("annotations") or {})
    # An update without the uid would silently re-create a deleted Lease. A creation carries a
    # made-up version, so that the losers of a race get a conflict and not a refusal.
    metadata["resourceVersion"] = str(record.version or 1)
    if record.uid:
        metadata["uid"] = record.uid
    spec = {
        **record.source.get("spec", {}),
        "holderIdentity": record.spec.holder,
        "leaseDurationSeconds": record.spec.duration,
        "acquireTime": record.spec.acquired,
        "renewTime": record.spec.renewed,
        "leaseTransitions": record.spec.transitions,
    }
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": metadata,
        "spec": {key: value for key, value in spec.items() if value is not None},
    }


def _encode_annotations(record: Record, found: Mapping[str, str]) -> dict[str, str]:
    annotations = dict(found)
    if record.claim is None:
        annotations.pop(TERM_ANNOTATION, None)
    elif record.claim.term is not None:  # One that we cannot read is carried along as it is.
        fields = attrs.asdict(record.claim, recurse=False)
        annotations[TERM_ANNOTATION] = _annotation(fields, found.get(TERM_ANNOTATION))
    resign = found.get(RESIGN_ANNOTATION)
    if record.resign is not None:
        annotations[RESIGN_ANNOTATION] = _annotation({"term": record.resign}, resign)
    elif resign is not None and (record.claim is None or _term(_fields(resign))):
        del annotations[RESIGN_ANNOTATION]  # One that we cannot read stays until the release.
    if note := record.process_note:  # Any other stays. It names a write, so it misleads nobody.
        fields = {"term": note.term, "renewTime": note.renewed} | attrs.asdict(note.process)
        annotations[PROCESS_ANNOTATION] = _annotation(fields, found.get(PROCESS_ANNOTATION))
    for section, saved in record.saved.items():
        if saved.text is None:
            annotations.pop(section, None)
        else:
            annotations[section.value] = saved.text
    return annotations


def _annotation(fields: Json, found: str | None) -> str:
    """`fields` as text, with the keys that a later release put into `found` for the same term."""
    old = _fields(found) if found else {}
    merged = {"v": FORMAT} | (old if _term(old) == fields["term"] else {}) | fields
    absent = {key for key, value in fields.items() if value is None}
    kept = {key: value for key, value in merged.items() if key not in absent}
    return json.dumps(kept, separators=(",", ":"))
