"""Histories of keyed locks: their kinds, their processes, and the search through them."""

from functools import partial
from math import inf

from tests.simulation import faults
from tests.simulation.families import ANY_EDITS, GENTLE_EDITS, NO_EDITS, Family
from tests.simulation.fleet import Fleet
from tests.simulation.history import History
from tests.simulation.locks.caller import Caller
from tests.simulation.replica import Replica
from tests.simulation.search import TRACE_LINES, run_all


def _start_call(history, seat, hold, delete_after=inf):
    history.fleet.is_patient = True
    call = history.fleet.start(seat)
    history.fleet.is_patient = False
    call.hold, call.delete_after, call.cleanup = hold, delete_after, 0
    history.world.run(0.05)
    return call


def _go_on(history):
    history.fleet.fill("e")
    history.draw_faults(2, history.fleet.scale)
    history.world.run(history.fleet.scale)


def hidden_holder(history):
    """A cut-off holder's Lease is deleted. A newcomer takes the lock, releases and deletes it."""
    world = history.world
    holder = _start_call(history, "a", hold=inf)
    history.fleet.fill(history.random.choice("bc"))
    world.run(0.1)
    faults.black_hole(holder, history.fleet.scale)
    world.store.delete()
    _start_call(history, "d", hold=0.01, delete_after=0.01)
    _go_on(history)


def restore_behind_a_waiter(history):
    """A waiter sees a release and loses the race. Before it reads the winner, etcd is restored."""
    world = history.world
    _start_call(history, "a", hold=0)
    first = _start_call(history, "a", hold=inf)
    waiter = _start_call(history, "b", hold=inf)
    faults.slow_requests(waiter, 0.4)
    first.stop()
    world.run(0.03)
    waiter.silence_watch()
    faults.black_hole(_start_call(history, "d", hold=inf), history.fleet.scale)
    world.store.restore(history.random.randint(2, 4))
    _go_on(history)


DELETIONS = [faults.delete, faults.recreate_empty]
FAMILIES = [
    Family("locks alone", GENTLE_EDITS, strict=True),
    Family("locks beside Go", GENTLE_EDITS, strict=True, go_replicas=(1,)),
    Family("locks, and deletions that all can see", [*NO_EDITS, (DELETIONS, 4, 1)], strict=True),
    Family("locks and deletions", [*NO_EDITS, (DELETIONS, 8, 1), ([faults.restore], 3, 0.4)]),
    Family("locks and everything", ANY_EDITS, go_replicas=(0, 0, 1), drifting=0.2),
    Family("a hidden holder of a lock", NO_EDITS, hidden_holder, noise=(0,)),
    Family("a restore behind a waiter", NO_EDITS, restore_behind_a_waiter, noise=(0,)),
]


class LockFleet(Fleet):
    """Each seat but the third makes one call after another. The third uses no key."""

    def __init__(self, world, family):
        super().__init__(world, family)
        self._last_call = {}  # By seat.
        self.is_patient = False  # Whether new calls wait for as long as it takes.

    def calm_down(self):
        super().calm_down()
        self.is_patient = True

    def _refill(self, seat, is_go, timing):
        # A call that ends in time is no fault, so it does not put off the check for liveness.
        self._world.after(self._random.random() ** 3 * self.scale, self.fill, seat, is_go, timing)

    def _kind_for(self, seat):
        if seat != "c":
            return partial(self._call, seat)
        return self._random.choice([Replica, partial(self._call, seat, keyed=False)])

    def _call(self, seat, world, name, timing, identity, may_watch, rate, keyed=True):
        random, earlier = self._random, self._last_call.get(seat)
        if earlier and (earlier.rate != rate or not earlier.campaign.finished):
            earlier = None  # Its process crashed, or this is another one with another clock.
        timeout = inf if self.is_patient else random.choice([0, 0, 0.5, inf, inf])
        call = Caller(
            world,
            name,
            timing,
            identity,
            may_watch,
            rate,
            earlier=earlier,
            timeout=timeout,
            keyed=keyed,
        )
        call.hold = random.choice([0.01, 0.3, 2]) * random.random() * self.scale
        call.delete_after = random.choice([0, 0.02, 1]) * random.random()
        call.events_show_lease = random.random() < 0.75
        self._last_call[seat] = call
        return call

    def _replica(self, seat, name, timing, identity):
        replica = super()._replica(seat, name, timing, identity)
        replica.cleanup *= self._random.random() < 0.3  # Most calls simply leave their block.
        return replica


def family_of(seed):
    return FAMILIES[seed % len(FAMILIES)]


def history_of(seed):
    return History(seed, family_of(seed), make_fleet=LockFleet)


def search(seeds, trace_lines=TRACE_LINES):
    """Run one history for each seed, up to the first that fails."""
    return run_all(map(history_of, seeds), trace_lines, __package__)
