"""The status routes. All are async, so they answer while the thread pool is full."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Response, status
from pydantic import BaseModel, Field

from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._core.names import check_address, quoted
from aioleader._election.election import Election
from aioleader._features.reports import Report
from aioleader.fastapi._started import checked_report, checked_shards_report
from aioleader.shards._shards import Shards

REPORT, HEALTHZ, ACTIVE = "/leader", "/leader/healthz", "/leader/active"


class JobReport(BaseModel):
    """One job or schedule. The replica's log has its errors."""

    state: str = Field(description="Such as idle, running, waiting, restarting, done or failed.")
    failures: int = Field(description="How often in a row it has raised on this replica.")
    last_run: datetime | None = Field(description="The slot of a schedule's last started run.")
    last_success: datetime | None = Field(description="When a schedule's run last succeeded.")
    next_run: datetime | None = Field(description="A schedule's first slot that is not started.")
    next_retry: datetime | None = Field(description="When a run that raised is tried again.")


class LeaderReport(BaseModel):
    """What this replica knows of its election. Unknown is null."""

    name: str = Field(description="The Lease's name.")
    identity: str = Field(description="This replica's identity.")
    is_leader: bool = Field(description="Whether this replica leads.")
    holder: str | None = Field(description="Who holds the Lease.")
    address: str | None = Field(
        description="The holder's address, without its query. Null without `show_address`."
    )
    error: Literal["refused", "unavailable"] | None = Field(
        description="How the backend fails. The replica's log has the details."
    )
    healthy: bool = Field(description="False when a restart would help.")
    jobs: dict[str, JobReport] = Field(description="Each job and schedule, by name.")
    holder_rank: int | None = Field(description="The holder's rank, if it gave one.")
    eligible: bool | None = Field(description="Whether this replica may lead now.")


class ShardsReport(BaseModel):
    """What this replica knows of its shards. Unknown is null."""

    name: str = Field(description="The name of the shards.")
    identity: str = Field(description="This replica's identity.")
    count: int = Field(description="The number of shards that this replica was given.")
    active_count: int | None = Field(description="The number that the replicas work by.")
    is_member: bool = Field(description="Whether this replica holds a seat.")
    owned: list[int] = Field(description="This replica's shards.")
    members: dict[str, int] = Field(description="How many shards each member has, by identity.")
    unowned: list[int] | None = Field(description="The shards that no member has.")
    waiting_reason: str | None = Field(description="Why this replica can start no shard now.")
    error: Literal["refused", "unavailable"] | None = Field(
        description="How the backend fails. The replica's log has the details."
    )
    healthy: bool = Field(description="False when a restart would help.")


def router(election: Election | Shards, *, show_address: bool = False) -> APIRouter:
    """The status routes of `election`, for `app.include_router()`.

    Each answers with the report as JSON. `GET /leader` is always 200, `/leader/healthz` is 503
    when a restart would help, and `/leader/active` is 503 on every replica but the leader. For
    `Shards` it is 503 on a replica that owns none.

    Args:
        election: What to report on.
        show_address: Whether to show the leader's `address`. The routes ask for no credentials,
            so by default it is null. The report of `Shards` has no addresses.

    Raises:
        ConfigurationError: `show_address` is not a bool.
    """
    if not isinstance(show_address, bool):  # The string "false" would count as true.
        raise ConfigurationError(f"show_address={quoted(show_address)} must be True or False")
    routes = APIRouter(tags=["leader"])
    if isinstance(election, Shards):
        endpoints = _add_shards_routes(routes, election)
    else:
        endpoints = _add_election_routes(routes, election, show_address)
    # RFC 9110 wants HEAD wherever GET is served. The server leaves out the body.
    for path, endpoint in endpoints.items():
        routes.add_api_route(path, endpoint, methods=["HEAD"], include_in_schema=False)
    return routes


def _add_election_routes(
    routes: APIRouter, election: Election, show_address: bool
) -> dict[str, Callable[..., object]]:
    @routes.get(REPORT)
    async def leader_report() -> LeaderReport:
        """What this replica knows of the election."""
        return _public(checked_report(election), show_address)

    @routes.get(HEALTHZ, responses=_unavailable(LeaderReport, "A restart would help."))
    async def leader_healthz(response: Response) -> LeaderReport:
        """For a liveness probe. It passes on followers, and during an outage of the backend."""
        report = checked_report(election)
        if not report.healthy:
            response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
        return _public(report, show_address)

    @routes.get(ACTIVE, responses=_unavailable(LeaderReport, "This replica does not lead."))
    async def leader_active(response: Response) -> LeaderReport:
        """For a load balancer that is to find the leader. It is no readiness probe."""
        report = checked_report(election)
        if not report.is_leader:
            response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
        return _public(report, show_address)

    return {REPORT: leader_report, HEALTHZ: leader_healthz, ACTIVE: leader_active}


def _add_shards_routes(routes: APIRouter, shards: Shards) -> dict[str, Callable[..., object]]:
    @routes.get(REPORT)
    async def shards_report() -> ShardsReport:
        """What this replica knows of the shards."""
        report = checked_shards_report(shards)
        fields = {name: getattr(report, name) for name in ShardsReport.model_fields}
        return ShardsReport.model_validate(fields | {"error": _public_error(report.error)})

    @routes.get(HEALTHZ, responses=_unavailable(ShardsReport, "A restart would help."))
    async def shards_healthz(response: Response) -> ShardsReport:
        """For a liveness probe. It passes with no shard, and during an outage of the backend."""
        report = await shards_report()
        if not report.healthy:
            response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
        return report

    @routes.get(ACTIVE, responses=_unavailable(ShardsReport, "This replica owns no shard."))
    async def shards_active(response: Response) -> ShardsReport:
        """For a load balancer that is to find the owners. It is no readiness probe."""
        report = await shards_report()
        if not report.owned:
            response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
        return report

    return {REPORT: shards_report, HEALTHZ: shards_healthz, ACTIVE: shards_active}


def _unavailable(model: type[BaseModel], description: str) -> dict[int | str, dict[str, Any]]:
    return {status.HTTP_503_SERVICE_UNAVAILABLE: {"model": model, "description": description}}


def _public_error(error: BackendError | None) -> Literal["refused", "unavailable"] | None:
    """An error's text names the API server and the account, and may quote a credential plugin."""
    return None if error is None else "refused" if error.refused else "unavailable"


def _public(report: Report, show_address: bool) -> LeaderReport:
    return LeaderReport(
        name=report.name,
        identity=report.identity,
        is_leader=report.is_leader,
        holder=report.holder,
        address=_public_address(report.address) if show_address else None,
        error=_public_error(report.error),
        healthy=report.healthy,
        holder_rank=report.holder_rank,
        eligible=report.eligible,
        jobs={
            name: JobReport.model_validate(job, from_attributes=True)
            for name, job in report.jobs.items()
        },
    )


def _public_address(address: str | None) -> str | None:
    with suppress(ConfigurationError):
        return urlsplit(check_address(address or ""))._replace(query="", fragment="").geturl()
    return None
