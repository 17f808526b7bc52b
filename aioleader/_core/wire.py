"""Converts between a `Record` and a Lease in JSON. A write keeps any fields we do not know."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.json_text import compact, fields_of
from aioleader._core.record import (
    FailingUnits,
    Invitation,
    Json,
    ProcessId,
    ProcessNote,
    RankNote,
    Record,
    SeatNote,
    ShardSet,
    Spec,
    TermAnnotation,
)
from aioleader._core.saved import NOTHING_SAVED, Saved, Section
from aioleader._core.timing import INT32_MAX

TERM_ANNOTATION = "aioleader/term"
RESIGN_ANNOTATION = "aioleader/resign"
PROCESS_ANNOTATION = "aioleader/process"
RANK_ANNOTATION = "aioleader/rank"
INVITATION_ANNOTATION = "aioleader/invitation"
SEAT_ANNOTATION = "aioleader/seat"
TABLE_ANNOTATION = "aioleader/shards"
REQUESTS_ANNOTATION = "aioleader/requests"
OWNER_ANNOTATION = "aioleader/owner"
KEY_ANNOTATION = "aioleader/key"
FORMAT = 1


def decode(lease: object) -> Record:
    """Read a Lease object. Raises `BackendError` if `lease` is not one."""
    try:
        return _decode(lease)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BackendError(f"the store's reply is not a Lease ({error!r})") from None


def _decode(lease: Any) -> Record:
    # The server restores managedFields by itself, and they are most of a Lease's size.
    metadata = {key: value for key, value in lease["metadata"].items() if key != "managedFields"}
    managers = [entry.get("manager") for entry in lease["metadata"].get("managedFields") or ()]
    annotations = metadata.get("annotations") or {}
    spec = lease.get("spec") or {}
    annotation, resign = annotations.get(TERM_ANNOTATION), annotations.get(RESIGN_ANNOTATION)
    notes = {
        field: read(fields_of(annotations[key]))
        for key, (field, read) in _OPTIONAL_NOTES.items()
        if key in annotations
    }
    return Record(
        spec=Spec(
            holder=_text(spec.get("holderIdentity")),
            duration=_count(spec.get("leaseDurationSeconds")),
            acquired=_text(spec.get("acquireTime")),
            renewed=_text(spec.get("renewTime")),
            transitions=_count(spec.get("leaseTransitions")) or 0,
        ),
        term_annotation=None
        if annotation is None
        else _decode_term_annotation(fields_of(annotation)),
        resign=None if resign is None else _term(fields_of(resign)),
        saved=_decode_saved(annotations),
        uid=str(metadata["uid"]),
        version=int(str(metadata["resourceVersion"])),
        table=_text(annotations.get(TABLE_ANNOTATION)),
        requests=_text(annotations.get(REQUESTS_ANNOTATION)),
        source={"metadata": metadata, "spec": spec, "managers": managers},
        **notes,
    )


def _decode_term_annotation(fields: Json) -> TermAnnotation:
    duration = _count(fields.get("duration"))
    term = _term(fields)
    if term is None:
        return TermAnnotation(duration=duration)  # Later formats promise to keep `duration`.
    holder, address = _text(fields.get("holder")), _text(fields.get("address"))
    retry_ms = _count(fields.get("retryMs"))
    return TermAnnotation(term, _count(fields.get("write")), duration, holder, address, retry_ms)


def _decode_saved(annotations: Json) -> Mapping[Section, Saved]:
    if annotations.keys().isdisjoint(NOTHING_SAVED):
        return NOTHING_SAVED
    return {section: Saved(_text(annotations.get(section))) for section in Section}


def _decode_process_note(fields: Json) -> ProcessNote | None:
    term, renewed, fingerprint = (
        _term(fields),
        _text(fields.get("renewTime")),
        _text(fields.get("mark")),
    )
    if not (term and renewed and fingerprint):
        return None
    return ProcessNote(term, renewed, ProcessId(fingerprint, _text(fields.get("pod"))))


def _decode_rank_note(fields: Json) -> RankNote | None:
    term, rank = _term(fields), _number(fields.get("rank"))
    return RankNote(term, rank) if term and rank is not None else None


def _decode_invitation(fields: Json) -> Invitation | None:
    term, transitions = _term(fields), _number(fields.get("transitions"))
    to, accepted_by = fields.get("to"), _text(fields.get("acceptedBy"))
    if not term or transitions is None or not isinstance(to, str | None):
        return None
    return Invitation(term, transitions, to, accepted_by)


def _decode_seat_note(fields: Json) -> SeatNote | None:
    term, count, mask = _term(fields), _count(fields.get("count")), _text(fields.get("shards"))
    written_on = _number(fields.get("writtenOn"))
    if not (term and count and mask and re.fullmatch("[0-9a-f]+", mask)) or written_on is None:
        return None
    renewed = _text(fields.get("renewTime"))
    # An older aioleader (commit 1837843) omits `tableFormat`.
    table_format = _count(fields.get("tableFormat")) or 1
    shards, seen_pause = ShardSet(count, int(mask, 16)), _number(fields.get("seenPause"))
    return SeatNote(term, renewed, written_on, shards, table_format, seen_pause, _failing(fields))


def _failing(fields: Json) -> FailingUnits | None:
    count, first = _count(fields.get("failing")), fields.get("firstFailing")
    units = (each for each in first if type(each) in (int, str)) if type(first) is list else ()
    return FailingUnits(count, tuple(units)) if count else None


def _decode_owner_token(fields: Json) -> int | None:
    return _number(fields.get("token"))  # Later formats promise to keep `token`.


_OPTIONAL_NOTES: dict[str, tuple[str, Callable[[Json], Any]]] = {
    PROCESS_ANNOTATION: ("process_note", _decode_process_note),
    RANK_ANNOTATION: ("rank_note", _decode_rank_note),
    INVITATION_ANNOTATION: ("invitation", _decode_invitation),
    SEAT_ANNOTATION: ("seat_note", _decode_seat_note),
    OWNER_ANNOTATION: ("owner_token", _decode_owner_token),
}
"""Each annotation's field in `Record`, and its decoder, which gives `None` for what is garbled."""


