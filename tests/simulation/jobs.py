"""Work that saves. Checkpoints are here, and the schedule is in `scheduled.py`.

A job is a generator. It yields seconds to sleep, or a `Save`, and is sent that one's error.
"""

from math import inf

import attrs

from aioleader._core import messages as m
from aioleader._core.saved import Section
from tests.simulation.judge import Violation
from tests.simulation.moments import Moment


@attrs.frozen
class Unsettled:
    job: object
    serial: int
    since: float


class Jobs:
    """The jobs of one term. They run on through its cleanup, and are dropped when that is over."""

    def __init__(self, replica):
        self.over = False
        self._replica, self._world, self._save_checker = (
            replica,
            replica.world,
            replica.world.save_checker,
        )
        self._true_term, self._random = replica.monitor.true_term, replica.world.random
        self._unsettled = {}
        self._last_serial = {}  # By section.
        self._stopped_at = None
        self._check_loads()

    @property
    def is_stopping(self):
        return self._stopped_at is not None

    @property
    def grace_is_over(self):
        replica, since = self._replica, self._stopped_at
        return since is not None and replica.clock >= since + replica.timing.shutdown_grace

    def start(self, job):
        self._world.after(0, self._replica.run, self._resume, job, None)

    def stop(self):
        if self._stopped_at is None:
            self._stopped_at = self._replica.clock

    def answer(self, settled):
        if waiting := self._unsettled.pop(settled.save, None):
            self._world.note(self._replica.name, f"#{waiting.serial}", settled.error or "is saved")
            if not settled.error:
                self._save_checker.confirm(settled.save, waiting.serial)
                self._check_loads()
            self._world.after(0, self._replica.run, self._resume, waiting.job, settled.error)

    def check_progress(self):
        long_ago = self._world.now - 2 * self._replica.timing.retry_period
        oldest = min((each.since for each in self._unsettled.values()), default=inf)
        if max(oldest, self._world.store.refuses_until) < long_ago:
            raise Violation("prompt save", f"{self._replica} renews, and leaves a save waiting")

    def _check_loads(self):
        saved = {section: self._replica.campaign.saved(section) for section in Section}
        self._save_checker.loaded(self._true_term, saved)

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
        serial = self._save_checker.issue(self._true_term, section, key, removes=value is None)
        self._last_serial[section] = serial
        return m.Save(section, key, None if value is None else value | {"n": serial})

    # The jobs.

    def checkpoints(self, keys, longest_pause):
        """Save checkpoints without asking whether the term is still valid, so that the core has to
        refuse late saves."""
        random = self._random
        while True:
            yield longest_pause * random.random() ** 2
            value = None if random.random() < 0.1 else {}
            yield self.make_save(Section.STATE, random.choice(keys), value)

    def flood(self, key, seconds):
        """One save after the other with no pause, whether they fail or not."""
        until = self._world.now + seconds
        while self._world.now < until and not self.is_stopping:
            yield self.make_save(Section.STATE, key, {})
