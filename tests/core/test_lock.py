"""The rules of `leader()` as a lock, one story at a time."""

from collections import Counter
from math import inf

import attrs
import pytest

from aioleader._core import messages as m
from aioleader._core.lease.view import View
from aioleader._core.lock import LockHistory
from aioleader._core.record import Record, Spec, TermAnnotation
from aioleader._core.timing import Timing
from tests.simulation.link import LOST
from tests.simulation.locks.caller import Caller
from tests.simulation.scripted import ScriptedWorld, takes_over


def call(world, name, *, hold=inf, delete_after=inf, wait=0.05, **options):
    caller = Caller(world, name, Timing.checked(), **options)
    caller.hold, caller.delete_after = hold, delete_after
    world.wait(wait)
    return caller


def held(uid, version):
    return Record(Spec("a", 15, renewed=str(version)), TermAnnotation("t"), None, uid, version)


def released(uid, version):
    return Record(Spec("", 1), uid=uid, version=version)


def view_of(*records, deletable=True):
    """A view that saw these at time 0. `None` is a read that found no Lease."""
    view = View(15, deletable=deletable)
    for record in records:
        view.see(record, record.version if record else 0, 0)
    return view


# Lock 2: deleting.


def test_the_last_holder_deletes_its_release_and_tokens_still_rise():
    world = ScriptedWorld()
    a = call(world, "a", hold=1, delete_after=1)
    world.wait(3)
    assert world.store.record is None
    assert call(world, "b").tokens > a.tokens


def test_a_lease_without_a_key_is_never_deleted():
    world = ScriptedWorld()
    call(world, "a", hold=1, delete_after=1, keyed=False)
    world.wait(3)
    assert world.store.record.is_release


def test_a_holder_that_sees_its_successor_before_it_leaves_deletes_nothing():
    world = ScriptedWorld()
    a = call(world, "a", hold=3, delete_after=0.1)
    b = call(world, "b")
    world.until(2.9)
    a.link.back = a.link.events = LOST  # Its release lands, and it reads back the next holder.
    world.until(3.2)
    a.link.heal()
    world.wait(5)
    assert a.campaign.view.record.spec.holder == world.holder == "b"
    assert b.leads


def test_a_deletion_spares_a_lease_that_was_acquired_since_the_release():
    world = ScriptedWorld()
    call(world, "a", hold=0, delete_after=1)
    b = call(world, "b")
    world.wait(5)
    assert b.leads


# Lock 3: meeting a deletion.


@pytest.mark.parametrize("events_show_lease", [True, False])
def test_a_call_whose_write_meets_the_deletion_acquires_at_once(events_show_lease):
    world = ScriptedWorld()
    call(world, "a", hold=0, delete_after=0.5)
    b = call(world, "b", timeout=0, wait=0.002)
    b.link.back, b.events_show_lease = 1, events_show_lease
    world.wait(0.5)
    b.link.heal()
    world.wait(0.7)
    assert b.leads


def test_a_waiter_hears_of_a_release_and_deletion_from_before_its_watch_opened():
    world = ScriptedWorld()
    a = call(world, "a", delete_after=0)
    b = call(world, "b", wait=0.011)
    b.link.events = 1  # So a read finds the Lease gone first.
    a.stop()
    world.wait(0.1)
    b.run(b._step, m.WatchOpened())
    world.wait(0.1)
    assert b.campaign.view.record is None
    assert not b.leads
    world.wait(1)
    assert b.leads


def test_an_older_candidate_waits_a_duration_after_the_deletion():
    world = ScriptedWorld()
    a = call(world, "a", delete_after=0.1)
    old = world.join("old")
    old.link.out = 0.5
    a.stop()
    world.wait(0.1)
    old.link.heal()
    assert takes_over(world, old, after=15)


def test_without_a_key_even_a_released_lease_is_waited_for_after_its_deletion():
    assert view_of(released("u", 1), None, deletable=False).free_at == 15


def test_a_lease_that_was_last_seen_held_is_waited_for_after_its_deletion():
    view = view_of(held("u", 1), None, held("w", 5), released("w", 6))
    assert view.free_at == 15


def test_a_lower_version_is_waited_for_even_after_a_release():
    assert view_of(released("u", 9), released("u", 3)).free_at == 15


def test_a_deletion_whose_event_shows_a_holder_that_was_missed_starts_a_wait():
    view = view_of(released("u", 1), None)
    assert view.free_at < 0
    view.on_deletion_event(held("u", 3), 0)
    assert view.free_at == 15


def test_a_deletion_whose_event_shows_a_release_ends_the_wait_for_that_lease():
    view = view_of(held("u", 1), None)
    view.on_deletion_event(released("u", 3), 0)
    assert view.free_at < 0


def test_the_release_of_a_later_lease_ends_no_wait_for_an_earlier_one():
    view = view_of(held("u", 1), None, held("w", 5), None)
    view.on_deletion_event(released("w", 7), 0)
    assert view.free_at == 15


