"""HTTP connections for kubernetes_asyncio's REST client.

This module is slow to import, so `Client.prepare` imports it in a thread.
"""

import asyncio
import copy
import functools
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection

from aioleader._aio import Shared, off_loop
from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader._kube.auth.home import placeholder_home
from aioleader._kube.auth.target import Target
from aioleader._kube.replies import Reply, failure

with placeholder_home():
    from kubernetes_asyncio.client import Configuration
    from kubernetes_asyncio.client.rest import RESTClientObject

Response = aiohttp.ClientResponse
ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

KEEP_IDLE = 88.0  # The API server closes an idle connection after 90 s.

# The kernel probes a connection after 30 quiet seconds, and drops it if 4 probes, 5 s apart, go
# unanswered. That sends no request. macOS calls the first option TCP_KEEPALIVE.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}

PROTOCOL_FACTORY = "_factory"  # A private attribute of aiohttp's connectors.


class _Configuration(Configuration):
    debug = False  # This hides a property whose setter resets the application's log levels.


def build_rest_client(target: Target) -> RESTClientObject:
    """Return a REST client for `target`. Each `HttpConnection` copies it. This blocks."""
    proxy_headers = tuple((target.proxy_headers or {}).items())
    return _rest_client(target.tls_server_name, target.proxy, proxy_headers)


@functools.lru_cache(maxsize=4)  # A loop around `leader()` opens its backend again and again.
def _rest_client(
    tls_server_name: str | None, proxy: str | None, proxy_headers: tuple[tuple[str, str], ...]
) -> RESTClientObject:
    """The REST client's constructor reads the system's certificates, so call this in a thread.

    It also makes an aiohttp session, for which it needs an event loop. We close that session
    unused, because it would drop idle connections after 15 s, and look up proxies and host names in
    the application's thread pool.
    """
    configuration = _Configuration()
    configuration.tls_server_name = tls_server_name
    configuration.proxy = proxy
    configuration.proxy_headers = dict(proxy_headers)

    async def build() -> RESTClientObject:
        client = RESTClientObject(configuration)
        await client.close()
        return client

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(build())


class HttpConnection:
    """One connection, for one request at a time. It opens, and reopens, when it is needed.

    Each connection has an aiohttp session of its own, because a session does not let its user
    choose a connection.
    """

    def __init__(self, rest_client: RESTClientObject, tls: ssl.SSLContext) -> None:
        self.tls = tls
        self.answered = False
        """Whether the server has answered the latest request."""
        self._client = copy.copy(rest_client)
        self._client.pool_manager = aiohttp.ClientSession(
            connector=_Connector(tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
            middlewares=(_refuse_redirect,),
        )

    async def send(
        self, method: str, url: str, query: Mapping[str, str], headers: dict[str, str], body: object
    ) -> Response:
        self.answered = False
        response: Response = await self._client.request(
            method, url, dict(query), headers, body, _preload_content=False
        )
        self.answered = True
        return response

    async def aclose(self) -> None:
        await self._client.close()


async def _refuse_redirect(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> Response:
    """Raise on a redirect. Replicas that were redirected to different servers would all lead."""
    response = await send(request)
    if not 300 <= response.status < 400:
        return response
    response.close()
    # Leave out the URL's query and its user and password, which may hold secrets.
    where = response.headers.get("Location", "").partition("?")[0].rpartition("@")[2]
    reply = Reply(response.status, {"message": f"a redirect to '{where}'"})
    raise failure(reply, request.method, request.url.path)


def _socket_with_keepalive(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    with suppress(OSError):  # Some sandboxes lack these options.
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEPALIVE.items():
            if hasattr(socket, option):
                made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return made


class _Connector(aiohttp.TCPConnector):
    """Aborts connections that are given up, where aiohttp would close them politely.

    A polite TLS shutdown waits for the server, and so keeps the socket of a dead connection open
    for 30 s. After a cancelled handshake, uvloop may also log an error about the closed socket.
    """

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(
            ssl=tls,
            resolver=_Resolver(),
            keepalive_timeout=KEEP_IDLE,
            socket_factory=_socket_with_keepalive,
        )
        # A cancelled `connect` returns nothing, so only its protocol object leads to its transport.
        # aiohttp has no public hook for that. If a later version drops the private one, requests
        # still work, and only such a connection is closed politely.
        opening: list[object] = []
        self._opening = opening
        if callable(make_protocol := getattr(self, PROTOCOL_FACTORY, None)):

            def make_and_keep_protocol(*args: object, **kwargs: object) -> object:
                opening.append(make_protocol(*args, **kwargs))
                return opening[-1]

            setattr(self, PROTOCOL_FACTORY, make_and_keep_protocol)

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        try:
            connection = await super().connect(*args, **kwargs)
        except asyncio.CancelledError:
            for protocol in self._opening:
                # There is no transport before the handshake ends, and a closed one may raise too.
                with suppress(AttributeError):
                    protocol.transport.abort()  # type: ignore[attr-defined]
            raise
        finally:
            self._opening.clear()
        if transport := connection.transport:
            loop = asyncio.get_running_loop()
            connection.add_callback(lambda: _abort_if_dropped(loop, transport))
        return connection


def _abort_if_dropped(loop: asyncio.AbstractEventLoop, transport: asyncio.Transport) -> None:
    """aiohttp is about to keep this connection for reuse, or to close it. If aiohttp closes it,
    abort it, so that its socket does not wait for a TLS shutdown."""

    def abort() -> None:
        with suppress(AttributeError):  # A TLS transport that was closed twice raises this.
            if transport.is_closing():
                transport.abort()

    if not loop.is_closed():
        loop.call_soon(abort)


@asynccontextmanager
async def _look_up(host: str, port: int, family: int) -> AsyncIterator[list[Any]]:
    yield await off_loop(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)


_lookups = Shared(_look_up)  # Connections that open together need only one thread.


class _Resolver(AbstractResolver):
    """Looks names up in a thread of its own, as the application's thread pool may be full."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        numeric = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        async with _lookups.use(host, port, family) as found:
            return [
                ResolveResult(
                    hostname=host,
                    host=str(to[0]),
                    port=port,
                    family=kind,
                    proto=proto,
                    flags=numeric,
                )
                for kind, _, proto, _, to in found
            ]

    async def close(self) -> None:
        pass


def explain(error: BaseException, server: str) -> BackendError:
    """Describe a connection error in our own words, since aiohttp's may show credentials."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "it failed verification")
        return BackendError(
            f"the certificate of {server} is not trusted ({why}): check the cluster's "
            "certificate-authority and tls-server-name",
            refused=True,
        )
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return BackendError(f"the proxy answered {error.status} for {server}")
    cause = getattr(error, "os_error", error)
    why = str(cause) if isinstance(cause, OSError) else ""
    return BackendError(f"cannot reach {server}: {printable(why) or type(cause).__name__}")
