"""The rules of saves, one story at a time."""

from itertools import pairwise

import pytest

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, ConfigurationError, LeadershipLost
from aioleader._core.saved import Saved, Section
from tests.simulation.link import LOST, TIMEOUT
from tests.simulation.stage import Stage, pair

DENIED = BackendError("denied", status=403, refused=True)
INVALID = BackendError("too long", status=422, refused=True)
FAILED = BackendError("a webhook failed", status=500)


def save(actor, key, value, section=Section.STATE):
    """Returns a list that gets the save's error, or `None` once it is confirmed."""
    jobs, outcome = actor.work.jobs, []

    def job():
        outcome.append((yield jobs.make_save(section, key, {"every": 1, "value": value})))

    jobs.start(job())
    return outcome


def values(saved):
    return {key: each["value"] for key, each in saved.values.items()}


def loaded(actor):
    return values(actor.campaign.saved(Section.STATE))


def stored(stage):
    return values(stage.store.record.saved[Section.STATE])


def saved_twice(**options):
    """`a` has saved x as 1 and then as 2. Also returns a copy of the Lease's saves in between."""
    stage, a, b = pair(**options)
    save(a, "x", 1)
    stage.wait()
    copy = stage.store.record.saved
    save(a, "x", 2)
    stage.wait()
    return stage, a, b, copy


def refuse(stage, error, seconds=60):
    stage.store.refusal, stage.store.refuses_until = error, stage.now + seconds


def put_state(stage, text):
    stage.store.edit(saved={**stage.store.record.saved, Section.STATE: Saved(text)})


# 1. A save is an early renewal.


def test_a_save_goes_out_at_once_and_those_that_wait_share_a_write():
    stage, a, _ = pair()
    since = stage.now
    outcomes = [save(a, key, 1) for key in "xyz"]
    stage.wait()
    assert outcomes == [[None]] * 3
    assert len(a.times(m.Write, since)) == 2


def test_a_save_that_meets_a_conflict_is_sent_again():
    stage, a, _ = pair()
    a.link.events = LOST
    stage.store.edit()
    outcome = save(a, "x", 1)
    stage.wait()
    assert (outcome, stored(stage)) == ([None], {"x": 1})


def test_a_renewal_without_the_value_confirms_no_save():
    stage, a, _ = pair()
    refuse(stage, FAILED, seconds=0.1)
    outcome = save(a, "x", 1)
    stage.wait(1)
    assert (outcome, stored(stage)) == ([None], {"x": 1})


def longest_gap_in_a_flood(refusal):
    stage = Stage()
    a = stage.join("a", 3, 2, 0.5)
    if refusal:
        refuse(stage, refusal)
    since = stage.now
    a.work.jobs.start(a.work.jobs.flood("x", 1))
    stage.wait(0.8)
    return max(later - earlier for earlier, later in pairwise(a.times(m.Write, since)))


def test_endless_saves_leave_a_gap():
    assert longest_gap_in_a_flood(None) > 0.05


def test_so_do_endless_saves_that_are_all_refused():
    assert longest_gap_in_a_flood(INVALID) > 0.05


# 2. The next leader.


def test_the_next_leader_reads_what_was_confirmed():
    stage, a, b, _ = saved_twice()
    a.exit()
    stage.wait_for_holder("b")
    assert loaded(b) == stored(stage) == {"x": 2}


def test_saves_survive_the_term_of_a_go_replica():
    stage = Stage()
    a = stage.join("a")
    save(a, "x", 1)
    stage.wait()
    gopher = stage.join_go()
    a.stop()
    stage.wait_for_holder("go")
    b = stage.join("b")
    gopher.stop()
    stage.wait_for_holder("b")
    assert loaded(b) == {"x": 1}


def test_a_save_of_a_lost_term_is_not_written_in_a_later_one():
    stage, a, b = pair()
    a.link.cut()
    save(a, "x", "old")
    save(a, "x", "older still")
    stage.wait_for_holder("b")
    stage.wait()
    save(b, "x", "new")
    stage.wait()
    a.link.heal()
    b.stop()
    stage.wait_for_holder("a")
    stage.wait(3)
    assert stored(stage) == {"x": "new"}


