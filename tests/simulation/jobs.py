"""Work that saves: checkpoints, and a schedule that is carried out as `_runtime/schedules.py` does.

A job is a generator. It yields seconds to sleep, or a `Save`, and is sent that one's error.
"""

from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.saved import Section
from aioleader._core.schedule import LONGEST_CLOCK_ERROR, Mark, Wait
from tests.simulation.judge import Violation
from tests.simulation.moments import Moment
from tests.simulation.process import EPOCH
from tests.simulation.slots import SCHEDULE

PAUSE = 0.3  # After a failure.


@attrs.frozen
class Unsettled:
    job: object
    serial: int
    since: float


class Jobs:
    """Those of one term. They run on through its cleanup, and are dropped when that is over."""

    def __init__(self, replica):
        self.over = False
        self._replica, self._world, self._ledger = replica, replica.world, replica.world.ledger
        self._tenure, self._random = replica.conduct.tenure, replica.world.random
        self._unsettled = {}
        self._last_serial = {}  # By section.
        self._stopped_at = None
        self._check_loads()

    def start(self, job):
        self._world.after(0, self._replica.run, self._resume, job, None)

    def stop(self):
        if self._stopped_at is None:
            self._stopped_at = self._replica.clock

    def settle(self, settled):
        if waiting := self._unsettled.pop(settled.save, None):
            self._world.note(self._replica.name, f"#{waiting.serial}", settled.error or "is saved")
            if not settled.error:
                self._ledger.confirm(settled.save, waiting.serial)
                self._check_loads()
            self._world.after(0, self._replica.run, self._resume, waiting.job, settled.error)

    def check_progress(self):
        long_ago = self._world.now - 2 * self._replica.timing.retry_period
        oldest = min((each.since for each in self._unsettled.values()), default=inf)
        if max(oldest, self._world.store.refuses_until) < long_ago:
            raise Violation("prompt save", f"{self._replica} renews, and leaves a save waiting")

    def _check_loads(self):
        saved = {section: self._replica.campaign.saved(section) for section in Section}
        self._ledger.loaded(self._tenure, saved)

    def _resume(self, job, error):
        try:
            wish = None if self.over else job.send(error)
        except StopIteration:
            return
        if isinstance(wish, m.Save):
            self._unsettled[wish] = Unsettled(job, self._last_serial[wish.section], self._world.now)
            self._replica.save(wish)
            self._world.reach(Moment.SAVE_MADE, self._replica)
        elif wish is not None:
            self._world.after(wish, self._replica.run, self._resume, job, None)

    def make_save(self, section, key, value):
        serial = self._ledger.issue(self._tenure, section, key, removes=value is None)
        self._last_serial[section] = serial
        return m.Save(section, key, None if value is None else value | {"n": serial})

    # The jobs.

    def checkpoints(self, keys, longest_pause):
        """It does not ask whether the term is still valid, so that the core has to refuse."""
        random = self._random
        while True:
            yield longest_pause * random.random() ** 2
            value = None if random.random() < 0.1 else {}
            yield self.make_save(Section.STATE, random.choice(keys), value)

    def flood(self, key, seconds):
        """One save after the other with no pause, whether they fail or not."""
        until = self._world.now + seconds
        while self._world.now < until and self._stopped_at is None:
            yield self.make_save(Section.STATE, key, {})

    def scheduled(self, schedule, longest_run):
        replica, unsaved = self._replica, None
        while self._stopped_at is None and replica.conduct.valid:
            if abs(replica.wall - EPOCH - self._world.now) > LONGEST_CLOCK_ERROR:
                replica.fail_job()
                return
            stored = replica.campaign.saved(Section.SCHEDULES).values.get(SCHEDULE)
            step, unsaved = schedule.plan(Mark.decode(stored), self._now, unsaved), None
            if isinstance(step, Wait):
                yield min((step.until - self._now) / 1000, 2)
                continue
            if step.dropped:
                self._world.note(replica.name, "logs", step.dropped)
                self._ledger.slots.logged.append((step.dropped.first, step.dropped.last))
            error = yield self._save_mark(step.mark)
            if error:
                unsaved = step
                yield PAUSE
            elif step.mark.attempt and replica.conduct.valid:
                yield from self._try(schedule, step.mark, longest_run)

    def _try(self, schedule, mark, longest_run):
        replica, slots = self._replica, self._ledger.slots
        serial = self._last_serial[Section.SCHEDULES]
        self._world.note(replica.name, f"starts try {mark.attempt} of the slot {mark.due}")
        if not self._tenure.displaced:  # Else it may work beside another, which is judged apart.
            slots.started(mark, serial, self._ledger.has_landed(serial), schedule.attempts)
        self._world.reach(Moment.RUN_STARTED, replica)
        ends_at = self._world.now + longest_run * self._random.random() ** 2
        while self._world.now < ends_at and not self._grace_is_over:
            yield min(ends_at - self._world.now + 1e-6, 0.1)
        if not replica.conduct.valid:
            return
        if self._grace_is_over:
            slots.cut_short_by_stop(mark, serial)
            yield self._save_mark(schedule.cut_short_by_stop(mark))
        elif self._random.random() < 0.25:  # It raises.
            yield PAUSE if schedule.has_tries_left(mark) else 0
        else:
            yield from self._record_finish(mark.finished(self._now))

    def _record_finish(self, mark):
        while self._replica.conduct.valid:
            save = self._save_mark(mark)
            self._ledger.slots.finishes[save.value["n"]] = mark.due
            if not (yield save):
                return
            yield PAUSE

    @property
    def _grace_is_over(self):
        replica, since = self._replica, self._stopped_at
        return since is not None and replica.clock >= since + replica.timing.shutdown_grace

    def _save_mark(self, mark):
        return self.make_save(Section.SCHEDULES, SCHEDULE, mark.encode())

    @property
    def _now(self):
        return round(self._replica.wall * 1_000_000) // 1000
