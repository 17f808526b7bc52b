"""Routing by key among replicas of some shards, on virtual time and a network in memory."""

import asyncio
import contextlib
import itertools
import signal
from typing import Annotated
from urllib.parse import quote

import attrs
import httpx
import pytest
from fastapi import Depends, FastAPI, HTTPException, Request, Response

from aioleader import ConfigurationError, Election, LossReason, Term
from aioleader.fastapi import ForwardToLeader, ForwardToOwner, require_owner, router
from aioleader.fastapi._replay import RecordedRequest
from aioleader.shards import Shards
from tests.fastapi.serving import call, lifespan_of, refusal, websocket
from tests.support.waiting import eventually

pytestmark = pytest.mark.looptime

KEYS = [f"tenant-{number}" for number in range(24)]
MIB = 2**20


def now():
    return asyncio.get_running_loop().time()


@attrs.frozen
class Replica:
    shards: Shards
    app: FastAPI
    stack: contextlib.AsyncExitStack

    def a_key(self):
        return next(key for key in KEYS if self.shards.term_for(key))

    async def post(self, key, **options):
        return await call(self.app, f"/tenants/{quote(key)}/sync", "POST", **options)


@pytest.fixture
def runs():
    """The replica, the key and the size of the body of each request that has run."""
    return []


@pytest.fixture
def start(fake, network, stack, runs):
    async def start(name, count=4, paths=("/tenants/{key}",), wait=5, before=None, **options):
        options = {"address": f"http://{name}.test", "settle": 0} | options
        shards, app = Shards("web", count, identity=name, backend=fake, **options), FastAPI()
        app.add_middleware(ForwardToOwner, shards=shards, paths=paths)
        app.include_router(router(shards))
        earlier = [Depends(before)] if before else []

        @app.post("/tenants/{tenant}/sync", dependencies=earlier)
        @app.post("/tenants/{tenant}/notes/{title}")
        @app.post("/tenants/by-id/{tenant:int}/sync")
        @app.post("/files/{tenant:path}")
        @app.post("/numbers/{tenant:int}")
        async def sync(
            tenant,
            request: Request,
            term: Annotated[Term, Depends(require_owner(shards, "tenant"))],
            takes: float = 0,
            status: int = 200,
        ):
            assert term.name == shards.term_for(tenant).name
            runs.append((name, tenant, len(await request.body())))
            await asyncio.sleep(takes)
            return Response(name, status, {"Aioleader-Accepted": "no"} if status == 503 else {})

        @app.get("/{path:path}")
        async def anywhere():
            return Response(name)

        network.hosts[f"{name}.test"] = httpx.ASGITransport(app)
        replica = Replica(shards, app, await stack.enter_async_context(contextlib.AsyncExitStack()))
        await replica.stack.enter_async_context(shards.running())
        await asyncio.sleep(wait)
        return replica

    return start


@pytest.mark.parametrize("keys", [None, lambda: KEYS[:12]], ids=["by shard", "by key"])
async def test_each_request_runs_once_on_the_owner_of_its_key(start, runs, keys):
    a, b = await start("a", keys=keys), await start("b", keys=keys)
    for replica, key in itertools.product([a, b], KEYS):
        response = await replica.post(key, content=b"body")
        assert response.text == a.shards.owner_of(key).identity
        assert "Aioleader-Accepted" not in response.headers
        assert [runs.pop(), *runs] == [(response.text, key, 4)]
    assert {a.shards.owner_of(key).identity for key in KEYS} == {"a", "b"}


async def test_a_pattern_covers_all_below_it_but_no_other_path_or_status_route(start):
    a, b = await start("a"), await start("b", paths=["/tenants/{key}", "/{key}/active"])
    key = a.a_key()
    for path in [f"/tenants/{key}", f"/tenants/{key}/", f"/tenants/{key}/a/b"]:
        assert (await call(b.app, path)).text == "a"
    for path in ["/tenants", "/tenants/", f"/tenants-old/{key}", f"/v2/tenants/{key}"]:
        assert (await call(b.app, path)).text == "b"
    assert (await call(b.app, "/leader/active")).json()["identity"] == "b"


