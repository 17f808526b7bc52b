"""Shards with the status routes and the metrics."""

import asyncio
import contextlib
import gc
import weakref
from functools import partial

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from aioleader import ConfigurationError
from aioleader.fastapi import ForwardToLeader, require_leader
from aioleader.labels import LeaderLabel
from aioleader.prometheus import instrument
from aioleader.shards import Shards
from aioleader.shards._shards import replica_of
from tests.fastapi.serving import call
from tests.fastapi.test_router import PATHS, app_of, statuses

pytestmark = pytest.mark.looptime

OWNED, UNOWNED = "aioleader_shards_owned", "aioleader_shards_unowned"


@pytest.fixture
def member(fake):
    return lambda identity, count=4: Shards(
        "mail", count, identity=identity, backend=fake, settle=0
    )


@pytest.fixture
def start(stack):
    async def start(shards):
        await stack.enter_async_context(shards.running())
        await asyncio.sleep(5)
        return shards

    return start


def measured(shards):
    registry = CollectorRegistry()
    instrument(shards, registry)
    instrument(shards, registry)
    return lambda metric, **labels: registry.get_sample_value(metric, {"name": "mail", **labels})


async def test_the_routes_show_who_has_which_shards_and_only_owners_are_active(member, start):
    a, _, other = await start(member("a")), await start(member("b")), await start(member("c", 8))
    assert (await call(app_of(a), "/leader")).json() == {
        "name": "mail",
        "identity": "a",
        "count": 4,
        "active_count": 4,
        "is_member": True,
        "owned": [0, 1],
        "members": {"a": 2, "b": 2, "c": 0},
        "unowned": [],
        "waiting_reason": None,
        "error": None,
        "healthy": True,
        "jobs": {},
        "eligible": True,
        "failing": 0,
        "keys_listed": None,
        "keys_owned": None,
        "keys_error": None,
    }
    assert (await statuses(a), await statuses(other)) == ([200, 200, 200], [200, 200, 503])
    assert "stands by" in (await call(app_of(other), "/leader")).json()["waiting_reason"]
    assert (await call(app_of(other), "/leader/active", "HEAD")).status_code == 503
    assert list(app_of(a).openapi()["paths"]) == PATHS


async def test_shards_that_were_never_started_say_so_once(member, caplog):
    assert await statuses(member("a")) == [200, 200, 503]
    assert len([line for line in caplog.messages if "lifespan=shards.lifespan" in line]) == 1


async def test_an_outage_fails_no_probe_and_shows_no_error_text(member, start, fake):
    a = await start(member("a"))
    await a.owned[0].save("cursor", "secret")
    fake.cut_off(a)
    await asyncio.sleep(30)
    assert await statuses(a) == [200, 200, 503]
    reply = await call(app_of(a), "/leader")
    assert reply.json()["error"] == "unavailable"
    assert "secret" not in reply.text
    assert str(a.report().error) not in reply.text


async def test_neither_routes_nor_metrics_show_an_address_or_an_errors_text(start, fake):
    a = Shards("mail", 4, identity="a", address="http://secret.test", backend=fake)
    registry = CollectorRegistry()
    instrument(a, registry)

    @a.job
    async def failing(shard, term):
        raise KeyError("secret")

    await start(a)
    shown = [(await call(app_of(a), path)).text for path in PATHS]
    metrics = generate_latest(registry).decode()
    assert 'job_name="failing"' in metrics
    assert "secret" not in "".join([*shown, metrics])


async def test_a_job_that_always_raises_on_one_shard_shows_in_the_routes_and_the_metrics(
    member, start
):
    a = member("a")
    value = measured(a)

    @a.job
    async def relay(shard, term):
        if shard == 2:
            raise KeyError
        await asyncio.Event().wait()

    await start(a)
    shown = (await call(app_of(a), "/leader")).json()["jobs"]["relay"]
    assert shown["state"] == "restarting"
    assert shown["failures"] == value("aioleader_job_failures_total", job_name="relay") > 1
    assert (await call(app_of(a), "/leader")).json()["failing"] == 1
    assert (value("aioleader_shards_failing"), value("aioleader_keys_failing")) == (1, None)


