"""A network in memory for forwarded requests, so that they can be tested on virtual time."""

import asyncio

import anyio
import h11
import httpx


class Network:
    """Takes the place of `_connection.connect`.

    `hosts` has an httpx transport for each host name. Any other host is served by `others`, or
    refuses the connection if that is `None`.
    """

    def __init__(self):
        self.hosts, self.others = {}, None

    async def connect(self, host, port):
        if transport := self.hosts.get(host, self.others):
            return _Socket(transport, httpx.URL(scheme="http", host=host, port=port))
        raise ConnectionRefusedError


class _Socket:
    """Serves one request, which it hands to the transport once the client begins to read."""

    send_failed = False

    def __init__(self, transport, origin):
        self._transport, self._origin = transport, origin
        self._http = h11.Connection(h11.SERVER)
        self._head, self._body = None, b""
        self._has_data = asyncio.Event()

    async def send(self, data):
        self._http.receive_data(data)
        self._has_data.set()

    async def receive(self, max_bytes):
        if self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise anyio.EndOfStream
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA and self._http.they_are_waiting_for_100_continue:
                return self._http.send(h11.InformationalResponse(status_code=100, headers=[]))
            if event is h11.NEED_DATA:
                self._has_data.clear()
                await self._has_data.wait()
            elif isinstance(event, h11.Request):
                self._head = event
            else:
                self._body += event.data
        head = self._head
        url = self._origin.copy_with(raw_path=head.target)
        stream = httpx.ByteStream(self._body)
        request = httpx.Request(head.method.decode(), url, headers=head.headers, stream=stream)
        response = await self._transport.handle_async_request(request)
        headers = [*response.headers.raw, (b"connection", b"close")]
        events = [
            h11.Response(status_code=response.status_code, headers=headers),
            h11.Data(b"".join([chunk async for chunk in response.stream])),
            h11.EndOfMessage(),
        ]
        return b"".join(map(self._http.send, events))

    def close(self):
        pass
