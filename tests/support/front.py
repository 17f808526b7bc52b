"""A plain HTTP gateway before the API server, which a test can make answer in its place."""

import asyncio
import json
import socket
import ssl
import struct
import time
from contextlib import suppress

import attrs

from aioleader.backends import KubernetesBackend
from tests.support.ports import HOST

RESET = object()


def reply(status, body="", content_type="application/json", *, length=None, headers=()):
    """The bytes of a reply. A `length` beyond the body's makes it one that was cut off."""
    content = (body if isinstance(body, str) else json.dumps(body) + "\n").encode()
    head = [
        f"HTTP/1.1 {status} Scripted",
        f"Content-Type: {content_type}",
        f"Content-Length: {length or len(content)}",
        "Connection: close",
        *headers,
    ]
    return "\r\n".join([*head, "", ""]).encode() + content


@attrs.frozen
class Call:
    time: float
    verb: str
    scripted: bool


class Front:
    """Passes each request on under `token`, unless `answers` has an entry for its verb.

    Attributes:
        answers: For "GET", "PUT" or "WATCH": the bytes of a reply, or `RESET`.
        calls: Every request so far.
    """

    def __init__(self, cluster, token, namespace, folder):
        self.answers, self.calls = {}, []
        self._cluster, self._token = cluster, token
        self._namespace, self._folder = namespace, folder
        self._tls = ssl.create_default_context(cafile=cluster.ca_file)
        self._handlers, self._watches = set(), set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, HOST, 0)
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    def kubeconfig(self):
        path = self._cluster.kubeconfig(self._folder / "front", namespace=self._namespace, user={})
        config, port = json.loads(path.read_text()), self._server.sockets[0].getsockname()[1]
        config["clusters"][0]["cluster"] = {"server": f"http://{HOST}:{port}"}
        path.write_text(json.dumps(config))
        return path

    def backend(self):
        return KubernetesBackend(kubeconfig=self.kubeconfig(), events=False)

    def scripted(self, *verbs):
        return [call for call in self.calls if call.scripted and call.verb in verbs]

    def end_watches(self):
        for watch in self._watches:
            watch.cancel()

    def _accept(self, reader, writer):
        handler = asyncio.create_task(self._serve(reader, writer))
        handler.add_done_callback(lambda _: writer.close())
        self._handlers.add(handler)

    async def _serve(self, reader, writer):
        with suppress(OSError, EOFError):
            line, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            length = dict(header.split(": ", 1) for header in headers).get("Content-Length", 0)
            body = await reader.readexactly(int(length))
            verb = "WATCH" if "watch=1" in line else line.split()[0]
            answer = self.answers.get(verb)
            self.calls.append(Call(time.monotonic(), verb, answer is not None))
            if answer is RESET:
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
                return
            if verb == "WATCH":
                self._watches.add(asyncio.current_task())
            writer.transport.set_write_buffer_limits(0)  # So that drain() leaves nothing to send.
            if answer:
                writer.write(answer)
                await writer.drain()
            else:
                await self._forward([line, *headers], body, writer)

    async def _forward(self, head, body, client):
        head = [*head, f"Authorization: Bearer {self._token}", "Connection: close", "", ""]
        # TLS starts as a step of its own. If open_connection(ssl=) is cancelled just as its
        # handshake ends, it shuts down politely, and the socket outlives the test's loop.
        reader, writer = await asyncio.open_connection(HOST, self._cluster.port)
        try:
            await writer.start_tls(self._tls, server_hostname=HOST)
            writer.write("\r\n".join(head).encode() + body)
            while chunk := await reader.read(1 << 16):
                client.write(chunk)
                await client.drain()
        finally:
            writer.transport.abort()
