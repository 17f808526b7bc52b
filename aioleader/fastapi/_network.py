"""An HTTP connection to the leader that can still be read after a write has failed.

A leader may answer before it has the whole request, as with 413, and then close. The next write
fails, and an asyncio transport closes its socket at that, with the answer unread. So httpcore is
given a plain socket here. It goes on to read the answer by itself when a write has failed.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import httpcore
import httpx
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from aioleader._aio import off_loop

CONNECT_TIMEOUT = 5.0
"""For the connection, and again for its TLS handshake. Nothing else here has a time limit."""

READ_SIZE = 256 * 1024
"""As much as asyncio reads at once. With httpcore's 64 KiB, a large response costs more CPU."""


class StaleAddress(Exception):
    """The address may belong to someone else by now. Nothing was sent to it."""


class Connection(httpcore.AsyncNetworkBackend):
    """Connects at its first request. It has no proxy variables, netrc, cookies or retries.

    Args:
        is_trusted: Asked once the connection is made. That can take seconds, and a dead pod's
            address may begin to answer only because another pod has it now.
    """

    def __init__(
        self, url: httpx.URL, tls: ssl.SSLContext | None, is_trusted: Callable[[], bool]
    ) -> None:
        origin = httpcore.URL(scheme=url.scheme, host=url.raw_host, port=url.port).origin
        self.http = httpcore.AsyncHTTPConnection(origin, tls, network_backend=self)
        self._is_trusted = is_trusted
        self._socket: socket.socket | None = None

    @property
    def is_idle(self) -> bool:
        """Whether its last exchange was complete, and the server has offered to keep it open."""
        return self._socket is not None and self.http.is_available()

    def was_closed_by_peer(self) -> bool:
        """Between requests, there is something to read only if the server has given it up."""
        try:
            if self._socket:
                self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> "_Stream":
        with anyio.fail_after(CONNECT_TIMEOUT):
            *others, last = await _resolve(host, port)
            for family, *_details, address in others:
                with suppress(OSError):
                    return await self._connect(family, address)
            return await self._connect(last[0], last[-1])

    async def _connect(self, family: socket.AddressFamily, address: tuple[Any, ...]) -> "_Stream":
        self.close()
        plain = self._socket = socket.socket(family)
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await asyncio.get_running_loop().sock_connect(plain, address)
        if not self._is_trusted():
            raise StaleAddress
        return _Stream(_Socket(plain))


async def _resolve(host: str, port: int) -> list[tuple[Any, ...]]:
    """An IP address needs no lookup, and so no thread."""
    lookup = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    with suppress(socket.gaierror):
        return list(lookup(flags=socket.AI_NUMERICHOST))
    return list(await off_loop(lookup))


class _Socket(ByteStream):
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self.send_failed = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await asyncio.sleep(0)  # A socket that is always ready would otherwise keep the loop.
        if data := await asyncio.get_running_loop().sock_recv(self._socket, max_bytes):
            return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, item)
        except OSError:
            self.send_failed = True  # Not raised, as a TLS stream would then refuse to read too.

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self._socket.close()


class _Stream(httpcore.AsyncNetworkStream):
    """A `_Socket` as httpcore wants it, with or without TLS."""

    def __init__(self, connected: _Socket) -> None:
        self._socket = connected
        self._stream: ByteStream = connected

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return await self._stream.receive(READ_SIZE)
        except anyio.EndOfStream:
            return b""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            await self._stream.send(buffer)
        if self._socket.send_failed:
            raise httpcore.WriteError

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> "_Stream":
        with anyio.fail_after(CONNECT_TIMEOUT):
            self._stream = await TLSStream.wrap(
                self._socket,
                hostname=server_hostname,
                ssl_context=ssl_context,
                standard_compatible=False,  # Few HTTP servers end TLS with its closing alert.
            )
        return self

    async def aclose(self) -> None:
        await self._socket.aclose()
