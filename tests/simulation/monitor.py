"""The promises that each replica keeps by itself, checked on what goes in and out of it.

Deadlines and expiries are on the replica's own clock here. The judge gets the world's time.
"""

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._core.store import Purpose
from tests.simulation.copies import Copies
from tests.simulation.knowledge import ROUNDING, Knowledge
from tests.simulation.limits import Limit, Violation
from tests.simulation.store import commit_of

PER_SAVE = 6  # A save's first tries come quickly, and a plain renewal may follow each.
BURST = 12  # Requests at once; beyond them, a write and a read in each tenth of its hedge delay.


class Monitor:
    def __init__(self, world, replica):
        self.knowledge = Knowledge(replica, world)
        self.copies = Copies(replica)
        self.true_term = None  # This is set while the replica's work runs.
        # When each write was first requested, by its timestamps. It may then wait in the process's
        # queue.
        self._first_asked = {}
        self.queued = []  # Its requests that wait in its own queue.
        self._world, self._judge, self._replica = world, world.judge, replica
        self._deadline = None  # This is set until the term is known to be lost.
        self._commit = None  # What it is being shown in this step.
        self._last_restore = None
        self._must_end = False
        self._stalled = False  # Whether this step is held up until the deadline.
        self._rate = 20 / replica.timing.hedge_delay
        self._spent_until = 0.0
        self._for_saves = 0  # Requests that do not count against that rate.

    @property
    def valid(self):
        deadline = self._replica.alive and self._deadline
        return bool(deadline) and self._replica.clock < deadline

    def shown(self, record, version, asked_after=None):
        self._commit = record and commit_of(record)
        if not self.knowledge.show(record, version, asked_after):
            return
        self.copies.shown(record)
        if self._deadline:
            self._must_end = not record or self._commit.true_term is not self.true_term

    def stepped(self, wake_at):
        if wake_at <= self._replica.clock:
            self._fail("no spinning", f"wants to wake at {wake_at:.3f}")
        if not self.true_term:
            self._deadline = None
        if not self._deadline:
            # A replica that is leaving tries to write saved data back only for a limited time
            # (holder 6).
            if not self._replica.campaign.finished:
                self.copies.check_time(wake_at)
        elif self._must_end or wake_at > self._deadline:
            if not self._stalled:
                self._fail("prompt end", "leads on past its deadline, or on a Lease that it saw go")
            self._judge.skip(Limit.FROZEN, "prompt end")
        self._commit, self._must_end, self._stalled = None, False, False

    def stalled(self):
        self._stalled = True

    def saves(self):
        self._for_saves = min(self._for_saves + PER_SAVE, 3 * PER_SAVE)

    def requested(self, request):
        now = self._world.now
        self._spent_until = max(self._spent_until, now) + (not self._for_saves) / self._rate
        self._for_saves = max(self._for_saves - 1, 0)
        if (self._spent_until - now) * self._rate > BURST:
            self._fail("request rate", "floods the store")
        if any(waiting.id == request.id for waiting in self.queued):
            self._fail("no copies", "repeats a request that has not left its own queue")
        if type(request) is not m.Write or request.purpose is Purpose.ASK:
            return
        record = request.record
        if request.purpose is Purpose.RESTORE:
            if record is not self._last_restore:
                self._last_restore = record
                self.copies.restores(record)
            return
        if self.true_term and not record.spec.holder:
            self._fail("release after work", "releases while its work runs")
        if _timestamps_of(record) not in self._first_asked:
            self._first_asked[_timestamps_of(record)] = now
            self.copies.claims(record)
            if (
                record.term_annotation
                and record.term_annotation.write == 1
                and self.knowledge.has_reason_to_wait
            ):
                self._judge.hasty.add(record.term_annotation.term)

    def left(self, request):
        """The request has left the process, so others may see it from now on."""
        if type(request) is m.Write and request.purpose is not Purpose.RESTORE:
            self._judge.first_sent.setdefault((self._replica, request.record.spec), self._world.now)

    def began(self, token, deadline, expiry):
        if self.true_term:
            self._fail("one term at a time", "begins a term while the work of its last one runs")
        true_term = self._commit and self._commit.true_term
        if not true_term or true_term.owner is not self._replica or true_term.token:
            self._fail("own write", "begins a term on no new write of its own")
        if deadline <= self._replica.clock:
            self._fail("no revival", "begins a term that is over")
        self.true_term = true_term
        self._lead(deadline, expiry)
        self._judge.fence(true_term, token)

    def extended(self, deadline, expiry):
        if not self.valid:
            self._fail("no revival", "extends a term that is over")
        if not self._commit or self._commit.true_term is not self.true_term:
            self._fail("own write", "extends its term on no write of that term")
        self._lead(deadline, expiry)

    def ended(self, reason, lost, was_stopping):
        if not lost:
            return
        if self._judge.sound_network and not was_stopping and not self.true_term.displaced:
            self._fail("term kept", f"loses its term as {reason}, though the store takes renewals")
        due = self._deadline and self._replica.clock >= self._deadline
        was_edited = self.true_term and (self.true_term.displaced or self.true_term.rewound)
        if not (due if reason is LossReason.DEADLINE else was_edited):
            is_restore = self._judge.has_restored and reason is not LossReason.DEADLINE
            detail = f"{self._replica} gives up a sound term as {reason}"
            self._judge.excuse(is_restore and Limit.RESTORE, "no needless loss", detail)
        self._deadline = None

    def work_ended(self):
        self.true_term = None

    def finished(self):
        if self.true_term:
            self._fail("release after work", "leaves while its work runs")

    def _lead(self, deadline, expiry):
        replica, timing = self._replica, self._replica.timing
        sent = self._commit.sent * replica.rate
        asked = self._first_asked[_timestamps_of(self._commit.record)] * replica.rate
        earliest, latest = (min(each + timing.renew_deadline, expiry) for each in (asked, sent))
        on_time = earliest - ROUNDING < deadline < latest + ROUNDING
        began = expiry - timing.lease_duration  # Early by up to the second that Go cannot see.
        if not on_time or not asked - 1 - ROUNDING < began < sent + ROUNDING:
            self._fail("counted from the send", f"sent at {sent:.3f}, and expires at {expiry:.3f}")
        self._deadline = deadline
        # A slow clock uses up the margin after the deadline, but the deadline itself has to hold.
        counted_from = replica.world_time(expiry - timing.lease_duration)
        protected = max(counted_from + timing.lease_duration, replica.world_time(deadline))
        self._judge.works(self.true_term, self._commit.sent, protected)

    def _fail(self, check, detail):
        raise Violation(check, f"{self._replica} {detail}")


def _timestamps_of(record):
    """Identify a write by its holder and timestamps. An outside edit may reset the count of
    transitions before the write is seen."""
    return record.spec.holder, record.spec.acquired, record.spec.renewed
