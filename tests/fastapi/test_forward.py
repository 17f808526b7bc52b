"""What the forwarder sends and answers, on virtual time and with a mock as the leader."""

import asyncio
import gzip
import json
import runpy

import h11
import httpx
import pytest
import respx
from fastapi import FastAPI

from aioleader import ConfigurationError, Election
from aioleader.fastapi import ForwardToLeader, router
from tests.fastapi.serving import call, refusal, websocket
from tests.support.manual import examples
from tests.support.waiting import eventually

pytestmark = pytest.mark.looptime

LEADER = "http://a.test:8000"


def app_of(election, paths=("/orders",)):
    app = FastAPI()
    app.add_middleware(ForwardToLeader, election=election, paths=paths)
    app.include_router(router(election, show_address=True))

    @app.get("/{path:path}")
    async def local():
        return "local"

    return app


@pytest.fixture
def upstream(network):
    """Catches whatever is forwarded, to any host."""
    mock = respx.Router()
    network.others = httpx.MockTransport(mock.async_handler)
    return mock.route().respond(json="forwarded")


@pytest.fixture
async def follower(join, upstream):
    await join("a", address=LEADER)
    return await join("b")


@pytest.mark.parametrize(
    ("path", "served"),
    [
        ("/orders", "forwarded"),
        ("/orders/", "forwarded"),
        ("/orders/7/items", "forwarded"),
        ("/%6Frders", "forwarded"),
        ("/orders-archive", "local"),
        ("/", "local"),
    ],
)
async def test_a_path_covers_itself_and_all_below_it(follower, path, served):
    assert (await call(app_of(follower), path)).json() == served


async def test_the_leader_serves_the_paths_itself(join, upstream):
    assert (await call(app_of(await join("a", address=LEADER)), "/orders")).json() == "local"


async def test_the_status_routes_are_never_forwarded(follower):
    app = app_of(follower, ["/"])
    assert (await call(app, "/anything")).json() == "forwarded"
    for path in ["/leader", "/leader/healthz", "/leader/active"]:
        assert (await call(app, path)).json()["identity"] == "b"


async def test_a_write_is_forwarded_though_its_path_ends_like_a_status_route(follower):
    for path in ["/leader", "/teams/7/leader/active"]:
        assert (await call(app_of(follower, ["/"]), path, "PUT")).json() == "forwarded"


async def test_the_request_and_the_response_pass_unchanged(follower, upstream):
    cookies = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    packed = gzip.compress(b"made")
    upstream.respond(201, headers=[*cookies, ("Content-Encoding", "gzip")], content=packed)
    target, headers = "/orders/a%2Fb?q=1&q=%20", {"Authorization": "Bearer user"}
    app = app_of(follower)
    await call(app, "/orders")
    response = await call(app, target, "PUT", content=b"order", headers=headers)
    sent = upstream.calls.last.request
    assert (sent.method, str(sent.url), sent.content) == ("PUT", LEADER + target, b"order")
    assert sent.headers["Authorization"] == "Bearer user"
    assert "Cookie" not in sent.headers  # The first response's cookies belong to its client.
    assert (response.status_code, response.content) == (201, b"made")
    assert response.headers.get_list("Set-Cookie") == ["a=1", "b=2"]


async def test_hop_by_hop_headers_are_dropped_both_ways(follower, upstream):
    hop = ["Keep-Alive", "TE", "Trailer", "Upgrade", "Proxy-Authorization", "X-Named"]
    headers = dict.fromkeys([*hop, "X-Kept"], "1") | {"Connection": "x-NAMED, Aioleader-Forwarded"}
    upstream.respond(headers=headers)
    response = await call(app_of(follower), "/orders", headers=headers)
    sent = upstream.calls.last.request
    for passed in (sent.headers, response.headers):
        assert [name for name in headers if name in passed] == ["X-Kept"]
    assert "Aioleader-Forwarded" in sent.headers


async def test_the_leader_gets_the_clients_address_host_and_scheme(follower, upstream):
    headers = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "gopher"}
    await call(app_of(follower), "/orders", headers=headers)
    sent = upstream.calls.last.request.headers
    assert sent["X-Forwarded-For"] == "192.0.2.1, 127.0.0.1"
    assert (sent["X-Forwarded-Host"], sent["X-Forwarded-Proto"]) == ("web.test", "http")


