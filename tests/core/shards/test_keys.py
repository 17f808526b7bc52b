"""A key's checkpoints, in a Lease of its own: shard 15."""

import gc
import hashlib

import pytest

from aioleader._core import messages as m
from aioleader._core.errors import ConfigurationError
from aioleader._core.record import Record
from aioleader._core.saved import Section
from aioleader._core.shards import messages as sm
from aioleader._core.shards.checkpoints import manager
from aioleader._core.shards.checkpoints.lease import CheckpointLease
from aioleader._core.shards.checkpoints.metadata import checkpoints_among, has_label
from aioleader._core.shards.keys import Key, shard_of
from aioleader._core.shards.names import LeaseNames, check_own_lease_name
from tests.core.shards.test_checkpoints import saver
from tests.core.shards.test_other_counts import replaced
from tests.core.shards.test_write_backs import requests_for_checkpoints
from tests.simulation.link import GATEWAY_TIMEOUT
from tests.simulation.shards import faults
from tests.simulation.shards.scripted import ScriptedWorld
from tests.simulation.shards.store import NAMES

ACME = next(key for n in range(99) if shard_of(key := f"acme-{n}", 4) == 3)
"""Its shard moves to the second member that joins."""
MANY = [f"key-{number}" for number in range(200)]


def key_saver():
    world = ScriptedWorld()
    a = world.join("a")
    a.run_key(ACME)
    a.save_to(ACME)
    return world, a


def start_all(replica, keys):
    works = [
        replica.work.start_key(replica.work.owned[shard], key)
        for key in keys
        if (shard := shard_of(key, replica.options.count)) in replica.shards
    ]
    for work in works:
        replica.work.load(work)
    return works


def many_savers():
    world = ScriptedWorld()
    a = world.join("a")
    works = start_all(a, MANY)
    world.wait()
    for work in works:
        a.work.save(work, "x")
    world.wait(1)
    return world, a


@pytest.mark.parametrize("key", ["acme", "", " a/../b\n", "\ud800", "é" * 1024])
def test_the_name_of_a_keys_lease_gives_its_shard_and_its_annotation_gives_the_key(key):
    world = ScriptedWorld()
    a = world.join("a", count=7)
    a.run_key(key)
    a.save_to(key)
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    listing = world.store.list(checkpoints=True)
    assert list(listing.records) == [f"x.checkpoint-key-{digest[:32]}"]
    (found,) = checkpoints_among(NAMES, listing.records)
    assert (found.text, found.number_under(7)) == (key, shard_of(key, 7))


def test_the_name_of_a_keys_lease_is_kept_for_shards_and_has_to_fit():
    with pytest.raises(ConfigurationError, match="keeps checkpoints"):
        check_own_lease_name(NAMES.checkpoint_of(Key.of("acme")))
    LeaseNames("n" * 205).check_room_for_keys()
    assert len(LeaseNames("n" * 205).checkpoint_of(Key.of("acme"))) == 253
    with pytest.raises(ConfigurationError, match="at most 205 characters"):
        LeaseNames("n" * 206).check_room_for_keys()


def test_a_keys_checkpoints_and_schedule_records_follow_it_through_changes_of_count():
    world, owner = key_saver()
    owner.save_to(ACME, "s")
    for count in (16, 5, 4):
        owner = replaced(world, owner, count)
        assert owner.run_key(ACME) == {"x": 1}
        assert owner.campaign.saved(ACME, Section.SCHEDULES).values == {"s": 2}


def test_keys_that_save_nothing_share_one_list_and_get_no_lease():
    world = ScriptedWorld()
    a = world.join("a")
    for work in start_all(a, MANY):
        a.work.ask(work, m.Save(Section.STATE, "x", None, work.unit), lambda error: None)
    world.wait(300)
    assert (a.work.calls, world.store.checkpoints) == ({}, [])
    assert [type(each) for each in requests_for_checkpoints(a, 0)] == [sm.ListCheckpoints]


def test_one_new_key_costs_one_read():
    world, a = key_saver()
    since = world.now
    assert a.run_key("new") == {}
    assert [type(each) for each in requests_for_checkpoints(a, since)] == [m.Read]


def test_a_handover_costs_two_lists_and_one_write_for_each_key_with_checkpoints():
    world, a = many_savers()
    since = world.now
    b = replaced(world, a, count=4)
    start_all(b, MANY)
    world.wait(1)
    assert all(b.campaign.saved(key, Section.STATE).values for key in MANY)
    kinds = [type(each) for r in (a, b) for each in requests_for_checkpoints(r, since)]
    assert kinds == [sm.ListCheckpoints] * 2 + [m.Write] * len(MANY)


def test_a_first_save_that_arrives_after_the_next_owner_has_loaded_stores_no_value():
    world = ScriptedWorld()
    a = world.join("a")
    a.run_key(ACME)
    a.link.out = 20
    a.save_to(ACME)
    a.exit()
    b = world.join("b")
    world.wait(16)
    assert b.run_key(ACME) == {}
    world.wait(5)
    assert world.lease_of(ACME).record.saved == Record().saved
    b.save_to(ACME, "y")
    assert world.lease_of(ACME).record.saved[Section.STATE].values == {"y": 2}


def test_a_save_that_arrives_after_the_next_owner_has_found_its_lease_deleted_is_not_stored():
    world, a = key_saver()
    world.judge.strict = False  # The next owner has no copy of the deleted Lease.
    world.lease_of(ACME).delete()
    a.on_step = lambda: setattr(a.link, "out", 20 if a.did(m.Read, since) else 0)
    since = world.now
    a.save_to(ACME)
    a.exit()
    b = world.join("b")
    world.wait(16)
    assert b.run_key(ACME) == {}
    world.wait(5)
    assert world.lease_of(ACME).record.saved[Section.STATE].values == {"x": 1}


