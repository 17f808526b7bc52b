"""Real libraries that leader work opens first go on working after the term, and delay no release.

Their own tasks serve the whole process, so they do not count as leader work.
"""

import asyncio
import contextlib
import threading

import aiohttp
import aiohttp.web
import anyio.to_thread
import asyncpg
import httpx
import psycopg_pool
import pytest
import sentry_sdk
import sqlalchemy
import uvicorn
from fastapi import FastAPI
from opentelemetry.instrumentation.asyncio import AsyncioInstrumentor
from sentry_sdk.integrations.asyncio import AsyncioIntegration
from sqlalchemy.ext.asyncio import create_async_engine

from aioleader import Election, leader
from tests.runtime.work import test_tasks as ways
from tests.runtime.work.test_loops import assert_is_work, library
from tests.runtime.work.test_threads import Blocker, is_held_until
from tests.support.ports import HOST, free_port
from tests.support.waiting import eventually

PATIENCE = 20
"""A release that waited for a library would take the whole grace, which is far longer here."""


async def first_use_in_a_term(fake, candidate, use):
    """Await `use()` in a job, and end the term. No task of a library may be cancelled by that."""

    async def job(term):
        await use()
        used.set()
        await ways.forever()

    used = asyncio.Event()
    async with candidate("a", on_started_leading=job, shutdown_grace=600).running() as a:
        await asyncio.wait_for(used.wait(), PATIENCE)
        await asyncio.wait_for(a.resign(), PATIENCE)
        assert fake.holder("work") is None


# Pools.

BACKEND = "SELECT pg_backend_pid() FROM pg_sleep(0.01)"


@pytest.fixture
def login(postgres_server):
    return {"host": str(postgres_server.folder), "port": postgres_server.port, "user": "postgres"}


async def test_a_psycopg_pool_still_grows_after_the_term(fake, candidate, login):
    """Only its worker tasks make connections."""

    async def use():
        await pool.open(wait=True)
        async with pool.connection() as connection:
            await connection.execute(BACKEND)

    pool = psycopg_pool.AsyncConnectionPool(
        kwargs=login, min_size=1, max_size=2, open=False, timeout=PATIENCE
    )
    await first_use_in_a_term(fake, candidate, use)
    async with pool, pool.connection() as first, pool.connection() as second:
        assert first.info.backend_pid != second.info.backend_pid


async def test_an_asyncpg_pool_gets_back_a_connection_that_it_was_resetting_at_a_loss(
    fake, candidate, login
):
    """It resets each returned connection in a task, and closes it if that is cancelled."""

    async def reset(connection):
        resetting.set()
        await may_end.wait()

    async def job(term):
        await pool
        async with pool.acquire() as connection:
            backends.append(await connection.fetchval(BACKEND))

    resetting, may_end, backends = asyncio.Event(), asyncio.Event(), []
    pool = asyncpg.create_pool(**login, min_size=1, max_size=1, reset=reset)
    async with candidate("a", on_started_leading=job).running() as a:
        await resetting.wait()
        fake.hand_over("work")
        await eventually(lambda: not a.is_leader)
    may_end.set()
    async with pool:
        assert backends == [await pool.fetchval(BACKEND, timeout=PATIENCE)]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_an_sqlalchemy_pool_gets_back_a_connection_that_it_was_resetting_at_a_loss(
    fake, candidate, login, driver
):
    """It closes each connection in a task, and discards the connection if that is cancelled."""

    def reset(connection, *_):
        resetting.set()
        connection.run_async(lambda _: may_end.wait())

    async def use(term=None):
        async with engine.connect() as connection:
            backends.append(await connection.scalar(sqlalchemy.text(BACKEND)))

    resetting, may_end, backends = asyncio.Event(), asyncio.Event(), []
    engine = create_async_engine(
        f"postgresql+{driver}://", connect_args=login, pool_size=1, max_overflow=0
    )
    sqlalchemy.event.listen(engine.sync_engine, "reset", reset)
    async with candidate("a", on_started_leading=use).running() as a:
        await resetting.wait()
        fake.hand_over("work")
        await eventually(lambda: not a.is_leader)
        await asyncio.sleep(0.05)  # A task that is work is cancelled within 10 ms of a loss.
        may_end.set()
    await use()
    await engine.dispose()
    assert backends[0] == backends[1]


# Servers and clients.


@contextlib.asynccontextmanager
async def uvicorn_server(port, handler):
    app = FastAPI()
    app.get("/")(handler)
    server = uvicorn.Server(uvicorn.Config(app, HOST, port, log_config=None, ws="none"))
    server.capture_signals = contextlib.nullcontext
    # The task of the server itself is the application's, so it would be work. `startup` returns.
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup()
    try:
        yield
    finally:
        await server.shutdown()


