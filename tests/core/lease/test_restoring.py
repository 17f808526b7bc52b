"""Save 7, one story at a time: saved data that the Lease has lost is written back."""

import json

import attrs

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign
from aioleader._core.record import format_time
from aioleader._core.saved import NOTHING_SAVED, Saved, Section
from aioleader._core.store import Purpose
from aioleader._core.timing import Instant, Timing
from aioleader._core.wire import decode, encode
from tests.core.lease.test_saves import DENIED, loaded, put_state, save, saved_twice, stored
from tests.simulation import faults
from tests.simulation.limits import Limit
from tests.simulation.link import LOST
from tests.simulation.process import EPOCH
from tests.simulation.scripted import ScriptedWorld, takes_over


def alone(**options):
    """The only replica has saved x as 1 and then as 2."""
    world, a, b, _ = saved_twice(**options)
    b.exit()
    return world, a


def notices(replica, kind):
    return [action for _, action in replica.actions if isinstance(action, kind)]


def restores(replica):
    return [each for each in notices(replica, m.Write) if each.purpose is Purpose.RESTORE]


# Who writes the data back, and when.


def test_the_holder_restores_a_replaced_lease_at_once_even_while_its_work_cleans_up():
    world, a, b, _ = saved_twice(cleanup=3)
    faults.replace(a, 0)
    world.wait()
    assert stored(world) == {"x": 2}
    assert notices(a, m.SavesRestored) == [m.SavesRestored(Section.STATE, 2, was_holder=True)]
    world.wait(1)
    assert restores(b) == []


def test_a_deleted_lease_stays_absent_for_a_second_so_that_kubectl_can_replace_it():
    world, _ = alone()
    world.store.delete()
    world.wait(0.95)
    assert world.store.record is None
    world.wait(0.1)
    assert stored(world) == {"x": 2}


def test_a_follower_restores_the_data_if_the_holder_is_gone():
    world, a, b, _ = saved_twice()
    a.exit()
    world.store.delete()
    world.wait(1.3)
    assert stored(world) == {"x": 2}
    assert notices(b, m.SavesRestored) == [m.SavesRestored(Section.STATE, 2, was_holder=False)]


def test_a_replica_that_is_leaving_restores_the_data_first():
    world, a = alone()
    world.store.delete()
    a.stop()
    world.wait(1.1)
    assert not a.alive
    assert world.store.record
    assert stored(world) == {"x": 2}


def test_an_acquisition_carries_the_data_if_no_restore_has_got_through():
    world, a = alone()
    world.store.delete()
    world.wait()
    a.link.error = DENIED
    world.wait(14.5)
    a.link.out, a.link.error = LOST, None
    world.wait(1)
    a.link.heal()
    world.wait(3)
    assert a.leads
    assert loaded(a) == stored(world) == {"x": 2}


def test_a_tool_that_keeps_removing_the_data_makes_nobody_spin():
    world, a = alone()
    for _ in range(200):
        faults.replace(a, 0)
        world.wait()
    assert len(restores(a)) < 12


def test_a_lease_that_held_no_saved_data_is_not_made_anew_before_its_time():
    world = ScriptedWorld()
    world.join("a")
    world.store.delete()
    world.wait(14)
    assert world.store.record is None


# It shortens no wait.


def test_a_restored_lease_keeps_a_newcomer_waiting():
    world, a = alone(cleanup=10)
    world.store.delete()
    world.wait(1.1)
    a.stand_back(60)
    newcomer = world.join("newcomer")
    assert takes_over(world, newcomer, after=15)
    assert loaded(newcomer) == {"x": 2}


def test_a_newcomer_with_a_shorter_duration_waits_for_that_of_the_last_holder():
    world, a = alone(cleanup=10)
    world.store.delete()
    world.wait(1.1)
    a.stand_back(60)
    assert takes_over(world, world.join("newcomer", 3), after=15)


