"""The rules of choosing the leader, one story at a time. A step of rank is 0.25 s."""

from itertools import cycle

import attrs
import pytest

from aioleader._core import messages as m
from aioleader._core.errors import BackendError, LeadershipLost, LossReason
from aioleader._core.lease.campaign import Campaign
from aioleader._core.preference import Preference
from aioleader._core.record import Invitation, ProcessId
from aioleader._core.timing import Instant, Timing
from tests.simulation.choices.stage import Stage, led_by_a
from tests.simulation.link import LOST


def about(seconds):
    return pytest.approx(seconds, abs=0.1)


# 1. Ranks.


def test_the_best_rank_fills_a_vacancy_though_it_hears_of_it_late():
    stage, a = led_by_a()
    _, _, best = (stage.join(name, rank) for name, rank in zip("bcd", (4, 3, 2), strict=True))
    best.link.events = 0.05
    a.stop()
    assert stage.time_until_led_by(best) == about(0.55)


def test_no_rank_waits_longer_than_a_retry_period():
    stage, a = led_by_a()
    b = stage.join("b", rank=1000)
    a.stop()
    assert stage.time_until_led_by(b) == about(2)


def test_a_rank_waits_its_turn_after_an_expiry():
    stage, a = led_by_a()
    b = stage.join("b", rank=4)
    a.exit()
    assert stage.time_until_led_by(b) == about(16)


def test_a_rank_waits_its_turn_to_create_the_lease():
    stage = Stage()
    assert stage.time_until_led_by(stage.join("a", rank=4)) == about(1)


def test_a_rank_waits_its_turn_after_a_proof_of_death():
    stage, a = led_by_a()
    a.use_fast_failover(ProcessId("mark"), lambda _: None)
    stage.wait(2)
    b = stage.join("b", rank=4)
    a.exit()
    stage.wait(3)
    b.hear_of_death(a.process_id)
    assert stage.time_until_led_by(b) == about(1)


def test_lost_races_never_cost_a_candidate_its_place_before_the_next_rank():
    stage, holder = led_by_a()
    b = stage.join("b", rank=1)
    for number in range(16):
        winner = stage.join(f"winner-{number}")
        winner.link.events = 0.1
        holder.stop()
        stage.wait()
        assert b.campaign.acquire_at < b.campaign.view.changed_at + 0.25 + 0.125
        stage.wait(0.1)
        holder = winner


def test_its_own_idle_claim_costs_a_rank_no_wait():
    stage, a = led_by_a(rank=8)
    a.link.cut()
    stage.wait(11)
    a.link.heal()
    stage.wait(5)
    assert a.endings == [LossReason.DEADLINE]
    assert len(a.tokens) == 2
    assert stage.store.record.spec.transitions == 0  # With no release between.


# 2. Eligibility.


def test_an_ineligible_candidate_leaves_the_lease_free_until_its_check_says_yes():
    stage = Stage()
    a = stage.join("a", eligible=False)
    stage.until(29)
    assert a.times(m.Write) == []
    a.answer(True)
    assert stage.time_until_led_by(a) == about(1)


def test_nothing_is_acquired_before_the_first_answer():
    campaign = Campaign("a", None, Timing.checked(), 0, preference=Preference(has_check=True))
    now = Instant(0, 1_800_000_000)
    (read,) = campaign.step(m.Tick(), now)
    assert campaign.step(m.Answered(read, None), now) == []
    (creation,) = campaign.step(m.Checked(True), now)
    assert creation.record.spec.holder == "a"


def test_an_acquisition_that_is_confirmed_after_a_no_is_released():
    stage, a = led_by_a()
    b = stage.join("b", eligible=True)
    b.answer(False)
    b.link.out = 1
    stage.until(1.5)
    a.stop()
    stage.wait(5)
    assert b.tokens == []
    assert stage.store.record.is_release
    assert stage.store.record.spec.transitions == 1


def test_a_leader_steps_down_at_its_third_no_in_a_row():
    stage, a = led_by_a(eligible=True)
    b = stage.join("b")
    a.answer(False, False, True, False)
    assert stage.time_until_led_by(b) == about(11.9)
    assert a.endings == [LossReason.INELIGIBLE]


# 3. Invitations.


def test_an_invitee_of_any_rank_follows_at_once():
    stage, a = led_by_a()
    _, c = stage.join("b", rank=0), stage.join("c", rank=4)
    a.invite("c")
    assert stage.time_until_led_by(c) < 0.05
    assert (a.outcomes, a.endings) == ([None], [LossReason.RESIGNED])


