"""The rules of saves, one story at a time."""

import random
from itertools import pairwise

import pytest

from aioleader._core import messages as m
from aioleader._core.errors import (
    BackendError,
    ConfigurationError,
    ContentRejectedError,
    LeadershipLost,
)
from aioleader._core.lease.saves import Saves
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section
from tests.simulation.link import LOST, TIMEOUT
from tests.simulation.scripted import ScriptedWorld, pair

DENIED = BackendError("denied", status=403, refused=True)
INVALID = ContentRejectedError("too long", refused=True)
FAILED = BackendError("a webhook failed", status=500)


def save(replica, key, value, section=Section.STATE):
    """Returns a list that gets the save's error, or `None` once it is confirmed."""
    jobs, outcome = replica.work.jobs, []

    def job():
        outcome.append((yield jobs.make_save(section, key, {"every": 1, "value": value})))

    jobs.start(job())
    return outcome


def values(saved):
    return {key: each["value"] for key, each in saved.values.items()}


def loaded(replica):
    return values(replica.campaign.saved(Section.STATE))


def stored(world):
    return values(world.store.record.saved[Section.STATE])


def saved_twice(**options):
    """`a` has saved x as 1 and then as 2. Also returns a copy of the Lease's saves in between."""
    world, a, b = pair(**options)
    save(a, "x", 1)
    world.wait()
    copy = world.store.record.saved
    save(a, "x", 2)
    world.wait()
    return world, a, b, copy


def refuse(world, error, seconds=60):
    world.store.refusal, world.store.refuses_until = error, world.now + seconds


def put_state(world, text):
    world.store.edit(saved={**world.store.record.saved, Section.STATE: Saved(text)})


# 1. A save is an early renewal.


def test_a_save_goes_out_at_once_and_those_that_wait_share_a_write():
    world, a, _ = pair()
    since = world.now
    outcomes = [save(a, key, 1) for key in "xyz"]
    world.wait()
    assert outcomes == [[None]] * 3
    assert len(a.times(m.Write, since)) == 2


def test_a_save_that_meets_a_conflict_is_sent_again():
    world, a, _ = pair()
    a.link.events = LOST
    world.store.edit()
    outcome = save(a, "x", 1)
    world.wait()
    assert (outcome, stored(world)) == ([None], {"x": 1})


def test_a_renewal_without_the_value_confirms_no_save():
    world, a, _ = pair()
    refuse(world, FAILED, seconds=0.1)
    outcome = save(a, "x", 1)
    world.wait(1)
    assert (outcome, stored(world)) == ([None], {"x": 1})


def longest_gap_in_a_flood(refusal):
    world = ScriptedWorld()
    a = world.join("a", 3, 2, 0.5)
    if refusal:
        refuse(world, refusal)
    since = world.now
    a.work.jobs.start(a.work.jobs.flood("x", 1))
    world.wait(0.8)
    return max(later - earlier for earlier, later in pairwise(a.times(m.Write, since)))


def test_endless_saves_leave_a_gap_for_other_writers():
    assert longest_gap_in_a_flood(None) > 0.05


def test_endless_saves_that_are_all_refused_leave_a_gap_for_other_writers():
    assert longest_gap_in_a_flood(INVALID) > 0.05


# 2. The next leader.


def test_the_next_leader_reads_what_was_confirmed():
    world, a, b, _ = saved_twice()
    a.exit()
    world.wait_for_holder("b")
    assert loaded(b) == stored(world) == {"x": 2}


def test_saves_survive_the_term_of_a_go_replica():
    world = ScriptedWorld()
    a = world.join("a")
    save(a, "x", 1)
    world.wait()
    gopher = world.join_go()
    a.stop()
    world.wait_for_holder("go")
    b = world.join("b")
    gopher.stop()
    world.wait_for_holder("b")
    assert loaded(b) == {"x": 1}


def test_a_save_of_a_lost_term_is_not_written_in_a_later_one():
    world, a, b = pair()
    a.link.cut()
    save(a, "x", "old")
    save(a, "x", "older still")
    world.wait_for_holder("b")
    world.wait()
    save(b, "x", "new")
    world.wait()
    a.link.heal()
    b.stop()
    world.wait_for_holder("a")
    world.wait(3)
    assert stored(world) == {"x": "new"}


def test_a_save_that_waits_when_the_work_ends_is_dropped():
    world, a, b = pair()
    a.link.back = a.link.events = 0.5
    save(a, "x", 1)
    save(a, "x", 2)
    world.wait()
    a.resign()
    world.wait_for_holder("b")
    a.link.heal()
    b.stop()
    world.wait_for_holder("a")
    world.wait(3)
    assert stored(world) == {"x": 1}


