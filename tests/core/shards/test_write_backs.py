"""Stories of checkpoint Leases that are deleted or replaced: shard 12."""

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section
from aioleader._core.shards import messages as sm
from tests.core.shards.test_checkpoints import FORBIDDEN, saver
from tests.simulation.shards import faults
from tests.simulation.shards.stage import Stage, pair
from tests.simulation.shards.store import is_checkpoint


def requests_for_checkpoints(actor, since):
    sent = actor.did(m.Request, since)
    return [each for each in sent if each.route and is_checkpoint(each.route.lease)]


def test_an_idle_owner_puts_a_deleted_lease_back_within_a_minute():
    stage, a = saver()
    stage.checkpoints(3).delete()
    stage.wait(60)
    assert stage.stored(3) == {"x": 1}
    assert a.did(sm.CheckpointsPutBack) == [sm.CheckpointsPutBack((3, 4), is_latest=True)]


def test_an_idle_owner_writes_over_an_older_copy_that_replaced_its_lease():
    stage, a = saver()
    exported = stage.checkpoints(3).record
    a.save_to(3)
    stage.checkpoints(3).delete()
    stage.checkpoints(3).overwrite(exported)
    stage.wait(60)
    assert stage.stored(3) == {"x": 2}


def test_at_rest_all_checkpoints_cost_one_request_a_minute():
    stage, a, b = pair()
    for shard in range(4):
        (a if shard < 2 else b).save_to(shard)
    since = stage.now
    stage.wait(300)
    assert len(requests_for_checkpoints(a, since)) == len(requests_for_checkpoints(b, since)) == 5


def test_shards_that_load_and_never_save_cost_no_request_at_rest():
    stage = Stage()
    a = stage.join("a")
    assert a.load(3) == {}
    since = stage.now
    stage.wait(300)
    assert not requests_for_checkpoints(a, since)


def test_an_owner_puts_a_deleted_lease_back_before_its_shard_moves():
    stage, a = saver()
    stage.checkpoints(3).delete()
    a.link.out = 0.1
    b = stage.start("b")
    b.work.on_started = lambda ownership: stage.after(0, b.work.load, ownership)
    stage.wait(2)
    assert b.load(3) == {"x": 1}


def test_an_owner_puts_a_deleted_lease_back_before_it_releases_its_seat():
    stage, a = saver()
    stage.checkpoints(3).delete()
    a.stop()
    stage.wait()
    assert not a.alive
    assert stage.checkpoints(3).head.order < a.seat.head.order
    assert stage.join("b").load(3) == {"x": 1}


def test_the_last_owner_puts_its_values_back_after_all_leases_were_deleted():
    stage, _ = saver()
    stage.delete_all()
    stage.wait()
    assert stage.stored(3) == {"x": 1}


def test_a_stop_right_after_all_leases_were_deleted_waits_for_the_write_back():
    stage, a = saver()
    stage.delete_all()
    stage.after(0.006, a.stop)  # It has heard of the lost seat, and has nothing to release.
    stage.wait()
    assert (a.alive, stage.stored(3)) == (False, {"x": 1})


def test_a_deleted_table_makes_an_owner_look_at_once():
    stage, _ = saver()
    stage.checkpoints(3).delete()
    stage.store.table.delete()
    stage.wait()
    assert stage.stored(3) == {"x": 1}


def test_a_lease_that_is_deleted_after_the_seats_is_back_before_any_shard_starts():
    stage, a = saver()
    a.seat.delete()
    stage.wait(3)
    stage.checkpoints(3).delete()
    stage.wait(10)
    assert stage.stored(3) == {"x": 1}


def test_no_other_member_starts_a_shard_during_its_write_back_after_a_wipe():
    stage, a = saver()
    a.save_to(0)
    a.seat.delete()
    b = stage.join("b")
    stage.wait(8)
    lease = stage.checkpoints(0)
    lease.delete()
    lease.write = lambda *_: FORBIDDEN
    stage.wait(9)
    assert b.shards == {1}
    del lease.write
    stage.wait(3)
    assert b.load(0) == {"x": 2}


def test_one_list_checks_the_many_shards_that_end_together():
    stage = Stage()
    a = stage.join("a", count=100)
    a.work.split = lambda _: 0
    for shard in range(100):
        a.work.save(a.work.owned[shard], "x")
    stage.wait()
    stage.checkpoints(7, 100).delete()
    since = stage.now
    a.stop()
    stage.wait()
    assert (a.alive, stage.stored(7, 100)) == (False, {"x": 8})
    assert len(requests_for_checkpoints(a, since)) == 2


def test_a_save_that_finds_its_lease_deleted_makes_the_owner_look_at_the_others():
    stage, a = saver()
    a.save_to(2)
    for lease in stage.store.checkpoints:
        lease.delete()
    a.save_to(2)
    stage.wait(5)
    assert stage.stored(3) == {"x": 1}