@pytest.mark.parametrize(
    ("written", "key"),
    [
        ("/tenants/%61cme{}/sync", "acme{}"),
        ("/tenants/m%C3%BCller%20%26%20co{}/sync", "müller & co{}"),
        ("/tenants/a%252Fb{}/sync", "a%2Fb{}"),
        ("/tenants/a+b%3F%23{}/sync", "a+b?#{}"),
        ("/tenants/a%0D%0AHost:%20x{}/sync", "a\r\nHost: x{}"),
        ("/tenants/acme{}/notes/two%0Alines", "acme{}"),
        ("/tenants/by-id/7{}/sync", "7{}"),
        ("/tenants/%FF{}/sync", "\ufffd{}"),
        ("/files/a%2Fb/c{}", "a/b/c{}"),
        ("/numbers/007{}", "7{}"),
    ],
)
async def test_the_forwarder_and_the_route_agree_on_a_key_however_it_is_written(
    start, runs, written, key
):
    paths = ["/tenants/{key}", "/files/{key:path}", "/numbers/{key:int}"]
    paths.append("/tenants/by-id/{key:int}")  # It lies below the first.
    a, _ = await start("a", paths=paths), await start("b", paths=paths)
    began = now()
    for number in range(10):
        assert (await call(a.app, written.format(number), "POST")).status_code == 200
        assert str(runs[-1][1]) == key.format(number)
    assert {name for name, *_ in runs} == {"a", "b"}
    assert now() == began


async def test_a_pattern_that_reads_another_key_than_the_route_is_named_in_the_log(start, caplog):
    a = await start("a", paths=["/numbers/{key}"])
    for _ in range(2):
        await call(a.app, "/numbers/007", "POST")
    assert caplog.text.count("took the key '007' from a request's path, but the route has '7'") == 1


@pytest.mark.parametrize("new_count", [8, 5])
async def test_no_request_fails_or_runs_twice_in_a_rollout_or_a_change_of_count(
    start, network, runs, new_count
):
    replicas = [await start(name, 8, settle=None) for name in "abc"]
    await asyncio.sleep(30)

    async def post_for(seconds):
        for _ in range(round(seconds * 5)):
            post = replicas[-1].post(KEYS[len(requests) % len(KEYS)], params={"takes": 0.3})
            requests.append(asyncio.create_task(post))
            await asyncio.sleep(0.2)

    requests = []
    for name in "def":
        replicas.append(await start(name, new_count, settle=None, wait=0))
        await post_for(3)
        old = replicas.pop(0)
        del network.hosts[f"{old.shards.identity}.test"]  # uvicorn stops listening first.
        await post_for(0.6)
        await asyncio.gather(old.stack.aclose(), post_for(2))
    await post_for(4)
    assert {response.status_code for response in await asyncio.gather(*requests)} == {200}
    assert len(runs) == len(requests)
    assert replicas[0].shards.report().active_count == new_count


async def test_requests_for_unlisted_keys_cause_one_call_of_keys_a_second_at_most(start):
    listed, calls = [], []

    async def keys():
        calls.append(now())
        return listed

    a = await start("a", keys=keys)

    @a.app.post("/tenants/{tenant}/cursor")
    async def cursor(term: Annotated[Term, Depends(require_owner(a.shards, "tenant"))]):
        with contextlib.suppress(ConfigurationError):
            return await term.load("cursor", default="start")

    calls.clear()
    requests, began = [], now()
    for number in range(40):
        requests.append(asyncio.create_task(call(a.app, f"/tenants/{number}/cursor", "POST")))
        await asyncio.sleep(0.05)
    assert {response.json() for response in await asyncio.gather(*requests)} == {None}
    assert [at - began for at in calls] == pytest.approx([0, 1, 2], abs=0.01)

    listed.append("new")
    assert (await call(a.app, "/tenants/new/cursor", "POST")).json() == "start"
    began = now()
    await a.shards.refresh()
    assert now() == began


async def test_a_replica_that_stands_by_with_another_count_forwards(start):
    await start("a"), await start("b")
    other = await start("c", 8)
    assert other.shards.report().active_count == 4
    assert {(await other.post(key)).text for key in KEYS} == {"a", "b"}