def test_a_save_that_is_on_its_way_cannot_land_after_a_takeover():
    world, a, _ = pair()
    a.link.out = 20
    save(a, "x", 1)
    world.wait(30)
    assert (world.holder, stored(world)) == ("b", {})


# 3. Copies from outside edits.


def test_the_next_renewal_writes_over_a_stale_copy():
    world, _, b, copy = saved_twice()
    b.exit()
    world.store.edit(saved=copy)
    world.wait(2)
    assert stored(world) == {"x": 2}


def test_a_release_writes_over_a_stale_copy():
    world, a, b, copy = saved_twice()
    world.store.edit(saved=copy)
    a.stop()
    world.wait()
    assert b.leads
    assert loaded(b) == {"x": 2}


def test_a_key_that_an_operator_removed_stays_removed():
    world, a, _, _ = saved_twice()
    world.save_checker.remove(Section.STATE, ["x"])
    world.wait(2)
    assert loaded(a) == stored(world) == {}


def test_a_stale_copy_is_not_adopted_even_after_a_removal_from_it():
    world, a, _ = pair()
    save(a, "y", 1)
    world.wait()
    copy = world.store.record.saved
    save(a, "x", 1)
    world.wait()
    world.store.edit(saved=copy)
    world.save_checker.remove(Section.STATE, ["y"])
    world.wait(2)
    assert stored(world) == {"x": 1, "y": 1}


# 4. The end of a term.


def test_a_save_after_a_loss_is_refused():
    world, a, _ = pair(cleanup=5)
    world.store.edit(holder="someone")
    world.wait()
    outcome = save(a, "x", 1)
    world.wait()
    assert [type(error) for error in outcome] == [LeadershipLost]


def test_checkpoints_are_saved_until_the_grace_ends_and_records_after_that():
    world, a, _ = pair(cleanup=5, shutdown_grace=2)
    a.stop()
    world.wait(1)
    in_time = save(a, "x", 1)
    world.wait(2)
    late, record = save(a, "x", 2), save(a, "another", 1, Section.SCHEDULES)
    world.wait()
    assert in_time == record == [None]
    assert [type(error) for error in late] == [LeadershipLost]


# 5. Refusals.


def outcome_of_refusal(error, within):
    world, a, _ = pair()
    refuse(world, error)
    outcome = save(a, "x", 1)
    world.wait(within)
    errors = list(outcome)
    world.wait(30)
    assert a.endings == []
    return errors


def test_a_refused_save_raises_at_once_and_costs_no_term():
    assert outcome_of_refusal(INVALID, within=0.02) == [INVALID]


def test_a_save_waits_out_a_passing_failure():
    for error in (DENIED, FAILED, TIMEOUT):
        world, a, _ = pair()
        refuse(world, error, seconds=9)
        outcome = save(a, "x", 1)
        world.wait(14)
        assert (outcome, a.endings) == ([None], [])


def test_a_save_waits_out_an_api_server_that_refuses_everyone_while_it_starts():
    world, a, _ = pair()
    a.link.error = DENIED
    outcome = save(a, "x", 1)
    world.wait(3)
    a.link.heal()
    world.wait(2)
    assert (outcome, a.endings) == ([None], [])


def test_a_save_that_fails_for_a_renew_deadline_is_given_up_and_costs_no_term():
    for error in (DENIED, FAILED):
        assert outcome_of_refusal(error, within=12.5) == [error]


def test_a_failing_save_is_sent_less_and_less_often():
    world, a, _ = pair()
    refuse(world, FAILED)
    save(a, "x", 1)
    world.wait(10)
    assert len(a.times(m.Write)) < 22


def test_each_save_gets_a_renew_deadline_of_its_own():
    world, a, _ = pair()
    refuse(world, DENIED, seconds=14)
    first = save(a, "x", 1)
    world.wait(8)
    second = save(a, "y", 1)
    world.wait(10)
    assert (first, second, stored(world)) == ([DENIED], [None], {"y": 1})


def test_a_failing_save_does_not_keep_the_lease_long_after_the_grace():
    world, a, _ = pair(cleanup=60, shutdown_grace=3)
    refuse(world, DENIED)
    a.stop()
    outcome = save(a, "x", 1)
    world.wait(6)
    assert outcome == [DENIED]


def test_a_save_that_gets_no_answer_is_given_up_and_costs_no_term():
    assert [type(error) for error in outcome_of_refusal(TIMEOUT, within=15)] == [BackendError]


def test_a_refused_save_that_outlives_its_term_does_not_hold_up_the_release():
    world, a, b = pair()
    refuse(world, INVALID)
    save(a, "x", 1)
    world.wait(0.0005)
    a.resign()
    world.wait(1)
    assert b.leads


