"""Fast failover on `FakeCluster`, on virtual time, at the default 15/10/2 s."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry

from aioleader import Election
from aioleader._core.record import ProcessId
from aioleader.prometheus import instrument
from aioleader.shards import Shards
from aioleader.testing import _proofs

pytestmark = pytest.mark.looptime


@pytest.fixture
def pair(fake, diary):
    @asynccontextmanager
    async def run(holder_asks=True, follower_asks=True):
        a = Election("work", backend=fake, identity="a", fast_failover=holder_asks)
        b = Election("work", backend=fake, identity="b", fast_failover=follower_asks)
        a.job(diary.job("a", cleanup=1))
        b.job(diary.job("b"))
        async with a.running():
            await a.leading.wait()
            async with b.running():
                await asyncio.sleep(5)
                yield a, b

    return run


async def wait_of(election):
    loop = asyncio.get_running_loop()
    began = float(loop.time())
    async with asyncio.timeout(60):
        await election.leading.wait()
    return float(loop.time()) - began


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_killed_leader_is_succeeded_at_once_but_only_after_its_work_has_ended(
    fake, pair, diary, in_thread
):
    async with pair() as (a, b):
        token = a.term.token
        if in_thread:
            thread = threading.Thread(target=fake.kill, args=[a])
            thread.start()
            thread.join()
        else:
            fake.kill(a)
        assert await wait_of(b) < 0.1
        await asyncio.sleep(2)
        assert diary == ["a starts", "a is cancelled", "b starts"]
        assert b.term.token > token


@pytest.mark.parametrize("asks", [(True, False), (False, True)])
async def test_fast_failover_needs_the_option_on_both_the_holder_and_the_follower(
    fake, pair, caplog, asks
):
    async with pair(*asks) as (a, b):
        fake.kill(a)
        assert await wait_of(b) >= 14
    assert caplog.text.count("it runs without fast failover") == asks[1]


@pytest.mark.parametrize("fault", ["freeze", "cut_off"])
async def test_a_living_holder_is_waited_for_and_one_warning_says_why(fake, pair, caplog, fault):
    async with pair() as (a, b):
        getattr(fake, fault)(a)
        assert await wait_of(b) >= 14
    (warning,) = (each for each in caplog.messages if "fast failover" in each)
    assert warning.startswith("work: a has been silent for 7.5 s")
    assert "it was not killed" in warning


async def test_a_member_of_shards_logs_why_it_waits_for_another_member(fake, caplog):
    a = Shards("work", 4, backend=fake, identity="a")
    b = Shards("work", 4, backend=fake, identity="b", fast_failover=True)
    async with a.running(), b.running():
        await asyncio.sleep(60)
        assert "fast failover" not in caplog.text
        fake.kill(a)
        await asyncio.sleep(30)
        assert len(b.owned) == 4
    assert caplog.text.count("it runs without fast failover") == 1


async def test_the_death_of_another_candidate_is_no_proof_of_the_holders_death(fake, pair):
    async with pair() as (a, b):
        async with Election("work", backend=fake, fast_failover=True).running() as c:
            fake.kill(c)
            await asyncio.sleep(30)
        assert (a.is_leader, b.is_leader) == (True, False)


@pytest.mark.parametrize(("fault", "cure"), [("cut_off", "heal"), ("freeze", "thaw")])
async def test_a_cut_off_follower_gets_proof_of_death_only_when_it_reconnects(
    fake, pair, caplog, fault, cure
):
    caplog.set_level("INFO", "aioleader")
    async with pair() as (a, b):
        getattr(fake, fault)(b)
        fake.kill(a)
        await asyncio.sleep(3)
        assert "proof" not in caplog.text
        getattr(fake, cure)(b)
        assert await wait_of(b) < 0.1


async def test_a_restarted_candidate_succeeds_its_earlier_process_and_is_not_taken_for_dead(fake):
    a, b = (Election("work", backend=fake, identity=each, fast_failover=True) for each in "ab")
    async with a.running():
        await a.leading.wait()
        fake.kill(a)
    async with a.running():
        assert await wait_of(a) < 0.1
        async with b.running():
            await asyncio.sleep(30)
            assert (a.is_leader, b.is_leader) == (True, False)


@pytest.mark.parametrize(("fault", "count"), [("kill", 1), ("freeze", 0)])
async def test_a_metric_counts_takeovers_by_proof(fake, pair, fault, count):
    registry = CollectorRegistry()
    async with pair() as (a, b):
        instrument(b, registry)
        getattr(fake, fault)(a)
        await wait_of(b)
    value = registry.get_sample_value("aioleader_takeovers_by_proof_total", {"name": "work"})
    assert value == count


async def test_workers_that_share_a_containers_nonce_wait_for_each_other(
    fake, pair, caplog, monkeypatch
):
    monkeypatch.setattr(_proofs, "ProcessId", lambda _: ProcessId("one container"))
    async with pair() as (a, b):
        fake.freeze(a)
        assert await wait_of(b) >= 14
    assert "it ran in this container" in caplog.text


async def test_one_proof_frees_the_seats_of_all_workers_of_a_container(fake, monkeypatch):
    workers = [Shards("work", 12, backend=fake, fast_failover=True) for _ in range(5)]
    survivor = Shards("work", 12, backend=fake, fast_failover=True)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(survivor.running())
        monkeypatch.setattr(_proofs, "ProcessId", lambda _: ProcessId("one container"))
        for worker in workers:
            await stack.enter_async_context(worker.running())
        await asyncio.sleep(60)
        assert len(survivor.owned) == 2
        for worker in workers:
            fake.kill(worker)
        await asyncio.sleep(1)
        assert len(survivor.owned) == 12
