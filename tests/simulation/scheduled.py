"""A replica's schedule: the real `Planner`, driven as `_features/schedules/job.py` drives it.

All decisions are the planner's. The code here stands in for asyncio, the log and the user.
"""

from math import inf

from aioleader._core.saved import Section
from aioleader._core.schedules.declared import Declared
from aioleader._core.schedules.planner import Outcome, Planner
from aioleader._core.schedules.requests import Queue
from aioleader._core.schedules.schedule import LONGEST_CLOCK_ERROR, Wait
from tests.simulation.moments import Moment
from tests.simulation.process import EPOCH

PAUSE = 0.3  # After a save has failed.


class Scheduled:
    """One process's schedule, which has one job in each term."""

    is_released_version = False

    def __init__(self, replica, schedule, name):
        self.planner = Planner(schedule, name, Declared([name]), replica.name)
        self._replica, self._world, self._name = replica, replica.world, name
        self._slots = replica.world.save_checker.slots
        self._checker = replica.world.save_checker.requests
        self._record = None  # That of the latest step, while a try runs.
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
            step = self.planner.plan(self._records, self._now, replica.clock, self._requests)
            if isinstance(step, Wait):
                yield min(((step.until or inf) - self._now) / 1000, self._longest_sleep)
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
                    yield from self._try(jobs, step, save.value, longest_run)

    def _try(self, jobs, step, stored, longest_run):
        started, outcome, self._record = self._now, Outcome.NOT_STARTED, step.record
        if self._replica.monitor.valid:
            self._checker.started(self._replica, jobs, step.starts.key)
            outcome = yield from self._run(jobs, step.starts, stored, longest_run)
            self._checker.ended(jobs)
        self._world.note(self._replica.name, "ends its try:", outcome.name)
        if step := self.planner.try_ended(self._record, outcome, started, self._now):
            yield from self._keep_saving(jobs, step)

    def _keep_saving(self, jobs, step):
        """Returns whether the step was saved before the term ended."""
        self._log(step)
        while self._replica.monitor.valid:
            if not (yield self._save(jobs, step)):
                self.planner.saved()
                return True
            yield PAUSE
        return False

    def _run(self, jobs, run, stored, longest_run):
        """Some runs notice the end of their term, and some return without checking it."""
        replica, world, serial = self._replica, self._world, stored["n"]
        world.note(replica.name, f"starts try {run.attempt} of {self._name} for {run.key}")
        if not run.request:
            self._slots.started(
                *(replica, self._name, stored, serial),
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
                self._slots.cut_short_by_stop(run.due, serial)
                return Outcome.STOPPED
            if can_be_told and not replica.monitor.valid:
                return Outcome.LOST
            if step := self.planner.during_try(self._record, self._requests):
                self._record = step.record
                if (yield from self._keep_saving(jobs, step)) and not step.record.find(run.key):
                    self._checker.is_cancelled(run.key)
                    yield world.random.random()  # Its cleanup.
                    return Outcome.CANCELLED
        if (chance := world.random.random()) < 0.25:
            return Outcome.FAILED if chance < 0.2 else Outcome.TIMED_OUT
        if run.request:
            self._checker.may_end(run.key)
        else:
            self._slots.finished(replica, run.due)
        return Outcome.FINISHED

    def _log(self, step):
        if dropped := step.dropped:
            self._world.note(self._replica.name, "logs", dropped)
            if dropped.is_triggered:
                self._checker.abandoned(dropped.first)
            else:
                self._slots.logged(self._name, dropped.first, dropped.last)

    def _save(self, jobs, step):
        return jobs.make_save(Section.SCHEDULES, self._name, step.record.encode())

    @property
    def _requests(self):
        lease = self._replica.campaign.view.record
        return Queue(lease and lease.requests).requests

    @property
    def _longest_sleep(self):
        """The runtime is woken by a request. This job has to look for one."""
        lease = self._replica.campaign.view.record
        return 0.2 if lease and lease.requests else 2

    @property
    def _records(self):
        return self._replica.campaign.saved(Section.SCHEDULES).values

    @property
    def _now(self):
        return round(self._replica.wall * 1_000_000) // 1000


class ReleasedScheduled(Scheduled):
    """A model of the schedule in commit 1837843, with `missed="all"`.

    It ignores requests, pauses and retry delays, remembers nothing from one term to the next, and
    carries the keys that it does not know along unchanged.
    """

    is_released_version = True

    def job(self, jobs, longest_run):
        replica, world, schedule = self._replica, self._world, self.planner.schedule
        while not jobs.is_stopping and replica.monitor.valid:
            if abs(replica.wall - EPOCH - world.now) > LONGEST_CLOCK_ERROR:
                replica.fail_job()
                return
            record = self._next_record(self._records.get(self._name), schedule)
            if record is None or (yield self._write(jobs, record)):
                yield PAUSE
            elif record.get("attempt") and replica.monitor.valid:
                self._checker.started(replica, jobs, (0, record["due"]))
                yield longest_run * world.random.random() ** 2
                self._checker.ended(jobs)
                if world.random.random() < 0.75:
                    self._slots.finished_by_released_version(record["due"])
                    record |= {"attempt": 0, "spared": 0, "succeeded": self._now}
                    while replica.monitor.valid and (yield self._write(jobs, record)):
                        yield PAUSE

    def _next_record(self, record, schedule):
        if record is None:
            return schedule.timetable.rule | {"through": self._now}
        if attempt := record.get("attempt"):
            if attempt - record.get("spared", 0) < schedule.attempts:
                return record | {"attempt": attempt + 1}
            self._slots.logged(self._name, record["due"], record["due"])
            return record | {"attempt": 0, "spared": 0}
        due = schedule.timetable.after(record["through"])
        return record | {"through": due, "due": due, "attempt": 1} if due <= self._now else None

    def _write(self, jobs, record):
        stored = {key: value for key, value in record.items() if value}
        return jobs.make_save(Section.SCHEDULES, self._name, stored)
