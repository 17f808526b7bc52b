"""The rules of choosing the leader, one story at a time. A step of rank is 0.25 s."""

from itertools import cycle

import attrs
import pytest

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, LeadershipLost, LossReason
from aioleader._core.lease.campaign import Campaign
from aioleader._core.preference import Preference
from aioleader._core.record import Invitation, ProcessId
from aioleader._core.saved import NOTHING_SAVED, Section
from aioleader._core.timing import Instant, Timing
from tests.core.lease.test_saves import save, values
from tests.simulation.choices.scripted import ScriptedWorld, led_by_a
from tests.simulation.link import LOST


def about(seconds):
    return pytest.approx(seconds, abs=0.1)


# 1. Ranks.


def test_the_best_rank_gets_a_released_lease_though_it_hears_of_it_late():
    world, a = led_by_a()
    _, _, best = (world.join(name, rank) for name, rank in zip("bcd", (4, 3, 2), strict=True))
    best.link.events = 0.05
    a.stop()
    assert world.time_until_led_by(best) == about(0.55)


def test_no_rank_waits_longer_than_a_retry_period():
    world, a = led_by_a()
    b = world.join("b", rank=1000)
    a.stop()
    assert world.time_until_led_by(b) == about(2)


def test_the_delay_of_a_rank_applies_after_an_expiry():
    world, a = led_by_a()
    b = world.join("b", rank=4)
    a.exit()
    assert world.time_until_led_by(b) == about(16)


def test_the_delay_of_a_rank_applies_to_creating_the_lease():
    world = ScriptedWorld()
    assert world.time_until_led_by(world.join("a", rank=4)) == about(1)


def test_the_delay_of_a_rank_applies_after_a_proof_of_death():
    world, a = led_by_a()
    a.use_fast_failover(ProcessId("mark"), lambda _: None)
    world.wait(2)
    b = world.join("b", rank=4)
    a.exit()
    world.wait(3)
    b.hear_of_death(a.process_id)
    assert world.time_until_led_by(b) == about(1)


def test_lost_races_never_cost_a_candidate_its_place_before_the_next_rank():
    world, holder = led_by_a()
    b = world.join("b", rank=1)
    for number in range(16):
        winner = world.join(f"winner-{number}")
        winner.link.events = 0.1
        holder.stop()
        world.wait()
        assert b.campaign.acquire_at < b.campaign.view.changed_at + 0.25 + 0.125
        world.wait(0.1)
        holder = winner


def test_the_delay_of_a_rank_does_not_apply_while_the_lease_shows_our_own_write():
    world, a = led_by_a(rank=8)
    a.link.cut()
    world.wait(11)
    a.link.heal()
    world.wait(5)
    assert a.endings == [LossReason.DEADLINE]
    assert len(a.tokens) == 2
    assert world.store.record.spec.transitions == 0  # With no release between.


# 2. Eligibility.


def test_an_ineligible_candidate_leaves_the_lease_free_until_its_check_says_yes():
    world = ScriptedWorld()
    a = world.join("a", eligible=False)
    world.until(29)
    assert a.times(m.Write) == []
    a.answer(True)
    assert world.time_until_led_by(a) == about(1)


def test_nothing_is_acquired_before_the_first_eligibility_check_has_answered():
    campaign = Campaign("a", None, Timing.checked(), 0, preference=Preference(has_check=True))
    now = Instant(0, 1_800_000_000)
    (read,) = campaign.step(m.Tick(), now)
    assert campaign.step(m.Answered(read, None), now) == []
    (creation,) = campaign.step(m.Checked(True), now)
    assert creation.record.spec.holder == "a"


def test_an_acquisition_that_is_confirmed_after_a_failed_check_is_released():
    world, a = led_by_a()
    b = world.join("b", eligible=True)
    b.answer(False)
    b.link.out = 1
    world.until(1.5)
    a.stop()
    world.wait(5)
    assert b.tokens == []
    assert world.store.record.is_release
    assert world.store.record.spec.transitions == 1


def test_a_leader_steps_down_at_its_third_failed_check_in_a_row():
    world, a = led_by_a(eligible=True)
    b = world.join("b")
    a.answer(False, False, True, False)
    assert world.time_until_led_by(b) == about(11.9)
    assert a.endings == [LossReason.INELIGIBLE]


# 3. Invitations.


def test_an_invitee_of_any_rank_follows_at_once():
    world, a = led_by_a()
    _, c = world.join("b", rank=0), world.join("c", rank=4)
    a.invite("c")
    assert world.time_until_led_by(c) < 0.05
    assert (a.outcomes, a.endings) == ([None], [LossReason.RESIGNED])


