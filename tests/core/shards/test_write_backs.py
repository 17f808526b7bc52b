"""Tests of checkpoint Leases that are deleted or replaced: shard 12."""

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section
from aioleader._core.shards import messages as sm
from tests.core.shards.test_checkpoints import FORBIDDEN, saver
from tests.simulation.shards import faults
from tests.simulation.shards.scripted import ScriptedWorld, pair
from tests.simulation.shards.store import is_checkpoint


def requests_for_checkpoints(replica, since):
    sent = replica.did(m.Request, since)
    return [each for each in sent if each.route and is_checkpoint(each.route.lease)]


def test_an_idle_owner_puts_a_deleted_lease_back_within_a_minute():
    world, a = saver()
    world.checkpoints(3).delete()
    world.wait(60)
    assert world.stored(3) == {"x": 1}
    assert a.did(sm.CheckpointsPutBack) == [sm.CheckpointsPutBack((3, 4), is_latest=True)]


def test_an_idle_owner_writes_over_an_older_copy_that_replaced_its_lease():
    world, a = saver()
    exported = world.checkpoints(3).record
    a.save_to(3)
    world.checkpoints(3).delete()
    world.checkpoints(3).overwrite(exported)
    world.wait(60)
    assert world.stored(3) == {"x": 2}


def test_at_rest_all_checkpoints_cost_one_request_a_minute():
    world, a, b = pair()
    for shard in range(4):
        (a if shard < 2 else b).save_to(shard)
    since = world.now
    world.wait(300)
    assert len(requests_for_checkpoints(a, since)) == len(requests_for_checkpoints(b, since)) == 5


def test_shards_that_load_and_never_save_cost_no_request_at_rest():
    world = ScriptedWorld()
    a = world.join("a")
    assert a.load(3) == {}
    since = world.now
    world.wait(300)
    assert not requests_for_checkpoints(a, since)


def test_an_owner_puts_a_deleted_lease_back_before_its_shard_moves():
    world, a = saver()
    world.checkpoints(3).delete()
    a.link.out = 0.1
    b = world.start("b")
    b.work.on_started = lambda ownership: world.after(0, b.work.load, ownership)
    world.wait(2)
    assert b.load(3) == {"x": 1}


def test_an_owner_puts_a_deleted_lease_back_before_it_releases_its_seat():
    world, a = saver()
    world.checkpoints(3).delete()
    a.stop()
    world.wait()
    assert not a.alive
    assert world.checkpoints(3).head.order < a.seat.head.order
    assert world.join("b").load(3) == {"x": 1}


def test_the_last_owner_puts_its_values_back_after_all_leases_were_deleted():
    world, _ = saver()
    world.delete_all()
    world.wait()
    assert world.stored(3) == {"x": 1}


def test_a_stop_right_after_all_leases_were_deleted_waits_for_the_write_back():
    world, a = saver()
    world.delete_all()
    world.after(0.006, a.stop)  # It has heard of the lost seat, and has nothing to release.
    world.wait()
    assert (a.alive, world.stored(3)) == (False, {"x": 1})


def test_a_deleted_table_makes_an_owner_check_its_checkpoint_leases_at_once():
    world, _ = saver()
    world.checkpoints(3).delete()
    world.store.table.delete()
    world.wait()
    assert world.stored(3) == {"x": 1}


def test_a_lease_that_is_deleted_after_the_seats_is_back_before_any_shard_starts():
    world, a = saver()
    a.seat.delete()
    world.wait(3)
    world.checkpoints(3).delete()
    world.wait(10)
    assert world.stored(3) == {"x": 1}


def test_no_other_member_starts_a_shard_during_its_write_back_after_a_reset():
    world, a = saver()
    a.save_to(0)
    a.seat.delete()
    b = world.join("b")
    world.wait(8)
    lease = world.checkpoints(0)
    lease.delete()
    lease.write = lambda *_: FORBIDDEN
    world.wait(9)
    assert b.shards == {1}
    del lease.write
    world.wait(3)
    assert b.load(0) == {"x": 2}


def test_one_list_checks_the_many_shards_that_end_together():
    world = ScriptedWorld()
    a = world.join("a", count=100)
    a.work.split = lambda _: 0
    for shard in range(100):
        a.work.save(a.work.owned[shard], "x")
    world.wait()
    world.checkpoints(7, 100).delete()
    since = world.now
    a.stop()
    world.wait()
    assert (a.alive, world.stored(7, 100)) == (False, {"x": 8})
    assert len(requests_for_checkpoints(a, since)) == 2


def test_a_save_that_finds_its_lease_deleted_makes_the_owner_check_the_others():
    world, a = saver()
    a.save_to(2)
    for lease in world.store.checkpoints:
        lease.delete()
    a.save_to(2)
    world.wait(5)
    assert world.stored(3) == {"x": 1}


