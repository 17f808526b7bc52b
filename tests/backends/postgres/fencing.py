"""Helpers for the tests of `aioleader_fence`, and a random history of terms that checks itself."""

import asyncio
import collections
import contextlib
import random

import psycopg
from psycopg.errors import SerializationFailure

from aioleader.backends._postgres.schema import setup_script

FENCE = "SELECT aioleader_fence(%s, %s)"
FENCED = "AL003"
# Behind PgBouncer, the server and the pooler each report an ended session, which psycopg does not
# expect in answer to COMMIT or ROLLBACK.
CUT_OFF = (psycopg.OperationalError, psycopg.InternalError)
LEVELS = ["read committed", "repeatable read", "serializable"]

# A deferred trigger runs at COMMIT, so `commits` has the order in which transactions committed.
_LOG = """
CREATE TABLE writes (name text, token numeric);
CREATE TABLE commits (place serial, name text, token numeric);
CREATE FUNCTION log_commit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO commits (name, token) VALUES (new.name, new.token); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER log_commit AFTER INSERT ON writes INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION log_commit();
"""


def install(database):
    """Create the fence, and a table to write to, as the database's owner."""
    with psycopg.connect(database.url()) as connection:
        connection.execute(setup_script(fence_only=True) + _LOG)


def committed(database, name="billing"):
    rows = database.sql("SELECT token FROM commits WHERE name = %s ORDER BY place", [name])
    return [token for (token,) in rows]


async def begin(connection, token, name="billing", level="read committed"):
    """Begin a transaction, pass the fence and write. The transaction is left open."""
    await connection.execute(f"BEGIN ISOLATION LEVEL {level}")
    await connection.execute(FENCE, [name, token])
    await connection.execute("INSERT INTO writes VALUES (%s, %s)", [name, token])
    return connection


async def write(connection, token, name="billing", level="read committed"):
    try:
        await begin(connection, token, name, level)
        await connection.commit()
    except psycopg.Error:
        if not connection.closed:
            await connection.rollback()
        raise


class History:
    """Terms of a few names follow each other on one pool, beside transactions with no fence.

    Earlier terms go on working, and some transactions freeze until a later term has committed.
    """

    def __init__(self, url, seed):
        self._url, self._random = url, random.Random(seed)
        self._idle = []
        # The first name's tokens soon gain a digit lock, and the last one's exceed 64 bits.
        self.tokens = {"billing": [10**9 - 2], "billing/shard/1": [1], "billing/shard/10": [2**70]}
        self._passed = dict.fromkeys(self.tokens, 0)
        self._is_over = False
        self.outcomes = collections.Counter()

    async def run(self, database, terms, workers=8):
        try:
            async with asyncio.timeout(60 + 3 * terms), asyncio.TaskGroup() as tasks:
                for _ in range(workers):
                    tasks.create_task(self._work())
                await asyncio.wait([tasks.create_task(self._lead(n, terms)) for n in self.tokens])
                self._is_over = True
        finally:
            for connection in self._idle:
                await connection.close()
        for name, tokens in self.tokens.items():
            order = committed(database, name)
            assert order == sorted(order), "an earlier term committed after a later one"
            assert set(order) >= set(tokens[1:])

    async def _lead(self, name, terms):
        for _ in range(terms):
            await asyncio.sleep(self._random.uniform(0, 0.3))
            token = self.tokens[name][-1] + self._random.choice([1, 2, 10**9, 10**20])
            self.tokens[name].append(token)
            while await self._transact(name, token, may_freeze=False) != "committed":
                pass

    async def _work(self):
        while not self._is_over:
            await asyncio.sleep(self._random.uniform(0, 0.02))
            name = self._random.choice([*self.tokens, None])
            if name:
                token = self._random.choice(self.tokens[name][-3:] + self.tokens[name][-1:] * 2)
                await self._transact(name, token, may_freeze=True)
            else:
                async with self._connection() as connection, connection.transaction():
                    await connection.execute("SELECT pg_sleep(0.005)")
                self.outcomes["without a fence"] += 1

    async def _transact(self, name, token, may_freeze):
        level = self._random.choice(LEVELS)
        async with self._connection() as connection:
            try:
                await begin(connection, token, name, level)
                # A term's first transaction holds up its others, so the newest term's must go on.
                may_freeze &= self._passed[name] >= token or self.tokens[name][-1] > token
                if may_freeze and self._random.random() < 0.05:
                    await self._freeze(name, token)
                await asyncio.sleep(self._random.choice([0, 0, 0.002, 0.02]))
                if self._random.random() < 0.1:
                    outcome = "rolled back"
                else:
                    await connection.commit()
                    self._passed[name] = max(self._passed[name], token)
                    outcome = "committed"
            except SerializationFailure:
                assert level != "read committed"
                outcome = "to be retried"
            except psycopg.Error as error:
                if not connection.closed and error.sqlstate != FENCED:
                    raise
                assert token < self.tokens[name][-1], "the latest term was refused or ended"
                outcome = "ended" if connection.closed else "refused"
            try:
                await connection.rollback()
            except CUT_OFF:
                assert token < self.tokens[name][-1], "the latest term was ended"
                await connection.close()
        self.outcomes[outcome] += 1
        return outcome

    async def _freeze(self, name, token):
        while self._passed[name] <= token and not self._is_over:
            await asyncio.sleep(0.02)

    @contextlib.asynccontextmanager
    async def _connection(self):
        """The connection that was returned last is used next, so that a wrong signal hits it."""
        options = {"autocommit": True, "prepare_threshold": None}
        idle = self._idle
        connection = (
            idle.pop() if idle else await psycopg.AsyncConnection.connect(self._url, **options)
        )
        try:
            yield connection
        finally:
            if not connection.closed:
                idle.append(connection)
