"""A holder's address is handed out only while its renewals are arriving (follower 6)."""

import asyncio
from datetime import timedelta

import attrs
import pytest

from aioleader._core import messages as m
from aioleader._core.lease.campaign import Campaign
from aioleader._core.lease.renewals import Renewals
from aioleader._core.record import Record, Spec, TermAnnotation, format_time
from aioleader._core.timing import Instant, Timing
from aioleader.shards import Owner, Shards

pytestmark = pytest.mark.looptime

ADDRESS = "http://a:80"


async def addresses_during(seconds, election):
    seen = set()
    for _ in range(seconds * 10):
        await asyncio.sleep(0.1)
        seen.add(election.report().address)
    return seen


@pytest.mark.parametrize(("holders_period", "own_period"), [(2, 2), (5, 0.5), (1, 6)])
async def test_a_holders_address_lasts_for_two_of_its_retry_periods_after_a_renewal(
    fake, candidate, holders_period, own_period
):
    a = candidate("a", address=ADDRESS, retry_period=holders_period)
    async with a.running(), candidate("b", retry_period=own_period).running() as b:
        assert await addresses_during(30, b) == {ADDRESS}
        await a.term.save("key", "This is the last renewal.")
        fake.kill(a)
        await asyncio.sleep(2 * holders_period - 0.1)
        assert b.report().address == ADDRESS
        await asyncio.sleep(0.2)
        assert (b.report().holder, b.report().address) == ("a", None)


async def test_changes_yields_as_soon_as_the_address_is_withdrawn(fake, candidate):
    async with candidate("a", address=ADDRESS).running() as a, candidate("b").running() as b:
        await asyncio.sleep(10.1)
        fake.kill(a)
        async with asyncio.timeout(4):
            async for report in b.changes():
                if report.address is None:
                    break
        assert report.holder == "a"


async def test_a_follower_that_starts_after_the_holders_death_gets_no_address(fake, candidate):
    async with candidate("a", address=ADDRESS).running() as a:
        await asyncio.sleep(1)
        fake.kill(a)
        await asyncio.sleep(5)
        async with candidate("b").running() as b:
            assert await addresses_during(10, b) == {None}
            assert b.report().holder == "a"


@pytest.mark.parametrize("hours", [-1, 1])
async def test_a_follower_whose_clock_is_wrong_gets_the_address_with_the_first_renewal(
    fake, candidate, hours
):
    async with candidate("a", address=ADDRESS).running():
        await asyncio.sleep(0.5)
        fake.set_time(fake.now() + timedelta(hours=hours))
        async with candidate("b").running() as b:
            assert await addresses_during(1, b) == {None}
            await asyncio.sleep(1)
            assert await addresses_during(10, b) == {ADDRESS}


async def test_renewals_that_a_frozen_follower_sees_late_do_not_make_the_address_trusted(
    fake, candidate
):
    async with candidate("a", address=ADDRESS).running() as a, candidate("b").running() as b:
        await asyncio.sleep(3)
        fake.freeze(b)
        await asyncio.sleep(4)
        fake.kill(a)
        await asyncio.sleep(5)
        fake.thaw(b)
        assert await addresses_during(5, b) == {None}
        assert b.report().holder == "a"


async def test_a_successors_address_is_known_without_waiting_for_a_renewal(fake, candidate):
    a, b = candidate("a", address=ADDRESS), candidate("b", address="http://b:80")
    async with a.running(), b.running(), candidate("c", rank=5).running() as c:
        await asyncio.sleep(1)
        fake.kill(a)
        await b.leading.wait()
        assert await addresses_during(5, c) == {"http://b:80"}


async def test_proof_of_death_withdraws_the_address_at_once(fake, candidate):
    async def never():
        return False

    a = candidate("a", address=ADDRESS, fast_failover=True)
    async with a.running(), candidate("b", fast_failover=True, eligible=never).running() as b:
        assert await addresses_during(1, b) == {ADDRESS}
        fake.kill(a)
        assert await addresses_during(1, b) == {None}


async def test_a_dead_members_shards_have_an_owner_but_no_address(fake):
    a = Shards("mail", 2, identity="a", address=ADDRESS, backend=fake, settle=0)
    b = Shards("mail", 2, identity="b", backend=fake, settle=0)
    async with a.running(), b.running():
        await asyncio.sleep(5)
        (shard,) = a.owned
        for _ in range(100):
            await asyncio.sleep(0.1)
            assert b.owner(shard) == Owner("a", ADDRESS)
        fake.kill(a)
        await asyncio.sleep(4.1)
        assert b.owner(shard) == Owner("a", None)


def write(number, wall, *, term="t", retry_ms=2000):
    claim = TermAnnotation(term, number, 15, "a", ADDRESS, retry_ms)
    return Record(Spec("a", 15, renewed=format_time(wall)), claim)


def trusted_until(*observations, own_period=2):
    """Each observation is a record and the time at which it is seen."""
    renewals = Renewals()
    for record, now in observations:
        renewals.see(record, now)
    return renewals.trusted_until(record, Instant(now, 0), own_period, polling=False, strict=True)


async def test_a_follower_that_polls_trusts_an_address_for_one_of_its_own_periods_longer():
    campaign, now = Campaign("b", None, Timing.checked(retry_period=3), seed=1), Instant(2, 102)
    campaign.step(m.Watched(write(1, 100), 1), Instant(0, 100))
    campaign.step(m.Watched(write(2, 102), 2), now)
    assert campaign.address_trusted_until(now) == 6
    campaign.step(m.Watching(False), now)
    assert campaign.address_trusted_until(now) == 9


@pytest.mark.parametrize(("own_period", "until"), [(1, 6), (5, 12)])
async def test_the_address_of_a_holder_that_states_no_retry_period_lasts_by_the_default_or_ours(
    own_period, until
):
    observations = (write(1, 100, retry_ms=None), 0), (write(2, 102, retry_ms=None), 2)
    assert trusted_until(*observations, own_period=own_period) == until


async def test_a_go_replica_under_the_same_identity_does_not_keep_the_address_alive():
    last = write(2, 102)
    by_go = attrs.evolve(last, spec=Spec("a", 15, renewed=format_time(120)))
    assert trusted_until((write(1, 100), 0), (last, 2), (by_go, 20)) == 6


async def test_a_new_term_that_is_seen_late_does_not_make_its_address_trusted():
    assert trusted_until((write(1, 100), 0), (write(1, 101, term="u"), 10)) < 10


async def test_a_follower_that_was_cut_off_for_long_does_not_trust_a_holder_that_died_meanwhile():
    """The holder last renewed 8 s before the follower is back."""
    assert trusted_until((write(1, 100), 0), (write(300, 700), 608)) < 608


async def test_the_address_of_a_holder_whose_clock_runs_slow_stays_trusted():
    observations = [(write(number, 1.9 * number), 2 * number) for number in range(100)]
    assert trusted_until(*observations) == 198 + 4


async def test_a_successor_whose_clock_is_behind_is_trusted_from_its_first_renewal():
    successors = (write(1, 50, term="u"), 1), (write(2, 52, term="u"), 3)
    assert trusted_until((write(1, 100), 0), *successors) == 7