def test_a_member_that_lost_its_seat_in_an_outage_checks_its_leases_once_that_is_over():
    world, a = saver()
    world.checkpoints(3).delete()
    a.link.error = BackendError("connection refused")
    world.wait(30)
    a.link.heal()
    world.wait(8)
    assert world.stored(3) == {"x": 1}


def test_a_process_that_stops_checks_the_shards_that_it_was_the_last_to_use():
    world, a = saver()
    world.join("b")  # Its job has yet to load.
    world.checkpoints(3).delete()
    a.stop()
    world.wait()
    assert (a.alive, world.stored(3)) == (False, {"x": 1})


def test_a_stop_waits_two_seconds_more_for_a_server_that_is_out_of_reach():
    world, a = saver()
    a.link.cut()
    a.stop()
    world.wait(4.1)
    assert not a.alive


def test_a_stop_waits_out_a_403_for_a_lease_that_it_knows_to_be_gone():
    world, a = saver()
    lease = world.checkpoints(3)
    lease.delete()
    lease.write = lambda *_: FORBIDDEN
    world.after(5, delattr, lease, "write")
    a.stop()
    world.wait(8)
    assert (a.alive, world.stored(3)) == (False, {"x": 1})


def test_a_write_back_that_is_refused_for_good_is_reported_and_delays_a_move_by_a_renew_deadline():
    world, a = saver()
    world.checkpoints(3).delete()
    world.checkpoints(3).write = lambda *_: FORBIDDEN
    b = world.join("b")
    world.wait(10)
    assert b.shards == {2, 3}
    world.wait(3)
    assert a.did(sm.CheckFailed) == [sm.CheckFailed((3, 4), FORBIDDEN)]


def test_the_next_owner_restores_the_copy_that_it_listed_if_the_last_one_is_gone():
    world, a, b = pair()
    b.save_to(3)
    a.load(0)
    b.exit()
    world.checkpoints(3).delete()
    world.wait(16)
    assert a.load(3) == {"x": 1}
    assert a.did(sm.CheckpointsPutBack) == [sm.CheckpointsPutBack((3, 4), is_latest=False)]


def test_a_member_leaves_the_write_back_to_the_last_owner():
    world, a, b = pair()
    b.save_to(3)
    a.load(0)
    b.save_to(3)
    b.link.out = 0.5
    world.checkpoints(3).delete()
    world.store.table.delete()
    world.wait(3)
    assert not a.did(sm.CheckpointsPutBack)
    assert world.stored(3) == {"x": 2}


def test_the_later_of_two_owners_wins_whichever_writes_back_first():
    world, a = saver()
    b = world.join("b")
    b.save_to(3)
    b.link.out = 0.5
    world.delete_all()
    world.wait(0.2)
    assert (world.stored(3), bool(a.did(sm.CheckpointsPutBack))) == ({"x": 1}, True)
    world.wait(3)
    assert world.stored(3) == {"x": 2}


def test_a_write_back_overwrites_nothing_that_a_later_owner_saved():
    world, a = saver()
    a.save_to(3)
    a.save_to(3)
    a.link.cut()
    world.checkpoints(3).delete()
    b = world.join("b")
    world.wait(16)
    b.save_to(3, "y")
    a.link.heal()
    world.wait(70)
    assert world.stored(3) == {"y": 4}


def test_a_write_back_leaves_values_alone_whose_stamp_is_from_before_a_restore():
    world, _ = saver()
    saved = Record().saved | {Section.STATE: Saved().changed([("y", 9)])}
    world.edit(world.checkpoints(3), owner_token=10**6, saved=saved)
    world.wait(60)
    assert world.stored(3) == {"y": 9}


def test_a_write_back_keeps_the_stamp_of_a_later_owner():
    world, a = saver()
    token = world.join("b").work.owned[3].token
    world.checkpoints(3).overwrite(Record(owner_token=token))
    world.wait(60)
    assert a.did(sm.CheckpointsPutBack)
    assert (world.stored(3), world.checkpoints(3).record.owner_token) == ({"x": 1}, token)


def test_no_owner_writes_back_checkpoints_that_an_operator_removed():
    world, a = saver()
    faults.clear(world.checkpoints(3))
    world.wait(60)
    assert a.load(3) == {}
    world.delete_all()
    world.wait(16)
    assert a.load(3) == {}


def test_no_owner_undoes_a_removal_that_was_made_on_an_older_copy():
    world, a = saver()
    exported = world.checkpoints(3).record
    for _ in range(3):
        a.save_to(3)
    world.checkpoints(3).overwrite(exported)
    faults.clear(world.checkpoints(3), as_of=world.store.version)
    a.save_to(3, "y")
    assert world.stored(3) == {"y": 5}