def test_keys_do_not_go_by_a_list_that_was_sent_before_they_loaded():
    world = ScriptedWorld()
    a = world.join("a")
    a.link.back = 0.5
    start_all(a, MANY[:2])
    world.wait(0.1)
    faults.set_checkpoint(world, ACME, 7)
    a.link.back = 0
    work, loaded = a.work.start_key(a.work.owned[3], ACME), []
    a.work.ask(work, m.Load(ACME), lambda _: loaded.append(a.campaign.saved(ACME, Section.STATE)))
    world.wait(1)
    assert [each.values for each in loaded] == [{"x": 7}]


def test_a_list_that_was_sent_before_a_save_does_not_undo_it():
    world, a = key_saver()
    a.link.back = 0.5
    start_all(a, MANY[:2])
    world.wait(0.1)
    a.link.back = 0
    a.save_to(ACME)
    since = world.now
    world.wait(1)
    assert not requests_for_checkpoints(a, since)


def test_a_list_that_is_known_to_be_slow_is_not_sent_twice():
    world, a = key_saver()
    a.link.back = 3
    world.wait(70)
    since = world.now
    world.wait(120)
    assert len(a.did(sm.ListCheckpoints, since)) == 2


def test_a_removed_key_keeps_its_checkpoints_and_writes_no_save_that_was_waiting():
    world, a = key_saver()
    a.link.error = GATEWAY_TIMEOUT
    a.save_to(ACME)
    a.work.end_key(ACME)
    a.link.heal()
    world.wait(5)
    assert a.run_key(ACME) == {"x": 1}


def test_keys_whose_work_has_ended_leave_only_the_text_of_their_checkpoints():
    def count_open():
        gc.collect()
        return sum(type(each) is CheckpointLease for each in gc.get_objects())

    before = count_open()
    world, a = many_savers()
    assert count_open() == before + len(MANY)
    for key in MANY:
        a.work.end_key(key)
    assert count_open() == before
    assert world.lease_of(MANY[0]).record.saved[Section.STATE].values


def test_a_removed_keys_deleted_lease_is_put_back_before_its_shard_moves():
    world, a = key_saver()
    a.work.end_key(ACME)
    world.lease_of(ACME).delete()
    b = world.join("b")
    world.wait()
    assert b.run_key(ACME) == {"x": 1}
    assert [str(each.unit) for each in a.did(sm.CheckpointsPutBack)] == [f"the key {ACME!r}"]


def test_the_checkpoints_of_many_keys_survive_the_deletion_of_all_leases():
    world, a = many_savers()
    world.delete_all()
    b = replaced(world, a, count=8)
    world.wait(16)
    start_all(b, MANY)
    world.wait(1)
    assert all(b.campaign.saved(key, Section.STATE).values for key in MANY)
    listed = checkpoints_among(NAMES, world.store.list(checkpoints=True).records)
    assert sorted(key.text for key in listed) == sorted(MANY)


def test_a_keys_lease_that_was_cleared_can_be_deleted_for_good():
    world, a = key_saver()
    a.work.end_key(ACME)
    faults.clear(world.lease_of(ACME))
    world.wait(61)
    world.lease_of(ACME).delete()
    a.stop()
    world.wait(5)
    assert not world.store.checkpoints


def test_a_keys_lease_gets_its_label_back_so_that_the_next_owners_list_shows_it():
    world, _a = key_saver()
    world.edit(world.lease_of(ACME), source={})
    world.wait(61)
    assert has_label(world.lease_of(ACME).record)


def test_a_later_owners_stamp_on_one_key_ends_the_term_of_its_shard():
    world, a = key_saver()
    world.edit(world.lease_of(ACME), owner_token=world.store.version)
    a.save_to(ACME)
    assert [(each.units, each.lost) for each in a.did(m.EndUnits)] == [((3,), True)]


def test_a_key_is_refused_its_first_value_while_too_many_keys_have_one(monkeypatch):
    monkeypatch.setattr(manager, "MOST_KEYS_WITH_DATA", len(MANY) - 1)
    world, a = many_savers()
    (refusal,) = (each for each in a.did(m.SaveAnswered) if each.error)
    assert "at most 199 keys" in str(refusal.error)
    assert len(world.store.checkpoints) == len(MANY) - 1
    other = next(key for key in MANY if key != refusal.save.unit)
    a.save_to(other)
    assert a.last_error() is None
    faults.clear(world.lease_of(other))
    world.wait(61)
    a.save_to(refusal.save.unit)
    assert a.last_error() is None


def test_keys_are_refused_until_the_checkpoints_by_shard_number_are_moved_or_cleared():
    world, a = saver()
    b = replaced(world, a, count=4)
    faults.set_checkpoint(world, ACME, 7)
    start_all(b, [ACME, "other"])
    world.wait(3)
    errors = {each.save.unit: each.error for each in b.did(m.SaveAnswered)}
    assert errors[ACME] is None
    assert "--clear by-number" in str(errors["other"])
    faults.clear(world.checkpoints(3))
    b.work.load(b.work.keys["other"])
    world.wait(3)
    assert (b.work.calls, b.last_error()) == ({}, None)


def test_shards_are_refused_after_going_back_from_keys():
    world, a = key_saver()
    b = replaced(world, a, count=4)
    b.load(0)
    assert "--clear by-key" in str(b.last_error())