def test_a_holder_whose_work_still_runs_keeps_a_newcomer_from_a_replaced_lease():
    for fault, pause in (faults.replace, 0.05), (faults.delete, 1.05):
        world = ScriptedWorld()
        a = world.join("a", cleanup=10)
        fault(a, 0)
        world.wait(pause)
        a.stand_back(60)
        assert takes_over(world, world.join("newcomer"), after=15)


def test_a_restored_lease_is_neither_acquired_nor_released():
    world, a = alone()
    world.store.delete()
    world.wait(5)
    record = world.store.record
    assert (record.spec.holder, record.spec.duration, record.term) == ("", None, None)
    assert not a.leads
    lease = encode(attrs.evolve(record, source={}), "billing")
    assert lease["metadata"]["annotations"]["aioleader/term"] == '{"v":1,"duration":15}'
    assert decode(lease).is_held


def test_the_data_is_restored_under_a_go_replica_which_keeps_its_term():
    world, a = alone()
    world.store.delete()
    gopher = world.join_go()
    world.wait(20)
    assert (stored(world), world.holder, gopher.alive) == ({"x": 2}, "go", True)
    assert len(a.tokens) == 1


def test_a_restore_does_not_make_a_released_lease_look_held():
    world, a, b, _ = saved_twice()
    b.stand_back(60)
    a.stop()
    world.wait()
    world.store.edit(saved=NOTHING_SAVED)
    world.wait(0.5)
    assert stored(world) == {"x": 2}
    assert world.join("c").leads


# Which copy is kept.


def newcomer_saves_first(skew):
    """It begins on the deleted Lease and saves, all while the holder is cut off."""
    world, a = alone()
    a.link.cut()
    world.store.delete()
    newcomer = world.join("newcomer", skew=skew)
    save(newcomer, "x", "new")
    world.wait()
    a.link.heal()
    world.wait(10)
    return world, a


def test_what_a_newcomer_has_saved_is_not_overwritten_even_if_its_clock_is_behind():
    world, a = newcomer_saves_first(skew=-86400)
    assert stored(world) == {"x": "new"}
    assert notices(a, m.SavesLost) == [m.SavesLost(Section.STATE, 2, 1, kept=False)]
    assert world.judge.excused[Limit.NEWCOMER_FIRST] == 1


def test_a_newcomer_that_is_seen_to_begin_without_the_data_keeps_what_it_then_saves():
    world, a = alone()
    a.link.out = LOST  # It sees everything, and can restore nothing.
    world.store.delete()
    newcomer = world.join("newcomer")
    save(newcomer, "x", "new")
    world.wait()
    a.link.heal()
    world.wait(10)
    assert stored(world) == {"x": "new"}


def test_a_newcomer_keeps_its_saves_if_the_data_was_restored_in_its_term_and_removed_again():
    world, a = alone()
    a.link.out = LOST
    world.store.delete()
    newcomer = world.join("newcomer")
    newcomer.link.events = LOST  # It never sees the restored copy.
    a.link.heal()
    while not world.store.record.saved[Section.STATE].text:
        world.wait()
    assert (stored(world), loaded(newcomer)) == ({"x": 2}, {})
    a.link.out = LOST
    world.store.edit(saved=NOTHING_SAVED)
    outcome = save(newcomer, "x", "new")
    world.wait(0.5)
    a.link.heal()
    world.wait(10)
    assert outcome == [None]
    assert loaded(newcomer) == stored(world) == {"x": "new"}


def as_commit_1837843_saves(saved, sequence):
    fields = json.loads(saved.text) | {"seq": sequence}
    del fields["written"]
    return json.dumps(fields)


