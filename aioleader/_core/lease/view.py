"""What one candidate has seen of the Lease, and how long that obliges it to wait.

These are the follower's rules 2 to 4 in docs/protocol.md, and proof 4. Every wait counts from this
process's own sight of a change, so no decision compares two machines' clocks.
"""

from math import inf

import attrs

from aioleader._core.lease.renewals import Renewals
from aioleader._core.record import ProcessId, Record
from aioleader._core.timing import INT32_MAX

REMEMBERED = 32
"""How many past terms, and how many dead processes, a candidate keeps in mind."""


class Waits:
    """The times until which some holder may still be working. Each ends in its own way."""

    def __init__(self) -> None:
        self._for_claims: dict[ProcessId | None, float] = {}
        """By the process that was seen holding the Lease; `None` for all that named none. A release
        ends them all, since whoever released had waited them out. Proof of death ends only that
        process's: a hand may have put its claim back over that of a holder that still works."""
        self.dead: list[ProcessId] = []
        """Kept, since a write that a process sent before it died may be seen after the proof."""
        self.for_reset = -inf
        """For a holder whose claim was wiped out. No release ends it: a newcomer that never saw
        the claim may take the Lease and release it while the wiped holder still works."""
        self.for_edit = -inf
        """For a duration that a hand made longer. No holder works on the strength of that, so it
        counts only while it stands in the Lease. Else a typing error could cost years."""

    @property
    def end(self) -> float:
        # Safety rule (proof 4): proof-ends-wait-for-that-process-only
        claims = (end for process, end in self._for_claims.items() if process not in self.dead)
        return max(self.for_reset, self.for_edit, *claims)

    def awaited(self, now: float) -> list[ProcessId]:
        """The processes whose waits run or ran until their death, the latest first."""
        running = {each: end for each, end in self._for_claims.items() if each and end > now}
        return sorted(running, key=running.__getitem__, reverse=True)

    def add_for_claim(self, process: ProcessId | None, now: float, duration: int) -> None:
        """Follower 3: a wait never shrinks, not even for a later claim with a shorter duration."""
        # Safety rule (follower 3): wait-never-shrinks
        running = {each: end for each, end in self._for_claims.items() if end > now}
        # Safety rule (follower 5): no-takeover-before-expiry
        # Rule (follower 5): takeover-at-expiry
        running[process] = max(running.get(process, -inf), now + duration)
        # Safety rule (proof 4): proof-keeps-wait-for-earlier-holder
        self._for_claims = running

    def add_for_reset(self, now: float, duration: int) -> None:
        self.for_reset = max(
            self.for_reset,
            now + duration,
            # Safety rule (follower 3): reset-keeps-earlier-waits
            *self._for_claims.values(),
        )

    def end_by_release(self) -> None:
        # Safety rule (follower 4): release-keeps-wait-after-reset
        self._for_claims = {}


@attrs.frozen
class Observation:
    """What changed when the candidate saw `record`. `None` is no Lease."""

    record: Record | None
    before: Record | None
    replaced: bool
    """Whether the Lease seen before is gone: deleted, made anew, or undone by an etcd restore."""


