"""Faults of the server and the network. `Replicas` fails each test in which two work at once."""

import asyncio
import sys
import threading

import psycopg
import pytest

from aioleader import BackendError, leader
from aioleader.backends._postgres.connection import Connection
from aioleader.backends._postgres.settings import read_settings
from tests.backends.postgres.replicas import LONG, SHORT, Replicas, error_of, open_store, write
from tests.support.paths import IMPORT_ROOT
from tests.support.postgres import PASSWORD
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, wait_until


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.server.port) as proxy:
        yield proxy


async def test_a_term_outlasts_killed_sessions_dead_connections_a_lost_reply_and_a_restart(
    postgres, proxy
):
    def restart():
        postgres.server.stop()
        postgres.server.start()

    async with Replicas(LONG) as replicas:
        await replicas.join("a", postgres.url(proxy.port))
        term = await replicas.term()
        await replicas.join("b", postgres.url(proxy.port))
        for fault in (postgres.kill_sessions, proxy.kill_open, proxy.lose_next_reply, restart):
            await asyncio.to_thread(fault)
            await asyncio.wait_for(term.save("after", fault.__name__), 30)
        assert (term.valid, replicas.tokens) == (True, [term.token])


async def test_one_attempt_at_a_lock_does_not_fail_on_a_session_that_ended_while_idle(postgres):
    for _ in range(2):
        async with leader("work", backend="postgres", acquire_timeout=0, **LONG) as term:
            assert term.valid
        postgres.kill_sessions()
        await eventually(lambda: postgres.count_sessions() == 0)


async def test_a_leader_in_a_black_hole_stops_before_another_starts_and_later_follows(
    postgres, proxy
):
    async with Replicas(SHORT) as replicas:
        first = await replicas.join("a", postgres.url(proxy.port))
        await replicas.term()
        proxy.black_hole()
        second = await replicas.join("b", postgres.url())
        await error_of(first, "answer")
        await eventually(lambda: second.is_leader)
        proxy.heal()
        await eventually(lambda: first.report().holder and not first.report().error)


@pytest.mark.parametrize(
    ("fault", "repair", "cause"),
    [
        ("CONNECTION LIMIT 0", "CONNECTION LIMIT -1", "too many connections"),
        ("PASSWORD 'changed'", f"PASSWORD '{PASSWORD}'", "password authentication failed"),
        ("SET default_transaction_read_only = on", "RESET ALL", "Name a writable primary"),
    ],
    ids=["full", "password", "read-only"],
)
async def test_a_server_that_shuts_us_out_is_named_and_work_returns_by_itself(
    postgres, caplog, fault, repair, cause
):
    async with Replicas(SHORT) as replicas:
        first = await replicas.join("a", postgres.url())
        await replicas.join("b", postgres.url())
        await replicas.term()
        postgres.sql(f"ALTER ROLE {postgres.name} {fault}")
        postgres.kill_sessions()
        term = replicas.tokens[-1]
        await eventually(lambda: cause in caplog.text + str(first.report().error))
        await eventually(lambda: replicas.nobody_works)
        postgres.sql(f"ALTER ROLE {postgres.name} {repair}")
        postgres.kill_sessions()
        await replicas.term(above=term)
    assert PASSWORD not in caplog.text


async def test_the_last_free_connection_goes_to_the_renewals_and_not_to_listening(postgres):
    listens = "SELECT 1 FROM pg_stat_activity WHERE query = 'LISTEN aioleader'"
    async with Replicas(LONG) as replicas:
        await replicas.join("a", postgres.url())
        term = await replicas.term()
        await eventually(lambda: postgres.sql(listens))
        postgres.sql(f"ALTER ROLE {postgres.name} CONNECTION LIMIT 1")
        postgres.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE usename = %s AND query <> 'LISTEN aioleader'",
            [postgres.name],
        )
        await asyncio.wait_for(term.save("cursor", 1), 30)
        assert term.valid


@pytest.mark.parametrize(
    "drop",
    ["DROP TABLE aioleader.leases", "TRUNCATE aioleader.leases", "DROP SCHEMA aioleader CASCADE"],
)
async def test_dropped_tables_come_back_with_the_checkpoints(postgres, drop):
    async with Replicas(SHORT) as replicas:
        await replicas.join("a", postgres.url())
        await replicas.join("b", postgres.url())
        await replicas.save("cursor", 7)
        postgres.sql(drop)
        term = await replicas.term(above=replicas.tokens[-1])
        assert await term.load("cursor") == 7


@pytest.mark.parametrize(
    "drop", ["DROP TABLE aioleader.leases, aioleader.meta", "DROP SCHEMA aioleader CASCADE"]
)
async def test_a_newcomer_that_is_the_first_to_miss_the_dropped_tables_waits(postgres, drop):
    async with open_store(None) as store:
        await write(store)
    postgres.sql(drop)
    async with open_store(None) as newcomer:
        with pytest.raises(BackendError, match="its tables were replaced"):
            await write(newcomer, "b")


