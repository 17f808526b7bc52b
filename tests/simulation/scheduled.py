"""A replica's schedule: the real `Planner`, driven as `_features/schedules/job.py` drives it.

All decisions are the planner's. The code here stands in for asyncio, the log and the user.
"""

from aioleader._core.saved import Section
from aioleader._core.schedules.planner import Outcome, Planner
from aioleader._core.schedules.schedule import LONGEST_CLOCK_ERROR, Wait
from tests.simulation.moments import Moment
from tests.simulation.process import EPOCH

PAUSE = 0.3  # After a save has failed.


class Scheduled:
    """One process's schedule, which has one job in each term."""

    def __init__(self, replica, schedule, name):
        self.planner = Planner(schedule, name, {name})
        self._replica, self._world, self._name = replica, replica.world, name
        self._slots = replica.world.save_checker.slots
        self._planned_at = 0  # Its clock may be set back between the plan and the start.

    def stepped(self):
        campaign = self._replica.campaign
        if campaign.view.observations:
            self.planner.see(campaign.view.record, self._records, self._replica.clock)

    def start(self, jobs, longest_run):
        self.planner.begin_term()
        jobs.start(self.job(jobs, longest_run))

    def job(self, jobs, longest_run):
        replica = self._replica
        while not jobs.is_stopping and replica.monitor.valid:
            if abs(replica.wall - EPOCH - self._world.now) > LONGEST_CLOCK_ERROR:
                replica.fail_job()
                return
            step = self.planner.plan(self._records, self._now, replica.clock)
            if isinstance(step, Wait):
                yield min((step.until - self._now) / 1000, 2)
                continue
            self._planned_at = self._now
            self._log(step)
            error = yield (save := self._save(jobs, step))
            if jobs.grace_is_over:  # The job was cancelled while it waited.
                yield self._save(jobs, self.planner.last_step())
            # Safety rule (schedule 1): run-starts-only-once-recorded
            elif error:
                yield PAUSE
            else:
                self.planner.saved()
                if step.starts:
                    yield from self._try(jobs, step.record, save.value, longest_run)

    def _try(self, jobs, record, stored, longest_run):
        started, outcome = self._now, Outcome.NOT_STARTED
        if self._replica.monitor.valid:
            outcome = yield from self._run(jobs, stored, longest_run)
        self._world.note(self._replica.name, "ends its try:", outcome.name)
        if step := self.planner.try_ended(record, outcome, started, self._now):
            self._log(step)
        while step and self._replica.monitor.valid:
            if not (yield self._save(jobs, step)):
                self.planner.saved()
                return
            yield PAUSE

    def _run(self, jobs, record, longest_run):
        """Some runs notice the end of their term, and some return without checking it."""
        replica, world, due, serial = self._replica, self._world, record["due"], record["n"]
        world.note(replica.name, f"starts try {record['attempt']} of {self._name} for {due}")
        self._slots.started(
            *(replica, self._name, record, serial),
            is_recorded=world.save_checker.has_landed(serial),
            attempts=self.planner.schedule.attempts,
            now=self._planned_at,
        )
        world.reach(Moment.RUN_STARTED, replica)
        ends_at = world.now + longest_run * world.random.random() ** 2
        can_be_told = world.random.random() < 0.6
        while world.now < ends_at:
            yield min(ends_at - world.now + 1e-6, 0.1)
            if can_be_told and jobs.grace_is_over:
                self._slots.cut_short_by_stop(due, serial)
                return Outcome.STOPPED
            if can_be_told and not replica.monitor.valid:
                return Outcome.LOST
        if world.random.random() < 0.25:
            return Outcome.FAILED
        self._slots.finished(replica, due)
        return Outcome.FINISHED

    def _log(self, step):
        if dropped := step.dropped:
            self._world.note(self._replica.name, "logs", dropped)
            self._slots.logged(self._name, dropped.first, dropped.last)

    def _save(self, jobs, step):
        return jobs.make_save(Section.SCHEDULES, self._name, step.record.encode())

    @property
    def _records(self):
        return self._replica.campaign.saved(Section.SCHEDULES).values

    @property
    def _now(self):
        return round(self._replica.wall * 1_000_000) // 1000
