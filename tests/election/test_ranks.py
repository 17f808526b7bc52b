"""Ranks and preemption, on virtual time at 15/10/2 s."""

import asyncio

import pytest

from aioleader import ConfigurationError, Election, LeadershipLost, LossReason, leader

pytestmark = pytest.mark.looptime


@pytest.mark.parametrize(("rank", "wait"), [(None, 0), (0, 0), (1, 0.25), (8, 2), (1000, 2)])
async def test_each_rank_waits_an_eighth_of_the_retry_period_longer(start, diary, rank, wait):
    a = await start("a")
    await start("b", rank=rank)
    await asyncio.sleep(5)
    await a.resign()
    await asyncio.sleep(3)
    assert diary.at["b starts"] == 5 + wait


async def test_the_best_rank_takes_a_free_lease_and_all_see_its_rank(start, fake):
    a = await start("a")
    others = [await start(f"r{rank}", rank=rank) for rank in (4, 2, 3)]
    assert a.report().holder_rank is None
    await a.resign()
    await asyncio.sleep(3)
    assert fake.holder("work") == "r2"
    assert [each.report().holder_rank for each in (a, *others)] == [2] * 4


@pytest.mark.parametrize(("fast_failover", "free_at"), [(False, 19), (True, 5.01)])
async def test_a_ranks_delay_counts_from_the_expiry_or_the_proof_of_death(
    start, fake, diary, fast_failover, free_at
):
    a = await start("a", fast_failover=fast_failover)
    await start("worse", rank=3, fast_failover=fast_failover)
    await start("better", rank=2, fast_failover=fast_failover)
    await asyncio.sleep(5)
    fake.kill(a)
    await asyncio.sleep(20)
    assert diary.at["better starts"] == free_at + 0.5
    assert "worse starts" not in diary


async def test_a_better_rank_leaves_the_holder_alone_unless_it_may_preempt(start, diary):
    await start("worse", rank=5)
    await asyncio.sleep(2)
    await start("better", rank=0)
    await start("equal", rank=5, preempt_after=10)
    await asyncio.sleep(300)
    assert diary == ["worse starts"]


async def test_a_better_rank_takes_the_lease_back_once_after_preempt_after(start, diary):
    worse = await start("worse", rank=2, preempt_after=60, cleanup=1)
    await asyncio.sleep(100)
    term = worse.term
    await start("middle", rank=1, preempt_after=60)
    await start("best", rank=0, preempt_after=60)
    await asyncio.sleep(600)
    assert diary == ["worse starts", "worse is cancelled", "worse ends", "best starts"]
    assert diary.at["best starts"] == 161
    assert term.reason is LossReason.RESIGNED


async def test_a_better_rank_in_a_crash_loop_preempts_at_most_once_in_each_period(
    start, candidate, fake, diary
):
    await start("steady", rank=1)
    await asyncio.sleep(1)
    for lifetime in [20] * 10 + [70] * 5:
        async with candidate("favourite", rank=0, preempt_after=60).running():
            await asyncio.sleep(lifetime)
            fake.kill("favourite")
        await asyncio.sleep(20)
    assert diary.count("steady is cancelled") == 5


async def test_a_preempted_block_raises_leadership_lost(start, fake):
    async def hold():
        async with leader("work", backend=fake, rank=1):
            await start("best", rank=0, preempt_after=5)
            await asyncio.Event().wait()

    with pytest.raises(LeadershipLost) as raised:
        await hold()
    assert raised.value.reason is LossReason.RESIGNED


async def test_a_single_attempt_at_a_free_lease_still_waits_out_its_ranks_delay(fake):
    async with leader("work", backend=fake, rank=4, acquire_timeout=0):
        assert asyncio.get_running_loop().time() == pytest.approx(1, abs=0.01)


async def test_a_timeout_shorter_than_the_ranks_wait_says_so(fake):
    with pytest.raises(TimeoutError, match="rank made it wait"):
        await leader("work", backend=fake, rank=4, acquire_timeout=0.5).__aenter__()


async def test_on_standalone_any_rank_leads_at_once():
    async with leader("work", backend="standalone", rank=8, preempt_after=1):
        assert asyncio.get_running_loop().time() < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": -1}, "rank=-1 is no rank: give a whole number from 0 up"),
        ({"rank": 1.5}, "rank=1.5 is no rank"),
        ({"rank": "1"}, "rank='1' is no rank"),
        ({"rank": True}, "rank=True is no rank"),
        ({"preempt_after": 60}, "so it needs one: add rank=0"),
        ({"rank": 0, "preempt_after": -1}, "preempt_after=-1 is out of range"),
        ({"eligible": True}, r"eligible must be a function that can be called as f\(\)"),
        ({"eligible": lambda term: True}, "eligible must be a function"),
    ],
)
@pytest.mark.parametrize("make", [Election, leader])
async def test_a_bad_rank_or_preemption_option_is_refused_with_the_remedy(make, options, message):
    with pytest.raises(ConfigurationError, match=message):
        make("work", **options)
