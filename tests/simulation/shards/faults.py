"""The faults that only shards meet. Each takes the fleet, a replica and a number of seconds."""

import json
from functools import wraps
from types import SimpleNamespace

import attrs

from aioleader._cli.state.change import Change
from aioleader._core import messages as m
from aioleader._core.record import Record, ShardSet
from aioleader._core.saved import Saved, Section
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import split_checkpoint_name
from aioleader._core.shards.plan import replanned
from aioleader._core.shards.table import NOBODY, Table, read_table, table_text
from aioleader._core.timing import INT32_MAX
from tests.simulation import faults
from tests.simulation.shards.fleet import COUNTS, MOST_ALIVE
from tests.simulation.shards.store import NAMES, OPERATOR

NEWER_TABLE = '{"v":2}'


def _of_a_process(fault):
    return wraps(fault)(lambda _, replica, seconds: fault(replica, seconds))


def _of_a_seat(edit):
    """An edit of an election's Lease, made on the replica's seat."""

    @wraps(edit)
    def fault(_, replica, seconds):
        if seat := _seat_of(replica):
            world = SimpleNamespace(store=seat, random=replica.world.random)
            edit(SimpleNamespace(world=world), seconds)

    return fault


def _seat_of(replica):
    seats = replica.world.store.seats
    own = [seat for seat in seats if seat.name == replica.work.seat]
    return replica.world.random.choice(own or seats) if seats else None


def _put_back(lease, random):
    if old := [commit.record for commit in lease.log[:-1] if commit.record]:
        lease.overwrite(random.choice(old[-random.choice([2, 5, 100]) :]))


# Members.


def join(fleet, *_):
    if len(fleet.alive) < MOST_ALIVE:
        fleet.start()


def leave(fleet, replica, _):
    if any(other is not replica and other.is_eager for other in fleet.alive):
        replica.on_exit = lambda: None
        replica.stop()


def drain(_, replica, seconds):
    """Its web server gets SIGTERM, so it gives its shards up, and stops after its last request."""
    replica.was_asked_to_go = True
    replica.run(replica.tell, m.Draining(has_successor=True))
    replica.world.disturb(seconds)
    replica.world.after(seconds, replica.stop)


def stuck_work(fleet, replica, seconds):
    replica.work.stuck_until = max(replica.work.stuck_until, replica.world.now + seconds)
    replica.world.disturb(seconds)
    join(fleet)  # So that there is something to give up.


def change_count(fleet, replica, seconds):
    """A rollout, with a surge pod or without. It may stall halfway."""
    world, old = replica.world, fleet.alive
    fleet.count = world.random.choice(COUNTS)
    if world.random.random() < 0.5:
        join(fleet)
    for each in old[: world.random.randint(1, len(old) + 1)]:
        delay = world.random.random() * seconds / 2
        world.disturb(delay)
        world.after(delay, each.stop)


def roll_back_halfway(fleet, replica, seconds):
    """Most replicas get another count, and are replaced in turn by ones with the old count."""
    world, old_count = replica.world, fleet.count
    change_count(fleet, replica, seconds)

    def roll_back():
        fleet.count = old_count
        for each in fleet.alive:
            if each.options.count != old_count:
                each.stop()

    delay = seconds / 2 + world.random.random() * fleet.scale / 2
    world.disturb(delay)
    world.after(delay, roll_back)


def lost_lists(_, replica, seconds):
    replica.lists_lost_until = replica.world.now + seconds
    replica.world.disturb(seconds + replica.link.timeout)


def deaf(fleet, replica, seconds):
    """Its own writes still work, so it keeps its seat but learns nothing of the others."""
    faults.lossy_watch(replica, seconds)
    replica.world.after(0.05, lost_lists, fleet, replica, seconds)


# The table.


def garble_table(_, replica, __):
    _set_table(replica, replica.world.random.choice([None, "", "{", '{"v":1}', "[]"]))


def delete_table(_, replica, __):
    replica.world.store.table.delete()


def old_table_put_back(_, replica, __):
    _put_back(replica.world.store.table, replica.world.random)


def rewrite_owners(_, replica, __):
    """Rewrite the table's owners, with a valid checksum. The split may stay even, and members may
    be left out."""
    if table := _stored_table(replica):
        random = replica.world.random
        members = {seat: each for seat, each in table.members.items() if random.random() < 0.9}
        seats = [seat if seat in members else NOBODY for seat in table.owners]
        if random.random() < 0.7:
            random.shuffle(seats)
        else:
            seats = random.choices([*members, NOBODY], k=table.count)
        _set_table(replica, table_text(Table(members, bytes(seats))))


def give_all_to(_, replica, __):
    """Mark all other members as leaving in the table, with a valid checksum."""
    if table := _stored_table(replica):
        own = replica.campaign.seat
        members = {
            seat: attrs.evolve(each, leaving=seat != own) for seat, each in table.members.items()
        }
        _set_table(replica, table_text(replanned(table, members)))


def swap_owners(_, replica, __):
    """Swap owners in the table, with a valid checksum. The split stays even."""
    if table := _stored_table(replica):
        _set_table(replica, table_text(attrs.evolve(table, owners=table.owners[::-1])))


def rewrite_owners_only(_, replica, __):
    if table := _stored_table(replica):
        fields = json.loads(table_text(table)) | {"owners": table.owners[::-1].hex()}
        _set_table(replica, json.dumps(fields))


def newer_table(fleet, replica, seconds):
    """A later version writes it, and is rolled back: its member stops, dies or is already gone."""
    world = replica.world
    if world.random.random() < 0.7:
        newer = fleet.start()
        newer.table_format, newer.on_exit = 2, lambda: None
        world.disturb(seconds)
        world.after(seconds, world.random.choice([newer.stop, newer.exit]))
    _set_table(replica, NEWER_TABLE)