class View:
    def __init__(self, own_duration: int) -> None:
        self.record: Record | None = None
        self.observations = 0
        """How often `see` was called. With 0, `record` is unknown and not absent."""
        self.first_seen_at = inf
        self.changed_at = -inf
        self.duration = own_duration
        """The last holder's duration, or our own where we never saw a holder. A record that was
        wiped no longer says how long its holder may work, so this remembers it."""
        self.version = 0
        """Of the last sighting that had one, a deletion included."""
        self.renewals = Renewals()
        self._own_duration = own_duration
        self._waits = Waits()
        self._past_terms: list[str] = []

    @property
    def free_at(self) -> float:
        """From when on no holder that this candidate saw can still be working."""
        return self._waits.end if self.observations else inf

    @property
    def reset_ends_at(self) -> float:
        return self._waits.for_reset

    @property
    def edit_ends_at(self) -> float:
        return self._waits.for_edit

    @property
    def silent_at(self) -> float:
        """Half a duration without a renewal: the holder is gone, or the watch is. A read tells."""
        return self.changed_at + self.duration / 2

    def on_missed_reset(self, now: float, duration: int = 0) -> None:
        """Follower 3: a claim was wiped out, though no sighting showed that by itself."""
        self._waits.add_for_reset(now, max(self.duration, duration))

    def on_death(self, process: ProcessId) -> None:
        if process not in self._waits.dead:
            # Rule (proof 4): several-deaths-are-remembered
            # Safety rule (proof 4): proof-keeps-wait-after-reset
            self._waits.dead.append(process)
            del self._waits.dead[:-REMEMBERED]
        if self.record and self.record.holders_process == process:
            self.renewals.on_death()

    def awaited_processes(self, now: float) -> list[ProcessId]:
        """Those whose death would end a wait, the latest first."""
        return [each for each in self._waits.awaited(now) if each not in self._waits.dead]

    def holder_has_died(self, now: float) -> bool:
        """Whether there is proof of that, and the holder would otherwise still be waited for."""
        process = self.record.holders_process if self.record else None
        return process in self._waits.dead and process in self._waits.awaited(now)

    def is_newer(self, version: int, asked_after: int | None = None) -> bool:
        """Follower 2: only a higher version counts, or a read sent after the last sighting.

        Such a read wins even with a lower version, which is how a restored etcd shows.
        `asked_after` is what `sightings` was when the read was sent.
        """
        # Safety rule (follower 2): older-version-is-ignored
        return version > self.version or asked_after == self.observations

    def see(self, record: Record | None, version: int, now: float) -> Observation:
        last, self.record = self.record, record
        self.observations += 1
        self.renewals.see(record, now)
        self.first_seen_at = min(self.first_seen_at, now)
        went_back = 0 < version < self.version
        self.version = version or self.version  # A read that finds nothing has no version.
        replaced = last is not None and (
            record is None
            # Safety rule (follower 3): new-uid-starts-wait
            or record.uid != last.uid
            # Safety rule (follower 3): lower-version-starts-wait
            or record.version < last.version
        )
        if record != last:
            self.changed_at = now
        if replaced:
            self._waits.for_edit = -inf
        # Follower 3. A deletion may be the first sight, and a restore may follow a deletion.
        # Safety rule (follower 3): deletion-starts-wait
        if (
            replaced
            # Safety rule (follower 3): deletion-as-first-sight-starts-wait
            or (record is None and version)
            # Safety rule (follower 3): lower-version-after-deletion-starts-wait
            or (last is None and went_back)
        ):
            # Safety rule (follower 3): wait-after-reset-uses-duration-of-holder
            self._waits.add_for_reset(now, self.duration)
        if record is not None:
            self._wait_as_needed(record, None if replaced else last, now)
        return Observation(record, last, replaced)

    def _wait_as_needed(self, record: Record, last: Record | None, now: float) -> None:
        """`last` is the sighting before `record`, if that was of the same Lease."""
        # Safety rule (follower 3): each-change-restarts-wait
        if last and _claim_in(record) == _claim_in(last):
            return  # Only other metadata changed.
        # Rule (follower 3): undone-edit-ends-its-wait
        self._waits.for_edit = -inf
        if last and self._is_put_back(record, last):
            self._waits.add_for_reset(now, self.duration)
        if record.term and record.term not in self._past_terms:
            self._past_terms.append(record.term)
            del self._past_terms[:-REMEMBERED]
        if record.is_release:  # Follower 4.
            self._waits.end_by_release()
        elif last and self._wipes(record, last):  # Follower 3, as is the branch below.
            # Safety rule (follower 3): reset-keeps-known-duration
            self._waits.add_for_reset(now, self.duration)
        elif (
            # Safety rule (follower 3): first-sight-starts-wait
            record.is_held
            # Safety rule (follower 3): change-to-empty-lease-starts-wait
            or (last and not record.spec.is_same_write(last.spec))
        ):
            # One that changed but is not held may be a claim that we missed, emptied by a hand.
            self._wait_for_holder(record, last, now)

    def _wait_for_holder(self, record: Record, last: Record | None, now: float) -> None:
        # Safety rule (follower 3): wait-uses-duration-of-holder
        duration = record.longest_duration(unknown=self.duration)
        credible = self._credible_duration(record, last)
        if duration > credible:
            self._waits.for_edit = now + duration
        self.duration = min(duration, credible)
        self._waits.add_for_claim(record.holders_process, now, self.duration)

    def _credible_duration(self, record: Record, last: Record | None) -> int:
        """The longest that a holder can be working on `record`. Anything beyond is a hand's."""
        usual = max(self.duration, self._own_duration)
        if (
            last
            # Safety rule (follower 3): holder-may-lengthen-duration
            and not _is_new_write(record, last)
        ):
            return usual
        claim, note = record.holders_annotation, record.process_note
        # Safety rule (proof 4): go-holder-of-same-name-may-lengthen-duration
        if note and note.term == record.term and not record.holders_process:
            return INT32_MAX  # A Go replica under the same identity wrote since that annotation.
        # Rule (follower 3): annotation-exposes-edited-duration
        if claim and claim.duration and not (last and last.term_annotation == claim):
            # Safety rule (follower 3): longer-duration-in-annotation-is-believed
            return max(usual, claim.duration)  # We missed the write, but its annotation tells.
        return INT32_MAX

    def _is_put_back(self, record: Record, last: Record) -> bool:
        """Proof 4: whether `record` is an old term's, put back by a hand over a later claim.

        A newcomer could prove that term's process dead, take over and release, while the holder
        of the later claim still works.
        """
        if not record.holders_process or record.spec.renewed == last.spec.renewed:
            return False
        if (
            record.term_annotation
            and last.term_annotation
            and record.term_annotation.term == last.term_annotation.term
        ):
            # A Go replica carries the annotation along, and under the same identity it keeps
            # `acquired` too. But only the term's own writes raise its number.
            # Safety rule (proof 4): returning-write-starts-wait
            return (record.term_annotation.write or 0) <= (last.term_annotation.write or 0)
        if record.spec.acquired == last.spec.acquired:
            return False
        return (
            # Safety rule (proof 4): returning-term-starts-wait
            record.term in self._past_terms
            # Safety rule (proof 4): fewer-transitions-start-wait
            or record.spec.transitions < last.spec.transitions
        )

    def _wipes(self, record: Record, last: Record) -> bool:
        """Whether `record` tells a newcomer to wait less than `last` did, and is no new term."""
        term = record.term_annotation and record.term_annotation.term
        if term and term != (last.term_annotation and last.term_annotation.term):
            return False
        # Safety rule (follower 3): shortened-duration-starts-wait
        return _stated_wait(record) < min(_stated_wait(last), self.duration)


def _claim_in(record: Record) -> object:
    return record.spec, record.term_annotation, record.holders_process


def _stated_wait(record: Record) -> int:
    # Safety rule (follower 3): emptied-holder-starts-wait
    return record.longest_duration(unknown=0) if record.is_held else 0


def _is_new_write(record: Record, last: Record) -> bool:
    """Whether a holder wrote between the two. Each of its writes has a new time or number."""
    claim, old = record.term_annotation, last.term_annotation
    numbered = (
        claim and claim.term and (not old or (claim.term, claim.write) != (old.term, old.write))
    )
    return bool(numbered) or record.spec.renewed != last.spec.renewed
