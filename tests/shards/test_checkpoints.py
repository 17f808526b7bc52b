"""`save` and `load` on shards. Of two, the first member keeps shard 0 and gives up shard 1."""

import asyncio

import pytest

from aioleader import BackendError, ConfigurationError, LeadershipLost, LossReason
from tests.shards.team import NAME, forever
from tests.support.fake_lease import intercept_writes
from tests.support.probes import logged

pytestmark = pytest.mark.looptime

CHECKPOINT = f"{NAME}.checkpoint-1-of-2"


async def test_each_shard_has_its_own_checkpoints_in_a_lease_made_on_first_use(team):
    async with team:
        a = await team.join("a", 2)
        assert team.lease(CHECKPOINT).record is None
        await asyncio.gather(*(a.owned[1].save(key, [key]) for key in "xyz"))
        await a.owned[1].save("z", None)
        with pytest.raises(ConfigurationError, match="16"):
            await a.owned[1].save("big", "x" * 20_000)
        assert await a.owned[0].load("x", "none") == "none"
        b = await team.join("b", 2)
        assert await asyncio.gather(*map(b.owned[1].load, "xyz")) == [["x"], ["y"], None]


async def test_a_counter_loses_no_confirmed_save_through_moves_and_faults(team, fake):
    confirmed, gaps = {}, []

    async def count(shard, term):
        value = await term.load("n", 0)
        gaps.append(value - confirmed.get(shard, 0))
        while True:
            confirmed[shard] = value
            await asyncio.sleep(1)
            value += 1
            await term.save("n", value)

    async with team:
        a, b, c = [await team.join(who, 6, count) for who in "abc"]
        for fault in (lambda: fake.kill(a), lambda: fake.cut_off(b), lambda: fake.heal(b)):
            fault()
            await asyncio.sleep(20)
        await team.stop(c)
        await asyncio.sleep(2)
        assert team.split == {"b": 6}
    assert len(gaps) == len(team.ownerships) > 15
    assert set(gaps) <= {0, 1}  # A save that was cancelled may have landed.
    assert min(confirmed.values()) > 20


@pytest.mark.parametrize("cause", [LossReason.MOVED, LossReason.STOPPED])
async def test_a_cleanup_saves_until_its_grace_ends(team, cause):
    outcomes = []

    async def work(shard, term):
        try:
            await forever()
        finally:
            if shard == 1:
                await term.save("when", "cleanup")
                try:
                    await asyncio.sleep(20.05)
                except asyncio.CancelledError:
                    assert term.valid
                try:
                    await term.save("when", "too late")
                except LeadershipLost as lost:
                    outcomes.append(lost.reason)

    async with team:
        a = await team.join("a", 2, work)
        if cause is LossReason.STOPPED:
            await team.stop(a)
        b = await team.join("b", 2)
        await asyncio.sleep(21)
        assert (outcomes, await b.owned[1].load("when")) == ([cause], "cleanup")


@pytest.mark.parametrize("call", ["load", "save"])
async def test_a_save_or_load_that_waits_out_an_outage_ends_with_the_term(team, fake, call):
    async def slow_to_stop(shard, term):
        try:
            await forever()
        finally:
            await asyncio.sleep(3)

    async with team:
        a = await team.join("a", 2, slow_to_stop)
        fake.cut_off(a)
        with pytest.raises(LeadershipLost) as lost:
            async with asyncio.timeout(11):
                await getattr(a.owned[1], call)("k", 1)
        assert lost.value.reason is LossReason.DEADLINE


async def test_a_save_outlasts_a_short_outage(team, fake):
    async with team:
        a = await team.join("a", 2)
        fake.cut_off(a)
        asyncio.get_running_loop().call_later(4, fake.heal, a)
        await a.owned[1].save("k", 1)
        await asyncio.sleep(2)  # A move needs the seat's renewal too, which backs off by itself.
        assert await (await team.join("b", 2)).owned[1].load("k") == 1


