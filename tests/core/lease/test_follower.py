"""The follower's rules, one story at a time."""

import pytest

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign
from aioleader._core.lease.view import View
from aioleader._core.record import Record, Spec, TermAnnotation
from aioleader._core.timing import INT32_MAX, Instant, Timing
from tests.simulation import faults
from tests.simulation.judge import Limit
from tests.simulation.link import LOST
from tests.simulation.scripted import ScriptedWorld, pair, takes_over
from tests.simulation.store import OUTSIDE_EDITOR


def unaware_holder():
    """`a` holds for 15 s and hears nothing; `b`, which saw it hold the Lease, is set to 4 s."""
    world = ScriptedWorld()
    a, b = world.join("a", cleanup=4), world.join("b", 4)
    a.link.cut()
    world.until(1)
    return world, a, b


def newcomer_comes_and_goes(world):
    """It never saw the holder, so nothing holds it back. Its release must fool nobody else."""
    newcomer = world.join("newcomer", 2)
    world.wait(2.5)
    assert newcomer.leads
    newcomer.stop()
    world.wait()


# 1. Watching.


def test_a_watching_follower_takes_over_within_a_few_round_trips():
    world, a, b = pair()
    a.stop()
    world.wait()
    assert b.leads


def test_a_steady_follower_reads_just_often_enough_to_keep_its_connection():
    world, _, b = pair()
    world.until(250)
    assert [round(time) for time in b.times(m.Read)] == [0, 80, 160, 240]


def test_a_crowd_learns_not_to_write_all_at_once():
    world = ScriptedWorld()
    crowd = [world.join(f"c{number}") for number in range(30)]
    writers = []
    for _ in range(10):
        (holder,) = [each for each in crowd if each.leads]
        crowd.remove(holder)
        since = world.now
        holder.stop()
        world.wait(0.5)
        writers.append(sum(bool(each.times(m.Write, since)) for each in crowd))
    assert writers[0] > 25
    assert max(writers[3:]) < 7


def test_a_follower_without_the_right_to_watch_polls():
    world = ScriptedWorld()
    a, b = world.join("a"), world.join("b", may_watch=False)
    world.until(21)
    assert len(b.times(m.Read, since=1)) == 10
    a.stop()
    world.wait(2)
    assert b.leads


def test_a_silent_watch_is_replaced_before_the_holder_seems_dead():
    world, a, b = pair()
    b.silence_watch()
    world.until(11)
    assert len(b.times(m.Rewatch)) == 1
    a.stop()
    world.wait()
    assert b.leads


# 2. Outdated events.


def test_a_late_event_is_ignored():
    world, a, _ = pair()
    a.link.events = 5
    world.until(3)
    a.link.heal()
    world.until(10)
    assert a.endings == []


def test_after_a_restore_the_lower_version_wins_and_costs_a_full_wait():
    world = ScriptedWorld()
    world.join("first").stop()
    world.wait()
    released = len(world.store.log)
    a, b = world.join("a"), world.join("b")
    world.until(5)
    a.exit()
    world.store.restore(len(world.store.log) - released)
    assert world.store.record.is_release
    world.until(11.6)  # Half a duration after the last renewal, it reads.
    assert takes_over(world, b, after=15)


# 3. Waiting for a holder.


def test_a_follower_with_a_short_duration_never_ousts_a_holder_with_a_long_one():
    """fabric8 kubernetes-client#7160: the holder renews less often than the follower's lease."""
    world = ScriptedWorld()
    a, b = world.join("a", 60, 40, 20), world.join("b", 10)
    world.until(600.1)
    assert b.times(m.Write) == []
    a.exit()
    assert takes_over(world, b, after=60)


def test_wall_clocks_that_are_hours_apart_do_not_change_the_time_of_a_takeover():
    world, a, b = pair()
    a.skew, b.skew = -7200, 7200
    world.until(60.1)
    a.exit()
    assert takes_over(world, b, after=15)


def test_the_annotation_alone_holds_off_a_newcomer_for_the_holders_duration():
    world, a, b = unaware_holder()
    b.exit()
    faults.reset_spec(a, 0)
    assert takes_over(world, world.join("c", 4), after=15)


def test_a_go_holders_duration_counts_over_the_annotation_that_it_carries():
    world = ScriptedWorld()
    world.join("a", 4).exit()
    gopher = world.join_go(30)
    world.wait_for_holder("go")
    gopher.exit()
    assert takes_over(world, world.join("b", 4), after=30)


def test_a_lease_with_a_garbled_term_annotation_counts_as_held():
    world = ScriptedWorld()
    world.store.write(Record(term_annotation=TermAnnotation()), OUTSIDE_EDITOR)
    assert takes_over(world, world.join("a"), after=15)


def test_a_later_holder_with_a_shorter_duration_does_not_cut_a_wait_short():
    world, a, b = unaware_holder()
    b.link.events = LOST
    faults.replace(a, 0)
    world.wait()
    b.link.heal()
    world.join("newcomer", 2).exit()
    assert takes_over(world, b, after=13.9)