@pytest.mark.parametrize("seconds", [0, 6])
async def test_a_replica_that_is_starting_holds_a_request_until_it_sees_the_owner_renew(
    start, slow_start, seconds
):
    await start("a", wait=4.01)
    slow_start(seconds)
    b = await start("b", 8, wait=0)
    assert (await b.post(KEYS[0])).status_code == 200


async def test_with_no_owner_a_request_is_refused_after_one_retry_period(start):
    async def never():
        return False

    a, began = await start("a", eligible=never), now()
    response = await a.post(KEYS[0])
    assert refusal(response) == (503, "no_owner", None)
    assert response.headers["Retry-After"] == "1"
    assert now() - began == pytest.approx(2)


async def test_a_request_whose_connection_is_refused_goes_to_the_next_owner_whatever_its_size(
    start, network, runs, caplog
):
    a, b = await start("a"), await start("b")
    key = a.a_key()
    del network.hosts["a.test"]
    request = asyncio.create_task(b.post(key, content=bytes(3 * MIB)))
    await asyncio.sleep(1)
    await a.stack.aclose()
    assert (await request).status_code == 200
    assert runs == [("b", key, 3 * MIB)]
    assert "forwarding to" not in caplog.text


async def test_an_owner_that_keeps_refusing_connections_gives_503_and_one_warning(
    start, network, caplog
):
    a, b = await start("a"), await start("b")
    del network.hosts["a.test"]
    for _ in range(2):
        assert refusal(await b.post(a.a_key())) == (503, "no_owner", "a")
    assert caplog.text.count("to a at http://a.test failed: ConnectionRefusedError") == 1


