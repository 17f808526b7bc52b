"""A follower's side of choosing the leader: its turn at a vacancy, and when it asks the holder to
make way (choices 1 to 3, 5 and 6).

All of this only delays an acquisition, or asks for a resignation. So none of it bears on safety.
"""

from math import inf

import attrs

from aioleader._core.lease.takeover import Takeover
from aioleader._core.lease.view import Observation, View
from aioleader._core.preference import Preference, is_named
from aioleader._core.record import Invitation, Record
from aioleader._core.timing import Timing

LAST_RANK = 8
"""Higher ranks wait no longer than this one, so that no vacancy lasts beyond a retry period."""
HEAD_START = 2
"""In steps of rank: how much longer the others wait, once an invitation has been accepted."""
NOES_TO_STEP_DOWN = 3


class Succession:
    def __init__(
        self, view: View, takeover: Takeover, timing: Timing, identity: str, preference: Preference
    ) -> None:
        self.terminating = False
        self._view, self._takeover, self._step = view, takeover, timing.rank_step
        self._identity, self._preference = identity, preference
        self._longest_handover = timing.shutdown_grace + timing.lease_duration
        self._own_acceptance: Invitation | None = None
        self._outlived: Invitation | None = None  # Seen under a later holder than its own.
        self._eligible_since = inf if preference.has_check else -inf
        self._noes = 0  # In a row.
        self._freed_at = -inf  # The last news that may have made the Lease free.
        self._term_seen_at = self._invitation_seen_at = self._asked_at = -inf

    @property
    def eligible(self) -> bool:
        return self._eligible_since < inf

    @property
    def vacant_at(self) -> float:
        return max(self._view.free_at, self._freed_at)

    @property
    def must_step_down(self) -> bool:
        """Choice 2: one no may be a blip, and a change of leader is not free."""
        # Rule (choice 2): ineligible-leader-steps-down
        return self._noes >= NOES_TO_STEP_DOWN

    def on_checked(self, eligible: bool, now: float) -> None:
        self._eligible_since = min(self._eligible_since, now) if eligible else inf
        self._noes = 0 if eligible else self._noes + 1

    def on_freed(self, now: float) -> None:
        self._freed_at = now

    def see(self, sighting: Observation, now: float) -> None:
        record, before = sighting.record, sighting.before
        if record and record.spec.holder:
            # A Go replica carries an invitation along. If `leaseTransitions` is reset or not
            # raised, it would pass for one of the release that ends the Go replica's own term.
            self._outlived = None if record.current_invitation else record.invitation
        if record is None or before is None:
            if record or before or self._view.observations == 1:
                self._freed_at = self._term_seen_at = self._invitation_seen_at = now
            return
        if record.spec.renewed != before.spec.renewed or record.is_held != before.is_held:
            self._freed_at = now
        if record.term != before.term:
            self._term_seen_at = now
        if record.invitation != before.invitation:
            self._invitation_seen_at = now

    def turn_at(self, *, own_claim_stands: bool) -> float:
        """Choices 1 to 3: when to try for a vacancy at the earliest."""
        # Rule (choice 2): ineligible-candidate-does-not-acquire
        if not self.eligible:
            return inf
        steps = 0 if own_claim_stands else self._steps_to_wait()
        # Rule (choice 1): each-rank-waits-its-turn
        return self.vacant_at + steps * self._step + self._takeover.stagger if steps else -inf

    @property
    def _rank_steps(self) -> int:
        return LAST_RANK + 1 if self.terminating else min(self._preference.rank or 0, LAST_RANK)

    @property
    def _acceptance(self) -> Invitation | None:
        """That of the present term, or of the one that was just released."""
        invitation = self._view.record.current_invitation if self._view.record else None
        counts = invitation and invitation.accepted_by and invitation != self._outlived
        return invitation if counts else None

    @property
    def _is_successor(self) -> bool:
        """Its identity would not tell. A namesake could get in first at every preemption."""
        return self._acceptance is not None and self._acceptance == self._own_acceptance

    def _steps_to_wait(self) -> int:
        if self._acceptance is None:
            return self._rank_steps
        return 0 if self._is_successor and not self.terminating else self._rank_steps + HEAD_START

    def awaits_handover(self, now: float) -> bool:
        """Whether the holder is making way for this candidate. A Go namesake never does."""
        return now < self._asked_at + self._longest_handover and self._is_successor

    def could_follow(self, now: float) -> bool:
        """Whether there is a holder to ask, and this candidate would take its place."""
        return self.eligible and not self.terminating and now < self._view.free_at

    def ask_at(self, now: float) -> float:
        """When to ask the holder to resign in this candidate's favour."""
        record = self._view.record
        if record is None or (record.invitation is None and self._preference.preempt_after is None):
            return inf
        # Only aioleader holders have a term, and only they can be asked.
        if not record.term or record.resign == record.term or not self.could_follow(now):
            return inf
        due = min(self._accept_at(record), self._preempt_at(record))
        # Nobody is to stop for a candidate that could not follow at once.
        due = max(due, self._takeover.resumes_at, self._view.reset_ends_at)
        # A request that met a conflict is made again, but not at the pace of the holder's saves.
        return max(due, self._asked_at + self._step / 2)

    def _accept_at(self, record: Record) -> float:
        invitation = record.current_invitation
        if invitation is None:
            return inf
        if invitation.to is None:  # Choice 6. Of all who are invited, the best rank comes first.
            return self._invitation_seen_at + self._rank_steps * self._step
        # Rule (choice 3): only-invitee-accepts
        return -inf if is_named(invitation.to, self._identity, self._preference.pod) else inf

    def _preempt_at(self, record: Record) -> float:
        """Choice 5. Counting from the term's start allows one preemption in each such time."""
        rank, after = self._preference.rank or 0, self._preference.preempt_after
        if after is None or rank >= (record.holders_rank or 0):
            return inf
        if (invitation := record.current_invitation) and invitation.to is not None:
            return inf  # Whoever invited would take this request for the invitee's acceptance.
        # Rule (choice 5): preemption-waits
        return max(self._eligible_since, self._term_seen_at) + after + self._rank_steps * self._step

    def request(self, record: Record, now: float) -> Record:
        """Choice 3: the usual request to resign, and who is to follow."""
        self._takeover.on_asked_to_follow()
        self._asked_at, term = now, record.term or ""
        invitation = record.current_invitation
        to = invitation.to if invitation and now >= self._accept_at(record) else self._identity
        self._own_acceptance = Invitation(term, record.spec.transitions, to, self._identity)
        return attrs.evolve(record, resign=term, invitation=self._own_acceptance)
