"""A Lease as the protocol sees it. `wire.py` reads and writes its stored form."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import attrs

from aioleader._core.saved import NOTHING_SAVED, Saved, Section

Json = dict[str, Any]
TABLE_FORMAT = 1
"""The format in which this version writes the table that assigns shards to replicas, and the newest
format that it reads."""


@attrs.frozen
class Spec:
    """The fields of a Lease's spec. Times stay text, as we only compare them."""

    holder: str | None = None
    duration: int | None = None
    acquired: str | None = None
    renewed: str | None = None
    transitions: int = 0

    @property
    def released(self) -> bool:
        """Whether this spec is what client-go writes to release: an empty holder, duration 1."""
        return (
            # Safety rule (follower 4): missing-holder-is-no-release
            self.holder == ""
            # Safety rule (follower 4): release-has-duration-1
            and self.duration == 1
        )

    def is_same_write(self, other: "Spec") -> bool:
        """Whether the two are equal in all that says who holds the Lease, and for how long.

        `leaseTransitions` is ignored: no wait depends on it, and some Helm charts reset it.
        """
        mine = (self.holder, self.duration, self.acquired, self.renewed)
        # Rule (holder 3): edit-of-transitions-ends-no-term
        return mine == (other.holder, other.duration, other.acquired, other.renewed)


@attrs.frozen
class TermAnnotation:
    """The `aioleader/term` annotation, which each write of a term carries.

    If it is garbled or in a newer format, `term` is `None`. It still makes the Lease count as held.
    """

    term: str | None = None
    """The term's unique id."""
    write: int | None = None
    """The number of this write within the term."""
    duration: int | None = None
    holder: str | None = None
    address: str | None = None
    retry_ms: int | None = None
    """The holder's retry period in milliseconds. Followers work out from it how long they can trust
    the holder's address after each write."""


@attrs.frozen
class ProcessId:
    """What a follower needs to find proof that a holder's process has ended."""

    fingerprint: str
    """In a pod, the hash of the nonce in its termination log. Other backends differ."""
    pod: str | None = None


@attrs.frozen
class ProcessNote:
    """The `aioleader/process` annotation: which process made one particular write."""

    term: str
    renewed: str | None
    process: ProcessId


@attrs.frozen
class RankNote:
    """The `aioleader/rank` annotation: the rank of one term's holder."""

    term: str
    rank: int


@attrs.frozen
class Invitation:
    """The `aioleader/invitation` annotation: the holder of `term` resigns if someone accepts."""

    term: str
    transitions: int
    """The Lease's `leaseTransitions`. It ties the invitation to the release that ends the term,
    which no longer names the term. The next acquisition raises it."""
    to: str | None = None
    """An identity or a pod's name. `None` invites anyone."""
    accepted_by: str | None = None


@attrs.frozen
class ShardSet:
    """A subset of the shards 0 to `count - 1`. Shard N is in it if bit N of `mask` is set."""

    count: int
    mask: int = 0


@attrs.frozen
class FailingUnits:
    """On how many of a replica's keys or shards a job is failing, and the first few of those."""

    count: int
    first: tuple[int | str, ...]


@attrs.frozen
class SeatNote:
    """The `aioleader/seat` annotation: the shards that a replica reserves for itself.

    It is in the replica's own Lease, its *seat*, and is valid for one particular write of that
    Lease.
    """

    term: str
    renewed: str | None
    written_on: int
    """The Lease's version on which the write with this annotation was conditional."""
    shards: ShardSet
    table_format: int = TABLE_FORMAT
    """The newest format of the table of shard assignments that this replica can read."""
    seen_pause: int | None = None
    """The id of the last pause or resume of a schedule that the replica has seen, or 0. It is
    `None` for an older aioleader (commit 1837843), which runs no schedules on shards."""
    failing: FailingUnits | None = None


