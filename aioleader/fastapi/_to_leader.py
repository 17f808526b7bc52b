"""Forwarding from a follower to the leader."""

from collections.abc import Iterable

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import printable, quoted
from aioleader._election.election import Election, candidate_of
from aioleader.fastapi._checks import check_election
from aioleader.fastapi._forward import Forwarder, Holder, forwardable_path, listed_paths
from aioleader.fastapi._headers import forwarded_as
from aioleader.fastapi._peer import NOT_RENEWING
from aioleader.fastapi._refusal import Refusal

_MISDIRECTED = (
    "%s: a forwarded request reached this replica, but %s leads. Unless the leader has just "
    "changed, check that each replica has an address= of its own, with one worker behind it"
)


class ForwardToLeader(Forwarder):
    """ASGI middleware with which a follower passes requests on to the holder's `address`.

    Bodies are streamed both ways. A request makes one hop at most and is never sent twice.

    It also makes the leader
    [hand over as soon as the server gets SIGTERM](fastapi.md#handing-over-at-sigterm).

    Args:
        paths: The paths to forward. Each covers all below it too: `/orders` covers `/orders/7`.
    """

    def __init__(self, app: ASGIApp, *, election: Election, paths: Iterable[str]) -> None:
        check_election(election, "ForwardToLeader")
        super().__init__(app, election)
        self._election, self._candidate = election, candidate_of(election)
        listed = listed_paths(paths)
        if not listed or set("".join(listed)) & set("{*?"):
            raise ConfigurationError(
                f"paths={quoted(paths)} must be a list of plain paths that start with '/', such as "
                "['/orders']. Each covers all below it, so leave out '{parameters}' and '*'"
            )
        self._prefixes = tuple(f"{path.rstrip('/')}/" for path in listed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._serve_lifespan(scope, receive, send)
            return
        path = forwardable_path(scope)
        is_covered = path is not None and f"{path}/".startswith(self._prefixes)
        if is_covered:
            await self._wait_while_starting()
            if (seconds := self._time_to_await_renewal()) > 0:
                with anyio.move_on_after(seconds):
                    await self._candidate.changed.until(lambda: self._time_to_await_renewal() <= 0)
        if not is_covered or self._election.is_leader:
            serve = self._serve_forwarded if forwarded_as(scope) else self._app
            await serve(scope, receive, send)
        elif refusal := await self._forward(scope, receive, send):
            await self._refusing(refusal, self._holder(), scope)(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> Refusal | None:
        """Send the request to the leader. Return the refusal to answer with, if one is needed."""
        holder = self._holder()
        if scope["type"] == "websocket":
            return Refusal.NOT_LEADER
        if forwarded_as(scope):
            leader = printable(holder.identity) if holder else "nobody"
            self._warnings.warn(("misdirected", holder), _MISDIRECTED, self._election.name, leader)
            return Refusal.NOT_LEADER
        # If the Lease names this replica though it does not lead, it is giving the Lease up.
        if holder is None or holder.identity == self._election.identity:
            return Refusal.NO_LEADER
        if (peer := self._peer(holder)) is None:
            return Refusal.NO_ADDRESS
        if (failure := await peer.forward(scope, receive, send)) is None:
            return None
        peer.warn(failure)
        return Refusal.NO_LEADER if failure is NOT_RENEWING else Refusal.UNREACHABLE

    def _holder(self) -> Holder | None:
        driver = self._candidate.driver
        if driver is None or not driver.is_live:
            return None
        return Holder.of(driver.machine.campaign.trusted_record)

    def _has_seen_leases(self) -> bool:
        driver = self._candidate.driver
        return driver is not None and driver.machine.campaign.view.observations > 0

    def _is_replaced(self, holder: Holder) -> bool:
        return self._holder() not in (holder, None)

    def _is_renewing(self, holder: Holder) -> bool:
        if (driver := self._candidate.driver) is None or self._holder() != holder:
            return False
        now = driver.clock.instant()
        return now.time < driver.machine.campaign.address_trusted_until(now, strict=True)

    def _time_to_await_renewal(self) -> float:
        """The seconds that a request should wait for the holder's next renewal. A replica that has
        just started cannot tell a living holder from a dead one until it sees a renewal. Requests
        wait for that, so that a new replica does not begin by refusing them."""
        driver, holder = self._candidate.driver, self._holder()
        if not (driver and holder and holder.address) or self._is_renewing(holder):
            return 0
        return driver.machine.campaign.renewal_due_by - driver.clock.now()
