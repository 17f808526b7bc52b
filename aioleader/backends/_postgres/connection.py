"""One connection to PostgreSQL, and what its errors mean to a user.

Statements go through `psycopg.pq`, and not through a cursor. A cursor's statement that is cancelled
first asks the server to stop it, and waits for that. Across a dead network, that would hold up an
election's exit for seconds.
"""

import asyncio
import os
import shlex
from concurrent.futures import Future

import psycopg
from psycopg import pq

from aioleader._aio import off_loop
from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader.backends._postgres.schema import FORMAT
from aioleader.backends._postgres.settings import Settings

Row = tuple[str, ...]
"""Values in PostgreSQL's text form. NULL is the empty string."""

_MISSING_OBJECT = ("3F000", "42P01", "42883")  # The codes for a schema, a table and a routine.

_STANDBY = "That is a standby: name the primary, or all servers with commas between them"
_TOO_MANY = "Raise that limit, or close other connections: each process needs up to four"
_LOGIN = "Check the user and the password, and the server's pg_hba.conf"

# Each row has an SQLSTATE or a phrase, whether someone has to act, and the remedy. libpq gives no
# SQLSTATE when it fails to connect, so those errors are known only by their text.
_REMEDIES = (
    ("hot standby", False, _STANDBY),
    ("AL002", True, f"This version knows only format {FORMAT}: upgrade aioleader"),
    ("42501", True, "Have an administrator run what `aioleader schema --role {user}` prints"),
    ("25006", True, "Name a writable primary, or turn default_transaction_read_only off"),
    ("42P10", False, "The table has no primary key: wait for its restore to finish"),
    ("55P03", False, "Look in pg_stat_activity for a session that locks aioleader's tables, or "
     "that waits for a synchronous standby"),
    ("authentication failed", True, _LOGIN),
    ("no password supplied", True, _LOGIN),
    ("pg_hba.conf", True, _LOGIN),
    ("not permitted to log in", True, _LOGIN),
    ("permission denied for database", True, "Grant that role CONNECT on the database"),
    ('" does not exist', True, "Create it, or name another"),
    ("no such database", True, "Add it to the pooler, or name another"),
    ("too many c", False, _TOO_MANY),
    ("connection slots", False, _TOO_MANY),
)  # fmt: skip


class SchemaMissing(BackendError):
    """The database lacks some of what `schema.sql` creates."""


class Connection:
    """Runs one statement at a time. After an error or a cancellation, it has to be closed."""

    def __init__(self, settings: Settings, connection: psycopg.Connection) -> None:
        self._settings, self._connection = settings, connection
        self._pq, self._owner = connection.pgconn, os.getpid()

    @classmethod
    async def open(cls, settings: Settings) -> "Connection":
        """Connect in a thread, as looking up the host and hashing the password both block."""

        opened: Future[Connection] = Future()

        def connect() -> BackendError | None:
            try:
                conninfo = psycopg.conninfo.make_conninfo("", **settings.parameters)
                connection = psycopg.Connection.connect(conninfo, autocommit=True)
            except (psycopg.Error, OSError, UnicodeError) as error:
                # Return our error. If it were raised here, it would keep psycopg's error as its
                # context, and that may hold the password.
                return _explain(settings, str(error))
            opened.set_result(cls(settings, connection))
            return None

        try:
            failure = await off_loop(connect)
        except asyncio.CancelledError:
            opened.add_done_callback(lambda _: opened.result().close())  # The thread runs on.
            raise
        if failure:
            raise failure
        return opened.result()

    @property
    def announced_pid(self) -> int:
        """The server's process id, as sent at login. A connection pooler makes one up."""
        return self._pq.backend_pid

    def close(self) -> None:
        if os.getpid() == self._owner:  # A forked child would end its parent's session.
            self._connection.close()

    def has_ended(self) -> bool:
        """Whether the server has closed this idle connection."""
        try:
            self._pq.consume_input()  # This may read only the server's last message.
            self._pq.consume_input()
        except psycopg.Error:
            return True
        return False

    async def execute(self, sql: str, *parameters: str) -> list[Row]:
        """Run `sql` as one transaction. Without parameters, it may have several statements."""
        results = []
        try:
            if parameters:
                self._pq.send_query_params(sql.encode(), [each.encode() for each in parameters])
            else:
                self._pq.send_query(sql.encode())
            while self._pq.flush():
                await self._receive(or_writable=True)
            while True:
                while self._pq.is_busy():
                    await self._receive()
                if (result := self._pq.get_result()) is None:
                    break
                results.append(result)
        except psycopg.Error as error:
            # The rows can arrive before the commit, so they alone confirm nothing. If there is an
            # error among the results, it says better why the server closed the connection.
            if all(result.status != pq.ExecStatus.FATAL_ERROR for result in results):
                raise _explain(self._settings, str(error)) from None
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY)
                code = result.error_field(pq.DiagnosticField.SQLSTATE)
                raise _explain(self._settings, _text(message or result.error_message), _text(code))
        last = results[-1]
        return [
            tuple(_text(last.get_value(row, column)) for column in range(last.nfields))
            for row in range(last.ntuples)
        ]

    async def notifications(self) -> list[str]:
        """Wait for notifications, and return their payloads. Unlike `execute`, this is safe to
        cancel."""
        try:
            while not (found := list(iter(self._pq.notifies, None))):
                await self._receive()
        except psycopg.Error as error:
            raise _explain(self._settings, str(error)) from None
        return [_text(each.extra) for each in found]

    async def _receive(self, *, or_writable: bool = False) -> None:
        loop, socket = asyncio.get_running_loop(), self._pq.socket
        ready = asyncio.Event()
        loop.add_reader(socket, ready.set)
        if or_writable:
            loop.add_writer(socket, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(socket)
            if or_writable:
                loop.remove_writer(socket)
        self._pq.consume_input()


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _explain(settings: Settings, message: str, code: str = "") -> BackendError:
    text = f"{settings.place}: {printable(' '.join(message.split()), 600).removesuffix('.')}"
    if code in _MISSING_OBJECT:
        return SchemaMissing(f"{text}. Run the SQL that `aioleader schema` prints", refused=True)
    for sign, refused, remedy in _REMEDIES:
        if sign == code or sign in message:
            remedy = remedy.format(user=shlex.quote(printable(settings.user)))
            return BackendError(f"{text}. {remedy}", refused=refused)
    return BackendError(text)
