"""The status routes. All are async, so they answer while the thread pool is full."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Response, status
from pydantic import BaseModel, ConfigDict, Field

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_address, quoted
from aioleader._election.election import Election
from aioleader._features.reports import Report
from aioleader.fastapi._checks import warn_if_never_started
from aioleader.shards._shards import Shards

REPORT, HEALTHZ, ACTIVE = "/leader", "/leader/healthz", "/leader/active"


class JobReport(BaseModel):
    """One job or schedule. With `Shards`, it is summed up over the shards that this replica owns.
    The replica's log has its errors."""

    model_config = ConfigDict(from_attributes=True)

    state: str = Field(description="Such as idle, running, waiting, paused, restarting or done.")
    failures: int = Field(description="How often in a row it has failed.")
    last_run: datetime | None = Field(description="When a schedule's last started run was due.")
    last_success: datetime | None = Field(description="When a schedule's run last succeeded.")
    next_run: datetime | None = Field(description="When a schedule's next run is due.")
    next_retry: datetime | None = Field(description="When a run that raised is tried again.")
    paused: bool = Field(description="Whether a schedule is paused.")
    paused_since: datetime | None = Field(description="When it was paused.")
    running_since: datetime | None = Field(description="When a schedule's try in progress began.")
    last_duration: float | None = Field(description="The seconds that its last try took.")
    last_outcome: str | None = Field(
        description="How that try ended: succeeded, failed, timed_out, cancelled or interrupted."
    )
    last_failure: datetime | None = Field(description="When a try last raised or timed out.")
    last_failure_type: str | None = Field(description="The name of that exception's type.")


class ReplicaReport(BaseModel):
    """What the routes show for both elections and shards. They ask for no credentials, so a field
    of the library's report is shown only if it is listed in one of these models."""

    name: str = Field(description="The name of the election or the shards.")
    identity: str = Field(description="This replica's identity.")
    error: Literal["refused", "unavailable"] | None = Field(
        description="How the backend fails. The replica's log has the details."
    )
    healthy: bool = Field(description="False when a restart would help.")
    jobs: dict[str, JobReport] = Field(description="Each job and schedule, by name.")
    eligible: bool | None = Field(description="Whether this replica may take on work now.")


class LeaderReport(ReplicaReport):
    """What this replica knows of its election. Unknown is null."""

    is_leader: bool = Field(description="Whether this replica leads.")
    holder: str | None = Field(description="Who holds the Lease.")
    address: str | None = Field(
        description="The holder's address, without its query. Null without `show_address`."
    )
    holder_rank: int | None = Field(description="The holder's rank, if it gave one.")


class ShardsReport(ReplicaReport):
    """What this replica knows of its shards. Unknown is null."""

    count: int = Field(description="The number of shards that this replica was given.")
    active_count: int | None = Field(description="The number of shards that is in use.")
    is_member: bool = Field(description="Whether this replica holds its own Lease (a seat).")
    owned: list[int] = Field(description="This replica's shards.")
    members: dict[str, int] = Field(description="How many shards each member has, by identity.")
    unowned: list[int] | None = Field(description="The shards that no member has.")
    waiting_reason: str | None = Field(description="Why this replica can start no shard now.")
    failing: int = Field(description="On how many of its keys or shards a job is failing.")
    keys_listed: int | None = Field(description="How many keys the current list of keys has.")
    keys_owned: int | None = Field(description="How many of those this replica works on.")
    keys_error: str | None = Field(description="The type of the error of the last call of `keys`.")


def router(election: Election | Shards, *, show_address: bool = False) -> APIRouter:
    """The status routes of `election`, for `app.include_router()`.

    Each answers with the report as JSON. `GET /leader` is always 200, `/leader/healthz` is 503 when
    a restart would help, and `/leader/active` is 503 on every replica but the leader. For `Shards`,
    `/leader/active` is 503 on a replica that owns no shard.

    Args:
        show_address: Whether to show the leader's `address`. The routes ask for no credentials,
            so by default it is null. The report of `Shards` has no addresses.
    """
    if not isinstance(show_address, bool):  # The string "false" would count as true.
        raise ConfigurationError(f"show_address={quoted(show_address)} must be True or False")
    routes = APIRouter(tags=["leader"])
    model = ShardsReport if isinstance(election, Shards) else LeaderReport
    kind = "shards" if isinstance(election, Shards) else "leader"

    def endpoint(passes: Callable[[Any], object]) -> Callable[[Response], Awaitable[ReplicaReport]]:
        async def answer(response: Response) -> ReplicaReport:
            report = _public_report(election, model, show_address)
            if not passes(report):
                response.status_code = status.HTTP_503_SERVICE_UNAVAILABLE
            return report

        return answer

    for path, name, description, passes, unavailable in _ROUTES:
        failing = {"model": model, "description": unavailable}
        routes.add_api_route(
            path,
            endpoint(passes),
            name=f"{kind}_{name}",
            description=description,
            response_model=model,
            responses={status.HTTP_503_SERVICE_UNAVAILABLE: failing} if unavailable else None,
        )
    # RFC 9110 wants HEAD wherever GET is served. The server leaves out the body.
    for path, _, _, passes, _ in _ROUTES:
        routes.add_api_route(
            path, endpoint(passes), methods=["HEAD"], response_model=model, include_in_schema=False
        )
    return routes


_ROUTES: list[tuple[str, str, str, Callable[[Any], object], str | None]] = [
    (REPORT, "report", "What this replica knows.", lambda report: True, None),
    (
        HEALTHZ,
        "healthz",
        "For a liveness probe. It passes with no work, and during an outage of the backend.",
        lambda report: report.healthy,
        "A restart would help.",
    ),
    (
        ACTIVE,
        "active",
        "For a load balancer that is to find the replicas with work. It is no readiness probe.",
        lambda report: report.owned if isinstance(report, ShardsReport) else report.is_leader,
        "This replica does not lead, or owns no shard.",
    ),
]
"""For each route: its path, name and description, when it answers 200, and what a 503 means."""


def _public_report(
    subject: Election | Shards, model: type[ReplicaReport], show_address: bool
) -> ReplicaReport:
    warn_if_never_started(subject)
    report = subject.report()
    fields = {name: getattr(report, name) for name in model.model_fields}
    # The routes are public, so hide the error's text. It names the API server and the account, and
    # may quote the output of a credential plugin.
    if report.error:
        fields["error"] = "refused" if report.error.refused else "unavailable"
    if isinstance(report, Report):
        fields["address"] = _public_address(report.address) if show_address else None
    else:
        # Show only a count and an error's type: keys are often customers' names, and the text of
        # an error may quote one.
        fields["failing"] = len(report.failing)
        fields["keys_error"] = (
            None if report.keys_error is None else type(report.keys_error).__name__
        )
    return model.model_validate(fields)


def _public_address(address: str | None) -> str | None:
    """The address without its query, which may hold a secret. A garbled one is not shown."""
    with suppress(ConfigurationError):
        return urlsplit(check_address(address or ""))._replace(query="", fragment="").geturl()
    return None
