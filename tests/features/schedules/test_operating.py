"""Timeouts, requests, the history and `around_runs`, for an election on the fake cluster."""

import asyncio
import json
import logging
import threading
from contextlib import asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta, timezone

import attrs
import pytest

from aioleader import AioleaderError, BackendError, BackgroundThread, ConfigurationError, Election
from aioleader._core.schedules.requests import Queue
from tests.features.schedules.helpers import (
    DAY,
    START,
    always,
    midnight,
    replica,
    runs,
    seconds,
    until,
)
from tests.support.fake_lease import intercept_writes, lease
from tests.support.waiting import eventually

__all__ = ["midnight", "replica", "runs"]
pytestmark = pytest.mark.looptime


def bill(election):
    return election.report().jobs["bill"]


def shared(election):
    """The part of the report that all replicas have in common."""
    return attrs.evolve(bill(election), state="", error=None)


@asynccontextmanager
async def leading(leader, follower=None):
    async with leader.running():
        await until(0.5)
        async with follower.running() if follower else nullcontext():
            await until(1)
            yield


async def test_a_follower_triggers_a_run_that_moves_no_slot(fake, candidate):
    a, b, seen = candidate("a"), candidate("b"), []
    for each in (a, b):

        @each.schedule(every=100, name="bill")
        async def note(run, identity=each.identity):
            seen.append((identity, seconds(run.due), run.triggered, seconds(run.previous)))

    async with leading(a, b):
        await b.schedules["bill"].trigger()
        assert Queue(lease(fake).record.requests).requests == ()
        await until(150)
        last_tuesday = (START - timedelta(days=3)).astimezone(timezone(timedelta(hours=9)))
        await b.schedules["bill"].trigger(due=last_tuesday)
        await until(250)
    assert seen == [
        ("a", 1, True, None),
        ("a", 100, False, 1),
        ("a", -3 * DAY, True, None),
        ("a", 200, False, 100),
    ]


async def test_triggers_wait_for_the_run_in_progress_and_merge(replica, runs):
    async with leading(a := replica("a", takes=30)):
        await until(110)
        await asyncio.gather(*(a.schedules["bill"].trigger() for _ in range(20)))
        await until(199)
    assert (runs, runs.times) == ([("a", 100, 1), ("a", 110, 1)], [100, 130])


async def test_a_recorded_trigger_survives_a_kill_of_the_leader(fake, replica, runs):
    async with leading(a := replica("a", takes=30, attempts=1), b := replica("b", attempts=1)):
        await until(110)
        await b.schedules["bill"].trigger()
        fake.kill(a)
        await until(199)
    assert runs == [("a", 100, 1), ("b", 110, 1)]


async def test_a_pause_holds_through_a_kill_and_a_deletion_of_the_lease(
    fake, replica, runs, caplog
):
    async with leading(a := replica("a", takes=10), b := replica("b")):
        await until(105)
        await b.schedules["bill"].pause()
        await until(250)
        assert (bill(a).state, bill(a).last_outcome) == ("paused", "succeeded")
        assert (bill(b).paused, seconds(bill(b).paused_since), bill(b).next_run) == (
            True,
            105,
            None,
        )
        fake.kill(a)
        await until(300)
        lease(fake).delete()
        await until(450)
        assert runs == [("a", 100, 1)]
        await b.schedules["bill"].resume()
        await until(460)
        assert not bill(b).paused
    assert (runs[1:], "is overdue" in caplog.text) == ([("b", 400, 1)], False)


