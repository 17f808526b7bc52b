"""An open PostgreSQL backend: the calls of the routines in `schema.sql`, which all users share."""

import asyncio
import json
import uuid
from collections.abc import Sequence
from contextlib import suppress

import attrs

from aioleader._core.errors import BackendError
from aioleader._core.record import Json, Record
from aioleader._core.store import Conflict, Listing, NameFilter
from aioleader._core.wire import decode, encode
from aioleader.backends._postgres.connection import Connection, Row, SchemaMissing
from aioleader.backends._postgres.pool import Lane, Pool
from aioleader.backends._postgres.schema import FORMAT, setup_script
from aioleader.backends._postgres.settings import read_settings
from aioleader.backends._postgres.watches import Query, Watches

SLOWEST_DATED_REPLY = 10.0
"""If a reply takes more seconds than this, we ignore the server's time in it. The reply may have
waited for a blocked event loop, so that time may be stale."""

PREPARE_TIMEOUT = 0.5

_READ = "SELECT namespace, name, uid, version, lease, is_deleted FROM aioleader.read($1, $2, $3)"
_WRITE = "CALL aioleader.write($1, $2, NULL)"
_NOTE_LOST_WRITES = "UPDATE aioleader.meta SET history = '';"


@attrs.frozen
class _Snapshot:
    """What one statement read for a whole batch. Each request picks its own rows from it."""

    rows: dict[tuple[str, str], Row]
    version: int


