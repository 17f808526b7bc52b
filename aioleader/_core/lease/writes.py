"""A candidate's own writes: how they are built, and what has become of them.

These are the rules 'holder 1' and 'holder 2' in docs/protocol.md.
"""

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
    """One write of this candidate. It is sent again unchanged until we know what became of it."""

    purpose: Purpose
    record: Record
    sent: float
    """When this write was first sent. No follower can have seen it before that."""
    deadline: float = -inf
    """Once this write is confirmed, our work may run until this time."""
    expiry: float = -inf
    """Once this write is confirmed, no other candidate acquires before this time."""
    wall: float = 0.0
    """Its `renewTime`, in seconds since the epoch."""
    note: Note | None = None

    @property
    def makes_us_holder(self) -> bool:
        """Whether it acquires or renews. Our other writes may repeat another holder's spec."""
        # Safety rule (choice 3): acceptance-is-no-acquisition
        return self.purpose in (Purpose.ACQUIRE, Purpose.RENEW)

    def is_shown_by(self, seen: Record) -> bool:
        """Whether `seen` is this very write.

        Our identity in the Lease is not enough, since another process may have the same one. An
        acquisition must match in its spec and its term annotation. For a renewal the spec will do,
        so that a tool which strips annotations does not end a running term.
        """
        # Safety rule (holder 1): own-name-confirms-no-write
        if not (self.makes_us_holder and seen.spec.is_same_write(self.record.spec)):
            return False
        return self.purpose is Purpose.RENEW or seen.term_annotation == self.record.term_annotation

    def can_land_on(self, seen: Record | None) -> bool:
        """Whether the condition of this write still holds, so a delayed attempt could succeed."""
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
        """If set, each write of a term names this process, so followers can look for its death."""
        self.rank: int | None = None
        """If set, each write of a term names this rank, so that a better rank can preempt us."""
        self.note = self._first_note = note
        """Extra data for each write of a term, such as the shards that the replica reserves. Each
        new term starts again with the `note` that the constructor got."""
        retry_ms = min(ceil(timing.retry_period * 1000), INT32_MAX) if address else None
        self._annotation = TermAnnotation(
            None, None, timing.lease_duration, identity, address, retry_ms
        )
        self._timing = timing
        self._nonce = nonce
        self._terms = 0

    def wrote(self, annotation: TermAnnotation | None) -> bool:
        """Whether `annotation` names one of this candidate's terms."""
        term = annotation.term if annotation else None
        return term is not None and term.startswith(f"{self._nonce}-")

    def acquire(self, base: Record | None, own: OwnWrite | None, now: Instant) -> OwnWrite:
        """Build the write that acquires the Lease `base` and starts a term.

        `own` is the earlier write of ours that `base` still shows, if any.
        """
        self._terms += 1
        self.note = self._first_note
        wall = _renew_time(own, now)
        transitions = min(base.spec.transitions + (own is None), INT32_MAX) if base else 0
        annotation = attrs.evolve(self._annotation, term=f"{self._nonce}-{self._terms}", write=1)
        time = format_time(wall)
        spec = Spec(annotation.holder, annotation.duration, time, time, transitions)
        record = attrs.evolve(
            base or Record(), spec=spec, term_annotation=annotation, resign=None, invitation=None
        )
        return self._complete(Purpose.ACQUIRE, record, own, wall, now.time)

    def renew(self, base: Record, own: OwnWrite, now: Instant) -> OwnWrite:
        wall = _renew_time(own, now)
        annotation = own.record.term_annotation or self._annotation
        record = attrs.evolve(
            base,
            spec=attrs.evolve(base.spec, renewed=format_time(wall)),
            term_annotation=attrs.evolve(annotation, write=(annotation.write or 0) % INT32_MAX + 1),
        )
        return self._complete(Purpose.RENEW, record, own, wall, now.time)

    def release(self, base: Record, now: Instant) -> OwnWrite:
        return OwnWrite(Purpose.RELEASE, released(base, now.wall), now.time)

    def _complete(
        self, purpose: Purpose, record: Record, own: OwnWrite | None, wall: float, sent: float
    ) -> OwnWrite:
        """Add the optional annotations to `record`, and work out its deadline and expiry.

        Both times count from the send and not from the reply, because followers start to wait when
        they see the write, which may be long before we get the reply.
        """
        expiry = sent + self._timing.lease_duration
        # Safety rule (holder 2): same-second-moves-no-expiry
        if own and _same_second(own.record.spec, record.spec):
            expiry = own.expiry
        deadline = min(sent + self._timing.renew_deadline, expiry)
        if self.process and record.term:
            note = ProcessNote(record.term, record.spec.renewed, self.process)
            record = attrs.evolve(record, process_note=note)
        # Rule (choice 5): holder-publishes-rank
        if self.rank is not None and record.term:
            record = attrs.evolve(record, rank_note=RankNote(record.term, self.rank))
        if self.note and record.term:
            record = self.note.added_to(record)
        return OwnWrite(purpose, record, sent, deadline, expiry, wall, self.note)


def released(base: Record, wall: float) -> Record:
    """Return `base` released as client-go does it: with an empty holder and a duration of 1."""
    spec = Spec("", 1, format_time(wall), format_time(wall), base.spec.transitions)
    return attrs.evolve(base, spec=spec, term_annotation=None, resign=None)