@pytest.mark.parametrize(
    "path", ["//other.test/x", "/@other.test", "/http://other.test/", "/%2F%2Fother.test", "/\\x"]
)
async def test_no_path_or_header_changes_the_target_host(follower, upstream, path):
    headers = {"Host": "other.test", "X-Forwarded-Host": "other.test"}
    await call(app_of(follower, ["/"]), f"http://web.test{path}", headers=headers)
    sent = upstream.calls.last.request
    assert sent.url.netloc.decode() == sent.headers["Host"] == "a.test:8000"


@pytest.mark.parametrize(
    ("location", "passed"),
    [
        (f"{LEADER}/orders/?a=1", "/orders/?a=1"),
        (f"{LEADER}//other.test", "/other.test"),
        (LEADER, "/"),
        (f"{LEADER}?a=1", "/?a=1"),
        ("//a.test:8000/orders", "/orders"),
        (f"{LEADER}1/orders", f"{LEADER}1/orders"),
        ("https://other.test/login", "https://other.test/login"),
    ],
)
async def test_a_redirect_is_left_to_the_client(follower, upstream, location, passed):
    upstream.respond(307, headers={"Location": location, "Content-Location": location})
    headers = (await call(app_of(follower), "/orders")).headers
    assert headers["Location"] == headers["Content-Location"] == passed
    assert upstream.call_count == 1


async def test_the_servers_root_path_is_left_out_and_that_of_the_address_added(join, upstream):
    await join("a", address=f"{LEADER}/base/")
    await call(app_of(await join("b")), "/api/orders/7", root_path="/api")
    assert upstream.calls.last.request.url == f"{LEADER}/base/orders/7"


async def test_a_mounted_application_forwards_its_whole_path(follower, upstream):
    outer = FastAPI()
    outer.mount("/v1", app_of(follower))
    await call(outer, "/v1/orders")
    assert upstream.calls.last.request.url == f"{LEADER}/v1/orders"


async def test_a_request_makes_one_hop_at_most(follower, upstream):
    app = app_of(follower)
    await call(app, "/orders")
    again = await call(app, "/orders", headers=upstream.calls.last.request.headers)
    assert refusal(again) == (503, "not_leader", "a")
    assert upstream.call_count == 1


@pytest.mark.parametrize("error", [ConnectionResetError, TimeoutError, h11.RemoteProtocolError])
async def test_a_request_whose_forwarding_fails_gets_502_and_is_not_sent_again(
    follower, upstream, error, caplog
):
    upstream.side_effect = error("quotes a secret")
    response = await call(app_of(follower), "/orders")
    assert refusal(response) == (502, "unreachable", "a")
    assert upstream.call_count == 1
    assert f"forwarding to a at {LEADER} failed: {error.__name__}" in caplog.text
    assert "secret" not in caplog.text + response.text
    assert "a.test" not in response.text + str(response.headers)


async def test_nothing_is_sent_to_a_leader_whose_renewals_have_stopped(
    follower, upstream, fake, caplog
):
    app = app_of(follower)
    assert (await call(app, "/orders")).json() == "forwarded"
    fake.kill("a")
    await asyncio.sleep(4.1)
    for _ in range(10):
        assert refusal(await call(app, "/orders", "POST")) == (503, "no_leader", "a")
        await asyncio.sleep(1)
    assert upstream.call_count == 1
    assert caplog.text.count("not forwarding to a, as its renewals are not arriving") == 1


async def test_forwarding_resumes_with_the_leaders_renewals(follower, upstream, fake):
    app = app_of(follower)
    await asyncio.sleep(2.1)
    fake.cut_off("a")
    await asyncio.sleep(5)
    assert (await call(app, "/orders")).status_code == 503
    fake.heal("a")
    await asyncio.sleep(2)
    assert (await call(app, "/orders")).json() == "forwarded"


async def test_a_leader_that_renews_less_often_than_the_follower_gets_every_request(join, upstream):
    await join("a", address=LEADER, retry_period=6)
    app = app_of(await join("b", retry_period=0.5))
    for _ in range(30):
        assert (await call(app, "/orders")).json() == "forwarded"
        await asyncio.sleep(0.5)


