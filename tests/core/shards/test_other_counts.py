"""Tests of checkpoints through a change of count: shard 13."""

from aioleader._core.errors import ConfigurationError
from aioleader._core.shards import messages as sm
from tests.core.shards.test_checkpoints import saver
from tests.simulation.shards import faults


def replaced(world, old, count):
    old.stop()
    world.wait()
    return world.join(f"of {count}", count=count)


def is_refused(world, replica, shard):
    replica.load(shard)
    world.wait(2)
    assert not replica.work.calls
    return isinstance(replica.last_error(), ConfigurationError)


def test_a_new_count_can_neither_load_nor_save_while_the_old_one_has_checkpoints():
    world, a = saver()
    b = replaced(world, a, count=8)
    assert is_refused(world, b, 5)
    b.save_to(3)
    world.wait(2)
    assert isinstance(b.last_error(), ConfigurationError)
    assert len(world.store.checkpoints) == 1
    assert replaced(world, b, count=4).load(3) == {"x": 1}


def test_a_count_whose_checkpoints_were_cleared_blocks_no_other_count():
    world, a = saver()
    faults.clear(world.checkpoints(3))
    assert not is_refused(world, replaced(world, a, count=8), 5)


def test_a_refused_shard_goes_on_once_the_other_count_is_cleared():
    world, a = saver()
    b = replaced(world, a, count=8)
    assert is_refused(world, b, 5)
    faults.clear(world.checkpoints(3))
    assert not is_refused(world, b, 5)


def back_from_eight():
    """Shard 3 of 4 has an old checkpoint, and shard 5 of 8 a later one."""
    world, a = saver()
    b = replaced(world, a, count=8)
    world.checkpoints(5, 8).overwrite(world.checkpoints(3).record)
    faults.clear(world.checkpoints(5, 8), as_of=world.store.version)
    b.save_to(5)
    assert world.stored(5, 8) == {"x": 2}
    return world, replaced(world, b, count=4)


def test_going_back_to_a_count_loads_none_of_its_stale_checkpoints():
    world, c = back_from_eight()
    assert is_refused(world, c, 3)


def test_a_new_label_does_not_make_stale_checkpoints_the_latest():
    world, c = back_from_eight()
    world.checkpoints(3).edit()
    assert is_refused(world, c, 3)


def test_clearing_one_shard_lets_it_go_on_while_the_others_are_still_refused():
    world, c = back_from_eight()
    faults.clear(world.checkpoints(3), as_of=world.store.version)
    assert [is_refused(world, c, shard) for shard in (3, 2)] == [False, True]


def test_a_member_that_stood_by_looks_again_at_what_the_other_count_saved():
    world, a = saver()
    faults.clear(world.checkpoints(3))
    others = [world.join(name, count=8) for name in "bc"]
    others[1].save_to(min(others[1].shards))
    for other in others:
        other.stop()
    world.wait()
    assert is_refused(world, a, 3)


def test_a_deletion_does_not_discard_the_checkpoints_that_a_shard_waits_for():
    world, a = saver()
    b = replaced(world, a, count=8)
    assert is_refused(world, b, 5)
    world.delete_all()
    world.wait(16)
    assert world.stored(3) == {"x": 1}
    assert is_refused(world, b, 5)


def test_the_leases_of_an_old_count_that_no_shard_waits_for_can_be_deleted():
    world, c = back_from_eight()
    faults.clear(world.checkpoints(3), as_of=world.store.version)
    c.save_to(3)
    world.checkpoints(5, 8).delete()
    world.wait(120)
    assert world.stored(5, 8) is None


def test_refused_shards_share_one_list_in_each_retry_period():
    world, a = saver()
    b, since = replaced(world, a, count=8), world.now
    for turn in range(50):
        b.load(turn % 8)
    assert len(b.did(sm.ListCheckpoints, since)) <= (world.now - since) / 2 + 1
