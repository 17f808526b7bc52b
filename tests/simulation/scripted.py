"""The simulation's world with no random faults, for the tests of the core. The judge checks those
too."""

from aioleader._core import messages as m
from aioleader._core.timing import Timing
from tests.simulation.client_go import GoReplica
from tests.simulation.replica import Replica
from tests.simulation.world import World

MOMENT = 0.05  # Enough for a few round trips.


class ScriptedReplica(Replica):
    @property
    def leads(self):
        return self.monitor.valid

    @property
    def tokens(self):
        return [action.token for _, action in self.actions if isinstance(action, m.Begin)]

    @property
    def endings(self):
        return [action.reason for _, action in self.actions if isinstance(action, m.End)]

    def times(self, kind, since=0):
        return [time for time, action in self.actions if isinstance(action, kind) and time >= since]


class ScriptedWorld(World):
    def join(
        self, name, *timings, cleanup=0, identity=None, may_watch=True, rate=1, skew=0, **options
    ):
        """Start a replica; at 15/10/2 s by default."""
        replica = ScriptedReplica(
            self, name, Timing.checked(*timings, **options), identity, may_watch, rate
        )
        replica.cleanup, replica.skew = cleanup, skew
        self.wait()
        return replica

    def join_go(self, *timings):
        go_replica = GoReplica(self, "go", Timing.checked(*timings))
        self.wait()
        return go_replica

    def wait(self, seconds=MOMENT):
        self.run(seconds)

    def until(self, time):
        self.run(time - self.now)

    def wait_for_holder(self, holder):
        give_up_at = self.now + 60
        while self.holder != holder:
            assert self.now < give_up_at
            self.wait()

    @property
    def holder(self):
        return self.store.record.spec.holder


def pair(seed=0, **options):
    """A world in which `a` has just begun to lead, and `b` follows. `options` are for `a`."""
    world = ScriptedWorld(seed)
    return world, world.join("a", **options), world.join("b")


def takes_over(world, replica, after):
    """Whether `replica` begins to lead `after` so many seconds from now, and no sooner."""
    start, terms = world.now, len(replica.tokens)
    world.wait(after + 0.2)
    began = replica.times(m.Begin)[terms:]
    return len(began) == 1 and began[0] > start + after - 0.2
