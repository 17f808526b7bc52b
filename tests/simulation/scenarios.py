"""Scenarios for the harm that takes five or six things in a row, which random faults hardly ever
produce.

In each, a *victim* holds the Lease and is then cut off, so that it works on whatever happens to
the Lease. A *follower* with a shorter duration sees some of what follows. Every step is drawn by
chance, and no scenario knows what the outcome should be: that is left to the judge.
"""

import attrs

from tests.simulation import faults, pod_faults, save_faults
from tests.simulation.copies import LATEST
from tests.simulation.fleet import TIMINGS
from tests.simulation.link import LOST
from tests.simulation.moments import Moment
from tests.simulation.operators import Operator

SHORT, LONG = TIMINGS[:4], TIMINGS[-2:]
SETTLE = 0.03  # Seconds, enough for a few round trips.


def erased_term(history):
    """Outside edits erase the victim's term, and newcomers that never saw it take the Lease."""
    random = history.random
    follower, victim = _hand_over(history)
    _cut_off(history, victim)
    for _ in range(random.choice([1, 1, 2])):
        follower.link.events = random.choice([0, 0, LOST])
        _edit(history, faults.scramble, faults.delete, faults.clear_holder_and_annotation)
        follower.link.heal()
        if random.random() < 0.7:
            _visit(history)


def missed_term(history):
    """The follower hears nothing from before the victim's term until after an outside edit."""
    world, random = history.world, history.random
    follower, victim = _hand_over(history, follower_sees_it=False)
    world.run(follower.timing.lease_duration * random.uniform(0.5, 1.5))
    _cut_off(history, victim)
    if random.random() < 0.5:
        follower.link.heal()
    _edit(history, faults.clear_holder_and_annotation, faults.replace)
    follower.link.heal()


def term_that_comes_back(history):
    """The victim sees an outside edit, and writes over it if it is a Go replica. The follower
    misses that."""
    follower, victim = _hand_over(history)
    _edit(history, faults.shorten, faults.shorten_to_one)
    follower.link.cut()
    history.world.run(victim.timing.retry_period * history.random.uniform(1, 2))
    _cut_off(history, victim)
    follower.link.heal()
    _edit(history, faults.delete, faults.replace)


def hidden_term(history):
    """The follower misses the reset, and sees only a newcomer's term and what becomes of that."""
    follower, victim = _hand_over(history)
    _cut_off(history, victim)
    follower.link.events = LOST
    _edit(history, faults.replace, faults.replace, faults.clear_holder_and_annotation)
    follower.link.heal()
    _visit(history, dies=0.8)
    if history.random.random() < 0.7:
        _edit(history, faults.delete, faults.delete)
        _visit(history)


def edit_at_a_start(history):
    """The edit comes while a newcomer's first read and the start of its watch are on their way."""
    _, victim = _hand_over(history)
    _cut_off(history, victim)
    history.fleet.fill("c")
    history.world.run(0.0005 * history.random.random())
    history.inject(history.random.choice([faults.delete, faults.delete, faults.scramble]))


def restore_to_a_free_lease(history):
    """A restore of etcd takes back the victim's term. The follower may be behind by then."""
    world, random = history.world, history.random
    follower, victim = _hand_over(history)
    if random.random() < 0.5:
        _edit(history, faults.delete, faults.delete)
        follower.link.cut()
        world.run(victim.timing.lease_duration + 2 * random.random())
    _cut_off(history, victim)
    log = world.store.log
    free = [at for at, commit in enumerate(log) if commit.record and not commit.record.is_held]
    world.store.restore(len(log) - 1 - random.choice(free or range(len(log))))
    follower.link.heal()


def eager_go_follower(history):
    """A victim that renews within the second is cut off, beside a Go replica that polls fast."""
    world, random, fleet = history.world, history.random, history.fleet
    timing = random.choice([timing for timing in TIMINGS if timing.retry_period < 1])
    victim = fleet.fill("a", timing=timing)
    world.run(SETTLE)
    fleet.fill("b", is_go=True, timing=attrs.evolve(timing, retry_period=0.1))
    history.draw_faults(random.choice([0, 0, 1]), within=3)
    world.run(3 * random.random())
    if random.random() < 0.3:  # Its last renewal has waited in its own queue.
        wait = random.uniform(timing.retry_period, timing.renew_deadline)
        faults.backlog(victim, wait)
        world.run(wait + 0.01)
    _cut_off(history, victim)


def old_term_put_back(history):
    """Someone applies an old write of a dead or dying process over the victim's term."""
    world, random, fleet = history.world, history.random, history.fleet
    history.draw_faults(random.choice([0, 0, 0, 1]), within=4)
    first = fleet.start("b", timing=random.choice(TIMINGS), plain=True)
    first.cleanup = 0
    world.run(SETTLE)
    follower = fleet.fill("a", timing=random.choice(SHORT))
    if random.random() < 0.6:
        world.run(SETTLE)
    follower.link.cut()
    history.inject(random.choice([faults.crash, faults.crash, faults.resign]), first)
    victim = fleet.start(
        random.choice("bbc"), is_go=fleet.go_replicas > 0, timing=random.choice(LONG)
    )
    _wait_until_it_holds(history, victim)
    if random.random() < 0.3:
        history.inject(faults.reset_transitions)
    follower.link.heal()
    world.run(victim.timing.retry_period * random.uniform(0.5, 1.5))
    _cut_off(history, victim)
    follower.link.events = random.choice([0, 0, 0, LOST])
    world.note("FAULT", "puts back a write of", first)
    pod_faults.old_term_put_back(victim, 0, owner=first)
    first.exit()
    world.run(random.choice([SETTLE, 1]))
    follower.link.heal()
    if random.random() < 0.8:
        _visit(history, dies=0.3)