def test_an_acquisition_removes_the_invitation():
    stage, a = led_by_a()
    stage.join("b")
    a.invite("b")
    stage.wait()
    first = next(
        commit.record for commit in stage.store.log[1:] if commit.record.spec.holder == "b"
    )
    assert first.invitation is None


def test_an_invitation_may_name_a_pod():
    stage, a = led_by_a()
    b = stage.join("b")
    a.invite("pod-b")
    assert stage.time_until_led_by(b) < 0.05


def test_the_others_wait_two_steps_more_for_a_successor_that_has_died():
    stage, a = led_by_a()
    a.cleanup = 1
    b, c = stage.join("b", rank=1), stage.join("c")
    a.invite("c")
    stage.wait()
    c.exit()
    assert stage.time_until_led_by(b) == about(1 + 0.75)


def test_a_namesake_of_the_successor_has_no_head_start():
    stage, a = led_by_a()
    _, c = stage.join("twin", identity="c"), stage.join("c", rank=4)
    c.link.events = 0.1
    a.invite("pod-c")
    assert stage.time_until_led_by(c) < 0.3


def test_a_successor_with_no_watch_keeps_its_head_start():
    stage, a = led_by_a()
    a.cleanup = 3
    _, c = stage.join("b"), stage.join("c", rank=4, polls=True)
    a.invite("c")
    assert stage.time_until_led_by(c) < 2 + 3 + 0.3
    assert len(stage.judge.terms) == 2


def test_a_successor_polls_as_before_if_no_release_comes():
    stage, a = led_by_a(rank=1)
    b = stage.join("b", rank=0, preempt_after=5, polls=True)
    a.exit()
    stage.join_go().identity = "a"  # It goes on with the term, and heeds no request.
    stage.until(80)
    assert stage.store.record.invitation.accepted_by == "b"
    assert len(b.times(m.Request, since=60)) <= 10


def test_a_successor_comes_first_also_if_the_leader_dies_in_its_cleanup():
    stage, a = led_by_a()
    a.cleanup = 5
    _, c = stage.join("b"), stage.join("c", rank=4)
    a.invite("c")
    stage.wait()
    a.exit()
    assert stage.time_until_led_by(c) == about(15)


def test_an_acceptance_is_no_acquisition_even_under_the_holders_identity():
    stage, a = led_by_a()
    a.cleanup = 5
    twin = stage.join("twin", identity="a")
    a.invite("a")
    stage.wait(4)
    assert stage.store.record.invitation.accepted_by == "a"
    assert (twin.tokens, len(twin.times(m.Write))) == ([], 1)
    assert stage.time_until_led_by(twin) == about(1)


def test_an_acceptance_whose_reply_was_lost_is_no_acquisition_when_it_is_read_back():
    stage, a = led_by_a()
    twin = stage.join("twin", identity="a", polls=True)
    a.invite("a")
    stage.wait()
    a.link.cut()  # It works on until its deadline.
    stage.until(2.07)
    twin.link.back = LOST
    stage.until(3)
    twin.link.heal()
    stage.until(15)
    assert stage.store.record.invitation.accepted_by == "a"
    assert twin.tokens == []


def test_a_leader_makes_way_for_an_operators_invitee():
    stage, a = led_by_a()
    _, c = stage.join("b"), stage.join("c", rank=4)
    stage.operator_invites("c")
    assert stage.time_until_led_by(c) < 0.05
    assert a.endings == [LossReason.RESIGNED]


def test_an_invitation_of_an_earlier_term_is_not_accepted():
    stage, a = led_by_a()
    c = stage.join("c")
    a.link.events = 1  # Else the leader would remove it before anyone could accept.
    stage.store.edit(invitation=Invitation("earlier", stage.store.record.spec.transitions, "c"))
    stage.wait(10)
    assert (a.endings, c.times(m.Write)) == ([], [])


def carry_an_acceptance_into_the_term_of_a_go_replica():
    stage, a = led_by_a()
    c = stage.join("c")
    a.cleanup = 0.5
    a.invite("c")
    stage.wait(0.2)
    c.exit()
    stage.wait(0.5)
    a.exit()
    gopher = stage.join_go()
    assert (stage.holder, stage.store.record.invitation.accepted_by) == ("go", "c")
    return stage, gopher


def test_an_acceptance_delays_nobody_at_a_later_release():
    stage, gopher = carry_an_acceptance_into_the_term_of_a_go_replica()
    gopher.stop()
    stage.wait_for_holder("")
    assert stage.join("b").leads


