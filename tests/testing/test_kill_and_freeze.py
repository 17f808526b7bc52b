"""`FakeCluster.kill`, `freeze` and `thaw`, on virtual time, at the default 15/10/2 s."""

import asyncio
import logging
from contextlib import suppress

import anyio
import pytest

from aioleader import ConfigurationError, LeadershipLost, leader
from tests.support.fake_lease import lease, values

pytestmark = pytest.mark.looptime


def now():
    return asyncio.get_running_loop().time()


async def test_killed_work_stops_at_once_and_the_successor_starts_at_the_expiry(
    fake, candidate, diary
):
    a, b = candidate("a"), candidate("b")
    a.job(diary.job("a", cleanup=0.001))
    b.job(diary.job("b"))
    async with a.running():
        await asyncio.sleep(0.5)
        async with b.running():
            await asyncio.sleep(4.5)
            fake.kill(a)
            assert not a.is_leader
            assert not a.leading.is_set()
            await asyncio.sleep(30)
            assert diary == ["a starts", "a is cancelled", "b starts"]
    assert diary.at["a is cancelled"] == 5
    assert 19 <= diary.at["b starts"].expected < 19.5


@pytest.mark.parametrize("during", ["work", "a save", "a cleanup", "a freeze"])
async def test_a_killed_candidate_writes_logs_and_calls_nothing(fake, candidate, caplog, during):
    a, calls, in_hand = candidate("a"), [], asyncio.Event()
    a.on_stopped_leading(lambda: calls.append("stopped"))

    @a.job
    async def work(term):
        try:
            await in_hand.wait()
            asyncio.get_running_loop().call_soon(kill)  # Before the request's task starts.
            await term.save("key", "in hand")
        finally:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(5)
            await term.save("key", "from the cleanup")

    def kill():
        at_kill.append(lease(fake).record)
        calls.clear()
        caplog.clear()
        fake.kill("a")

    at_kill = []
    caplog.set_level(logging.DEBUG, "aioleader")
    async with a.running():
        await asyncio.sleep(1)
        if during == "a cleanup":
            resigning = asyncio.create_task(a.resign())
        elif during == "a freeze":
            fake.freeze(a)
        await asyncio.sleep(0.5)
        in_hand.set() if during == "a save" else kill()
        await asyncio.sleep(0.5)
    assert now() == 2
    assert at_kill == [lease(fake).record]
    assert (calls, caplog.messages) == ([], [])
    if during == "a cleanup":
        await resigning


async def test_a_killed_election_stays_out_until_it_is_started_again(fake, candidate):
    a = candidate("a")
    running = asyncio.create_task(a.run())
    await a.leading.wait()
    fake.kill(a)
    await asyncio.sleep(100)
    assert not running.done()
    assert (a.is_leader, a.report().holder) == (False, None)
    running.cancel()
    await asyncio.wait([running])
    async with a.running(), a.lead() as term:
        await term.save("key", 1)
    assert values(fake) == {"key": 1}


async def test_a_killed_block_raises_and_releases_nothing(fake):
    async def work():
        async with leader("work", backend=fake) as term, term.uninterrupted():
            fake.kill(fake.holder("work"))
            await asyncio.sleep(5)

    with pytest.raises(LeadershipLost):
        await work()
    assert now() == 0
    assert fake.holder("work")


@pytest.mark.parametrize("strike", ["kill", "freeze"])
async def test_a_struck_run_is_tried_again_by_the_successor(fake, candidate, strike):
    def replica(identity):
        election = candidate(identity)

        @election.schedule(every=1000)
        async def bill(run):
            started.set()
            await asyncio.sleep(5)
            finished.append((identity, run.attempt))

        return election

    started, finished = asyncio.Event(), []
    async with replica("a").running() as a:
        await started.wait()
        async with replica("b").running():
            getattr(fake, strike)(a)
            await asyncio.sleep(60)
            assert finished == [("b", 2)]


async def test_a_frozen_leader_notices_nothing_and_cannot_save_when_it_wakes(
    fake, candidate, diary
):
    a, b = candidate("a"), candidate("b")
    a.on_stopped_leading(lambda: diary("a notices"))

    @a.job
    async def work(term):
        await asyncio.sleep(3)
        diary("a steps")
        try:
            await term.save("key", "stale")
        except LeadershipLost:
            diary("a cannot save")

    async with a.running():
        await asyncio.sleep(1)
        async with b.running():
            fake.freeze(a)
            async with b.lead() as term:
                await term.save("key", "new")
            assert diary == []
            fake.thaw(a)
            await asyncio.sleep(1)
            assert diary == ["a steps", "a cannot save", "a notices"]
            assert a.report().holder == "b"
    assert values(fake) == {"key": "new"}


async def test_a_short_freeze_costs_no_term_and_delays_a_timeout(fake, candidate, diary):
    a = candidate("a")

    @a.job
    async def work(term):
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await asyncio.Event().wait()
        await term.save("key", 1)
        diary("saved")

    async with a.running():
        await asyncio.sleep(1)
        term = a.term
        fake.freeze(a)
        await asyncio.sleep(5)
        fake.thaw(a)
        await asyncio.sleep(60)
        assert a.term is term
    assert diary.at == {"saved": 6}


@pytest.mark.timeout(10)
async def test_neither_an_anyio_scope_nor_a_stop_hangs_on_a_freeze(fake, candidate, diary):
    a = candidate("a")

    @a.job
    async def work(term):
        with anyio.move_on_after(2):
            await asyncio.Event().wait()
        await diary.job("a")(term)

    async with a.running():
        await asyncio.sleep(1)
        fake.freeze(a)
        await asyncio.sleep(5)
    assert diary.at["a ends"] == 6
    assert fake.holder("work") is None


@pytest.mark.parametrize("strike", ["kill", "freeze"])
@pytest.mark.parametrize(("who", "message"), [("typo", "'typo' is running"), (None, "holder")])
async def test_only_a_running_candidate_can_be_killed_or_frozen(fake, strike, who, message):
    with pytest.raises(ConfigurationError, match=message):
        getattr(fake, strike)(who)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_the_next_leader_repeats_only_the_item_that_was_not_saved(fake, candidate, fault):
    a, b, sent = candidate("a"), candidate("b"), []

    async def relay(term):
        for item in range(await term.load("next", default=0), 4):
            sent.append(item)
            await asyncio.sleep(1)
            await term.save("next", item + 1)

    a.job(relay)
    b.job(relay)
    async with a.running():
        await a.leading.wait()
        async with b.running():
            await asyncio.sleep(1.5)
            getattr(fake, fault)(a)
            await asyncio.sleep(60)
    assert sent == [0, 1, 1, 2, 3]
