"""Pools of connections under kubernetes_asyncio's REST client. Slow to import: see `Client`."""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection

from aioleader._aio import off_loop
from aioleader._core.errors import BackendError
from aioleader._core.names import printable
from aioleader._kube.auth.home import placeholder_home
from aioleader._kube.auth.target import Target

with placeholder_home():
    from kubernetes_asyncio.client.rest import RESTClientObject

Response = aiohttp.ClientResponse
ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

KEEP_IDLE = 88.0  # The API server closes an idle connection after 90 s.


class Pool(RESTClientObject):
    """The REST client, on a session made here.

    Its own session would read certificates on the loop, drop idle connections after 15 s, and
    look up proxies, netrc and host names in the application's thread pool.
    """

    def __init__(self, target: Target, tls: ssl.SSLContext, limit: int) -> None:
        self.tls = tls
        self.users = 0
        self.made_at = asyncio.get_running_loop().time()
        self.server_hostname = target.tls_server_name or ""
        self.proxy, self.proxy_headers = target.proxy or "", dict(target.proxy_headers or {})
        self._connector = _Connector(
            limit=limit, ssl=tls, resolver=_Resolver(), keepalive_timeout=KEEP_IDLE
        )
        self.pool_manager = aiohttp.ClientSession(
            connector=self._connector, cookie_jar=aiohttp.DummyCookieJar(), trust_env=False
        )

    async def send(
        self, method: str, url: str, query: Mapping[str, str], headers: dict[str, str], body: object
    ) -> Response:
        response: Response = await self.request(
            method, url, dict(query), headers, body, _preload_content=False
        )
        return response

    async def aclose(self) -> None:
        await self.pool_manager.close()


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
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


class _Resolver(AbstractResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await off_loop(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        numeric = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=str(to[0]), port=port, family=kind, proto=proto, flags=numeric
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
