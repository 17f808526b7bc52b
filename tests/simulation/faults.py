"""The faults that a history draws from. Each takes a process and a number of seconds."""

from functools import partial

from aioleader._core.errors import BackendError
from aioleader._core.record import Record, TermAnnotation
from aioleader._core.timing import INT32_MAX
from tests.simulation.link import LOST
from tests.simulation.store import ANNOTATIONS, OUTSIDE_EDITOR

ERRORS = [
    BackendError("connection refused"),
    BackendError("403", status=403, refused=True),
    BackendError("429", status=429, retry_after=1),
]


def _impair(process, seconds, **settings):
    vars(process.link).update(settings)
    process.world.disturb(seconds)
    process.world.after(seconds, process.link.heal)


def black_hole(process, seconds):
    _impair(process, seconds, out=LOST, back=LOST, events=LOST)


def muted(process, seconds):
    _impair(process, seconds, back=LOST, events=LOST)


def slow_requests(process, seconds):
    _impair(process, seconds, out=seconds / 2)


def slow_replies(process, seconds):
    _impair(process, seconds, back=seconds / 2, events=seconds / 2)


def dead_connections(process, seconds):
    _impair(process, seconds, stale=True)


def errors(process, seconds):
    _impair(process, seconds, error=process.world.random.choice(ERRORS))
    process.world.disturb(seconds + 1)


def freeze(process, seconds):
    process.freeze(seconds)


def crash(process, _):
    process.exit()


def stop(process, _):
    process.stop()


def clock_step(process, seconds):
    same_stamp_again = -process.timing.retry_period
    process.skew += process.world.random.choice([-3600, -seconds, same_stamp_again, seconds, 3600])


def resign(replica, _):
    replica.resign()


def job_fails(replica, _):
    replica.fail_job()


def stand_back(replica, seconds):
    replica.stand_back(seconds)


def backlog(replica, seconds):
    replica.back_up(seconds)


def stall(replica, _):
    replica.work.stalls = True


def blocking_work(replica, seconds):
    if replica.work.work_runs:
        replica.work.overrun.block_loop(seconds)


def silent_watch(replica, _):
    replica.silence_watch()


def lossy_watch(replica, seconds):
    _impair(replica, seconds, events=LOST)


def broken_watch(replica, seconds):
    replica.world.disturb(seconds)
    replica.break_watch(seconds, cache_lag=replica.world.random.randrange(4))


def delete(process, _):
    process.world.store.delete()


def recreate_empty(process, _):
    process.world.store.delete()
    process.world.store.write(Record(), OUTSIDE_EDITOR)


def clear_holder(process, _):
    process.world.store.edit(holder=process.world.random.choice(["", None]))


def clear_holder_and_annotation(process, _):
    process.world.store.edit(holder=process.world.random.choice(["", None]), term_annotation=None)


def rename_holder(process, _):
    process.world.store.edit(holder=process.world.random.choice(["a", "b", "someone"]))


def shorten(process, _):
    process.world.store.edit(duration=2)


def shorten_to_one(process, _):
    process.world.store.edit(duration=1)


def scramble(process, _):
    """One edit that changes any of the holder, the duration and the annotation."""
    choice = process.world.random.choice
    holder = choice([{}, {"holder": ""}, {"holder": None}])
    duration = choice([{}, {"duration": 1}, {"duration": 1}, {"duration": 2}])
    process.world.store.edit(**holder, **duration, **choice([{}, {"term_annotation": None}]))


def mistype_duration(process, seconds):
    """Set a far too long duration. It is corrected later, or the Lease is deleted once its holder
    can no longer be working.

    Only if the holder wrote the annotation can every process distinguish this edit from a holder
    with a long duration. A Go replica may carry a namesake's, and docs/guarantees.md states that
    limit.
    """
    world, store = process.world, process.world.store
    if store.head.true_term and store.head.true_term.term and store.record.term:
        duration = store.record.spec.duration
        store.edit(duration=INT32_MAX)
        world.disturb(seconds)
        deletes = seconds > duration and world.random.random() < 0.7
        world.after(seconds, store.delete if deletes else partial(store.edit, duration=duration))


def reset_transitions(process, _):
    process.world.store.edit(transitions=0)


def reset_spec(process, _, **more):
    empty = dict.fromkeys(["holder", "duration", "acquired", "renewed"])
    process.world.store.edit(**empty, transitions=0, **more)


def replace(process, seconds):
    reset_spec(process, seconds, **{key: getattr(Record(), key) for key in ANNOTATIONS})


def strip_annotation(process, _):
    process.world.store.edit(term_annotation=None)


def garble_annotation(process, _):
    process.world.store.edit(term_annotation=TermAnnotation())


def label(process, _):
    process.world.store.edit()


def ask_to_resign(process, _):
    store = process.world.store
    if store.record and store.record.term_annotation:
        store.edit(resign=store.record.term_annotation.term)


def restore(process, _):
    process.world.store.restore(process.world.random.randint(1, 8))


NETWORK = [black_hole, black_hole, muted, slow_requests, slow_replies, dead_connections, errors]
PROCESS = [freeze, freeze, crash, stop, stop, clock_step]
REPLICA_ONLY = [
    *(resign, resign, job_fails, stand_back, backlog, backlog, stall, blocking_work),
    *(silent_watch, lossy_watch, broken_watch),
]
HARMLESS_EDITS = [label, ask_to_resign, reset_transitions]
EDITS = [
    *(delete, recreate_empty, clear_holder, clear_holder, rename_holder, shorten, shorten_to_one),
    *(reset_spec, replace, strip_annotation, garble_annotation),
    *(clear_holder_and_annotation, scramble),
]