async def test_a_cancel_ends_only_that_run_and_the_next_waits_for_its_cleanup(candidate):
    a, events, now = candidate("a"), [], asyncio.get_running_loop().time

    @a.schedule(every=100, name="bill")
    async def hang(run):
        events.append(("start", round(now())))
        try:
            async with run.term.uninterrupted():
                await asyncio.sleep(0 if run.triggered else DAY)
        except asyncio.CancelledError:
            await asyncio.sleep(5)
            events.append(("cleaned up", round(now())))

    async with leading(a):
        term = a.term
        await until(110)
        await a.schedules["bill"].trigger()
        await a.schedules["bill"].cancel()
        assert seconds(bill(a).running_since) == 100
        await until(199)
        await a.schedules["bill"].cancel()  # No run is in progress, so this spares the next.
        await until(210)
        assert (a.term, seconds(bill(a).running_since), bill(a).failures) == (term, 200, 0)
        await a.schedules["bill"].cancel()
        await until(299)
        assert (bill(a).last_outcome, round(bill(a).last_duration)) == ("cancelled", 15)
    assert events[:4] == [("start", 100), ("cleaned up", 115), ("start", 115), ("start", 200)]


async def test_a_cancel_gives_up_a_pending_retry(replica, runs):
    async with leading(a := replica("a", fails=always, retry_delay=50)):
        await until(110)
        await a.schedules["bill"].cancel()
        await until(199)
        assert (runs, bill(a).next_retry, bill(a).state) == ([("a", 100, 1)], None, "waiting")


async def test_a_cancel_that_an_outage_holds_up_spares_a_run_that_began_meanwhile(fake, replica):
    async with leading(a := replica("a", takes=50), b := replica("b")):
        await until(97)
        fake.cut_off(b)
        cancel = asyncio.create_task(b.schedules["bill"].cancel())
        await until(103)
        fake.heal(b)
        await cancel
        await until(160)
        assert bill(a).last_outcome == "succeeded"


async def test_a_run_that_times_out_fails_and_every_replica_reports_the_same(
    fake, replica, runs, caplog
):
    options = {"takes": DAY, "timeout": 10, "retry_delay": 5}
    async with leading(a := replica("a", **options), b := replica("b", **options)):
        await until(120)
        assert shared(a) == shared(b)
        assert (seconds(bill(b).running_since), bill(b).last_outcome) == (115, "timed_out")
        assert (bill(b).last_duration, bill(b).last_failure_type) == (10, "TimeoutError")
        await until(130)
        await a.resign()
        await until(190)
        assert (bill(b).failures, seconds(bill(b).last_failure)) == (3, 145)
        assert shared(a) == shared(b)
    assert runs == [("a", 100, 1), ("a", 100, 2), ("b", 100, 3)]
    assert "longer than its timeout of 10 s" in caplog.text
    assert "await asyncio.sleep(takes)" in caplog.text
    assert "longer than" not in str(lease(fake).record.saved)


async def test_a_run_that_swallows_its_timeout_still_fails_and_its_tasks_are_stopped(candidate):
    a, tasks = candidate("a"), []

    @a.schedule(every=100, name="bill", timeout=1, attempts=2)
    async def stubborn(run):
        assert all(task.done() for task in tasks)
        tasks.append(asyncio.create_task(asyncio.sleep(DAY)))
        for _ in range(run.attempt):  # The second try needs a second cancel, after the grace.
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(DAY)

    async with leading(a):
        await until(199)
        assert (bill(a).failures, bill(a).last_outcome) == (2, "timed_out")
        assert [task.cancelled() for task in tasks] == [True, True]


@pytest.mark.looptime(False)
@pytest.mark.parametrize("is_plain_def", [False, True])
async def test_after_a_timeout_the_next_try_waits_for_the_thread_and_requests_do_not(
    candidate, is_plain_def
):
    a, tries, was_told, may_end = candidate("a"), [], threading.Event(), threading.Event()

    def export(run):
        tries.append(may_end.is_set())
        while not (may_end.is_set() or run.term.stopping):
            may_end.wait(0.01)
        was_told.set()
        may_end.wait(60)

    async def in_thread(run):
        await asyncio.to_thread(export, run)

    schedule = a.schedule(every=DAY, name="bill", timeout=0.3, retry_delay=0)
    schedule(export if is_plain_def else in_thread)
    async with a.running():
        await a.schedules["bill"].trigger()
        assert await asyncio.to_thread(was_told.wait, 60)
        await a.schedules["bill"].pause()
        may_end.set()
        await eventually(lambda: bill(a).last_outcome == "succeeded")
    assert (tries[:2], bill(a).last_failure_type) == ([False, True], "TimeoutError")


