"""One request's trip to another replica and back."""

import asyncio
from collections.abc import Callable
from urllib.parse import quote

import h11
from starlette.types import Receive, Scope, Send

from aioleader.fastapi import _headers, _redirects
from aioleader.fastapi._connection import Address, Connection


class Relay:
    """Sends a client's request over a connection once, and passes the response on to the client.

    Attributes:
        status: The response's status once the client has been sent its start, and 0 until then.
        answered_at: When the start of the response arrived, by the event loop's clock.
        finished: Whether the client needs nothing more: it has the whole response, or has left.
        body_began: Whether any of the request's body, or its end, may have been sent.
        accepted: The response's header `aioleader-accepted`, if it has one. "no" means that the
            other replica refused the request without running it, and the client is sent nothing.
        redirect_loops: Whether the answer redirects to https though the client had used https.
    """

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, address: Address, *, retryable: bool
    ) -> None:
        self.status, self.answered_at = 0, 0.0
        self.finished = self.body_began = self.redirect_loops = False
        self.accepted: bytes | None = None
        self._scope, self._receive, self._send, self._address = scope, receive, send, address
        self._retryable = retryable
        self._has_body = retryable or _may_have_body(scope)
        self._body_ended = asyncio.Event()

    async def run(self, connection: Connection, abort: Callable[[], None]) -> None:
        """Send the request, and pass the response on. `abort` must cancel this call. It is called
        if the client leaves before the response ends, or if the request's body cannot be sent.

        The response is read while the body is sent. A server that answers as it reads would
        otherwise wait for us, and we for it, once the sockets' buffers were full.
        """
        is_listening = await connection.send(self._head())
        # A request that may be retried has `Expect: 100-continue`. Hold its body back until the
        # server answers "100 Continue". The server may send its final response instead.
        response = await connection.receive_response() if self._retryable else None
        upload = None
        if is_listening and not isinstance(response, h11.Response):
            upload = asyncio.create_task(self._upload(connection, abort))
        try:
            while not isinstance(response, h11.Response):
                response = await connection.receive_response()
            await self._pass_on(response, connection)
            if upload and self.accepted == b"no":
                # The server refused the request, so it may be sent again. Let the upload finish,
                # since cancelling it in `receive` could lose a part of the client's body.
                await self._body_ended.wait()
        finally:
            if upload:
                upload.cancel()
                if not self._body_ended.is_set():
                    await asyncio.wait([upload])  # It must let go of the socket before that closes.
                if upload.done() and not upload.cancelled():
                    upload.result()

    async def _upload(self, connection: Connection, abort: Callable[[], None]) -> None:
        """Send the body, and then watch for the client to leave."""
        try:
            is_sent = await self._send_body(connection)
        except Exception:
            abort()
            raise
        self._body_ended.set()
        while is_sent and not self.finished:
            if (await self._receive())["type"] == "http.disconnect":
                self.finished = True
        if self.finished:
            abort()

    def _head(self) -> h11.Request:
        scope, address = self._scope, self._address
        headers = _headers.for_request(scope, retryable=self._retryable)
        length = dict(headers).get(b"content-length")
        # A request that may be retried must not run before we send its body. With a length of 0 it
        # would be complete after its headers, so we send it chunked, like one of unknown length.
        if self._has_body and (length is None or (self._retryable and not length.strip(b"0"))):
            headers = [each for each in headers if each[0] != b"content-length"]
            headers.append((b"transfer-encoding", b"chunked"))
        # The client's path is never parsed as a URL, so it cannot name another host.
        target = address.base_path + _target(scope)
        headers.insert(0, (b"host", address.netloc))
        return h11.Request(method=scope["method"], target=target, headers=headers)

    async def _send_body(self, connection: Connection) -> bool:
        """Send the request's body. Return false if the client left or the server stopped reading
        before all of it was sent."""
        self.body_began, more_body = True, self._has_body
        while more_body:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self.finished = True
                return False
            more_body = message.get("more_body", False)
            if not await connection.send(h11.Data(message.get("body", b""))):
                return False
        return await connection.send(h11.EndOfMessage())

    async def _pass_on(self, response: h11.Response, connection: Connection) -> None:
        scope, address = self._scope, self._address
        status, received = response.status_code, list(response.headers)
        self.accepted = dict(received).get(_headers.ACCEPTED) if self._retryable else None
        if self.accepted == b"no":
            return
        self.redirect_loops = status in (301, 307, 308) and any(
            _redirects.ignores_scheme(value, scope, address, _target(scope))
            for name, value in received
            if name == b"location"
        )
        headers = _headers.for_response(received, response.http_version.decode(), scope, address)
        self.status, self.answered_at = status, asyncio.get_running_loop().time()
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        while isinstance(part := await connection.receive(), h11.Data):
            body = bytes(part.data)
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        await self._send({"type": "http.response.body"})
        self.finished = True


def _may_have_body(scope: Scope) -> bool:
    """In HTTP/1 only these headers announce a body. In HTTP/2 any request may have one."""
    framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"])
    return framed or not scope.get("http_version", "1.1").startswith("1")


def _target(scope: Scope) -> bytes:
    """The path and query as the client wrote them, without the server's `root_path`. The other
    replica's server adds that again."""
    path: bytes = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    root = quote(scope.get("app_root_path", scope.get("root_path", ""))).encode()
    if (path + b"/").startswith(root + b"/"):
        path = path.removeprefix(root) or b"/"
    query: bytes = scope.get("query_string", b"")
    return path + b"?" + query if query else path
