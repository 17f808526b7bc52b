"""The truth about one claim to the Lease, and what each process can know of it."""

from enum import Enum, auto

import attrs

from tests.simulation.store import commit_of


@attrs.define(eq=False)
class Tenure:
    """One term of a replica, or one unbroken run of writes by a Go replica."""

    owner: object
    term: str | None  # A Go replica has none.
    first: float  # When its first and its latest write were committed.
    last: float
    token: int | None = None
    expiry: float = 0.0
    # What others did to its claim.
    displaced: bool = False  # The spec was changed in any way, or the Lease deleted.
    blanked: bool = False  # The spec alone no longer tells anyone to wait for it.
    wiped: bool = False  # Nor does the annotation.
    undone: bool = False  # A restore took back one of its writes.
    overrun_blindly: bool = False  # By a write that was meant for the version before a restore.
    released_by: object = None  # Who made the Lease look released in its stead.

    def is_covered_by(self, record, *, annotation=True):
        """Whether `record` makes a candidate that knows nothing else wait long enough."""
        if record is None:
            return False
        claim = record.claim if annotation else None
        duration = max(record.spec.duration or 0, (claim and claim.duration) or 0)
        return bool(record.spec.holder or claim) and duration >= self.owner.timing.lease_duration


class Knows(Enum):
    CLAIM = auto()  # It saw the claim, and nothing since that ends it.
    SUCCESSOR = auto()  # Next it saw a release or another claim, as after an orderly end.
    WIPING = auto()  # Next it saw the claim wiped out.


class Witness:
    """What one process was shown, in the order that the follower's rule 2 gives it."""

    def __init__(self, process, judge):
        self.sightings = 0
        self.knows = {}
        self._process, self._judge = process, judge
        self._record, self._version = None, 0
        self._written_by_then = {}  # Each tenure's latest write when it was last judged.

    def show(self, record, version, asked_after):
        """Say whether this is news."""
        if version <= self._version and asked_after != self.sightings:
            return False
        last, self._record = self._record, record
        self.sightings += 1
        self._version = version or self._version
        tenure = record and commit_of(record).tenure
        if not tenure or tenure.owner is not self._process:
            self._learn(last, record, tenure)
        return True

    def _learn(self, last, record, tenure):
        gone = not record or (last and (record.uid != last.uid or record.version < last.version))
        annotated = record and record.claim and self._judge.terms.get(record.claim.term)
        for known, state in self.knows.items():
            # A Go holder can write again after a wiping, which is then old news.
            came_back = state is Knows.WIPING and known.last > self._written_by_then[known]
            if state is not Knows.CLAIM and not came_back:
                continue
            self._written_by_then[known] = known.last
            if gone:
                self.knows[known] = Knows.WIPING
            elif known is not tenure and not known.is_covered_by(record):
                orderly = tenure or annotated or (looks_released(record) and not record.claim)
                self.knows[known] = Knows.SUCCESSOR if orderly else Knows.WIPING
        for shown in (tenure, annotated):
            if shown:
                self.knows[shown] = Knows.CLAIM


def looks_released(record):
    return record is not None and record.spec.holder == "" and record.spec.duration == 1
