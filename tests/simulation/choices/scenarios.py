"""Scenarios for the races and the rivalries that random faults seldom produce."""

from aioleader._core.timing import invitation_wait
from tests.simulation import faults
from tests.simulation.choices.faults import crash_loop

DELAYS = [faults.freeze, faults.slow_requests, faults.slow_replies, faults.muted, faults.black_hole]


def late_acceptance(history):
    """The invitee is held up until about the end of its invitation, and the leader from then on."""
    world, random, fleet = history.world, history.random, history.fleet
    fleet.prefer("a", rank=None)
    fleet.prefer("b", rank=random.choice([None, 3]))
    leader = fleet.start("a", plain=True)
    world.run(0.05)
    invitee = fleet.fill("b")
    history.draw_faults(random.choice([0, 0, 2]), within=4)
    world.run(random.random())
    wait = invitation_wait(leader.timing.lease_duration)
    random.choice(DELAYS)(invitee, wait * random.uniform(0.9, 1.5))
    world.after(wait * random.choice([0, 0.95]), random.choice(DELAYS), leader, 3 * random.random())
    leader.on_exit = lambda: fleet.fill("a")
    leader.invite("pod-b")
    world.run(wait + 3)


def returning_favourite(history):
    """A better rank joins two worse ones, and may be in a crash loop."""
    world, random, fleet = history.world, history.random, history.fleet
    del fleet.timings[1:]
    for seat in "ab":
        fleet.prefer(seat, rank=random.choice([1, 2, 3]))
        fleet.fill(seat)
    fleet.prefer("c", random.choice([0, 1]), preempt_after=random.choice([0.1, 0.5]) * fleet.scale)
    world.run(1)
    favourite = fleet.fill("c")
    if random.random() < 0.5:
        world.after(fleet.scale * random.random(), history.inject, crash_loop, favourite)
    history.draw_faults(random.choice([0, 0, 2]), within=fleet.scale)
    world.run(fleet.scale)