async def test_an_owner_that_finds_a_later_owner_on_a_checkpoint_lease_loses_only_that_shard(
    team, caplog
):
    async with team:
        a = await team.join("a", 2)
        kept, term = a.owned.values()
        await term.save("k", "first")
        team.edit(CHECKPOINT, owner_token=term.token + 1)
        with pytest.raises(LeadershipLost) as lost:
            await term.save("k", "second")
        assert (lost.value.reason, term.valid, kept.valid) == (LossReason.OVERWRITTEN, False, True)
        assert logged(caplog, "lost shard 1")
        await asyncio.sleep(1)
        assert await a.owned[1].load("k") == "first"


async def test_an_owner_puts_back_the_values_of_a_deleted_checkpoint_lease(team, caplog):
    async with team:
        a = await team.join("a", 2)
        await a.owned[1].save("old", 1)
        team.lease(CHECKPOINT).delete()
        await a.owned[1].save("new", 2)
        assert logged(caplog, "checkpoint Lease of shard 1")
        term = (await team.join("b", 2)).owned[1]
        assert [await term.load("old"), await term.load("new")] == [1, 2]


async def test_a_load_after_a_change_of_count_is_refused_and_going_back_loses_nothing(
    team,
):
    async with team:
        a = await team.join("a", 2)
        await a.owned[1].save("k", 1)
        await team.stop(a)
        b = await team.join("b", 3)
        for call in (b.owned[0].load, b.owned[0].save):
            remedies = "back to count=2.*work.checkpoint-0-of-3 --set.*work --clear other-counts"
            with pytest.raises(ConfigurationError, match=remedies):
                await call("k", 2)
        await team.stop(b)
        assert await (await team.join("c", 2)).owned[1].load("k") == 1


async def count_terms(shard, term):
    await term.save("terms", await term.load("terms", 0) + 1)
    await forever()


@pytest.mark.parametrize("stops", [0, 1, 3])
@pytest.mark.parametrize("deleted", ["checkpoint", ""], ids=["the checkpoints", "all"])
async def test_no_cursor_goes_back_when_leases_are_deleted_and_members_stop_at_once(
    team, caplog, deleted, stops
):
    async with team:
        members = [await team.join(who, 12, count_terms) for who in "abc"]
        await asyncio.sleep(1)
        for name in list(team.fake._provider.leases().records):
            if deleted in name:
                team.lease(name).delete()
        await asyncio.gather(*map(team.stop, members[:stops]))
        await asyncio.sleep(1)
        members.append(await team.join("newcomer", 12, count_terms))
        await asyncio.sleep(20)
        terms = {shard: term for each in members for shard, term in each.owned.items()}
        assert [await terms[n].load("terms") for n in range(12)] == [
            len(team.of(n)) for n in range(12)
        ]
    warnings = [each for each in logged(caplog, "checkpoint Lease") if each.levelname == "WARNING"]
    assert 1 <= len(warnings) <= 3


async def test_the_next_owner_warns_that_its_copy_of_a_dead_owners_checkpoints_may_be_old(
    team, fake, caplog
):
    async with team:
        a, b = await team.join("a", 2), await team.join("b", 2)
        await b.owned[1].save("k", 1)
        await a.owned[0].load("k")
        await b.owned[1].save("k", 2)
        fake.kill(b)
        team.lease(CHECKPOINT).delete()
        await asyncio.sleep(16)
        assert await a.owned[1].load("k") == 1
        assert "shard 1 of 2" in logged(caplog, "may be out of date")[0].getMessage()


async def test_a_checkpoint_lease_that_the_server_refuses_costs_no_shard(team, monkeypatch):
    async def refuse(record):
        if record.owner_token:
            raise BackendError("exceeded quota", status=403, refused=True)

    async with team:
        a = await team.join("a", 2)
        term = a.owned[1]
        with monkeypatch.context() as patch:
            intercept_writes(patch, refuse)
            for call in (term.load, term.save):
                with pytest.raises(BackendError, match="quota"):
                    await call("k", 1)
        await term.save("k", 2)
        assert await term.load("k") == 2
