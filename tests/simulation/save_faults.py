"""The faults that meet checkpoints and records. They are called as those of `faults` are."""

from aioleader._core.errors import BackendError, ContentRejectedError
from aioleader._core.saved import Section
from tests.simulation import faults
from tests.simulation.judge import is_go
from tests.simulation.link import TIMEOUT

REFUSALS = [
    BackendError("denied by a policy", status=403, refused=True),
    ContentRejectedError("too long", refused=True),
    BackendError("a webhook failed", status=500),
    TIMEOUT,  # A webhook hangs, or only large packets are lost.
]


def refused_saves(process, seconds):
    """The server refuses saves for a while. Renewals still work, so the bound on recovery does not
    wait for this fault to end."""
    store = process.world.store
    store.refusal = process.world.random.choice(REFUSALS)
    store.refuses_until = process.world.now + seconds


def flood_of_saves(process, _):
    if not is_go(process) and (jobs := process.work.jobs):
        seconds = 1.3 * process.timing.retry_period
        jobs.start(jobs.flood("flood", seconds))
        if process.world.random.random() < 0.4:
            refused_saves(process, seconds)


def stale_copy(process, _):
    """As `kubectl apply` of a Lease that was exported a while ago, less its spec."""
    world = process.world
    if copies := world.save_checker.copies:
        world.store.edit(saved=world.random.choice(copies[-world.random.choice([2, 2, 9]) :]))


def stale_copy_under_a_leader(process, seconds):
    """The limit on stale copies is about one that no holder writes over. Stay clear of that."""
    head = process.world.store.head
    if not is_go(process) and process.monitor.valid and head.true_term is process.monitor.true_term:
        stale_copy(process, seconds)


def removal(process, _):
    world = process.world
    section = world.random.choice([Section.STATE, Section.STATE, Section.SCHEDULES])
    if keys := world.store.record and list(world.store.record.saved[section].values):
        world.save_checker.remove(section, world.random.choice([keys, [world.random.choice(keys)]]))


def removal_from_no_stale_copy(process, seconds):
    if not process.world.save_checker.damage:
        removal(process, seconds)


def removal_from_a_stale_copy(process, seconds):
    stale_copy(process, seconds)
    removal(process, seconds)


def removal_from_a_stale_copy_under_a_leader(process, seconds):
    if not process.world.save_checker.damage:
        stale_copy_under_a_leader(process, seconds)
        removal(process, seconds)


def exported_copy(process, _):
    """As `kubectl replace` with a Lease that was exported a while ago, spec and all."""
    store = process.world.store
    if store.record and (earlier := [each.record for each in store.log if each.record]):
        old = process.world.random.choice(earlier[-process.world.random.choice([3, 30]) :])
        store.put_back(old, saved=old.saved)


def small_clock_step(process, seconds):
    """Step the wall clock by too little for a leader to notice, so that it goes on starting
    runs."""
    process.skew += process.world.random.choice([-2, -1, 1, 2]) * seconds


GENTLE = [refused_saves, refused_saves, removal, small_clock_step]
ALL = [*GENTLE, stale_copy, stale_copy, removal_from_a_stale_copy, exported_copy]
RESETS = [faults.delete, faults.delete, faults.recreate_empty, faults.replace]