def test_an_acceptance_delays_nobody_at_a_later_release_if_the_transitions_were_reset():
    stage, gopher = carry_an_acceptance_into_the_term_of_a_go_replica()
    stage.store.edit(transitions=0)
    b = stage.join("b")
    gopher.stop()
    while stage.holder == "go":
        stage.wait()
    stage.wait()
    assert b.leads


def test_a_candidate_that_rests_accepts_nothing():
    stage, a = led_by_a()
    stage.join("b").rest(10)
    a.invite("b")
    stage.wait(20)
    assert (a.outcomes, a.endings) == ([TimeoutError], [])


def test_a_candidate_that_waits_out_a_wipe_accepts_nothing():
    stage, a = led_by_a()
    stage.join("b")
    a.exit()
    stage.store.delete()
    stage.wait()
    newcomer = stage.join("newcomer")
    newcomer.invite("b")
    stage.wait(20)
    assert (newcomer.outcomes, newcomer.endings) == ([TimeoutError], [])


def test_an_acceptance_on_its_way_holds_up_no_stop():
    stage, a = led_by_a()
    b = stage.join("b")
    b.link.out = LOST
    a.invite("b")
    stage.wait()
    b.stop()
    assert not b.alive


# 4. Withdrawal.


@pytest.mark.parametrize("invitee", ["absent", "ineligible", "frozen", "terminating"])
def test_an_invitee_that_cannot_follow_costs_the_leader_nothing(invitee):
    stage, a = led_by_a()
    if invitee != "absent":
        b = stage.join("b", eligible=invitee != "ineligible")
        b.freeze(10 * (invitee == "frozen"))
        if invitee == "terminating":
            b.terminate()
    a.invite("b")
    start = stage.now
    stage.wait(30)
    assert (a.outcomes, a.endings) == ([TimeoutError], [])
    assert a.times(m.InviteAnswered)[0] - start == about(3.75)
    assert stage.store.record.invitation is None


def test_an_acceptance_that_overtakes_the_withdrawal_is_no_timeout():
    stage, a = led_by_a()
    b = stage.join("b")
    b.rest(3.9)  # The withdrawal leaves at 3.75 s, and takes a second.
    a.invite("b")
    stage.wait(3)
    a.link.out = 1
    stage.wait(5)
    assert (a.outcomes, a.endings) == ([None], [LossReason.RESIGNED])


def test_an_invitation_that_is_still_on_its_way_is_not_yet_withdrawn():
    stage, a = led_by_a()
    stage.join("b")
    a.link.out = 4
    a.invite("b")
    stage.wait(10)
    assert (a.outcomes, a.endings) == ([None], [LossReason.RESIGNED])


def test_a_withdrawal_that_is_not_confirmed_is_an_error_of_the_backend():
    stage, a = led_by_a()
    a.invite("nobody")
    stage.wait(3)
    a.link.cut()
    stage.wait(10)
    assert (a.outcomes, a.endings) == ([BackendError], [LossReason.DEADLINE])


def test_an_invitation_outlasts_a_restart_of_the_api_server():
    stage, a = led_by_a()
    b = stage.join("b")
    for each in (a, b):
        each.link.error = BackendError("forbidden", status=403, refused=True)
    a.invite("b")
    stage.wait(7)
    a.link.heal()
    b.link.heal()
    stage.wait(3)
    assert (a.outcomes, b.leads) == ([None], True)


def test_an_invitation_that_a_tool_keeps_adding_again_is_given_up():
    stage, a = led_by_a()
    a.invite("nobody")
    stage.wait()
    invitation = stage.store.record.invitation
    put = a._put
    a._put = lambda record: put(attrs.evolve(record, invitation=invitation))
    stage.wait(14)
    assert (a.outcomes, a.endings) == ([BackendError], [])


def test_a_withdrawal_is_prompt_also_if_an_operator_wrote_the_same_invitation_first():
    stage = Stage()
    stage.timing = Timing.checked(30, 25, 15)
    a = stage.join("a")
    stage.operator_invites("b")
    stage.wait()
    a.invite("b")
    stage.wait(10)
    assert a.outcomes == [TimeoutError]


def test_a_term_that_is_lost_meanwhile_is_told_as_that():
    stage, a = led_by_a()
    a.invite("nobody")
    stage.store.delete()
    stage.wait()
    assert a.outcomes == [LeadershipLost]


def test_a_follower_invites_nobody():
    stage, _ = led_by_a()
    b = stage.join("b")
    b.invite("c")
    stage.wait(5)
    assert (b.outcomes, b.times(m.Write)) == ([None], [])