@contextlib.asynccontextmanager
async def aiohttp_server(port, handler):
    async def respond(request):
        return aiohttp.web.json_response(await handler())

    app = aiohttp.web.Application()
    app.router.add_get("/", respond)
    runner = aiohttp.web.AppRunner(app)
    await runner.setup()
    await aiohttp.web.TCPSite(runner, HOST, port).start()
    try:
        yield
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def asyncio_server(port, handler):
    async def respond(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(f'HTTP/1.0 200 OK\r\n\r\n"{await handler()}"'.encode())

    async with await asyncio.start_server(respond, HOST, port):
        yield


async def get(port):
    async with aiohttp.ClientSession() as session, session.get(f"http://{HOST}:{port}/") as reply:
        return await reply.json(content_type=None)


@pytest.mark.parametrize("serve", [uvicorn_server, aiohttp_server, asyncio_server])
async def test_handlers_of_a_server_that_the_leader_opened_and_their_tasks_are_not_leader_work(
    fake, caplog, serve
):
    async def in_threads():
        await asyncio.gather(asyncio.to_thread(first.run), anyio.to_thread.run_sync(second.run))

    async def handler():
        await asyncio.create_task(in_threads())
        return "answered"

    port, first, second, may_ask = free_port(), Blocker(), Blocker(), asyncio.Event()
    request = asyncio.create_task(after(may_ask, lambda: get(port)))
    async with contextlib.AsyncExitStack() as stack:
        async with leader("work", backend=fake, shutdown_grace=600):
            await stack.enter_async_context(serve(port, handler))
            may_ask.set()
            await eventually(lambda: first.entered.is_set() and second.entered.is_set())
        has_ended = [first.has_ended, second.has_ended]
        first.may_end.set()
        second.may_end.set()
        assert (fake.holder("work"), has_ended) == (None, [False, False])
        assert [await request, await get(port)] == ["answered", "answered"]
    assert not caplog.messages


async def after(event, function):
    await event.wait()
    return await function()


async def test_uvicorn_serves_inside_leader_until_it_is_told_to_exit(fake, caplog):
    async def ask_and_stop():
        await eventually(lambda: server.started)
        try:
            return await get(port)
        finally:
            server.should_exit = True

    app, port = FastAPI(), free_port()
    app.get("/")(lambda: threading.current_thread() is not threading.main_thread())
    server = uvicorn.Server(uvicorn.Config(app, HOST, port, log_config=None, ws="none"))
    client = asyncio.create_task(ask_and_stop())
    async with leader("work", backend=fake):
        await server.serve()
    assert (await client, fake.holder("work"), caplog.messages) == (True, None, [])


@pytest.mark.parametrize("client_of", ["aiohttp", "httpx"])
async def test_an_http_client_keeps_its_connection_after_the_term(fake, candidate, client_of):
    async def own_port(request):
        return aiohttp.web.json_response(request.transport.get_extra_info("peername")[1])

    async def use():
        if client_of == "httpx":
            ports.append((await client.get(url)).json())
        else:
            async with client.get(url) as reply:
                ports.append(await reply.json())

    port, ports = free_port(), []
    url = f"http://localhost:{port}/"  # A name, as aiohttp looks names up in a task.
    runner = aiohttp.web.ServerRunner(aiohttp.web.Server(own_port))
    await runner.setup()
    await aiohttp.web.TCPSite(runner, HOST, port).start()
    is_httpx = client_of == "httpx"
    client = (
        httpx.AsyncClient(verify=False, trust_env=False) if is_httpx else aiohttp.ClientSession()
    )
    async with client:
        await first_use_in_a_term(fake, candidate, use)
        await use()
    await runner.cleanup()
    assert ports[0] == ports[1]


# Tracers.


class Collected(sentry_sdk.Transport):
    """Keeps Sentry's events in this process."""

    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        self.events.append(envelope.get_event())


@contextlib.contextmanager
def sentry():
    transport = Collected()
    with sentry_sdk.isolation_scope() as scope:
        client = sentry_sdk.Client(
            dsn=f"http://key@{HOST}/1",
            transport=transport,
            integrations=[AsyncioIntegration()],
            default_integrations=False,
            release="test",
            spotlight=False,
        )
        scope.set_client(client)
        AsyncioIntegration.setup_once()  # Sentry hooks only the first loop of a process by itself.
        yield lambda: any(event and "exception" in event for event in transport.events)
        client.close()


@contextlib.contextmanager
def opentelemetry():
    instrumentor, states = AsyncioInstrumentor(), []
    instrumentor.instrument()
    instrumentor.record_process = lambda start, facts, *_: states.append(facts.get("state"))
    try:
        yield lambda: "exception" in states
    finally:
        instrumentor.uninstrument()


@pytest.mark.parametrize("tracer", [sentry, opentelemetry])
@pytest.mark.parametrize("when", ["before ours", "after ours"])
async def test_a_tracer_and_our_task_hooks_both_work_on_one_loop(fake, candidate, tracer, when):
    async with contextlib.AsyncExitStack() as stack:
        keeps_our_hooks_on = Election("another", backend=fake).running()
        if when == "after ours":
            await stack.enter_async_context(keeps_our_hooks_on)
        saw_a_failure = stack.enter_context(tracer())

        for way in (ways.bare, ways.gathered, ways.in_task_group, ways.waited_for):
            await assert_is_work(fake, candidate("a"), way)

        blocker, a = Blocker(), candidate("a")
        a.job(lambda term: asyncio.gather(asyncio.to_thread(blocker.run)))
        async with a.running():
            await eventually(blocker.entered.is_set)
            assert await is_held_until(blocker.may_end, a, fake)

        async with leader("work", backend=fake):
            librarys_task = library["start"](ways.forever())
            await asyncio.gather(ways.fail_after(0), return_exceptions=True)
        assert not librarys_task.done()
        librarys_task.cancel()
        assert saw_a_failure()
