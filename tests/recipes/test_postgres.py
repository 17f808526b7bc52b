"""The fence, on a real PostgreSQL server."""

import asyncio
import runpy
import signal
from types import SimpleNamespace

import psycopg
import pytest

from tests.support.local_file import freeze_outside_a_transaction
from tests.support.waiting import eventually


@pytest.fixture
def database(postgres, folder):
    """A connection to a new database, as its owner, who has no other right."""
    with psycopg.connect(autocommit=True) as connection:
        connection.execute((folder / "schema.sql").read_text())
        yield connection


@pytest.fixture
def fence(folder, database):
    return SimpleNamespace(**runpy.run_path(str(folder / "fence.py")))


def invoices(database):
    return [customer for (customer,) in database.execute("SELECT * FROM invoices")]


# This replica works outside any job, so it is never cancelled and only the fence can stop it.
OLD_LEADER = """
import asyncio, os, sys, time, aioleader, psycopg
from fence import connect, fenced

def stall():
    print("stalling")
    while not os.path.exists("woken"):
        time.sleep(0.01)

async def bill(token, where):
    async with connect(token) as db, fenced(db, token):
        await db.execute("INSERT INTO invoices VALUES ('stale')")
        if where == "idle in transaction":
            stall()
        if where == "active":
            async with db.cursor().copy("COPY invoices FROM STDIN") as copy:
                await copy.write_row(["stale"])
                stall()

async def main():
    async with aioleader.Election("billing", lease_duration=6).running() as election:
        async with election.lead() as term:
            pass
        try:
            await bill(term.token, sys.argv[1])
        except psycopg.OperationalError:
            print("cut off")
        await bill(term.token, None)

asyncio.run(main())
"""


@pytest.mark.parametrize("state", ["idle in transaction", "active"], ids=["idle", "in COPY"])
def test_the_postgres_fence_admits_the_successor_of_a_frozen_leader_and_then_refuses_that_leader(
    python, database, folder, state
):
    old = python("-c", OLD_LEADER, state)
    old.wait_for("stalling", 60)
    freeze_outside_a_transaction(old)
    sessions = "SELECT state FROM pg_stat_activity WHERE application_name LIKE 'billing %'"
    assert database.execute(f"{sessions} AND usename = user").fetchall() == [(state,)]

    assert python("fence.py").wait(60) == 0

    (folder / "woken").touch()
    old.signal(signal.SIGCONT)
    assert old.wait() == 1
    assert old.find("^cut off")
    assert old.find("^fence.Fenced")
    assert invoices(database) == ["acme"]


async def test_with_a_fence_for_each_shard_only_that_shards_successor_fences_its_owner(
    folder, database
):
    def fence_of(shard):
        """The recipe, changed as "Fencing shards" says."""
        path = folder / f"fence_{shard}.py"
        path.write_text((folder / "fence.py").read_text().replace("billing", f"billing-{shard}"))
        return SimpleNamespace(**runpy.run_path(str(path)))

    async def bill(fence, token, customer):
        async with fence.connect(token) as db, fence.fenced(db, token):
            await db.execute("INSERT INTO invoices VALUES (%s)", [customer])

    first, second = fence_of(1), fence_of(10)
    async with first.connect(5) as db:
        await bill(second, 20, "of another shard")
        async with first.fenced(db, 5):
            await db.execute("INSERT INTO invoices VALUES ('of the owner')")
    await bill(first, 6, "of its successor")
    with pytest.raises(first.Fenced):
        await bill(first, 5, "stale")
    assert invoices(database) == ["of another shard", "of the owner", "of its successor"]


@pytest.mark.parametrize(("stale", "current"), [(9, 10), (2**62, 2**62 + 1)])
async def test_a_stale_leader_cannot_end_its_successors_postgres_session(
    fence, database, stale, current
):
    async def write_as_stale():
        async with fence.connect(stale) as db, fence.fenced(db, stale):
            await db.execute("INSERT INTO invoices VALUES ('stale')")

    async with fence.connect(current) as db:
        async with fence.fenced(db, current):
            await db.execute("INSERT INTO invoices VALUES ('current')")
            writing = asyncio.create_task(write_as_stale())
            await eventually(lambda: writing.done() or someone_waits(database))
        with pytest.raises(fence.Fenced):
            await writing
        # A session of the same term is not ended either.
        async with fence.connect(current), fence.fenced(db, current):
            pass
    assert invoices(database) == ["current"]


async def test_a_stale_leader_that_connects_just_after_sessions_were_ended_is_ended_the_next_time(
    fence, database
):
    async def succeed():
        async with fence.connect(2) as db, fence.fenced(db, 2):
            pass

    async with fence.connect(1) as late:
        await late.execute("SET application_name = 'not there yet'")
        await late.execute("BEGIN")
        await late.execute(fence.PASS_FENCE, [1])
        successor = asyncio.create_task(succeed())
        await eventually(lambda: someone_waits(database))  # The fence waits for the transaction.
        await late.execute("SET application_name = 'billing 1'")
        await asyncio.wait_for(successor, 30)
        await late.close()


def someone_waits(database):
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND usename = user"
    return database.execute(waiting).rowcount
