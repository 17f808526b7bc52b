"""Scenarios for harm that takes several steps in a row, which random faults seldom produce."""

from aioleader._core import messages as m
from aioleader._core.lease.writes import released
from aioleader._core.record import Record
from tests.simulation.link import LOST
from tests.simulation.shards import faults
from tests.simulation.shards.fleet import TIMINGS


def _settled(history, members):
    """Start members, one after the other."""
    history.fleet.settle = 0
    for _ in range(members):
        replica = history.fleet.start()
        replica.cleanup = min(replica.cleanup, 0.05)
        history.world.run(0.15)
    return history.fleet.alive


def an_unseen_reset(history):
    history.random.choice([newcomers_after_a_reset] * 2 + [a_deletion_between_two_watches])(history)


def a_deletion_between_two_watches(history):
    """A member's watch misses a move and the deletion of the new owner's seat, and then reconnects.
    The table gives those shards to that member, whose new watch has no event for the seat."""
    world, fleet = history.world, history.fleet
    observer, leaver, *others = _settled(history, history.random.choice([2, 3]))
    observer.silence_watch()
    victim = others[0] if others else _settled(history, 1)[-1]
    leaver.on_exit = lambda: None
    leaver.stop()
    world.run(0.25)
    faults.cut_off(fleet, victim, victim.timing.lease_duration)
    world.note("FAULT", "a deletion of", victim.work.seat)
    world.store[victim.work.seat or "x.seat-2"].delete()
    observer.break_watch(0)
    world.run(0.05)
    faults.give_all_to(fleet, observer, 0)
    world.run(1)


def newcomers_after_a_reset(history):
    """Nobody saw the claims, and their owner notices nothing. Only the table can tell."""
    world, fleet, random = history.world, history.fleet, history.random
    fleet.timings = [TIMINGS[0], TIMINGS[-1]]
    (earlier,) = _settled(history, 1)
    earlier.on_exit = lambda: None
    earlier.stop()
    world.run(0.2)
    (victim,) = _settled(history, 1)
    faults.cut_off(fleet, victim, victim.timing.lease_duration)
    seat = world.store[victim.work.seat or "x.seat-0"]
    world.note("FAULT", "a reset of", seat.name)
    match random.randrange(5):
        case 0:
            seat.delete()
        case 1:
            seat.delete()
            seat.overwrite(released(Record(), victim.wall))
        case 2:
            seat.overwrite(Record())
        case 3 if len({commit.true_term for commit in seat.log}) > 2:
            seat.overwrite(seat.log[0].record)
        case _:
            faults.old_claims_put_back(fleet, victim, 0)
    if random.random() < 0.5:
        newcomer = fleet.start()
        newcomer.on_exit = fleet.start
        world.after(0.1, newcomer.stop)
    else:
        fleet.start()
    world.run(1)


def an_edit_that_a_rival_sees(history):
    """A rival already waits for the shards of the member whose seat is edited."""
    world, fleet = history.world, history.fleet
    victim, *_ = _settled(history, 1)
    faults.cut_off(fleet, victim, victim.timing.lease_duration)
    _settled(history, 1)
    for _ in range(history.random.randint(1, 2)):
        history.inject(history.random.choice(history.family.own_faults), victim)
        world.run(0.2)


def shards_to_and_fro(history):
    """The table changes faster than the members can follow, each over a link of its own pace."""
    world, fleet, random = history.world, history.fleet, history.random
    fleet.count = max(fleet.count, 2)
    members = _settled(history, 2)
    for _ in range(random.randint(3, 6)):
        for link in (member.link for member in members):
            link.out, link.back = random.choices([0, 0, 0, 0.1, 0.3], k=2)
            link.events = random.choice([0, 0, 0.1, LOST])
        faults.swap_owners(fleet, members[0], 0)
        world.run(random.choice([0.02, 0.06, 0.15]))
    for member in members:
        member.link.heal()
    if random.random() < 0.2:
        for member in members:
            faults.deaf(fleet, member, 1.5 * fleet.scale)
    world.run(0.5)


def _saving_for_a_while(history):
    """Members whose jobs have saved, and may now be idle. No shard is on the move."""
    members = _settled(history, history.random.randint(1, 3))
    history.world.run(history.fleet.scale)
    history.fleet.saves_pause = history.random.random() < 0.7
    return members


def a_clean_up_and_a_rollout(history):
    """Only the owners have the checkpoints, and each is soon to give its shards up."""
    world, fleet, random = history.world, history.fleet, history.random
    members = _saving_for_a_while(history)
    world.note("FAULT", "a clean-up")
    faults.clean_up(fleet, members[0], 0)
    for member in members:
        world.run(random.choice([0, 0.01, 0.3]))
        random.choice([member.stop, member.stop, member.resign, fleet.start])()
    world.run(1)


def all_leases_deleted_at_rest(history):
    """In any order, and each may be replaced by an empty one. Some members then stop at once."""
    world, fleet, random = history.world, history.fleet, history.random
    members = _saving_for_a_while(history)
    leases = sorted(world.store.existing, key=lambda each: each.name)
    pause, is_replaced = random.choice([0, 0.004, 0.05]), random.random() < 0.3
    world.note("FAULT", "all Leases are deleted")
    for lease in leases if random.random() < 0.6 else reversed(leases):
        lease.delete()
        if is_replaced:
            lease.overwrite(Record())
        world.run(pause)
    leavers = members[: random.randint(0, len(members))]
    for member in leavers:
        member.on_exit = lambda: None
        member.stop()
    # A member with no watch learns of it at its next renewal. Only then is the table sure to be
    # back, which tells newcomers to wait.
    world.run(max(timing.retry_period for timing in fleet.timings) + 0.2)
    for _ in leavers:
        fleet.start()


def saves_that_arrive_late(history):
    """A member's requests are held up for longer than it takes another to own its keys. Its
    Leases may have been deleted, so that its saves have to create them."""
    world, fleet, random = history.world, history.fleet, history.random
    (victim,) = _settled(history, 1)
    world.run(random.choice([0, fleet.scale / 2]))
    delay = victim.timing.lease_duration + 1
    if random.random() < 0.5:
        victim.link.out = delay
    else:
        faults.clean_up(fleet, victim, 0)
        since = world.now
        victim.on_step = lambda: setattr(victim.link, "out", delay * _has_read(victim, since))
    world.run(1)
    victim.exit()
    world.run(delay)


def _has_read(replica, since):
    return any(type(action) is m.Read for time, action in replica.actions if time >= since)
