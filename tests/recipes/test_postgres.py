"""The fence as the manual uses it: from each driver's pool, and with a process that is frozen."""

import asyncio
import contextlib
import re
import signal
from types import SimpleNamespace

import asyncpg
import psycopg
import psycopg_pool
import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from tests.backends.postgres.fencing import FENCE, FENCED, committed, install
from tests.support.local_file import freeze_outside_a_transaction
from tests.support.paths import CHECKOUT


@pytest.fixture
def database(postgres):
    """A connection to a database that has the fence, as its owner, who has no other right."""
    install(postgres)
    with psycopg.connect(autocommit=True) as connection:
        connection.execute("CREATE TABLE invoices (customer text)")
        yield connection


# This replica works outside any job, so it is never cancelled and only the fence can stop it.
OLD_LEADER = """
import asyncio, os, sys, time, types, aioleader, psycopg
from fence import bill

def stall():
    print("stalling")
    while not os.path.exists("woken"):
        time.sleep(0.01)

async def main():
    async with aioleader.leader("billing") as term:
        pass
    conn = await psycopg.AsyncConnection.connect(autocommit=True, application_name="old")
    try:
        async with conn.transaction():
            await bill(conn, term, "stale")
            if sys.argv[1] == "idle in transaction":
                stall()
            else:
                async with conn.cursor().copy("COPY invoices FROM STDIN") as copy:
                    await copy.write_row(["stale"])
                    stall()
    except psycopg.OperationalError:
        print("cut off")
    await bill(await psycopg.AsyncConnection.connect(autocommit=True), term, "stale")

asyncio.run(main())
"""


@pytest.mark.parametrize("state", ["idle in transaction", "active"], ids=["idle", "in COPY"])
def test_the_postgres_fence_admits_the_successor_of_a_frozen_leader_and_then_refuses_that_leader(
    python, database, folder, state
):
    old = python("-c", OLD_LEADER, state)
    old.wait_for("stalling", 60)
    freeze_outside_a_transaction(old)
    sessions = "SELECT state FROM pg_stat_activity WHERE application_name = 'old'"
    assert database.execute(f"{sessions} AND usename = user").fetchall() == [(state,)]

    assert python("fence.py").wait(60) == 0

    (folder / "woken").touch()
    old.signal(signal.SIGCONT)
    assert old.wait() == 1
    assert old.find("^cut off")
    assert old.find('the term of "default/billing" with token .* is over')
    assert database.execute("SELECT * FROM invoices").fetchall() == [("acme",)]


@contextlib.asynccontextmanager
async def psycopg_transactions(url):
    """Yield a function that opens a transaction on a pool, and one that runs plain SQL in it."""
    async with psycopg_pool.AsyncConnectionPool(url, min_size=2, open=False) as pool:
        yield pool.connection, lambda conn, sql: conn.execute(sql)


@contextlib.asynccontextmanager
async def asyncpg_transactions(url):
    @contextlib.asynccontextmanager
    async def transaction():
        async with pool.acquire() as conn, conn.transaction():
            yield conn

    async with asyncpg.create_pool(url, min_size=2, max_size=2) as pool:
        yield transaction, lambda conn, sql: conn.execute(sql)


@contextlib.asynccontextmanager
async def sqlalchemy_transactions(url):
    @contextlib.asynccontextmanager
    async def transaction():
        async with AsyncSession(engine) as session, session.begin():
            yield session

    engine = create_async_engine(url, pool_size=2, max_overflow=0)
    try:
        yield transaction, lambda session, sql: session.execute(text(sql))
    finally:
        await engine.dispose()


@pytest.mark.parametrize(
    ("driver", "scheme", "transactions"),
    [
        ("psycopg", "postgresql", psycopg_transactions),
        ("asyncpg", "postgresql", asyncpg_transactions),
        ("SQLAlchemy", "postgresql+psycopg", sqlalchemy_transactions),
        ("SQLAlchemy", "postgresql+asyncpg", sqlalchemy_transactions),
    ],
    ids=["psycopg", "asyncpg", "SQLAlchemy on psycopg", "SQLAlchemy on asyncpg"],
)
async def test_the_manuals_statement_fences_terms_that_share_a_pool(
    postgres, database, driver, scheme, transactions
):
    manual = (CHECKOUT / "docs/fencing.md").read_text()
    statement, code = re.search(rf"\| {driver} \| `(.*)` \| `(.*)` \|", manual).groups()
    tokens = [7, 2**31, 2**63, 2**70]

    async def bill(token, frozen=None):
        async with transaction() as conn:
            term = SimpleNamespace(name="billing", token=token)
            await eval(statement, {"conn": conn, "session": conn, "term": term, "text": text})
            await execute(conn, f"INSERT INTO writes VALUES ('billing', {token})")
            if frozen:
                frozen.set()
                await woken.wait()

    async with transactions(postgres.url().replace("postgresql", scheme)) as (transaction, execute):
        for token in tokens[:-1]:
            await bill(token)
        frozen, woken = asyncio.Event(), asyncio.Event()
        old = asyncio.create_task(bill(tokens[-2], frozen))
        await frozen.wait()
        await bill(tokens[-1])
        woken.set()
        with pytest.raises(Exception, match="connection"):  # Each driver has its own class.
            await old
        with pytest.raises(Exception, match="is over") as refusal:
            await bill(tokens[-2])
        assert eval(code, {"error": refusal.value}) == FENCED
        await asyncio.gather(bill(tokens[-1]), bill(tokens[-1]))  # The pool is whole again.
    assert committed(postgres) == [*tokens, tokens[-1], tokens[-1]]


def test_the_changelogs_statement_carries_the_tokens_of_the_old_recipe_over(database):
    database.execute("CREATE TABLE fence (name text PRIMARY KEY, token bigint NOT NULL)")
    database.execute("INSERT INTO fence VALUES ('billing', %s)", [2**62])
    changelog = (CHECKOUT / "CHANGELOG.md").read_text()
    database.execute(re.search(r"INSERT INTO aioleader\.fences[^;]*", changelog)[0])
    with pytest.raises(psycopg.DatabaseError, match="is over"):
        database.execute(FENCE, ["default/billing", 2**62 - 1])
    database.execute(FENCE, ["default/billing", 2**62])


def test_the_manuals_reset_lets_lower_tokens_pass_for_that_election_alone(database, folder):
    names = ["default/billing", "default/billing/shard/3", "default/billing-eu"]
    for name in names:
        database.execute(FENCE, [name, 9])
    database.execute((folder / "reset_fence.sql").read_text())
    for name in names[:2]:
        database.execute(FENCE, [name, 1])
    with pytest.raises(psycopg.DatabaseError, match="is over"):
        database.execute(FENCE, [names[2], 1])
