"""Leader-only routes, and what becomes of a request whose term ends."""

import asyncio
import threading
from typing import Annotated

import anyio.to_thread
import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, WebSocket
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from aioleader import Election, Term
from aioleader.fastapi import require_leader
from tests.fastapi.serving import Server, call, refusal, websocket
from tests.support.waiting import eventually

LOST = (500, "leadership_lost")


async def pass_on(request, call_next):
    return await call_next(request)


@pytest.fixture(params=["bare", "behind BaseHTTPMiddleware"])
def new_app(request):
    """`new_app(election)` gives an application whose routes are all leader-only."""

    def new_app(election):
        app = FastAPI(dependencies=[Depends(require_leader(election))])
        if request.param != "bare":
            app.middleware("http")(pass_on)
        return app

    return new_app


class Blocker:
    """Sync code that runs until the test lets it go."""

    def __init__(self):
        self.entered, self.may_end = threading.Event(), threading.Event()

    def run(self):
        self.entered.set()
        self.may_end.wait(30)

    async def outlives_resignation(self, election, fake):
        """Whether the Lease stays held while this runs, and is released afterwards."""
        await eventually(self.entered.is_set)
        resigning = asyncio.create_task(election.resign())
        await asyncio.wait([resigning], timeout=0.1)
        during = fake.holder("web")
        self.may_end.set()
        await resigning
        return (during, fake.holder("web")) == (election.identity, None)


@pytest.mark.looptime
async def test_the_handler_gets_the_term_and_the_request_leaves_it_running(join):
    a, app = await join("a"), FastAPI()

    @app.get("/")
    async def handler(term: Annotated[Term, Depends(require_leader(a))]):
        return term.token

    assert (await call(app, "/")).json() == a.term.token


@pytest.mark.looptime
async def test_a_follower_answers_at_once_with_the_holder(join, new_app):
    await join("a")
    app = new_app(await join("b"))
    app.get("/")(lambda: pytest.fail("ran on a follower"))
    async with asyncio.timeout(0.001):
        response = await call(app, "/")
    assert refusal(response) == (503, "not_leader", "a")
    assert response.headers["Retry-After"] == "1"


async def test_an_election_that_is_not_running_refuses(fake, new_app):
    app = new_app(Election("web", backend=fake))
    app.get("/")(lambda: pytest.fail("ran with no election"))
    assert refusal(await call(app, "/")) == (503, "not_leader", None)


@pytest.mark.looptime
async def test_an_error_in_a_handler_reaches_the_server_and_does_not_end_the_term(join, new_app):
    a = await join("a")
    app, term = new_app(a), a.term

    @app.get("/{status}")
    async def handler(status: int):
        raise HTTPException(status) if status else KeyError("bug")

    assert (await call(app, "/404")).status_code == 404
    with pytest.raises(KeyError, match="bug"):
        await call(app, "/0")
    assert a.term is term


@pytest.mark.looptime
@pytest.mark.parametrize("end", ["cut off", "the grace ends"])
async def test_an_async_handler_is_cancelled_and_cleans_up_under_the_lease(
    join, fake, new_app, end
):
    a = await join("a")
    await join("b")
    app, holders = new_app(a), []

    @app.get("/", dependencies=[Depends(require_leader(a))])  # A second guard does no harm.
    async def handler():
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(2)
            holders.append(fake.holder("web"))

    requests = asyncio.gather(call(app, "/"), call(app, "/"))
    await asyncio.sleep(1)
    if end == "the grace ends":
        await a.resign()
    else:
        fake.cut_off(a)
    assert [refusal(response)[:2] for response in await requests] == [LOST, LOST]
    assert not any("Retry-After" in response.headers for response in await requests)
    assert holders == ["a", "a"]
    await eventually(lambda: fake.holder("web") == "b")


@pytest.mark.looptime
async def test_a_handler_that_swallows_the_cancel_still_reports_the_loss(join, fake, new_app):
    app = new_app(await join("a"))

    @app.get("/")
    async def handler():
        fake.hand_over("web")
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(1000)
        return "done"

    assert refusal(await call(app, "/")) == (*LOST, "outsider")


@pytest.mark.looptime
async def test_a_cancel_from_the_server_stays_a_cancel_and_frees_the_term(join, fake, new_app):
    a = await join("a")
    app = new_app(a)

    @app.get("/")
    async def handler():
        await asyncio.sleep(1000)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call(app, "/"), 1)
    await asyncio.wait_for(a.resign(), 1)
    assert fake.holder("web") is None