async def test_a_follower_that_has_just_started_holds_a_request_until_it_sees_a_renewal(
    join, upstream
):
    await join("a", address=LEADER)
    request = asyncio.create_task(call(app_of(await join("b")), "/orders"))
    await asyncio.sleep(1.5)
    assert not upstream.called
    assert (await asyncio.wait_for(request, 0.6)).json() == "forwarded"


@pytest.mark.parametrize(("seconds", "status"), [(6, 200), (11, 503)])
async def test_a_follower_that_is_slow_to_start_holds_a_request_for_up_to_a_renew_deadline(
    join, upstream, fake, slow_start, seconds, status
):
    await join("a", address=LEADER)
    slow_start(seconds)
    async with Election("web", backend=fake).running() as follower:
        assert (await call(app_of(follower), "/orders")).status_code == status


async def test_a_follower_that_starts_in_an_outage_refuses_at_its_first_failure(fake, upstream):
    follower = Election("web", identity="b", backend=fake)
    fake.cut_off(follower)
    async with follower.running():
        await eventually(lambda: follower.report().error)
        async with asyncio.timeout(0.01):
            assert refusal(await call(app_of(follower), "/orders")) == (503, "no_leader", None)


async def test_a_follower_that_starts_after_the_leaders_death_sends_nothing_whatever_its_clock_says(
    join, upstream, fake
):
    await join("a", address=LEADER)
    died_at = fake.now()
    fake.kill("a")
    await asyncio.sleep(8)
    fake.set_time(died_at)
    async with asyncio.timeout(4.5):
        response = await call(app_of(await join("b")), "/orders")
    assert refusal(response) == (503, "no_leader", "a")
    assert not upstream.called


async def test_a_request_that_is_held_is_served_here_if_this_replica_takes_over(join, upstream):
    a = await join("a", address=LEADER)
    request = asyncio.create_task(call(app_of(await join("b")), "/orders"))
    await asyncio.sleep(0.5)
    await a.resign()
    assert (await request).json() == "local"


async def test_a_silent_leader_is_waited_for_until_it_has_been_replaced(join, upstream, fake):
    async def hang(request):
        await asyncio.sleep(10_000)

    upstream.side_effect = hang
    await join("a", address=LEADER)
    request = asyncio.create_task(call(app_of(await join("b")), "/orders"))
    assert not (await asyncio.wait([request], timeout=100))[0]
    fake.cut_off("a")
    assert refusal(await asyncio.wait_for(request, 30)) == (502, "unreachable", "b")
    fake.heal("a")


async def test_a_leader_that_hands_over_may_still_answer_a_slow_request(join, upstream):
    async def answer_late(request):
        await asyncio.sleep(115)
        return httpx.Response(200, json="late")

    upstream.side_effect = answer_late
    a = await join("a", address=LEADER)
    b = await join("b")
    request = asyncio.create_task(call(app_of(b), "/orders"))
    await asyncio.sleep(100)
    await a.resign()
    await b.leading.wait()
    assert (await request).json() == "late"


async def test_with_no_leader_the_answer_is_503(fake, upstream):
    response = await call(app_of(Election("web", backend=fake)), "/orders")
    assert refusal(response) == (503, "no_leader", None)
    assert response.headers["Retry-After"] == "1"


@pytest.mark.parametrize("address", [None, "grpc://a.test:50051"])
async def test_a_holder_without_a_web_address_gets_no_request(join, upstream, address):
    await join("a", address=address)
    assert refusal(await call(app_of(await join("b")), "/orders")) == (503, "no_address", "a")


async def test_requests_follow_the_lease_to_its_next_holder(join, upstream):
    a = await join("a", address=LEADER)
    others = [await join(name, address=f"http://{name}.test") for name in "bc"]
    await a.resign()
    holder = await eventually(lambda: a.report().holder in ("b", "c") and a.report().holder)
    for election in [a, *(other for other in others if other.identity != holder)]:
        await call(app_of(election), "/orders")
    assert [sent.request.url.host for sent in upstream.calls] == [f"{holder}.test"] * 2


async def test_a_follower_refuses_a_websocket_on_the_paths(follower):
    assert await websocket(app_of(follower), "/orders") == [("websocket.close", 1013)]


