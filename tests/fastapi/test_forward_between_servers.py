"""Forwarding from one real server to another."""

import asyncio
import hashlib
import os
import socket
import ssl
from pathlib import Path

import attrs
import httpx
import pytest
import trustme
from fastapi import BackgroundTasks, FastAPI, Request, Response
from fastapi.middleware.httpsredirect import HTTPSRedirectMiddleware
from fastapi.responses import StreamingResponse

from aioleader.fastapi import ForwardToLeader, _peer
from tests.fastapi.serving import Server, call, refusal
from tests.support.ports import HOST
from tests.support.waiting import eventually


@attrs.frozen
class Pair:
    """The leader's application, to add routes to, and a client of the follower."""

    app: FastAPI
    client: httpx.AsyncClient

    async def connect(self, request):
        """Send raw bytes to the follower."""
        reader, writer = await asyncio.open_connection(HOST, self.client.base_url.port)
        writer.write(request)
        return reader, writer


@pytest.fixture
def join(join):
    """The leader renews at once when a follower has joined, so that no request waits for that.
    The lease is so long that load cannot make a renewal late."""
    elections = []

    async def join_and_see_a_renewal(identity, **options):
        elections.append(await join(identity, **{"lease_duration": 300, **options}))
        await elections[0].term.save("replicas", len(elections))
        return elections[-1]

    return join_and_see_a_renewal


@pytest.fixture
def dead_end():
    """A URL that refuses connections."""
    with socket.socket() as bound:
        bound.bind((HOST, 0))
        yield f"http://{HOST}:{bound.getsockname()[1]}"


@pytest.fixture
def replica(join, stack):
    async def replica(identity, *inner_middleware, **server_options):
        server, app = Server(), FastAPI()
        election = await join(identity, address=server.url)
        for middleware in inner_middleware:
            app.add_middleware(middleware)
        app.add_middleware(ForwardToLeader, election=election, paths=["/"])
        return app, await stack.enter_async_context(server.serving(app, **server_options))

    return replica


@pytest.fixture
async def pair(replica):
    (app, _), (_, client) = await replica("a"), await replica("b")
    return Pair(app, client)


async def test_a_large_body_arrives_whole_and_no_header_is_doubled(pair):
    @pair.app.post("/digest")
    async def digest(request: Request):
        return hashlib.sha256(await request.body()).hexdigest()

    body = os.urandom(5_000_000)
    response = await pair.client.post("/digest", content=body)
    assert response.json() == hashlib.sha256(body).hexdigest()
    assert len(response.headers.raw) == len(response.headers.keys())


async def test_a_background_task_that_raises_does_not_break_the_next_request_on_its_connection(
    pair, monkeypatch, caplog
):
    monkeypatch.setattr(_peer, "IDLE_LIMIT", 600)
    next_has_begun = asyncio.Event()

    async def send_mail():
        await next_has_begun.wait()
        raise RuntimeError("no mail server")

    @pair.app.post("/first")
    async def first(background: BackgroundTasks):
        background.add_task(send_mail)

    @pair.app.post("/next")
    async def following():
        next_has_begun.set()
        await eventually(lambda: "RuntimeError: no mail server" in caplog.text)

    assert (await pair.client.post("/first")).status_code == 200
    assert (await pair.client.post("/next")).status_code == 200


async def test_a_handler_that_raises_on_the_leader_is_answered_500(pair):
    @pair.app.post("/")
    async def handler():
        raise RuntimeError("no database")

    response = await pair.client.post("/")
    assert (response.status_code, response.text) == (500, "Internal Server Error")


async def test_bodies_are_streamed_both_ways(pair):
    arrived, may_finish = asyncio.Event(), asyncio.Event()

    async def chunks(gate):
        yield b"first"
        await asyncio.wait_for(gate.wait(), 30)
        yield b"second"

    @pair.app.post("/")
    async def handler(request: Request):
        async for _ in request.stream():
            arrived.set()
        return StreamingResponse(chunks(may_finish))

    async with pair.client.stream("POST", "/", content=chunks(arrived)) as response:
        body = response.aiter_raw()
        assert await anext(body) == b"first"
        may_finish.set()
        assert [chunk async for chunk in body] == [b"second"]


