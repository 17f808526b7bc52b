"""The world of shards with no random faults, for the tests of the core. Its judge excuses
nothing."""

import attrs

from aioleader._core import messages as m
from aioleader._core.saved import Section
from aioleader._core.shards.keys import Key, shard_of
from aioleader._core.shards.table import read_table, table_text
from aioleader._core.timing import Timing
from tests.simulation.shards.replica import ShardReplica
from tests.simulation.shards.store import NAMES
from tests.simulation.shards.world import ShardWorld

MOMENT = 0.2  # Enough for a whole move.


class ScriptedReplica(ShardReplica):
    @property
    def shards(self):
        return set(self.work.owned) - self.work.stopping

    @property
    def seat(self):
        """The Lease of its last term."""
        return self.world.store[self.work.seat]

    def did(self, kind, since=0):
        return [each for time, each in self.actions if isinstance(each, kind) and time >= since]

    def table_writes(self, since=0):
        return [each for each in self.did(m.Write, since) if each.route.lease == NAMES.table]

    def load(self, shard):
        self.work.load(self.work.owned[shard])
        self.world.wait()
        return self.campaign.saved(shard, Section.STATE).values

    def run_key(self, key):
        """Start the work of `key`, and return what it loads."""
        shard = self.work.owned[shard_of(key, self.options.count)]
        self.work.load(self.work.start_key(shard, key))
        self.world.wait()
        return self.campaign.saved(key, Section.STATE).values

    def last_error(self):
        return self.did(m.SaveAnswered)[-1].error

    def save_to(self, unit, key="x"):
        self.work.save((self.work.keys | self.work.owned)[unit], key)
        self.world.wait(2 * MOMENT)  # After a conflict there is a pause.


class ScriptedWorld(ShardWorld):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.judge.strict = True

    def start(self, name, *timings, count=4, settle=0, cleanup=0, grace=20, **options):
        """At 15/10/2 s by default."""
        timing = Timing.checked(*timings, shutdown_grace=grace)
        replica = ScriptedReplica(self, name, timing, count, settle, **options)
        replica.cleanup = cleanup
        return replica

    def join(self, name, *timings, **options):
        replica = self.start(name, *timings, **options)
        self.wait()
        return replica

    def wait(self, seconds=MOMENT):
        self.run(seconds)

    def until(self, moment):
        """Run up to the step in which `moment` next comes to anyone."""
        self.on_next(moment, lambda _: setattr(self, "over", True))
        self.run(60)
        assert self.over
        self.over = False

    @property
    def table(self):
        return read_table(self.store.table.record.table)

    def edit(self, lease, **changes):
        lease.overwrite(attrs.evolve(lease.record, **changes))

    def edit_table(self, **changes):
        """Edit the table, and keep its checksum valid."""
        self.edit(self.store.table, table=table_text(attrs.evolve(self.table, **changes)))

    def checkpoints(self, shard, count=4):
        return self.store[NAMES.checkpoint(shard, count)]

    def lease_of(self, key):
        return self.store[NAMES.checkpoint_of(Key.of(key))]

    def stored(self, shard, count=4):
        """`None` if the shard has no checkpoint Lease."""
        record = self.checkpoints(shard, count).record
        return record and record.saved[Section.STATE].values

    def delete_all(self):
        for lease in self.store.existing:
            lease.delete()


def pair(seed=0, **options):
    """A world in which `a` has shards 0 and 1, and `b` has 2 and 3. `options` are for `a`."""
    world = ScriptedWorld(seed)
    a, b = world.join("a", **options), world.join("b")
    world.wait(options.get("cleanup", 0))
    assert (a.shards, b.shards) == ({0, 1}, {2, 3})
    return world, a, b


def gets_all(world, replica, after):
    """Whether `replica` starts the last shards `after` so many seconds, give or take a renewal."""
    before = replica.shards
    world.wait(after - 2.5)
    has_waited = replica.shards <= before
    world.wait(3)
    return has_waited and replica.shards == {0, 1, 2, 3}
