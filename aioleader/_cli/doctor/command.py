"""The flags of `aioleader doctor`, the choice of checks for the backend, and the report."""

import asyncio
import logging
from collections.abc import AsyncIterator

import attrs
import click

from aioleader._cli.doctor.findings import Finding, Verdict
from aioleader._cli.doctor.local import examine_local, lock_finding
from aioleader._cli.doctor.postgres import examine_postgres
from aioleader._cli.options import (
    Where,
    feature_options,
    output_option,
    timing_options,
    where_options,
)
from aioleader._cli.output import LONGEST_MESSAGE, Table, counted, show_json, styled
from aioleader._core.errors import BackendError, ConfigurationError, message_with_flags
from aioleader._core.names import printable
from aioleader._core.rights import FAST_FAILOVER, KEYS, SHARDS
from aioleader._core.shards.names import check_own_lease_name, check_shards_name
from aioleader._core.timing import Timing
from aioleader._log import log
from aioleader.backends import KubernetesBackend, LocalBackend, PostgresBackend
from aioleader.backends._base import provider_of
from aioleader.backends._postgres import NO_FAST_FAILOVER

COLOURS = {Verdict.OK: "green", Verdict.WARN: "yellow", Verdict.FAIL: "red"}


@click.command()
@click.argument("name")
@timing_options
@feature_options
@output_option("table")
@where_options
def doctor_command(
    name: str,
    where: Where,
    output: str,
    lease_duration: float | None,
    renew_deadline: float | None,
    retry_period: float | None,
    features: set[str],
) -> int:
    """Check that an election would work from here.

    It checks the backend, the server, each right on the Lease NAME, the round trip and a dry run
    of a write. It joins no election and stores nothing. The exit status is 1 if a check fails.

    If it finds that NAME is a set of shards and not an election, it checks as with --shards.
    """
    timing = Timing.checked(lease_duration, renew_deadline, retry_period)
    log.setLevel(logging.ERROR)  # The library's warnings would only repeat the findings.
    name = check_shards_name(name) if SHARDS in features else check_own_lease_name(name)
    examination = _examine(where, name, timing, features)
    findings = asyncio.run(_collect(examination, show=output != "json"))
    failed = sum(finding.verdict is Verdict.FAIL for finding in findings)
    if output == "json":
        show_json({"ok": not failed, "checks": [attrs.asdict(finding) for finding in findings]})
    elif failed:
        click.echo(f"\n{counted(failed, 'check')} failed.")
    else:
        click.echo(f"\nReady for {name}.")
    return 1 if failed else 0


async def _collect(examination: AsyncIterator[Finding], *, show: bool) -> list[Finding]:
    findings, table = [], Table(len(Verdict.FAIL), len("round trip"))
    async for finding in examination:
        findings.append(finding)
        if show:
            verdict = styled(finding.verdict, COLOURS[finding.verdict], bold=True)
            table.show([verdict, finding.check, printable(finding.detail, LONGEST_MESSAGE)])
            if finding.remedy:
                table.show(["", "", styled(printable(finding.remedy, LONGEST_MESSAGE), "cyan")])
    return findings


async def _examine(
    where: Where, name: str, timing: Timing, features: set[str]
) -> AsyncIterator[Finding]:
    """Yield the result of each check. A configuration or backend error ends the checks, and is
    yielded as a last, failed one."""
    try:
        async for finding in _examine_backend(where, name, timing, features):
            yield finding
    except ConfigurationError as error:
        yield Finding("settings", message_with_flags(error), Verdict.FAIL)
    except BackendError as error:
        yield Finding("server", str(error), Verdict.FAIL)


async def _examine_backend(
    where: Where, name: str, timing: Timing, features: set[str]
) -> AsyncIterator[Finding]:
    choice = where.choose()
    if isinstance(choice.backend, KubernetesBackend):
        # This loads the Kubernetes client, which would slow the start of every other command.
        from aioleader._cli.doctor.cluster import ClusterDoctor

        yield Finding("backend", f"kubernetes ({choice.why})")
        async with provider_of(choice.backend).connect() as connection:
            doctor = ClusterDoctor(connection, name, features, timing)
            async for finding in doctor.examine(namespace_given=bool(where.namespace)):
                yield finding
        return
    if isinstance(choice.backend, PostgresBackend):
        yield Finding("backend", f"postgres ({choice.why})")
        async for finding in examine_postgres(
            choice.backend, where.namespace, name, timing, features
        ):
            yield finding
        if FAST_FAILOVER in features:
            remedy = "Leave fast_failover off, and lower lease_duration if that is too long."
            yield Finding("failover", NO_FAST_FAILOVER, Verdict.FAIL, remedy)
    elif isinstance(choice.backend, LocalBackend):
        yield Finding("backend", f"local, for the processes that use its file ({choice.why})")
        async for finding in examine_local(choice.backend, where.namespace, name, timing, features):
            yield finding
        if FAST_FAILOVER in features:
            yield lock_finding(provider_of(choice.backend).path)
    else:
        yield Finding("backend", f"standalone, so every replica leads ({choice.why})", Verdict.WARN)
    if features - {FAST_FAILOVER, KEYS, SHARDS}:
        detail = "Events, the pod label and the heartbeat need Kubernetes"
        yield Finding("features", detail, Verdict.FAIL, "Use --backend kubernetes.")
