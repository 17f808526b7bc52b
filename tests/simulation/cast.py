"""The processes of a history. Each has a seat, in which another starts when it has gone."""

from functools import partial

import attrs

from aioleader._core.timing import Timing
from tests.simulation.client_go import GoReplica
from tests.simulation.moments import Moment
from tests.simulation.replica import Replica

# Duration, deadline, retry period and grace. Only their ratios to each other and to one second
# matter, and a history costs what its renewals cost: so most of these renew rarely.
TIMINGS = [
    Timing.checked(*timing)
    for timing in [
        (2, 1, 0.45, 1),
        (3, 2, 0.8, 20),
        (3, 2, 1.6, 0),
        (4, 3, 1.5, 2),
        (4, 2, 1.2, 20),
        (6, 3, 2, 3),
        (8, 6, 2, 20),
    ]
]


def slowest_promised_rate(timing, beside_go):
    """How slow a holder's clock may be, as a share of the fastest. See docs/guarantees.md."""
    return (timing.renew_deadline + beside_go) / timing.lease_duration


class Cast:
    def __init__(self, world, family):
        random = self._random = world.random
        self.timings = random.sample(TIMINGS, random.choice([1, 2, 2, 3]))
        self.scale = sum(timing.lease_duration for timing in self.timings) / len(self.timings)
        self.gophers = random.choice(family.gophers)
        self.closed_until = 0.0  # No process starts before this.
        self.everyone = []
        self._world, self._family = world, family
        self._noise = random.choice(family.noise)
        self._drifts = random.random() < family.drifting

    @property
    def alive(self):
        return [process for process in self.everyone if process.alive]

    @property
    def holder(self):
        """The living process whose write the Lease shows, if any."""
        tenure = self._world.store.head.tenure
        return tenure.owner if tenure and tenure.owner.alive else None

    def calm_down(self):
        self._noise = 0
        for process in self.everyone:
            process.link.noise = 0

    def fill(self, seat, is_go=False, timing=None):
        """Start a process in `seat`, now and again after each exit."""
        if (wait := self.closed_until - self._world.now) > 0:
            self._world.disturb(wait)
            self._world.at(self.closed_until, self.fill, seat, is_go, timing)
            return None
        process = self.start(seat, is_go, timing)
        process.on_exit = partial(self._refill, seat, is_go, timing)
        return process

    def _refill(self, *seat):
        delay = self._random.random() ** 2 * self.scale
        self._world.disturb(delay)
        self._world.after(delay, self.fill, *seat)

    def start(self, seat, is_go=False, timing=None):
        world, random = self._world, self._random
        name, timing = f"{seat}{len(self.everyone) + 1}", timing or random.choice(self.timings)
        process = self._go(name, timing) if is_go else self._replica(seat, name, timing)
        process.skew = random.choice([0, 1, -7200, 7200]) * random.random()
        process.link.noise = self._noise
        self.everyone.append(process)
        rate = ("and a clock rate of", process.rate) if self._drifts else ()
        world.note(process.name, "starts with a duration of", timing.lease_duration, *rate)
        world.disturb()
        world.reach(Moment.STARTED, process)
        return process

    def _go(self, name, timing):
        if self._random.random() < 0.4:  # An eager one finds any gap that is left to it.
            timing = attrs.evolve(timing, retry_period=timing.retry_period / 4)
        gopher = GoReplica(self._world, f"go-{name}", timing, self._rate(timing))
        gopher.releases = not self._family.strict  # Its release may blank another's claim.
        return gopher

    def _replica(self, seat, name, timing):
        random, family = self._random, self._family
        identity, may_watch = random.choice([seat, seat, "a", name]), random.random() < 0.75
        replica = Replica(self._world, name, timing, identity, may_watch, self._rate(timing))
        replica.work.exits_on_overrun = family.strict
        if not (family.strict and self._drifts):  # Drift may leave no time for a cleanup.
            replica.cleanup = random.choice([0, 0.3, 1, 1, 2]) * random.random() * self.scale
        return replica

    def _rate(self, timing):
        if not self._drifts:
            return 1.0
        slowest = slowest_promised_rate(timing, self.gophers > 0) / self._family.drift_excess
        return self._random.choice([1.0, slowest, self._random.uniform(slowest, 1)])
