"""A candidate's own writes: how they are built, and what has become of them (holder 1 and 2)."""

from collections.abc import Mapping
from math import ceil, inf

import attrs

from aioleader._core.lease.view import Observation
from aioleader._core.messages import Note
from aioleader._core.record import (
    ProcessId,
    ProcessNote,
    RankNote,
    Record,
    Spec,
    TermAnnotation,
    format_time,
)
from aioleader._core.saved import Saved, Section
from aioleader._core.store import Purpose
from aioleader._core.timing import INT32_MAX, Instant, Timing


@attrs.frozen
class OwnWrite:
    """A write, and what it earns once confirmed. It is repeated unchanged until it is settled."""

    purpose: Purpose
    record: Record
    sent: float
    """When its first copy was sent. No follower can have seen it before that."""
    deadline: float = -inf
    expiry: float = -inf
    wall: float = 0.0
    """The wall time that it is stamped with."""
    note: Note | None = None

    @property
    def is_claim(self) -> bool:
        """A request to resign or a restore may repeat the holder's claim, and earns nothing."""
        # Safety rule (choice 3): acceptance-is-no-claim
        return self.purpose in (Purpose.ACQUIRE, Purpose.RENEW)

    def is_shown_by(self, seen: Record) -> bool:
        """Holder 1: only that very record confirms a write, never our name alone.

        A renewal is known by its spec, since stripping the annotation is a metadata change.
        """
        # Safety rule (holder 1): own-name-confirms-no-write
        if not (self.is_claim and seen.spec.is_same_write(self.record.spec)):
            return False
        return self.purpose is Purpose.RENEW or seen.term_annotation == self.record.term_annotation

    def can_land_on(self, seen: Record | None) -> bool:
        """Whether the condition of this write still holds, so that a late copy could succeed."""
        base = seen or Record()
        return (base.uid, base.version) == (self.record.uid, self.record.version)


class Writer:
    """Builds one candidate's writes. `nonce` is random, and makes its term ids unique."""

    def __init__(
        self,
        identity: str,
        address: str | None,
        timing: Timing,
        nonce: str,
        note: Note | None = None,
    ) -> None:
        self.process: ProcessId | None = None
        """If set, each write of a term names it, so that followers can look for its death."""
        self.rank: int | None = None
        """If set, each write of a term names it, so that a better rank can preempt."""
        self.note = self._first_note = note
        retry_ms = min(ceil(timing.retry_period * 1000), INT32_MAX) if address else None
        self._claim = TermAnnotation(None, None, timing.lease_duration, identity, address, retry_ms)
        self._timing = timing
        self._nonce = nonce
        self._terms = 0

    def wrote(self, claim: TermAnnotation | None) -> bool:
        return bool(claim and claim.term and claim.term.startswith(f"{self._nonce}-"))

    def acquire(self, base: Record | None, own: OwnWrite | None, now: Instant) -> OwnWrite:
        """Start a term on `base`; `own` is the write of ours that `base` still shows, if any."""
        self._terms += 1
        self.note = self._first_note
        wall = _wall(own, now)
        transitions = min(base.spec.transitions + (own is None), INT32_MAX) if base else 0
        spec = Spec(
            self._claim.holder,
            self._claim.duration,
            format_time(wall),
            format_time(wall),
            transitions,
        )
        claim = attrs.evolve(self._claim, term=f"{self._nonce}-{self._terms}", write=1)
        record = attrs.evolve(
            base or Record(), spec=spec, term_annotation=claim, resign=None, invitation=None
        )
        return self._timed(Purpose.ACQUIRE, record, own, wall, now.time)

    def renew(self, base: Record, own: OwnWrite, now: Instant) -> OwnWrite:
        wall = _wall(own, now)
        claim = own.record.term_annotation or self._claim
        record = attrs.evolve(
            base,
            spec=attrs.evolve(base.spec, renewed=format_time(wall)),
            term_annotation=attrs.evolve(claim, write=(claim.write or 0) % INT32_MAX + 1),
        )
        return self._timed(Purpose.RENEW, record, own, wall, now.time)

    def release(self, base: Record, now: Instant) -> OwnWrite:
        return OwnWrite(Purpose.RELEASE, released(base, now.wall), now.time)

    def _timed(
        self, purpose: Purpose, record: Record, own: OwnWrite | None, wall: float, sent: float
    ) -> OwnWrite:
        """Holder 2: the deadline and the expiry count from the send."""
        expiry = sent + self._timing.lease_duration
        # Safety rule (holder 2): same-second-moves-no-expiry
        if own and _same_second(own.record.spec, record.spec):
            expiry = own.expiry
        deadline = min(sent + self._timing.renew_deadline, expiry)
        if self.process and record.term:  # Proof 1.
            note = ProcessNote(record.term, record.spec.renewed, self.process)
            record = attrs.evolve(record, process_note=note)
        # Rule (choice 5): holder-publishes-rank
        if self.rank is not None and record.term:
            record = attrs.evolve(record, rank_note=RankNote(record.term, self.rank))
        if self.note and record.term:
            record = self.note.added_to(record)
        return OwnWrite(purpose, record, sent, deadline, expiry, wall, self.note)