def _renew_time(own: OwnWrite | None, now: Instant) -> float:
    """The `renewTime` for the write that follows our write `own`.

    It advances even if the wall clock stalls or steps back, because a Go follower restarts its
    wait only when it sees a new time. It always differs from the last by a microsecond or more,
    because we recognise our own renewal by this time.
    """
    # Safety rule (holder 2): renew-time-always-advances
    if own is None:
        return now.wall
    return max(now.wall, own.wall + now.time - own.sent, own.wall + 2e-6)


def _same_second(last: Spec, new: Spec) -> bool:
    """Whether a Go follower would miss the change from `last` to `new`.

    client-go compares times in whole seconds, so such a renewal does not restart its wait.
    """
    return (last.renewed or "")[:19] == (new.renewed or "")[:19]


class OwnWrites:
    """Tracks which write of this candidate is in flight, and which one the Lease shows."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.pending: OwnWrite | None = None
        """The write in flight. It may yet take effect even if its request failed, so we make no
        other until the Lease shows a new version. Otherwise a late renewal could beat our release,
        and hold the Lease for a process that has exited (rule 'holder 6' in docs/protocol.md)."""
        self.copies = 0
        """How many times the write in flight, `pending`, has been sent."""
        self.needs_read = False
        """Whether `pending` met a conflict. That may be with an earlier attempt at the same write,
        so only a read can show what became of it."""
        self.current: OwnWrite | None = None
        """Our last confirmed write, for as long as the Lease shows it. Only this lets us renew,
        release, or begin a new term without waiting. Our identity in the Lease never does."""
        self.last_acquisition: OwnWrite | None = None
        """Our last acquiring write, kept after its term. If someone empties `holderIdentity`,
        comparing `acquireTime` shows whether we were that holder, or a Go replica was (rule
        'follower 4' in docs/protocol.md)."""
        self.round_trip = 0.0
        """How long the last confirmed write took, from when it was first sent."""
        self.pending_has_failed = False
        """Whether a request has failed since `pending` was first sent."""
        self.round_trip_had_failure = False
        """Whether `round_trip` includes a failed request, and so may be the length of an outage."""

    @property
    def note_changed(self) -> bool:
        """Whether the extra data for our next write differs from that in our last one."""
        return bool(self.current and self.current.note != self.writer.note)

    def send(self, write: OwnWrite) -> None:
        self.pending, self.needs_read, self.copies = write, False, 0
        self.pending_has_failed = False

    def on_leaving(self, record: Record, now: float) -> None:
        """A write is leaving this process's request queue, so count its deadline from now.

        That is safe on the first attempt to send the write, since nobody can have seen it yet. If
        time in the queue counted, an overloaded process could keep only half as many terms.
        """
        pending, current = self.pending, self.current
        if not (
            pending
            and pending.record is record
            # Safety rule (holder 2): deadline-counts-from-first-send
            and self.copies == 1
        ):
            return
        # Safety rule (holder 2): same-second-moves-no-deadline
        if current and _same_second(current.record.spec, record.spec):
            return  # A Go follower will not notice this renewal, so it must gain us no time.
        waited = now - pending.sent
        deadline, expiry = pending.deadline + waited, pending.expiry + waited
        self.pending = attrs.evolve(pending, sent=now, deadline=deadline, expiry=expiry)

    def take_out_saves(self, saved: Mapping[Section, Saved]) -> None:
        """Turn `pending` into a plain renewal that carries only the confirmed data `saved`.

        It keeps its `renewTime` and its deadline (rule 'save 5' in docs/protocol.md). So if an
        earlier attempt that still has the new saves lands instead, we recognise that as our own
        write too, and keep the term.
        """
        if self.pending:
            record = attrs.evolve(self.pending.record, saved=dict(saved))
            self.pending = attrs.evolve(self.pending, record=record)

    def see(self, observation: Observation, now: float) -> OwnWrite | None:
        """Update `pending` and `current`. Returns the write that `observation` confirms, if any."""
        pending, record = self.pending, None if observation.replaced else observation.record
        if pending and record and pending.is_shown_by(record):
            self.pending, self.current, self.round_trip = None, pending, now - pending.sent
            self.round_trip_had_failure = self.pending_has_failed
            if pending.purpose is Purpose.ACQUIRE:
                self.last_acquisition = pending
            return pending
        # Safety rule (holder 3): deletion-ends-term
        # Safety rule (holder 3): changed-spec-ends-term
        if self.current and not (record and record.spec.is_same_write(self.current.record.spec)):
            self.current = None
        if pending and not pending.can_land_on(observation.record):
            # Safety rule (follower 5): conflict-ends-acquisition
            self.pending = None
        return None

    def may_release(self, record: Record | None) -> bool:
        """Whether we are the only reason that `record` is not free, so that we may release it.

        We are if it shows our current write. We also are if someone emptied the holder and left
        our term annotation, with one exception. A Go replica may have taken over in between, and
        carried our annotation along. It may still be working, unless it released the Lease itself.
        """
        # Safety rule (holder 6): no-release-of-other-holder
        if self.current:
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
