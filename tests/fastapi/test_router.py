"""The status routes."""

import asyncio
import contextlib
from datetime import UTC, datetime

import anyio.to_thread
import pytest
from fastapi import FastAPI

from aioleader import ConfigurationError, Election
from aioleader.fastapi import router
from tests.fastapi.serving import call
from tests.support.waiting import eventually

pytestmark = pytest.mark.looptime

PATHS = ["/leader", "/leader/healthz", "/leader/active"]


def app_of(election, **options):
    app = FastAPI()
    app.include_router(router(election, **options))
    return app


async def statuses(election):
    return [(await call(app_of(election), path)).status_code for path in PATHS]


async def test_only_the_leader_is_active_and_both_are_healthy(join):
    assert await statuses(await join("a")) == [200, 200, 200]
    assert await statuses(await join("b")) == [200, 200, 503]


async def test_an_election_that_has_not_started_is_healthy_and_not_active(fake, caplog):
    assert await statuses(Election("web", backend=fake)) == [200, 200, 503]
    (warning,) = [line for line in caplog.messages if "never started" in line]
    assert "lifespan=election.lifespan" in warning


async def test_no_route_shows_the_leaders_address_by_default(join):
    for election in (await join("a", address="http://a.test:8000"), await join("b")):
        for path in PATHS:
            response = await call(app_of(election), path)
            assert response.json()["address"] is None
            assert "a.test" not in response.text


async def test_show_address_refuses_a_string_that_would_count_as_true(fake):
    with pytest.raises(ConfigurationError, match="show_address='false' must be True or False"):
        router(Election("web", backend=fake), show_address="false")


async def test_show_address_shows_the_holders_address_without_its_query(join):
    await join("a", address="http://a.test:8000/api?key=secret#secret")
    assert (await call(app_of(await join("b"), show_address=True), "/leader")).json() == {
        "name": "web",
        "identity": "b",
        "is_leader": False,
        "holder": "a",
        "address": "http://a.test:8000/api",
        "error": None,
        "healthy": True,
        "jobs": {},
        "holder_rank": None,
        "eligible": True,
    }


async def test_the_report_has_the_holders_rank_and_whether_this_replica_is_eligible(join):
    async def is_warm():
        return False

    await join("a", rank=2)
    b = await join("b", rank=1, eligible=is_warm)
    shown = (await call(app_of(b), "/leader")).json()
    assert (shown["holder_rank"], shown["eligible"]) == (2, False)
    assert await statuses(b) == [200, 200, 503]


async def test_jobs_show_their_states_and_no_error_text_or_saved_value(join, fake):
    fake.set_time(datetime(2027, 1, 1, tzinfo=UTC))
    a = await join("a")

    @a.job(on_error="restart")
    async def relay(term):
        await term.save("cursor", "secret")
        raise KeyError("secret")

    @a.schedule("1 * * * *", tz="Europe/Berlin")
    async def bill(run):
        pass

    await asyncio.sleep(70)
    for path in PATHS:
        response = await call(app_of(a), path)
        assert "secret" not in response.text
        jobs = response.json()["jobs"]
        assert jobs["bill"].pop("last_success").startswith("2027-01-01T01:01:00")
        assert jobs["bill"].pop("last_duration") < 1
        assert jobs["bill"] == {
            "state": "waiting",
            "failures": 0,
            "last_run": "2027-01-01T01:01:00+01:00",
            "next_run": "2027-01-01T02:01:00+01:00",
            "next_retry": None,
            "paused": False,
            "paused_since": None,
            "running_since": None,
            "last_outcome": "succeeded",
            "last_failure": None,
            "last_failure_type": None,
        }
        assert jobs["relay"]["state"] == "restarting"
        assert jobs["relay"]["failures"] == a.report().jobs["relay"].failures > 1


async def test_a_follower_shows_a_schedules_pause_run_in_progress_and_last_failure(join, fake):
    fake.set_time(datetime(2027, 1, 1, tzinfo=UTC))
    a, b = await join("a"), await join("b")

    async def bill(run):
        await asyncio.sleep(30)
        raise KeyError("secret")

    for election in (a, b):
        election.schedule(every=100, attempts=1)(bill)
    await asyncio.sleep(210)
    await b.schedules["bill"].pause()
    response = await call(app_of(b), "/leader")
    shown = response.json()["jobs"]["bill"]
    assert "secret" not in response.text
    assert (shown["paused"], shown["last_outcome"]) == (True, "failed")
    assert (shown["last_failure_type"], round(shown["last_duration"])) == ("KeyError", 30)
    times = [shown[each][11:19] for each in ("last_failure", "running_since", "paused_since")]
    assert times == ["00:02:10", "00:03:20", "00:03:30"]


async def test_an_outage_shows_without_its_details_and_fails_no_liveness_probe(join, fake):
    a = await join("a")
    fake.cut_off(a)
    await eventually(lambda: not a.is_leader)
    response = await call(app_of(a), "/leader")
    assert response.json()["error"] == "unavailable"
    assert str(a.report().error) not in response.text
    assert await statuses(a) == [200, 200, 503]


async def test_liveness_fails_for_as_long_as_work_overruns(join, fake):
    a, may_end = await join("a"), asyncio.Event()

    @a.job
    async def stubborn(term):
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await may_end.wait()

    fake.cut_off(a)
    await eventually(lambda: not a.report().healthy)
    during = await statuses(a)
    may_end.set()
    assert during == [200, 503, 503]
    await eventually(lambda: a.report().healthy)
    assert await statuses(a) == [200, 200, 503]


async def test_the_routes_answer_while_the_thread_pool_is_full(join):
    a = await join("a")
    pool = anyio.to_thread.current_default_thread_limiter()
    while pool.available_tokens:
        pool.acquire_on_behalf_of_nowait(object())
    async with asyncio.timeout(1):
        assert await statuses(a) == [200, 200, 200]


async def test_the_routes_of_two_elections_are_typed_in_openapi(fake):
    app = app_of(Election("web", backend=fake))
    app.include_router(router(Election("mail", backend=fake)), prefix="/mail")
    paths = app.openapi()["paths"]
    schemas = {
        (path, status): response["content"]["application/json"]["schema"]["$ref"]
        for path in PATHS
        for status, response in paths[f"/mail{path}"]["get"]["responses"].items()
    }
    assert len(schemas) == 5
    assert set(schemas.values()) == {"#/components/schemas/LeaderReport"}
    assert (await call(app, "/mail/leader")).json()["name"] == "mail"


async def test_head_gives_the_status_and_the_headers_of_get(join):
    await join("a")
    app = app_of(await join("b"))
    for path in PATHS:
        get, head = await call(app, path), await call(app, path, "HEAD")
        assert (head.status_code, head.headers) == (get.status_code, get.headers)
        assert list(app.openapi()["paths"][path]) == ["get"]
