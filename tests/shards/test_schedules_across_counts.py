"""A schedule by shard number, through changes of count and the deletion of its Leases."""

import asyncio
import logging
from collections import defaultdict

import pytest

from tests.shards.team import NAME

pytestmark = pytest.mark.looptime


async def join(team, runs, count, hangs_on=None, **options):
    """`runs` gets each finished run's shard, by its slot."""
    shards = team.make(f"of-{count}", count, work=None)

    @shards.schedule(every=100, missed="all", **options)
    async def bill(shard, run):
        if shard == hangs_on:
            await asyncio.Event().wait()
        runs[run.due.timestamp()].append((shard, count))

    return await team.enter(shards)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


async def test_each_slot_runs_once_through_changes_of_count_with_gaps_between(team, caplog):
    runs = defaultdict(list)
    for count in (2, 3, 2):
        shards = await join(team, runs, count)
        await asyncio.sleep(150)
        if count == 3:
            team.lease(f"{NAME}.checkpoint-1-of-3").delete()
        await team.stop(shards)
        await asyncio.sleep(150)
    first = min(runs)
    assert sorted(runs) == [first + 100 * number for number in range(len(runs))]
    assert len(runs) >= 7
    for shards in runs.values():
        count = shards[0][1]
        assert sorted(shards) == [(shard, count) for shard in range(count)]
    assert not [each for each in warnings_in(caplog) if "number of shards changed" in each]


@pytest.mark.parametrize(("attempts", "repeats"), [(3, [(0, 3), (1, 3), (2, 3)]), (1, [])])
async def test_a_slot_that_one_old_shard_did_not_finish_is_retried_or_abandoned_with_a_warning(
    team, caplog, attempts, repeats
):
    runs = defaultdict(list)
    old = await join(team, runs, 2, hangs_on=1, attempts=attempts)
    while not runs:
        await asyncio.sleep(1)
    await team.stop(old)
    await join(team, runs, 3, attempts=attempts)
    await asyncio.sleep(10)
    assert sorted(runs[min(runs)]) == sorted([(0, 2), *repeats])
    assert len([each for each in warnings_in(caplog) if "last slot of 'bill'" in each]) == 1