def test_an_acquisition_removes_the_invitation():
    world, a = led_by_a()
    world.join("b")
    a.invite("b")
    world.wait()
    first = next(
        commit.record for commit in world.store.log[1:] if commit.record.spec.holder == "b"
    )
    assert first.invitation is None


def test_an_invitation_may_name_a_pod():
    world, a = led_by_a()
    b = world.join("b")
    a.invite("pod-b")
    assert world.time_until_led_by(b) < 0.05


def test_the_others_wait_two_steps_more_for_a_successor_that_has_died():
    world, a = led_by_a()
    a.cleanup = 1
    b, c = world.join("b", rank=1), world.join("c")
    a.invite("c")
    world.wait()
    c.exit()
    assert world.time_until_led_by(b) == about(1 + 0.75)


def test_a_process_with_the_successors_identity_has_no_head_start():
    world, a = led_by_a()
    _, c = world.join("twin", identity="c"), world.join("c", rank=4)
    c.link.events = 0.1
    a.invite("pod-c")
    assert world.time_until_led_by(c) < 0.3


def test_a_successor_with_no_watch_keeps_its_head_start():
    world, a = led_by_a()
    a.cleanup = 3
    _, c = world.join("b"), world.join("c", rank=4, polls=True)
    a.invite("c")
    assert world.time_until_led_by(c) < 2 + 3 + 0.3
    assert len(world.judge.terms) == 2


def test_a_successor_polls_as_before_if_no_release_comes():
    world, a = led_by_a(rank=1)
    b = world.join("b", rank=0, preempt_after=5, polls=True)
    a.exit()
    world.join_go().identity = "a"  # It goes on with the term, and heeds no request.
    world.until(80)
    assert world.store.record.invitation.accepted_by == "b"
    assert len(b.times(m.Request, since=60)) <= 10


def test_a_successor_comes_first_also_if_the_leader_dies_in_its_cleanup():
    world, a = led_by_a()
    a.cleanup = 5
    _, c = world.join("b"), world.join("c", rank=4)
    a.invite("c")
    world.wait()
    a.exit()
    assert world.time_until_led_by(c) == about(15)


def test_an_acceptance_is_no_acquisition_even_under_the_holders_identity():
    world, a = led_by_a()
    a.cleanup = 5
    twin = world.join("twin", identity="a")
    a.invite("a")
    world.wait(4)
    assert world.store.record.invitation.accepted_by == "a"
    assert (twin.tokens, len(twin.times(m.Write))) == ([], 1)
    assert world.time_until_led_by(twin) == about(1)


def test_a_follower_restores_lost_data_before_it_accepts():
    world, a = led_by_a()
    b = world.join("b")
    save(a, "x", 1)
    world.wait()
    b.link.events = 0.05
    a.invite("b")
    world.wait(0.02)
    a.exit()
    world.store.edit(saved=dict(NOTHING_SAVED))
    world.wait(0.5)
    accepted = [each.record for each in world.store.log if each.record and each.record.resign]
    assert values(accepted[0].saved[Section.STATE]) == {"x": 1}


def test_an_acceptance_whose_reply_was_lost_is_no_acquisition_when_it_is_read_back():
    world, a = led_by_a()
    twin = world.join("twin", identity="a", polls=True)
    a.invite("a")
    world.wait()
    a.link.cut()  # It works on until its deadline.
    world.until(2.07)
    twin.link.back = LOST
    world.until(3)
    twin.link.heal()
    world.until(15)
    assert world.store.record.invitation.accepted_by == "a"
    assert twin.tokens == []


def test_a_leader_makes_way_for_an_operators_invitee():
    world, a = led_by_a()
    _, c = world.join("b"), world.join("c", rank=4)
    world.operator_invites("c")
    assert world.time_until_led_by(c) < 0.05
    assert a.endings == [LossReason.RESIGNED]


def test_an_invitation_of_an_earlier_term_is_not_accepted():
    world, a = led_by_a()
    c = world.join("c")
    a.link.events = 1  # Else the leader would remove it before anyone could accept.
    world.store.edit(invitation=Invitation("earlier", world.store.record.spec.transitions, "c"))
    world.wait(10)
    assert (a.endings, c.times(m.Write)) == ([], [])


def carry_an_acceptance_into_the_term_of_a_go_replica():
    world, a = led_by_a()
    c = world.join("c")
    a.cleanup = 0.5
    a.invite("c")
    world.wait(0.2)
    c.exit()
    world.wait(0.5)
    a.exit()
    gopher = world.join_go()
    assert (world.holder, world.store.record.invitation.accepted_by) == ("go", "c")
    return world, gopher


