"""Locks and work by key, whose other tests run on the fake cluster."""

import asyncio

from aioleader import leader
from aioleader._core.record import Record, Spec
from aioleader._core.store import NameFilter
from aioleader.backends import PostgresBackend
from aioleader.backends._postgres.watches import Watches
from aioleader.shards import Shards
from tests.backends.postgres.replicas import LONG, open_store, write
from tests.support.waiting import eventually


async def test_contenders_for_a_keyed_lock_never_overlap_and_their_tokens_rise(postgres):
    async def contend(identity):
        backend = PostgresBackend()
        for _ in range(5):
            async with leader("export", key=7, backend=backend, identity=identity, **LONG) as term:
                log.append(term.token)
                await asyncio.sleep(0.005)
                log.append(term.token)

    log = []
    await asyncio.gather(*map(contend, "abc"))
    assert (log, len(set(log))) == (sorted(log), 15)


async def test_a_waiter_that_only_polls_takes_a_lock_that_was_released_and_deleted_in_between(
    postgres, monkeypatch
):
    async def wait_for_lock():
        async with leader("export", key=7, backend="postgres", identity="b", **LONG):
            pass

    monkeypatch.setattr(Watches, "_keep_listening", lambda _: asyncio.sleep(0))  # As if pooled.
    async with open_store(None) as store:
        async with leader("export", key=7, backend="postgres", **LONG):
            ((name, _),) = (await store.list(NameFilter(), timeout=30)).records.items()
        held = await write(store, "a", await store.read(name, timeout=30), name=name, duration=600)
        waiter = asyncio.create_task(wait_for_lock())
        await asyncio.sleep(1)
        released = Record(Spec("", 1), uid=held.uid, version=held.version)
        assert (
            await store.delete(name, await store.write(name, released, timeout=30), timeout=30)
            is None
        )
        await asyncio.wait_for(waiter, 30)


async def test_a_deleted_lease_is_forgotten_after_a_minute(postgres):
    async with open_store(None) as store:
        for name in ("old", "new"):
            await store.delete(name, await store.write(name, Record(), timeout=30), timeout=30)
            postgres.sql("UPDATE aioleader.deleted SET version = version - 61e6")
    assert postgres.sql("SELECT name FROM aioleader.deleted") == [("new",)]


async def test_the_checkpoints_of_keys_follow_them_through_a_change_of_count(postgres):
    async def run_once(count):
        shards = Shards("tenants", count, keys=lambda: keys, backend="postgres", settle=0, **LONG)
        found = {}

        @shards.job
        async def feed(key, term):
            cursor = await term.load("cursor")
            await term.save("cursor", [key, count])
            found[key] = cursor

        async with shards.running():
            await eventually(lambda: len(found) == len(keys))
        return found

    keys = ["acme", "o'hara; --", "é" * 1024]
    assert await run_once(2) == dict.fromkeys(keys)
    assert await run_once(5) == {key: [key, 2] for key in keys}
