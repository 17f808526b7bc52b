"""What `ForwardToLeader` and `ForwardToOwner` share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import anyio
from starlette import status
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from aioleader._aio import Tasks
from aioleader._core.errors import LeadershipLost, LossReason
from aioleader._core.names import printable
from aioleader._core.record import Record
from aioleader._election.election import Election
from aioleader._log import LogLimiter, log
from aioleader._runtime.process.signals import beside_servers_handler
from aioleader.fastapi._authorities import Authorities
from aioleader.fastapi._checks import participant_of, warn_if_never_started
from aioleader.fastapi._connection import Address
from aioleader.fastapi._headers import forwards_left
from aioleader.fastapi._peer import Peer
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._router import ACTIVE, HEALTHZ, REPORT
from aioleader.shards._shards import Shards

_NO_ADDRESS = (
    "%s: cannot forward, as the holder %s gave no http or https address: give every replica its "
    "own address= in Election() or Shards()"
)
_SIGTERM = "%s: the web server got SIGTERM, so any work here moves once another replica can take it"
_RAISED_LATE = "%s: the application raised an error after it had answered a forwarded request"


class Holder(NamedTuple):
    """An election's leader or a shard's owner, with the address that it wrote in its Lease.

    Unlike `report()`, this has the address even while the holder's renewals are not arriving.
    """

    identity: str
    address: str | None

    @classmethod
    def of(cls, record: Record | None) -> Self | None:
        return cls(record.spec.holder, record.address) if record and record.spec.holder else None


class Forwarder(ABC):
    """An ASGI middleware that keeps a `Peer` for each replica that it forwards requests to."""

    def __init__(self, app: ASGIApp, subject: Election | Shards) -> None:
        self._app, self._subject, self._participant = app, subject, participant_of(subject)
        self._authorities = Authorities()
        self._peers: dict[Holder, Peer] = {}
        # A task for each peer, which closes its connections once that replica is no longer a leader
        # or owner, or our `Election` or `Shards` stops.
        self._tasks = Tasks()
        self._warnings = LogLimiter()

    @abstractmethod
    def _is_renewing(self, holder: Holder) -> bool:
        """Whether the renewals of `holder` are arriving, so that its address is still its own."""

    @abstractmethod
    def _is_replaced(self, holder: Holder) -> bool:
        """Whether the replica `holder` is known to have lost or given up its Lease."""

    @abstractmethod
    def _has_seen_leases(self) -> bool:
        """Whether the backend has answered a read or list since the `Election` or `Shards`
        started."""

    async def _serve_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the application's lifespan, and hand over when the server gets SIGTERM.

        A server stops listening at SIGTERM, but ends the lifespan only after its slowest request.
        If the handover waited for that, all requests that are forwarded here would fail meanwhile.
        """
        participant, signalled = self._participant, asyncio.Event()

        async def hand_over_at_sigterm() -> None:
            await signalled.wait()
            if participant.options.handle_sigterm:
                log.info(_SIGTERM, self._subject.name)
                with suppress(LeadershipLost):
                    stopped = LeadershipLost(LossReason.STOPPED)
                    await participant.on_own_loop(participant.hand_over(), if_closed=stopped)

        waiting = self._tasks.spawn(hand_over_at_sigterm())
        try:
            with beside_servers_handler(signalled.set):
                await self._app(scope, receive, send)
        finally:
            waiting.cancel()

    async def _wait_while_starting(self) -> None:
        """Hold an HTTP request until the backend has first answered. The server takes requests at
        once, but importing the backend's client and connecting can take seconds on a busy node.
        Without this wait, each new replica would begin with 503s."""
        participant = self._participant

        def is_starting() -> bool:
            has_failed = participant.driver and participant.driver.error
            return not (self._has_seen_leases() or participant.finished or has_failed)

        if is_starting():
            with anyio.move_on_after(participant.options.timing.renew_deadline):
                await participant.changed.until(lambda: not is_starting())

    def _peer(self, holder: Holder) -> Peer | None:
        """Return the `Peer` that forwards to `holder`. Warn and return `None` if it has no usable
        address."""
        if holder not in self._peers:
            name = self._subject.name
            if (address := Address.parse(holder.address)) is None:
                self._warnings.warn(holder, _NO_ADDRESS, name, printable(holder.identity))
                return None
            is_renewing = partial(self._is_renewing, holder)
            peer = Peer(name, holder.identity, address, self._authorities, is_renewing)
            self._peers[holder] = peer
            self._tasks.spawn(self._close_when_replaced(holder, peer))
        return self._peers[holder]

    async def _close_when_replaced(self, holder: Holder, peer: Peer) -> None:
        participant, now = self._participant, asyncio.get_running_loop().time
        seen_alive_at = now()

        def is_over() -> bool:
            nonlocal seen_alive_at
            if self._is_renewing(holder):
                seen_alive_at = now()
            return participant.finished or self._is_replaced(holder)

        try:
            await participant.changed.until(is_over)
        finally:
            del self._peers[holder]
            peer.close()
        if not participant.finished:
            # A replica that has handed over is still finishing its requests. One that fell silent
            # has used up most of this time, while we waited for its Lease to expire.
            peer.abandon_requests(seen_alive_at + participant.options.timing.shutdown_grace - now())

    async def _serve_forwarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request that another replica has forwarded to this one.

        An error that is raised after the response, as by a background task, is only logged. If
        uvicorn saw it, it would close the connection, which may carry the next request by then.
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
            log.exception(_RAISED_LATE, self._subject.name)

    def _refusing(self, refusal: Refusal, holder: Holder | None, scope: Scope) -> ASGIApp:
        """Return the response that refuses the request in `scope`."""
        warn_if_never_started(self._subject)
        if scope["type"] == "websocket":
            return WebSocketClose(status.WS_1013_TRY_AGAIN_LATER, refusal.value)
        error = refusal.error(holder.identity if holder else None)
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)


def forwardable_path(scope: Scope) -> str | None:
    """The path as the application's routes see it: percent-decoded, and without `root_path`.

    It is `None` for what is never forwarded: lifespan events, aioleader's status routes, and
    requests with `Max-Forwards: 0`.
    """
    if scope["type"] == "lifespan" or forwards_left(scope) == 0:
        return None
    path: str = scope["path"]
    if f"{path}/".startswith(f"{(root := scope.get('root_path', ''))}/"):
        path = path.removeprefix(root)
    is_status_route = path == REPORT or path.endswith((HEALTHZ, ACTIVE))
    # The status routes may have any prefix, but they only read. A write is the application's.
    return None if is_status_route and scope.get("method") in ("GET", "HEAD") else path


def listed_paths(paths: object) -> list[str]:
    """The option `paths` as a list. It is empty unless all are strings that start with a slash."""
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else []
    return listed if all(isinstance(each, str) and each.startswith("/") for each in listed) else []
