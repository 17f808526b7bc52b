"""An HTTP/1.1 connection to another replica, which can still be read after a write has failed.

A server may answer before it has the whole request, as with 413, and then close. The next write
fails, and an asyncio transport then closes its socket with the answer unread. httpx and aiohttp
both use such transports, and lose that answer. So this module runs h11 on a plain socket.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from functools import partial
from typing import Any, Self
from urllib.parse import quote, urlsplit

import anyio
import attrs
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from aioleader._aio import off_loop
from aioleader._core.names import check_address

CONNECT_TIMEOUT = 5.0
"""The seconds that opening a connection may take, with its DNS look-up and TLS handshake."""

READ_SIZE = 256 * 1024
MAX_HEADERS_SIZE = 100 * 1024

ERRORS = (OSError, h11.ProtocolError, anyio.BrokenResourceError, anyio.EndOfStream)
"""What a `Connection` raises when the exchange with the server fails."""


@attrs.frozen
class Address:
    """Where a replica serves HTTP."""

    scheme: str
    host: str
    port: int
    netloc: bytes
    """The host and port as the `Host` header has them."""
    base_path: bytes
    """What goes before each request's path. It does not end in a slash."""

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Return `None` unless `text` is an http or https URL. It comes from a Lease, so it may
        be anything."""
        with suppress(ValueError):
            url = urlsplit(check_address(text or ""))
            if url.scheme in ("http", "https") and url.hostname:
                host = url.hostname.encode("idna").decode()
                port = url.port or (443 if url.scheme == "https" else 80)
                netloc = (f"[{host}]" if ":" in host else host) + (f":{port}" if url.port else "")
                base_path = quote(url.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
                return cls(url.scheme, host, port, netloc.encode(), base_path.encode())
        return None

    def __str__(self) -> str:
        return f"{self.scheme}://{(self.netloc + self.base_path).decode()}"


class Connection:
    """Sends and receives h11's events. It has no proxy variables, netrc, cookies or retries."""

    def __init__(self, plain: "Socket", stream: ByteStream) -> None:
        self._plain, self._stream = plain, stream
        self._http = h11.Connection(h11.CLIENT, MAX_HEADERS_SIZE)
        # Stays true if a send is cancelled midway. h11 takes that data as sent, so only this flag
        # shows that the connection must not be reused.
        self._is_sending = False

    @classmethod
    async def open(cls, address: Address, tls: ssl.SSLContext | None) -> Self:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            plain = await connect(address.host, address.port)
            if tls is None:
                return cls(plain, plain)
            try:
                # Few HTTP servers end TLS with the closing alert that the standard asks for.
                secure = await TLSStream.wrap(
                    plain, hostname=address.host, ssl_context=tls, standard_compatible=False
                )
            except BaseException:
                plain.close()
                raise
            return cls(plain, secure)

    async def send(self, event: h11.Event) -> bool:
        """Send `event`. Return false if the server has stopped reading; it may still answer."""
        if data := self._http.send(event):
            self._is_sending = True
            await self._stream.send(data)
            self._is_sending = False
        return not self._plain.send_failed

    async def receive(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            try:
                self._http.receive_data(await self._stream.receive(READ_SIZE))
            except anyio.EndOfStream:
                self._http.receive_data(b"")
        return event

    async def receive_response(self) -> h11.Response | h11.InformationalResponse:
        if isinstance(event := await self.receive(), h11.Response | h11.InformationalResponse):
            return event
        raise h11.RemoteProtocolError("the server sent no response")

    def prepare_for_reuse(self) -> bool:
        """Return false if the last exchange was not complete, or the server said it will close."""
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return not (self._is_sending or self._plain.send_failed or self._http.trailing_data[0])

    def was_closed_by_server(self) -> bool:
        """Between requests, there is something to read only if the server has closed its end."""
        return self._plain.is_readable()

    def close(self) -> None:
        self._plain.close()


class Socket(ByteStream):
    """A connected socket as the stream that anyio's TLS can wrap."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self.send_failed = False

    async def receive(self, max_bytes: int = READ_SIZE) -> bytes:
        data = await asyncio.get_running_loop().sock_recv(self._socket, max_bytes)
        if not data:
            raise anyio.EndOfStream
        if len(data) > 16 * 1024:
            # `sock_recv` does not yield while data is waiting, so a fast server could keep the
            # event loop from renewing the Lease.
            await asyncio.sleep(0)
        return data

    async def send(self, item: bytes) -> None:
        try:
            await asyncio.get_running_loop().sock_sendall(self._socket, item)
        except OSError:
            # Do not raise: a TLS stream on top of this socket would then refuse to read, and we
            # would lose a response that the server sent before it closed.
            self.send_failed = True

    def is_readable(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        self._socket.close()

    async def aclose(self) -> None:
        self.close()

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)


async def connect(host: str, port: int) -> Socket:
    """Try each of the host's addresses in turn. An IP address needs no look-up, so no thread."""
    look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    try:
        *others, last = look_up(flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        *others, last = await off_loop(look_up)
    for family, *_, address in others:
        with suppress(OSError):
            return await _connect(family, address)
    return await _connect(last[0], last[-1])


async def _connect(family: socket.AddressFamily, address: tuple[Any, ...]) -> Socket:
    plain = socket.socket(family)
    try:
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await asyncio.get_running_loop().sock_connect(plain, address)
    except BaseException:
        plain.close()
        raise
    return Socket(plain)
