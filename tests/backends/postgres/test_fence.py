"""`aioleader_fence` on a real server. tests/recipes has other drivers and frozen processes."""

import asyncio
import contextlib
import secrets

import psycopg
import pytest
from psycopg import errors

from aioleader import leader
from aioleader.backends._postgres.schema import grants
from tests.backends.postgres.fencing import (
    FENCE,
    FENCED,
    LEVELS,
    History,
    begin,
    committed,
    install,
    write,
)
from tests.support.waiting import eventually

UNCOMMITTED_TOKENS = """
SELECT token FROM aioleader.fence_holders(hashtextextended(encode(sha256('billing'), 'hex'), 0), -1)
"""

at_each_level = pytest.mark.parametrize("level", LEVELS)
# These make a transaction the first of its term, whose token is not committed, or a later one.
first_or_not = pytest.mark.parametrize("stored", [1, 5], ids=["first", "not first"])


@pytest.fixture
async def connect(postgres):
    """`await connect()` opens a session on a database that has the fence."""

    async def connect(url=None):
        connection = await psycopg.AsyncConnection.connect(url or postgres.url(), autocommit=True)
        stack.push_async_callback(connection.close)
        return connection

    install(postgres)
    async with contextlib.AsyncExitStack() as stack:
        yield connect


def refused():
    return pytest.raises(psycopg.DatabaseError, check=lambda error: error.sqlstate == FENCED)


async def waiting(postgres, connection, call):
    """Start `call`, and return its task once the connection's session waits inside the fence."""
    task, pid = asyncio.ensure_future(call), connection.info.backend_pid
    query = (
        "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND wait_event IN ('PgSleep', 'advisory')"
    )
    await eventually(lambda: task.done() or postgres.sql(query, [pid]))
    assert not task.done()
    return task


async def as_guest(postgres, connect):
    """A session whose role may use the fence, but may not end the owner's sessions."""
    role = postgres.new_role()
    postgres.sql(grants(role))
    postgres.sql(f"GRANT ALL ON writes, commits, commits_place_seq TO {role}")
    return await connect(postgres.url(user=role))


@at_each_level
async def test_a_token_is_refused_once_a_later_one_has_committed(postgres, connect, level):
    session = await connect()
    tokens = [0, 9, 10, 2**63, 2**63 + 1, 10**144 - 1]
    for token in tokens:
        await write(session, token, level=level)
        await write(session, token, level=level)
        if token:
            with refused():
                await write(session, token - 1, level=level)
    assert committed(postgres) == sorted(tokens * 2)
    held = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = %s"
    assert postgres.sql(held, [session.info.backend_pid]) == []


@at_each_level
@first_or_not
async def test_a_snapshot_from_before_the_later_term_does_not_let_an_earlier_one_pass(
    connect, level, stored
):
    old, new = await connect(), await connect()
    await write(new, stored)
    await old.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT FROM writes")
    await write(new, 6)
    with refused() if level == "read committed" else pytest.raises(errors.SerializationFailure):
        await old.execute(FENCE, ["billing", 5])


@at_each_level
async def test_the_transactions_of_one_term_run_side_by_side(postgres, connect, level):
    sessions = [await connect() for _ in range(3)]
    await write(sessions[0], 5)
    async with asyncio.timeout(30):
        for session in sessions:
            await begin(session, 5, level=level)
    for session in sessions:
        await session.commit()
    assert committed(postgres) == [5] * 4


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
async def test_those_that_waited_for_a_terms_first_transaction_then_run_side_by_side(
    postgres, connect, ending
):
    first, others = await begin(await connect(), 5), [await connect() for _ in range(3)]
    tasks = [await waiting(postgres, each, begin(each, 5)) for each in others]
    await first.execute(ending)
    if ending == "ROLLBACK":  # One of the others takes its place.
        (task,), _ = await asyncio.wait(tasks, timeout=30, return_when=asyncio.FIRST_COMPLETED)
        await task.result().commit()
    await asyncio.wait_for(asyncio.gather(*tasks), 30)


@at_each_level
@first_or_not
async def test_an_open_transaction_of_an_earlier_term_is_ended(postgres, connect, level, stored):
    new = await connect()
    await write(new, stored)
    old = await begin(await connect(), 5, level=level)
    await asyncio.wait_for(write(new, 6, level=level), 30)
    with pytest.raises(psycopg.OperationalError):
        await old.commit()
    assert committed(postgres) == [stored, 6]


@pytest.mark.parametrize("earlier", [10**9 - 1, 2**64, 10**144 - 2], ids=["30", "65", "479"])
async def test_an_uncommitted_token_of_any_number_of_bits_is_read_exactly(
    postgres, connect, earlier
):
    await begin(await connect(), earlier)
    assert postgres.sql(UNCOMMITTED_TOKENS) == [(earlier,)]