class Database:
    def __init__(self, dsn: str) -> None:
        self.settings = read_settings(dsn)
        self._reads = Lane(self._run_reads)
        self._writes = Lane(self._run_writes)
        self.watches = Watches(self.settings, self.read)
        self._pool = Pool(self.settings, [self._reads, self._writes], self.watches.make_room)
        self._now = asyncio.get_running_loop().time
        self._clock_offset: float | None = None  # The server's time of day, less the loop's time.
        self._has_written = self._is_prepared = False

    async def aclose(self) -> None:
        try:
            await self.watches.aclose()
        finally:
            await self._pool.aclose()

    def server_time(self) -> float | None:
        return None if self._clock_offset is None else self._now() + self._clock_offset

    async def prepare(self) -> None:
        """Send one deletion that is sure to conflict. A session's first write takes milliseconds
        longer, to compile the routines, which a follower would otherwise pay in a handover."""
        if not self._is_prepared:
            self._is_prepared = True
            change = _condition("", "", Record()) | {"duration": 0}  # To reach `note_duration`.
            with suppress(BackendError):  # The first real request reports a lasting failure.
                await self._pool.submit(self._writes, change, PREPARE_TIMEOUT)

    async def read(
        self, queries: Sequence[Query], timeout: float, fresh: bool = False
    ) -> list[Listing]:
        """A listing for each query, all as of one moment."""
        snapshot = await self._pool.submit(self._reads, queries, timeout, fresh=fresh)
        return [self._listing(snapshot, *query) for query in queries]

    async def write(
        self, namespace: str, name: str, record: Record, timeout: float, fresh: bool
    ) -> Record | Conflict:
        lease, uid = encode(record, name), record.uid or str(uuid.uuid4())
        metadata = lease["metadata"]
        for key in ("uid", "resourceVersion"):  # They have columns of their own.
            metadata.pop(key, None)
        change = _condition(namespace, name, record)
        change |= {"new_uid": uid, "lease": json.dumps(lease)}
        if record.spec.holder:
            change |= {"duration": record.spec.duration, "starts_work": _may_start_work(record)}
        version = await self._pool.submit(self._writes, change, timeout, fresh=fresh)
        return version if version is Conflict.CONFLICT else _decode(lease, uid, version)

    async def delete(
        self, namespace: str, name: str, record: Record, timeout: float
    ) -> Conflict | None:
        change = _condition(namespace, name, record)
        version = await self._pool.submit(self._writes, change, timeout)
        return version if version is Conflict.CONFLICT else None

    def _listing(self, snapshot: _Snapshot, namespace: str, names: NameFilter) -> Listing:
        records, unreadable = {}, {}
        for key in [(namespace, names.name)] if names.name else snapshot.rows:
            if key[0] == namespace and names.covers(key[1]) and key in snapshot.rows:
                name = key[1]
                if record := _parse(snapshot.rows[key]):
                    records[name] = record
                else:
                    unreadable[name] = (
                        f"{self.settings.place} has a corrupt row for {namespace}/{name}: stop "
                        "that Lease's candidates, and delete it from the table aioleader.leases"
                    )
        return Listing(records, snapshot.version, unreadable)

    async def _run_reads(
        self, connection: Connection, requests: Sequence[Sequence[Query]]
    ) -> list[_Snapshot]:
        names: list[Json] = []
        prefixes: list[Json] = []
        for namespace, wanted in {query for queries in requests for query in queries}:
            entry = {"namespace": namespace, "name": wanted.name or wanted.prefix}
            (names if wanted.name else prefixes).append(entry)
        arguments = json.dumps(names), json.dumps(prefixes)
        snapshot = _Snapshot({}, 0)
        # Without tables there are no Leases. A process that only reads creates nothing.
        with suppress(SchemaMissing):
            first, *rows = await self._call(connection, _READ, *arguments, set_up=self._has_written)
            snapshot = _Snapshot({}, int(first[3]))
            for row in rows:
                if row[5] == "f":
                    snapshot.rows[row[0], row[1]] = row
                elif deleted := _parse(row):
                    self.watches.report_deletion(row[0], row[1], deleted)
        return [snapshot] * len(requests)

    async def _run_writes(
        self, connection: Connection, changes: Sequence[Json]
    ) -> list[int | Conflict | BackendError]:
        sent = self._now()
        rows = await self._call(connection, _WRITE, json.dumps(changes), set_up=True)
        answer, self._has_written = json.loads(rows[0][0]), True
        if self._now() - sent <= SLOWEST_DATED_REPLY:
            self._clock_offset = answer["time"] - self._now()
        return [
            self._too_early(each["wait"])
            if "wait" in each
            else each.get("version", Conflict.CONFLICT)
            for each in answer["results"]
        ]

    async def _call(
        self, connection: Connection, sql: str, *arguments: str, set_up: bool
    ) -> list[Row]:
        """Call a routine. If the schema is missing and `set_up` is true, create it first."""
        try:
            return await connection.execute(sql, str(FORMAT), *arguments)
        except SchemaMissing:
            if not set_up:
                raise
        failure = None
        try:
            # If we wrote to these tables before, they were dropped, perhaps with a running term.
            await connection.execute(setup_script() + (_NOTE_LOST_WRITES * self._has_written))
        except BackendError as error:
            failure = error  # Harmless if another replica has just created the tables.
        try:
            return await connection.execute(sql, str(FORMAT), *arguments)
        except BackendError as error:
            raise failure or error from None

    def _too_early(self, wait: float) -> BackendError:
        return BackendError(
            f"{self.settings.place} was promoted or restored, or its tables were replaced. It may "
            "have lost a term that is still running, so no new term starts for the longest lease "
            "duration that the table aioleader.durations has for this name",
            retry_after=wait,
        )


def _condition(namespace: str, name: str, record: Record) -> Json:
    return {"namespace": namespace, "name": name, "uid": record.uid, "version": record.version}


def _decode(lease: Json, uid: str, version: int) -> Record:
    lease["metadata"] |= {"uid": uid, "resourceVersion": str(version)}
    return decode(lease)


def _parse(row: Row) -> Record | None:
    """The Lease in a row, or `None` if someone has corrupted it."""
    _, _, uid, version, lease, _ = row
    try:
        return _decode(json.loads(lease), uid, int(version))
    except (BackendError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _may_start_work(record: Record) -> bool:
    """Whether a holder's write begins a term, or reserves a further shard in its own Lease."""
    before = decode(record.source) if record.uid and record.source else Record()
    if (record.spec.holder, record.term) != (before.spec.holder, before.term):
        return True
    new, old = record.seat_note, before.seat_note
    return bool(new and new.shards.mask & ~(old.shards.mask if old else 0))
