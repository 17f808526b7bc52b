"""Election on a PostgreSQL database.

`settings.py` reads the URL. `schema.sql` has the tables, and the two routines through which all
reads and writes go. `database.py` calls those, `pool.py` gathers the calls into batches on a few
connections, and `watches.py` listens for changes. psycopg is imported only when a backend opens.
`fence.sql` is installed with the tables, but only applications call it.

No transaction stays open between statements, so a frozen process holds no lock in the database.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing
from typing import TYPE_CHECKING

from aioleader._aio import Shared, import_off_loop
from aioleader._core.errors import ConfigurationError
from aioleader._log import LogLimiter
from aioleader.backends._base import Backend, Provider

if TYPE_CHECKING:
    from aioleader._core.store import Store
    from aioleader.backends._postgres.database import Database

URL_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
"""libpq's two schemes, and SQLAlchemy's, which also name a driver."""

NO_FAST_FAILOVER = (
    "fast failover does nothing on PostgreSQL, because a closed connection does not prove that a "
    "process has ended, so a takeover after a crash will take a lease duration"
)


class PostgresBackend(Backend):
    """Keeps Leases in a PostgreSQL database, over connections of its own.

    It needs the extra `[postgres]`.

    Args:
        dsn: A URL such as `postgresql://app@db/shop`, also as SQLAlchemy spells it, or libpq's
            `key=value` form. What it leaves out comes from libpq's files and variables, such as
            `PGHOST`.
    """

    def __init__(self, dsn: str | None = None) -> None:
        # An empty string is most likely an unset variable, which must not pick another database.
        if dsn is not None and not (isinstance(dsn, str) and dsn.strip()):
            problem = "empty" if isinstance(dsn, str) else f"a {type(dsn).__name__}"
            raise ConfigurationError(
                f"dsn= is {problem}: give a string such as 'postgresql://app@db/shop', or leave it "
                "out to use PGHOST and libpq's other variables"
            )
        self._postgres = PostgresProvider((dsn or "").strip())

    @property
    def _provider(self) -> PostgresProvider:
        return self._postgres


class PostgresProvider(Provider):
    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._databases = Shared(self._open_database)
        self._warnings = LogLimiter()

    def connect(self) -> AbstractAsyncContextManager[Database]:
        """Open the database, or share it if it is open already. This checks the URL, and makes no
        connection yet."""
        return self._databases.use()

    @asynccontextmanager
    async def _open_database(self) -> AsyncIterator[Database]:
        try:
            await import_off_loop("aioleader.backends._postgres.database")
        except ImportError as error:
            raise ConfigurationError(
                f"the PostgreSQL backend cannot load psycopg ({str(error).splitlines()[0]}): "
                'install aioleader with its extra, as in pip install ".[postgres]"'
            ) from None
        from aioleader.backends._postgres.database import Database

        async with aclosing(Database(self._dsn)) as database:
            yield database

    @asynccontextmanager
    async def open(self, namespace: str | None, identity: str = "") -> AsyncIterator[Store]:
        async with self.connect() as database:
            from aioleader.backends._postgres.store import PostgresStore

            with closing(PostgresStore(database, namespace or "default")) as store:
                yield store

    @asynccontextmanager
    async def open_proofs(self, namespace: str | None, identity: str) -> AsyncIterator[None]:
        self._warnings.warn(None, NO_FAST_FAILOVER)
        yield None
