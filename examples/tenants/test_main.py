"""Several replicas in one process, with Leases in a FakeCluster and data in a real PostgreSQL."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import secrets
import socket
from datetime import UTC, datetime, timedelta

import httpx
import psycopg
import pytest
import pytest_asyncio
import uvicorn
from psycopg.conninfo import make_conninfo

from aioleader.testing import FakeCluster

pytestmark = pytest.mark.asyncio

TENANTS = ["acme", "globex", "initech", "umbrella"]
NIGHT = datetime(2030, 1, 15, 1, 30, tzinfo=UTC)  # 02:30 in Berlin.
HOUR = timedelta(hours=1)


class Replica:
    """A copy of main.py of its own, as each process has, served on a free port."""

    seconds_between_events = 0.05

    def __init__(self, monkeypatch):
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        monkeypatch.setenv("ADDRESS", self.url)
        spec = importlib.util.find_spec("main")
        self.main = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.main)
        self.main.fetch_event = self.fetch_event
        self.server = uvicorn.Server(uvicorn.Config(self.main.app, log_config=None, ws="none"))
        self.server.capture_signals = contextlib.nullcontext  # Leave Ctrl-C to pytest.
        self.serving = asyncio.create_task(self.server.serve([listener]))

    async def stop(self):
        self.server.should_exit = True
        await self.serving

    async def fetch_event(self, tenant, after):
        await asyncio.sleep(self.seconds_between_events)
        return after + 1


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.fixture
def database(monkeypatch):
    """A connection to a new database, which the replicas use too."""
    server, name = os.environ["TEST_DATABASE_URL"], f"test_{secrets.token_hex(4)}"
    url = make_conninfo(server, dbname=name)
    monkeypatch.setenv("DATABASE_URL", url)
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        with psycopg.connect(url, autocommit=True) as connection:
            yield connection
        admin.execute(f"DROP DATABASE {name}")


@pytest.fixture
def cluster():
    with FakeCluster().as_default() as cluster:
        cluster.set_time(NIGHT - HOUR)
        yield cluster


@pytest_asyncio.fixture
async def start(cluster, database, monkeypatch):
    """`await start()` returns a new replica, once it serves requests."""
    async with contextlib.AsyncExitStack() as running:

        async def start():
            replica = Replica(monkeypatch)
            running.push_async_callback(replica.stop)
            await until(lambda: replica.server.started)
            return replica

        yield start


@pytest_asyncio.fixture
async def client():
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def logged(caplog):
    """`logged("stored")` returns the arguments of the service's messages that begin so."""
    caplog.set_level(logging.INFO, "tenants")

    def logged(word):
        records = caplog.get_records("setup") + caplog.get_records("call")
        return [record.args for record in records if str(record.msg).startswith(word)]

    return logged


@pytest_asyncio.fixture
async def first(start, client):
    """One replica, which runs the feeds of all tenants."""
    replica = await start()
    await until(lambda: len(replica.main.shards.owned) == 64)
    for tenant in TENANTS:
        (await client.put(f"{replica.url}/tenants/{tenant}")).raise_for_status()
    await until(lambda: all(replica.main.latest_event.get(tenant) for tenant in TENANTS))
    return replica


async def test_replicas_that_start_together_migrate_once(start, logged):
    await asyncio.gather(start(), start(), start())
    assert logged("applied migration") == [(0,), (1,)]


async def test_each_feed_moves_with_its_cursor_and_never_runs_twice_at_once(logged, first, start):
    second = await start()
    await until(lambda: second.main.latest_event)  # It has taken its share of the tenants.
    await first.stop()
    at_handover = {tenant: number for tenant, number, _ in logged("stored")}
    latest = second.main.latest_event
    await until(lambda: all(latest.get(tenant, 0) > at_handover[tenant] for tenant in TENANTS))

    for tenant in TENANTS:
        numbers, tokens = zip(*(e[1:] for e in logged("stored") if e[0] == tenant), strict=True)
        assert list(numbers) == list(range(1, len(numbers) + 1)), "an event was lost or repeated"
        assert list(tokens) == sorted(tokens), "an old owner wrote after the new one"
        assert tokens[0] < tokens[-1]


async def test_each_tenants_price_is_synced(logged, first, cluster, database):
    cluster.set_time(cluster.now() + timedelta(minutes=5))
    await until(lambda: len(logged("synced")) >= len(TENANTS))
    prices = database.execute("SELECT id, cents_per_event FROM tenants").fetchall()
    assert dict(prices) == dict.fromkeys(TENANTS, 2)


async def test_billing_runs_once_a_night_through_restarts(
    logged, start, cluster, database, monkeypatch
):
    monkeypatch.setattr(Replica, "seconds_between_events", 3600)  # This test adds them itself.

    async def restart(replica, at):
        await replica.stop()
        cluster.set_time(at)
        replica = await start()
        await until(lambda: replica.main.election.report().jobs["bill"].next_run)
        return replica

    replica = await restart(await start(), at=NIGHT - HOUR)
    database.execute("INSERT INTO tenants VALUES ('acme', 2)")
    for number, received in (1, NIGHT - 2 * HOUR), (2, NIGHT - HOUR), (3, NIGHT + HOUR):
        database.execute("INSERT INTO events VALUES ('acme', %s, %s)", [number, received])

    replica = await restart(replica, at=NIGHT + HOUR)  # Nobody was running at 02:30.
    await until(lambda: logged("billed"))
    await restart(replica, at=NIGHT + 2 * HOUR)
    cluster.set_time(NIGHT + 24 * HOUR)
    await until(lambda: len(logged("billed")) > 1)

    assert logged("billed") == [(NIGHT,), (NIGHT + 24 * HOUR,)]
    invoices = database.execute("SELECT due, cents FROM invoices ORDER BY due").fetchall()
    assert invoices == [(NIGHT, 4), (NIGHT + 24 * HOUR, 2)]


async def test_a_request_to_either_replica_reaches_the_tenants_owner(first, start, client):
    second = await start()
    await until(lambda: len(second.main.shards.owned) == 32 and second.main.latest_event)
    for tenant in TENANTS:
        (owner,) = [
            each.main.shards for each in (first, second) if each.main.shards.term_for(tenant)
        ]
        for replica in first, second:
            response = await client.get(f"{replica.url}/tenants/{tenant}/live")
            assert response.raise_for_status().json()["owner"] == owner.identity


async def test_two_exports_of_one_tenant_take_turns(first, start, client):
    second = await start()
    requests = [client.post(f"{replica.url}/exports/acme") for replica in (first, second)]
    one, other = [each.raise_for_status().json() for each in await asyncio.gather(*requests)]
    assert 1 in one + other
    assert set(one).isdisjoint(other), "an event was exported twice"


async def test_the_write_of_a_stale_term_is_refused(logged, first, start, database):
    stale = first.main.shards.term_for("acme")
    second = await start()
    await first.stop()
    await until(lambda: any(e[0] == "acme" and e[2] > stale.token for e in logged("stored")))

    with pytest.raises(psycopg.Error) as refusal:
        await second.main.store_event(stale, "acme", 1_000_000)
    assert refusal.value.sqlstate == "AL003"
    assert not database.execute("SELECT FROM events WHERE number = 1000000").rowcount
