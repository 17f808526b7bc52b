"""Tests of a shard's saves: shard 11."""

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, ContentRejectedError, LeadershipLost
from aioleader._core.shards import messages as sm
from tests.simulation.shards.scripted import ScriptedWorld

FORBIDDEN = BackendError("403", status=403, refused=True)


def saver(**options):
    world = ScriptedWorld()
    a = world.join("a", **options)
    a.save_to(3)
    return world, a


def test_the_next_owner_loads_what_the_last_one_saved():
    world, _ = saver()
    assert world.join("b").load(3) == world.stored(3) == {"x": 1}


def test_no_save_of_the_last_owner_lands_after_a_load():
    world, a = saver()
    a.link.out = 16
    a.save_to(3)
    a.exit()
    b = world.join("b")
    world.wait(15)
    assert b.load(3) == {"x": 1}
    world.wait(2)
    assert world.stored(3) == {"x": 1}


def test_an_owner_that_finds_a_higher_stamp_has_lost_the_shard_and_claims_it_anew():
    world, a = saver()
    token = a.work.owned[3].token
    world.edit(world.checkpoints(3), owner_token=token + 1)
    a.save_to(3)
    assert world.stored(3) == {"x": 1}
    assert a.work.owned[3].token > token


def test_a_stamp_above_the_version_of_its_lease_counts_as_no_stamp():
    world, a = saver()
    world.edit(world.checkpoints(3), owner_token=10**6)
    a.save_to(3)
    assert world.stored(3) == {"x": 2}


def saver_after_a_restore():
    """Its seat is as it was, but its last saves are undone."""
    world, a = saver()
    for _ in range(8):
        a.work.save(a.work.owned[3], "x")
        world.wait(0.05)
    assert world.stored(3) == {"x": 9}
    world.store.restore(8)
    assert world.stored(3) == {"x": 1}
    return world, a


def test_an_owner_that_finds_a_lower_stamp_after_a_restore_writes_nothing_over_it():
    world, a = saver_after_a_restore()
    token = a.work.owned[3].token
    world.edit(world.checkpoints(3), owner_token=token - 1)  # Tokens went back too.
    rivals = world.checkpoints(3).record
    a.save_to(3)
    assert world.checkpoints(3).record == rivals
    assert [(each.units, each.lost) for each in a.did(m.EndUnits)] == [((3,), True)]


def test_an_owner_takes_a_version_below_its_own_token_for_a_restore():
    world = ScriptedWorld()
    world.join("a")
    world.wait(120)
    b = world.join("b")
    token = b.work.owned[3].token
    world.store.restore(20)
    b.save_to(3)
    world.edit(world.checkpoints(3), owner_token=1)
    rivals = world.checkpoints(3).record
    assert rivals.version < token
    b.save_to(3)
    assert world.checkpoints(3).record == rivals


def test_an_owner_that_finds_its_own_stamp_after_a_restore_puts_its_values_back():
    world, a = saver_after_a_restore()
    a.save_to(3, "y")
    assert world.stored(3) == {"x": 9, "y": 10}
    assert not a.did(m.EndUnits)


def test_the_owner_writes_its_own_copy_over_a_deletion_and_warns():
    world, a = saver()
    world.checkpoints(3).delete()
    a.save_to(3, "y")
    assert world.stored(3) == {"x": 1, "y": 2}
    assert a.did(sm.CheckpointsPutBack) == [sm.CheckpointsPutBack((3, 4), is_latest=True)]


def test_a_save_that_meets_a_conflict_is_sent_again():
    world, a = saver()
    world.checkpoints(3).edit()
    a.save_to(3)
    assert world.stored(3) == {"x": 2}


def test_a_shard_can_save_during_its_cleanup_until_the_grace_ends():
    world, a = saver(cleanup=5, grace=1)
    a.work.split = lambda _: 0
    world.join("b")
    a.save_to(3)
    world.wait(1)
    a.save_to(3)
    assert world.stored(3) == {"x": 2}
    assert isinstance(a.did(m.SaveAnswered)[-1].error, LeadershipLost)


def test_a_load_and_a_save_wait_out_the_403_of_a_server_that_is_starting():
    world, a = saver()
    a.link.error = FORBIDDEN
    world.after(5, a.link.heal)
    a.save_to(3)
    a.load(2)
    world.wait(7)
    assert [each.error for each in a.did(m.SaveAnswered)] == [None] * 3
    assert world.stored(3) == {"x": 2}


def test_a_first_load_waits_out_a_403_for_its_list():
    world, _ = saver()
    b = world.join("b")
    b.link.error = FORBIDDEN
    world.after(5, b.link.heal)
    b.load(3)
    world.wait(7)
    assert b.last_error() is None


def test_a_403_that_lasts_for_a_renew_deadline_raises_and_costs_no_shard():
    world, a = saver()
    world.checkpoints(3).write = lambda *_: FORBIDDEN
    a.save_to(3)
    world.wait(12)
    assert a.did(m.SaveAnswered)[-1].error is FORBIDDEN
    assert a.shards == {0, 1, 2, 3}


def test_a_save_that_the_server_finds_invalid_raises_at_once_and_costs_no_shard():
    world, a = saver()
    refusal = ContentRejectedError("too long", refused=True)
    world.checkpoints(3).write = lambda *_: refusal
    a.save_to(3)
    assert a.did(m.SaveAnswered)[-1].error is refusal
    assert a.shards == {0, 1, 2, 3}
