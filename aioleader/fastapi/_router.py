"""The status routes. All are async, so they answer while the thread pool is full."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Response, status
from pydantic import BaseModel, Field

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_address
from aioleader._election import Election
from aioleader._runtime.report import Report
from aioleader.fastapi._started import checked_report

REPORT, HEALTHZ, ACTIVE = "/leader", "/leader/healthz", "/leader/active"


class JobStatus(BaseModel):
    """One job or schedule. The replica's log has its errors."""

    state: str = Field(description="Such as idle, running, waiting, restarting, done or failed.")
    failures: int = Field(description="How often in a row it has raised on this replica.")
    last_run: datetime | None = Field(description="The slot of a schedule's last started run.")
    last_success: datetime | None = Field(description="When a schedule's run last succeeded.")
    next_run: datetime | None = Field(description="A schedule's first slot that is not started.")


class LeaderReport(BaseModel):
    """What this replica knows of its election. Unknown is null."""

    name: str = Field(description="The Lease's name.")
    identity: str = Field(description="This replica's identity.")
    is_leader: bool = Field(description="Whether this replica leads.")
    holder: str | None = Field(description="Who holds the Lease.")
    address: str | None = Field(description="The holder's address, without its query.")
    error: Literal["refused", "unavailable"] | None = Field(
        description="How the backend fails. The replica's log has the details."
    )
    healthy: bool = Field(description="False when a restart would help.")
    jobs: dict[str, JobStatus] = Field(description="Each job and schedule, by name.")


def router(election: Election) -> APIRouter:
    """The status routes of `election`, for `app.include_router()`.

    Each answers with the report as JSON. `GET /leader` is always 200, `/leader/healthz` is 503
    when a restart would help, and `/leader/active` is 503 on every replica but the leader.
    """
    routes = APIRouter(tags=["leader"])

    @routes.get(REPORT)
    async def leader_report() -> LeaderReport:
        """What this replica knows of the election."""
        return _public(checked_report(election))

    @routes.get(HEALTHZ, responses=_unavailable("A restart would help."))
    async def leader_healthz(response: Response) -> LeaderReport:
        """For a liveness probe. It passes on followers, and during an outage of the backend."""
        report = checked_report(election)
        if not report.healthy:
            response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
        return _public(report)

    @routes.get(ACTIVE, responses=_unavailable("This replica does not lead."))
    async def leader_active(response: Response) -> LeaderReport:
        """For a load balancer that is to find the leader. It is no readiness probe."""
        report = checked_report(election)
        if not report.is_leader:
            response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
        return _public(report)

    # RFC 9110 wants HEAD wherever GET is served. The server leaves out the body.
    endpoints: dict[str, Callable[..., object]] = {
        REPORT: leader_report,
        HEALTHZ: leader_healthz,
        ACTIVE: leader_active,
    }
    for path, endpoint in endpoints.items():
        routes.add_api_route(path, endpoint, methods=["HEAD"], include_in_schema=False)
    return routes


def _unavailable(description: str) -> dict[int | str, dict[str, Any]]:
    return {
        status.HTTP_503_SERVICE_UNAVAILABLE: {"model": LeaderReport, "description": description}
    }


def _public(report: Report) -> LeaderReport:
    # An error's text names the API server and the account, and may quote a credential plugin.
    error = report.error
    return LeaderReport(
        name=report.name,
        identity=report.identity,
        is_leader=report.is_leader,
        holder=report.holder,
        address=_public_address(report.address),
        error=None if error is None else "refused" if error.refused else "unavailable",
        healthy=report.healthy,
        jobs={
            name: JobStatus.model_validate(job, from_attributes=True)
            for name, job in report.jobs.items()
        },
    )


def _public_address(address: str | None) -> str | None:
    with suppress(ConfigurationError):
        return urlsplit(check_address(address or ""))._replace(query="", fragment="").geturl()
    return None