async def test_a_newcomer_waits_after_the_database_was_replaced_by_an_earlier_copy(postgres):
    name, sql = postgres.name, postgres.server.sql
    async with open_store(None) as store:
        await write(store, name="other")
    await eventually(lambda: postgres.count_sessions() == 0)
    sql(f"CREATE DATABASE {name}_copy TEMPLATE {name} OWNER {name}")
    sql(f"DROP DATABASE {name}")
    sql(f"ALTER DATABASE {name}_copy RENAME TO {name}")
    async with open_store(None) as newcomer:
        with pytest.raises(BackendError, match="promoted or restored"):
            await write(newcomer)


async def test_a_newcomer_waits_for_a_leader_whose_term_a_restored_dump_lacks(postgres, proxy):
    server = postgres.server
    login = ["-h", server.folder, "-p", server.port, "-U", "postgres", "-d", postgres.name]
    async with open_store(None) as store:
        await write(store, name="other")
    server.run("pg_dump", *login, "-Fc", "-f", "dump")
    async with Replicas(
        {"lease_duration": 5, "renew_deadline": 4, "retry_period": 0.3}
    ) as replicas:
        await replicas.join("a", postgres.url(proxy.port))
        await replicas.term()
        proxy.refuse()
        server.run("pg_restore", *login, "--clean", "dump")
        newcomer = await replicas.join("b", postgres.url())
        await error_of(newcomer, "promoted or restored")
        await eventually(lambda: newcomer.is_leader)


async def test_a_lock_on_the_tables_is_named_and_no_sessions_pile_up_behind_it(postgres):
    async with open_store(None) as store:
        written = await write(store)
        with postgres.server.connect(postgres.name) as admin, admin.transaction():
            admin.execute("LOCK TABLE aioleader.leases, aioleader.meta")
            requests = write(store, "b", written), store.read("work", timeout=30)
            errors = await asyncio.gather(*requests, return_exceptions=True)
            assert all("a session that locks aioleader's tables" in str(each) for each in errors)
            await eventually(lambda: postgres.count_sessions() == 0)
        assert await store.read("work", timeout=30) == written


async def test_fresh_copies_into_a_black_hole_keep_at_most_three_connections_open(postgres, proxy):
    async with open_store(postgres.url(proxy.port)) as store:
        written = await write(store)
        proxy.kill_open()
        with pytest.raises(BackendError, match=r"did not answer within 0\.3 s"):
            await store.read("work", timeout=0.3)
        stuck = []
        for _ in range(4):
            assert await store.read("work", timeout=30, fresh=True) == written
            proxy.kill_open()
            stuck.append(asyncio.create_task(store.read("work", timeout=600)))
            await asyncio.sleep(0.01)
        await eventually(lambda: proxy.open_connections <= 3)
    assert all(
        isinstance(each, BackendError)
        for each in await asyncio.gather(*stuck, return_exceptions=True)
    )
    await eventually(lambda: proxy.open_connections == 0)


async def test_a_request_gets_the_same_error_if_its_statement_is_ended_first(postgres, proxy):
    async with open_store(postgres.url(proxy.port)) as store:
        await write(store)
        proxy.kill_open()
        reading = asyncio.create_task(store.read("work", timeout=600))
        await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
    with pytest.raises(BackendError, match=r"did not answer within \d\d?(\.\d+)? s"):
        await reading


async def test_a_connection_whose_caller_left_while_it_was_opening_is_closed(postgres, monkeypatch):
    def connect_later(*args, **options):
        task_waits.wait(30)  # Or a quick thread could be done before the task has to wait for it.
        return connect(*args, **options)

    task_waits, connect = threading.Event(), psycopg.Connection.connect
    monkeypatch.setattr(psycopg.Connection, "connect", connect_later)
    opening = asyncio.create_task(Connection.open(read_settings("")))
    await asyncio.sleep(0)
    task_waits.set()
    wait_until(postgres.count_sessions)  # This blocks the loop, so the task cannot finish.
    opening.cancel()
    with pytest.raises(asyncio.CancelledError) as cancel:
        await opening
    await eventually(lambda: postgres.count_sessions() == 0, 10)
    assert cancel.traceback  # Its frames still refer to the connection.


FORKS = """
import asyncio, os, sys
from aioleader.backends._postgres.connection import Connection
from aioleader.backends._postgres.settings import read_settings

connection = asyncio.run(Connection.open(read_settings("")))
if not os.fork():
    connection.close()  # As when `SystemExit` unwinds the child's copy of the stack.
    sys.exit()
os.wait()
asyncio.run(connection.execute("SELECT 1"))
"""


def test_a_forked_child_that_exits_ends_none_of_its_parents_sessions(postgres, spawn):
    assert spawn([sys.executable, "-c", FORKS], cwd=IMPORT_ROOT).wait() == 0


EXITS_WHILE_LEADING = """
import asyncio, aioleader

async def main():
    election = aioleader.Election("work", backend="postgres")
    main.task = asyncio.create_task(election.run())
    await election.leading.wait()

asyncio.run(main())
"""


def test_the_release_gets_out_while_asyncio_run_cancels_every_task(postgres, spawn):
    child = spawn([sys.executable, "-X", "dev", "-c", EXITS_WHILE_LEADING], cwd=IMPORT_ROOT)
    assert child.wait() == 0
    assert not child.find("Warning|Traceback")
    holder = "SELECT lease::json #>> '{spec,holderIdentity}' FROM aioleader.leases"
    assert postgres.sql(holder) == [("",)]
