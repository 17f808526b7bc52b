"""When a request whose connection breaks is sent again, with uvicorn as the key's owner."""

import asyncio
import contextlib

import attrs
import pytest
from fastapi import FastAPI, Request

from aioleader.fastapi import ForwardToOwner
from aioleader.shards import Shards
from tests.fastapi.serving import Server, call, refusal
from tests.support.ports import HOST
from tests.support.waiting import eventually


@attrs.define
class Link:
    """A TCP proxy before the owner. It breaks the connection of the next request once the owner's
    answer contains `break_at`, and does not pass that answer on."""

    port: int
    break_at: bytes | None = None
    open: int = 0

    async def serve(self, reader, writer):
        self.open += 1
        from_owner, to_owner = await asyncio.open_connection(HOST, self.port)
        await asyncio.gather(self._copy(reader, to_owner), self._copy(from_owner, writer))
        self.open -= 1

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                if self.break_at and data.startswith(self.break_at):
                    self.break_at = None
                    return
                writer.write(data)


@pytest.fixture
def set_up(fake, stack):
    async def set_up(*, owner_has_middleware):
        """Return the application of a replica that owns nothing, the link, and the owner's runs."""
        server, on_owner, on_other, runs = Server(), FastAPI(), FastAPI(), []
        link = Link(server.port)
        proxy = await asyncio.start_server(link.serve, HOST, 0)
        stack.callback(proxy.close)
        stack.push_async_callback(eventually, lambda: not link.open)
        address = f"http://{HOST}:{proxy.sockets[0].getsockname()[1]}"
        timing = {"lease_duration": 300, "settle": 0, "backend": fake}
        owner = Shards("web", 1, identity="a", address=address, retry_period=0.1, **timing)
        other = Shards("web", 1, identity="b", retry_period=30, **timing)

        @on_owner.api_route("/{key}", methods=["GET", "POST"])
        async def handler(request: Request):
            runs.append("began")
            return (await request.body()).decode()

        if owner_has_middleware:
            on_owner.add_middleware(ForwardToOwner, shards=owner, paths=["/{key}"])
        on_other.add_middleware(ForwardToOwner, shards=other, paths=["/{key}"])
        await stack.enter_async_context(server.serving(on_owner))
        await stack.enter_async_context(owner.running())
        await eventually(lambda: owner.owned)
        await stack.enter_async_context(other.running())
        assert (await call(on_other, "/acme")).json() == ""
        runs.clear()
        return on_other, link, runs

    return set_up


@pytest.mark.parametrize(("method", "body"), [("GET", ""), ("POST", ""), ("POST", "order")])
async def test_a_request_whose_connection_breaks_before_its_body_is_sent_again_and_runs_once(
    set_up, method, body
):
    app, link, runs = await set_up(owner_has_middleware=True)
    link.break_at = b"HTTP/1.1 100"
    assert (await call(app, "/acme", method, content=body)).json() == body
    assert (link.break_at, runs) == (None, ["began"])


async def test_a_request_whose_connection_breaks_after_its_body_gets_502(set_up):
    app, link, runs = await set_up(owner_has_middleware=True)
    link.break_at = b"HTTP/1.1 200"
    assert refusal(await call(app, "/acme", "POST")) == (502, "unreachable", "a")
    assert runs == ["began"]


async def test_a_request_is_not_sent_again_to_an_older_replica_that_runs_it_before_its_body(set_up):
    app, link, runs = await set_up(owner_has_middleware=False)
    link.break_at = b"HTTP/1.1 100"
    assert refusal(await call(app, "/acme", "POST")) == (502, "unreachable", "a")
    assert runs == ["began"]
