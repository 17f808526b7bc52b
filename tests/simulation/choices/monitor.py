"""The rules of choosing the leader that each replica keeps by itself, on its own clock."""

from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, LossReason
from aioleader._core.store import Purpose
from tests.simulation.choices.requests import names_the_term
from tests.simulation.knowledge import ROUNDING
from tests.simulation.monitor import Monitor
from tests.simulation.store import commit_of


class ChoiceMonitor(Monitor):
    def __init__(self, world, replica):
        super().__init__(world, replica)
        self.answer_due = inf  # When its `resign(to=)` must have an answer.
        self.leads = False  # Until it steps down.
        self._eligible_since = inf if replica.preference.has_check else replica.clock
        self._noes = 0
        self._step = replica.timing.retry_period / 8
        self._write_seen_at = replica.clock
        self._own_request = None
        self._term = None  # The replica's latest term.
        self._carried = None  # An invitation that it saw a later holder carry along.
        self._invited_in, self._timeout_from = None, inf
        self._judged = []  # Its writes, of which only the first copy is a decision.

    @property
    def eligible(self):
        return self._eligible_since < inf

    def checked(self, answer):
        if answer != self.eligible:
            self._world.note(self._replica.name, "is eligible" if answer else "is not eligible")
            self._eligible_since = self._replica.clock if answer else inf
        self._noes = 0 if answer else self._noes + 1

    def invites(self, to):
        replica, self._invited_in = self._replica, self._term if self.leads else None
        self._world.requests.invited(self._invited_in, to, replica)
        wait = max(replica.timing.lease_duration / 4, 1)
        self._timeout_from = replica.clock + wait
        self.answer_due = self._timeout_from + 2 * replica.timing.renew_deadline

    def invite_answered(self, settled):
        self.answer_due = inf
        if isinstance(settled.error, TimeoutError):
            if not self.leads or self._replica.clock < self._timeout_from - ROUNDING:
                self._fail("works on", "is told that nobody accepted, early or having stopped")
            self._world.requests.withdrawn(self._invited_in, settled.invite.to, self._replica)
        elif isinstance(settled.error, BackendError) and self._judge.sound_network:
            self._fail("answered", "cannot withdraw its invitation, though the store takes writes")
        elif settled.error is None and self.leads:
            self._fail("works on", "is told that its term is ending, which it is not")

    def shown(self, record, version, asked_after=None):
        last = self.knowledge.record
        super().shown(record, version, asked_after)
        record = self.knowledge.record
        if record is last:
            return
        if _write_in(record) != _write_in(last):
            self._write_seen_at = self._replica.clock
        if record and record.spec.holder:
            self._carried = None if names_the_term(record) else record.invitation

    def stepped(self, wake_at):
        super().stepped(wake_at)
        if self.leads and self._noes >= 3:
            self._fail("steps down", "leads on after three noes")
        if wake_at > self.answer_due + ROUNDING:
            self._fail("answered", "lets its invitation go unanswered")
        campaign, record = self._replica.campaign, self.knowledge.record
        if self.eligible and record and record.is_release:
            free_at = max(campaign.view.free_at, self._replica.clock)
            latest = free_at + (self._steps_to_wait(record) + 0.5) * self._step
            if campaign.acquire_at > max(latest, campaign.available_at) + ROUNDING:
                self._fail("its turn", "means to let a release go by for too long")

    def requested(self, request):
        super().requested(request)
        if type(request) is not m.Write or request.purpose not in (Purpose.ACQUIRE, Purpose.ASK):
            return
        record = request.record
        if request.purpose is Purpose.ASK:
            if not any(record is each for each in self._judged):
                self._judged.append(record)
                self._own_request = record.invitation
                self._check_request(commit_of(record).record)
        elif record.term_annotation.write == 1 and record.term_annotation.term not in self._judged:
            self._judged.append(record.term_annotation.term)
            self._check_acquisition(self.knowledge.record)

    def began(self, token, deadline, expiry):
        super().began(token, deadline, expiry)
        self.leads, self._term = True, self.true_term.term
        if not self.eligible:
            self._fail("eligible", "begins a term after a no")

    def ended(self, reason, lost, was_stopping):
        super().ended(reason, lost, was_stopping)
        self.leads = False
        if reason is LossReason.INELIGIBLE and self._noes < 3:
            self._fail("works on", "steps down before its third no")
        is_asked = self.knowledge.record and self.knowledge.record.resign == self._term
        if reason is LossReason.RESIGNED and not (is_asked or self._replica.was_asked_to_go):
            self._fail("works on", "resigns, though nobody has asked")

    def _steps_to_wait(self, record):
        replica, invitation = self._replica, record and record.invitation
        steps = 9 if replica.terminating else min(replica.preference.rank or 0, 8)
        if not (invitation and invitation.accepted_by) or invitation == self._carried:
            return steps
        ends_it = record.is_release and invitation.transitions == record.spec.transitions
        if not (ends_it or names_the_term(record)):
            return steps
        is_successor = invitation == self._own_request and not replica.terminating
        return 0 if is_successor else steps + 2

    def _check_acquisition(self, base):
        if not self.eligible:
            self._fail("eligible", "tries for the Lease after a no")
        true_term = base and commit_of(base).true_term
        if true_term and true_term.owner is self._replica:
            return
        must_expire = true_term and not true_term.owner.process_id
        vacant_at = self._write_seen_at + (
            true_term.owner.timing.lease_duration if must_expire else 0
        )
        if self._replica.clock < vacant_at + self._steps_to_wait(base) * self._step - ROUNDING:
            self._fail("its turn", "tries for the Lease before its turn")

    def _check_request(self, base):
        replica, preference = self._replica, self._replica.preference
        if not self.eligible or replica.terminating or self.true_term:
            self._fail("fit to follow", "asks for a Lease that it would not take")
        if not base.term:
            self._fail("invited or better", "asks a holder that has no term")
        if replica.is_invited_by(base):
            return
        true_term = self._judge.terms[base.term]
        if preference.preempt_after is None or preference.rank >= rank_of(true_term.owner):
            self._fail("invited or better", f"asks {true_term.owner} to make way")
        if names_the_term(base):
            self._fail("invited or better", "answers the invitation of another")
        since = max(self._eligible_since, true_term.first * replica.rate)
        if replica.clock < since + preference.preempt_after - ROUNDING:
            self._fail(
                "one preemption", f"preempts {replica.clock - since:.3f} s after it may count"
            )


def rank_of(process):
    preference = getattr(process, "preference", None)
    return (preference and preference.rank) or 0


def _write_in(record):
    return record and (record.spec.renewed, record.is_held)