@pytest.mark.parametrize("entry", ["the old owner", "the new owner"])
@pytest.mark.parametrize(("size", "is_sent_again"), [(0, True), (MIB, True), (MIB + 1, False)])
async def test_a_request_that_is_refused_after_its_body_was_read_goes_on_if_that_is_small(
    start, runs, entry, size, is_sent_again
):
    async def slow_authentication(request: Request):
        await request.body()
        await eventually(lambda: b.shards.term_for(key))

    async def in_two_parts():
        yield bytes(size // 2)
        yield bytes(size - size // 2)

    may_own = True

    async def eligible():
        return may_own

    a, b = await start("a", before=slow_authentication, eligible=eligible), await start("b")
    key = a.a_key()
    first = a if entry == "the old owner" else b
    request = asyncio.create_task(first.post(key, content=in_two_parts()))
    may_own = False
    response = await request
    if is_sent_again:
        assert (response.status_code, runs) == (200, [("b", key, size)])
    else:
        assert (refusal(response), runs) == ((503, "not_owner", "b"), [])


async def test_a_503_from_a_handler_is_passed_on_and_the_request_is_not_sent_again(start, runs):
    a, b = await start("a"), await start("b")
    for replica in (a, b):
        response = await replica.post(a.a_key(), params={"status": 503})
        assert (response.status_code, response.text) == (503, "a")
    assert len(runs) == 2


@pytest.mark.parametrize("entry", ["the owner", "another replica"])
@pytest.mark.parametrize("through", ["the application", "the router"])
@pytest.mark.parametrize("target", ["another key", "its own path", "its own guarded path"])
async def test_a_request_is_not_sent_again_because_its_handlers_sub_request_was_refused(
    start, entry, through, target
):
    may_own, batches = True, []

    async def eligible():
        return may_own

    async def batch(tenant, request: Request):
        nonlocal may_own
        if "is_sub_request" in request.scope:
            return "not refused"
        batches.append(tenant)
        path = f"/tenants/{b.a_key()}/sync"
        if target != "another key":
            path, may_own = request.url.path, False
            await eventually(lambda: not a.shards.term_for(tenant))
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request"})
        inner = a.app if through == "the application" else a.app.router
        with contextlib.suppress(HTTPException):
            scope = {**request.scope, "path": path, "is_sub_request": True}
            await inner(scope, incoming.get, asyncio.Queue().put)
        return "done"

    a, b = await start("a", eligible=eligible), await start("b")
    guards = [Depends(require_owner(a.shards, "tenant"))] if "guarded" in target else []
    a.app.post("/tenants/{tenant}/batch", dependencies=guards)(batch)
    first, key = a if entry == "the owner" else b, a.a_key()
    response = await call(first.app, f"/tenants/{key}/batch", "POST")
    assert (response.json(), batches) == ("done", [key])


async def test_a_move_waits_for_a_request_that_has_begun(start, runs):
    a, b = await start("a"), await start("b")
    request = asyncio.create_task(b.post(key := a.a_key(), params={"takes": 5}))
    await asyncio.sleep(1)
    stop = asyncio.create_task(a.stack.aclose())
    await asyncio.sleep(3)
    assert b.shards.term_for(key) is None
    assert ((await request).text, len(runs)) == ("a", 1)
    await stop


async def test_a_request_that_a_loss_cuts_short_gets_500_and_is_not_sent_again(start, runs, fake):
    a, b = await start("a"), await start("b")
    request = asyncio.create_task(b.post(a.a_key(), params={"takes": 100}))
    await asyncio.sleep(1)
    fake.cut_off("a")
    assert refusal(await request)[:2] == (500, "leadership_lost")
    assert len(runs) == 1
    fake.heal("a")


async def test_nothing_is_sent_to_an_owner_whose_renewals_have_stopped(start, runs, fake):
    a, b = await start("a"), await start("b")
    key = a.a_key()
    fake.kill("a")
    await asyncio.sleep(4.1)
    assert refusal(await b.post(key)) == (503, "no_owner", "a")
    assert runs == []


async def test_an_address_that_leads_to_the_wrong_replica_makes_no_loop(start, runs, caplog):
    a, b = await start("a", address="http://b.test"), await start("b")
    assert refusal(await b.post(a.a_key())) == (503, "not_owner", "a")
    assert caplog.text.count("check that each replica has an address= of its own") == 1
    assert runs == []


async def test_other_forwarders_in_the_application_do_not_hide_a_refusal(start):
    a, b = await start("a", address="http://b.test"), await start("b")
    b.app.add_middleware(ForwardToOwner, shards=Shards("mail", 4), paths=["/mail/{key}"])
    b.app.add_middleware(ForwardToLeader, election=Election("billing"), paths=["/invoices"])
    began = now()
    assert refusal(await b.post(a.a_key())) == (503, "not_owner", "a")
    assert now() - began == pytest.approx(2)  # It knew that the request had not run, and retried.
    assert (await b.post(b.a_key())).text == "b"


async def test_an_owner_with_no_address_gives_503_at_once(start):
    a, b = await start("a", address=None), await start("b")
    began = now()
    assert refusal(await b.post(a.a_key())) == (503, "no_address", "a")
    assert now() == began


async def test_a_websocket_is_refused_on_any_replica_but_the_owner(start):
    a, b = await start("a"), await start("b")
    path = f"/tenants/{a.a_key()}"
    assert await websocket(b.app, path) == [("websocket.close", 1013)]
    assert await websocket(a.app, path) == [("websocket.close", 1000)]  # It has no such route.


async def test_without_the_middleware_require_owner_refuses_at_once_and_names_the_owner(start):
    a, b = await start("a"), await start("b", paths=["/other/{key}"])
    assert refusal(await b.post(a.a_key())) == (503, "not_owner", "a")


async def test_require_owner_names_the_parameters_of_a_route_that_lacks_its_own(start):
    a = await start("a")
    a.app.post("/{customer}", dependencies=[Depends(require_owner(a.shards, "tenant"))])(lambda: 1)
    with pytest.raises(ConfigurationError, match=r"'tenant'.*parameters are \['customer'\]"):
        await call(a.app, "/acme", "POST")
    with pytest.raises(ConfigurationError, match="pass 'tenant'"):
        require_owner(a.shards, "{tenant}")


@pytest.mark.parametrize(
    "paths",
    [
        "/t/{key}",
        [],
        ["/t"],
        ["t/{key}"],
        ["/t/{id}"],
        ["/{key}/*"],
        ["/{key}/{key}"],
        ["/{key:x}"],
    ],
)
async def test_wrong_patterns_are_refused_with_an_example(fake, paths):
    with pytest.raises(ConfigurationError, match=r"such as \['/tenants/\{key\}'\]"):
        ForwardToOwner(FastAPI(), shards=Shards("web", 4, backend=fake), paths=paths)


async def test_what_needs_shards_refuses_an_election(fake):
    election = Election("web", backend=fake)
    with pytest.raises(ConfigurationError, match="use ForwardToLeader"):
        ForwardToOwner(FastAPI(), shards=election, paths=["/{key}"])
    with pytest.raises(ConfigurationError, match="require_leader"):
        require_owner(election, "key")


async def test_a_body_that_arrives_byte_by_byte_is_kept_in_one_piece():
    async def receive():
        return {"type": "http.request", "body": b"x", "more_body": True}

    request = RecordedRequest(receive)
    recording = request.from_start()
    for _ in range(1000):
        await recording()
    assert await request.from_start()() == {**await receive(), "body": b"x" * 1000}


@pytest.mark.parametrize("options", [{}, {"keys": lambda: KEYS}, {"eligible": lambda: True}])
async def test_keys_move_at_sigterm_while_the_server_finishes_a_slow_request(
    server_signals, start, network, options
):
    a, b = await start("a", **options), await start("b", **options)
    handler, busy = signal.getsignal(signal.SIGTERM), a.a_key()
    others = [key for key in KEYS if a.shards.shard_for(key) != a.shards.shard_for(busy)]
    async with lifespan_of(a.app):
        slow = asyncio.create_task(a.post(busy, params={"takes": 10}))
        await asyncio.sleep(1)
        signal.raise_signal(signal.SIGTERM)
        del network.hosts["a.test"]  # uvicorn stops listening at once.
        for replica, key in itertools.product([b, a], others):
            assert (await replica.post(key)).text == "b"
        assert (await slow).text == "a"
        await asyncio.sleep(60)
        assert (len(b.shards.owned), (await a.post(busy)).text) == (4, "b")
    assert (server_signals, signal.getsignal(signal.SIGTERM)) == ([signal.SIGTERM], handler)


@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "handle_sigterm=False"])
async def test_keys_stay_at_sigterm_with_no_other_replica_or_if_asked(
    server_signals, start, is_alone
):
    a = await start("a", handle_sigterm=is_alone)
    if not is_alone:
        await start("b")
    async with lifespan_of(a.app):
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(5)
        assert (bool(a.shards.owned), server_signals) == (True, [signal.SIGTERM])