def test_a_newcomer_does_not_adopt_restored_data_in_place_of_its_own_saves():
    for is_from_1837843 in False, True:
        world, a = alone()
        if is_from_1837843:
            put_state(world, as_commit_1837843_saves(world.store.record.saved[Section.STATE], 9))
            world.wait()
        a.link.cut()
        world.store.delete()
        newcomer = world.join("newcomer", 60, 40, 20)
        save(newcomer, "x", "new")
        world.wait()
        world.store.edit(saved=NOTHING_SAVED)
        a.link.heal()
        world.wait(15)
        assert stored(world) == {"x": 2}
        world.wait(10)
        assert loaded(newcomer) == stored(world) == {"x": "new"}


def test_a_copy_that_commit_1837843_has_changed_is_never_restored_over():
    """It carries `written` along, so its saves look as old as the copy that it began with."""
    world, a, _, copy = saved_twice()
    save(a, "x", 3)
    save(a, "y", 1)
    world.wait()
    a.exit()
    put_state(world, changed := copy[Section.STATE].changed([("z", {"n": 99, "value": 1})]).text)
    world.wait(5)
    assert world.store.record.saved[Section.STATE].text == changed


def test_a_copy_with_another_clusters_versions_is_never_restored_over_a_newcomers_saves():
    world, a = alone()
    own = world.store.record.saved[Section.STATE]
    put_state(world, own.changed([], written_on=10**9).text)
    world.wait()
    a.link.cut()
    world.store.delete()
    save(world.join("newcomer"), "x", "new")
    world.wait()
    a.link.heal()
    world.wait(10)
    assert stored(world) == {"x": "new"}


def test_saves_stay_in_order_in_a_lease_that_was_copied_from_another_cluster():
    copied = Saved().changed([("x", 1)], written_on=10**9)
    assert copied.changed([("x", 2)], written_on=7).order > copied.order


def test_an_export_from_before_a_loss_is_replaced_though_its_sequence_number_is_higher():
    world, a = alone()
    export = world.store.record
    a.exit()
    world.store.delete()
    save(world.join("newcomer"), "x", "new")
    world.wait()
    world.store.put_back(export, saved=export.saved)
    world.wait()
    assert stored(world) == {"x": "new"}


def test_the_holders_copy_replaces_an_older_one_that_a_follower_has_restored():
    world, a, b, _ = saved_twice()
    b.link.events = LOST
    save(a, "x", 3)
    world.wait()
    a.link.cut()
    b.link.heal()
    world.store.delete()
    world.wait(2)
    assert stored(world) == {"x": 2}
    a.link.heal()
    world.wait(5)
    assert stored(world) == {"x": 3}


def test_a_follower_replaces_an_old_copy_if_the_holder_dies_before_its_next_write():
    world, a, _, copy = saved_twice()
    world.store.edit(saved=copy)
    a.exit()
    world.wait(0.5)
    assert stored(world) == {"x": 2}


def test_an_export_of_a_term_that_no_replica_saw_does_not_bring_back_its_old_copy():
    world, _, _, copy = saved_twice()
    last_week = format_time(EPOCH - 7 * 86400)
    world.store.edit(
        holder="old", acquired=last_week, renewed=last_week, term_annotation=None, saved=copy
    )
    world.wait()
    assert stored(world) == {"x": 2}


def test_a_watch_that_starts_behind_what_the_process_remembers_is_no_sign_of_a_loss():
    world, a, _, copy = saved_twice()
    remembered = a.campaign.copy_to_remember()
    campaign = Campaign("a", None, Timing.checked(), seed=0, remembered=remembered)
    cached = attrs.evolve(world.store.record, saved=copy, version=remembered.version - 1)
    actions = campaign.step(m.Watched(cached, cached.version), Instant(0, EPOCH))
    assert [type(each) for each in actions] == [m.Read]


def test_a_removal_is_not_undone_by_a_later_deletion():
    world, a = alone()
    world.save_checker.remove(Section.STATE, ["x"])
    world.wait()
    world.store.delete()
    world.wait(17)
    assert a.leads
    assert loaded(a) == stored(world) == {}
