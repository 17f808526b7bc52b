"""What can happen to any process: it freezes, it dies, and its clocks are wrong."""

from math import inf, nextafter

from tests.simulation.link import Link

EPOCH = 1_800_000_000.0


class Process:
    """`rate` is the speed of its monotonic clock. The world's time is that of the fastest clock
    there can be, so no rate is above 1."""

    longest_delay = 0.0  # How long it may leave a free Lease to a candidate that is preferred.

    def __init__(self, world, name, timing, rate=1.0):
        self.world, self.name, self.timing, self.rate = world, name, timing, rate
        self.link = Link(world, timeout=timing.renew_deadline / rate)
        self.alive = True
        self.skew = 0.0
        self.identity = name
        self.pod = None
        self.process_id = None  # With fast failover, how others can follow it.
        self.on_exit = lambda: None
        self.frozen_until = 0.0

    def __str__(self):
        return self.name

    @property
    def clock(self):
        return self.world.now * self.rate

    @property
    def wall(self):
        return EPOCH + self.clock + self.skew

    def world_time(self, clock):
        """When its clock reaches `clock`."""
        time = clock / self.rate
        while time * self.rate < clock:
            time = nextafter(time, inf)
        return time

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self.world.now + seconds)
        self.world.disturb(seconds)

    def exit(self):
        if self.alive:
            self.alive = False
            self.world.note(self.name, "is gone")
            self.world.judge.work_ended(self)
            if self.pod:
                self.pod.on_exit(self)
            self.on_exit()

    def run(self, function, *arguments):
        """Call `function` in this process. What piles up while it is frozen runs in any order."""
        world = self.world
        if world.now < self.frozen_until:
            thaw = self.frozen_until + world.random.random() / 1000
            world.at(thaw, self.run, function, *arguments)
        elif self.alive:
            function(*arguments)
