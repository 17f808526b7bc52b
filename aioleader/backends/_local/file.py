"""The local backend's SQLite file. Its methods block; docs/protocol.md gives the format."""

import json
import os
import sqlite3
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import attrs

from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.record import Record
from aioleader._core.store import Conflict, Listing, NameFilter
from aioleader._core.wire import decode, encode
from aioleader.backends._memory import apply_write, next_version

APPLICATION_ID = int.from_bytes(b"aiol")
FORMAT = 1

Key = tuple[str, str]
"""A namespace and a name."""

Query = tuple[str, NameFilter]
"""A namespace, and which of its Leases to read."""

Rows = dict[str, bytes]
"""The JSON of Leases, by name."""

Snapshot = tuple[list[Rows], int]
"""The rows for each of some queries as of one moment, and the version of the last write."""

_FAILURES = (sqlite3.Error, OSError, ValueError, TypeError)  # Corrupt content raises the last two.

_SCHEMA = (
    "CREATE TABLE leases (namespace TEXT, name TEXT, lease TEXT, PRIMARY KEY (namespace, name))",
    "CREATE TABLE last_version (version INTEGER NOT NULL)",
    "INSERT INTO last_version VALUES (0)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class Change(NamedTuple):
    """A write of `record`, or a deletion. Either is conditional on the record's uid and version."""

    key: Key
    record: Record
    deletes: bool = False


@attrs.frozen
class LeaseFile:
    """Each call opens the file anew. A connection that stayed open would go on using a removed
    file, and its process would lead beside the holder of the new one."""

    path: Path
    setting: str = "AIOLEADER_LOCAL_PATH"
    """What the user has to change to name another file."""

    def check(self) -> None:
        """Create the file, or raise `ConfigurationError` if it cannot be used."""
        try:
            self._check_access()
            if self.change_token() is None:
                with self._transaction(0.1, writes=True) as database:
                    self._has_tables(database, create=True)
            self.read_rows([], timeout=0)
        except BackendError as error:
            if error.refused:  # If the file is only busy, the election retries.
                raise ConfigurationError(str(error)) from None

    def check_rows(self, keys: Sequence[Key], timeout: float) -> list[ConfigurationError | None]:
        """Call `check`, and return for each key an error if its row is corrupt, else `None`."""
        self.check()
        try:
            found = self.read(keys, timeout=0)
        except BackendError:
            return [None for _ in keys]
        return [
            ConfigurationError(str(each)) if isinstance(each, BackendError) else None
            for each in found
        ]

    def is_blank(self) -> bool:
        """Whether no candidate has set the file up yet."""
        try:
            status = self.path.stat()
        except OSError as error:  # A read will report any other error.
            return isinstance(error, FileNotFoundError)
        return stat.S_ISREG(status.st_mode) and status.st_size == 0

    def change_token(self) -> object:
        """A value that changes with the file. Unlike a query, it takes no lock."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def read(self, keys: Sequence[Key], timeout: float) -> list[Record | BackendError | None]:
        """For each key its Lease, or the error for a corrupt row."""
        with self._reading(timeout) as database:
            return [self._select(database, key) if database else None for key in keys]

    def read_rows(self, queries: Sequence[Query], timeout: float) -> Snapshot:
        with self._reading(timeout) as database:
            if database is None:
                return [{} for _ in queries], 0
            return [_rows(database, *query) for query in queries], _last_version(database)

    def read_rows_unlocked(self, queries: Sequence[Query]) -> Snapshot | None:
        """Like `read_rows`, but takes no lock. `None` if a write or an error got in the way.

        A reader's lock keeps every writer out, for good if its process is stopped at that moment.
        Without it we may read a write that is half done, or will be undone. SQLite keeps a journal
        beside the file for as long as a write is under way, so the journal reveals a write that
        overlaps the start or the end of our read. A write wholly within our read changes the
        version counter in the table `last_version`.
        """
        if self.is_blank():
            return [{} for _ in queries], 0
        try:
            before = self._write_token()
            if self._has_journal():
                return None
            with self._connect_unlocked() as database:
                if not self._has_tables(database, create=False):
                    return None
                snapshot = [_rows(database, *query) for query in queries], _last_version(database)
            return None if self._has_journal() or self._write_token() != before else snapshot
        except (BackendError, *_FAILURES):
            return None

    def read_listing(self, namespace: str, names: NameFilter, timeout: float) -> Listing:
        (rows,), version = self.read_rows([(namespace, names)], timeout)
        records, unreadable = {}, {}
        for name, row in rows.items():
            if record := parse_row(row):
                records[name] = record
            elif names.name:
                raise self._corrupt_row((namespace, name))
            else:
                unreadable[name] = str(self._corrupt_row((namespace, name)))
        return Listing(records, version, unreadable)

    def words_in_no_lease(self, words: Sequence[str], timeout: float) -> list[str]:
        """Return the `words` that occur in the JSON of no Lease, in any namespace."""
        query = "SELECT 1 FROM leases WHERE instr(lease, ?)"
        with self._reading(timeout) as database:
            return [
                word
                for word in words
                if not (database and database.execute(query, (word,)).fetchone())
            ]

    def write(
        self, changes: Sequence[Change], timeout: float
    ) -> list[Record | Conflict | BackendError]:
        """Make the conditional writes and deletions in order, in one transaction."""
        results: list[Record | Conflict | BackendError] = []
        with self._transaction(timeout, writes=True) as database:
            self._has_tables(database, create=True)
            version = first_version = _last_version(database)
            for key, record, deletes in changes:
                stored = self._select(database, key)
                if isinstance(stored, BackendError):
                    results.append(stored)
                    continue
                result = apply_write(stored, record, next_version(version), must_exist=deletes)
                results.append(result)
                if result is Conflict.CONFLICT:
                    continue
                version = result.version
                if deletes:
                    database.execute("DELETE FROM leases WHERE namespace = ? AND name = ?", key)
                else:
                    lease = json.dumps(encode(result, key[1]))
                    database.execute("REPLACE INTO leases VALUES (?, ?, ?)", (*key, lease))
            if version != first_version:
                database.execute("UPDATE last_version SET version = ?", (version,))
        return results

    def busy(self) -> BackendError:
        return BackendError(
            f"the Lease file {self.path} stays locked, or its disk is slow: look for a stopped "
            "process that has it open, and resume or end that"
        )

    def _write_token(self) -> object:
        """A value that changes with each write, even if the file's mtime stays the same."""
        with self._connect_unlocked() as database:
            return _last_version(database), self.change_token()

    def _has_journal(self) -> bool:
        real_path = os.path.realpath(self.path)
        return any(Path(real_path + suffix).exists() for suffix in ("-journal", "-wal"))

    def _connect_unlocked(self) -> closing[sqlite3.Connection]:
        # Not `nolock`, with which SQLite would take a live writer's journal for a dead one's, and
        # undo its write. Nor a plain `open`: closing that drops this process's locks on the file.
        return closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro&immutable=1", uri=True))

    @contextmanager
    def _reading(self, timeout: float) -> Iterator[sqlite3.Connection | None]:
        """Open the file without creating it. Yields `None` if it is absent or empty."""
        if self.is_blank():
            yield None
            return
        with self._transaction(timeout, writes=False) as database:
            yield database if self._has_tables(database, create=False) else None

    @contextmanager
    def _transaction(self, timeout: float, *, writes: bool) -> Iterator[sqlite3.Connection]:
        try:
            if writes:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            uri = f"{self.path.as_uri()}?mode={'rwc' if writes else 'rw'}"
            connection = sqlite3.connect(
                uri, timeout=min(timeout, 3600), isolation_level=None, uri=True
            )
            with closing(connection) as database:
                database.execute("PRAGMA synchronous = NORMAL")
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database
                database.execute("COMMIT")
        except _FAILURES as error:
            raise self._explain(error, writes=writes) from None

    def _has_tables(self, database: sqlite3.Connection, *, create: bool) -> bool:
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables):
            for statement in _SCHEMA if create else ():
                database.execute(statement)
            return create
        if application != APPLICATION_ID:
            raise self._refusal(f"is another program's database: move it, {self._elsewhere}")
        if version != FORMAT:
            raise self._refusal(f"has format {version}, not {FORMAT}: upgrade aioleader")
        return True

    def _check_access(self) -> None:
        try:
            status = self.path.stat()
        except OSError:
            return  # Creating it either works, or says why not.
        if not stat.S_ISREG(status.st_mode):
            raise self._refusal(f"is not a regular file: name one inside it, {self._elsewhere}")
        foreign = hasattr(os, "geteuid") and status.st_uid != os.geteuid()
        if foreign and not status.st_mode & stat.S_IWGRP:
            raise self._refusal(
                f"belongs to another user (uid {status.st_uid}): have it made writable for a "
                f"group that you share, {self._elsewhere}"
            )
        writable = os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)
        if not writable or not status.st_mode & 0o222:
            raise self._refusal(
                f"is read-only: make it and its directory writable, {self._elsewhere}"
            )

    def _explain(self, error: Exception, *, writes: bool) -> BackendError:
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            return self.busy()
        if code == "SQLITE_READONLY_DBMOVED":
            return BackendError(f"the Lease file {self.path} was removed during a write")
        access = (
            "SQLITE_READONLY",
            "SQLITE_CANTOPEN",
            "SQLITE_PERM",
            "SQLITE_FULL",
            "SQLITE_IOERR",
        )
        if isinstance(error, OSError) or code.startswith(access):
            return self._refusal(
                f"cannot be {'written' if writes else 'read'} ({error}): check its directory, "
                f"rights and disk, {self._elsewhere}"
            )
        return self._refusal(
            f"is corrupt, or is no Lease file ({error}): stop its users and remove it, "
            f"{self._elsewhere}"
        )

    def _select(self, database: sqlite3.Connection, key: Key) -> Record | BackendError | None:
        for row in _rows(database, key[0], NameFilter(key[1])).values():
            return parse_row(row) or self._corrupt_row(key)
        return None

    def _corrupt_row(self, key: Key) -> BackendError:
        return self._refusal(
            f"has a corrupt row for {key[0]}/{key[1]}: stop that Lease's candidates, and remove it "
            f"from the table 'leases', {self._elsewhere}"
        )

    def _refusal(self, problem: str) -> BackendError:
        return BackendError(f"the Lease file {self.path} {problem}", refused=True)

    @property
    def _elsewhere(self) -> str:
        return f"or set {self.setting} to another file"


def _rows(database: sqlite3.Connection, namespace: str, names: NameFilter) -> Rows:
    # A range of names is found through the primary key, so the other rows cost nothing. Rows come
    # as bytes, because SQLite would fail the whole query for one that is not UTF-8.
    first = names.name or names.prefix
    last = names.name or names.prefix + chr(sys.maxunicode)
    found = database.execute(
        "SELECT name, CAST(ifnull(lease, '') AS BLOB) FROM leases "
        "WHERE namespace = ? AND name BETWEEN ? AND ?",
        (namespace, first, last),
    )
    return dict(found.fetchall())


def parse_row(row: bytes) -> Record | None:
    """The Lease in a row, or `None` if the row is corrupt."""
    try:
        return decode(json.loads(row))
    except (BackendError, ValueError, RecursionError):
        return None


def _last_version(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT version FROM last_version").fetchone()[0])
