"""A shard's schedule records: kept as its checkpoints are, and carried over to another count."""

import attrs

from aioleader._core import messages as m
from aioleader._core.saved import Saved, Section
from aioleader._core.schedules.record import Run, ScheduleRecord
from aioleader._core.shards import messages as sm
from tests.core.shards.test_checkpoints import saver
from tests.core.shards.test_other_counts import is_refused, replaced
from tests.simulation.shards import faults
from tests.simulation.shards.scripted import ScriptedWorld


def finished(slot):
    return ScheduleRecord(
        rule={"every": 1}, through=slot, due=slot, previous=slot, succeeded=slot + 1
    )


def store(world, replica, records, name="nightly"):
    for shard, record in enumerate(records):
        save = m.Save(Section.SCHEDULES, name, record and record.encode(), shard)
        replica.work.ask(replica.work.owned[shard], save, lambda error: None)
    world.wait()


def loaded(replica, shard, name="nightly"):
    replica.load(shard)
    assert replica.last_error() is None
    return ScheduleRecord.decode(replica.campaign.saved(shard, Section.SCHEDULES).values.get(name))


def after_a_change(*records):
    world = ScriptedWorld()
    a = world.join("a", count=len(records))
    store(world, a, records)
    return world, replaced(world, a, count=5)


def test_an_owner_puts_back_deleted_schedule_records_beside_later_checkpoints():
    world, a = saver()
    a.save_to(3, "s")
    lease = world.checkpoints(3)
    later = lease.record.saved[Section.STATE].changed([("y", "set by an operator")])
    world.edit(lease, saved={Section.STATE: later, Section.SCHEDULES: Saved()})
    world.wait(61)
    assert lease.record.saved[Section.STATE] == later
    assert lease.record.saved[Section.SCHEDULES].values == {"s": 2}


def test_the_new_shards_go_on_after_the_slot_that_all_the_old_ones_finished():
    _world, b = after_a_change(finished(1000), finished(1000))
    assert [loaded(b, shard) for shard in range(5)] == [finished(1000)] * 5
    assert {(each.from_count, each.unfinished) for each in b.did(sm.SchedulesCarriedOver)} == {
        (2, ())
    }


def test_a_slot_that_only_some_old_shards_had_finished_stays_open_as_if_tried_once():
    _world, b = after_a_change(finished(1000), finished(2000))
    record = loaded(b, 4)
    assert (record.through, record.due, record.attempt, record.previous) == (2000, 2000, 1, 1000)
    assert b.did(sm.SchedulesCarriedOver)[0].unfinished == ("nightly",)


def test_an_open_slot_keeps_the_tries_that_it_has_had():
    open_slot = attrs.evolve(finished(1000), through=2000, due=2000, attempt=2)
    _world, b = after_a_change(finished(2000), open_slot)
    assert loaded(b, 0) == open_slot


def test_no_request_is_carried_over_and_a_triggered_run_is_reported_as_dropped():
    triggered = attrs.evolve(finished(1000), request=7, triggered=(Run(due=1200, request=7),))
    _world, b = after_a_change(triggered, finished(1000))
    assert loaded(b, 0) == finished(1000)
    assert b.did(sm.SchedulesCarriedOver)[0].dropped_triggers == ("nightly",)


def test_a_shard_goes_on_from_its_own_record_once_it_has_one():
    world, b = after_a_change(finished(1000), finished(1000))
    store(world, b, [finished(2000)])
    c = replaced(world, b, count=5)
    assert [loaded(c, 0), loaded(c, 1)] == [finished(2000), finished(1000)]


def test_going_back_to_a_count_repeats_no_slot_that_the_other_count_finished():
    world, b = after_a_change(finished(1000), finished(1000))
    store(world, b, [finished(2000)] * 5)
    assert loaded(replaced(world, b, count=2), 1) == finished(2000)


def test_a_change_that_is_rolled_back_before_all_shards_started_opens_no_finished_slot():
    world, b = after_a_change(finished(1000), finished(1000))
    loaded(b, 0)
    assert loaded(replaced(world, b, count=3), 1) == finished(1000)


def test_a_record_that_was_removed_does_not_come_back_from_an_earlier_count():
    world, b = after_a_change(finished(1000), finished(1000))
    store(world, b, [None] * 5)
    store(world, b, [finished(2000)] * 5, name="other")
    assert loaded(replaced(world, b, count=3), 1) is None


def test_schedule_records_are_still_carried_over_once_the_old_checkpoints_are_cleared():
    world, a = saver()
    store(world, a, [finished(1000)] * 4)
    b = replaced(world, a, count=8)
    assert is_refused(world, b, 5)
    faults.clear(world.checkpoints(3))
    assert not is_refused(world, b, 5)
    assert loaded(b, 5) == finished(1000)
