"""The features that shards share with elections: reports of jobs, eligibility and schedules."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from aioleader import ConfigurationError, JobReport, LeadershipLost, LossReason
from tests.shards.team import forever

pytestmark = pytest.mark.looptime

START = datetime(2027, 1, 1, tzinfo=UTC)


async def test_the_report_shows_a_job_that_keeps_failing_on_one_shard(team):
    async def work(shard, term):
        if shard == 3:
            raise KeyError("broken")
        await forever()

    async with team:
        a = await team.join("a", work=work)
        await asyncio.sleep(10)
        job = a.report().jobs["job"]
        assert (job.state, job.failures, type(job.error)) == ("restarting", 5, KeyError)

        b = await team.join("b")
        assert 3 in b.owned
        assert a.report().jobs == b.report().jobs == {"job": JobReport(state="running")}
    assert a.report().jobs == {"job": JobReport(state="idle")}


async def test_a_replica_owns_shards_only_while_it_is_eligible(team):
    answer = False

    async def check():
        return answer

    async with team:
        await team.join("a")
        b = await team.join("b", eligible=check)
        await asyncio.sleep(60)
        assert (team.split, b.report().eligible, b.report().is_member) == ({"a": 4}, False, False)

        answer = True
        await asyncio.sleep(5)
        assert (team.split, b.report().eligible) == ({"a": 2, "b": 2}, True)

        answer, terms = False, b.owned.values()
        await asyncio.sleep(7)
        assert team.split == {"a": 4}
        assert {term.reason for term in terms} == {LossReason.INELIGIBLE}


async def test_a_move_waits_for_a_block_that_a_request_has_opened_on_the_shards_term(team):
    async def request(term):
        with suppress(LeadershipLost):
            async with term.uninterrupted():
                await asyncio.sleep(5)

    async with team:
        a = await team.join("a", work=None)
        answered = asyncio.create_task(request(a.owned.get(3)))
        b = await team.join("b", work=None)
        assert list(b.owned) == [2]
        await answered
        await asyncio.sleep(0.1)
        assert list(b.owned) == [2, 3]


@pytest.fixture
def runs(fake):
    """Each try, as (replica, shard, the slot in seconds from the start, attempt)."""
    fake.set_time(START)
    return []


@pytest.fixture
def join(team, runs):
    async def join(who, body=None, **options):
        shards = team.make(who, work=None)

        @shards.schedule(every=100, **options)
        async def sync(shard, run):
            runs.append((who, shard, (run.due - START).total_seconds(), run.attempt))
            if body:
                await body(shard, run)

        return await team.enter(shards)

    return join


async def test_each_slot_runs_once_for_each_shard_through_a_join_a_stop_and_a_crash(
    team, fake, join, runs
):
    async with team:
        a = await join("a", missed="all")
        await asyncio.sleep(150)
        b = await join("b", missed="all")
        await asyncio.sleep(100)
        await team.stop(a)
        await asyncio.sleep(145)
        fake.kill(b)  # The slot at 400 s passes before its seat expires.
        c = await join("c", missed="all")
        await asyncio.sleep(50)
        report = c.report().jobs["sync"]
    expected = [(shard, due) for shard in range(4) for due in (100, 200, 300, 400)]
    assert sorted(each[1:3] for each in runs) == expected
    assert Counter(each[0] for each in runs) == {"a": 6, "b": 6, "c": 4}
    times = [(each - START).total_seconds() for each in (report.last_run, report.next_run)]
    assert (report.state, times) == ("waiting", [400, 500])


async def test_a_shard_moves_only_after_its_run_in_progress_has_finished(team, join, runs):
    async with team:
        a = await join("a", lambda shard, run: asyncio.sleep(10))
        await asyncio.sleep(101)
        b = await join("b")
        await asyncio.sleep(8)
        assert (len(a.owned), len(b.owned)) == (2, 0)
        await asyncio.sleep(2)
        assert len(b.owned) == 2
    assert sorted(runs) == [("a", shard, 100, 1) for shard in range(4)]


async def test_a_run_that_fails_is_tried_again_for_that_shard_alone(team, join, runs):
    async def body(shard, run):
        if shard == 1:
            raise KeyError

    async with team:
        a = await join("a", body)
        await asyncio.sleep(150)
        assert a.report().jobs["sync"].failures == 3
    assert Counter(each[1] for each in runs) == {0: 1, 1: 3, 2: 1, 3: 1}


async def test_a_run_that_returned_during_an_outage_is_not_repeated(team, fake, join, runs):
    async with team:
        a = await join("a", lambda shard, run: asyncio.sleep(2))
        await asyncio.sleep(101)
        fake.cut_off(a)
        await asyncio.sleep(30)
        assert not a.owned
        fake.heal(a)
        await asyncio.sleep(60)
        assert a.report().jobs["sync"].last_success
    assert sorted(runs) == [("a", shard, 100, 1) for shard in range(4)]


def test_a_schedule_of_shards_must_take_the_shard(team):
    with pytest.raises(ConfigurationError, match=r"f\(shard, run\)"):
        team.make("a").schedule(every=1)(lambda run: None)
