"""The holder's rules, one story at a time. Renewals leave at about 2 s, 4 s and so on."""

from itertools import pairwise

import pytest

from aioleader._core import messages as m
from aioleader._core.errors import BackendError
from tests.simulation.judge import Violation
from tests.simulation.link import LOST
from tests.simulation.scripted import ScriptedWorld, pair, takes_over

# 1. Only its own write starts or extends a term.


def test_a_restarted_process_waits_for_a_lease_under_its_own_identity_to_expire():
    world = ScriptedWorld()
    world.join("old", identity="pod-0").exit()
    new = world.join("new", identity="pod-0")
    assert takes_over(world, new, after=15)


def test_of_two_candidates_with_one_identity_only_one_leads():
    world, a, b = pair()
    twin = world.join("twin", identity="b")
    a.stop()
    world.wait(30)
    assert len(b.tokens + twin.tokens) == 1


def test_a_renewal_whose_reply_was_lost_counts_once_it_is_read_back():
    world = ScriptedWorld()
    a = world.join("a", may_watch=False)
    a.link.back = LOST
    world.until(3)
    a.link.heal()
    world.until(30)  # The repeated renewal conflicts with its own first copy.
    assert a.leads
    assert a.endings == []
    assert 4 < a.times(m.Extend)[0] < 4.1


def test_a_takeover_that_was_seen_superseded_starts_no_term():
    world, a, b = pair()
    b.link.back = 1
    b.link.events = 0.5
    a.stop()
    world.wait(0.2)
    b.link.events = LOST  # It misses its own write,
    world.wait(0.5)
    assert world.holder == "b"
    b.link.events = 0  # but not what comes after it.
    world.store.edit(holder="someone")
    world.wait(5)
    assert b.tokens == []


def test_a_takeover_confirmed_too_late_is_written_again():
    world, a, b = pair()
    a.stop()
    b.link.out = 0.5
    world.wait(0.2)
    b.freeze(12)
    world.wait(11)
    first_write = world.store.record.version
    world.wait(2)
    assert b.leads
    assert b.tokens[0] > first_write
    assert b.endings == []


def test_a_candidate_whose_connection_is_too_slow_lets_another_lead():
    world, a, b = pair()
    b.link.back = b.link.events = 9
    a.stop()
    world.wait(10)
    c = world.join("c")
    world.wait(40)
    assert c.leads
    assert b.tokens == []


# 2. The deadline and the expiry count from the send.


def test_a_slow_reply_buys_no_time():
    world, a, _ = pair()
    a.link.back = a.link.events = 1.5
    world.until(2.5)
    a.link.cut()
    world.until(11.9)
    assert a.leads
    world.until(12.1)
    assert a.endings == ["deadline"]


def test_a_confirmation_after_the_deadline_revives_nothing():
    for seed in range(8):  # On waking, the reply comes before the timer or after it.
        world, a, _ = pair(seed, cleanup=1)
        a.link.back = a.link.events = 0.5
        world.until(2.2)
        a.link.cut()
        a.freeze(8.3)  # It wakes at 10.5 to a reply that would reach until 12.
        world.until(11)
        assert a.endings == ["deadline"]
        assert a.times(m.Extend) == []


def test_a_term_that_a_thread_found_run_out_stays_over():
    world, a, _ = pair(cleanup=1)
    a.work.stalls = True  # The renewal at 2 s is confirmed in time, but reaches the term at 10 s.
    world.until(10.1)
    assert a.endings == ["deadline"]


def test_a_renewal_that_client_go_cannot_see_moves_no_expiry():
    world = ScriptedWorld()
    a = world.join("a", 3, 2, 0.9, cleanup=60)
    world.join_go(3, 2, 0.02)
    world.until(0.95)
    a.link.cut()
    world.until(3.5)
    assert world.holder == "go"
    (renewal,) = (action for _, action in a.actions if isinstance(action, m.Extend))
    assert renewal.expiry < 3.1