async def test_a_handler_may_answer_while_the_request_is_still_arriving(replica):
    """If the follower read no answer until it had sent the whole body, each side would wait for
    the other once the sockets' buffers were full."""
    (leader, _), (follower, _) = await replica("a"), await replica("b")

    async def echo(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        while (message := await receive())["type"] == "http.request":
            await send({**message, "type": "http.response.body"})

    async def upload():
        for _ in range(32):
            yield bytes(2**20)

    leader.mount("/", echo)
    response = await asyncio.wait_for(call(follower, "/", "POST", content=upload()), 30)
    assert len(response.content) == 32 * 2**20


async def test_an_error_in_reading_the_clients_body_ends_the_request_on_the_leader(replica):
    (leader, _), (follower, _) = await replica("a"), await replica("b")
    messages = []

    async def read(scope, receive, send):
        for _ in range(2):
            messages.append((await receive())["type"])
        await Response()(scope, receive, send)

    async def upload():
        yield b"first"
        await eventually(lambda: messages)
        raise ValueError("the body is too large")

    leader.mount("/", read)
    with pytest.raises(ValueError, match="too large"):
        await asyncio.wait_for(call(follower, "/", "POST", content=upload()), 30)
    await eventually(lambda: messages == ["http.request", "http.disconnect"])


async def test_head_and_a_redirect_to_the_path_with_a_slash_work(pair):
    pair.app.head("/orders/")(lambda: "12345678")
    response = await pair.client.head("/orders", follow_redirects=True)
    assert (response.status_code, response.headers["Content-Length"]) == (200, "10")
    assert response.url == pair.client.base_url.join("/orders/")


async def test_the_path_reaches_the_leader_as_the_client_wrote_it(pair):
    @pair.app.get("/{path:path}")
    async def handler(request: Request):
        return request.scope["raw_path"].decode()

    reader, writer = await pair.connect(b"GET /orders/../admin%2F HTTP/1.0\r\n\r\n")
    assert (await reader.read()).endswith(b'"/orders/../admin%2F"')
    writer.close()


async def test_proxy_variables_and_netrc_are_ignored(replica, monkeypatch, dead_end):
    for name in ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"]:
        monkeypatch.setenv(name, dead_end)
    for name in ["NO_PROXY", "no_proxy"]:
        monkeypatch.delenv(name, raising=False)
    (Path.home() / ".netrc").write_text("default login user password secret")
    (app, _), (_, client) = await replica("a"), await replica("b")

    @app.get("/")
    async def handler(request: Request):
        return request.headers.get("Authorization", "anonymous")

    assert (await client.get("/")).json() == "anonymous"


@pytest.mark.parametrize(("trusted", "status"), [(True, 200), (False, 502)])
async def test_an_https_address_is_verified(
    join, replica, stack, tmp_path, monkeypatch, caplog, trusted, status
):
    authority, server, app = trustme.CA(), Server(), FastAPI()
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(tmp_path / "server")
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    app.get("/")(lambda: "served")
    await stack.enter_async_context(server.serving(app, ssl_certfile=tmp_path / "server"))
    await join("a", address=f"https://{HOST}:{server.port}")
    _, client = await replica("b")
    assert (await client.get("/")).status_code == status
    assert ("certificate verify failed" in caplog.text) is not trusted


async def test_a_ca_file_that_is_missing_and_then_wrong_can_be_corrected_without_a_restart(
    join, replica, stack, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("aioleader.fastapi._authorities.REREAD_AFTER", 0)
    authority, server, app = trustme.CA(), Server(), FastAPI()
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(tmp_path / "server")
    app.get("/")(lambda: "served")
    await stack.enter_async_context(server.serving(app, ssl_certfile=tmp_path / "server"))
    await join("a", address=f"https://{HOST}:{server.port}")
    _, client = await replica("b")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    assert (await client.get("/")).status_code == 502
    assert "check SSL_CERT_FILE" in caplog.text
    for each, status in [(trustme.CA(), 502), (authority, 200)]:
        each.cert_pem.write_to_path(tmp_path / "ca")
        assert (await client.get("/")).status_code == status


async def test_an_address_may_hold_a_host_name(join, replica, stack):
    server, app = Server(), FastAPI()
    app.get("/")(lambda: "served")
    await stack.enter_async_context(server.serving(app))
    await join("a", address=f"http://localhost:{server.port}")
    _, client = await replica("b")
    assert (await client.get("/")).json() == "served"


async def test_a_client_that_leaves_ends_the_request_on_the_leader(pair):
    seen = []

    @pair.app.get("/")
    async def handler(request: Request):
        seen.append("began")
        await eventually(request.is_disconnected)
        seen.append("client left")

    _, writer = await pair.connect(b"GET / HTTP/1.0\r\n\r\n")
    await eventually(lambda: seen)
    writer.close()
    await eventually(lambda: seen == ["began", "client left"])


async def test_an_abandoned_upload_does_not_look_complete_to_the_leader(pair):
    messages = []

    @pair.app.post("/")
    async def handler(request: Request):
        for _ in range(2):
            messages.append((await request.receive())["type"])

    head = b"POST / HTTP/1.1\r\nHost: web.test\r\nTransfer-Encoding: chunked\r\n\r\n"
    _, writer = await pair.connect(head + b"1\r\nx\r\n")
    await eventually(lambda: messages)
    writer.close()
    await eventually(lambda: len(messages) == 2)
    assert messages == ["http.request", "http.disconnect"]


async def test_a_response_that_breaks_off_does_not_look_complete_to_the_client(pair):
    async def chunks():
        yield b"first"
        raise RuntimeError("the leader fails")

    pair.app.get("/")(lambda: StreamingResponse(chunks()))
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
        await pair.client.get("/")


async def test_a_leader_that_is_down_gives_a_502(join, replica, dead_end, caplog):
    await join("a", address=dead_end)
    _, client = await replica("b")
    for _ in range(2):
        assert refusal(await client.post("/", content=b"order")) == (502, "unreachable", "a")
    assert caplog.text.count("failed: ConnectionRefusedError") == 1


async def test_an_address_that_leads_to_a_follower_makes_no_loop(join, stack, caplog):
    server, app = Server(), FastAPI()
    await join("a", address=server.url)
    app.add_middleware(ForwardToLeader, election=await join("b"), paths=["/"])
    client = await stack.enter_async_context(server.serving(app))
    assert refusal(await client.get("/")) == (503, "not_leader", "a")
    assert "a forwarded request reached this replica, but a leads" in caplog.text


FROM_INGRESS = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https", "Host": "web.test"}


async def test_behind_a_tls_ingress_the_leader_sees_the_clients_scheme_and_address(replica):
    options = {"forwarded_allow_ips": HOST}
    app, _ = await replica("a", HTTPSRedirectMiddleware, **options)
    _, client = await replica("b", HTTPSRedirectMiddleware, **options)

    @app.get("/")
    async def handler(request: Request):
        return request.url.scheme, request.client.host, request.headers["X-Forwarded-For"]

    response = await client.get("/", headers=FROM_INGRESS)
    assert response.json() == ["https", "192.0.2.1", "192.0.2.1"]
    response = await client.get("/?a=1", headers=FROM_INGRESS | {"X-Forwarded-Proto": "http"})
    assert response.headers["Location"] == "https://web.test/?a=1"


async def test_a_leader_that_does_not_trust_its_followers_is_named_with_the_remedy(replica, caplog):
    await replica("a", HTTPSRedirectMiddleware, proxy_headers=False)
    _, client = await replica("b", HTTPSRedirectMiddleware, forwarded_allow_ips=HOST)
    for _ in range(2):
        assert (await client.get("/orders?a=1", headers=FROM_INGRESS)).status_code == 307
    assert caplog.text.count("--forwarded-allow-ips") == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_an_early_answer_reaches_the_client_though_the_leader_closes(
    join, replica, stack, tmp_path, monkeypatch, scheme
):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 7\r\nConnection: close\r\n\r\n")
        writer.write(b"too big")
        writer.transport.abort()

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    leader = await asyncio.start_server(refuse, HOST, 0, ssl=tls if scheme == "https" else None)
    stack.callback(leader.close)
    await join("a", address=f"{scheme}://{HOST}:{leader.sockets[0].getsockname()[1]}")
    _, client = await replica("b")
    for _ in range(3):
        response = await client.post("/", content=bytes(10_000_000))
        assert (response.status_code, response.text) == (413, "too big")
