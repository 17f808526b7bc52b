"""HTTP connections under kubernetes_asyncio's REST client. Slow to import: see `Client`."""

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
from aiohttp.client_proto import ResponseHandler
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


class _Configuration(Configuration):
    debug = False  # The property that this hides resets the levels of the application's loggers.


def build_rest_client(target: Target) -> RESTClientObject:
    """A REST client for `target`, which `HttpConnection` gives a session. Blocks."""
    proxy_headers = tuple((target.proxy_headers or {}).items())
    return _rest_client(target.tls_server_name, target.proxy, proxy_headers)


@functools.lru_cache(maxsize=4)  # A loop around `leader()` opens its backend again and again.
def _rest_client(
    tls_server_name: str | None, proxy: str | None, proxy_headers: tuple[tuple[str, str], ...]
) -> RESTClientObject:
    """The constructor reads the system's certificates, so it has to run in a thread.

    It also makes a session, for which it needs an event loop. That session is closed unused: it
    would drop idle connections after 15 s, and look up proxies and host names in the application's
    thread pool.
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
    """One connection, for one request at a time. It opens with the first, and reopens by itself.

    Each has a session of its own, because a session does not let its user choose a connection.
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
    """Replicas that are sent to different servers would each find a Lease there, and all lead."""
    response = await send(request)
    if not 300 <= response.status < 400:
        return response
    response.close()
    # A query may hold a token, and so may what comes before an @.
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
    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(
            ssl=tls,
            resolver=_Resolver(),
            keepalive_timeout=KEEP_IDLE,
            socket_factory=_socket_with_keepalive,
        )
        # A connect that is cancelled returns nothing. Only its protocol leads to its transport, and
        # aiohttp has no public hook for that.
        make_protocol = self._factory
        opening: list[ResponseHandler] = []

        def make_and_keep_protocol() -> ResponseHandler:
            opening.append(make_protocol())
            return opening[-1]

        self._factory = make_and_keep_protocol  # type: ignore[assignment]
        self._opening = opening

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        try:
            connection = await super().connect(*args, **kwargs)
        except asyncio.CancelledError:
            # If the handshake has just ended, asyncio would wait for a polite TLS shutdown. uvloop
            # may go on with TLS over the socket that it has closed, and log an error.
            for protocol in self._opening:
                if protocol.transport:
                    with suppress(AttributeError):  # See `_abort_if_dropped`.
                        protocol.transport.abort()
            raise
        finally:
            self._opening.clear()
        if transport := connection.transport:
            loop = asyncio.get_running_loop()
            connection.add_callback(lambda: _abort_if_dropped(loop, transport))
        return connection


def _abort_if_dropped(loop: asyncio.AbstractEventLoop, transport: asyncio.Transport) -> None:
    """A polite TLS shutdown would keep the socket of a dead connection open for 30 s."""

    def abort() -> None:
        with suppress(AttributeError):  # Closed twice, a TLS transport forgets its protocol.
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
    """Say what went wrong. aiohttp's own text may show a proxy's password, or our headers."""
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