def test_renew_times_go_on_rising_when_the_wall_clock_steps_back():
    world, a, _ = pair()
    world.until(3)
    a.skew = -2
    world.until(20)
    stamps = [commit.record.spec.renewed[:19] for commit in world.store.log[1:]]
    assert len(stamps) == 10
    assert all(earlier < later for earlier, later in pairwise(stamps))


@pytest.mark.parametrize("follower", ["python", "go"])
def test_a_clock_as_slow_as_is_promised_stops_the_work_in_time(follower):
    world, a = slow_holder_is_cut_off(10 / 15, follower)
    world.wait(30)
    assert a.endings == ["deadline"]
    assert world.holder != "a"


@pytest.mark.parametrize("follower", ["python", "go"])
def test_a_clock_slower_than_is_promised_does_not_stop_the_work_in_time(follower):
    world, _ = slow_holder_is_cut_off(9.8 / 15, follower)
    with pytest.raises(Violation, match="takes it from a"):
        world.wait(30)


def test_beside_go_renewals_within_a_second_leave_less_room_for_drift():
    """Go's wait starts at the first write of a second, and the deadline counts from the last."""
    world, _ = slow_holder_is_cut_off(10 / 15, "go", retry_period=0.9)
    with pytest.raises(Violation, match="takes it from a"):
        world.wait(30)
    world, a = slow_holder_is_cut_off(11 / 15, "go", retry_period=0.9)
    world.wait(30)
    assert a.endings == ["deadline"]


def slow_holder_is_cut_off(rate, follower, retry_period=2):
    world = ScriptedWorld()
    a = world.join("a", 15, 10, retry_period, rate=rate)
    world.join_go(15, 10, 0.02) if follower == "go" else world.join("b")
    world.until(retry_period / rate + 0.1)  # Just after its first renewal.
    a.link.cut()
    return world, a


# 3. What ends a term.


def test_a_holder_that_is_cut_off_stops_five_seconds_before_its_successor_starts():
    world, a, b = pair()
    a.link.cut()
    world.until(9.9)
    assert a.leads
    world.until(10.1)
    assert a.endings == ["deadline"]
    assert takes_over(world, b, after=4.9)


def test_a_deletion_ends_the_term_at_once():
    world, a, _ = pair()
    world.store.delete()
    world.wait()
    assert a.endings == ["deleted"]


def test_another_writers_spec_ends_the_term_at_once():
    world, a, _ = pair()
    world.store.edit(duration=60)
    world.wait()
    assert a.endings == ["overwritten"]


def test_a_change_of_metadata_costs_no_term():
    world, a, _ = pair()
    world.store.edit(term_annotation=None)
    world.until(5)
    assert a.endings == []
    assert world.store.record.term_annotation.holder == "a"


def test_a_reset_count_of_transitions_costs_no_term():
    """A chart that ships the Lease with `leaseTransitions: 0` does this at each apply."""
    world, a, b = pair()
    a.stop()
    world.wait(3)
    assert world.store.record.spec.transitions == 1
    world.store.edit(transitions=0)
    world.wait(30)
    assert b.leads
    assert b.endings == []
    assert world.store.record.spec.transitions == 0


def test_a_renewal_is_recognised_without_its_annotation():
    world = ScriptedWorld()
    a = world.join("a", may_watch=False)
    a.link.back = LOST
    world.until(3)
    world.store.edit(term_annotation=None)
    a.link.heal()
    world.until(30)
    assert a.endings == []


# 4. Requests.


def test_a_calm_minute_costs_the_holder_thirty_writes_and_the_follower_nothing():
    world, a, b = pair()
    world.until(61)
    assert len(a.times(m.Write, since=1)) == 30
    assert a.times(m.Read, since=1) == b.times(m.Read | m.Write, since=1) == []


def test_dead_connections_cost_no_term():
    world, a, _ = pair()
    a.link.stale = True
    world.wait(60)
    assert a.leads
    assert a.endings == []


def test_a_slow_server_costs_no_term():
    world, a, _ = pair()
    a.link.back = a.link.events = 3.5
    world.wait(60)
    assert a.leads
    assert a.endings == []


