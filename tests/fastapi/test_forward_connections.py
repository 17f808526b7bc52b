"""When a follower opens, keeps and closes its connections, with a scripted server as the leader."""

import asyncio
import contextlib
import socket

import h11
import pytest
import trustme
from fastapi import FastAPI, Request

from aioleader.fastapi import _connection, _peer
from aioleader.fastapi._connection import Connection, Socket
from tests.fastapi.serving import Server, call, refusal
from tests.fastapi.test_forward import app_of
from tests.fastapi.test_forward_between_servers import join  # noqa: F401
from tests.support.ports import HOST
from tests.support.waiting import eventually

# ruff: noqa: F811

BRIEF = {"lease_duration": 300, "retry_period": 0.1}
"""The address is withdrawn 1.1 s after the last renewal, and the term lasts long after that."""


class Listener:
    """It answers each request with `status`, or closes the connection if that is `None`.

    `requests` has the number of requests that came on each connection.
    """

    def __init__(self):
        self.status, self.requests, self.open = 200, [], set()

    async def serve(self, reader, writer):
        number = len(self.requests)
        self.requests.append(0)
        self.open.add(writer)
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                self.requests[number] += 1
                if self.status is None:
                    break
                writer.write(b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % self.status)
        self.open.remove(writer)


@pytest.fixture
def listen(stack):
    async def listen(port=0):
        listener = Listener()
        listener.server = await asyncio.start_server(listener.serve, HOST, port)
        listener.port = listener.server.sockets[0].getsockname()[1]
        listener.url = f"http://{HOST}:{listener.port}"
        stack.push_async_callback(eventually, lambda: not listener.open)
        stack.callback(listener.server.close)
        return listener

    return listen


@pytest.fixture
def long_idle_limit(monkeypatch):
    """So that load cannot make a connection expire between two requests."""
    monkeypatch.setattr(_peer, "IDLE_LIMIT", 600)


@pytest.fixture
async def leader(listen):
    return await listen()


@pytest.fixture
async def app(leader, join):
    await join("a", address=leader.url)
    return app_of(await join("b"))


async def statuses(app, count):
    return [(await call(app, "/orders")).status_code for _ in range(count)]


async def test_requests_share_a_connection(app, leader, long_idle_limit):
    assert await statuses(app, 5) == [200] * 5
    assert leader.requests == [5]


async def test_the_follower_closes_an_idle_connection_itself(app, leader):
    await statuses(app, 1)
    await eventually(lambda: not leader.open)
    assert await statuses(app, 1) == [200]


async def test_after_the_leader_has_closed_an_idle_connection_none_is_kept(
    app, leader, long_idle_limit
):
    await statuses(app, 1)
    for writer in leader.open:
        writer.close()
    await eventually(lambda: not leader.open)
    assert await statuses(app, 2) == [200, 200]
    assert leader.requests == [1, 1, 1]


async def test_a_request_that_fails_on_a_kept_connection_gets_502_and_is_not_sent_again(
    app, leader, long_idle_limit
):
    await statuses(app, 1)
    leader.status = None
    assert refusal(await call(app, "/orders")) == (502, "unreachable", "a")
    assert leader.requests == [2]


async def test_a_connection_is_not_kept_after_a_server_error(app, leader, long_idle_limit):
    leader.status = 500
    assert await statuses(app, 2) == [500, 500]
    assert leader.requests == [1, 1]


async def test_connections_are_closed_when_the_holder_changes(app, leader, fake, long_idle_limit):
    await statuses(app, 1)
    assert leader.open
    fake.hand_over("web")
    await eventually(lambda: not leader.open)


async def test_a_server_that_gets_a_dead_leaders_address_is_sent_nothing(
    join, listen, fake, long_idle_limit
):
    leader = await listen()
    await join("a", address=leader.url, **BRIEF)
    app = app_of(follower := await join("b"))
    await eventually(lambda: call_succeeds(app))

    fake.cut_off("a")
    await eventually(lambda: follower.report().address is None)
    assert await statuses(app, 2) == [200, 200]  # An open connection leads to nobody else.
    assert len(leader.requests) == 1

    leader.server.close()
    for writer in leader.open:
        writer.close()
    await eventually(lambda: not leader.open)
    stranger = await listen(leader.port)
    assert refusal(await call(app, "/orders")) == (503, "no_leader", "a")
    assert stranger.requests == []
    fake.heal("a")


async def call_succeeds(app):
    return await statuses(app, 1) == [200]


async def test_nothing_is_sent_if_the_renewals_stop_while_the_follower_connects(
    join, leader, fake, monkeypatch
):
    await join("a", address=leader.url, **BRIEF)
    follower, connect = await join("b"), _connection.connect

    async def connect_slowly(host, port):
        fake.cut_off("a")
        await eventually(lambda: follower.report().address is None)
        return await connect(host, port)

    monkeypatch.setattr(_connection, "connect", connect_slowly)
    assert refusal(await call(app_of(follower), "/orders")) == (503, "no_leader", "a")
    await eventually(lambda: leader.requests and not leader.open)
    assert leader.requests == [0]
    fake.heal("a")


async def test_a_connection_is_not_reused_near_uvicorns_shortest_keep_alive_timeout(join, stack):
    server, on_leader, ports = Server(), FastAPI(), []

    @on_leader.get("/orders")
    async def orders(request: Request):
        ports.append(request.client.port)

    serving = server.serving(on_leader, timeout_keep_alive=1, proxy_headers=False)
    await stack.enter_async_context(serving)
    await join("a", address=server.url)
    app = app_of(await join("b"))
    assert await statuses(app, 1) == [200]
    await asyncio.sleep(0.9)
    assert await statuses(app, 1) == [200]
    assert ports[0] != ports[1]


async def test_requests_share_a_tls_connection(join, stack, tmp_path, monkeypatch, long_idle_limit):
    authority, server, on_leader = trustme.CA(), Server(), FastAPI()
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(tmp_path / "server")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))

    @on_leader.post("/orders")
    async def orders(request: Request):
        return request.client.port, len(await request.body())

    options = {"ssl_certfile": tmp_path / "server", "proxy_headers": False}
    await stack.enter_async_context(server.serving(on_leader, timeout_keep_alive=600, **options))
    await join("a", address=f"https://{HOST}:{server.port}")
    app = app_of(await join("b"))
    first, second = [await call(app, "/orders", "POST", content=b"order") for _ in range(2)]
    assert first.json() == second.json() == [first.json()[0], 5]


async def test_a_connection_is_not_kept_if_the_end_of_its_request_was_cut_short():
    """The server would take the next request for the rest of this one."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        plain = Socket(ours)
        connection = Connection(plain, plain)
        headers = [("host", "a"), ("transfer-encoding", "chunked")]
        await connection.send(h11.Request(method="POST", target="/", headers=headers))
        with contextlib.suppress(BlockingIOError):
            while True:
                ours.send(bytes(1024))
        sending = asyncio.create_task(connection.send(h11.EndOfMessage()))
        await asyncio.sleep(0)
        sending.cancel()
        await asyncio.wait([sending])
        theirs.send(b"HTTP/1.1 204 No Content\r\n\r\n")
        await connection.receive_response()
        await connection.receive()
        assert not connection.prepare_for_reuse()