def reset_with_saves(history):
    """The Lease is deleted or replaced, and then any replica may stop, and all but one may die.

    Newcomers arrive once the survivors have had time to write it back, and must miss nothing.
    """
    world, random, fleet = history.world, history.random, history.fleet
    replicas = [fleet.start(seat) for seat in "abc"[: random.randint(1, 3)]]
    for each in replicas:
        each.cleanup = min(each.cleanup, 0.3)  # Work that overruns would end its process.
    world.run(fleet.scale * random.uniform(0.3, 1))
    if random.random() < 0.3:
        history.inject(save_faults.removal)
    # Wait until all replicas have seen the last save, so that any of them can write it back.
    give_up_at = world.now + fleet.scale
    while any(each.monitor.knowledge.record != world.store.record for each in replicas):
        if world.now > give_up_at:
            return
        world.run(0.01)
    world.note("FAULT", (reset := random.choice(save_faults.RESETS)).__name__)
    reset(replicas[0], 0)
    # One that does not watch has to read or renew before it knows.
    world.run(SETTLE + max(each.polls * each.timing.retry_period for each in replicas))
    for each in replicas:
        fault = random.choice(
            [faults.stop, faults.label, each is not replicas[-1] and faults.crash]
        )
        history.inject(fault or faults.stop, each)
    world.run(LATEST + SETTLE)
    fleet.fill("d", timing=max(fleet.timings, key=lambda timing: timing.lease_duration))
    world.run(SETTLE)


def _hand_over(history, follower_sees_it=True):
    """Returns the follower, which may have led before, and the victim, which should lead now."""
    world, random, fleet = history.world, history.random, history.fleet
    history.draw_faults(random.choice([0, 0, 1, 2]), within=10)
    follower = fleet.fill("a", timing=random.choice(SHORT))
    follower.cleanup = 0
    world.run(SETTLE)
    if random.random() < 0.65:
        follower.resign()
        world.run(SETTLE)
    follower.link.cut()  # If it still leads, a Go victim will carry its annotation along.
    victim = fleet.fill("b", is_go=fleet.go_replicas > 0, timing=random.choice(LONG))
    _wait_until_it_holds(history, victim)
    if follower_sees_it:
        follower.link.heal()
        world.run(victim.timing.retry_period * random.uniform(1, 1.5))
    return follower, victim


def _wait_until_it_holds(history, process):
    give_up_at = history.world.now + 12
    while history.fleet.holder is not process and history.world.now < give_up_at:
        history.world.run(0.1)


def _cut_off(history, victim):
    history.world.note("FAULT", "cuts off", victim)
    victim.cleanup = victim.timing.lease_duration * history.random.uniform(0.2, 1.2)
    faults.black_hole(victim, victim.timing.lease_duration)


def _edit(history, *likely):
    random = history.random
    history.inject(random.choice([*likely, faults.scramble, random.choice(faults.EDITS)]))
    history.world.run(SETTLE + 0.1 * random.random())


def _visit(history, dies=0.2):
    """A newcomer takes the Lease if it can within its short stay, and releases it or dies."""
    world = history.world
    visitor = history.fleet.start("guest", timing=TIMINGS[0], plain=True)
    visitor.cleanup = 0
    world.run(SETTLE)
    if history.fleet.holder is not visitor:
        world.run(2)
    history.inject(faults.crash if history.random.random() < dies else faults.stop, visitor)
    world.run(SETTLE)


def operated_schedule(history):
    """Operators trigger, pause, resume and cancel a schedule whose runs keep being interrupted."""
    world, random = history.world, history.random
    kinds = ["trigger", "trigger", "pause", "resume", "resume", "cancel", "cancel"]
    for _ in range(6):
        at = random.random() * 5 * history.fleet.scale
        for _ in range(random.choice([1, 2, 3])):
            world.after(at + random.random(), Operator, world, random.choice(kinds))
    interrupted_runs(history)


def interrupted_runs(history):
    """One scheduled run after another loses its leader, who is cut off, dies or gives way."""
    world, fleet, random = history.world, history.fleet, history.random

    def outage(process, _):
        faults.black_hole(process, process.timing.lease_duration * random.uniform(0.6, 1.4))

    def inject(process):
        fault = random.choice([outage, outage, faults.crash, faults.stop, faults.resign])
        world.after(random.choice([0, 0, 2]) * random.random(), history.inject, fault, process)
        world.after(0.01, world.on_next, Moment.RUN_STARTED, inject)

    for seat in "abc"[: random.choice([2, 2, 3])]:
        fleet.fill(seat)
    world.on_next(Moment.RUN_STARTED, inject)
    history.draw_faults(2, 5 * fleet.scale)
    world.run(5 * fleet.scale)
