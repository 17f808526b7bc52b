"""When a follower tries to take the Lease (follower 5, and holder 7 and 8).

No try comes before `View.free_at`, except over this candidate's own idle claim. All else here only
delays a try further, so that another candidate gets a turn.
"""

from math import inf, sqrt

from aioleader._core.errors import LossReason
from aioleader._core.lease.view import Observation, View
from aioleader._core.timing import Timing, backoff

FIRST_STAGGER, LONGEST_STAGGER = 0.004, 0.25
GOLDEN_RATIO = 0.618
"""Steps of this size, taken modulo 1, spread evenly and never repeat. The core has no source of
chance, so this gives a candidate a different place in the crowd at each race."""


class Takeover:
    def __init__(self, view: View, timing: Timing, jitter: float) -> None:
        self.stand_back_until = -inf
        """After a resignation, so that we do not take back what we gave up. It ends as soon as
        someone else leads, which is all that it is for."""
        self.by_proof = False
        """Whether the latest try rested on proof of the holder's death. It is only reported."""
        self._view = view
        self._period = timing.stand_back
        # Choice 3: by then a successor that accepted has gone, and every rank has had its turn.
        self._successors_time = min(2 * timing.retry_period, timing.stand_back)
        self._jitter = jitter
        # Choice 1: any longer, and it would let the next rank in first.
        self._longest_stagger = min(LONGEST_STAGGER, timing.rank_step / 2)
        self._rest_until = -inf  # After a failed job, a wrong clock, or a link that is too slow.
        self._failed_terms = 0  # Terms in a row that a job's failure ended.
        self._late_starts = 0  # Acquisitions in a row that were confirmed too late to use.
        self._races_lost = 0  # For a released Lease, since this candidate last led.

    def due_at(self, *, own_claim_stands: bool) -> float:
        """Holder 7: our own idle claim keeps nobody waiting, since we know that no work runs."""
        turn = max(self._view.free_at, self._view.changed_at + self.stagger)
        return max(self.resumes_at, self._view.reset_ends_at if own_claim_stands else turn)

    @property
    def resumes_at(self) -> float:
        return max(self.stand_back_until, self._rest_until)

    @property
    def stagger(self) -> float:
        """How long to let a release go by. To lose often is a sign of a crowd, whose writes
        would all conflict, and hold up the winner's."""
        if not self._races_lost:
            return 0.0
        # The root thins out the early shares, so that few others write while the first one does.
        share = sqrt((self._jitter + GOLDEN_RATIO * self._races_lost) % 1)
        doublings = 2 * self._races_lost - 1  # Two for each loss, or a crowd is slow to learn.
        return share * backoff(doublings, FIRST_STAGGER, self._longest_stagger)

    def on_other_claim(self, sighting: Observation, now: float) -> None:
        """The Lease was seen held, and not by a write of ours."""
        if sighting.before and sighting.before.is_release and now >= self.resumes_at:
            self._races_lost += 1
        if sighting.record and sighting.record.spec.holder:
            self.stand_back_until = -inf

    def on_late_start(self, now: float) -> None:
        """One late acquisition is simply written again. After two, this link is too slow to lead
        on: make way, or our writes would keep everyone else waiting for ever."""
        self._late_starts += 1
        if self._late_starts > 1:
            self._rest_until = now + self._period / 3

    def rest(self, until: float) -> None:
        self._rest_until = max(self._rest_until, until)

    def on_asked_to_follow(self) -> None:
        """The others leave the next release to this candidate, so there is no crowd to wait for."""
        self._races_lost = 0

    def on_term_begun(self) -> None:
        self._late_starts = self._races_lost = 0

    def on_term_ended(self, reason: LossReason | None, lasted: float, now: float) -> None:
        longest_rest = 4 * self._period
        if lasted > longest_rest:
            self._failed_terms = 0
        if reason is LossReason.RESIGNED:
            record = self._view.record
            invitation = record.current_invitation if record else None
            has_successor = invitation and invitation.accepted_by
            self.stand_back_until = now + (self._successors_time if has_successor else self._period)
        elif reason is LossReason.JOB_FAILED:
            self._failed_terms += 1
            self._rest_until = now + backoff(self._failed_terms, self._period / 3, longest_rest)