def test_a_member_that_lost_its_seat_in_an_outage_looks_once_that_is_over():
    stage, a = saver()
    stage.checkpoints(3).delete()
    a.link.error = BackendError("connection refused")
    stage.wait(30)
    a.link.heal()
    stage.wait(8)
    assert stage.stored(3) == {"x": 1}


def test_a_process_that_stops_looks_at_the_shards_that_it_was_the_last_to_use():
    stage, a = saver()
    stage.join("b")  # Its job has yet to load.
    stage.checkpoints(3).delete()
    a.stop()
    stage.wait()
    assert (a.alive, stage.stored(3)) == (False, {"x": 1})


def test_a_stop_waits_two_seconds_more_for_a_server_that_is_out_of_reach():
    stage, a = saver()
    a.link.cut()
    a.stop()
    stage.wait(4.1)
    assert not a.alive


def test_a_stop_waits_out_a_403_for_a_lease_that_it_knows_to_be_gone():
    stage, a = saver()
    lease = stage.checkpoints(3)
    lease.delete()
    lease.write = lambda *_: FORBIDDEN
    stage.after(5, delattr, lease, "write")
    a.stop()
    stage.wait(8)
    assert (a.alive, stage.stored(3)) == (False, {"x": 1})


def test_a_write_back_that_is_refused_for_good_is_reported_and_delays_a_move_by_a_renew_deadline():
    stage, a = saver()
    stage.checkpoints(3).delete()
    stage.checkpoints(3).write = lambda *_: FORBIDDEN
    b = stage.join("b")
    stage.wait(10)
    assert b.shards == {2, 3}
    stage.wait(3)
    assert a.did(sm.CheckFailed) == [sm.CheckFailed((3, 4), FORBIDDEN)]


def test_the_next_owner_restores_the_copy_that_it_listed_if_the_last_one_is_gone():
    stage, a, b = pair()
    b.save_to(3)
    a.load(0)
    b.exit()
    stage.checkpoints(3).delete()
    stage.wait(16)
    assert a.load(3) == {"x": 1}
    assert a.did(sm.CheckpointsPutBack) == [sm.CheckpointsPutBack((3, 4), is_latest=False)]


def test_a_member_leaves_the_write_back_to_the_last_owner():
    stage, a, b = pair()
    b.save_to(3)
    a.load(0)
    b.save_to(3)
    b.link.out = 0.5
    stage.checkpoints(3).delete()
    stage.store.table.delete()
    stage.wait(3)
    assert not a.did(sm.CheckpointsPutBack)
    assert stage.stored(3) == {"x": 2}


def test_the_later_of_two_owners_wins_whichever_writes_back_first():
    stage, a = saver()
    b = stage.join("b")
    b.save_to(3)
    b.link.out = 0.5
    stage.delete_all()
    stage.wait(0.2)
    assert (stage.stored(3), bool(a.did(sm.CheckpointsPutBack))) == ({"x": 1}, True)
    stage.wait(3)
    assert stage.stored(3) == {"x": 2}


def test_a_write_back_overwrites_nothing_that_a_later_owner_saved():
    stage, a = saver()
    a.save_to(3)
    a.save_to(3)
    a.link.cut()
    stage.checkpoints(3).delete()
    b = stage.join("b")
    stage.wait(16)
    b.save_to(3, "y")
    a.link.heal()
    stage.wait(70)
    assert stage.stored(3) == {"y": 4}


def test_a_write_back_leaves_values_alone_whose_stamp_is_from_before_a_restore():
    stage, _ = saver()
    saved = Record().saved | {Section.STATE: Saved().changed([("y", 9)])}
    stage.edit(stage.checkpoints(3), owner_token=10**6, saved=saved)
    stage.wait(60)
    assert stage.stored(3) == {"y": 9}


def test_a_write_back_keeps_the_stamp_of_a_later_owner():
    stage, a = saver()
    token = stage.join("b").work.owned[3].token
    stage.checkpoints(3).overwrite(Record(owner_token=token))
    stage.wait(60)
    assert a.did(sm.CheckpointsPutBack)
    assert (stage.stored(3), stage.checkpoints(3).record.owner_token) == ({"x": 1}, token)


def test_no_owner_undoes_a_removal():
    stage, a = saver()
    faults.clear(stage.checkpoints(3))
    stage.wait(60)
    assert a.load(3) == {}
    stage.delete_all()
    stage.wait(16)
    assert a.load(3) == {}


def test_no_owner_undoes_a_removal_that_was_made_on_an_older_copy():
    stage, a = saver()
    exported = stage.checkpoints(3).record
    for _ in range(3):
        a.save_to(3)
    stage.checkpoints(3).overwrite(exported)
    faults.clear(stage.checkpoints(3), as_of=stage.store.version)
    a.save_to(3, "y")
    assert stage.stored(3) == {"y": 5}