@pytest.mark.looptime(False)
def test_sync_code_operates_a_schedule_that_runs_in_a_background_thread(fake):
    election, has_run = Election("work", backend=fake), threading.Event()

    @election.schedule(every=DAY)
    def bill(run):
        has_run.set()

    (thread := BackgroundThread(election)).start()
    try:
        asyncio.run(election.schedules["bill"].trigger())
        assert has_run.wait(60)
    finally:
        thread.stop()


@pytest.mark.looptime(False)
async def test_a_request_says_that_it_may_stand_if_its_background_thread_stops(fake, monkeypatch):
    election, is_writing = Election("work", backend=fake), threading.Event()
    election.schedule(every=DAY, name="bill")(print)

    async def hang(record):
        if record.requests:
            is_writing.set()
            await asyncio.sleep(DAY)

    intercept_writes(monkeypatch, hang)
    (thread := BackgroundThread(election)).start()
    try:
        request = asyncio.create_task(election.schedules["bill"].pause())
        assert await asyncio.to_thread(is_writing.wait, 60)
    finally:
        thread.stop()
    with pytest.raises(TimeoutError, match="may or may not take effect"):
        await request


async def test_a_try_that_a_kill_cuts_short_is_reported_as_interrupted(fake, replica):
    options = {"takes": DAY, "attempts": 1}
    async with leading(a := replica("a", **options), b := replica("b", **options)):
        await until(110)
        fake.kill(a)
        await until(150)
        assert (bill(b).last_outcome, bill(b).running_since) == ("interrupted", None)
        assert (bill(b).last_failure, 8 <= bill(b).last_duration <= 10) == (None, True)


async def test_a_run_that_is_still_going_at_its_next_slot_is_logged_once_with_its_stack(
    replica, caplog
):
    async with leading(replica("a", takes=250, missed="skip")):
        await until(199)
        assert "is still running" not in caplog.text
        await until(399)
    (line,) = (each for each in caplog.records if "is still running" in each.message)
    assert line.levelno == logging.WARNING
    assert "aioleader schedule cancel work bill" in line.message
    assert "await asyncio.sleep(takes)" in line.message


async def test_wrappers_surround_each_try_and_see_how_it_ends(candidate):
    a, events = candidate("a"), []
    for label in ("outer", "inner"):

        @a.around_runs
        @asynccontextmanager
        async def wrap(name, run, label=label):
            events.append((label, name, run.attempt))
            try:
                yield
            except Exception as error:  # Swallowing it does not make the try a success.
                events.append((label, type(error)))

    @a.schedule(every=100, name="bill", timeout=1)
    async def work(run):
        await asyncio.sleep(DAY if run.attempt == 1 else 0)

    async with leading(a):
        await until(199)
    assert events == [
        *(("outer", "bill", 1), ("inner", "bill", 1), ("inner", TimeoutError)),
        *(("outer", "bill", 2), ("inner", "bill", 2)),
    ]


async def test_a_wrapper_that_raises_or_hangs_fails_the_try(replica, runs):
    a = replica("a", timeout=1, attempts=4)

    @a.around_runs
    @asynccontextmanager
    async def wrap(name, run):
        await asyncio.sleep(DAY if run.attempt == 1 else 0)
        if run.attempt == 2:
            raise OSError
        yield
        if run.attempt == 3:
            raise KeyError

    async with leading(a):
        await until(199)
        assert (bill(a).last_outcome, bill(a).last_failure_type) == ("succeeded", "KeyError")
    assert runs == [("a", 100, 3), ("a", 100, 4)]


