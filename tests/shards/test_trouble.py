"""Trouble with one shard, or with thousands at once, stays small. On virtual time."""

import asyncio

import pytest

from aioleader import BackendError
from aioleader.backends._memory import MemoryStore
from tests.shards.team import NAME, forever, now

pytestmark = pytest.mark.looptime


@pytest.fixture
def checkpoints_fail(monkeypatch):
    """While `failing[0]` is set, writes of checkpoint Leases time out. `tried` has each."""

    async def write(store, name, record, **options):
        if record.owner_token and failing[0]:
            tried.append(record)
            raise BackendError("timed out")
        return await real_write(store, name, record, **options)

    failing, tried, real_write = [True], [], MemoryStore.write
    monkeypatch.setattr(MemoryStore, "write", write)
    return failing, tried


async def test_an_outage_has_only_a_few_shards_retry_and_all_save_after_it(team, checkpoints_fail):
    (failing, tried), saved = checkpoints_fail, set()

    async def work(shard, term):
        await term.save("n", 1)
        saved.add(shard)

    async with team:
        await team.join("a", count=500, work=work)
        await asyncio.sleep(3)
        assert len(tried) < 500
        failing[0] = False
        await asyncio.sleep(3)
        assert len(saved) == 500


async def test_shards_that_never_stop_saving_do_not_starve_the_saves_of_others(team, monkeypatch):
    async def write(store, name, record, **options):
        await asyncio.sleep(0.01)
        return await real_write(store, name, record, **options)

    async def save(shard, term):
        await term.save("at", now())
        saved.add(shard)

    async def work(shard, term):
        async with asyncio.TaskGroup() as saves:
            while True:  # Faster than a write, so each answer finds the next save waiting.
                saves.create_task(save(shard, term))
                await asyncio.sleep(0.007)

    saved, real_write = set(), MemoryStore.write
    monkeypatch.setattr(MemoryStore, "write", write)
    monkeypatch.setattr("aioleader._core.shards.checkpoints.requests.MOST_AT_ONCE", 2)
    async with team:
        await team.join("a", count=3, work=work)
        assert saved == {0, 1, 2}


async def test_a_checkpoint_lease_that_never_answers_raises_in_the_end(team, checkpoints_fail):
    async with team:
        a = await team.join("a")
        with pytest.raises(BackendError, match="timed out"):
            await asyncio.wait_for(a.owned[0].load("n"), 60)
        assert now() < 15
        assert len(a.owned) == 4


async def test_with_no_grace_work_that_stops_at_once_holds_up_no_change_of_count(team, caplog):
    async def work(shard, term):
        async with term.uninterrupted():
            await forever()

    async with team:
        await team.join("a", count=4, work=work, shutdown_grace=0)
        for who in "bc":
            await team.join(who, count=8)
        assert team.split == {"b": 4, "c": 4}
        assert "cannot move" not in caplog.text


async def test_cancelling_the_task_of_a_moving_shard_costs_no_other_shard(team):
    tasks = {}

    async def work(shard, term):
        tasks[shard] = asyncio.current_task()
        async with term.uninterrupted():
            await forever()

    async with team:
        a = await team.join("a", work=work, shutdown_grace=1)
        await team.join("b")
        tasks[3].cancel()
        await asyncio.sleep(0.1)
        assert sorted(a.owned) == [0, 1]


async def test_shards_that_wait_out_a_reset_are_reported_as_unowned_by_all(team):
    async with team:
        a, b, c = [await team.join(who, count=6) for who in "abc"]
        await team.stop(await team.join("spare", count=6, settle=60))
        await asyncio.sleep(1)
        team.lease(f"{NAME}.seat-3").delete()
        left = tuple(sorted(c.owned))
        await team.stop(c)
        await asyncio.sleep(10)
        assert a.report().unowned == b.report().unowned == left
        assert [a.owner(shard) for shard in left] == [None, None]
        await asyncio.sleep(6)
        assert a.report().unowned == ()