def test_a_leader_keeps_an_operators_invitation_for_its_time_and_then_withdraws_it():
    stage, a = led_by_a()
    stage.operator_invites("b")
    stage.wait(3.5)
    assert stage.store.record.invitation
    stage.wait(2.5)
    stage.join("b")
    stage.wait(5)
    assert a.endings == []


def test_an_invitation_that_another_keeps_removing_makes_no_leader_spin():
    stage, a = led_by_a()

    def remove(commit):
        if commit.record.invitation:
            stage.after(0, lambda: stage.store.edit(invitation=None))

    stage.store.watchers.append(remove)
    a.terminate()
    stage.wait(10)
    assert len(a.times(m.Write)) < 10


# 5. Preemption.


def test_a_better_rank_takes_the_lease_back_once_after_its_wait():
    stage, a = led_by_a(rank=2, preempt_after=5)
    stage.until(30)
    b = stage.join("b", rank=1, preempt_after=20)
    assert stage.time_until_led_by(b) == about(20.25)
    stage.wait(60)
    assert (len(a.tokens), b.endings) == (1, [])


def test_neither_an_equal_nor_one_without_preempt_after_preempts():
    stage, a = led_by_a(rank=1)
    stage.join("equal", rank=1, preempt_after=1)
    stage.join("better", rank=0)
    stage.wait(30)
    assert a.endings == []


def test_the_wait_to_preempt_counts_from_the_start_of_each_term():
    stage, a = led_by_a()
    b, c = stage.join("b", rank=1), stage.join("c", rank=0, preempt_after=20)
    stage.until(30)
    c.link.events = 1
    a.stop()
    stage.wait_for_holder("b")
    assert stage.time_until_led_by(c) > 20
    assert b.endings == [LossReason.RESIGNED]


def test_a_favourite_in_a_crash_loop_preempts_nobody():
    stage, a = led_by_a(rank=1)
    for life in range(5):
        favourite = stage.join(f"favourite-{life}", rank=0, preempt_after=10)
        stage.wait(9)
        favourite.exit()
    assert a.endings == []


def test_a_check_that_flips_at_each_call_preempts_nobody():
    stage, a = led_by_a(rank=1)
    stage.join("b", rank=0, preempt_after=3, eligible=True).answers = cycle([False, True])
    stage.wait(30)
    assert a.endings == []


def test_a_holder_does_not_inherit_the_rank_that_it_carries_along():
    stage, a = led_by_a(rank=5)
    unranked = stage.join("unranked")
    a.stop()
    stage.wait()
    stage.join("b", rank=0, preempt_after=1)
    stage.wait(10)
    assert stage.store.record.rank_note.rank == 5
    assert unranked.leads


def test_a_go_holder_is_not_asked():
    stage, a = led_by_a(rank=5)
    a.exit()
    stage.join_go()
    stage.wait_for_holder("go")
    b = stage.join("b", rank=0, preempt_after=1)
    stage.wait(10)
    assert b.times(m.Write) == []


def test_a_preemption_waits_for_the_end_of_anothers_invitation():
    stage, a = led_by_a(rank=1)
    b = stage.join("b", rank=0, preempt_after=1)
    a.invite("nobody")
    assert stage.time_until_led_by(b) == about(3.75)
    assert a.outcomes == [TimeoutError]


def test_a_leader_is_asked_once_however_long_it_cleans_up():
    stage, a = led_by_a(rank=1)
    a.cleanup = 10
    b = stage.join("b", rank=0, preempt_after=1)
    stage.wait(10)
    assert len(b.times(m.Request)) == 2  # Its first read, and the request.


# 6. A terminating pod.


def test_a_terminating_leader_hands_over_to_the_best_rank():
    stage, a = led_by_a()
    _, best = stage.join("b", rank=3), stage.join("c", rank=2)
    best.link.events = 0.05
    a.terminate()
    assert stage.time_until_led_by(best) == about(0.6)


def test_a_terminating_leader_works_on_until_someone_can_follow():
    stage, a = led_by_a()
    stage.join("b").terminate()
    a.terminate()
    stage.wait(30)
    assert a.endings == []
    assert len(a.times(m.Write)) < 18
    c = stage.join("c")
    stage.wait(0.2)
    assert c.leads


def test_a_terminating_candidate_preempts_nobody_and_fills_a_vacancy_last():
    stage, a = led_by_a(rank=1)
    b = stage.join("b", rank=0, preempt_after=1)
    b.terminate()
    stage.wait(10)
    assert a.endings == []
    a.stop()
    assert stage.time_until_led_by(b) == about(2.25)
