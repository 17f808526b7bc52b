"""`Shards.refresh()` on another event loop than that of the shards, as sync code calls it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aioleader import LeadershipLost
from aioleader.backends._memory import MemoryStore
from aioleader.shards import Shards
from aioleader.shards._shards import replica_of
from tests.shards.team import NAME, forever
from tests.support.waiting import eventually


def refresh(shards):
    """In debug mode, a loop raises if another thread wakes one of its tasks."""
    asyncio.run(asyncio.wait_for(shards.refresh(), 10), debug=True)


async def test_a_refresh_from_a_thread_waits_for_the_backend_to_open(fake, monkeypatch):
    async def open_once_someone_waits(*_):
        await eventually(lambda: replica_of(shards).changed._waiters)

    monkeypatch.setattr(MemoryStore, "check", open_once_someone_waits)
    shards = Shards(NAME, 4, keys=lambda: ["acme"], backend=fake)
    running = asyncio.create_task(shards.run())
    await asyncio.sleep(0)
    try:
        await asyncio.to_thread(refresh, shards)
        assert shards.report().keys_listed == 1
    finally:
        running.cancel()
        await asyncio.wait([running])


def test_a_refresh_from_a_thread_is_not_cancelled_when_the_shards_loop_closes(fake):
    calls, has_started = [], threading.Event()

    async def keys():
        calls.append(None)
        return await forever() if has_started.is_set() else []

    async def leave_during_a_refresh():
        running = asyncio.create_task(shards.run())
        await eventually(lambda: shards.owned)
        has_started.set()
        refreshing = threads.submit(refresh, shards)
        await eventually(lambda: len(calls) == 2)
        return refreshing, running

    shards = Shards(NAME, 4, keys=keys, backend=fake)
    with ThreadPoolExecutor() as threads, pytest.raises(LeadershipLost):
        asyncio.run(leave_during_a_refresh())[0].result()