@pytest.mark.parametrize("path", ["/handler", "/dependency", "/run_in_threadpool"])
async def test_the_lease_is_kept_for_the_thread_pool_and_nothing_new_starts(
    join, fake, new_app, path
):
    a, blocker, seen = await join("a", shutdown_grace=0), Blocker(), []

    async def session():
        try:
            yield
        finally:
            await asyncio.sleep(0.01)
            seen.append("closed")

    app = new_app(a)
    app.get("/handler", dependencies=[Depends(session)])(blocker.run)

    @app.get("/dependency", dependencies=[Depends(session), Depends(blocker.run)])
    def after_a_dependency():
        seen.append("started late")

    @app.get("/run_in_threadpool", dependencies=[Depends(session)])
    async def two_threads():
        await run_in_threadpool(blocker.run)
        await run_in_threadpool(seen.append, "started late")

    request = asyncio.create_task(call(app, path))
    assert await blocker.outlives_resignation(a, fake)
    assert refusal(await request)[:2] == LOST
    assert seen == ["closed"]


async def test_a_sync_handler_can_stop_itself_with_check(join, fake, new_app):
    a, blocker = await join("a"), Blocker()
    app = new_app(a)

    @app.get("/")
    def handler(term: Annotated[Term, Depends(require_leader(a))]):
        blocker.run()
        term.check()
        pytest.fail("went on after the loss")

    request = asyncio.create_task(call(app, "/"))
    await eventually(blocker.entered.is_set)
    fake.hand_over("web")
    await eventually(lambda: not a.is_leader)
    blocker.may_end.set()
    assert refusal(await request) == (*LOST, "outsider")


@pytest.mark.looptime
async def test_a_sync_handler_that_is_still_queued_after_the_grace_never_starts(join, new_app):
    a = await join("a", shutdown_grace=0.5)
    app = new_app(a)
    app.get("/")(lambda: pytest.fail("started after the term"))
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    async with anyio.to_thread.current_default_thread_limiter():
        request = asyncio.create_task(call(app, "/"))
        await asyncio.sleep(1)
        await asyncio.wait_for(a.resign(), 1)
        assert refusal(await request)[:2] == LOST


async def test_a_background_task_is_leader_work(join, fake, new_app, stack):
    a, blocker = await join("a"), Blocker()
    app = new_app(a)

    @app.get("/")
    async def handler(tasks: BackgroundTasks):
        tasks.add_task(blocker.run)

    client = await stack.enter_async_context(Server().serving(app))
    assert (await client.get("/")).status_code == 200
    assert await blocker.outlives_resignation(a, fake)


async def test_a_sync_stream_keeps_the_lease_until_its_step_ends(join, fake, new_app, stack):
    a, blocker = await join("a"), Blocker()
    app = new_app(a)

    def chunks():
        yield "first"
        blocker.run()
        yield "late"

    app.get("/")(lambda: StreamingResponse(chunks()))
    client = await stack.enter_async_context(Server().serving(app))
    async with client.stream("GET", "/"):
        assert await blocker.outlives_resignation(a, fake)


async def test_a_stream_is_stopped_before_the_release(join, fake, new_app, stack):
    a, holders = await join("a"), []
    app = new_app(a)

    async def chunks():
        try:
            yield "first"
            await asyncio.sleep(1000)
        finally:
            holders.append(fake.holder("web"))

    app.get("/")(lambda: StreamingResponse(chunks()))
    client = await stack.enter_async_context(Server().serving(app))
    async with client.stream("GET", "/") as response:
        body = response.aiter_text()
        assert await anext(body) == "first"
        await a.resign()
        # Recent versions of BaseHTTPMiddleware give any broken stream a clean end.
        clean_end = [StopAsyncIteration] if app.user_middleware else []
        with pytest.raises((httpx.RemoteProtocolError, *clean_end)):
            await anext(body)
    assert holders == ["a"]


@pytest.mark.looptime
async def test_a_websocket_is_closed_when_the_term_ends_and_then_refused(join, fake, new_app):
    app = new_app(await join("a"))

    @app.websocket("/")
    async def handler(socket: WebSocket):
        await socket.accept()
        fake.hand_over("web")
        await socket.receive()

    assert await websocket(app, "/") == [("websocket.accept", None), ("websocket.close", 1013)]
    assert await websocket(app, "/") == [("websocket.close", 1013)]