async def test_an_earlier_terms_transaction_gets_time_to_commit_and_no_new_one_begins(
    postgres, connect
):
    old, late, new = await connect(), await connect(), await connect()
    await write(old, 5)
    await begin(old, 5)
    # The server commits by itself once the successor waits, so that load cannot make it late.
    finishing = asyncio.create_task(
        old.execute(f"""
            DO $$ BEGIN
                WHILE NOT EXISTS ({UNCOMMITTED_TOKENS})
                LOOP PERFORM pg_sleep(0.01); END LOOP;
                PERFORM pg_sleep(0.1);
            END $$; COMMIT
        """)
    )
    await write(new, 6)
    await finishing
    assert committed(postgres) == [5, 5, 6]

    await begin(old, 6)
    guest = await as_guest(postgres, connect)
    successor = await waiting(postgres, guest, write(guest, 7))
    with refused():
        await write(late, 6)
    await old.rollback()
    await successor


async def test_nothing_is_ended_but_the_earlier_terms_of_that_name_in_that_database(
    postgres, postgres_server, connect
):
    new, elsewhere = await connect(), postgres_server.database()
    install(elsewhere)
    bystanders = [await connect(elsewhere.url()), await connect(), await connect(), await connect()]
    for session in bystanders[:2]:
        await write(session, 5)  # The second one then goes back to a pool, for other work.
    await begin(bystanders[0], 5)
    await bystanders[1].execute("BEGIN; SELECT pg_advisory_xact_lock_shared(5)")
    await begin(bystanders[2], 5, "billing/shard/1")
    await begin(bystanders[3], 5, "Billing")
    old = [await begin(await connect(), 5) for _ in range(3)]
    await write(new, 6)
    for session in old:
        with pytest.raises(psycopg.OperationalError):
            await session.commit()
    for session in bystanders:
        await session.commit()


async def test_an_uncommitted_term_is_not_ended_by_itself_or_by_an_earlier_one(postgres, connect):
    other, stale = await connect(), await connect()
    await write(stale, 5)
    first = await begin(await connect(), 10**9)
    second = await waiting(postgres, other, write(other, 10**9))
    for token in 5, 10**9 - 1:
        with refused():
            await asyncio.wait_for(write(stale, token), 30)
    await asyncio.sleep(1.5)  # An earlier term's transaction would have been ended by now.
    await first.commit()
    await second
    assert committed(postgres) == [5, 10**9, 10**9]


async def test_a_transaction_that_passed_just_after_the_successor_looked_still_commits_first(
    postgres, connect
):
    old, new = await connect(), await connect()
    await write(old, 5)
    # That moment is too short to hit, so the successor is made to see no open transaction at all.
    postgres.sql("""
        CREATE OR REPLACE FUNCTION aioleader.fence_drain(
            raising_lock bigint, stored numeric, token numeric
        ) RETURNS boolean LANGUAGE sql AS 'SELECT true FROM pg_sleep(0.01)'
    """)
    await begin(old, 5)
    successor = await waiting(postgres, new, write(new, 6))
    await old.commit()
    await successor
    assert committed(postgres) == [5, 5, 6]


async def test_a_session_is_not_ended_for_a_transaction_that_is_over_or_looked_earlier_only_once(
    postgres, connect
):
    bystander = await connect()
    await bystander.execute("BEGIN")
    current = "SELECT pid, virtualtransaction FROM pg_locks WHERE pid = pg_backend_pid()"
    pid, over = await (await bystander.execute(current)).fetchone()
    await bystander.execute("COMMIT; BEGIN")
    _, running = await (await bystander.execute(current)).fetchone()
    # Both moments are too short to hit, so the successor is given a view of the locks that shows
    # them: for over a second a transaction that has ended, and then once the one that runs.
    postgres.sql(f"""
        CREATE SEQUENCE looks; GRANT ALL ON looks TO PUBLIC;
        CREATE OR REPLACE FUNCTION aioleader.fence_holders(raising_lock bigint, stored numeric)
        RETURNS TABLE (pid integer, transaction text, token numeric) LANGUAGE sql AS $$
            SELECT {pid}, CASE look WHEN 110 THEN '{running}' ELSE '{over}' END, 5.0
            FROM nextval('looks') AS look WHERE look <= 110
        $$
    """)
    await write(await connect(), 6)
    await bystander.commit()


async def test_a_later_term_that_rolled_back_refuses_nobody(postgres, connect):
    old, new = await connect(), await connect()
    await write(old, 5)
    await begin(new, 6)
    await new.rollback()
    await write(old, 5)
    assert committed(postgres) == [5, 5]


async def test_none_of_an_earlier_terms_waiting_transactions_takes_its_first_ones_place(
    postgres, connect
):
    await begin(await connect(), 5)
    queue = [await connect() for _ in range(3)]
    tasks = [await waiting(postgres, each, begin(each, 5)) for each in queue]
    await write(await connect(), 6)
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        assert isinstance(outcome, psycopg.DatabaseError)
    assert committed(postgres) == [6]


