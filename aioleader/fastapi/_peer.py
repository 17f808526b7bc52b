"""Another replica that requests are forwarded to, and the connections that are kept open to it."""

import asyncio
import ssl
from collections.abc import Callable
from contextvars import Context
from math import inf

import anyio
import httpx
from starlette.types import Receive, Scope, Send

from aioleader._component import FailureLog
from aioleader._core.names import printable
from aioleader.fastapi._authorities import Authorities
from aioleader.fastapi._network import Connection, StaleAddress
from aioleader.fastapi._refusal import Refusal
from aioleader.fastapi._relay import ERRORS, Relay

IDLE_LIMIT = 0.75
"""For how long after the start of a response its connection may be used again.

A server closes a connection that has been idle for its keep-alive timeout. A request that crosses
that close fails, and cannot be sent again, because we cannot tell whether it ran. So we give a
connection up well before any usual timeout: uvicorn's is 5 s, gunicorn's is 2 s, and both count in
whole seconds. Under traffic so light that this limit matters, a new connection costs little."""

PAUSE_AFTER_EARLY_CLOSE = 60.0
"""For how long no connection is kept once the peer has closed one within `IDLE_LIMIT`. Its
keep-alive timeout may be 0, and then every reuse would be a race."""

REPLACED_GRACE = 5.0
"""How long a peer that has been replaced has to finish its answers. It may be frozen or gone."""

_NOT_RENEWING = (
    "%s: not forwarding to %s, as its renewals are not arriving: it may have died, and another "
    "pod may have its address"
)
_REDIRECT_LOOPS = (
    "%s: the holder %s redirects an https request to https, so its client loops: make its server "
    "trust X-Forwarded-Proto from the other replicas, as with uvicorn's --forwarded-allow-ips"
)


class Peer:
    """Forwards requests to one replica. It does not know why they belong there.

    Args:
        name: The election's name, for the log.
        is_renewing: Whether the replica's renewals are arriving, so that `url` is still its own.
            Only then is a connection opened. One that is open already can lead to nobody else.
    """

    def __init__(
        self,
        name: str,
        identity: str,
        url: httpx.URL,
        authorities: Authorities,
        is_renewing: Callable[[], bool],
    ) -> None:
        self._name, self._identity, self._url = name, printable(identity), url
        self._authorities, self._is_renewing = authorities, is_renewing
        self._idle: dict[Connection, asyncio.TimerHandle] = {}  # With the timers that close them.
        self._keep_from = -inf  # Before this time, a connection serves only one request.
        self._under_way: set[anyio.CancelScope] = set()
        self._failures, self._redirect_loops = FailureLog(), FailureLog()

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> Refusal | None:
        """Send the request once. Return the refusal to answer with, if the client needs one."""
        relay = Relay(scope, receive, send, self._url)
        failure = "another replica has taken over"
        async with anyio.create_task_group() as group:
            group.start_soon(relay.cancel_when_client_leaves, group.cancel_scope)
            self._under_way.add(group.cancel_scope)
            try:
                await self._exchange(relay)
            except StaleAddress:
                self._failures.failed("not renewing", _NOT_RENEWING, self._name, self._identity)
                return Refusal.NO_LEADER
            except ERRORS as error:
                failure = type(error).__name__
                # The text of any other error may quote a header of the request.
                if isinstance(error, OSError) and error.strerror:
                    failure += f": {printable(error.strerror)}"
            finally:
                self._under_way.remove(group.cancel_scope)
                group.cancel_scope.cancel()
        if relay.status:
            self._failures.recovered()
        if relay.redirect_loops:
            self._redirect_loops.failed("loop", _REDIRECT_LOOPS, self._name, self._identity)
        elif relay.status:
            self._redirect_loops.recovered()
        if relay.finished:
            return None
        message = f"forwarding to {self._identity} at {self._url} failed: {failure}"
        if relay.status:  # Only an exception makes the server show the client a broken response.
            raise ConnectionError(message)
        self._failures.failed(failure, "%s: %s", self._name, message)
        return Refusal.UNREACHABLE

    def close(self) -> None:
        """Close the idle connections now, and each of the others when its request has ended."""
        self._stop_keeping(until=inf)

    def abandon_requests(self) -> None:
        """Give the requests that are under way a last few seconds."""
        for request in self._under_way:
            request.deadline = anyio.current_time() + REPLACED_GRACE

    async def _exchange(self, relay: Relay) -> None:
        kept = self._take_idle()
        connection = kept or await self._new_connection()
        try:
            await relay.run(connection)
        except ERRORS as error:
            if isinstance(error, ssl.SSLCertVerificationError):
                self._authorities.verification_failed()
            if kept and not relay.status:
                self._stop_keeping(until=anyio.current_time() + PAUSE_AFTER_EARLY_CLOSE)
            raise
        finally:
            # When a handler raises, uvicorn closes the connection after the 500, unannounced. And a
            # 502 or 503 may be from a mesh's sidecar, which would connect to the address again.
            is_sound = relay.finished and 0 < relay.status < 500 and connection.is_idle
            now, expiry = anyio.current_time(), relay.answered_at + IDLE_LIMIT
            if is_sound and self._keep_from <= now < expiry - 0.01:  # uvloop rounds its timers.
                self._idle[connection] = asyncio.get_running_loop().call_at(
                    expiry, self._drop, connection, context=Context()
                )
            else:
                connection.close()

    async def _new_connection(self) -> Connection:
        if not self._is_renewing():
            raise StaleAddress
        tls = await self._authorities.context() if self._url.scheme == "https" else None
        return Connection(self._url, tls, self._is_renewing)

    def _take_idle(self) -> Connection | None:
        """The most recently used comes first, so that those left over from a burst expire."""
        now = anyio.current_time()
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if now < timer.when():  # On a busy loop the timer may be overdue.
                if not connection.was_closed_by_peer():
                    return connection
                self._stop_keeping(until=now + PAUSE_AFTER_EARLY_CLOSE)
            connection.close()
        return None

    def _stop_keeping(self, until: float) -> None:
        self._keep_from = max(self._keep_from, until)
        for connection in list(self._idle):
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()
