"""One request's trip to the leader and back."""

import asyncio
from collections.abc import AsyncIterator
from urllib.parse import quote

import anyio
import httpcore
import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from aioleader.fastapi import _headers, _redirects
from aioleader.fastapi._network import Connection

ERRORS = (
    OSError,
    UnicodeError,
    anyio.BrokenResourceError,
    anyio.EndOfStream,
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpx.TransportError,  # What respx raises where an application's tests mock the leader.
)
"""What `Relay.run` raises when the exchange with the leader fails."""


class Relay:
    """Sends the request once, and passes the response on.

    Attributes:
        status: That of the response, once the client has been sent its start. Until then 0.
        answered_at: When that start arrived, by the event loop's clock.
        finished: Whether the client needs nothing more: it has the whole response, or has left.
        redirect_loops: Whether the leader redirected to https though the client had used that.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, leader: httpx.URL) -> None:
        self.status, self.answered_at = 0, 0.0
        self.finished = self.redirect_loops = False
        self._scope, self._receive, self._send, self._leader = scope, receive, send, leader
        self._body_read = asyncio.Event()

    async def run(self, connection: Connection) -> None:
        try:
            response = await connection.http.handle_async_request(self._request())
        except ClientDisconnect:
            self.finished = True
        else:
            await self._respond(response)

    async def cancel_when_client_leaves(self, exchange: anyio.CancelScope) -> None:
        await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.finished = True
        exchange.cancel()

    def _request(self) -> httpcore.Request:
        leader = self._leader
        headers = [(b"host", leader.netloc), *_headers.to_leader(self._scope)]
        has_body = _may_have_body(self._scope)
        if not has_body:
            self._body_read.set()
        elif all(name != b"content-length" for name, _ in headers):
            headers.append((b"transfer-encoding", b"chunked"))
        # The client's path is never parsed as a URL, so it cannot name another host.
        target = leader.raw_path.rstrip(b"/") + _target(self._scope)
        url = httpcore.URL(
            scheme=leader.scheme, host=leader.raw_host, port=leader.port, target=target
        )
        content = self._body() if has_body else None
        return httpcore.Request(self._scope["method"], url, headers=headers, content=content)

    async def _body(self) -> AsyncIterator[bytes]:
        async for chunk in Request(self._scope, self._receive).stream():
            yield chunk
        self._body_read.set()

    async def _respond(self, response: httpcore.Response) -> None:
        scope, leader = self._scope, self._leader
        version = (
            response.extensions.get("http_version", b"HTTP/1.1").decode().removeprefix("HTTP/")
        )
        headers = _headers.to_client(response.headers, version, scope, leader)
        self.redirect_loops = response.status in (301, 307, 308) and any(
            _redirects.ignores_scheme(value, scope, leader, _target(scope))
            for name, value in response.headers
            if name.lower() == b"location"
        )
        self.status, self.answered_at = response.status, anyio.current_time()
        await self._send(
            {"type": "http.response.start", "status": response.status, "headers": headers}
        )
        async for chunk in response.aiter_stream():
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        await response.aclose()  # This makes the connection ready for another request.
        await self._send({"type": "http.response.body"})
        self.finished = True


def _may_have_body(scope: Scope) -> bool:
    framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"])
    return framed or not scope.get("http_version", "1.1").startswith("1")


def _target(scope: Scope) -> bytes:
    """The path and query as the client wrote them, less the root that the leader adds again."""
    path: bytes = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    root = quote(scope.get("app_root_path", scope.get("root_path", ""))).encode()
    if (path + b"/").startswith(root + b"/"):
        path = path.removeprefix(root) or b"/"
    query: bytes = scope.get("query_string", b"")
    return path + b"?" + query if query else path
