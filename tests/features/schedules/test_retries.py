"""The pauses between a schedule's tries, its options on each path to a run, and `run.previous`."""

import asyncio
import json

import pytest

from aioleader._core.saved import Section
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
from tests.support.fake_lease import annotate, values

__all__ = ["midnight", "replica", "runs"]
pytestmark = pytest.mark.looptime


def now():
    return asyncio.get_running_loop().time()


async def test_a_nightly_run_is_retried_until_a_five_second_database_outage_is_over(replica, runs):
    due = 2.5 * 3600
    a = replica(
        "a", "30 2 * * *", fails=lambda run: now() < due + 5, election={"lease_duration": 3600}
    )
    async with a.running():
        await until(due + 7200)
        assert seconds(a.report().jobs["bill"].last_success) == pytest.approx(due + 864)
    assert runs == [("a", due, 1), ("a", due, 2)]


@pytest.mark.parametrize(
    ("options", "times"),
    [
        ({"every": 100}, [0, 1, 11, 21]),
        ({"every": 4}, [0, 0.5, 1, 1.5]),
        ({"every": 7 * DAY}, [0, 3600, 7200, 10800]),
        ({"every": 100, "retry_delay": 3}, [0, 3, 9, 21]),
        ({"every": 100, "retry_delay": 0}, [0, 0, 0, 0]),
        ({"every": DAY, "retry_delay": 5000}, [0, 5000, 15000, 35000]),
    ],
    ids=str,
)
async def test_the_pauses_between_tries_of_a_slot_follow_the_options(replica, runs, options, times):
    every = options["every"]
    first = every - START.timestamp() % every
    a = replica("a", fails=always, attempts=4, election={"lease_duration": DAY}, **options)
    async with a.running():
        await until(first + every - 1)
    assert runs.times == [first + each for each in times]


async def test_the_next_slot_ends_a_retry_pause_with_one_last_try(replica, runs, caplog):
    async with replica("a", fails=always, attempts=9, retry_delay=60).running():
        await until(201)
    assert runs == [("a", 100, 1), ("a", 100, 2), ("a", 100, 3), ("a", 200, 1)]
    assert runs.times == [100, 160, 200, 200]
    assert "abandons its run for 2027-01-01T00:01:40" in caplog.text


async def test_a_retry_pause_delays_no_stop_and_the_next_leader_waits_out_the_remainder(
    replica, runs
):
    async with replica("a", fails=always, retry_delay=20).running():
        await until(105)
    assert now() < 105.1
    async with replica("b", fails=always, retry_delay=20).running() as b:
        await until(110)
        report = b.report().jobs["bill"]
        assert (report.state, seconds(report.next_retry)) == ("restarting", 120)
        await until(170)
        assert b.report().jobs["bill"].next_retry is None
    assert (runs.times, runs[-1]) == ([100, 120, 160], ("b", 100, 3))


async def test_a_run_that_raises_during_a_stop_still_gets_its_retry_pause(replica, runs):
    async with replica("a", takes=5, fails=always, retry_delay=20).running():
        await until(101)
    async with replica("b").running():
        await until(150)
    assert runs.times == [100, 125]


async def test_a_failure_that_an_outage_kept_out_of_the_lease_still_gets_its_retry_pause(
    fake, replica, runs
):
    async with replica("a", takes=2, fails=always, retry_delay=40).running() as a:
        await until(101)
        fake.cut_off(a)
        await until(113)
        fake.heal(a)
        await until(145)
    assert runs.times == [100, 142]


async def test_an_interrupted_try_is_retried_at_once_and_does_not_lengthen_the_first_pause(
    fake, replica, runs
):
    async with replica("a", takes=50).running() as a, replica("b", fails=always).running():
        await until(101)
        fake.kill(a)
        await until(130)
    assert runs.times == [100, 115, 116]


async def test_each_slot_that_is_made_up_has_all_its_tries_and_is_not_overdue_in_a_pause(
    replica, runs
):
    async with replica("a").running():
        await until(1)
    await until(310)
    async with replica("b", missed="all", fails=lambda run: run.attempt < 3).running() as b:
        await until(315)
        assert seconds(b.report().jobs["bill"].next_run) == 321
        await until(399)
    assert runs == [("b", slot, attempt) for slot in (100, 200, 300) for attempt in (1, 2, 3)]
    assert runs.times[:4] == [310, 311, 321, 321]


@pytest.mark.parametrize(("vacancy", "is_retried"), [(0, True), (100, False)])
@pytest.mark.parametrize("ending", ["a crash", "a stop", "a failure"])
async def test_missed_skip_drops_an_unfinished_slot_only_if_its_retry_comes_late(
    fake, replica, runs, caplog, ending, vacancy, is_retried
):
    """The slot is long past either way, because its first try or its pause was long."""
    options = {"every": 1200, "missed": "skip", "retry_delay": 200}
    first = {"fails": always} if ending == "a failure" else {"takes": 900}
    async with replica("a", **options, **first, election={"shutdown_grace": 1}).running() as a:
        await until(1395)
        if ending == "a crash":
            fake.kill(a)
    await asyncio.sleep(vacancy)
    async with replica("b", **options).running():
        await until(1700)
    assert runs == [("a", 1200, 1), ("b", 1200, 2)][: 1 + is_retried]
    assert ("drops missed slots (1, from 2027-01-01T00:20:00" in caplog.text) != is_retried


async def test_run_previous_is_the_last_slot_that_succeeded_on_any_replica(replica, runs):
    async with replica("a", attempts=2, fails=lambda run: seconds(run.due) == 200).running():
        await until(350)
    await until(750)
    async with replica("b").running():
        await until(801)
    assert [slot for _, slot, _ in runs] == [100, 200, 200, 300, 700, 800]
    assert runs.previous == [None, 100, 100, 100, 300, 700]


@pytest.mark.parametrize(
    ("moved_on", "previous"),
    [
        ({"due": 300, "through": 300, "succeeded": 301}, None),
        ({"due": 400, "through": 400, "succeeded": 301}, None),
        ({"due": 300, "through": 300}, 100),
    ],
    ids=["it succeeded", "it succeeded and then abandoned a slot", "it only abandoned slots"],
)
async def test_run_previous_is_never_stale_after_a_leader_of_a_version_that_lacks_it(
    fake, replica, runs, moved_on, previous
):
    async with replica("a").running():
        await until(150)
    record = values(fake, Section.SCHEDULES)["bill"]
    record |= {key: round((START.timestamp() + at) * 1000) for key, at in moved_on.items()}
    annotate(fake, json.dumps({"v": 1, "seq": 99, "values": {"bill": record}}), Section.SCHEDULES)
    await until(500)
    async with replica("b").running():
        await until(501)
    assert runs.previous == [None, previous]
