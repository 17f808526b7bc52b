"""What users do to the choice of leader. These are called as the election's `faults` are."""

import attrs

from aioleader._core.record import Invitation
from tests.simulation.choices.replica import Chooser
from tests.simulation.moments import Moment
from tests.simulation.store import OUTSIDE_EDITOR

NAMES = ["a", "a", "b", "c", "pod-a", "pod-b", "pod-b", "pod-c", "nobody"]


def invite(process, _):
    if isinstance(process, Chooser):
        process.invite(process.world.random.choice(NAMES))


def operator_invites(process, seconds):
    """As `aioleader resign --to`, which may die before it withdraws the invitation."""
    world, record = process.world, process.world.store.record
    if record and record.term and record.resign != record.term:
        invitation = Invitation(record.term, record.spec.transitions, world.random.choice(NAMES))
        world.requests.invited(invitation.term, invitation.to, OUTSIDE_EDITOR)
        world.store.edit(invitation=invitation)
        world.reach(Moment.INVITED, process)
        if world.random.random() < 0.6:
            world.disturb(seconds)
            world.after(seconds, _withdraw, world, invitation)


def _withdraw(world, invitation):
    record = world.store.record
    if record and record.invitation == invitation:
        world.store.edit(invitation=None)
        world.requests.withdrawn(invitation.term, invitation.to, OUTSIDE_EDITOR)


def stale_invitation(process, _):
    """A manifest that was exported in an earlier term is applied, but for its spec."""
    store, random = process.world.store, process.world.random
    if record := store.record:
        stale = Invitation("earlier", record.spec.transitions, random.choice([None, *NAMES]))
        accepted_by = random.choice([None, "a", "b"])
        store.edit(invitation=attrs.evolve(stale, accepted_by=accepted_by))


def terminate(process, seconds):
    """Its pod is deleted. SIGTERM comes after the preStop hook, which may never end."""
    world = process.world
    if isinstance(process, Chooser):
        process.terminate()
        world.reach(Moment.INVITED, process)
        if world.random.random() < 0.6:
            world.disturb(seconds)
            world.after(seconds, process.stop)


def long_no(process, seconds):
    if isinstance(process, Chooser):
        process.says_no_until = process.world.now + 2 * seconds
        process.world.disturb(2 * seconds + process.timing.retry_period / process.rate)


def crash_loop(process, seconds, lives=4):
    """The favourite lives for a while, dies and is started again, several times."""
    world = process.world
    alive = [each for each in world.fleet.choosers if each.preference.preempt_after is not None]
    if alive:
        min(alive, key=lambda each: each.preference.rank).exit()
    if lives:
        world.disturb(seconds / 2)
        world.after(seconds / 2, crash_loop, process, seconds, lives - 1)


INVITATIONS = [invite, invite, invite, operator_invites, operator_invites, stale_invitation]
FITNESS = [terminate, terminate, long_no, long_no, crash_loop]