def test_a_save_that_waits_when_the_work_ends_is_dropped():
    stage, a, b = pair()
    a.link.back = a.link.events = 0.5
    save(a, "x", 1)
    save(a, "x", 2)
    stage.wait()
    a.resign()
    stage.wait_for_holder("b")
    a.link.heal()
    b.stop()
    stage.wait_for_holder("a")
    stage.wait(3)
    assert stored(stage) == {"x": 1}


def test_a_save_that_is_on_its_way_cannot_land_after_a_takeover():
    stage, a, _ = pair()
    a.link.out = 20
    save(a, "x", 1)
    stage.wait(30)
    assert (stage.holder, stored(stage)) == ("b", {})


# 3. Copies by hand.


def test_the_next_renewal_writes_over_a_stale_copy():
    stage, _, b, copy = saved_twice()
    b.exit()
    stage.store.edit(saved=copy)
    stage.wait(2)
    assert stored(stage) == {"x": 2}


def test_so_does_a_release():
    stage, a, b, copy = saved_twice()
    stage.store.edit(saved=copy)
    a.stop()
    stage.wait()
    assert b.leads
    assert loaded(b) == {"x": 2}


def test_a_removal_stands():
    stage, a, _, _ = saved_twice()
    stage.ledger.remove(Section.STATE, ["x"])
    stage.wait(2)
    assert loaded(a) == stored(stage) == {}


def test_a_removal_from_a_stale_copy_does_not_make_that_stand():
    stage, a, _ = pair()
    save(a, "y", 1)
    stage.wait()
    copy = stage.store.record.saved
    save(a, "x", 1)
    stage.wait()
    stage.store.edit(saved=copy)
    stage.ledger.remove(Section.STATE, ["y"])
    stage.wait(2)
    assert stored(stage) == {"x": 1, "y": 1}


# 4. The end of a term.


def test_a_save_after_a_loss_is_refused():
    stage, a, _ = pair(cleanup=5)
    stage.store.edit(holder="someone")
    stage.wait()
    outcome = save(a, "x", 1)
    stage.wait()
    assert [type(error) for error in outcome] == [LeadershipLost]


def test_checkpoints_are_saved_until_the_grace_ends_and_records_after_that():
    stage, a, _ = pair(cleanup=5, shutdown_grace=2)
    a.stop()
    stage.wait(1)
    in_time = save(a, "x", 1)
    stage.wait(2)
    late, record = save(a, "x", 2), save(a, "another", 1, Section.SCHEDULES)
    stage.wait()
    assert in_time == record == [None]
    assert [type(error) for error in late] == [LeadershipLost]


# 5. Refusals.


def outcome_of_refusal(error, within):
    stage, a, _ = pair()
    refuse(stage, error)
    outcome = save(a, "x", 1)
    stage.wait(within)
    errors = list(outcome)
    stage.wait(30)
    assert a.endings == []
    return errors


def test_a_refused_save_raises_at_once_and_costs_no_term():
    assert outcome_of_refusal(INVALID, within=0.02) == [INVALID]


def test_a_save_waits_out_a_passing_failure():
    for error in (DENIED, FAILED, TIMEOUT):
        stage, a, _ = pair()
        refuse(stage, error, seconds=9)
        outcome = save(a, "x", 1)
        stage.wait(14)
        assert (outcome, a.endings) == ([None], [])


def test_a_save_waits_out_an_api_server_that_refuses_everyone_while_it_starts():
    stage, a, _ = pair()
    a.link.error = DENIED
    outcome = save(a, "x", 1)
    stage.wait(3)
    a.link.heal()
    stage.wait(2)
    assert (outcome, a.endings) == ([None], [])


def test_a_save_that_fails_for_a_renew_deadline_is_given_up_and_costs_no_term():
    for error in (DENIED, FAILED):
        assert outcome_of_refusal(error, within=12.5) == [error]