def test_a_late_deletion_event_ends_no_wait_for_the_holder_of_the_next_lease():
    view = view_of(held("u", 1), held("w", 5))
    view.on_deletion_event(released("u", 3), 0)
    assert view.free_at == 15


# Lock 4: giving up.


def crashed_holder():
    world = ScriptedWorld()
    call(world, "a").exit()
    return world


def test_one_attempt_gives_up_on_a_holder_that_is_renewing():
    world = ScriptedWorld()
    call(world, "a")
    world.wait(60)
    b = call(world, "b", timeout=0)
    assert (b.gave_up, b.machine.watched, len(b.times(m.Request))) == (True, None, 1)


def test_one_attempt_waits_a_duration_for_a_holder_whose_renewal_looks_old():
    world = crashed_holder()
    world.wait(60)
    assert takes_over(world, call(world, "b", timeout=0), after=15)


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_wrong_clock_makes_one_attempt_wait_only_until_the_next_renewal(skew):
    world = ScriptedWorld()
    a = call(world, "a")
    b = call(world, "b", timeout=0, wait=0)
    b.skew = skew
    world.wait(1)
    assert not b.gave_up
    world.wait(1.1)
    assert (b.gave_up, a.leads) == (True, True)


def test_what_an_earlier_call_saw_counts_towards_the_wait_for_a_crashed_holder():
    world = crashed_holder()
    first = call(world, "b", timeout=0)
    world.wait(10)
    second = call(world, "b", timeout=0, earlier=first)
    world.wait(5)
    assert first.gave_up
    assert second.gave_up
    assert call(world, "b", timeout=0, earlier=second).leads


def test_what_an_earlier_call_saw_counts_for_nothing_if_the_holder_has_renewed():
    world = ScriptedWorld()
    a = call(world, "a")
    first = call(world, "b", timeout=0)
    world.wait(60)
    assert call(world, "b", timeout=0, earlier=first).gave_up
    assert a.leads


def test_a_call_waits_for_the_holder_of_a_lease_that_an_earlier_call_saw_deleted():
    world = ScriptedWorld()
    a = call(world, "a")
    first = call(world, "b", timeout=1)
    a.link.back = a.link.events = LOST
    world.store.delete()
    world.wait(2)
    assert first.gave_up
    second = call(world, "b", earlier=first)
    assert a.leads
    assert not second.tokens
    world.wait(15)
    assert second.leads


def test_one_attempt_outlasts_a_lease_that_is_held_with_no_renewal_time():
    world = crashed_holder()
    world.store.edit(holder="", renewed=None)
    assert takes_over(world, call(world, "b", timeout=0), after=15)


# Lock 5: turns.


def test_the_delay_after_a_release_does_not_grow_with_the_races_that_were_lost():
    world = ScriptedWorld()
    call(world, "a")
    waiter = call(world, "waiter", wait=0.1)
    waiter.link.out, delays = LOST, []
    for _ in range(20):
        record = world.store.record
        world.store.edit(**attrs.asdict(Spec("", 1)), term_annotation=None)
        world.wait(0.01)
        world.store.edit(**attrs.asdict(record.spec))
        world.wait(0.01)
        delays.append(waiter.campaign.takeover.stagger)
    assert max(delays) <= 0.016
    assert len(set(delays)) > 10


def test_a_waiter_with_a_slower_connection_gets_its_share_of_turns():
    world, turns = ScriptedWorld(), Counter()

    def next_call(name, earlier=None):
        caller = Caller(world, name, Timing.checked(), earlier=earlier)
        caller.hold, caller.link.events = 0.3, 0.004 * (name == "far")

        def call_again():
            turns[name] += 1
            world.at(caller.history.start_at(world.now), next_call, name, caller)

        caller.on_exit = call_again

    for name in ("a", "b", "c", "far"):
        next_call(name)
    world.wait(60)
    assert min(turns[name] for name in ("a", "b", "c", "far")) > turns.total() / 4 / 5


def test_a_process_that_calls_without_a_break_pauses_now_and_then_for_unseen_waiters():
    history, now, paused = LockHistory(), 0.0, 0.0
    while now < 10:
        start_at = history.start_at(now)
        paused += start_at - now
        now = history.released_at = start_at + 0.005
    assert 0.5 < paused < 1


# Lock 6: the cost of a call.


def test_a_short_call_on_a_free_lease_makes_three_requests_and_opens_no_watch():
    world = ScriptedWorld()
    a = call(world, "a", hold=1.5)
    world.wait(2)
    assert (len(a.times(m.Request)), a.machine.watched) == (3, None)


def test_a_call_that_has_held_for_a_retry_period_watches():
    world = ScriptedWorld()
    a = call(world, "a")
    world.wait(2.2)
    world.store.delete()
    world.wait()
    assert not a.leads
