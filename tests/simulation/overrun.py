"""The end of a process whose work will not stop, as `_runtime/terms/enforcer.py` brings it."""

from tests.simulation.limits import Limit

EXIT = 0.15  # The share of the time from the deadline to the expiry that is left at the exit.
AFTER_WAKING = 0.5  # The seconds that work has to end, if its process was frozen at that time.


class OverrunExit:
    """Ends `process` just before the expiry, if `work.work_runs` by then.

    By default it spares a process that is frozen, or whose loop is blocked by something other than
    the work. With `exit_on = "overrun"` every freeze counts as a blocked loop, which is ended too.
    """

    def __init__(self, process, work):
        self.exit_on = None
        self._process, self._world, self._work = process, process.world, work
        self._latest = None
        self._blocks_loop_until = 0.0
        self._due_at = self._spared_until = 0.0

    @property
    def excuse(self):
        """The limit that lets the work run now, although its term has expired; or `None`."""
        if self._world.now <= self._spared_until:
            return Limit.FROZEN
        is_slow = self._process.rate < 1 and self._world.now <= self._due_at
        return Limit.SLOW_CLOCK if is_slow else None

    def follow(self, action):
        """The work relies on this `Begin` or `Extend` from now on."""
        self._latest = action
        due = action.expiry - EXIT * (action.expiry - action.deadline)
        self._due_at, self._spared_until = self._process.world_time(due), 0.0
        self._world.at(self._due_at, self._check, action)

    def block_loop(self, seconds):
        """The work makes a blocking call."""
        self._blocks_loop_until = self._world.now + seconds
        self._process.freeze(seconds)

    def _check(self, action):
        process, now = self._process, self._world.now
        if action is not self._latest or not self._work.work_runs or self.exit_on == "never":
            return
        is_asleep = now < process.frozen_until and now >= self._blocks_loop_until
        if is_asleep and self.exit_on != "overrun":
            self._spared_until = process.frozen_until + AFTER_WAKING / process.rate
            self._world.at(self._spared_until, self._check, action)
        else:
            # Safety rule: overrun-ends-process
            process.exit()
