"""Which requests a follower forwards, and to whom."""

from collections.abc import Iterable
from functools import partial

import anyio
from starlette import status
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from aioleader._aio import Tasks
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import printable
from aioleader._election.election import Election, candidate_of
from aioleader._log import LogLimiter, log
from aioleader.fastapi._authorities import Authorities
from aioleader.fastapi._connection import Address
from aioleader.fastapi._headers import FORWARDED, forwards_left
from aioleader.fastapi._peer import Peer
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._router import ACTIVE, HEALTHZ, REPORT
from aioleader.fastapi._started import checked_report, refuse_shards

_Holder = tuple[str, str | None]
"""An identity, and the address that the Lease gives for it."""

_NO_ADDRESS = (
    "%s: cannot forward, as the holder %s gave no http or https address: give every replica's "
    "Election its own address="
)
_MISDIRECTED = (
    "%s: a forwarded request reached this replica, but %s leads. Unless the leader has just "
    "changed, check that each replica has an address= of its own, with one worker behind it"
)
_RAISED_LATE = "%s: the application raised an error after it had answered a forwarded request"


class ForwardToLeader:
    """ASGI middleware with which a follower passes requests on to the holder's `address`.

    Add it with `app.add_middleware(ForwardToLeader, election=election, paths=["/orders"])`.
    Bodies are streamed both ways. A request makes one hop at most and is never sent twice. The
    answer is 503 when no leader is known or its renewals have stopped, and 502 when it cannot be
    reached.

    Args:
        app: The application, which serves all other paths, and these too on the leader.
        election: Whose holder gets the requests.
        paths: Each covers itself and all below it: `/orders` covers `/orders/7`.

    Raises:
        ConfigurationError: `paths` is wrong, or `election` is a `Shards`.
    """

    def __init__(self, app: ASGIApp, *, election: Election, paths: Iterable[str]) -> None:
        refuse_shards(election, "ForwardToLeader")
        self._app, self._election, self._candidate = app, election, candidate_of(election)
        self._prefixes = _prefixes(paths)
        self._authorities = Authorities()
        self._peers: dict[_Holder, Peer] = {}
        self._tasks = Tasks()  # One for each peer. It ends with the election at the latest.
        self._no_address, self._misdirected = LogLimiter(), LogLimiter()
        self._warned_of: _Holder | None = None  # The holder that those warnings are about.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_covered = scope["type"] != "lifespan" and self._covers(scope)
        if is_covered and (seconds := self._time_to_await_renewal()) > 0:
            with anyio.move_on_after(seconds):
                await self._candidate.changed.until(lambda: self._time_to_await_renewal() <= 0)
        if not is_covered or self._election.is_leader:
            serve = self._serve_for_follower if _was_forwarded(scope) else self._app
            await serve(scope, receive, send)
        elif scope["type"] == "websocket":
            close = WebSocketClose(status.WS_1013_TRY_AGAIN_LATER, Refusal.NOT_LEADER.value)
            await close(scope, receive, send)
        elif refusal := await self._forward(scope, receive, send):
            error = refusal.error(checked_report(self._election).holder)
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await response(scope, receive, send)

    async def _serve_for_follower(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Log what is raised after the response, as by a background task. If uvicorn saw that
        error it would close the connection, on which the follower may have sent the next request.
        """
        is_answered = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_answered
            await send(message)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            if not is_answered:
                raise
            log.exception(_RAISED_LATE, self._election.name)

    def _covers(self, scope: Scope) -> bool:
        path, root = scope["path"], scope.get("root_path", "")
        if f"{path}/".startswith(f"{root}/"):
            path = path.removeprefix(root)
        if path == REPORT or path.endswith((HEALTHZ, ACTIVE)):
            return False  # A probe asks about this replica.
        return f"{path}/".startswith(self._prefixes) and forwards_left(scope) != 0

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> Refusal | None:
        name, holder = self._election.name, self._holder()
        if holder != self._warned_of:
            self._warned_of = holder
            self._no_address, self._misdirected = LogLimiter(), LogLimiter()
        if _was_forwarded(scope):
            leader = printable(holder[0]) if holder else "nobody"
            self._misdirected.warn("misdirected", _MISDIRECTED, name, leader)
            return Refusal.NOT_LEADER
        if holder is None or holder[0] == self._election.identity:  # In that case we step down.
            return Refusal.NO_LEADER
        if holder not in self._peers:
            identity, address = holder
            if (url := Address.parse(address)) is None:
                self._no_address.warn("no address", _NO_ADDRESS, name, printable(identity))
                return Refusal.NO_ADDRESS
            is_renewing = partial(self._is_renewing, holder)
            self._peers[holder] = Peer(name, identity, url, self._authorities, is_renewing)
            self._tasks.spawn(self._close_when_replaced(holder))
        return await self._peers[holder].forward(scope, receive, send)

    def _holder(self) -> _Holder | None:
        """Unlike the report, this has the address even while no renewals arrive."""
        driver = self._candidate.driver
        record = driver.machine.campaign.trusted_record if driver and driver.is_live else None
        return (record.spec.holder, record.address) if record and record.spec.holder else None

    def _is_renewing(self, holder: _Holder) -> bool:
        if (driver := self._candidate.driver) is None or self._holder() != holder:
            return False
        now = driver.clock.instant()
        return now.time < driver.machine.campaign.address_trusted_until(now, strict=True)

    def _time_to_await_renewal(self) -> float:
        """A replica that has just started cannot tell a living holder from a dead one until it sees
        a renewal. Requests wait for that, so that a new replica does not begin by refusing them."""
        driver, holder = self._candidate.driver, self._holder()
        if not (driver and holder and holder[1]) or self._is_renewing(holder):
            return 0
        return driver.machine.campaign.renewal_due_by - driver.clock.now()

    async def _close_when_replaced(self, holder: _Holder) -> None:
        candidate, peer = self._candidate, self._peers[holder]
        try:
            await candidate.changed.until(
                lambda: candidate.finished or self._holder() not in (holder, None)
            )
        finally:
            del self._peers[holder]
            peer.close()
        if not candidate.finished:
            peer.abandon_requests()


def _was_forwarded(scope: Scope) -> bool:
    return any(header == FORWARDED for header, _ in scope.get("headers", ()))


def _prefixes(paths: Iterable[str]) -> tuple[str, ...]:
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else []
    if listed and all(_is_prefix(path) for path in listed):
        return tuple(f"{path.rstrip('/')}/" for path in listed)
    raise ConfigurationError(
        f"paths={paths!r} must be a list of plain paths that start with '/', such as ['/orders']. "
        "Each covers all below it, so leave out '{parameters}' and '*'"
    )


def _is_prefix(path: object) -> bool:
    return isinstance(path, str) and path.startswith("/") and not set(path) & set("{*?")