def test_failures_are_retried_with_back_off_and_within_the_deadline():
    world, a, _ = pair()
    a.link.error = BackendError("502", status=502)
    world.until(9)
    assert 5 <= len(a.times(m.Write, since=1)) <= 12
    a.link.heal()
    world.until(20)
    assert a.endings == []


@pytest.mark.parametrize("fault", ["silence", "errors", "silence, then errors"])
def test_a_term_of_a_long_lease_survives_a_minute_without_the_server(fault):
    world = ScriptedWorld()
    a = world.join("a", 120, 80, 16)
    world.until(15.9)  # The first renewal is about to leave, so the term has 64 s left.
    if "silence" in fault:
        a.link.cut()
        world.wait(1)
    if "errors" in fault:
        a.link.heal()
        a.link.error = BackendError("502", status=502)
    world.until(15.9 + 60)
    assert len(a.times(m.Write, since=1)) <= 15
    a.link.heal()
    world.until(120)
    assert a.endings == []


def test_a_renewal_that_waits_in_its_own_queue_is_not_sent_twice():
    world, a, _ = pair()
    a.back_up(9)
    world.until(9)
    assert len(a.times(m.Write, since=1)) == 1
    assert a.campaign.error is None
    world.until(30)
    assert a.endings == []


def test_a_renewal_counts_from_when_it_leaves_its_own_queue():
    world, a, _ = pair()
    a.back_up(7)
    world.until(8)
    extend = next(action for _, action in a.actions if isinstance(action, m.Extend))
    assert extend.deadline == pytest.approx(17.1, abs=0.1)


def test_a_renewal_that_client_go_cannot_see_gains_nothing_by_waiting_in_its_own_queue():
    world = ScriptedWorld()
    a = world.join("a", 4, 3, 0.3)
    a.back_up(1.5)  # The first renewal has a time in the same second as the acquisition.
    world.until(2)
    begin, extend = [each for _, each in a.actions if isinstance(each, m.Begin | m.Extend)][:2]
    assert extend.expiry == begin.expiry
    assert extend.deadline == pytest.approx(3.3, abs=0.05)


def test_a_copy_that_leaves_its_own_queue_late_moves_no_deadline():
    world, a, _ = pair()
    a.link.back = a.link.events = LOST  # The renewal at 2 s lands, and so others see it then.
    world.until(3)
    a.back_up(4)
    world.until(6)
    a.link.heal()
    world.until(9)
    extend = next(action for _, action in a.actions if isinstance(action, m.Extend))
    assert extend.deadline == pytest.approx(12, abs=0.1)


def test_a_renewal_is_sent_again_if_it_goes_unanswered_after_the_queue():
    world, a, _ = pair()
    a.back_up(5)
    a.link.stale = True
    world.until(7.5)
    assert [round(time) for time in a.times(m.Write, since=1)][:2] == [2, 7]
    assert a.times(m.Extend)


# 5. No release while work runs.


def test_a_stop_renews_through_a_long_cleanup_and_then_releases():
    world, a, b = pair(cleanup=18)
    a.stop()
    world.wait(17)
    assert a.leads
    assert takes_over(world, b, after=1)
    assert a.endings == ["stopped"]


def test_a_cleanup_beyond_the_grace_loses_the_term():
    world, a, b = pair(cleanup=600, shutdown_grace=5)
    a.stop()
    world.until(14.1)  # The last renewal left at 4.
    assert a.endings == ["stopped", "deadline"]
    assert takes_over(world, b, after=4.9)


def test_a_holder_that_lost_its_term_releases_only_when_its_work_has_ended():
    world, a, b = pair(cleanup=6)
    world.store.edit(holder="")
    a.stop()
    assert takes_over(world, b, after=6)


# 6. The release.