async def test_a_request_that_no_leader_records_says_that_it_stands_and_does(
    candidate, replica, runs
):
    async with leading(a := candidate("a"), b := replica("b")):
        with pytest.raises(TimeoutError, match=r"within 15 s\. It is still queued"):
            await b.schedules["bill"].trigger()
        await a.resign()
        await until(99)
    assert runs == [("b", 1, 1)]


async def test_a_request_that_was_never_stored_says_so_and_has_no_effect(
    replica, runs, monkeypatch
):
    async def refuse(record):
        if record.requests:
            raise BackendError("forbidden", status=403, refused=True)

    intercept_writes(monkeypatch, refuse)
    async with leading(a := replica("a")):
        with pytest.raises(TimeoutError, match=r"\(forbidden\). It was not queued"):
            await a.schedules["bill"].trigger()
        await until(99)
    assert runs == []


async def test_a_request_whose_write_hangs_says_that_it_may_stand(replica, monkeypatch):
    intercept_writes(monkeypatch, lambda record: asyncio.sleep(DAY if record.requests else 0))
    async with leading(a := replica("a")):
        with pytest.raises(TimeoutError, match="may or may not take effect"):
            await a.schedules["bill"].pause()


async def test_the_trigger_after_the_hundredth_is_refused_at_once_and_all_others_run(replica, runs):
    async with leading(a := replica("a", every=DAY, takes=10)):
        times = [START - timedelta(days=number + 1) for number in range(101)]
        calls = [a.schedules["bill"].trigger(due=due) for due in times]
        *done, refused = await asyncio.gather(*calls, return_exceptions=True)
        assert asyncio.get_running_loop().time() < 10
        assert (set(done), type(refused)) == ({None}, ConfigurationError)
        await until(2000)
    assert [due for _, due, _ in runs] == [seconds(due) for due in times[:100]]


async def test_a_garbled_request_costs_no_term_and_no_slot(fake, replica, runs, caplog):
    async with leading(a := replica("a")):
        term = a.term
        for text in ("{", json.dumps({"v": 1, "requests": [{"id": 7, "kind": "pause"}]})):
            lease(fake).write(attrs.evolve(lease(fake).record, requests=text))
            await asyncio.sleep(100)
        await a.schedules["bill"].trigger()
        await until(299)
        assert a.term is term
    assert [due for _, due, _ in runs] == [100, 200, 201]
    assert caplog.text.count("aioleader state work --clear requests") == 1


@pytest.mark.parametrize(
    ("due", "problem"),
    [
        (START.replace(tzinfo=None), "has no time zone"),
        (START + timedelta(seconds=2), "is in the future"),
        (datetime.max.replace(tzinfo=timezone(timedelta(hours=-9))), "is in the future"),
        (datetime.min.replace(tzinfo=UTC), "is too early"),
        ("2026-01-01T00:00Z", "is no datetime"),
        (START.date(), "is no datetime"),
    ],
)
async def test_a_wrong_due_is_refused_before_any_write(fake, replica, due, problem):
    async with leading(a := replica("a")):
        with pytest.raises(ConfigurationError, match=problem):
            await a.schedules["bill"].trigger(due=due)
    assert lease(fake).record.requests is None


async def test_wrong_names_options_and_calls_are_refused_with_the_remedy(replica):
    a = replica("a")
    assert (list(a.schedules), "bil" in a.schedules) == (["bill"], False)
    with pytest.raises(ConfigurationError, match=r"^work has no schedule 'bil': .* are 'bill'$"):
        a.schedules["bil"]
    with pytest.raises(AioleaderError, match="call it inside running"):
        await a.schedules["bill"].pause()
    for timeout in (0, -1, "60", float("nan"), True):
        with pytest.raises(ConfigurationError, match="timeout="):
            a.schedule(every=1, timeout=timeout)
    with pytest.raises(ConfigurationError, match=r"f\(name, run\)"):
        a.around_runs(lambda run: None)
