"""A process that runs the real `Campaign` through the real `Runner`, and is its `Host`."""

from collections import deque
from functools import partial
from math import inf

from aioleader._core import messages as m
from aioleader._core.errors import LossReason
from aioleader._core.lease.campaign import Campaign
from aioleader._core.record import Record
from aioleader._core.runner import Runner
from aioleader._core.store import Purpose
from aioleader._core.timing import Instant
from tests.simulation.link import TIMEOUT
from tests.simulation.moments import Moment
from tests.simulation.monitor import Monitor
from tests.simulation.process import Process
from tests.simulation.work import Work

TICK = m.Tick()
SENT = {
    Purpose.ACQUIRE: Moment.ACQUISITION_SENT,
    Purpose.RENEW: Moment.RENEWAL_SENT,
    Purpose.RELEASE: Moment.RELEASE_SENT,
    Purpose.ASK: Moment.ASK_SENT,
}


class Replica(Process):
    def __init__(self, world, name, timing, identity=None, may_watch=True, rate=1.0):
        super().__init__(world, name, timing, rate)
        self.identity = identity or name
        self.cleanup = 0.0  # How long its work takes to end, once cancelled.
        self.actions = []  # All that the campaign asked for, and when.
        self._assemble(world, timing)
        self._runner = Runner(self.campaign, host=self, terms=self.work)
        self._events = deque()
        self._may_watch = may_watch
        self._watching = False
        self._heard_at = self.clock
        self._wake_at = inf  # What the runner asked for.
        self._timer_at = inf  # What is on the world's agenda, which may be earlier.
        self._backlog_until = 0.0
        self._pod_watches = None
        self.was_asked_to_go = False
        self.on_step = lambda: None
        world.replicas.append(self)
        world.store.watchers.append(self._on_commit)
        world.after(0, self._open_watch)
        world.after(0, self.tick)

    def _assemble(self, world, timing):
        self.campaign = Campaign(self.identity, None, timing, world.random.getrandbits(64))
        self.monitor = Monitor(world, self)
        self.work = Work(self)

    @property
    def is_eager(self):
        """Whether it takes the Lease as soon as it may, as far as its own actions show."""
        return self.alive and not self.was_asked_to_go

    @property
    def polls(self):
        return not self._may_watch

    # What happens to it.

    def use_fast_failover(self, process_id, make_watches):
        self.process_id, self._pod_watches = process_id, make_watches(self)
        self.world.after(0, self._feed, m.OwnProcess(process_id))

    def hear_of_death(self, process_id):
        self._feed(m.Died(process_id))

    def save(self, save):
        self.monitor.saves()
        self._step(save)

    def tick(self):
        self._feed(TICK)

    def stop(self):
        self._step_down(LossReason.STOPPED)

    def resign(self):
        self._step_down(LossReason.RESIGNED)

    def fail_job(self):
        self._step_down(LossReason.JOB_FAILED)

    def _step_down(self, reason):
        self.was_asked_to_go = True
        self._feed(m.StepDown(reason))

    def stand_back(self, seconds):
        self.run(self._stand_back, seconds)

    def _stand_back(self, seconds):
        self.world.disturb(seconds / self.rate)
        self.campaign.takeover.stand_back_until = self.clock + seconds
        self._step(TICK)

    def back_up(self, seconds):
        """Other elections of this process keep its backend busy, so that its requests wait."""
        self._backlog_until = self.world.now + seconds
        self.world.disturb(seconds)

    def silence_watch(self):
        """The watch dies without a sign, and stays dead until it is replaced."""
        self._watching = False

    def break_watch(self, seconds, cache_lag=0):
        self._watching = False
        self._feed(m.Watching(False))
        self.world.after(seconds, self._open_watch, cache_lag)

    def note_action(self, action):
        self.actions.append((self.world.now, action))

    # The runner's `Host`.

    def now(self):
        return Instant(self.clock, self.wall)

    def set_timer(self, when):
        self._wake_at = when
        if when < self._timer_at:
            self._timer_at = when
            self.world.at(self.world_time(when), self.run, self._on_timer, when)

    def send(self, request):
        self.note_action(request)
        self.monitor.requested(request)
        answer = partial(self.run, self._on_answer, request, self.monitor.knowledge.observations)
        if self.world.now < self._backlog_until:
            self._enqueue(request, answer)
        else:
            self._call(request, answer)

    def rewatch(self, silent_for):
        self.note_action(m.Rewatch(silent_for))
        if self.clock - self._heard_at >= silent_for:
            self._heard_at = self.clock
            self.world.after(0.005, self._open_watch)

    def notify(self, notice):
        self.note_action(notice)

    # Requests.

    def _enqueue(self, request, answer):
        self.monitor.queued.append(request)
        self._step(m.Queued(request, True))
        wait, timeout = self._backlog_until - self.world.now, self.link.timeout
        self.world.after(min(wait, timeout), self.run, self._dequeue, request, answer, wait)

    def _dequeue(self, request, answer, wait):
        self.monitor.queued.remove(request)
        if wait >= self.link.timeout:
            answer(TIMEOUT)
        else:
            self._step(m.Leaving(request))
            self._call(request, answer)
            self._step(m.Queued(request, False))

    def _call(self, request, answer):
        self.monitor.left(request)
        if request.purpose is Purpose.RESTORE and type(request) is m.Write:
            write_back = partial(self.world.save_checker.write_back, request.record, self)
            self.link.call(write_back, answer, request.fresh)
            self.world.reach(Moment.RESTORE_SENT, self)
        elif type(request) is m.Write:
            self.link.call(partial(self._put, request.record), answer, request.fresh)
            self.world.reach(SENT[request.purpose], self)
        else:
            self.link.call(self.world.store.read, answer, request.fresh)

    def _put(self, record):
        return self.world.store.write(record, self)

    def _on_answer(self, request, sightings, result):
        if result is None or type(result) is Record:
            asked_after = sightings if type(request) is m.Read else None
            self.monitor.shown(result, result.version if result else 0, asked_after)
        self._step(m.Answered(request, result))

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
        self._heard_at = self.clock
        self.monitor.shown(commit.record, commit.version)
        self._step(m.Watched(commit.record, commit.version))

    # The step.

    def _on_timer(self, when):
        if when == self._timer_at:
            self._timer_at = inf
            if self._wake_at <= self.clock:
                self._step(TICK)
            else:
                self.set_timer(self._wake_at)

    def _feed(self, event):
        self.run(self._step, event)

    def _step(self, event):
        events = self._events
        events.append(event)
        if len(events) > 1:
            return  # An action caused it. The loop below, further up the stack, picks it up.
        while events:
            self._runner.step(events[0])
            events.popleft()
        self.monitor.stepped(self._wake_at)
        self.on_step()
        if self._pod_watches:
            self._pod_watches.stepped()
        if self.campaign.finished:
            self.monitor.finished()
            self.exit()
