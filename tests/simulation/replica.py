"""A process that runs the real `Campaign`, and does for it what the runtime's driver does."""

from functools import partial
from math import inf

from aioleader._core import messages as m
from aioleader._core.campaign import Campaign
from aioleader._core.errors import LossReason
from aioleader._core.record import Record
from aioleader._core.timing import Instant
from tests.simulation.conduct import Conduct
from tests.simulation.process import Process

TICK = m.Tick()


class Replica(Process):
    def __init__(self, world, name, timing, identity=None, may_watch=True):
        super().__init__(world, name, timing)
        self.cleanup = 0.0  # How long its work takes to end, once cancelled.
        self.actions = []  # All that the campaign asked for, and when.
        self.campaign = Campaign(identity or name, None, timing, world.random.getrandbits(64))
        self.conduct = Conduct(world, self)
        self._may_watch = may_watch
        self._watching = False
        self._heard_at = world.now
        self._timer_at = inf
        self._cancelled = False
        self._failed_jobs = 0
        world.store.watchers.append(self._on_commit)
        world.after(0, self._open_watch)
        world.after(0, self._feed, TICK)

    # What happens to it.

    def stop(self):
        self._feed(m.StepDown(LossReason.STOPPED))

    def resign(self):
        self._feed(m.StepDown(LossReason.RESIGNED))

    def fail_job(self):
        self._feed(m.StepDown(LossReason.JOB_FAILED))

    def silence_watch(self):
        """The watch dies without a sign, and stays dead until it is replaced."""
        self._watching = False

    def break_watch(self, seconds, cache_lag=0):
        self._watching = False
        self._feed(m.Watching(False))
        self.world.after(seconds, self._open_watch, cache_lag)

    # The watch.

    def _open_watch(self, cache_lag=0):
        """A watch starts with the Lease as the server's cache has it."""
        self._watching = self._may_watch
        self._feed(m.Watching(self._may_watch))
        for commit in self.world.store.log[-1 - cache_lag :]:
            if commit.record or cache_lag:
                self._on_commit(commit)

    def _on_commit(self, commit):
        if self._watching and self.alive and commit.version:
            self.link.push(self.run, self._on_event, commit)

    def _on_event(self, commit):
        self._heard_at = self.world.now
        self.conduct.shown(commit.record, commit.version)
        self._step(m.Watched(commit.record, commit.version))

    # The step.

    def _feed(self, event):
        self.run(self._step, event)

    def _step(self, event):
        now, campaign = self.world.now, self.campaign
        for action in campaign.step(event, Instant(now, self.wall)):
            self.actions.append((now, action))
            self._perform(action)
        self.conduct.stepped(campaign.wake_at)
        if campaign.finished:
            self.conduct.finished()
            self.exit()
        elif campaign.wake_at < self._timer_at:
            self._set_timer()

    def _set_timer(self):
        when = self._timer_at = self.campaign.wake_at
        self.world.at(when, self.run, self._on_timer, when)

    def _on_timer(self, when):
        if when == self._timer_at:
            self._timer_at = inf
            if self.campaign.wake_at <= self.world.now:
                self._step(TICK)
            else:
                self._set_timer()

    def _perform(self, action):
        match action:
            case m.Write(record=record):
                self._request(action, record, partial(self.world.store.write, record, self))
            case m.Extend(deadline, expiry):
                self.conduct.extended(deadline, expiry)
            case m.Read():
                self._request(action, None, self.world.store.read)
            case m.Begin(token, deadline, expiry):
                self.world.note(self.name, action)
                self._cancelled = False
                self.conduct.began(token, deadline, expiry)
            case m.End(reason, lost):
                self.world.note(self.name, action)
                self.conduct.ended(reason, lost)
                self._cancel_work(reason)
            case m.Rewatch() if self.world.now - self._heard_at >= self.timing.retry_period:
                self._heard_at = self.world.now
                self.world.after(0.005, self._open_watch)

    def _request(self, request, record, operation):
        self.conduct.requested(record)
        answer = partial(self.run, self._on_answer, request, self.conduct.witness.sightings)
        self.link.call(operation, answer, request.fresh)

    def _on_answer(self, request, sightings, result):
        if result is None or type(result) is Record:
            asked_after = sightings if type(request) is m.Read else None
            self.conduct.shown(result, result.version if result else 0, asked_after)
        self._step(m.Answered(request, result))

    # The work.

    def _cancel_work(self, reason):
        if self._cancelled:
            return
        self._cancelled = True
        self.world.disturb(self.cleanup)
        self.world.after(self.cleanup, self.run, self._on_work_ended, reason)

    def _on_work_ended(self, reason):
        self.world.note(self.name, "ends its work")
        self.world.judge.work_ended(self)
        self.conduct.work_ended()
        if reason is LossReason.JOB_FAILED:  # The back-off that follows is part of that fault.
            self._failed_jobs += 1
            self.world.disturb(min(2**self._failed_jobs / 6, 4) * self.timing.stand_back)
        self._step(m.WorkEnded())
