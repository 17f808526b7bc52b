"""Jobs on shards, and the ways to run them."""

import asyncio
import contextvars
import logging
from collections import Counter

import pytest

from tests.shards.team import NAME, forever, now
from tests.support.probes import logged

pytestmark = pytest.mark.looptime


def errors(caplog):
    return [each for each in caplog.records if each.levelno >= logging.ERROR]


async def test_each_job_runs_once_for_each_shard_also_one_added_late(team):
    calls, tenant = [], contextvars.ContextVar("tenant")

    def job_named(name):
        async def job(shard, term):
            calls.append((name, shard, term, tenant.get()))

        return job

    async with team:
        a, first = team.make("a"), job_named("first")
        assert a.job(first) is first
        tenant.set("outer")
        await team.enter(a)
        await asyncio.sleep(1)
        a.job(job_named("late"))
        await asyncio.sleep(100)  # Having returned, they do not run again, and cost no shard.
        owned = a.owned.items()
        assert len(owned) == 4
        assert calls == [(name, *each, "outer") for name in ("first", "late") for each in owned]


async def test_a_job_that_raises_starts_again_with_back_off_and_costs_no_shard(team, caplog):
    async def work(shard, term):
        if shard == 2:
            raise KeyError("broken")
        await forever()

    async with team:
        a = await team.join("a", work=work)
        terms = a.owned
        await asyncio.sleep(100)
        starts = [each.began - team.ownerships[0].began for each in team.of(2)]
        assert starts == pytest.approx([0, 0.5, 1.5, 3.5, 7.5, 15.5, 31.5, 61.5, 91.5], abs=0.01)
        assert (a.owned, len(team.ownerships), a.report().healthy) == (terms, 3 + len(starts), True)
        first = errors(caplog)[0]
        assert first.getMessage() == "work: the job job of shard 2 raised; it starts again in 0.5 s"
        assert first.exc_info[0] is KeyError


async def test_a_job_that_is_cancelled_from_outside_starts_again_and_costs_no_shard(team, caplog):
    tasks = {}

    async def work(shard, term):
        tasks[shard] = asyncio.current_task()
        await forever()

    async with team:
        a = await team.join("a", work=work)
        terms = a.owned
        tasks[1].cancel()
        await asyncio.sleep(1)
        assert (a.owned, len(team.ownerships), team.split) == (terms, 5, {"a": 4})
        assert len(errors(caplog)) == 1


async def test_a_job_that_waits_to_start_again_holds_up_no_move_and_stays_stopped(team):
    async def broken(shard, term):
        raise KeyError(shard)

    async with team:
        await team.join("a", work=broken)
        await asyncio.sleep(40)
        joined, b = now(), await team.join("b")
        await asyncio.sleep(40)
        assert len(b.owned) == 2
        assert [each.who for each in team.since(joined) if each.shard in b.owned] == ["b", "b"]


async def test_thousands_of_job_failures_make_a_few_log_lines_that_count_them_all(team, caplog):
    failures = Counter()

    async def work(shard, term):
        failures[shard] += 1
        if shard == 7:
            raise OSError("another kind")
        if failures[shard] <= 2:
            raise KeyError(shard)

    async with team:
        await team.join("a", 2000, work)
        await asyncio.sleep(70)
    assert [each.exc_info[0] for each in errors(caplog) if each.exc_info] == [
        KeyError,
        OSError,
        OSError,  # A minute later.
    ]
    assert {each.getMessage() for each in errors(caplog) if not each.exc_info} == {
        "work: the job job raised 3997 more KeyError since its last traceback, on shards "
        "0-6, 8-1999",
        "work: the job job raised 6 more OSError since its last traceback, on shard 7",
    }


async def test_failures_that_were_only_counted_are_logged_at_the_end_of_the_run(team, caplog):
    async def work(shard, term):
        try:
            await forever()
        finally:
            raise KeyError(shard)

    async with team:
        await team.join("a", work=work)
    assert logged(caplog, "raised 3 more KeyError")


async def test_cancelling_run_cleans_up_and_releases(team, fake):
    async def work(shard, term):
        try:
            await forever()
        finally:
            await asyncio.sleep(3)

    run = asyncio.create_task(team.make("a", work=work).run())
    await asyncio.sleep(1)
    run.cancel()
    await asyncio.sleep(2)
    assert (team.split, fake.holder(f"{NAME}.seat-0")) == ({"a": 4}, "a")
    with pytest.raises(asyncio.CancelledError):
        await run
    assert (team.split, fake.holder(f"{NAME}.seat-0")) == ({}, None)
    assert now() == pytest.approx(4, abs=0.1)


async def test_a_lifespan_runs_once_at_a_time_and_again_later(team):
    a = team.make("a")
    for _ in range(2):
        async with a.lifespan(object()) as state:
            await asyncio.sleep(0.25)
            assert (state, team.split) == (None, {"a": 4})
            with pytest.raises(RuntimeError, match="already running"):
                await a.run()
        assert team.split == {}


async def test_leaving_at_any_step_of_a_join_leaves_nothing_held(team, fake):
    async with team:
        await team.join("a")
        for turns in range(60):
            async with team.make("b").running():
                for _ in range(turns):
                    await asyncio.sleep(0)
            await asyncio.sleep(0.5)
            assert (team.split, fake.holder(f"{NAME}.seat-1")) == ({"a": 4}, None), turns
        assert any(each.who == "b" for each in team.ownerships)


async def test_the_log_reports_joins_moves_and_stops_in_terms_of_shards(team, caplog):
    async with team:
        a, b = await team.join("a"), await team.join("b")
        await team.stop(b)
        await asyncio.sleep(1)
        tokens = [team.ownerships[0].term.token, team.ownerships[4].term.token, a.owned[3].token]
    assert caplog.messages == [
        f"work: {line}"
        for line in [
            "sharing 4 shards as a, in namespace default in memory",
            "joined the replicas that share the shards, with its own Lease (seat 0)",
            f"starting shards 0-3, with token {tokens[0]}",
            "sharing 4 shards as b, in namespace default in memory",
            "joined the replicas that share the shards, with its own Lease (seat 1)",
            "giving up shards 2-3",
            f"starting shards 2-3, with token {tokens[1]}",
            "giving up all shards: this replica is stopping",
            "left the shards, holding nothing",
            f"starting shards 2-3, with token {tokens[2]}",
            "giving up all shards: this replica is stopping",
            "left the shards, holding nothing",
        ]
    ]