def test_an_acceptance_delays_nobody_at_a_later_release():
    world, gopher = carry_an_acceptance_into_the_term_of_a_go_replica()
    gopher.stop()
    world.wait_for_holder("")
    assert world.join("b").leads


def test_an_acceptance_delays_nobody_at_a_later_release_if_the_transitions_were_reset():
    world, gopher = carry_an_acceptance_into_the_term_of_a_go_replica()
    world.store.edit(transitions=0)
    b = world.join("b")
    gopher.stop()
    while world.holder == "go":
        world.wait()
    world.wait()
    assert b.leads


def test_a_candidate_that_backs_off_accepts_no_invitation():
    world, a = led_by_a()
    world.join("b").rest(10)
    a.invite("b")
    world.wait(20)
    assert (a.outcomes, a.endings) == ([TimeoutError], [])


def test_a_candidate_that_waits_after_a_reset_accepts_no_invitation():
    world, a = led_by_a()
    world.join("b")
    a.exit()
    world.store.delete()
    world.wait()
    newcomer = world.join("newcomer")
    newcomer.invite("b")
    world.wait(20)
    assert (newcomer.outcomes, newcomer.endings) == ([TimeoutError], [])


def test_an_acceptance_on_its_way_holds_up_no_stop():
    world, a = led_by_a()
    b = world.join("b")
    b.link.out = LOST
    a.invite("b")
    world.wait()
    b.stop()
    assert not b.alive


# 4. Withdrawal.


@pytest.mark.parametrize("invitee", ["absent", "ineligible", "frozen", "terminating"])
def test_an_invitee_that_cannot_follow_costs_the_leader_nothing(invitee):
    world, a = led_by_a()
    if invitee != "absent":
        b = world.join("b", eligible=invitee != "ineligible")
        b.freeze(10 * (invitee == "frozen"))
        if invitee == "terminating":
            b.terminate()
    a.invite("b")
    start = world.now
    world.wait(30)
    assert (a.outcomes, a.endings) == ([TimeoutError], [])
    assert a.times(m.InviteAnswered)[0] - start == about(3.75)
    assert world.store.record.invitation is None


def test_an_acceptance_that_overtakes_the_withdrawal_is_no_timeout():
    world, a = led_by_a()
    b = world.join("b")
    b.rest(3.9)  # The withdrawal leaves at 3.75 s, and takes a second.
    a.invite("b")
    world.wait(3)
    a.link.out = 1
    world.wait(5)
    assert (a.outcomes, a.endings) == ([None], [LossReason.RESIGNED])


def test_an_invitation_that_is_still_on_its_way_is_not_yet_withdrawn():
    world, a = led_by_a()
    world.join("b")
    a.link.out = 4
    a.invite("b")
    world.wait(10)
    assert (a.outcomes, a.endings) == ([None], [LossReason.RESIGNED])


def test_a_withdrawal_that_is_not_confirmed_is_an_error_of_the_backend():
    world, a = led_by_a()
    a.invite("nobody")
    world.wait(3)
    a.link.cut()
    world.wait(10)
    assert (a.outcomes, a.endings) == ([BackendError], [LossReason.DEADLINE])


def test_an_invitation_outlasts_a_restart_of_the_api_server():
    world, a = led_by_a()
    b = world.join("b")
    for each in (a, b):
        each.link.error = BackendError("forbidden", status=403, refused=True)
    a.invite("b")
    world.wait(7)
    a.link.heal()
    b.link.heal()
    world.wait(3)
    assert (a.outcomes, b.leads) == ([None], True)


def test_an_invitation_that_a_tool_keeps_adding_again_is_given_up():
    world, a = led_by_a()
    a.invite("nobody")
    world.wait()
    invitation = world.store.record.invitation
    put = a._put
    a._put = lambda record: put(attrs.evolve(record, invitation=invitation))
    world.wait(14)
    assert (a.outcomes, a.endings) == ([BackendError], [])


def test_a_withdrawal_is_prompt_also_if_an_operator_wrote_the_same_invitation_first():
    world = ScriptedWorld()
    world.timing = Timing.checked(30, 25, 15)
    a = world.join("a")
    world.operator_invites("b")
    world.wait()
    a.invite("b")
    world.wait(10)
    assert a.outcomes == [TimeoutError]


def test_a_term_that_is_lost_during_an_invitation_is_reported_as_lost():
    world, a = led_by_a()
    a.invite("nobody")
    world.store.delete()
    world.wait()
    assert a.outcomes == [LeadershipLost]