@pytest.mark.parametrize("options", [{}, {"keys": lambda: KEYS}, {"eligible": lambda: True}])
async def test_a_replica_that_gets_sigterm_while_it_starts_keeps_no_shard(
    server_signals, start, slow_start, options
):
    b = await start("b", **options)
    slow_start(3)
    a = await start("a", wait=0, **options)
    async with lifespan_of(a.app):
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(60)
        assert (len(b.shards.owned), a.shards.report().is_member) == (4, False)


async def test_a_lone_replica_that_got_sigterm_stops_its_shards_once_another_joins(
    server_signals, start, caplog
):
    caplog.set_level("INFO", "aioleader")
    a = await start("a")
    terms = list(a.shards.owned.values())
    async with lifespan_of(a.app):
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(5)
        b = await start("b")
        assert len(b.shards.owned) == 4
    assert {term.reason for term in terms} == {LossReason.STOPPED}
    assert "giving up all shards: this replica is stopping" in caplog.text


async def test_keys_stay_at_sigterm_if_the_only_other_replica_is_leaving(server_signals, start):
    a, b = await start("a"), await start("b")
    slow = asyncio.create_task(b.post(b.a_key(), params={"takes": 10}))
    async with lifespan_of(b.app):
        await asyncio.sleep(1)
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(1)
        async with lifespan_of(a.app):
            signal.raise_signal(signal.SIGTERM)
            await slow
            await asyncio.sleep(5)
            assert len(a.shards.owned) == 4
