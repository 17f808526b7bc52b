"""One history: a cast and a storm of faults drawn from a seed, then calm until someone leads."""

from functools import partial

import attrs

from aioleader._core.record import Record
from aioleader._core.timing import Timing
from tests.simulation import faults
from tests.simulation.client_go import GoReplica
from tests.simulation.judge import Violation
from tests.simulation.replica import Replica
from tests.simulation.store import HAND
from tests.simulation.world import World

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


def liveness_bound(timings):
    """How long after the last fault a leader is sure to have been confirmed.

    One duration may go by on an outdated view, until the takeover conflicts; a second one on the
    record that is read then; and a retry period before each, in back-off or between polls.
    """
    duration = max(timing.lease_duration for timing in timings)
    return 2 * duration + 2 * max(timing.retry_period for timing in timings)


class History:
    def __init__(self, seed):
        self.seed = seed
        self.world = World(seed)
        self.recovery = None  # The time from calm to a leader, as a share of the bound.
        random = self._random = self.world.random
        self._timings = random.sample(TIMINGS, random.choice([1, 2, 2, 3]))
        self._scale = sum(timing.lease_duration for timing in self._timings) / len(self._timings)
        self._noise = random.choice([0, 0, 0.05, 0.3])
        self._seats = "abcde"[: random.choice([2, 2, 3, 3, 3, 4, 5])]
        self._stormy = True
        self._cast = {}
        self._births = 0

    def run(self):
        """Raises `Violation` if a promise is broken."""
        world, random = self.world, self._random
        storm = self._scale * random.uniform(1, 3)
        if random.random() < 0.2:
            world.store.write(Record(), HAND)
        self._draw_cast(storm)
        self._draw_faults(storm)
        if random.random() < 0.35:
            self._draw_ambush(storm)
        world.run(storm)
        self._calm_down()

    def _draw_cast(self, storm):
        random = self._random
        gophers = random.choice([0, 0, 0, 1, 1, 2])
        for index, seat in enumerate(self._seats):
            is_go = 0 < index <= gophers
            start = random.random() * (storm if index > 1 else 0.5)
            self.world.at(start, self._start, seat, is_go)

    def _start(self, seat, is_go):
        world, random = self.world, self._random
        self._births += 1
        name, timing = f"{seat}{self._births}", random.choice(self._timings)
        if is_go:
            if random.random() < 0.4:  # An eager one finds any gap that is left to it.
                timing = attrs.evolve(timing, retry_period=timing.retry_period / 4)
            process = GoReplica(world, f"go-{name}", timing)
        else:
            identity = random.choice([seat, seat, "a", name])
            process = Replica(world, name, timing, identity, may_watch=random.random() < 0.75)
            process.cleanup = random.choice([0, 0.3, 1, 1, 2]) * random.random() * self._scale
        process.skew = random.choice([0, 1, -7200, 7200]) * random.random()
        process.link.noise = self._noise if self._stormy else 0
        process.on_exit = partial(self._restart, seat, is_go)
        self._cast[seat] = process
        world.note(process.name, "starts with a duration of", timing.lease_duration)
        world.disturb()

    def _restart(self, seat, is_go):
        delay = self._random.random() ** 2 * self._scale
        self.world.disturb(delay)
        self.world.after(delay, self._start, seat, is_go)

    def _draw_faults(self, storm):
        """Each history keeps to a few kinds, so that they meet each other and themselves."""
        random = self._random
        kinds = random.sample(faults.NETWORK, 2) + random.sample(faults.PROCESS, 2)
        kinds += random.sample(faults.REPLICA_ONLY + faults.HARMLESS_EDITS, 2)
        if random.random() < 0.6:
            kinds += random.choices(faults.EDITS, k=3)
        if random.random() < 0.15:
            kinds += [faults.restore] * 2
        time = 0.0
        for _ in range(random.randint(3, 14)):
            time += random.choice([0.01, 0.5]) * random.random()
            if time >= storm or random.random() < 0.5:
                time = random.random() * storm
            self.world.at(time, self._strike, random.choice(kinds))

    def _draw_ambush(self, storm):
        """The worst times for edits: the holder cannot hear of them, followers are out of date,
        and a newcomer takes the Lease and releases it."""
        world, random = self.world, self._random
        time = random.uniform(0.3, 0.7) * storm
        world.at(time * random.random(), self._strike, faults.lossy_watch)
        world.at(time, self._isolate_holder)
        for edit in random.choices(faults.EDITS, k=random.randint(0, 3)):
            time += 0.2 * random.random()
            world.at(time, self._strike, edit)
        world.at(time + 0.1 * random.random(), self._visit)

    def _isolate_holder(self):
        if tenure := self.world.store.head.tenure:
            self.world.note("FAULT", "isolates", tenure.owner)
            tenure.owner.cleanup = seconds = tenure.owner.timing.lease_duration
            faults.black_hole(tenure.owner, seconds)

    def _visit(self):
        if len(self._seats) < 5:
            visitor = Replica(self.world, "guest", TIMINGS[0])
            self.world.after(self._random.choice([0.05, 2.1]), visitor.stop)
            self.world.disturb(2.2)

    def _strike(self, fault):
        world, random = self.world, self._random
        targets = [process for process in self._cast.values() if process.alive]
        if fault in faults.REPLICA_ONLY:
            targets = [process for process in targets if isinstance(process, Replica)]
        if not targets:
            return
        tenure = world.store.head.tenure
        hits_holder = tenure and tenure.owner in targets and random.random() < 0.6
        target = tenure.owner if hits_holder else random.choice(targets)
        seconds = random.random() * 1.6 * self._scale
        world.note("FAULT", fault.__name__, "at", target, "for", seconds)
        fault(target, seconds)

    def _calm_down(self):
        world, bound = self.world, liveness_bound(self._timings)
        self._stormy = False
        for process in self._cast.values():
            process.link.noise = 0
        world.disturb()
        world.note("", "no new faults from here on")
        world.judge.on_leader = partial(self._on_leader, bound)
        while not world.over:
            if (left := world.calm_at + bound - world.now) <= 1e-9:
                raise Violation("liveness", f"no leader {bound} s after {world.calm_at:.3f}")
            world.run(left)

    def _on_leader(self, bound, sent):
        if sent > self.world.calm_at:
            self.recovery = (self.world.now - self.world.calm_at) / bound
            self.world.over = True