@pytest.mark.parametrize(
    "paths", ["/orders", [], ["orders"], ["/orders/{id}"], ["/a/*"], [1], None]
)
async def test_wrong_paths_are_refused_with_an_example(fake, paths):
    with pytest.raises(ConfigurationError, match=r"such as \['/orders'\]"):
        ForwardToLeader(FastAPI(), election=Election("web", backend=fake), paths=paths)


@pytest.mark.looptime(False)
@pytest.mark.parametrize(
    ("wrote_it", "address"),
    [
        ("an earlier holder", LEADER),
        ("go", "http://user:secret@a.test"),
        ("go", "http://a.test:99999"),
        ("go", "http://[a.test"),
    ],
)
async def test_a_stale_or_garbled_address_in_the_lease_is_neither_used_nor_shown(
    cluster, namespace, on_cluster, stack, upstream, wrote_it, address
):
    claim = {"v": 1, "term": "t", "duration": 600, "holder": wrote_it, "address": address}
    spec = {"holderIdentity": "go", "leaseDurationSeconds": 600}
    cluster.create_lease(namespace, "web", spec, annotations={"aioleader/term": json.dumps(claim)})
    election = await stack.enter_async_context(on_cluster("b").running())
    await eventually(lambda: election.report().holder)
    assert refusal(await call(app_of(election), "/orders")) == (503, "no_address", "go")
    assert (await call(app_of(election), "/leader")).json()["address"] is None


@pytest.mark.parametrize(
    ("received", "sent"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1:123", "127.0.0.1"),
        ("192.0.2.1,127.0.0.1, 10.0.0.9", "192.0.2.1, 127.0.0.1"),
    ],
)
async def test_the_client_is_listed_once_and_last_in_x_forwarded_for(
    follower, upstream, received, sent
):
    await call(app_of(follower), "/orders", headers={"X-Forwarded-For": received})
    assert upstream.calls.last.request.headers["X-Forwarded-For"] == sent


async def test_an_http_address_needs_no_ca_file(follower, upstream, monkeypatch, tmp_path):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app_of(follower))) as client:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing"))
        assert (await client.get("http://b.test/orders")).json() == "forwarded"


async def test_via_is_extended_both_ways(follower, upstream):
    upstream.respond(headers={"Via": "1.1 mesh"})
    response = await call(app_of(follower), "/orders", headers={"Via": "2 ingress"})
    assert upstream.calls.last.request.headers["Via"] == "2 ingress, 1.1 aioleader"
    assert response.headers["Via"] == "1.1 mesh, 1.1 aioleader"


@pytest.mark.parametrize(
    ("method", "received", "sent"),
    [("OPTIONS", "2", ["1"]), ("TRACE", "0", []), ("GET", "0", ["0"]), ("TRACE", "x", ["x"])],
)
async def test_max_forwards_counts_down_for_options_and_trace(
    follower, upstream, method, received, sent
):
    await call(app_of(follower), "/orders", method, headers={"Max-Forwards": received})
    assert [each.request.headers["Max-Forwards"] for each in upstream.calls] == sent


async def test_each_holder_without_an_address_is_warned_of_once(join, upstream, fake, caplog):
    await join("a")
    app = app_of(election := await join("b"))
    for _ in range(3):
        await call(app, "/orders")
    fake.hand_over("web")
    await eventually(lambda: election.report().holder == "outsider")
    await call(app, "/orders")
    for holder in ("a", "outsider"):
        assert caplog.text.count(f"the holder {holder} gave no http or https address") == 1


@pytest.mark.parametrize(("ip", "host"), [("::1", "[::1]"), ("127.0.0.1", "127.0.0.1")])
async def test_the_manuals_example_forwards_to_its_pods_address(
    fake, stack, upstream, monkeypatch, tmp_path, ip, host
):
    (example,) = [each for each in examples("docs/fastapi.md") if "ForwardToLeader" in each.code]
    (tmp_path / "example.py").write_text(example.code)
    monkeypatch.setenv("POD_IP", ip)
    with fake.as_default():
        leader, follower = [runpy.run_path(tmp_path / "example.py") for _ in range(2)]
        for election in (leader["election"], follower["election"]):
            await stack.enter_async_context(election.running())
            await eventually(lambda election=election: election.report().holder)
    assert (await call(follower["app"], "/orders", "POST")).json() == "forwarded"
    assert upstream.calls.last.request.headers["Host"] == f"{host}:8000"
