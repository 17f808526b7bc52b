"""A streaming standby, and its promotion."""

import asyncio
import signal
import sys

import pytest

from aioleader import BackendError
from tests.backends.postgres.replicas import SHORT, Replicas, error_of, open_store, write
from tests.support.paths import IMPORT_ROOT
from tests.support.postgres import Server
from tests.support.waiting import eventually, wait_until


@pytest.fixture
def primary():
    with Server() as server:
        yield server


@pytest.fixture
async def database(primary):
    database = primary.database()
    async with open_store(database.url()) as store:
        await write(store, name="other")
    return database


@pytest.fixture
def standby(primary, database):
    with Server(standby_of=primary) as server:
        wait_until(
            lambda: primary.sql("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'")
        )
        yield server


def configure(server, setting):
    server.sql(f"ALTER SYSTEM SET {setting}")
    server.sql("SELECT pg_reload_conf()")


def promote(primary, standby):
    primary.stop(signal.SIGQUIT)
    assert standby.sql("SELECT pg_promote()") == [(True,)]


@pytest.mark.parametrize("query", ["", "?target_session_attrs=any"])
async def test_a_standby_is_never_read_and_is_named(database, standby, spawn, query):
    url = database.url(standby.port) + query
    async with open_store(url) as store:
        with pytest.raises(BackendError, match="That is a standby: name the primary"):
            await store.read("other", timeout=30)
        with pytest.raises(BackendError, match=r"name the primary|Name a writable primary"):
            await write(store)
    command = [sys.executable, "-m", "aioleader", "doctor", "job", "--backend", url]
    doctor = spawn(command, cwd=IMPORT_ROOT)
    assert doctor.wait() == 1
    assert doctor.find("fail +server.*is a standby")


def test_doctor_warns_of_asynchronous_replication(database, standby, spawn):
    command = [sys.executable, "-m", "aioleader", "doctor", "job", "--backend", database.url()]
    doctor = spawn(command, cwd=IMPORT_ROOT)
    assert doctor.wait() == 0
    assert doctor.find("replication is asynchronous")


async def test_after_a_promotion_that_lost_the_last_term_a_newcomer_waits(
    primary, database, standby
):
    configure(standby, "primary_conninfo = ''")
    await eventually(lambda: not primary.sql("SELECT 1 FROM pg_stat_replication"))
    async with Replicas(
        {"lease_duration": 8, "renew_deadline": 7, "retry_period": 0.3}
    ) as replicas:
        await replicas.join("a", database.url())
        old = await replicas.term()
        await asyncio.to_thread(promote, primary, standby)
        names = standby.sql("SELECT name FROM aioleader.leases", database=database.name)
        assert (names, old.valid) == ([("other",)], True)
        newcomer = await replicas.join("b", database.url(primary.port, standby.port))
        await error_of(newcomer, "promoted or restored")
        await replicas.term(above=old.token)
        assert newcomer.is_leader


async def test_with_synchronous_replication_work_and_saves_move_to_the_promoted_standby(
    primary, database, standby
):
    configure(primary, "synchronous_standby_names = '*'")
    await eventually(
        lambda: primary.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
    )
    async with Replicas(SHORT) as replicas:
        both = [
            await replicas.join(each, database.url(standby.port, primary.port)) for each in "ab"
        ]
        await replicas.save("cursor", 7)
        await asyncio.to_thread(promote, primary, standby)
        await asyncio.sleep(SHORT["renew_deadline"])
        term = await replicas.term()
        assert await term.load("cursor") == 7
        await next(each for each in both if each.is_leader).resign()
        await replicas.term(above=term.token)


async def test_a_statement_timeout_confirms_no_write_that_the_standby_lacks(
    primary, database, standby
):
    primary.sql(f"ALTER ROLE {database.name} SET statement_timeout = '500ms'")
    primary.sql(f"ALTER ROLE {database.name} SET synchronous_commit = local")
    configure(primary, "synchronous_standby_names = '*'")
    await eventually(
        lambda: primary.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
    )
    standby.stop()
    async with open_store(database.url()) as store:
        with pytest.raises(BackendError, match="did not answer within 3 s"):
            await write(store, timeout=3)


async def test_a_shutdown_confirms_no_write_that_was_waiting_for_the_standby(primary, database):
    configure(primary, "synchronous_standby_names = '*'")
    await eventually(lambda: primary.sql("SHOW synchronous_standby_names") == [("*",)])
    waits = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    async with open_store(database.url()) as store:
        writing = asyncio.create_task(write(store))
        await eventually(lambda: primary.sql(waits))
        await asyncio.to_thread(primary.stop)
        with pytest.raises(BackendError, match="closed the connection"):
            await writing
