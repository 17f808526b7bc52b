"""The checks of `aioleader doctor` on PostgreSQL. None of them creates or changes anything."""

import shlex
from collections.abc import AsyncIterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from aioleader._aio import move_on_after
from aioleader._cli.doctor.findings import Finding, Verdict, lease_findings, with_detected_shards
from aioleader._cli.retries import TIMEOUT, retrying
from aioleader._core.errors import BackendError
from aioleader._core.timing import Timing
from aioleader.backends import PostgresBackend
from aioleader.backends._base import provider_of
from aioleader.backends._postgres.schema import FORMAT

if TYPE_CHECKING:
    from aioleader.backends._postgres.connection import Connection
    from aioleader.backends._postgres.settings import Settings

_SERVER = """
SELECT current_setting('server_version'), pg_is_in_recovery(),
    current_setting('transaction_read_only'), current_setting('fsync'),
    current_setting('synchronous_standby_names'), (SELECT count(*) FROM pg_stat_replication)
"""

# This reads only the catalog, so it works for a role that has no rights on the schema.
_RIGHTS = """
SELECT current_user, count(*) FILTER (WHERE c.relname IN ('leases', 'meta')) = 2,
    bool_and(has_schema_privilege(n.oid, 'USAGE')
        AND has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'INSERT')
        AND has_table_privilege(c.oid, 'UPDATE') AND has_table_privilege(c.oid, 'DELETE')),
    coalesce(bool_and(has_schema_privilege(n.oid, 'CREATE')),
        has_database_privilege(current_database(), 'CREATE'))
FROM pg_namespace n
LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relkind = 'r'
WHERE n.nspname = 'aioleader'
"""


async def examine_postgres(
    backend: PostgresBackend, namespace: str | None, name: str, timing: Timing, features: set[str]
) -> AsyncIterator[Finding]:
    yield Finding("namespace", f"{namespace} (--namespace)" if namespace else "default")
    provider = provider_of(backend)
    async with provider.connect() as database, provider.open(namespace) as store:
        findings = await retrying(partial(_examine_server, database.settings))
        for finding in findings:
            yield finding
        if all(finding.verdict is not Verdict.FAIL for finding in findings):
            features = await with_detected_shards(store, name, features)
            async for finding in lease_findings(store, name, timing, features):
                yield finding


async def _examine_server(settings: "Settings") -> list[Finding]:
    # These modules need psycopg, which is optional. Opening the backend has already checked for it.
    from aioleader.backends._postgres.connection import Connection
    from aioleader.backends._postgres.watches import NO_NOTIFICATIONS, notifications_arrive

    with move_on_after(TIMEOUT), closing(await Connection.open(settings)) as connection:
        findings = await _server_findings(connection, settings)
        findings += await _schema_findings(connection)
        if any(finding.verdict is Verdict.FAIL for finding in findings):
            return findings
        if await notifications_arrive(connection, settings):
            return [*findings, Finding("notify", "notifications arrive")]
        remedy = "For faster handovers, connect directly or through a pooler in session mode."
        return [*findings, Finding("notify", NO_NOTIFICATIONS, Verdict.WARN, remedy)]
    raise BackendError(f"{settings.place} did not answer within {TIMEOUT:g} s")


async def _server_findings(connection: "Connection", settings: "Settings") -> list[Finding]:
    ((version, standby, read_only, fsync, synchronous, standbys),) = await connection.execute(
        _SERVER
    )
    server = f"{settings.place}, version {version}"
    if standby == "t":
        return [Finding("server", f"{server}, is a standby", Verdict.FAIL, "Name the primary.")]
    if read_only == "on":
        remedy = "Turn default_transaction_read_only off, or name another server."
        return [Finding("server", f"{server}, is read-only", Verdict.FAIL, remedy)]
    findings = [Finding("server", f"{server}, is a writable primary")]
    if fsync == "off":
        detail = "fsync is off, so a crash of the server's machine can lose terms and saves"
        findings.append(Finding("durability", detail, Verdict.WARN, "Turn fsync on."))
    if int(standbys) and not synchronous:
        detail = "replication is asynchronous, so a promotion can lose the latest saves"
        findings.append(
            Finding("durability", detail, Verdict.WARN, "Set synchronous_standby_names.")
        )
    return findings


async def _schema_findings(connection: "Connection") -> list[Finding]:
    ((role, has_tables, may_use, may_create),) = await connection.execute(_RIGHTS)
    remedy = f"Have an administrator run what `aioleader schema --role {shlex.quote(role)}` prints."
    if has_tables != "t":
        if may_create == "t":
            return [Finding("schema", "not there yet; the first candidate creates it")]
        return [Finding("schema", f"not there, and {role} may not create it", Verdict.FAIL, remedy)]
    if may_use != "t":
        detail = f"{role} may not read and write the tables in the schema aioleader"
        return [Finding("rights", detail, Verdict.FAIL, remedy)]
    ((found,),) = await connection.execute("SELECT coalesce(max(format), 0) FROM aioleader.meta")
    if int(found) > FORMAT:
        detail = f"it has format {found}, and this version knows only format {FORMAT}"
        return [Finding("schema", detail, Verdict.FAIL, "Upgrade aioleader.")]
    return [Finding("schema", f"format {found}"), Finding("rights", f"{role} may read and write")]