@attrs.frozen
class Record:
    """One version of a Lease. As the argument of a write, `uid` and `version` are its condition.

    `Record()` stands for a Lease that is yet to be created.
    """

    spec: Spec = Spec()
    term_annotation: TermAnnotation | None = None
    resign: str | None = None
    """The id of the term that an operator asks to end."""
    uid: str = ""
    version: int = 0
    saved: Mapping[Section, Saved] = attrs.field(default=NOTHING_SAVED, hash=False)
    process_note: ProcessNote | None = None
    rank_note: RankNote | None = None
    invitation: Invitation | None = None
    seat_note: SeatNote | None = None
    table: str | None = None
    """The table that assigns shards to replicas, as text. `shards/table.py` reads it."""
    requests: str | None = None
    """Operators' triggers, pauses, resumes and cancels of schedules, as text.
    `schedules/requests.py` reads them."""
    owner_token: int | None = None
    """In a shard's checkpoint Lease, the token of the last owner that used it."""
    source: Mapping[str, Any] = attrs.field(factory=dict, eq=False, repr=False)
    """The Lease's JSON as it was read. A write keeps every field that aioleader does not manage."""

    @property
    def is_held(self) -> bool:
        return (
            bool(self.spec.holder)
            # Safety rule (follower 3): annotation-alone-holds-lease
            or self.term_annotation is not None
        )

    @property
    def is_release(self) -> bool:
        return (
            self.spec.released
            # Safety rule (follower 4): release-has-no-annotation
            and self.term_annotation is None
        )

    @property
    def holders_annotation(self) -> TermAnnotation | None:
        """The term annotation, if it names the current holder.

        A client-go replica that takes over leaves the previous holder's annotation in the Lease.
        """
        claim, holder = self.term_annotation, self.spec.holder
        return claim if claim and holder and claim.holder == holder else None

    @property
    def term(self) -> str | None:
        """The id of the holder's term."""
        return claim.term if (claim := self.holders_annotation) else None

    @property
    def address(self) -> str | None:
        return claim.address if (claim := self.holders_annotation) else None

    @property
    def holders_process(self) -> ProcessId | None:
        """The process that made this very write, if it published that.

        Later holders carry the process annotation along, perhaps under the same identity. So it
        counts only if it repeats this write's term and `renewTime`.
        """
        note = self.process_note
        # Safety rule (proof 4): no-proof-for-go-holder-of-same-name
        # Safety rule (proof 4): no-proof-for-later-term-of-same-name
        is_current = note and (note.term, note.renewed) == (self.term, self.spec.renewed)
        return note.process if note and is_current else None

    @property
    def holders_rank(self) -> int | None:
        note = self.rank_note
        return note.rank if note and note.term == self.term else None

    @property
    def current_invitation(self) -> Invitation | None:
        """The invitation to a successor, if it is for this term or for the one just released."""
        invitation = self.invitation
        if (
            invitation is None
            # Rule (choice 3): new-transition-ends-invitation
            or invitation.transitions != self.spec.transitions
        ):
            return None
        return invitation if self.is_release or invitation.term == self.term else None

    @property
    def current_seat_note(self) -> SeatNote | None:
        """The annotation with the shards that the holder reserves, if this very write made it.

        One from an earlier write may leave out shards that the holder has reserved since.
        """
        note = self.seat_note
        is_current = note and (note.term, note.renewed) == (self.term, self.spec.renewed)
        # Safety rule (shard 2): claims-count-only-in-own-write
        return note if is_current else None

    def longest_duration(self, unknown: int) -> int:
        """The longer of the durations in the spec and in the term annotation.

        `unknown` stands in for a duration that is missing or cannot be read.
        """
        # Safety rule (follower 3): duration-in-annotation-counts
        if self.term_annotation is None:
            return self.spec.duration or unknown
        # Safety rule (follower 3): duration-in-spec-counts
        return max(self.spec.duration or 0, self.term_annotation.duration or unknown)


def format_time(wall: float) -> str:
    """Format `wall` as a Kubernetes MicroTime, which must have exactly six fraction digits."""
    return datetime.fromtimestamp(wall, UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def parse_time(text: str | None) -> float | None:
    """A Lease's timestamp in seconds since the epoch, or `None` if it is missing or garbled."""
    with suppress(ValueError):
        return datetime.fromisoformat(text or "").timestamp()
    return None
