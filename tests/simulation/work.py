"""The user's work in a replica: the `Terms` of its `Runner`."""

from aioleader._core.errors import LossReason
from tests.simulation.jobs import Jobs
from tests.simulation.moments import Moment
from tests.simulation.overrun import OverrunExit


class Work:
    def __init__(self, replica):
        self.work_runs = False
        self.overrun = OverrunExit(replica, self)
        self.stalls = False  # Whether its next renewal is held up on the way to the term.
        self.jobs = None  # While the work of a term runs.
        self.on_term = lambda jobs: None  # Starts those that save.
        self._replica, self._world, self._monitor = replica, replica.world, replica.monitor
        self._reason = None
        self._latest = None  # The `Begin` or `Extend` that the work relies on.
        self._missed_extension = False
        self._failed_jobs = 0

    @property
    def seen_lapsed(self):
        return self._missed_extension and self._replica.clock >= self._latest.deadline

    def begin(self, begin):
        self._world.note(self._replica.name, begin)
        self._monitor.began(begin.token, begin.deadline, begin.expiry)
        self.work_runs = True
        self._rely_on(begin)
        self.jobs = Jobs(self._replica)
        self.on_term(self.jobs)
        self._world.reach(Moment.TERM_BEGUN, self._replica)

    def extend(self, extend):
        if self.stalls:
            self._stall()
        else:
            self._monitor.extended(extend.deadline, extend.expiry)
            self._rely_on(extend)
            if self._world.judge.sound_network and self.jobs:
                self.jobs.check_progress()

    def end(self, end):
        replica, world = self._replica, self._world
        replica.note_action(end)
        world.note(replica.name, end)
        self._monitor.ended(end.reason, end.lost, was_stopping=bool(self._reason))
        if self.jobs:
            self.jobs.stop()
        if not self._reason:
            self._reason = end.reason
            world.disturb(replica.cleanup)
            world.after(replica.cleanup, replica.run, self._finish)
            world.reach(Moment.WORK_CANCELLED, replica)

    def answer(self, settled):
        self._replica.note_action(settled)
        if self.jobs:
            self.jobs.answer(settled)

    def retire(self):
        if self._reason is LossReason.JOB_FAILED:  # The back-off that follows is of that fault.
            self._failed_jobs += 1
            rest = min(2**self._failed_jobs / 6, 4) * self._replica.timing.stand_back
            self._world.disturb(rest / self._replica.rate)
        self._reason, self._missed_extension = None, False

    def _rely_on(self, action):
        replica = self._replica
        replica.note_action(action)
        self._latest = action
        self.overrun.follow(action)

    def _stall(self):
        """The loop's thread stops in mid-step, until another has found the term run out."""
        replica = self._replica
        self._world.note(replica.name, "stalls before it can extend its term")
        self.stalls, self._missed_extension = False, True
        self._monitor.stalled()
        replica.freeze(replica.world_time(self._latest.deadline) - self._world.now + 0.001)
        replica.tick()

    def _finish(self):
        self._world.note(self._replica.name, "ends its work")
        self.work_runs = False
        if self.jobs:
            self.jobs.over, self.jobs = True, None
        self._world.judge.work_ended(self._replica)
        self._monitor.work_ended()
        self._replica.tick()