@pytest.mark.looptime
async def test_a_resignation_lets_a_request_finish_with_its_tasks_and_be_answered(join, new_app):
    a, b, seen = await join("a"), await join("b"), []
    app = new_app(a)

    async def step(name, seconds):
        await asyncio.sleep(seconds)
        seen.append((name, b.is_leader))

    async def session():
        yield
        await step("commit", 1)

    @app.post("/", dependencies=[Depends(session), Depends(require_leader(a))])
    async def handler(tasks: BackgroundTasks):
        await asyncio.gather(step("fast", 1), step("slow", 5))
        tasks.add_task(step, "background", 1)
        return "done"

    request = asyncio.create_task(call(app, "/", "POST"))
    await asyncio.sleep(0.5)
    resigning = asyncio.create_task(a.resign())
    await asyncio.sleep(0.1)
    assert refusal(await call(app, "/", "POST"))[:2] == (503, "not_leader")
    await resigning
    assert (await request).json() == "done"
    assert seen == [(name, False) for name in ("fast", "slow", "background", "commit")]
    await b.leading.wait()


@pytest.mark.looptime
@pytest.mark.parametrize("end", ["resign", "loss"])
async def test_a_post_runs_once_behind_a_proxy_that_retries_503(join, fake, new_app, end):
    a, b, runs = await join("a"), await join("b"), []

    def app_of(election):
        async def handler():
            runs.append(election.identity)
            await asyncio.sleep(30 if end == "loss" else 2)

        app = new_app(election)
        app.post("/")(handler)
        return app

    async def through_proxy():
        response = await call(app_of(a), "/", "POST")
        if response.status_code == 503:
            await b.leading.wait()
            response = await call(app_of(b), "/", "POST")
        return response.status_code

    request = asyncio.create_task(through_proxy())
    await asyncio.sleep(1)
    await a.resign() if end == "resign" else fake.cut_off(a)
    assert (await request, runs) == (200 if end == "resign" else 500, ["a"])


@pytest.mark.looptime
async def test_a_route_can_resign_and_answer(join, fake, new_app):
    a = await join("a")
    app = new_app(a)

    @app.post("/")
    async def handler():
        await a.resign()
        return "resigned"

    assert (await call(app, "/", "POST")).json() == "resigned"
    await eventually(lambda: fake.holder("web") is None)


@pytest.mark.looptime
@pytest.mark.parametrize("resign_at", [1, 3], ids=["in the handler", "in the stream"])
async def test_a_stream_does_not_hold_up_a_resignation_and_its_tasks_stop(join, new_app, resign_at):
    a, started = await join("a"), []
    app = new_app(a)

    async def chunks():
        started.append(asyncio.create_task(asyncio.sleep(1000)))
        while True:
            yield "chunk"
            await asyncio.sleep(1)

    @app.get("/")
    async def handler():
        await asyncio.sleep(2)
        return StreamingResponse(chunks())

    request = asyncio.create_task(call(app, "/"))
    await asyncio.sleep(resign_at)
    await asyncio.wait_for(a.resign(), 1.2)
    assert started[0].cancelled()
    await asyncio.gather(request, return_exceptions=True)


@pytest.mark.looptime
@pytest.mark.parametrize("answered", [True, False], ids=["after its response", "after a loss"])
async def test_what_a_route_leaves_running_is_work_only_if_it_was_cut_short(
    join, fake, new_app, answered
):
    a, tasks = await join("a"), []
    app = new_app(a)

    async def start_another():
        await asyncio.sleep(2)
        tasks.append(asyncio.create_task(asyncio.sleep(50)))
        await asyncio.sleep(50)

    @app.get("/")
    async def handler():
        tasks.append(asyncio.create_task(start_another()))
        await asyncio.sleep(1 if answered else 1000)

    request = asyncio.create_task(call(app, "/"))
    await asyncio.sleep(3)
    fake.hand_over("web")
    await request
    await asyncio.wait(tasks)
    assert [task.cancelled() for task in tasks] == [not answered] * 2


@pytest.mark.parametrize("start", [asyncio.to_thread, run_in_threadpool])
async def test_the_lease_is_kept_for_the_thread_of_a_request_that_the_server_cancelled(
    join, fake, new_app, start
):
    a, blocker = await join("a"), Blocker()
    app = new_app(a)

    @app.get("/")
    async def handler():
        await start(blocker.run)

    request = asyncio.create_task(call(app, "/"))
    await eventually(blocker.entered.is_set)
    request.cancel()
    assert await blocker.outlives_resignation(a, fake)
    await asyncio.wait([request])


@pytest.mark.parametrize("start", [asyncio.to_thread, run_in_threadpool])
async def test_the_lease_is_kept_for_a_thread_that_a_request_starts_under_gather(
    join, fake, new_app, start
):
    a, blocker = await join("a", shutdown_grace=0), Blocker()
    app = new_app(a)

    @app.get("/")
    async def handler():
        await asyncio.gather(start(blocker.run), asyncio.sleep(1000))

    request = asyncio.create_task(call(app, "/"))
    assert await blocker.outlives_resignation(a, fake)
    assert refusal(await request)[:2] == LOST
