"""The promises that each member keeps by itself, checked on the requests that it sends."""

from collections import defaultdict
from math import inf

from aioleader._core import messages as m
from aioleader._core.shards.messages import ListCheckpoints
from aioleader._core.store import Purpose
from tests.simulation.limits import Violation
from tests.simulation.shards.knowledge import Knowledge
from tests.simulation.shards.limits import ShardLimit

BURST, RATE = 20, 20  # Requests for one Lease: at once, and in each second beyond that.


class Monitor:
    def __init__(self, world, replica):
        self.knowledge = Knowledge(world)
        self.queued = []  # Its requests that wait in its own queue.
        self.may_watch = True
        self.clocks_drift = False  # To the others, a seat whose clock is slow may look silent.
        self._world, self._replica = world, replica
        self._spent_until = defaultdict(float)
        self._renewal_due = 0.0
        self._checkpoints_listed_at = -inf

    def stepped(self, wake_at):
        if wake_at <= self._replica.clock:
            self._fail("no spinning", f"wants to wake at {wake_at:.3f}")

    def requested(self, request):
        now, lease = self._world.now, request.route and request.route.lease
        spent_until = self._spent_until[lease] = max(self._spent_until[lease], now) + 1 / RATE
        if (spent_until - now) * RATE > BURST:
            self._fail("no spinning", f"floods the store with requests for {lease or 'lists'}")
        if any((each.id, each.route) == (request.id, request.route) for each in self.queued):
            self._fail("no copies", "repeats a request that has not left its own queue")
        if not self._is_routine(request):
            self._world.busy_at = now

    def _is_routine(self, request):
        """At rest there is one renewal in each retry period, and one list in each minute."""
        if type(request) is ListCheckpoints:
            last, self._checkpoints_listed_at = self._checkpoints_listed_at, self._replica.clock
            return self._replica.clock >= last + 60 > -inf
        if type(request) is m.ListLeases:
            if self.may_watch and self.clocks_drift and self._world.now > self._world.calm_at:
                self._world.judge.skip(ShardLimit.SLOW_SEAT, "rest")
            return self.clocks_drift or not self.may_watch
        if request.purpose is not Purpose.RENEW:
            return False
        clock, due = self._replica.clock, self._renewal_due
        self._renewal_due = clock + self._replica.timing.retry_period
        return abs(clock - due) < 1e-6

    def finished(self):
        if self._replica.work.work_runs:
            self._fail("release after work", "leaves while its work runs")

    def _fail(self, check, detail):
        raise Violation(check, f"{self._replica} {detail}")