def test_a_holder_with_a_shorter_duration_after_an_expiry_delays_no_later_handover():
    world = ScriptedWorld()
    a, b, c = world.join("a", 60), world.join("b", 4), world.join("c", 4)
    a.exit()
    world.wait(61)
    successor, other = (b, c) if b.leads else (c, b)
    successor.stop()
    world.wait()
    assert other.leads


def test_a_deletion_costs_the_last_holders_duration():
    world, _, b = unaware_holder()
    world.store.delete()
    assert takes_over(world, b, after=15)


def test_a_deletion_starts_a_wait_even_if_the_lease_was_never_seen():
    campaign = Campaign("b", None, Timing.checked(), seed=0)
    actions = campaign.step(m.Watched(None, version=7), Instant(100, 0))
    assert actions == []
    assert campaign.wake_at == 115


def test_a_new_uid_counts_as_a_deletion():
    world, _, b = unaware_holder()
    b.link.events = LOST
    world.store.delete()
    b.link.heal()
    newcomer_comes_and_goes(world)
    assert takes_over(world, b, after=12.4)


def test_an_emptied_lease_costs_the_last_holders_duration_whoever_releases():
    world, a, b = unaware_holder()
    faults.replace(a, 0)
    newcomer_comes_and_goes(world)
    assert takes_over(world, b, after=12.4)


def test_a_duration_that_an_edit_shortened_is_not_taken_for_the_holders():
    view = View(own_duration=2)
    for now, duration in [(1, 15), (2, 1)]:
        view.see(Record(Spec("go", duration), uid="u", version=now), now, now)
    view.see(None, 20, now=12)  # Go may have renewed for 15 s since, unseen.
    assert view.free_at == 12 + 15


def test_a_restore_that_follows_a_deletion_starts_a_wait_too():
    view = View(own_duration=15)
    view.see(None, 50, now=1)
    view.see(Record(uid="u", version=9), 9, now=16)  # It may hide renewals made since.
    assert view.free_at == 16 + 15


def test_a_restore_that_takes_the_lease_away_is_waited_out_twice():
    view = View(own_duration=15)
    view.see(Record(uid="old", version=50), 50, now=0)
    view.see(None, 0, now=1)  # A read that finds nothing has no version, so it may be a deletion.
    assert view.free_at == 1 + 15
    view.see(Record(uid="new", version=9), 9, now=16)  # And a restore may have come only now.
    assert view.free_at == 16 + 15


def old_write_put_back(world, a):
    old = world.store.record
    world.wait(9)
    a.link.cut()
    world.store.put_back(old)


def test_a_write_that_is_put_back_is_waited_out_by_whoever_saw_a_later_one():
    world, a, b = pair()
    old_write_put_back(world, a)
    assert takes_over(world, b, after=15)
    assert not world.judge.excused


def test_a_write_that_is_put_back_starts_no_wait_for_a_follower_that_saw_no_later_one():
    world, a, b = pair()
    b.link.cut()
    old_write_put_back(world, a)
    b.link.heal()
    world.until(17)
    assert b.leads
    assert world.judge.excused == {Limit.RENEWALS_UNDONE: 1}


def test_a_holder_that_is_edited_away_in_two_steps_is_waited_for():
    world, _, b = unaware_holder()
    world.store.edit(term_annotation=None)
    world.store.edit(duration=2)
    newcomer_comes_and_goes(world)
    assert takes_over(world, b, after=12.4)


def test_a_holder_that_was_missed_and_then_cleared_is_waited_for():
    world = ScriptedWorld()
    world.join("first").stop()
    b = world.join("b", may_watch=False)
    b.resign()
    world.wait()
    b.link.cut()
    gopher = world.join_go()
    gopher.link.cut()
    world.store.edit(holder="")
    b.link.heal()
    world.until(16.5)  # Its own standing back has ended, and the wait from its poll has not.
    assert len(b.tokens) == 1
    world.wait(3)
    assert b.leads


def test_a_reset_keeps_the_wait_for_an_earlier_holder_with_a_longer_duration():
    view = View(own_duration=2)
    for now, duration in [(1, 15), (2, 2)]:  # It missed the reset between the two.
        claim = TermAnnotation(f"t{now}", 1, duration, "a")
        view.see(Record(Spec("a", duration), claim, uid="u", version=now), now, now)
    view.see(None, 3, now=3)
    view.see(Record(Spec("", 1), uid="new", version=4), 4, now=4)
    assert view.free_at == 1 + 15


# 3. A duration that an outside edit made longer.


def mistyped():
    """`a` is gone, and `b` saw someone set the duration to 68 years."""
    world, a, b = pair()
    a.exit()
    world.store.edit(duration=INT32_MAX)
    world.wait(100)
    assert b.tokens == []  # Until the edit is undone, it is believed.
    return world, b


