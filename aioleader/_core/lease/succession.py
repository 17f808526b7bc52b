"""A follower's side of choosing the leader.

When the Lease becomes free, each follower waits for a delay that grows with its rank, so the
preferred one writes first. A follower may also ask the holder to resign: to accept an invitation,
or to preempt a holder of a worse rank. All of this only delays an acquisition or asks for a
resignation, so a mistake here cannot cause two leaders.

These are the rules 'choice 1' to 'choice 3', 'choice 5' and 'choice 6' in docs/protocol.md.
"""

from math import inf

import attrs

from aioleader._core.lease.takeover import Takeover
from aioleader._core.lease.view import Observation, View
from aioleader._core.preference import Preference, is_named
from aioleader._core.record import Invitation, Record
from aioleader._core.timing import Timing

LAST_RANK = 8
"""Every rank above this one waits for a free Lease only as long as this rank does. So a free Lease
is taken within a retry period."""
HEAD_START = 2
"""Once a follower has accepted the leader's invitation to succeed it, every other follower waits
for the free Lease as if its rank were this much worse."""
FAILED_CHECKS_TO_STEP_DOWN = 3


class Succession:
    def __init__(
        self, view: View, takeover: Takeover, timing: Timing, identity: str, preference: Preference
    ) -> None:
        self.terminating = False
        """Whether this replica's pod is being deleted."""
        self.has_withdrawn = False
        """Once set, this replica is never eligible again, whatever its check says."""
        self.freed_at = -inf
        """When we last saw something that may have made the Lease free, such as a release."""
        self._view, self._takeover, self._step = view, takeover, timing.rank_step
        self._identity, self._preference = identity, preference
        self._longest_handover = timing.shutdown_grace + timing.lease_duration
        self._own_acceptance: Invitation | None = None
        # An invitation from an earlier term, which the current holder left in the Lease.
        self._stale: Invitation | None = None
        self._eligible_since = inf if preference.has_check else -inf
        self._failed_checks = 0  # How often in a row the `eligible` check has said no.
        self._term_seen_at = self._invitation_seen_at = self._asked_at = -inf

    @property
    def eligible(self) -> bool:
        return self._eligible_since < inf and not self.has_withdrawn

    @property
    def vacant_at(self) -> float:
        """When the Lease became free, or will if the holder stops renewing."""
        return max(self._view.free_at, self.freed_at)

    @property
    def must_step_down(self) -> bool:
        """A leader tolerates two failed `eligible` checks, as a handover costs time."""
        # Rule (choice 2): ineligible-leader-steps-down
        return self._failed_checks >= FAILED_CHECKS_TO_STEP_DOWN

    def on_checked(self, eligible: bool, now: float) -> None:
        self._eligible_since = min(self._eligible_since, now) if eligible else inf
        self._failed_checks = 0 if eligible else self._failed_checks + 1

    def see(self, observation: Observation, now: float) -> None:
        """Note when the Lease's holder, its term and its invitation to a successor last changed.

        Our delays before acquiring, preempting and accepting count from those times.
        """
        record, before = observation.record, observation.before
        if record and record.spec.holder:
            # A Go replica that takes over leaves the last term's invitation in the Lease. Remember
            # that it is stale. If `leaseTransitions` was not raised, it would otherwise look
            # current again when the Go replica releases.
            self._stale = None if record.current_invitation else record.invitation
        if record is None or before is None:
            if record or before or self._view.observations == 1:
                self.freed_at = self._term_seen_at = self._invitation_seen_at = now
            return
        if record.spec.renewed != before.spec.renewed or record.is_held != before.is_held:
            self.freed_at = now
        if record.term != before.term:
            self._term_seen_at = now
        if record.invitation != before.invitation:
            self._invitation_seen_at = now

    def acquire_at(self, *, shows_own_write: bool) -> float:
        """The earliest time at which our rank and eligibility let us acquire.

        There is no delay if the Lease still shows our own write, or if we are the invited
        successor. If another replica is the successor, we wait a little longer than our rank alone
        requires.
        """
        # Rule (choice 2): ineligible-candidate-does-not-acquire
        if not self.eligible:
            return inf
        if shows_own_write or (self._is_successor and not self.terminating):
            steps = 0
        else:
            steps = self._rank_steps + (HEAD_START if self._acceptance else 0)
        # Rule (choice 1): each-rank-waits-its-delay
        return self.vacant_at + steps * self._step + self._takeover.stagger if steps else -inf

    @property
    def _rank_steps(self) -> int:
        return LAST_RANK + 1 if self.terminating else min(self._preference.rank or 0, LAST_RANK)

    @property
    def _acceptance(self) -> Invitation | None:
        """The invitation to succeed the current or just-released holder, if someone accepted it."""
        invitation = self._view.record.current_invitation if self._view.record else None
        counts = invitation and invitation.accepted_by and invitation != self._stale
        return invitation if counts else None

    @property
    def _is_successor(self) -> bool:
        """Whether this very process accepted the holder's invitation to succeed it.

        Comparing identities would not do. Another process with the same identity would then skip
        its delay too, and could get the Lease first each time that we preempt.
        """
        return self._acceptance is not None and self._acceptance == self._own_acceptance

    def awaits_handover(self, now: float) -> bool:
        """Whether we agreed to succeed the holder, and can still expect it to release the Lease.

        There is a time limit, because a Go replica under the holder's identity would ignore us.
        """
        return now < self._asked_at + self._longest_handover and self._is_successor

    def could_follow(self, now: float) -> bool:
        """Whether there is a holder to ask to resign, and this candidate could take its place."""
        return self.eligible and not self.terminating and now < self._view.free_at

    def ask_at(self, now: float) -> float:
        """When to ask the holder to resign in this candidate's favour."""
        record = self._view.record
        if record is None or (record.invitation is None and self._preference.preempt_after is None):
            return inf
        # A holder without a term id is not an aioleader replica, and would ignore the request.
        if not record.term or record.resign == record.term or not self.could_follow(now):
            return inf
        due = min(self._accept_at(record), self._preempt_at(record))
        # Do not ask while we are backing off or waiting after a deletion or reset of the Lease. The
        # holder would stop, and we could not take over.
        due = max(due, self._takeover.resumes_at, self._view.reset_ends_at)
        # Pause before repeating a request to resign that met a conflict. A holder that saves often
        # would otherwise make us write as often as it does.
        return max(due, self._asked_at + self._step / 2)

    def _accept_at(self, record: Record) -> float:
        """When to accept the holder's invitation to succeed it, or `inf` if none is for us."""
        invitation = record.current_invitation
        if invitation is None:
            return inf
        if invitation.to is None:
            # Anyone is invited. Wait by rank, so that the best rank accepts first.
            return self._invitation_seen_at + self._rank_steps * self._step
        # Rule (choice 3): only-invitee-accepts
        return -inf if is_named(invitation.to, self._identity, self._preference.pod) else inf

    def _preempt_at(self, record: Record) -> float:
        """When to ask a holder of a worse rank to resign, or `inf` for never.

        `preempt_after` counts anew for each term, which limits how often the leader changes.
        """
        rank, after = self._preference.rank or 0, self._preference.preempt_after
        if after is None or rank >= (record.holders_rank or 0):
            return inf
        if (invitation := record.current_invitation) and invitation.to is not None:
            # Another replica is invited. Our request to resign would be mistaken for that replica's
            # acceptance.
            return inf
        # Rule (choice 5): preemption-waits
        return max(self._eligible_since, self._term_seen_at) + after + self._rank_steps * self._step

    def request(self, record: Record, now: float) -> Record:
        """Return `record` with a request that its holder resign, and an invitation that we accept.

        If the holder has invited a successor and we may accept that, its `to` is kept. Otherwise we
        invite ourselves. The invitation's last field names us as the one who accepted.
        """
        self._takeover.on_asked_to_follow()
        self._asked_at, term = now, record.term or ""
        invitation = record.current_invitation
        to = invitation.to if invitation and now >= self._accept_at(record) else self._identity
        self._own_acceptance = Invitation(term, record.spec.transitions, to, self._identity)
        return attrs.evolve(record, resign=term, invitation=self._own_acceptance)
