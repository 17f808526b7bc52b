"""Stories of checkpoints through a change of count: shard 13."""

from aioleader._core.errors import ConfigurationError
from aioleader._core.shards import messages as sm
from tests.core.shards.test_checkpoints import saver
from tests.simulation.shards import faults


def replaced(stage, old, count):
    old.stop()
    stage.wait()
    return stage.join(f"of {count}", count=count)


def is_refused(stage, actor, shard):
    actor.load(shard)
    stage.wait(2)
    assert not actor.work.calls
    return isinstance(actor.last_error(), ConfigurationError)


def test_a_new_count_can_neither_load_nor_save_while_the_old_one_has_checkpoints():
    stage, a = saver()
    b = replaced(stage, a, count=8)
    assert is_refused(stage, b, 5)
    b.save_to(3)
    stage.wait(2)
    assert isinstance(b.last_error(), ConfigurationError)
    assert len(stage.store.checkpoints) == 1
    assert replaced(stage, b, count=4).load(3) == {"x": 1}


def test_a_count_that_saved_nothing_holds_no_other_up():
    stage, a = saver()
    faults.clear(stage.checkpoints(3))
    assert not is_refused(stage, replaced(stage, a, count=8), 5)


def test_a_refused_shard_goes_on_once_the_other_count_is_cleared():
    stage, a = saver()
    b = replaced(stage, a, count=8)
    assert is_refused(stage, b, 5)
    faults.clear(stage.checkpoints(3))
    assert not is_refused(stage, b, 5)


def back_from_eight():
    """Shard 3 of 4 has an old checkpoint, and shard 5 of 8 a later one."""
    stage, a = saver()
    b = replaced(stage, a, count=8)
    stage.checkpoints(5, 8).overwrite(stage.checkpoints(3).record)
    faults.clear(stage.checkpoints(5, 8), as_of=stage.store.version)
    b.save_to(5)
    assert stage.stored(5, 8) == {"x": 2}
    return stage, replaced(stage, b, count=4)


def test_going_back_to_a_count_loads_none_of_its_stale_checkpoints():
    stage, c = back_from_eight()
    assert is_refused(stage, c, 3)


def test_a_new_label_does_not_make_stale_checkpoints_the_latest():
    stage, c = back_from_eight()
    stage.checkpoints(3).edit()
    assert is_refused(stage, c, 3)


def test_each_shard_is_judged_alone():
    stage, c = back_from_eight()
    faults.clear(stage.checkpoints(3), as_of=stage.store.version)
    assert [is_refused(stage, c, shard) for shard in (3, 2)] == [False, True]


def test_a_member_that_stood_by_looks_again_at_what_the_other_count_saved():
    stage, a = saver()
    faults.clear(stage.checkpoints(3))
    others = [stage.join(name, count=8) for name in "bc"]
    others[1].save_to(min(others[1].shards))
    for other in others:
        other.stop()
    stage.wait()
    assert is_refused(stage, a, 3)


def test_a_deletion_does_not_discard_the_checkpoints_that_a_shard_waits_for():
    stage, a = saver()
    b = replaced(stage, a, count=8)
    assert is_refused(stage, b, 5)
    stage.delete_all()
    stage.wait(16)
    assert stage.stored(3) == {"x": 1}
    assert is_refused(stage, b, 5)


def test_the_leases_of_an_old_count_that_no_shard_waits_for_can_be_deleted():
    stage, c = back_from_eight()
    faults.clear(stage.checkpoints(3), as_of=stage.store.version)
    c.save_to(3)
    stage.checkpoints(5, 8).delete()
    stage.wait(120)
    assert stage.stored(5, 8) is None


def test_refused_shards_share_one_list_in_each_retry_period():
    stage, a = saver()
    b, since = replaced(stage, a, count=8), stage.now
    for turn in range(50):
        b.load(turn % 8)
    assert len(b.did(sm.ListCheckpoints, since)) <= (stage.now - since) / 2 + 1
