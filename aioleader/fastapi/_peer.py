"""Another replica that requests are forwarded to, and the connections that are kept open to it."""

import asyncio
import ssl
from collections.abc import Callable
from contextvars import Context
from functools import partial
from math import inf

import attrs
from starlette.types import Receive, Scope, Send

from aioleader._core.names import printable
from aioleader._log import LogLimiter
from aioleader.fastapi._authorities import Authorities
from aioleader.fastapi._connection import ERRORS, Address, Connection
from aioleader.fastapi._relay import Relay

IDLE_LIMIT = 0.75
"""For how many seconds after the start of a response its connection may be used again.

A server closes a connection that has been idle for its keep-alive timeout. A request that crosses
that close fails, and cannot be sent again, because we cannot tell whether it ran. So we give a
connection up well before any usual timeout: uvicorn's is 5 s, gunicorn's is 2 s, and both count in
whole seconds. Under traffic so light that this limit matters, a new connection costs little."""

PAUSE_AFTER_EARLY_CLOSE = 60.0
"""For how many seconds no connection is kept once the peer has closed one within `IDLE_LIMIT`. Its
keep-alive timeout may be 0, and then every reuse would race with its close."""

REPLACED_GRACE = 5.0
"""The least time that a former leader or owner has to answer the requests that we forwarded to it.
It may be frozen or gone, and without a limit our clients would wait for ever."""

_NOT_RENEWING = (
    "%s: not forwarding to %s, as its renewals are not arriving: it may have died, and another "
    "pod may have its address"
)
_REDIRECT_LOOPS = (
    "%s: the replica %s redirects an https request to https, so its client loops: make its server "
    "trust X-Forwarded-Proto from the other replicas, as with uvicorn's --forwarded-allow-ips"
)


@attrs.frozen
class Failure:
    """Why a request got no response that could be passed on to its client."""

    cause: str
    may_have_run: bool = False


NOT_RENEWING = Failure("its renewals are not arriving")
REFUSED = Failure(
    "it does not own the key. Unless the key has just moved, check that each replica has an "
    "address= of its own, with one worker behind it"
)


class _NotRenewing(Exception):
    """The peer may have died, and another pod may have its address. No request was sent there."""


