"""The processes of a history. Each has a seat, in which another starts when it has gone."""

from functools import partial

import attrs

from aioleader._core.schedules.schedule import MISSED, Schedule
from aioleader._core.schedules.timetable import Grid
from aioleader._core.timing import Timing
from tests.simulation.client_go import GoReplica
from tests.simulation.moments import Moment
from tests.simulation.pods import Pod
from tests.simulation.replica import Replica
from tests.simulation.scheduled import ReleasedScheduled, Scheduled
from tests.simulation.slots import NAMES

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
LEAKS = ["shareProcessNamespace", "hostPID", "ephemeral"]


def slowest_promised_rate(timing, beside_go):
    """How slow a holder's clock may be, as a share of the fastest. See docs/guarantees.md."""
    return (timing.renew_deadline + beside_go) / timing.lease_duration


class Fleet:
    def __init__(self, world, family):
        random = self._random = world.random
        self.timings = random.sample(TIMINGS, random.choice([1, 2, 2, 3]))
        self.scale = sum(timing.lease_duration for timing in self.timings) / len(self.timings)
        self.go_replicas = random.choice(family.go_replicas)
        self.closed_until = 0.0  # No process starts before this.
        self.everyone = []
        self._world, self._family = world, family
        self._noise = random.choice(family.noise)
        self._drifts = random.random() < family.drifting
        self._names = NAMES if family.renames and random.random() < family.renames else NAMES[:1]
        self._released = family.requests and random.choice([0, 0.4])  # The share of replicas.
        self._schedules = self._draw_schedules() if family.saves else []
        self._skews = [0, 1, -4, 4, -4, 4, -20, 20, 200] if family.saves else [0, 1, -7200, 7200]

    @property
    def alive(self):
        return [process for process in self.everyone if process.alive]

    @property
    def holder(self):
        """The living process whose write the Lease shows, if any."""
        true_term = self._world.store.head.true_term
        return true_term.owner if true_term and true_term.owner.alive else None

    def calm_down(self):
        self._noise, self._skews = 0, [0] if self._schedules else self._skews
        for process in self.everyone:
            process.link.noise = 0
            if self._schedules:  # With a wrong clock it would give up every term.
                process.skew = 0

    def fill(self, seat, is_go=False, timing=None):
        """Start a process in `seat`, now and again after each exit."""
        if (wait := self.closed_until - self._world.now) > 0:
            self._world.disturb(wait)
            self._world.at(self.closed_until, self.fill, seat, is_go, timing)
            return None
        process = self.start(seat, is_go, timing)
        process.on_exit = partial(self._refill, seat, is_go, timing)
        return process

    def _refill(self, seat, is_go, timing):
        delay = self._random.random() ** 2 * self.scale
        if self._family.pods and self.go_replicas:  # As when the pod's image is changed.
            is_go = self._random.random() < 0.4
        self._world.disturb(delay)
        self._world.after(delay, self.fill, seat, is_go, timing)

    def start(self, seat, is_go=False, timing=None, plain=False):
        """Start a process. A `plain` one is sure to be in a pod whose status can prove its
        death."""
        world, random = self._world, self._random
        name, timing = f"{seat}{len(self.everyone) + 1}", timing or random.choice(self.timings)
        pod = self._pod_for(seat, name, plain) if self._family.pods else None
        identity = pod and self._identity_in(pod, name, is_go)
        if is_go:
            process = self._go(name, timing, identity)
        else:
            process = self._replica(seat, name, timing, identity)
        if pod:
            pod.start(process, not is_go and (plain or random.random() < 0.9))
        process.skew = random.choice(self._skews) * random.random()
        process.link.noise = self._noise
        self.everyone.append(process)
        rate = ("and a clock rate of", process.rate) if self._drifts else ()
        world.note(process.name, "starts with a duration of", timing.lease_duration, *rate)
        world.disturb()
        world.reach(Moment.STARTED, process)
        return process

    def _pod_for(self, seat, name, plain):
        pod = self._world.pods.get(seat)
        if pod and not (pod.process and pod.process.alive):
            return pod
        leaks = not plain and self._random.random() < self._family.leaky_pods
        return Pod(
            self._world, name if pod else seat, self._random.choice(LEAKS) if leaks else None
        )

    def _identity_in(self, pod, name, is_go):
        """Use the pod's name, unless a Go replica would then share its identity with a living
        process. It would take that one's Lease for its own."""
        namesakes = [process for process in self.alive if process.identity == pod.name]
        clash = any(is_go or isinstance(process, GoReplica) for process in namesakes)
        return name if clash else pod.name

    def _go(self, name, timing, identity):
        # A Go replica that polls fast takes any Lease that looks free, however briefly.
        if self._random.random() < 0.4:
            timing = attrs.evolve(timing, retry_period=timing.retry_period / 4)
        go_replica = GoReplica(self._world, f"go-{name}", timing, self._rate(timing))
        go_replica.identity = identity or go_replica.name
        # Its release may clear a Lease that another process holds.
        go_replica.releases = not self._family.strict
        return go_replica

    def _replica(self, seat, name, timing, identity):
        random, family = self._random, self._family
        identity = identity or random.choice([seat, seat, "a", name])
        may_watch = random.random() < 0.75
        kind = self._kind_for(seat)
        replica = kind(self._world, name, timing, identity, may_watch, self._rate(timing))
        replica.work.overrun.exit_on = "overrun" if family.strict else None
        if family.sound_network:  # So that each stop ends in a release.
            replica.cleanup = 0.3 * random.random()
        elif not (family.strict and self._drifts):  # Drift may leave no time for a cleanup.
            replica.cleanup = random.choice([0, 0.3, 1, 1, 2]) * random.random() * self.scale
        if self._schedules:
            known_as = random.choice(self._names)
            is_released = self._released and random.random() < self._released
            kind = ReleasedScheduled if is_released else Scheduled
            scheduled = replica.schedule = kind(replica, random.choice(self._schedules), known_as)
            replica.on_step = scheduled.stepped
            replica.work.on_term = partial(self._start_jobs, scheduled)
        return replica

    def _kind_for(self, seat):
        return Replica

    def _draw_schedules(self):
        """Draw one schedule, or two versions of it that differ in their slots."""
        random = self._random
        missed, attempts = random.choice(MISSED), random.choice([1, 2, 3])
        may_differ = len(self._names) == 1 and not self._released
        periods = random.sample([1, 2, 3], random.choice([1, 1, 2]) if may_differ else 1)
        delay = random.choice([None, None, 0, 1500])
        return [Schedule(Grid(every), missed, attempts, 2000, delay) for every in periods]

    def _start_jobs(self, scheduled, jobs):
        scheduled.start(jobs, longest_run=self._random.choice([0.1, 1, 4]))
        for keys in self._random.choice([[], ["x"], ["xy"], ["x", "xy"]]):
            jobs.start(jobs.checkpoints(keys, longest_pause=self.scale))

    def _rate(self, timing):
        if not self._drifts:
            return 1.0
        slowest = slowest_promised_rate(timing, self.go_replicas > 0) / self._family.drift_excess
        return self._random.choice([1.0, slowest, self._random.uniform(slowest, 1)])