def test_saves_that_fit_only_one_at_a_time_are_refused_before_any_write():
    world, a, _ = pair()
    first, second = save(a, "x", "." * 9000), save(a, "y", "." * 9000)
    world.wait()
    assert (first, [type(error) for error in second]) == ([None], [ConfigurationError])


# 6. Loss, and what cannot be read.


def test_whoever_sees_the_sequence_number_fall_or_the_lease_vanish_reports_it():
    world, _, b, copy = saved_twice()
    world.store.edit(saved=copy)
    world.wait()
    world.store.delete()
    world.wait()
    told = [(each.had, each.has) for _, each in b.actions if isinstance(each, m.SavesLost)]
    assert told == [(2, 1), (1, 0)]


def test_a_save_that_hangs_costs_no_term_while_others_edit_the_lease():
    world, a, _ = pair()
    refuse(world, TIMEOUT)
    save(a, "x", 1)
    for _ in range(15):
        world.wait(1.3)
        world.store.edit()
    assert a.endings == []


def test_a_value_that_just_fits_can_be_saved_again():
    world, a, _ = pair()
    frame = '{"v":1,"seq":1,"values":{"x":{"every":1,"value":"","n":1}}}'
    for _ in range(2):
        outcome = save(a, "x", "y" * (Section.STATE.size_limit - len(frame)))
        world.wait()
        assert outcome == [None]


def test_a_newer_format_is_carried_along_and_never_saved_over():
    world, a, b = pair()
    a.exit()
    put_state(world, newer := '{"v":2,"seq":5}')
    world.wait_for_holder("b")
    world.wait()
    outcome = save(b, "x", 1)
    world.wait(3)
    assert [type(error) for error in outcome] == [BackendError]
    assert world.store.record.saved[Section.STATE].text == newer


def test_a_holder_writes_its_own_copy_over_one_that_it_cannot_read():
    world, _, _, _ = saved_twice()
    put_state(world, '{"v":2,"seq":5}')
    world.wait(2)
    assert world.store.record.saved[Section.STATE].values
    assert stored(world) == {"x": 2}


@pytest.mark.parametrize("seed", range(3))
def test_a_save_whose_reply_is_lost_is_confirmed_once(seed):
    world, a, _ = pair(seed)
    a.link.back = a.link.events = LOST
    outcome = save(a, "x", 1)
    world.wait()
    a.link.heal()
    world.wait(5)
    assert outcome == [None]
    assert world.store.record.saved[Section.STATE].sequence == 1


def test_a_save_is_accepted_exactly_if_it_fits_beside_those_that_wait_or_are_in_flight():
    choices, saves, section = random.Random(1), Saves(retry_period=2), Section.STATE
    queued, in_flight, sent = [], 0, None
    for now in range(2000):
        key, step = choices.choice(["a", "b", "é"]), choices.random()
        if step < 0.7:
            spare = section.size_limit - saves.own[section].changed([*queued, (key, "")]).size
            length = max(choices.choice([spare, spare + 1, spare // 2]), 0)
            value = "x" * length if step < 0.5 else None
            is_accepted = not saves.add(m.Save(section, key, value))
            assert is_accepted == (value is None or length <= spare)
            queued += [(key, value)] if is_accepted else []
        elif step < 0.75:  # An operator edits the Lease.
            edited = saves.own[section].changed([(key, None)])
            saves.see(Record(saved=saves.own | {section: edited}), ours=True)
        elif not in_flight:
            sent, in_flight = Record(saved=saves.send(now)), len(queued)
        else:
            if step < 0.85:
                saves.see(sent, ours=False)
                saves.on_write_finished(sent, now, round_trip=0)
                del queued[:in_flight]
            elif step < 0.95:
                failed = saves.on_write_failed(INVALID, now, patience=0)
                saves.on_write_finished(None, now, round_trip=0)
                del queued[:in_flight]
                if len(failed) > in_flight:  # Some that waited needed the room of a failed removal.
                    saves.drop_all()
                    queued.clear()
            else:
                saves.drop_all()
                queued.clear()
            in_flight = 0


def test_a_save_that_needed_the_room_of_a_failed_removal_is_refused():
    large = "x" * 10_000
    saves = Saves(2, Record().saved | {Section.STATE: Saved().changed([("old", large)])})
    saves.add(m.Save(Section.STATE, "old", None))
    saves.send(now=0)
    assert not saves.add(m.Save(Section.STATE, "new", large))
    answers = saves.on_write_failed(INVALID, now=1, patience=0)
    assert [type(each.error) for each in answers] == [ContentRejectedError, ConfigurationError]