def test_a_follower_invites_nobody():
    world, _ = led_by_a()
    b = world.join("b")
    b.invite("c")
    world.wait(5)
    assert (b.outcomes, b.times(m.Write)) == ([None], [])


def test_a_leader_keeps_an_operators_invitation_for_its_time_and_then_withdraws_it():
    world, a = led_by_a()
    world.operator_invites("b")
    world.wait(3.5)
    assert world.store.record.invitation
    world.wait(2.5)
    world.join("b")
    world.wait(5)
    assert a.endings == []


def test_an_invitation_that_another_keeps_removing_makes_no_leader_spin():
    world, a = led_by_a()

    def remove(commit):
        if commit.record.invitation:
            world.after(0, lambda: world.store.edit(invitation=None))

    world.store.watchers.append(remove)
    a.terminate()
    world.wait(10)
    assert len(a.times(m.Write)) < 10


# 5. Preemption.


def test_a_better_rank_takes_the_lease_back_once_after_its_wait():
    world, a = led_by_a(rank=2, preempt_after=5)
    world.until(30)
    b = world.join("b", rank=1, preempt_after=20)
    assert world.time_until_led_by(b) == about(20.25)
    world.wait(60)
    assert (len(a.tokens), b.endings) == (1, [])


def test_neither_an_equal_nor_one_without_preempt_after_preempts():
    world, a = led_by_a(rank=1)
    world.join("equal", rank=1, preempt_after=1)
    world.join("better", rank=0)
    world.wait(30)
    assert a.endings == []


def test_the_wait_to_preempt_counts_from_the_start_of_each_term():
    world, a = led_by_a()
    b, c = world.join("b", rank=1), world.join("c", rank=0, preempt_after=20)
    world.until(30)
    c.link.events = 1
    a.stop()
    world.wait_for_holder("b")
    assert world.time_until_led_by(c) > 20
    assert b.endings == [LossReason.RESIGNED]


def test_a_favourite_in_a_crash_loop_preempts_nobody():
    world, a = led_by_a(rank=1)
    for life in range(5):
        favourite = world.join(f"favourite-{life}", rank=0, preempt_after=10)
        world.wait(9)
        favourite.exit()
    assert a.endings == []


def test_a_check_that_flips_at_each_call_preempts_nobody():
    world, a = led_by_a(rank=1)
    world.join("b", rank=0, preempt_after=3, eligible=True).answers = cycle([False, True])
    world.wait(30)
    assert a.endings == []


def test_a_holder_does_not_inherit_the_rank_that_it_carries_along():
    world, a = led_by_a(rank=5)
    unranked = world.join("unranked")
    a.stop()
    world.wait()
    world.join("b", rank=0, preempt_after=1)
    world.wait(10)
    assert world.store.record.rank_note.rank == 5
    assert unranked.leads


def test_a_go_holder_is_not_asked_to_resign():
    world, a = led_by_a(rank=5)
    a.exit()
    world.join_go()
    world.wait_for_holder("go")
    b = world.join("b", rank=0, preempt_after=1)
    world.wait(10)
    assert b.times(m.Write) == []


def test_a_preemption_waits_for_the_end_of_anothers_invitation():
    world, a = led_by_a(rank=1)
    b = world.join("b", rank=0, preempt_after=1)
    a.invite("nobody")
    assert world.time_until_led_by(b) == about(3.75)
    assert a.outcomes == [TimeoutError]


def test_a_leader_is_asked_once_however_long_it_cleans_up():
    world, a = led_by_a(rank=1)
    a.cleanup = 10
    b = world.join("b", rank=0, preempt_after=1)
    world.wait(10)
    assert len(b.times(m.Request)) == 2  # Its first read, and the request.


# 6. A terminating pod.


def test_a_terminating_leader_hands_over_to_the_best_rank():
    world, a = led_by_a()
    _, best = world.join("b", rank=3), world.join("c", rank=2)
    best.link.events = 0.05
    a.terminate()
    assert world.time_until_led_by(best) == about(0.6)


def test_a_terminating_leader_works_on_until_someone_can_follow():
    world, a = led_by_a()
    world.join("b").terminate()
    a.terminate()
    world.wait(30)
    assert a.endings == []
    assert len(a.times(m.Write)) < 18
    c = world.join("c")
    world.wait(0.2)
    assert c.leads


def test_a_terminating_candidate_preempts_nobody_and_takes_a_free_lease_last():
    world, a = led_by_a(rank=1)
    b = world.join("b", rank=0, preempt_after=1)
    b.terminate()
    world.wait(10)
    assert a.endings == []
    a.stop()
    assert world.time_until_led_by(b) == about(2.25)