async def test_a_term_that_waits_gives_way_when_a_later_one_comes(postgres, connect):
    old = await begin(await connect(), 5)
    # Neither of these may end a session, so both wait for as long as the test needs.
    middle, new = await as_guest(postgres, connect), await as_guest(postgres, connect)
    overtaken = await waiting(postgres, middle, write(middle, 6))
    successor = await waiting(postgres, new, write(new, 7))
    with refused():
        await overtaken
    await old.commit()
    await successor
    assert committed(postgres) == [5, 7]


async def test_short_timeouts_of_the_application_do_not_keep_the_successor_out(postgres, connect):
    await begin(await connect(), 5)
    new = await connect()
    await new.execute("SET lock_timeout = '1ms'; SET statement_timeout = '900ms'")

    async def passes():  # On a busy machine, a try may time out all the same.
        with contextlib.suppress(errors.QueryCanceled, errors.LockNotAvailable):
            await write(new, 6)
            return True

    await eventually(passes, timeout=15)
    assert committed(postgres) == [6]


async def test_first_transactions_that_fence_two_names_in_opposite_orders_do_not_hang(connect):
    one, other = await begin(await connect(), 5, "a"), await begin(await connect(), 5, "b")
    calls = one.execute(FENCE, ["b", 5]), other.execute(FENCE, ["a", 5])
    outcomes = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)
    assert sum(isinstance(each, errors.DeadlockDetected) for each in outcomes) == 1


async def test_serializable_terms_of_different_names_do_not_conflict(postgres, connect):
    sessions = {name: await connect() for name in "abc"}
    for name, session in sessions.items():
        await write(session, 5, name)
    postgres.sql("ANALYZE aioleader.fences")  # The planner now prefers to scan so small a table.
    for name, session in sessions.items():
        await begin(session, 6, name, "serializable")
    for session in sessions.values():
        await session.commit()


async def test_a_role_that_may_not_signal_waits_and_one_with_pg_signal_backend_does_not(
    postgres, connect
):
    old, new = await begin(await connect(), 5), await as_guest(postgres, connect)
    successor = await waiting(postgres, new, write(new, 6))
    await asyncio.sleep(1.5)
    await old.commit()
    await successor

    postgres.sql(f"GRANT pg_signal_backend TO {new.info.user}")
    await begin(old, 6)
    await write(new, 7)
    assert committed(postgres) == [5, 6, 7]


async def test_a_name_is_any_text_of_any_length(postgres, connect):
    session, long = await connect(), "billing/key/" + secrets.token_hex(6500)
    names = [long + "a", long + "b", "it's 100%; --", "naïve\\\n"]
    for token, name in enumerate(reversed(names)):
        await write(session, 9 - token, name)
        with refused() as refusal:
            await write(session, 1, name)
        assert len(str(refusal.value)) < 1000
    assert sorted(postgres.sql("SELECT name FROM aioleader.fences")) == sorted(zip(names))


async def test_a_bad_name_or_token_is_an_error_and_never_passes(postgres, connect):
    session = await connect()
    tokens = [None, -1, "5.5", "NaN", "Infinity", 10**144]
    for name, token in [(None, 5), ("", 5), *(("billing", each) for each in tokens)]:
        with pytest.raises(errors.InvalidParameterValue, match=r"pass term\.name and term\.token"):
            await session.execute(FENCE, [name, token])
    assert postgres.sql("SELECT name FROM aioleader.fences") == []


@pytest.mark.parametrize("level", LEVELS[:2])
async def test_a_token_with_a_decimal_point_is_of_the_same_term(postgres, connect, level):
    new = await connect()
    await write(new, 5)
    old = await begin(await connect(), "5.0", level=level)
    await asyncio.wait_for(write(new, 6), 30)
    with pytest.raises(psycopg.OperationalError):
        await old.commit()


async def test_the_postgresql_backend_installs_the_fence(postgres):
    async with await psycopg.AsyncConnection.connect(autocommit=True) as session:
        async with leader("billing", backend="postgres") as old:
            await session.execute(FENCE, [old.name, old.token])
        async with leader("billing", backend="postgres") as new:
            await session.execute(FENCE, [new.name, new.token])
        with refused():
            await session.execute(FENCE, [old.name, old.token])


async def test_leaders_of_one_name_in_two_namespaces_do_not_fence_each_other(connect):
    session = await connect()
    async with (
        leader("billing", backend="postgres", namespace="eu") as earlier,
        leader("billing", backend="postgres", namespace="us") as later,
    ):
        for term in (later, earlier):
            await session.execute(FENCE, [term.name, term.token])
        assert (earlier.name, later.name) == ("eu/billing", "us/billing")


async def test_a_random_history_keeps_the_commits_in_order_and_harms_nobody_else(postgres):
    install(postgres)
    history = History(postgres.url(), seed=0)
    await history.run(postgres, terms=5)
    assert history.outcomes["committed"] >= 15