class Peer:
    """Forwards requests to one replica.

    Args:
        name: The name of the election or the shards, for the log.
        is_renewing: Whether the replica's renewals are arriving, so that `address` is still its
            own. Only then is a connection opened. An open one cannot reach another pod.
    """

    def __init__(
        self,
        name: str,
        identity: str,
        address: Address,
        authorities: Authorities,
        is_renewing: Callable[[], bool],
    ) -> None:
        self._name, self._identity, self._address = name, printable(identity), address
        self._authorities, self._is_renewing = authorities, is_renewing
        self._loop = asyncio.get_running_loop()
        # The open connections that wait to be reused, each with the timer that will close it.
        self._idle: dict[Connection, asyncio.TimerHandle] = {}
        # Until this time on the loop's clock, each connection is closed after one request.
        self._keep_from = -inf
        # The timeout of each request in flight. It has no deadline until we abandon the request.
        self._time_limits: set[asyncio.Timeout] = set()
        self._waits_for_body = False
        """Whether a response has shown that the peer has `ForwardToOwner`, which runs no request
        before its body begins. In a rollout, an older replica may have no such middleware."""
        self._failures, self._redirect_loops = LogLimiter(), LogLimiter()

    async def forward(
        self, scope: Scope, receive: Receive, send: Send, *, retryable: bool = False
    ) -> Failure | None:
        """Forward the client's HTTP request to the other replica once. Return `None` if the client
        has the response or has disconnected, and otherwise what went wrong.

        With `retryable`, the body is held back until the peer asks for it, so that after a failure
        we can tell whether the request may have run.
        """
        relay = Relay(scope, receive, send, self._address, retryable=retryable)
        limit, cause, is_connected = asyncio.timeout(None), "", False
        self._time_limits.add(limit)
        try:
            async with limit:
                kept = self._take_idle()
                connection, is_connected = kept or await self._connect(), True
                abort = partial(self._end_within, 0, limit)
                await self._exchange(relay, connection, abort, is_reused=kept is not None)
        except _NotRenewing:
            return NOT_RENEWING
        except ERRORS as error:
            is_replaced = limit.expired() and isinstance(error, TimeoutError)
            cause = "another replica has taken over" if is_replaced else _cause_of(error)
        finally:
            self._time_limits.remove(limit)
        self._waits_for_body |= relay.accepted is not None
        if relay.status:
            self._failures.reset()
        if relay.redirect_loops:
            self._redirect_loops.warn("loop", _REDIRECT_LOOPS, self._name, self._identity)
        elif relay.status:
            self._redirect_loops.reset()
        if relay.finished:
            return None
        if relay.status:
            # The client has only part of the response. Raising makes our server break the
            # connection, which is the only way to tell the client so.
            raise ConnectionError(self._describe(cause))
        if relay.accepted == b"no":
            return REFUSED
        was_held_back = retryable and self._waits_for_body and not relay.body_began
        return Failure(cause, may_have_run=is_connected and not was_held_back)

    def warn(self, failure: Failure) -> None:
        """Log why forwarding failed, when the client is about to get an error response. The same
        cause is not logged again until the other replica has answered a request."""
        if failure is NOT_RENEWING:
            self._failures.warn(failure, _NOT_RENEWING, self._name, self._identity)
        else:
            self._failures.warn(failure, "%s: %s", self._name, self._describe(failure.cause))

    def _describe(self, cause: str) -> str:
        return f"forwarding to {self._identity} at {self._address} failed: {cause}"

    def close(self) -> None:
        """Close the idle connections now, and each of the others when its request has ended."""
        self._stop_keeping(until=inf)

    def abandon_requests(self, seconds: float) -> None:
        """Called when the other replica is no longer the leader or owner. The requests that we have
        forwarded to it fail unless they finish within `seconds`, or `REPLACED_GRACE` if longer."""
        for limit in self._time_limits:
            self._end_within(max(seconds, REPLACED_GRACE), limit)

    def _end_within(self, seconds: float, limit: asyncio.Timeout) -> None:
        if not limit.expired():
            limit.reschedule(min(self._loop.time() + seconds, limit.when() or inf))

    async def _exchange(
        self, relay: Relay, connection: Connection, abort: Callable[[], None], *, is_reused: bool
    ) -> None:
        try:
            await relay.run(connection, abort)
        except ERRORS:
            if is_reused and not relay.status:
                self._stop_keeping(until=self._loop.time() + PAUSE_AFTER_EARLY_CLOSE)
            raise
        finally:
            # No connection is kept after a 5xx. When a handler raises, uvicorn closes it after the
            # 500 without saying so. A 502 or 503 may come from a service mesh's sidecar, which
            # would connect to the peer's address again even if another pod has it by then.
            is_reusable = relay.finished and relay.status < 500 and connection.prepare_for_reuse()
            now, expiry = self._loop.time(), relay.answered_at + IDLE_LIMIT
            if is_reusable and self._keep_from <= now < expiry - 0.01:  # uvloop rounds its timers.
                self._idle[connection] = self._loop.call_at(
                    expiry, self._drop, connection, context=Context()
                )
            else:
                connection.close()

    async def _connect(self) -> Connection:
        if not self._is_renewing():
            raise _NotRenewing
        tls = await self._authorities.context() if self._address.scheme == "https" else None
        try:
            connection = await Connection.open(self._address, tls)
        except ssl.SSLCertVerificationError:
            self._authorities.verification_failed()
            raise
        # Connecting can take seconds, and a dead pod's address may have begun to answer only
        # because another pod has it now.
        if not self._is_renewing():
            connection.close()
            raise _NotRenewing
        return connection

    def _take_idle(self) -> Connection | None:
        """Take the most recently used connection, so that those left over from a burst expire."""
        now = self._loop.time()
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if now < timer.when():  # On a busy loop the timer may be overdue.
                if not connection.was_closed_by_server():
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


def _cause_of(error: Exception) -> str:
    """Describe `error` for the log, by its type and any text from the operating system. Other text
    is left out, since an error from the HTTP parser may quote a header with credentials."""
    if isinstance(error, OSError) and error.strerror:
        return f"{type(error).__name__}: {printable(error.strerror)}"
    return type(error).__name__
