"""Which requests a follower forwards, where to, and for how long."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

import anyio
import httpx
from starlette import status
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from aioleader._component import FailureLog
from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_address, printable
from aioleader._election import Election, candidate_of
from aioleader.fastapi._authorities import Authorities
from aioleader.fastapi._headers import FORWARDED, forwards_left
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._relay import ERRORS, Relay
from aioleader.fastapi._router import ACTIVE, HEALTHZ, REPORT
from aioleader.fastapi._started import checked_report, refuse_shards

# How long a holder that has been replaced has to finish its answers. It may be frozen or gone.
REPLACED_GRACE = 5.0

_NO_ADDRESS = (
    "%s: cannot forward, as the holder %s gave no http or https address: give every replica's "
    "Election its own address="
)
_MISDIRECTED = (
    "%s: a forwarded request reached this replica, but %s leads. Unless the leader has just "
    "changed, check that each replica has an address= of its own, with one worker behind it"
)
_REDIRECT_LOOPS = (
    "%s: the holder %s redirects an https request to https, so its client loops: make its server "
    "trust X-Forwarded-Proto from the other replicas, as with uvicorn's --forwarded-allow-ips"
)


class ForwardToLeader:
    """ASGI middleware with which a follower passes requests on to the holder's `address`.

    Add it with `app.add_middleware(ForwardToLeader, election=election, paths=["/orders"])`.
    Bodies are streamed both ways. A request makes one hop at most and is never sent twice. The
    answer is 503 when no leader is known, and 502 when it cannot be reached.

    Args:
        app: The application, which serves all other paths, and these too on the leader.
        election: Whose holder gets the requests.
        paths: Each covers itself and all below it: `/orders` covers `/orders/7`.

    Raises:
        ConfigurationError: `paths` is wrong, or `election` is a `Shards`.
    """

    def __init__(self, app: ASGIApp, *, election: Election, paths: Iterable[str]) -> None:
        refuse_shards(election, "ForwardToLeader")
        self._app, self._election = app, election
        self._prefixes = _prefixes(paths)
        self._authorities = Authorities()
        self._no_address, self._misdirected = FailureLog(), FailureLog()
        self._redirect_loops, self._unreachable = FailureLog(), FailureLog()
        self._holder: str | None = None  # The one that those warnings are about.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not self._covers(scope) or self._election.is_leader:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            close = WebSocketClose(status.WS_1013_TRY_AGAIN_LATER, Refusal.NOT_LEADER.value)
            await close(scope, receive, send)
        elif refusal := await self._forward(scope, receive, send):
            error = refusal.error(checked_report(self._election).holder)
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await response(scope, receive, send)

    def _covers(self, scope: Scope) -> bool:
        path, root = scope["path"], scope.get("root_path", "")
        if f"{path}/".startswith(f"{root}/"):
            path = path.removeprefix(root)
        if path == REPORT or path.endswith((HEALTHZ, ACTIVE)):
            return False  # A probe asks about this replica.
        return f"{path}/".startswith(self._prefixes) and forwards_left(scope) != 0

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> Refusal | None:
        report = checked_report(self._election)
        if report.holder != self._holder:
            self._holder = report.holder
            self._no_address, self._misdirected = FailureLog(), FailureLog()
            self._redirect_loops, self._unreachable = FailureLog(), FailureLog()
        holder = printable(report.holder or "nobody")
        if any(name == FORWARDED for name, _ in scope["headers"]):
            self._misdirected.failed("misdirected", _MISDIRECTED, report.name, holder)
            return Refusal.NOT_LEADER
        if report.holder is None or report.holder == report.identity:  # The latter steps down.
            return Refusal.NO_LEADER
        if (leader := _url(report.address)) is None:
            self._no_address.failed("no address", _NO_ADDRESS, report.name, holder)
            return Refusal.NO_ADDRESS
        self._no_address.recovered()
        relay = Relay(scope, receive, send, leader)
        failure = await self._run(relay, report.holder)
        if relay.started:
            self._unreachable.recovered()
        if relay.redirect_loops:
            self._redirect_loops.failed("loop", _REDIRECT_LOOPS, report.name, holder)
        elif relay.started:
            self._redirect_loops.recovered()
        if relay.finished:
            return None
        message = f"forwarding to {holder} at {leader} failed: {failure}"
        if relay.started:  # Only an exception makes the server show the client a broken response.
            raise ConnectionError(message)
        self._unreachable.failed(failure, "%s: %s", report.name, message)
        return Refusal.UNREACHABLE

    async def _run(self, relay: Relay, holder: str) -> str:
        """Relay until the end, or until it is of no more use. Say why it may be unfinished."""
        failure = "another replica has taken over"
        async with anyio.create_task_group() as group:

            async def stop_after(event: Callable[[], Awaitable[None]]) -> None:
                await event()
                group.cancel_scope.cancel()

            group.start_soon(stop_after, relay.client_left)
            group.start_soon(stop_after, partial(self._replaced, holder))
            try:
                await relay.run(self._authorities)
            except ERRORS as error:
                failure = type(error).__name__
                # The text of any other error may quote a header of the request.
                if isinstance(error, OSError) and error.strerror:
                    failure += f": {printable(error.strerror)}"
            group.cancel_scope.cancel()
        return failure

    async def _replaced(self, holder: str) -> None:
        election = self._election
        changed = candidate_of(election).changed
        await changed.until(lambda: checked_report(election).holder not in (holder, None))
        await anyio.sleep(REPLACED_GRACE)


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


def _url(address: str | None) -> httpx.URL | None:
    """The address comes from the Lease, where anything may have been written."""
    with suppress(ValueError, httpx.InvalidURL):
        url = httpx.URL(check_address(address or ""))
        if url.scheme in ("http", "https") and url.host:
            return url.copy_with(query=None, fragment=None)
    return None
