"""Each term as it really was, and what each process can know of it."""

from enum import Enum, auto

import attrs

from tests.simulation.store import commit_of

ROUNDING = 1e-6


@attrs.define(eq=False)
class TrueTerm:
    """One term of a replica, or one unbroken run of writes by a Go replica."""

    owner: object
    term: str | None  # A Go replica has none.
    first: float  # When its first and its latest write were committed.
    last: float
    last_sent: float = 0.0  # When that latest write was first sent.
    token: int | None = None
    expiry: float = 0.0
    unseen_at_start: frozenset = frozenset()  # Earlier terms that its owner had not been shown.
    # What others did to the Lease during this term.
    displaced: bool = False  # The spec was changed in any way, or the Lease deleted.
    blanked: bool = False  # The spec alone no longer makes anyone wait for this term.
    erased: bool = False  # Neither the spec nor the annotation makes anyone wait for it.
    undone: bool = False  # A restore took back one of its writes.
    rewound: bool = False  # An outside edit put one of its writes back over a later one.
    copy_taken_by_go: bool = False  # A Go replica took over from such an old write.
    # A write that was meant for a version from before an etcd restore replaced it.
    overrun_blindly: bool = False
    released_by: object = None  # Who else made the Lease look released.

    def is_covered_by(self, record, *, annotation=True):
        """Whether `record` makes a candidate that knows nothing else wait long enough."""
        if record is None:
            return False
        claim = record.term_annotation if annotation else None
        duration = max(record.spec.duration or 0, (claim and claim.duration) or 0)
        return bool(record.spec.holder or claim) and duration >= self.owner.timing.lease_duration


class Knows(Enum):
    CLAIM = auto()  # The process saw the term, and nothing since that ends it.
    SUCCESSOR = auto()  # Next it saw a release or another term, as after an orderly end.
    RESET = auto()  # Next it saw an edit erase the term.


class Knowledge:
    """What one process was shown, in the order that the follower's rule 2 gives it."""

    def __init__(self, process, world):
        self.observations = 0
        self.knows = {}
        # The Go terms whose duration looks to this process like an outside edit.
        self.doubted = set()
        self.record = None
        self.saw_restore_at = -1.0  # When it last saw a version go back.
        self._process, self._world, self._judge = process, world, world.judge
        self._version = 0
        self._seen_holding = set()
        self._written_by_then = {}  # Each term's latest write when it was last judged.
        # The least that it has to wait, after what it saw. A release ends only the first, which is
        # by the process that wrote, or `None` for an outside edit.
        self._claimed_until, self._reset_until = {}, 0.0
        self._shortest = process.timing.lease_duration  # Of all the durations that it knows.
        self._last_holders = 0  # That holder's duration, until edits have blurred it.

    @property
    def awaited(self):
        """The processes that it has to wait for unless they are dead; `None` stands for an outside
        edit."""
        now = self._world.now + ROUNDING
        claims = [writer for writer, end in self._claimed_until.items() if now < end]
        return claims + [None] * (now < self._reset_until)

    @property
    def has_reason_to_wait(self):
        return not all(each and each.process_id and not each.alive for each in self.awaited)

    def show(self, record, version, asked_after):
        """Show the process a record. Return whether that is newer than what it knew."""
        if version <= self._version and asked_after != self.observations:
            return False
        last, self.record = self.record, record
        self.observations += 1
        self._note_reasons_to_wait(last, record, version)
        if 0 < version < self._version:
            self.saw_restore_at = self._world.now
        self._version = version or self._version
        true_term = record and commit_of(record).true_term
        if not true_term or true_term.owner is not self._process:
            self._learn(last, record, true_term)
        if true_term and not true_term.term:
            self._note_doubt(last, record, true_term)
        if record and record.term_annotation:
            self._seen_holding.add(true_term)
        return True

    def _note_doubt(self, last, record, true_term):
        claim, note = record.holders_annotation, record.process_note
        is_longer = claim and claim.duration < record.spec.duration
        can_tell = note and note.term == record.term
        if last and last.term_annotation == record.term_annotation:
            if last.spec.renewed != record.spec.renewed:
                self.doubted.discard(true_term)
        elif is_longer and not can_tell and true_term not in self._seen_holding:
            self.doubted.add(true_term)

    def _note_reasons_to_wait(self, last, record, version):
        now, true_term = self._world.now, record and commit_of(record).true_term
        deleted = not record and (last or version)
        if deleted or 0 < version < self._version or (last and last.uid != record.uid):
            end = now + max(self._shortest, self._last_holders)
            self._reset_until = max(self._reset_until, *self._claimed_until.values(), end)
            last = None
        if not record:
            return
        if looks_released(record) and not record.term_annotation:
            self._claimed_until = {}
            return
        stated = [record.spec.duration, record.term_annotation and record.term_annotation.duration]
        self._shortest = min(filter(None, [self._shortest, *stated]))
        if true_term:
            self._last_holders = true_term.owner.timing.lease_duration
        elif not (
            last
            and commit_of(last).true_term
            and record.term_annotation in (last.term_annotation, None)
        ):
            self._last_holders = 0
        if true_term and true_term.owner is self._process:
            self._claimed_until, self._reset_until = {}, 0.0
        elif not last or write_key(record) != write_key(last):
            duration = (
                true_term.owner.timing.lease_duration if true_term else last and self._shortest
            )
            writer = self._judge.stamped_by.get(record.spec.renewed)
            end = max(self._claimed_until.get(writer, 0.0), now + (duration or 0))
            self._claimed_until[writer] = end

    def _learn(self, last, record, true_term):
        gone = not record or (last and (record.uid != last.uid or record.version < last.version))
        annotated = (
            record and record.term_annotation and self._judge.terms.get(record.term_annotation.term)
        )
        # A proof of this holder's death would end the wait, so its record protects no other
        # process's term.
        writer = record and self._judge.stamped_by.get(record.spec.renewed)
        provable = writer and writer.process_id and record.spec.holder and annotated
        put_back = provable and last and self._is_plainly_put_back(last, record, annotated)
        for known, state in self.knows.items():
            # A Go holder can write again after a reset, which then no longer counts.
            came_back = state is Knows.RESET and known.last > self._written_by_then[known]
            if state is not Knows.CLAIM and not came_back:
                continue
            self._written_by_then[known] = known.last
            if gone or (put_back and known is commit_of(last).true_term):
                self.knows[known] = Knows.RESET
            elif known is not true_term and (
                not known.is_covered_by(record) or (provable and writer is not known.owner)
            ):
                orderly = (
                    true_term
                    or annotated
                    or (looks_released(record) and not record.term_annotation)
                )
                self.knows[known] = Knows.SUCCESSOR if orderly else Knows.RESET
        for shown in (true_term, annotated):
            if shown:
                self.knows[shown] = Knows.CLAIM

    def _is_plainly_put_back(self, last, record, true_term):
        """Whether `record` is of a term before that of `last`, and this process can see that."""
        later = commit_of(last).true_term
        if not later or later.first <= true_term.first or later.owner is true_term.owner:
            return False
        carried = last.term_annotation and last.term_annotation.term == true_term.term
        seen = true_term in self._seen_holding
        return seen or carried or record.spec.transitions < last.spec.transitions


def write_key(record):
    """Return what distinguishes one write from another. The count of transitions makes nobody
    wait."""
    spec = record.spec
    return record.uid, spec.holder, spec.duration, spec.acquired, spec.renewed


def looks_released(record):
    return record is not None and record.spec.holder == "" and record.spec.duration == 1
