"""One history: a fleet and its faults are drawn from a seed. Then faults stop until someone
leads."""

from functools import partial
from math import inf

from aioleader._core.record import Record
from tests.simulation import faults, pod_faults
from tests.simulation.fleet import Fleet
from tests.simulation.judge import Violation
from tests.simulation.replica import Replica
from tests.simulation.store import OUTSIDE_EDITOR
from tests.simulation.world import World


def liveness_bound(processes, hidden_restore=False, written_back=False):
    """How long after the last fault a leader is sure to have been confirmed.

    One duration may go by on an outdated view, until the takeover conflicts; a second one on the
    record that is read then; and a retry period before each, in back-off or between polls. Each
    of the two takeovers also waits out the follower's delay. A Lease that is gone after a restore
    shows its lower version only once it is made anew, which starts a third wait. So does a replica
    that writes saved data back to a blank Lease, since it marks that as held.
    """
    duration = max(process.timing.lease_duration for process in processes)
    retry_period = max(process.timing.retry_period for process in processes)
    turn = max(process.longest_delay for process in processes)
    waits = 2 + hidden_restore + written_back
    return waits * (duration + retry_period + turn) / min(process.rate for process in processes)


class History:
    def __init__(self, seed, family, make_world=World, make_fleet=Fleet):
        self.seed, self.family = seed, family
        self.world = make_world(seed)
        self.world.judge.strict = family.strict
        self.world.judge.sound_network = family.sound_network
        self.random = self.world.random
        self.fleet = make_fleet(self.world, family)
        self.recovery = None  # The time from calm to a leader, as a share of the bound.
        self._stormy = True
        self._gone_at = inf  # When the faults stopped, if they left no Lease.

    def run(self):
        """Raises `Violation` if a promise is broken."""
        self.family.scenario(self)
        self._calm_down()

    def random_faults(self):
        """The scenario of most families: a few seats, and faults of the family's kinds."""
        world, random, fleet = self.world, self.random, self.fleet
        length = fleet.scale * random.uniform(1, 3)
        if random.random() < 0.2:
            world.store.write(Record(), OUTSIDE_EDITOR)
        for index, seat in enumerate("abcde"[: random.choice([2, 2, 3, 3, 3, 4, 5])]):
            start = random.random() * (length if index > 1 else 0.5)
            world.at(start, fleet.fill, seat, 0 < index <= fleet.go_replicas)
        self.draw_faults(random.randint(3, 14), length)
        world.run(length)

    def draw_faults(self, number, within):
        """Half of the faults come at any time. The others are aimed at a `Moment`."""
        world, random = self.world, self.random
        kinds, time = self.family.draw_kinds(random), 0.0
        for _ in range(number):
            time += random.choice([0.01, 0.5]) * random.random()
            if time >= within or random.random() < 0.5:
                time = random.random() * within
            inject = partial(self.inject, random.choice(kinds))
            if random.random() < 0.5:
                world.after(time, inject)
            else:  # The fault is armed earlier, since it still has to wait for its moment.
                world.after(time / 2, world.on_next, random.choice(self.family.moments), inject)

    def inject(self, fault, target=None):
        """Let `fault` hit `target`, or someone else if it cannot: most often the holder."""
        random, holder, targets = self.random, self.fleet.holder, self.fleet.alive
        if fault in faults.REPLICA_ONLY:
            targets = [process for process in targets if isinstance(process, Replica)]
        if not targets or not self._stormy:
            return
        wipes = fault in faults.EDITS or fault is pod_faults.old_term_put_back
        if wipes and self.family.strict and not self._make_edit_known():
            return
        if target not in targets:
            hits_holder = holder in targets and random.random() < 0.6
            target = holder if hits_holder else random.choice(targets)
        seconds = self._draw_seconds(target)
        self.world.note("FAULT", fault.__name__, "at", target, "for", seconds)
        fault(target, seconds)

    def _draw_seconds(self, target):
        """Draw a fault's length: any, or one that ends near a deadline or the end of a follower's
        wait."""
        random, timing = self.random, target.timing
        if random.random() < 0.6:
            return random.random() * 1.6 * self.fleet.scale
        end = random.choice([timing.renew_deadline, timing.lease_duration])
        return (end - timing.retry_period * random.random()) / target.rate

    def _make_edit_known(self):
        """The limits on outside edits all concern a process that did not see the holder's term. So
        allow an edit only if every follower has seen that term, and start no process until it
        expires."""
        fleet, record = self.fleet, self.world.store.record
        followers = [process for process in fleet.alive if process is not fleet.holder]
        if any(process.monitor.knowledge.record != record for process in followers):
            return False
        fleet.closed_until = self.world.now + max(timing.lease_duration for timing in fleet.timings)
        if fleet.holder and self.random.random() < 0.5:
            self.inject(faults.black_hole, fleet.holder)
        return True

    def _calm_down(self):
        world = self.world
        self._stormy = False
        self.fleet.calm_down()
        world.disturb()
        world.note("", "no new faults from here on")
        world.judge.on_leader = self._on_leader
        if world.store.record is None:
            self._gone_at = world.now
        while not world.over:
            bound = self._bound()
            if (left := world.calm_at + bound - world.now) <= 1e-9:
                raise Violation("liveness", f"no leader {bound} s after {world.calm_at:.3f}")
            world.run(left)

    def _on_leader(self, sent):
        world = self.world
        if sent > world.calm_at:
            self.recovery = (world.now - world.calm_at) / self._bound()
            world.over = True

    def _bound(self):
        everyone = self.fleet.everyone
        witnesses = (each.monitor.knowledge for each in everyone if isinstance(each, Replica))
        hidden = any(each.saw_restore_at >= self._gone_at for each in witnesses)
        return liveness_bound(
            everyone, hidden, self.world.save_checker.marked_at > self.world.calm_at
        )
