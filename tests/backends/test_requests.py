"""Requests to schedules work on every backend."""

import asyncio

import pytest

from aioleader import Election
from aioleader.shards import Shards
from tests.support.waiting import eventually

DECADE = 10 * 365 * 86400


@pytest.mark.parametrize("unit", [(), ("acme",)], ids=["election", "key"])
async def test_a_paused_schedule_is_triggered_and_its_run_is_cancelled(backend, unit):
    options, runs = {"backend": backend, "lease_duration": 60}, []
    replica = (
        Shards("work", 2, keys=lambda: unit, **options) if unit else Election("work", **options)
    )

    @replica.schedule(every=DECADE)
    async def bill(*arguments):
        runs.append(arguments[:-1])
        await asyncio.sleep(DECADE)

    control = replica.schedules["bill"]
    async with replica.running():
        await control.pause()
        await control.trigger(*unit)
        await eventually(lambda: runs)
        await control.cancel(*unit)
        await eventually(lambda: replica.report().jobs["bill"].last_outcome == "cancelled")
        assert (runs, replica.report().jobs["bill"].paused) == ([unit], True)
