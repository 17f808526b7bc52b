"""`uninterrupted()`, `save` and `load` in leader-only routes."""

import asyncio
import threading
from typing import Annotated

import anyio.from_thread
import pytest
from fastapi import Depends, FastAPI, HTTPException
from fastapi.concurrency import run_in_threadpool

from aioleader import Term
from aioleader.fastapi import require_leader
from tests.fastapi.serving import call, refusal
from tests.fastapi.test_require_leader import LOST, Blocker, pass_on
from tests.support.waiting import eventually


@pytest.fixture(params=["bare", "behind BaseHTTPMiddleware"])
def app(request):
    app = FastAPI()
    if request.param != "bare":
        app.middleware("http")(pass_on)
    return app


def term_of(election):
    return Annotated[Term, Depends(require_leader(election))]


def uninterrupted(election):
    """A dependency that keeps a block open for the whole request."""

    async def hold(term: term_of(election)):
        async with term.uninterrupted():
            yield term

    return Annotated[Term, Depends(hold)]


def session(seen):
    async def open_and_close():
        try:
            yield
        finally:
            await asyncio.sleep(0.01)
            seen.append("closed")

    return Depends(open_and_close)


async def saved_by_next_leader(election):
    await election.leading.wait()
    return await election.term.load("count")


async def test_async_and_sync_handlers_share_a_checkpoint_with_the_next_leader(join, app):
    a, b = await join("a"), await join("b")

    @app.get("/async")
    async def count(term: term_of(a)):
        await term.save("count", await term.load("count", 0) + 1)

    @app.get("/sync")
    def count_in_a_thread(term: term_of(a)):
        anyio.from_thread.run(term.save, "count", anyio.from_thread.run(term.load, "count") + 1)

    for path in ("/async", "/sync", "/async"):
        assert (await call(app, path)).status_code == 200
    await a.resign()
    assert await saved_by_next_leader(b) == 3


@pytest.mark.looptime
@pytest.mark.parametrize("raises", [False, True])
async def test_a_resignation_waits_for_a_handler_that_has_its_own_uninterrupted_block(
    join, app, raises
):
    a, b, seen = await join("a"), await join("b"), []

    @app.get("/", dependencies=[Depends(require_leader(a)), session(seen)])
    async def handler(term: term_of(a)):
        async with term.uninterrupted():
            await asyncio.sleep(5)
            await term.save("count", 1)
            if raises:
                raise HTTPException(409)
        seen.append("went on")

    request = asyncio.create_task(call(app, "/"))
    await asyncio.sleep(1)
    await a.resign()
    assert (await request).status_code == (409 if raises else 200)
    assert seen == (["closed"] if raises else ["went on", "closed"])
    assert await saved_by_next_leader(b) == 1


@pytest.mark.looptime
@pytest.mark.parametrize("end", ["loss", "end of the grace"])
async def test_an_uninterrupted_block_in_a_handler_is_cancelled_at_a_loss_or_after_the_grace(
    join, fake, app, end
):
    a = await join("a", shutdown_grace=3)

    @app.get("/")
    async def handler(term: uninterrupted(a)):
        await asyncio.sleep(5)
        pytest.fail("was not cancelled")

    request = asyncio.create_task(call(app, "/"))
    await asyncio.sleep(1)
    if end == "loss":
        fake.hand_over("web")
    else:
        await a.resign()
    assert refusal(await request)[:2] == LOST


@pytest.mark.parametrize("path", ["/sync", "/async"])
async def test_a_request_that_is_uninterrupted_as_a_whole_gets_its_answer(join, fake, app, path):
    a, b, blocker, seen = await join("a"), await join("b"), Blocker(), []
    guards = [Depends(require_leader(a)), session(seen)]

    @app.get("/sync", dependencies=guards)
    def handler(term: uninterrupted(a)):
        blocker.run()
        anyio.from_thread.run(term.save, "count", 1)
        return {"stopping": term.stopping}

    @app.get("/async", dependencies=guards)
    async def async_handler(term: uninterrupted(a)):
        return await run_in_threadpool(handler, term)

    request = asyncio.create_task(call(app, path))
    await eventually(blocker.entered.is_set)
    resigning = asyncio.create_task(a.resign())
    await eventually(lambda: not a.is_leader)
    blocker.may_end.set()
    response = await request
    await resigning
    assert (response.status_code, response.json()) == (200, {"stopping": False})
    assert (seen, await saved_by_next_leader(b)) == (["closed"], 1)


@pytest.mark.parametrize("end", ["resign", "loss"])
async def test_a_sync_handler_can_save_after_a_resignation_but_not_after_a_loss(
    join, fake, app, end
):
    a, blocker, saved = await join("a"), Blocker(), threading.Event()

    @app.get("/")
    def handler(term: term_of(a)):
        blocker.run()
        anyio.from_thread.run(term.save, "count", 1)
        saved.set()

    request = asyncio.create_task(call(app, "/"))
    if end == "resign":
        assert await blocker.outlives_resignation(a, fake)
    else:
        await eventually(blocker.entered.is_set)
        fake.hand_over("web")
        await eventually(lambda: not a.is_leader)
        blocker.may_end.set()
    assert (await request).status_code == (200 if end == "resign" else 500)
    assert saved.is_set() == (end == "resign")
