"""The faults that a history draws from. Each takes a process and a number of seconds."""

from aioleader._core.errors import BackendError
from aioleader._core.record import Claim, Record
from tests.simulation.link import LOST
from tests.simulation.store import HAND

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
    process.skew += process.world.random.choice([-3600, -seconds, -1, seconds, 3600])


def resign(replica, _):
    replica.resign()


def job_fails(replica, _):
    replica.fail_job()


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
    process.world.store.write(Record(), HAND)


def clear_holder(process, _):
    process.world.store.edit(holder=process.world.random.choice(["", None]))


def rename_holder(process, _):
    process.world.store.edit(holder=process.world.random.choice(["a", "b", "someone"]))


def shorten(process, _):
    process.world.store.edit(duration=process.world.random.choice([1, 2]))


def wipe_spec(process, _, **more):
    empty = dict.fromkeys(["holder", "duration", "acquired", "renewed"])
    process.world.store.edit(**empty, transitions=0, **more)


def replace(process, seconds):
    wipe_spec(process, seconds, claim=None)


def strip_annotation(process, _):
    process.world.store.edit(claim=None)


def garble_annotation(process, _):
    process.world.store.edit(claim=Claim())


def label(process, _):
    process.world.store.edit()


def ask_to_resign(process, _):
    store = process.world.store
    if store.record and store.record.claim:
        store.edit(resign=store.record.claim.term)


def restore(process, _):
    process.world.store.restore(process.world.random.randint(1, 8))


NETWORK = [black_hole, black_hole, muted, slow_requests, slow_replies, dead_connections, errors]
PROCESS = [freeze, freeze, crash, stop, stop, clock_step]
REPLICA_ONLY = [resign, resign, job_fails, silent_watch, lossy_watch, broken_watch]
HARMLESS_EDITS = [label, ask_to_resign, strip_annotation]
EDITS = [
    *(delete, recreate_empty, clear_holder, clear_holder, rename_holder, shorten),
    *(wipe_spec, replace, strip_annotation, garble_annotation),
]
