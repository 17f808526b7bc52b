"""A web server stops listening at SIGTERM, but ends its lifespan only after its slowest request."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys

import httpx
import pytest
from fastapi import Depends, FastAPI

from aioleader import Election, LossReason
from aioleader._election.election import candidate_of
from aioleader.fastapi import ForwardToLeader, require_leader
from tests.fastapi.serving import call, lifespan_of
from tests.support.paths import IMPORT_ROOT
from tests.support.ports import HOST, free_port
from tests.support.waiting import wait_until


def test_a_follower_takes_over_while_uvicorn_finishes_a_slow_request(spawn):
    def start(port):
        command = [sys.executable, "-m", "uvicorn", "tests.fastapi.forwarding_app:app"]
        env = {"ADDRESS": f"http://{HOST}:{port}", "AIOLEADER_BACKEND": "local"}
        server = spawn([*command, "--host", HOST, "--port", port], env=env, cwd=IMPORT_ROOT)
        server.wait_for("Uvicorn running", 100)
        return server

    def wait_until_served(port, by):
        url = f"http://{HOST}:{port}/orders"
        wait_until(lambda: client.get(url).json() == by.pid, 20)

    with httpx.Client(trust_env=False, timeout=30) as client:
        leader = start(leaders_port := free_port())
        wait_until_served(leaders_port, by=leader)
        follower = start(followers_port := free_port())
        wait_until_served(followers_port, by=leader)
        with socket.create_connection((HOST, leaders_port)) as export:
            export.sendall(b"GET /export HTTP/1.1\r\nHost: web.test\r\n\r\n")
            leader.wait_for("the export began")
            leader.signal(signal.SIGTERM)
            wait_until_served(followers_port, by=follower)
            assert leader.returncode is None
    leader.wait()
    assert leader.find("Application shutdown complete")


@pytest.fixture
def start(fake, network, stack, server_signals):
    async def start(name, **options):
        address = f"http://{name}.test"
        election = Election("web", identity=name, address=address, backend=fake, **options)
        app = FastAPI()
        app.add_middleware(ForwardToLeader, election=election, paths=["/orders"])

        @app.get("/orders", dependencies=[Depends(require_leader(election))])
        async def orders(takes: float = 0):
            await asyncio.sleep(takes)
            return name

        network.hosts[f"{name}.test"] = httpx.ASGITransport(app)
        await stack.enter_async_context(election.running())
        await asyncio.sleep(5)
        return election, app

    return start


async def sigterm():
    signal.raise_signal(signal.SIGTERM)
    await asyncio.sleep(1)


@pytest.mark.looptime
async def test_a_handover_at_sigterm_waits_for_requests_and_reads_as_a_shutdown(start, caplog):
    caplog.set_level(logging.INFO, "aioleader")
    (a, app), (b, _) = await start("a"), await start("b")
    term = a.term
    async with lifespan_of(app):
        slow = asyncio.create_task(call(app, "/orders?takes=10"))
        await asyncio.sleep(1)
        await sigterm()
        await sigterm()
        assert (term.reason, b.is_leader) == (LossReason.STOPPED, False)
        assert (await slow).json() == "a"
        await asyncio.sleep(5)
        assert (await call(app, "/orders")).json() == "b"
    assert caplog.text.count("got SIGTERM") == 1
    assert "it was stopped in favour of b" in caplog.text


@pytest.mark.looptime
async def test_a_lone_leader_finishes_its_requests_and_hands_over_once_a_replica_starts(start):
    a, app = await start("a")
    async with lifespan_of(app):
        slow = asyncio.create_task(call(app, "/orders?takes=100"))
        await asyncio.sleep(1)
        await sigterm()
        assert ((await slow).json(), a.is_leader) == ("a", True)
        b, _ = await start("b")
        assert b.is_leader


@pytest.mark.looptime
async def test_a_follower_that_got_sigterm_is_not_handed_the_lease(start):
    (a, app_of_a), (_, app_of_b) = await start("a"), await start("b")
    term = a.term
    async with lifespan_of(app_of_b):
        await sigterm()
        async with lifespan_of(app_of_a):
            await sigterm()
            await asyncio.sleep(60)
            assert term.reason is None


@pytest.mark.looptime
async def test_a_replica_that_handed_over_during_prestop_goes_on_forwarding(start):
    (a, app), (b, _) = await start("a"), await start("b")
    async with lifespan_of(app):
        candidate_of(a).note_terminating()  # As `LeaderLabel` does when the pod is deleted.
        await asyncio.sleep(5)
        term = b.term
        await sigterm()
        await asyncio.sleep(60)
        assert ((await call(app, "/orders")).json(), term.reason) == ("b", None)


@pytest.mark.looptime
@pytest.mark.parametrize("handle_sigterm", [True, False])
async def test_a_leader_hands_over_beside_a_handler_on_the_loop_unless_told_not_to(
    start, handle_sigterm
):
    (_, app), (b, _) = await start("a", handle_sigterm=handle_sigterm), await start("b")
    loop, server_was_told = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.ExitStack() as cleanup:
        loop.add_signal_handler(signal.SIGTERM, server_was_told.set)
        cleanup.callback(loop.remove_signal_handler, signal.SIGTERM)
        async with lifespan_of(app):
            await sigterm()
    assert (server_was_told.is_set(), b.is_leader) == (True, handle_sigterm)


@pytest.mark.looptime
async def test_a_sigterm_in_one_lifespan_has_no_effect_on_the_next(server_signals, fake, start):
    a = Election("web", identity="a", backend=fake)
    app = FastAPI(lifespan=a.lifespan)
    app.add_middleware(ForwardToLeader, election=a, paths=["/orders"])
    async with lifespan_of(app):
        await sigterm()
    async with lifespan_of(app):
        await asyncio.sleep(5)
        b, _ = await start("b")
        assert a.is_leader
        await sigterm()
        assert b.is_leader
