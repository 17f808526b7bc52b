"""The replicas of a history, kept as a Deployment would keep them."""

from functools import partial

from aioleader._core.timing import Timing
from tests.simulation.fleet import slowest_promised_rate
from tests.simulation.moments import Moment
from tests.simulation.overrun import EXIT
from tests.simulation.pods import Pod
from tests.simulation.shards.jobs import SavingJobs
from tests.simulation.shards.replica import ShardReplica

# Duration, deadline, retry period and grace. A history costs what its renewals cost, so these
# renew as rarely as they can without looking silent.
TIMINGS = [
    Timing.checked(*timing)
    for timing in [
        (3, 2, 1.2, 1),
        (3, 2, 1.4, 20),
        (4, 3, 1.8, 0),
        (4, 2, 1.5, 20),
        (6, 4, 2.5, 2),
    ]
]
COUNTS = [1, 2, 3, 4, 5, 7]
MOST_ALIVE = 5


class Fleet:
    def __init__(self, world, family):
        random = self._random = world.random
        self.timings = random.sample(TIMINGS, random.choice([1, 2, 2]))
        self.scale = sum(timing.lease_duration for timing in self.timings) / len(self.timings)
        self.count = random.choice(COUNTS)  # Of the replicas that start from now on.
        self.settle = random.choice([0, 0, 0.2, 0.5]) * self.scale
        self.everyone = []
        self.is_calm = self.saves_pause = False
        self._world, self._family = world, family
        self._noise = random.choice(family.noise)
        self._drifts = random.random() < family.drifting
        self._in_pods = random.random() < family.in_pods
        saving = random.randint(1, 2) if random.random() < family.saving else 0
        self._jobs = family.jobs(self, world) if family.jobs else SavingJobs(self, world, saving)

    @property
    def alive(self):
        return [process for process in self.everyone if process.alive]

    def calm_down(self):
        self.is_calm, self._noise = True, 0
        for process in self.everyone:
            process.link.noise = 0

    def start(self):
        """Start a replica, and another in its place after its exit."""
        world, random = self._world, self._random
        name, timing = f"p{len(self.everyone) + 1}", random.choice(self.timings)
        slowest = slowest_promised_rate(timing, beside_go=False) if self._drifts else 1.0
        if self._family.strict:  # A slower clock would bring the exit after the expiry.
            slowest = max(slowest, 1 - EXIT * (1 - timing.renew_deadline / timing.lease_duration))
        may_watch = random.random() < 0.9
        replica = ShardReplica(
            world,
            name,
            timing,
            self.count,
            self.settle,
            identity=random.choice([name, name, "same"]),
            may_watch=may_watch,
            has_versions=len(self.everyone) % 3 != 1,  # The others list, as older replicas do.
            rate=random.choice([1.0, slowest, random.uniform(slowest, 1)]),
        )
        replica.monitor.may_watch, replica.monitor.clocks_drift = may_watch, self._drifts
        replica.cleanup = random.choice([0, 0.02, 0.1, 0.5]) * random.random() * self.scale
        replica.skew = random.choice([0, 1, -7200, 7200]) * random.random()
        replica.link.noise = self._noise
        replica.work.overrun.exit_on = "overrun" if self._family.strict else None
        replica.work.on_started = partial(self._jobs.start, replica)
        replica.on_exit = self.start_later
        if self._in_pods:
            Pod(world, name).start(replica, fast_failover=random.random() < 0.9)
        self.everyone.append(replica)
        world.note(name, "starts with", self.count, "shards,", timing, "and the rate", replica.rate)
        world.disturb()
        world.reach(Moment.STARTED, replica)
        return replica

    def start_later(self):
        delay = self._random.random() ** 2 * self.scale / 2
        self._world.disturb(delay)
        self._world.after(delay, self.start)