def _term(fields: Json) -> str | None:
    return _text(fields.get("term")) if fields.get("v") == FORMAT else None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _count(value: object) -> int | None:
    return min(value, INT32_MAX) if type(value) is int and value > 0 else None


def _number(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def encode(record: Record, name: str) -> Json:
    """The Lease object that stores `record`."""
    metadata = {**record.source.get("metadata", {}), "name": name}
    metadata["annotations"] = _encode_annotations(record, metadata.get("annotations") or {})
    # An update without the uid would silently re-create a deleted Lease. A creation carries a
    # made-up version, so that the losers of a race get a conflict and not a refusal.
    # Safety rule (holder 6): write-is-conditional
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
    if record.term_annotation is None:
        annotations.pop(TERM_ANNOTATION, None)
    elif record.term_annotation.term is None:
        # Keep a term annotation that we cannot read as it is. If the Lease has no term annotation,
        # we are repairing a deleted or emptied Lease. We then add one with only a duration, so that
        # the Lease looks held (rule 'save 7' in docs/protocol.md).
        only_duration = _annotation({"duration": record.term_annotation.duration}, None)
        annotations.setdefault(TERM_ANNOTATION, only_duration)
    else:
        fields = attrs.asdict(record.term_annotation, recurse=False)
        fields["retryMs"] = fields.pop("retry_ms")
        annotations[TERM_ANNOTATION] = _annotation(fields, found.get(TERM_ANNOTATION))
    resign = found.get(RESIGN_ANNOTATION)
    if record.resign is not None:
        annotations[RESIGN_ANNOTATION] = _annotation({"term": record.resign}, resign)
    elif resign is not None and (record.term_annotation is None or _term(fields_of(resign))):
        del annotations[RESIGN_ANNOTATION]  # An unreadable one stays until the release.
    invitation = found.get(INVITATION_ANNOTATION)
    if invitation and record.invitation is None and _decode_invitation(fields_of(invitation)):
        del annotations[INVITATION_ANNOTATION]  # An unreadable invitation is kept.
    for key, fields in _notes_of(record):
        annotations[key] = _annotation(fields, found.get(key))
    if record.table is not None:
        annotations[TABLE_ANNOTATION] = record.table
    if record.requests is not None:
        annotations[REQUESTS_ANNOTATION] = record.requests
    for section, saved in record.saved.items():
        if saved.text is None:
            annotations.pop(section, None)
        else:
            annotations[section.value] = saved.text
    return annotations


def _notes_of(record: Record) -> Iterator[tuple[str, Json]]:
    """The optional annotations that `record` sets, each with its fields.

    Annotations from earlier terms or writes are left in the Lease. Each names its term or write, so
    readers can tell that it is out of date.
    """
    if note := record.process_note:
        write = {"term": note.term, "renewTime": note.renewed}
        yield (
            PROCESS_ANNOTATION,
            write | {"mark": note.process.fingerprint, "pod": note.process.pod},
        )
    if record.rank_note:
        yield RANK_ANNOTATION, attrs.asdict(record.rank_note)
    if invitation := record.invitation:
        term = {"term": invitation.term, "transitions": invitation.transitions}
        people = {"to": invitation.to, "acceptedBy": invitation.accepted_by}
        yield INVITATION_ANNOTATION, term | people
    if seat := record.seat_note:
        origin = {"term": seat.term, "renewTime": seat.renewed, "writtenOn": seat.written_on}
        shards = {"count": seat.shards.count, "shards": f"{seat.shards.mask:x}"}
        knows = {"tableFormat": seat.table_format, "seenPause": seat.seen_pause}
        count, first = attrs.astuple(seat.failing) if seat.failing else (None, None)
        yield SEAT_ANNOTATION, origin | shards | knows | {"failing": count, "firstFailing": first}
    if record.owner_token is not None:
        yield OWNER_ANNOTATION, {"token": record.owner_token}


def stored_key(record: Record) -> str | None:
    """The key of the lock or the checkpoints in this Lease, whose own name has only a hash."""
    annotations = record.source.get("metadata", {}).get("annotations") or {}
    return _text(fields_of(_text(annotations.get(KEY_ANNOTATION)) or "").get("key"))


def with_key(record: Record, key: str, lock_name: str | None = None) -> Record:
    """Return `record` with the annotation that `stored_key` reads."""
    metadata = dict(record.source.get("metadata", {}))
    annotation = _annotation({"name": lock_name, "key": key}, None)
    metadata["annotations"] = (metadata.get("annotations") or {}) | {KEY_ANNOTATION: annotation}
    return attrs.evolve(record, source={**record.source, "metadata": metadata})


def _annotation(fields: Json, found: str | None) -> str:
    """`fields` as text, with the keys that a later version put into `found` for the same term."""
    old = fields_of(found) if found else {}
    is_same_term = (old.get("v"), old.get("term")) == (FORMAT, fields.get("term"))
    merged = {"v": FORMAT} | (old if is_same_term else {}) | fields
    absent = {key for key, value in fields.items() if value is None}
    kept = {key: value for key, value in merged.items() if key not in absent}
    return compact(kept)