def _stored_table(replica):
    record = replica.world.store.table.record
    table = read_table(record.table or "") if record else None
    return table if isinstance(table, Table) else None


def _set_table(replica, text):
    lease = replica.world.store.table
    if lease.record:
        lease.overwrite(attrs.evolve(lease.record, table=text))


# Seats.


def strip_claims(_, replica, __):
    if seat := _seat_of(replica):
        seat.overwrite(attrs.evolve(seat.record, seat_note=None))


def erase_claims(_, replica, __):
    if (seat := _seat_of(replica)) and (note := seat.record.seat_note):
        note = attrs.evolve(note, shards=ShardSet(note.shards.count))
        seat.overwrite(attrs.evolve(seat.record, seat_note=note))


def old_claims_put_back(_, replica, __):
    if seat := _seat_of(replica):
        notes = [commit.record.seat_note for commit in seat.log[-6:] if commit.record]
        note = replica.world.random.choice(notes or [None])
        seat.overwrite(attrs.evolve(seat.record, seat_note=note))


def mistype_duration(_, replica, seconds):
    """Later, that write is put back as it was, or the first that the seat ever had."""
    world, seat = replica.world, _seat_of(replica)
    if seat and seat.record.term and seat.record.spec.duration != INT32_MAX:
        old = world.random.choice([seat.record, seat.log[0].record])
        seat.edit(duration=INT32_MAX)
        world.disturb(seconds)
        world.after(seconds, seat.overwrite, old)


def old_seat_put_back(_, replica, __):
    if seat := _seat_of(replica):
        _put_back(seat, replica.world.random)


def delete_all(_, replica, __):
    """As `kubectl delete lease --all`: one after the other."""
    world, pause = replica.world, replica.world.random.choice([0, 0.004, 0.05])
    for index, lease in enumerate(sorted(world.store.existing, key=lambda each: each.name)):
        world.disturb(index * pause)
        world.after(index * pause, lease.delete)


def restore(_, replica, __):
    replica.world.store.restore(replica.world.random.choice([1, 2, 4, 8, 16, 32]))


# Checkpoints.


def edit_checkpoints(_, replica, __):
    store, random = replica.world.store, replica.world.random
    if leases := store.checkpoints:
        lease = random.choice(leases)
        stamp = random.choice([None, 1, store.version, store.version + 1000])
        saved = lease.record.saved | {random.choice([*Section]): Saved(random.choice([None, "{"]))}
        match random.randrange(5):
            case 0 | 1:
                lease.delete()
            case 2:
                _put_back(lease, random)
            case 3:
                lease.overwrite(attrs.evolve(lease.record, owner_token=stamp))
            case 4:
                lease.overwrite(attrs.evolve(lease.record, saved=saved))


def clean_up(_, replica, __):
    """A job deletes the Leases that have no holder. It may spare the table."""
    store, spares_table = replica.world.store, replica.world.random.random() < 0.5
    for lease in store.existing:
        if not lease.record.is_held and not (spares_table and lease not in store.checkpoints):
            lease.delete()


def clear(lease, as_of=None):
    """Remove checkpoints as `aioleader state` does."""
    change = Change(replaced={Section.STATE: {}}, as_of=as_of)
    lease.write(change.applied(lease.name, lease.record), OPERATOR)


def set_checkpoint(world, key, value):
    """Set the checkpoint "x" of `key`, as `aioleader state --key KEY --set` does."""
    lease = world.store[NAMES.checkpoint_of(Key.of(key))]
    change = Change(checkpoints={"x": value}, as_of=world.store.version, key=Key.of(key))
    lease.write(change.applied(lease.name, lease.record or Record()), OPERATOR)


def clear_a_shard(_, replica, __):
    store = replica.world.store
    if store.checkpoints:
        clear(replica.world.random.choice(store.checkpoints), as_of=store.version)


def clear_other_counts(_, replica, __):
    if table := _stored_table(replica):
        for lease in replica.world.store.checkpoints:
            is_other = split_checkpoint_name(lease.name)[1].count not in (table.count, Key.count)
            if is_other and lease.record.saved[Section.STATE].values != {}:  # As the command does.
                clear(lease)


_IN_A_REPLICA = [faults.backlog, faults.stall, faults.lossy_watch, faults.blocking_work]
_OF_WATCHES = [faults.silent_watch, faults.lossy_watch, faults.broken_watch]
NETWORK = [_of_a_process(each) for each in faults.NETWORK]
PROCESS = [_of_a_process(each) for each in faults.PROCESS + _IN_A_REPLICA]
WATCHES = [*map(_of_a_process, _OF_WATCHES), lost_lists, deaf]
MEMBERS = [join, join, leave, _of_a_process(faults.stop), stuck_work]
TABLE = [
    *(garble_table, delete_table, old_table_put_back, old_table_put_back),
    *(rewrite_owners, rewrite_owners, swap_owners, rewrite_owners_only, newer_table),
]
SEATS_STILL_HELD = [
    *(strip_claims, old_claims_put_back),
    *map(_of_a_seat, [faults.rename_holder, faults.clear_holder, *faults.HARMLESS_EDITS]),
    _of_a_seat(faults.strip_annotation),
]
SEATS_DELETED = [_of_a_seat(faults.delete), _of_a_seat(faults.recreate_empty)]
SEATS = [*map(_of_a_seat, faults.EDITS), strip_claims, *[erase_claims, old_seat_put_back] * 3]
EDITS = {*TABLE, *SEATS_STILL_HELD, *SEATS_DELETED, *SEATS, delete_all, restore}
cut_off, lossy_watch = _of_a_process(faults.black_hole), _of_a_process(faults.lossy_watch)