def test_a_mistyped_duration_counts_only_until_it_is_put_back():
    world, b = mistyped()
    world.store.edit(duration=15)
    assert takes_over(world, b, after=15)


def test_a_mistyped_duration_counts_only_until_the_lease_is_deleted():
    world, b = mistyped()
    world.store.delete()
    assert takes_over(world, b, after=15)


def test_a_mistyped_duration_on_a_go_holder_counts_only_until_it_is_put_back():
    world = ScriptedWorld()
    gopher, b = world.join_go(), world.join("b")
    gopher.exit()
    world.store.edit(duration=INT32_MAX)
    world.wait(100)
    world.store.edit(duration=15)
    assert takes_over(world, b, after=15)


def test_a_process_that_starts_on_a_mistyped_duration_believes_the_annotation():
    world, b = mistyped()
    b.exit()
    c = world.join("c", 4)
    world.store.delete()
    assert takes_over(world, c, after=15)


@pytest.mark.parametrize("long_holder", ["python", "go", "go under the same name"])
def test_a_real_long_holder_is_waited_for_after_a_deletion(long_holder):
    world = ScriptedWorld()
    first = world.join("go" if long_holder == "go under the same name" else "first", 4)
    b = world.join("b", 4)
    first.exit()
    b.freeze(7)
    holder = (
        world.join("long", 600, 400, 2) if long_holder == "python" else world.join_go(600, 400, 1)
    )
    world.until(8)
    assert world.store.record.spec.duration == 600
    holder.link.cut()
    world.store.delete()
    assert takes_over(world, b, after=600)


def test_a_long_go_holder_is_waited_for_after_a_deletion():
    """Its write has a new time, which is all that tells it from a typing error."""
    view = View(own_duration=15)
    for now, duration in [(1, 15), (2, 600)]:
        view.see(Record(Spec("go", duration, renewed=str(now)), uid="u", version=now), now, now)
    view.see(None, 3, now=3)
    assert view.free_at == 3 + 600


# 4. Releases.


def test_client_gos_own_release_frees_the_lease_at_once():
    world = ScriptedWorld()
    gopher, b = world.join_go(), world.join("b")
    gopher.stop()
    assert takes_over(world, b, after=1.95)


def test_a_cleared_go_holder_is_waited_out_whoever_releases():
    world = ScriptedWorld()
    gopher, b = world.join_go(), world.join("b")
    gopher.link.cut()
    world.store.edit(holder="")
    newcomer_comes_and_goes(world)
    assert takes_over(world, b, after=12.4)


def test_an_absent_holder_is_no_release():
    world = ScriptedWorld()
    gopher, b = world.join_go(), world.join("b")
    gopher.link.cut()
    world.store.edit(duration=1, holder=None)
    assert takes_over(world, b, after=15)


def test_a_blind_release_frees_nothing_until_the_holder_completes_it():
    world = ScriptedWorld()
    gopher, a = world.join_go(4), world.join("a", cleanup=3)
    gopher.freeze(6)
    world.wait(5)
    assert a.leads
    b = world.join("b")
    gopher.stop()
    world.wait_for_holder("")
    a.stop()
    assert a.endings == ["overwritten"]
    assert takes_over(world, b, after=3)


def test_a_blind_release_is_not_completed_by_an_earlier_holder():
    world, a, b = pair()
    a.resign()
    world.wait()
    b.link.cut()
    world.store.edit(holder="", duration=1)
    assert takes_over(world, a, after=15)


def test_an_old_annotation_gives_no_right_to_release_a_go_holder():
    world = ScriptedWorld()
    a = world.join("a")
    a.freeze(25)
    gopher = world.join_go()
    world.until(26)
    assert world.holder == "go"
    gopher.link.cut()
    world.store.edit(holder="")
    world.wait()
    world.store.edit(holder=None, duration=1)
    assert takes_over(world, a, after=15)


# 5. The takeover.


def test_a_lease_that_was_created_empty_is_taken_at_once():
    world = ScriptedWorld()
    world.store.write(Record(), OUTSIDE_EDITOR)
    assert world.join("a").leads


def test_a_takeover_decided_on_a_free_lease_conflicts_with_whoever_was_faster():
    """patroni#3718: the event about the winner must not lend its version to the loser's write."""
    world, a, b = pair()
    c = world.join("c")
    b.link.out = 0.5
    a.stop()
    world.wait(10)
    assert len(b.times(m.Write)) == 1
    assert b.tokens == []
    assert c.endings == []
    assert c.leads


def test_a_mistyped_duration_is_seen_put_back_though_the_watch_has_died():
    world, a, b = pair()
    a.exit()
    world.store.edit(duration=100_000)
    world.wait(10)  # Past the read that silence prompts.
    b.silence_watch()
    world.store.edit(duration=15)
    world.wait(30)
    assert b.leads
