"""Requests to the schedules of shards, on the fake cluster."""

import asyncio
from contextlib import AsyncExitStack
from datetime import timedelta

import pytest

from aioleader import ConfigurationError
from aioleader._core.schedules.requests import Queue
from aioleader.shards import Shards
from tests.features.schedules.helpers import DAY, START, midnight, seconds, until
from tests.support.fake_lease import FakeLease, intercept_writes

__all__ = ["midnight"]
pytestmark = pytest.mark.looptime


@pytest.fixture
def runs():
    """Each try, as (shard or key, due in seconds from the start, whether it was triggered)."""
    return []


@pytest.fixture
async def join(fake, runs):
    async def join(identity, count=4, takes=0, **options):
        shards = Shards("mail", count, identity=identity, backend=fake, settle=0, **options)

        @shards.schedule(every=100)
        async def sync(unit, run):
            runs.append((unit, seconds(run.due), run.triggered))
            await asyncio.sleep(takes)

        await stack.enter_async_context(shards.running())
        await asyncio.sleep(5)
        return shards

    async with AsyncExitStack() as stack:
        yield join


def requests(fake):
    return FakeLease(fake, "mail.shard-requests")


async def test_any_member_triggers_and_cancels_the_run_of_one_shard(fake, join, runs):
    a, b = await join("a", takes=50), await join("b", takes=50)
    (first, second), term = sorted(a.owned), min(a.owned.items())[1]
    for shard in (first, second):
        await b.schedules["sync"].trigger(shard, due=START)
    await b.schedules["sync"].cancel(first)
    await until(99)
    report = a.report().jobs["sync"]
    assert runs == [(first, 0, True), (second, 0, True)]
    assert (report.last_outcome, report.failures, a.owned[first]) == ("cancelled", 0, term)
    assert seconds(report.last_success) == pytest.approx(60, abs=1)
    assert Queue(requests(fake).record.requests).requests == ()


async def test_a_recorded_trigger_moves_with_its_shard(fake, join, runs):
    a, b = await join("a", takes=DAY), await join("b")
    shard = min(a.owned)
    for days in (1, 2):
        await b.schedules["sync"].trigger(shard, due=START - timedelta(days=days))
    fake.kill(a)
    await until(99)
    assert runs == [(shard, -DAY, True), (shard, -DAY, True), (shard, -2 * DAY, True)]


async def test_a_pause_holds_for_all_shards_through_a_deletion_a_kill_and_a_change_of_count(
    fake, join, runs
):
    a, b = await join("a"), await join("b")
    await b.schedules["sync"].pause()
    requests(fake).delete()
    await until(150)
    fake.kill(a)
    c = await join("c", count=2)
    assert (c.owned, c.report().jobs["sync"].paused) == ({}, True)
    fake.kill(b)
    await until(250)
    await c.schedules["sync"].trigger(1)
    await until(350)
    assert (runs, c.report().jobs["sync"].state) == ([(1, 250, True)], "paused")
    await c.schedules["sync"].resume()
    await until(360)
    assert sorted(runs[1:]) == [(0, 300, False), (1, 300, False)]
    assert not c.report().jobs["sync"].paused


async def test_a_pause_returns_only_once_every_owner_knows_of_it(fake, join):
    a, b = await join("a"), await join("b")
    fake.cut_off(a)
    pause = asyncio.create_task(b.schedules["sync"].pause())
    await asyncio.sleep(5)
    assert not pause.done()
    fake.heal(a)
    await pause
    assert a.report().jobs["sync"].paused


async def test_a_slot_that_is_being_recorded_when_the_pause_comes_does_not_start(
    join, runs, monkeypatch
):
    a = await join("a")
    intercept_writes(monkeypatch, lambda record: asyncio.sleep(1 if record.owner_token else 0))
    await until(100.1)
    await a.schedules["sync"].pause()
    await until(150)
    assert runs == []
    await a.schedules["sync"].resume()
    await until(160)
    assert sorted(runs) == [(shard, 100, False) for shard in range(4)]


async def test_a_request_that_its_sender_gave_up_on_is_removed_by_a_later_sender(fake, join, runs):
    a, b = await join("a"), await join("b")
    theirs, ours = min(a.owned), min(b.owned)
    fake.cut_off(a)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(b.schedules["sync"].trigger(theirs, due=START), 1)
    fake.heal(a)
    await until(90)
    await b.schedules["sync"].trigger(ours)
    assert Queue(requests(fake).record.requests).requests == ()
    assert runs == [(theirs, 0, True), (ours, 90, True)]


async def test_a_key_is_triggered_cancelled_and_paused_and_keeps_its_run_across_counts(
    fake, join, runs
):
    keys = ["acme", "initech", "Ünïcode \n key"]

    async def listed():
        return keys

    a, b = await join("a", takes=DAY, keys=listed), await join("b", count=8, keys=listed)
    sync = b.schedules["sync"]
    for unit in ("acne", 0):
        with pytest.raises(ConfigurationError, match="is no key of 'mail'"):
            await sync.trigger(unit)
    await sync.pause()
    for key in keys[1:]:
        await sync.trigger(key, due=START)
    await sync.cancel("initech")
    fake.kill(a)
    await until(250)
    assert runs == [(key, 0, True) for key in ("initech", keys[2], keys[2])]


async def test_a_unit_that_nobody_runs_is_refused_at_once(fake, join):
    a, b = await join("a"), await join("b", count=8)
    for unit in (4, -1, "0", True, None):
        with pytest.raises(ConfigurationError, match="give a number from 0 to 3"):
            await a.schedules["sync"].trigger(unit)
    with pytest.raises(ConfigurationError, match="runs with count=4 at present"):
        await b.schedules["sync"].cancel(0)
    assert requests(fake).record is None