async def test_the_routes_and_the_metrics_count_keys_and_name_none(start, fake):
    def list_keys():
        if not database_is_up:
            raise OSError("cannot read secret-3")
        return [f"secret-{number}" for number in range(10)]

    database_is_up, registry = True, CollectorRegistry()
    a = Shards("mail", 4, backend=fake, settle=0, keys=list_keys)
    instrument(a, registry)

    @a.job
    async def feed(key, term):
        if key in ("secret-1", "secret-2"):
            raise KeyError(key)
        await asyncio.Event().wait()

    async def shown():
        response = await call(app_of(a), "/leader")
        assert "secret" not in response.text + generate_latest(registry).decode()
        metrics = [f"aioleader_keys_{each}" for each in ("owned", "failing", "refresh_failing")]
        return (
            [response.json()[each] for each in ("keys_owned", "failing", "keys_error")],
            [registry.get_sample_value(each, {"name": "mail"}) for each in metrics],
        )

    await start(a)
    assert await shown() == ([10, 2, None], [10, 2, 0])
    database_is_up = False
    await asyncio.sleep(31)
    assert await shown() == ([10, 2, "OSError"], [10, 2, 1])
    fake.cut_off(a)
    await asyncio.sleep(30)
    assert await shown() == ([0, 0, "OSError"], [0, 0, 1])


async def test_a_replica_whose_shards_have_moved_away_exports_no_next_run(member, start, fake):
    a = member("a")
    next_run = partial(measured(a), "aioleader_schedule_next_run_timestamp_seconds")

    @a.schedule(every=100)
    async def sync(shard, run):
        pass

    await start(a)
    assert next_run(schedule="sync") > fake.now().timestamp()
    fake.cut_off(a)
    await asyncio.sleep(30)
    assert next_run(schedule="sync") == 0  # Or ShardScheduleOverdue would fire for ever.


async def test_work_that_will_not_move_fails_the_liveness_probe(member, start):
    a, may_end = member("a"), asyncio.Event()

    @a.job
    async def stubborn(shard, term):
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await may_end.wait()

    await start(a)
    await start(member("b"))
    await asyncio.sleep(30)
    stuck = await statuses(a)
    may_end.set()
    await asyncio.sleep(5)
    assert (stuck, await statuses(a)) == ([200, 503, 200], [200, 200, 200])


@pytest.mark.parametrize(
    "use",
    [
        require_leader,
        lambda shards: ForwardToLeader(None, election=shards, paths=["/"]),
        partial(LeaderLabel, selector="app=mail"),
    ],
)
async def test_what_needs_a_leader_refuses_shards(member, use):
    with pytest.raises(ConfigurationError, match=r"an Election.*Shards"):
        use(member("a"))


async def test_owned_and_unowned_shards_and_moves_are_exported(member, start, fake):
    a, b = member("a"), member("b")
    of_a, of_b = measured(a), measured(b)
    moves = partial(of_a, "aioleader_shard_moves_total")
    assert (of_a(OWNED), of_a(UNOWNED), moves(reason="moved")) == (0, 4, 0)
    await start(a)
    assert (of_a(OWNED), of_a(UNOWNED)) == (4, 0)
    await start(b)
    assert (of_a(OWNED), of_b(OWNED), moves(reason="moved")) == (2, 2, 2)
    assert of_a("aioleader_renewal_duration_seconds_count") > 0
    assert of_a("leader_election_master_status") is None  # Or the alert NoLeader would fire.
    fake.cut_off(a)
    await asyncio.sleep(30)
    assert (of_a(OWNED), moves(reason="deadline")) == (0, 2)
    assert of_a("aioleader_renewal_failures_total") > 0
    assert (of_a(UNOWNED), of_b(UNOWNED)) == (4, 0)  # So the alert takes the least.
    fake.cut_off(b)
    await asyncio.sleep(30)
    assert of_b(UNOWNED) == 4


async def test_job_failures_start_at_zero_and_have_no_label_for_the_shard(member, start):
    a, failed = member("a"), set()

    @a.job
    async def early(shard, term):
        if shard not in failed:
            failed.add(shard)
            raise KeyError

    failures = partial(measured(a), "aioleader_job_failures_total")

    @a.job
    async def late(shard, term):
        pass

    assert (failures(job_name="early"), failures(job_name="late")) == (0, 0)
    await start(a)
    assert (failures(job_name="early"), failures(job_name="late")) == (4, 0)


async def test_shards_of_one_name_share_their_series_and_are_not_kept_alive(member, start):
    registry, a, b = CollectorRegistry(), member("a"), member("b")
    instrument(a, registry)
    instrument(b, registry)
    value = partial(registry.get_sample_value, labels={"name": "mail"})
    await start(a)
    async with b.running():
        await asyncio.sleep(5)
        assert (value(OWNED), value(UNOWNED)) == (4, 0)
    await asyncio.sleep(5)
    assert (value(OWNED), value(UNOWNED)) == (4, 0)
    replica = weakref.ref(replica_of(b))
    del b
    gc.collect()
    assert replica() is None