def test_a_stop_between_a_renewals_commit_and_its_reply_still_releases():
    """kubernetes#132849: a release on the version before that renewal would conflict."""
    world, a, b = pair()
    a.link.back = a.link.events = LOST
    world.until(2.1)
    assert world.store.record.term_annotation.write == 2
    a.link.heal()
    a.stop()
    world.wait(1)
    assert b.leads
    assert not a.alive


def test_a_stop_takes_back_a_takeover_in_flight():
    world, a, b = pair()
    b.link.out = 0.3
    a.stop()
    world.wait()
    b.stop()
    world.wait(1)
    assert world.store.record.spec.transitions == 1
    assert world.store.record.is_release
    assert b.tokens == []


def test_a_stop_does_not_wait_for_a_store_that_is_gone():
    world, a, _ = pair()
    a.link.cut()
    a.stop()
    world.wait(2.1)
    assert not a.alive


def test_a_release_gets_out_however_long_it_waits_in_its_own_queue():
    world, a, b = pair()
    a.back_up(8)
    a.stop()
    assert takes_over(world, b, after=8)
    assert len(a.times(m.Write, since=0.1)) == 1
    assert not a.alive


def test_time_in_its_own_queue_is_not_taken_from_a_release():
    world, a, b = pair()
    a.back_up(8)
    a.link.stale = True  # So the release needs a second copy, half a second after the first.
    a.stop()
    assert takes_over(world, b, after=8.5)


def test_a_queue_that_never_moves_holds_up_a_stop_for_two_durations():
    world = ScriptedWorld()
    a = world.join("a")
    a.back_up(600)
    a.stop()
    world.wait(29.9)
    assert a.alive
    world.wait(0.2)
    assert not a.alive


def test_a_slow_server_gets_the_time_to_confirm_a_renewal_and_a_release():
    world, a, b = pair()
    a.link.back = a.link.events = 3
    world.until(5.5)  # One renewal has shown how slow it is, and the next is on its way.
    a.stop()
    world.wait(3.5)
    assert b.leads


def test_a_woken_holder_does_not_release_its_successors_lease():
    world, a, b = pair()
    a.freeze(20)
    world.wait(25)
    a.stop()
    world.wait(5)
    assert b.leads
    assert b.endings == []


def test_a_hundred_renewals_and_a_handover_are_one_transition():
    """fabric8 kubernetes-client#4616."""
    world, a, b = pair()
    world.until(201)
    assert len(a.times(m.Extend)) == 100
    a.stop()
    world.wait()
    assert world.store.record.spec.transitions == 1
    assert b.tokens == [world.store.record.version]


# 7. One term at a time.


def test_after_an_outage_the_next_term_starts_just_when_the_work_has_ended():
    world, a, _ = pair(cleanup=3)
    a.link.cut()
    world.until(11)
    a.link.heal()
    assert takes_over(world, a, after=2)
    assert a.tokens[0] < a.tokens[1]
    assert world.store.record.spec.transitions == 0


# Standing back.


def test_a_lone_holder_that_resigns_stands_back_for_one_duration():
    world = ScriptedWorld()
    a = world.join("a")
    a.resign()
    assert takes_over(world, a, after=15)


def test_a_candidate_that_is_told_to_stand_back_leaves_a_free_lease_alone():
    world, a, b = pair()
    b.stand_back(7)
    a.stop()
    assert takes_over(world, b, after=7)


def test_standing_back_ends_once_someone_else_has_led():
    world, a, b = pair()
    b.stand_back(600)
    a.stop()
    world.wait(1)
    world.join("c").stop()
    world.wait()
    assert b.leads


def test_the_resign_annotation_ends_the_term_that_it_names_and_no_other():
    world, a, b = pair()
    term = world.store.record.term_annotation.term
    world.store.edit(resign=term)
    world.wait()
    assert a.endings == ["resigned"]
    world.store.edit(resign=term)
    world.wait(5)
    assert b.leads
    assert b.endings == []


def test_a_job_that_keeps_failing_backs_off():
    world = ScriptedWorld()
    a = world.join("a")
    for pause in (5, 10, 20, 40, 60, 60):
        a.fail_job()
        assert takes_over(world, a, after=pause)