def test_a_failing_save_is_sent_less_and_less_often():
    stage, a, _ = pair()
    refuse(stage, FAILED)
    save(a, "x", 1)
    stage.wait(10)
    assert len(a.times(m.Write)) < 22


def test_each_save_gets_a_renew_deadline_of_its_own():
    stage, a, _ = pair()
    refuse(stage, DENIED, seconds=14)
    first = save(a, "x", 1)
    stage.wait(8)
    second = save(a, "y", 1)
    stage.wait(10)
    assert (first, second, stored(stage)) == ([DENIED], [None], {"y": 1})


def test_a_failing_save_does_not_keep_the_lease_long_after_the_grace():
    stage, a, _ = pair(cleanup=60, shutdown_grace=3)
    refuse(stage, DENIED)
    a.stop()
    outcome = save(a, "x", 1)
    stage.wait(6)
    assert outcome == [DENIED]


def test_a_save_that_gets_no_answer_is_given_up_and_costs_no_term():
    assert [type(error) for error in outcome_of_refusal(TIMEOUT, within=15)] == [BackendError]


def test_a_refused_save_that_outlives_its_term_does_not_hold_up_the_release():
    stage, a, b = pair()
    refuse(stage, INVALID)
    save(a, "x", 1)
    stage.wait(0.0005)
    a.resign()
    stage.wait(1)
    assert b.leads


def test_saves_that_fit_only_one_at_a_time_are_refused_before_any_write():
    stage, a, _ = pair()
    first, second = save(a, "x", "." * 9000), save(a, "y", "." * 9000)
    stage.wait()
    assert (first, [type(error) for error in second]) == ([None], [ConfigurationError])


# 6. Loss, and what cannot be read.


def test_whoever_sees_the_number_fall_or_the_lease_vanish_is_told():
    stage, _, b, copy = saved_twice()
    stage.store.edit(saved=copy)
    stage.wait()
    stage.store.delete()
    stage.wait()
    told = [(each.had, each.has) for _, each in b.actions if isinstance(each, m.SavesLost)]
    assert told == [(2, 1), (1, 0)]


def test_a_save_that_hangs_costs_no_term_while_others_edit_the_lease():
    stage, a, _ = pair()
    refuse(stage, TIMEOUT)
    save(a, "x", 1)
    for _ in range(15):
        stage.wait(1.3)
        stage.store.edit()
    assert a.endings == []


def test_a_value_that_just_fits_can_be_saved_again():
    stage, a, _ = pair()
    frame = '{"v":1,"seq":1,"values":{"x":{"every":1,"value":"","n":1}}}'
    for _ in range(2):
        outcome = save(a, "x", "y" * (Section.STATE.size_limit - len(frame)))
        stage.wait()
        assert outcome == [None]


def test_a_newer_format_is_carried_along_and_never_saved_over():
    stage, a, b = pair()
    a.exit()
    put_state(stage, newer := '{"v":2,"seq":5}')
    stage.wait_for_holder("b")
    stage.wait()
    outcome = save(b, "x", 1)
    stage.wait(3)
    assert [type(error) for error in outcome] == [BackendError]
    assert stage.store.record.saved[Section.STATE].text == newer


def test_a_holder_writes_its_own_copy_over_one_that_it_cannot_read():
    stage, _, _, _ = saved_twice()
    put_state(stage, '{"v":2,"seq":5}')
    stage.wait(2)
    assert stage.store.record.saved[Section.STATE].values
    assert stored(stage) == {"x": 2}


@pytest.mark.parametrize("seed", range(3))
def test_a_save_whose_reply_is_lost_is_confirmed_once(seed):
    stage, a, _ = pair(seed)
    a.link.back = a.link.events = LOST
    outcome = save(a, "x", 1)
    stage.wait()
    a.link.heal()
    stage.wait(5)
    assert outcome == [None]
    assert stage.store.record.saved[Section.STATE].sequence == 1
