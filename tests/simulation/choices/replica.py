"""A replica with a preference. It imitates `aioleader/_features/eligibility.py`."""

from itertools import repeat
from math import inf

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign
from aioleader._core.preference import NO_PREFERENCE
from aioleader._core.store import Purpose
from tests.simulation.choices.monitor import ChoiceMonitor
from tests.simulation.choices.requests import names_the_term
from tests.simulation.moments import Moment
from tests.simulation.replica import Replica
from tests.simulation.work import Work


class Chooser(Replica):
    def __init__(self, world, name, timing, *more, preference=NO_PREFERENCE, answers=None):
        self.preference = preference
        self.answers = answers or repeat(True)  # Those of its check, one in each retry period.
        self.says_no_until = 0.0
        self.terminating = False
        # The last rank, a terminating candidate's step, a successor's two, and half of a crowd's.
        self.longest_delay = (8 + 1 + 2 + 0.5) * timing.retry_period / 8
        self._asks = []
        super().__init__(world, name, timing, *more)
        if preference.has_check:
            world.after(0.002, self.run, self._check)

    def _assemble(self, world, timing):
        seed = world.random.getrandbits(64)
        self.campaign = Campaign(self.identity, None, timing, seed, preference=self.preference)
        self.monitor = ChoiceMonitor(world, self)
        self.work = Work(self)

    @property
    def is_eager(self):
        return False  # It may have to wait out its rank's delay, which its monitor checks.

    def is_invited_by(self, record):
        names = (None, self.identity, self.preference.pod or self.identity)
        return names_the_term(record) and record.invitation.to in names

    def invite(self, to):
        self.run(self._invite, to)

    def terminate(self):
        self.run(self._terminate)

    def notify(self, notice):
        super().notify(notice)
        if isinstance(notice, m.InviteAnswered):
            self.world.note(self.name, "is told:", repr(notice.error)[:40])
            self.monitor.invite_answered(notice)

    def _invite(self, to):
        if self.monitor.answer_due == inf:  # One at a time.
            self.world.note(self.name, "invites", to)
            self.monitor.invites(to)
            self._step(m.Invite(to))
            self.world.reach(Moment.INVITED, self)

    def _terminate(self):
        self.terminating = True
        # The web server's SIGTERM leads to the same handover as the deletion of the pod.
        self._step(m.Draining(has_successor=False) if self.name[0] in "bd" else m.Terminating())

    def _check(self):
        answer = next(self.answers) and self.world.now >= self.says_no_until
        self.monitor.checked(answer)
        self._step(m.Checked(answer))
        self.world.after(self.timing.retry_period / self.rate, self.run, self._check)

    def _call(self, request, answer):
        if type(request) is m.Write and request.purpose is Purpose.ASK:
            self._asks.append(request.record)
        super()._call(request, answer)

    def _put(self, record):
        if any(record is each for each in self._asks):
            return self.world.requests.put(record, self)
        return super()._put(record)