def released(base: Record, wall: float) -> Record:
    spec = Spec("", 1, format_time(wall), format_time(wall), base.spec.transitions)
    return attrs.evolve(base, spec=spec, term_annotation=None, resign=None)


def _wall(own: OwnWrite | None, now: Instant) -> float:
    """The time to stamp. It keeps pace even if the wall clock stalls or steps back, because
    a stamp that a Go follower has seen before would not restart its wait. And it differs from
    the last even in the same microsecond, because a renewal is known by its stamp."""
    # Safety rule (holder 2): renew-time-always-advances
    if own is None:
        return now.wall
    return max(now.wall, own.wall + now.time - own.sent, own.wall + 2e-6)


def _same_second(last: Spec, new: Spec) -> bool:
    """client-go compares times in whole seconds, so it cannot see such a write."""
    return (last.renewed or "")[:19] == (new.renewed or "")[:19]


class OwnWrites:
    """Which of this candidate's writes is on its way, and which stands in the Lease."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.pending: OwnWrite | None = None
        """Sent, and may yet take effect, even if its request failed. No other write is made
        until the Lease is seen to have moved on. Else a release could be overtaken by a late
        renewal, which would hold the Lease for a process that has left (holder 6)."""
        self.copies = 0
        """How many requests have carried `pending`."""
        self.needs_read = False
        """Whether `pending` met a conflict. That may be with an earlier copy of itself, so only
        a read can tell what became of it (holder 1)."""
        self.standing: OwnWrite | None = None
        """Confirmed, and still what the Lease shows. This, never our name in the Lease, is what
        entitles us to renew, to release, or to begin a new term without a wait."""
        self.last_acquisition: OwnWrite | None = None
        """Kept after its term, to tell our emptied claim from a Go replica's (follower 4)."""
        self.round_trip = 0.0
        """How long the last confirmed write took."""

    @property
    def note_changed(self) -> bool:
        return bool(self.standing and self.standing.note != self.writer.note)

    def send(self, write: OwnWrite) -> None:
        self.pending, self.needs_read, self.copies = write, False, 0

    def on_leaving(self, record: Record, now: float) -> None:
        """Holder 2: a write that has only waited in our own queue counts from when it leaves.

        Nobody can have seen it before. Were that wait counted, it would be paid twice between a
        send and the next confirmation, and a busy process could hold only half as many terms.
        """
        pending, standing = self.pending, self.standing
        if not (
            pending
            and pending.record is record
            # Safety rule (holder 2): deadline-counts-from-first-send
            and self.copies == 1
        ):
            return
        # Safety rule (holder 2): same-second-moves-no-deadline
        if standing and _same_second(standing.record.spec, record.spec):
            return  # Its expiry cannot move, so neither may its deadline.
        waited = now - pending.sent
        deadline, expiry = pending.deadline + waited, pending.expiry + waited
        self.pending = attrs.evolve(pending, sent=now, deadline=deadline, expiry=expiry)

    def take_out_saves(self, saved: Mapping[Section, Saved]) -> None:
        """Save 5: make `pending` a plain renewal that carries `saved`.

        It keeps its stamp and its times. So it counts as confirmed whichever lands, it or a late
        copy that still has the saves, and neither looks like another writer's.
        """
        if self.pending:
            record = attrs.evolve(self.pending.record, saved=dict(saved))
            self.pending = attrs.evolve(self.pending, record=record)

    def see(self, sighting: Observation, now: float) -> OwnWrite | None:
        """Update `pending` and `standing`. Returns the write that this sighting confirms."""
        pending, record = self.pending, None if sighting.replaced else sighting.record
        if pending and record and pending.is_shown_by(record):
            self.pending, self.standing, self.round_trip = None, pending, now - pending.sent
            if pending.purpose is Purpose.ACQUIRE:
                self.last_acquisition = pending
            return pending
        # Safety rule (holder 3): deletion-ends-term
        # Safety rule (holder 3): changed-spec-ends-term
        if self.standing and not (record and record.spec.is_same_write(self.standing.record.spec)):
            self.standing = None  # Holder 3.
        if pending and not pending.can_land_on(sighting.record):
            # Safety rule (follower 5): conflict-ends-acquisition
            self.pending = None
        return None

    def may_release(self, record: Record | None) -> bool:
        """Holder 6: whether `record` is kept from being free by a claim of ours, and no other.

        Follower 4: that is also so if its holder was emptied and only our annotation is left.
        But a Go replica may have taken the Lease, annotation and all, before it was emptied.
        Unless the emptying was its own release, it may still be working.
        """
        # Safety rule (holder 6): no-release-of-other-holder
        if self.standing:
            return True
        ours = self.last_acquisition
        if (
            not record
            or record.spec.holder
            or not ours
            # Safety rule (follower 4): no-release-of-other-annotation
            or not self.writer.wrote(record.term_annotation)
        ):
            return False
        # Safety rule (follower 4): no-release-while-go-holder-may-work
        return record.spec.released or record.spec.acquired == ours.record.spec.acquired
