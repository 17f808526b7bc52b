"""One history: a fleet and its faults are drawn from a seed. Then faults stop until no shard
moves."""

from collections import Counter

from tests.simulation.history import History
from tests.simulation.limits import Violation
from tests.simulation.shards import faults
from tests.simulation.shards.fleet import Fleet
from tests.simulation.shards.limits import ShardLimit
from tests.simulation.shards.world import ShardWorld


def split_bound(replicas):
    """How long after the last fault the split is sure to be even. See docs/guarantees.md."""
    duration = max(each.timing.lease_duration for each in replicas)
    retry_period = max(each.timing.retry_period for each in replicas)
    settle = max(each.options.settle for each in replicas)
    cleanup = max(each.cleanup for each in replicas)
    slowest = min(each.rate for each in replicas)
    return (2 * duration + 2 * retry_period + settle) / slowest + 2 * cleanup


def has_most_votes(replicas):
    """Whether the count that runs is the one of most members."""
    votes = Counter(each.work.true_term.count for each in replicas)
    running = next(each.work.true_term.count for each in replicas if each.work.owned)
    return votes[running] == max(votes.values())


def is_split_evenly(replicas):
    """Whether all are members, and those of the active count share all of its shards."""
    works = [each.work for each in replicas]
    if not all(work.leads and not work.stopping for work in works):
        return False
    counts = {work.true_term.count for work in works if work.owned}
    if len(counts) != 1:
        return False
    (count,) = counts
    active = [work for work in works if work.true_term.count == count]
    is_due = has_most_votes(replicas) or any(work.was_stuck for work in active)
    loads, shards = [len(w.owned) for w in active], sorted(s for w in active for s in w.owned)
    return is_due and shards == list(range(count)) and max(loads) - min(loads) <= 1


def _is_hidden(seat, replicas):
    """Whether `seat` claims nothing, and lossy watches kept its whole term from all `replicas`.

    They have no reason to list, and it holds nobody up. Whoever lists next will fence it.
    """
    true_term = seat.head.true_term
    is_idle = true_term and not true_term.mask
    return is_idle and not any(true_term in each.monitor.knowledge.saw_claim for each in replicas)


class ShardHistory(History):
    def __init__(self, seed, family):
        self.seed, self.family = seed, family
        self.world = ShardWorld(seed)
        self.world.judge.strict = family.strict
        self.random = self.world.random
        self.fleet = Fleet(self.world, family)
        self.recovery = None  # The time from calm to an even split, as a share of the bound.

    def random_faults(self):
        world, random = self.world, self.random
        length = self.fleet.scale * random.uniform(0.5, 1.5)
        for _ in range(random.choice([1, 2, 2, 2, 3])):
            world.at(random.choice([0, 0.3]) * random.random(), self.fleet.start)
        self.draw_faults(random.randint(2, 8), length)
        world.run(length)

    def inject(self, fault, target=None):
        alive = self.fleet.alive
        if alive and not self.fleet.is_calm:
            target = target if target in alive else self.random.choice(alive)
            seconds = self._draw_seconds(target)
            self.world.note("FAULT", fault.__name__, "at", target, "for", seconds)
            if fault in faults.EDITS:
                self._make_it_count(target)
            fault(self.fleet, target, seconds)

    def _make_it_count(self, target):
        """An edit does the most harm if its victim or a rival misses it, or a newcomer follows."""
        random = self.random
        if random.random() < 0.4:
            self.inject(random.choice([faults.cut_off, faults.lossy_watch]), target)
        if random.random() < 0.2:
            self.inject(faults.lossy_watch)
        if random.random() < 0.3:
            self.world.after(random.random() / 4, self.inject, faults.join)

    def _calm_down(self):
        world, fleet = self.world, self.fleet
        fleet.calm_down()
        world.disturb()
        world.note("", "no new faults from here on")
        # In this time an idle member renews twice, and one that is not idle lists.
        quiet = max(each.lease_duration / 2 + each.retry_period for each in fleet.timings)
        while True:
            world.run(max(world.calm_at - world.now, 0.5))
            bound, changed_at = split_bound(fleet.everyone), world.judge.changed_at
            due, is_even = world.calm_at + bound, is_split_evenly(fleet.alive)
            if (changed_at if is_even else world.now) > due:
                raise Violation("even split", f"none {bound:.3f} s after {world.calm_at:.3f}")
            if world.busy_at > due + quiet:
                raise Violation("rest", f"more than renewals {bound + quiet:.3f} s after calm")
            is_quiet = world.now >= max(world.calm_at, changed_at, world.busy_at) + quiet
            if is_even and is_quiet and self._is_tidy(overdue=world.now > due + quiet):
                self.recovery = max(changed_at - world.calm_at, 0) / bound
                self._count_what_passed()
                self._wait_for_write_backs()
                return

    def _count_what_passed(self):
        judge, alive = self.world.judge, self.fleet.alive
        if not has_most_votes(alive):
            judge.skip(ShardLimit.HELD_COUNT, "even split")
        if sum(seat.record.is_held for seat in self.world.store.seats) > len(alive):
            judge.skip(ShardLimit.IDLE_SEAT, "rest")

    def _wait_for_write_backs(self):
        """An owner notices within a minute that its checkpoints are gone."""
        if self.world.save_checker.not_put_back():
            self.world.run(61 / min(each.rate for each in self.fleet.alive))
            if names := self.world.save_checker.not_put_back():
                raise Violation("write-back", f"{names} still lack what a living owner has")

    def _is_tidy(self, overdue):
        """Whether each load and save has its answer, and only the living hold seats."""
        alive = self.fleet.alive
        seats = self.world.store.seats
        held = [seat for seat in seats if seat.record.is_held and not _is_hidden(seat, alive)]
        is_tidy = len(held) == len(alive) and not any(each.work.calls for each in alive)
        if overdue and not is_tidy:
            raise Violation("rest", "a seat is left held, or a checkpoint has no answer")
        return is_tidy
