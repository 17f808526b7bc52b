"""Ways to reach an ASGI application."""

import asyncio
import contextlib
import socket

import httpx
import uvicorn

from tests.support.ports import HOST
from tests.support.waiting import eventually


async def call(app, path, method="GET", *, root_path="", **options):
    """One request with no server and no socket, so it works on virtual time."""
    transport = httpx.ASGITransport(app, root_path=root_path)
    async with httpx.AsyncClient(transport=transport, base_url="http://web.test") as client:
        return await client.request(method, path, **options)


async def websocket(app, path):
    """Connect and stay silent. Return the type and code of each message that `app` sends."""
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "websocket.connect"})

    async def send(message):
        sent.append((message["type"], message.get("code")))

    scope = {"type": "websocket", "path": path, "headers": [], "query_string": b""}
    await app(scope, incoming.get, send)
    return sent


def refusal(response):
    detail = response.json()["detail"]
    return response.status_code, detail["reason"], detail["holder"]


class Server(uvicorn.Server):
    """uvicorn on the test's loop. Its `url` is known before it serves its `app`."""

    def __init__(self):
        self.socket = socket.create_server((HOST, 0))
        self.port = self.socket.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}"

    def capture_signals(self):
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def serving(self, app, **options):
        """Give a client of this server."""
        options = {"lifespan": "off", "ws": "none", "timeout_graceful_shutdown": 5, **options}
        super().__init__(uvicorn.Config(app, log_config=None, **options))
        task = asyncio.create_task(self.serve([self.socket]))
        try:
            await eventually(lambda: self.started)
            async with web_client(self.url) as client:
                yield client
        finally:
            self.should_exit = True
            await task


def web_client(url):
    return httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=30)


@contextlib.asynccontextmanager
async def lifespan_of(app):
    """Start and stop `app` as a server does."""
    incoming, sent = asyncio.Queue(), asyncio.Queue()
    task = asyncio.create_task(app({"type": "lifespan"}, incoming.get, sent.put))
    incoming.put_nowait({"type": "lifespan.startup"})
    await sent.get()
    try:
        yield
    finally:
        incoming.put_nowait({"type": "lifespan.shutdown"})
        await task
