"""When a follower tries to acquire the Lease.

Safety needs only that no attempt comes before `View.free_at`. Everything else here delays an
attempt further: to let another candidate lead, or to keep many from writing at once.

These are the rules 'follower 5', 'holder 7' and 'holder 8' in docs/protocol.md.
"""

from math import inf, sqrt

from aioleader._core.errors import LossReason
from aioleader._core.lease.view import Observation, View
from aioleader._core.timing import Timing, backoff

FIRST_STAGGER, LONGEST_STAGGER = 0.004, 0.25
GOLDEN_RATIO = 0.618
"""Multiples of this, taken modulo 1, spread evenly between 0 and 1. The core has no random number
generator, so it uses them to give a candidate a different delay in each race."""


class Takeover:
    def __init__(self, view: View, timing: Timing, jitter: float) -> None:
        self.stand_back_until = -inf
        """After resigning we acquire nothing until this time, or we would take back what we just
        gave up. It is cleared as soon as another replica leads."""
        self.by_proof = False
        """Whether our latest attempt relied on proof that the holder died. Only reports use it."""
        self.turn_window: float | None = None
        """For `leader()`, the longest random delay between seeing a release and trying to acquire.
        It is `None` in an election."""
        self.has_rivals = False
        """Whether another process is known to want the Lease."""
        self._view = view
        self._period = timing.stand_back
        # After resigning for a successor that has accepted, we leave the Lease alone only this
        # long. By then the successor has either acquired or died, and the delay of every rank has
        # passed.
        self._successors_time = min(2 * timing.retry_period, timing.stand_back)
        self._jitter = jitter
        # Keep the random delay below one rank's delay, or a worse rank could acquire first.
        self._longest_stagger = min(LONGEST_STAGGER, timing.rank_step / 2)
        self._back_off_until = -inf  # Set after a failed job, a wrong clock, or slow replies.
        self._failed_terms = 0  # How many terms in a row ended because a job raised.
        self._late_starts = 0  # How many acquisitions in a row were confirmed too late to use.
        # How often another candidate beat us to a released Lease, since we last led.
        self._races_lost = 0

    def due_at(self, *, shows_own_write: bool) -> float:
        """When to try to acquire.

        If the Lease still shows our own write, we need not wait for it to expire, because we know
        that our work has ended.
        """
        free_at = max(self._view.free_at, self._view.changed_at + self.stagger)
        return max(self.resumes_at, self._view.reset_ends_at if shows_own_write else free_at)

    @property
    def resumes_at(self) -> float:
        """When this candidate may acquire again after a resignation or a back-off."""
        return max(self.stand_back_until, self._back_off_until)

    @property
    def stagger(self) -> float:
        """A random delay between seeing a release and trying to acquire.

        If others keep acquiring before us, there are many candidates. If all wrote at once, their
        conflicts would slow down the winner's write, so the delay grows fourfold with each race
        that we lose.

        For a lock, a growing delay would make the same contenders lose again and again. So they all
        draw their delay from one range, and neither past losses nor a fast connection decide who
        wins.
        """
        share = (self._jitter + GOLDEN_RATIO * self._races_lost) % 1
        # Rule (lock 5): lost-race-is-no-handicap
        if self.turn_window is not None:
            return share * min(self.turn_window, self._longest_stagger) if self.has_rivals else 0.0
        if not self._races_lost:
            return 0.0
        # The square root makes short delays rare, so few others write while the first one does.
        doublings = 2 * self._races_lost - 1
        return sqrt(share) * backoff(doublings, FIRST_STAGGER, self._longest_stagger)

    def on_other_holder(self, observation: Observation, now: float) -> None:
        """We saw the Lease held, and not by a write of ours."""
        self.has_rivals = True
        if observation.before and observation.before.is_release and now >= self.resumes_at:
            self._races_lost += 1
        if observation.record and observation.record.spec.holder:
            self.stand_back_until = -inf

    def on_late_start(self, now: float) -> None:
        """Our acquiring write was confirmed too near its deadline to begin a term.

        The first time, we simply write again. If it happens again, our connection is evidently too
        slow to lead on, so we back off. Otherwise our writes would keep everyone else waiting for
        ever.
        """
        self._late_starts += 1
        if self._late_starts > 1:
            self._back_off_until = now + self._period / 3

    def back_off(self, until: float) -> None:
        self._back_off_until = max(self._back_off_until, until)

    def on_asked_to_follow(self) -> None:
        """We have asked the holder to resign in our favour.

        The others will let us acquire first after its release, so we need no random delay.
        """
        self._races_lost = 0

    def on_term_begun(self) -> None:
        self._late_starts = self._races_lost = 0

    def on_term_ended(self, reason: LossReason | None, lasted: float, now: float) -> None:
        """Delay our next acquisition after a resignation, and more after each failed job."""
        longest_back_off = 4 * self._period
        if lasted > longest_back_off:
            self._failed_terms = 0
        if reason is LossReason.RESIGNED:
            record = self._view.record
            invitation = record.current_invitation if record else None
            has_successor = invitation and invitation.accepted_by
            self.stand_back_until = now + (self._successors_time if has_successor else self._period)
        elif reason is LossReason.JOB_FAILED:
            self._failed_terms += 1
            pause = backoff(self._failed_terms, self._period / 3, longest_back_off)
            self._back_off_until = now + pause
