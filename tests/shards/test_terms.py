"""To its work, a shard's term behaves just like an election's.

Of two shards, the first member keeps shard 0 and gives up shard 1.
"""

import asyncio
import threading
from contextlib import suppress

import pytest
from pytest import approx  # noqa: PT013

from aioleader import LeadershipLost, LossReason
from tests.shards.team import NAME, forever, now
from tests.support.probes import logged
from tests.support.waiting import eventually

virtual = pytest.mark.looptime


def cleaning_up_for(seconds):
    async def work(shard, term):
        try:
            await forever()
        finally:
            await asyncio.sleep(seconds * shard)

    return work


def deaf_until(event, cancels):
    async def work(shard, term):
        while not event.is_set():
            try:
                await event.wait()
            except asyncio.CancelledError:
                if shard == 0:
                    raise
                cancels.append(now())

    return work


@virtual
async def test_a_moving_shard_stays_valid_and_ours_until_its_cleanup_has_ended(team):
    async with team:
        a = await team.join("a", 2, cleaning_up_for(18))
        kept, term = a.owned.values()
        joined, b = now(), await team.join("b", 2)
        await asyncio.sleep(17)
        term.check()
        assert (term.reason, term.stopping) == (LossReason.MOVED, True)
        assert (kept.reason, kept.stopping, a.owned, b.owned) == (None, False, {0: kept}, {})
        assert (a.owner(1), b.owner(1).identity) == (None, "a")
        await asyncio.sleep(1)
        assert team.of(1)[1].began == approx(joined + 18, abs=0.1)
        assert (term.valid, term.remaining, kept.valid) == (False, 0, True)
        assert b.owned[1].token > term.token
        with pytest.raises(LeadershipLost, match="the shard moves") as lost:
            term.check()
        assert lost.value.reason is LossReason.MOVED


@virtual
async def test_a_term_without_work_ends_with_the_move_and_never_revives(team):
    async with team:
        a = await team.join("a", 2, work=None)
        term = a.owned[1]
        await team.stop(await team.join("b", 2))
        await asyncio.sleep(0.25)
        assert (term.valid, a.owned[1].valid) == (False, True)
        assert a.owned[1].token > term.token
        for call in (term.save("k", 1), term.load("k"), term.to_thread(print)):
            with pytest.raises(LeadershipLost):
                await call


@virtual
async def test_a_stopping_member_passes_each_shard_on_as_soon_as_that_shards_cleanup_ends(team):
    async with team:
        a = await team.join("a", 4, cleaning_up_for(4))
        await team.join("b", 4, settle=600)
        terms, stopped = a.owned, now()
        await team.stop(a)
        await asyncio.sleep(0.25)
        assert [each.began - stopped for each in team.since(stopped)] == approx(
            [0, 4, 8, 12], abs=0.1
        )
        assert {term.reason for term in terms.values()} == {LossReason.STOPPED}


@virtual
async def test_a_stop_does_not_cut_short_the_cleanup_of_a_moving_shard(team):
    async with team:
        a = await team.join("a", 2, cleaning_up_for(5))
        joined, _ = now(), await team.join("b", 2)
        await team.stop(a)
        moved = team.of(1)[0]
        assert (moved.ended, moved.term.reason) == (approx(joined + 5, abs=0.1), LossReason.MOVED)


@virtual
async def test_a_loss_cuts_short_the_cleanup_of_a_moving_shard(team, fake):
    async with team:
        a = await team.join("a", 2, cleaning_up_for(19))
        await team.join("b", 2)
        moved = team.of(1)[0]
        deadline = now() + moved.term.remaining
        fake.cut_off(a)
        await asyncio.sleep(16)
        assert (moved.ended, moved.term.valid) == (approx(deadline, abs=0.01), False)
        assert team.split == {"b": 2}


@virtual
@pytest.mark.parametrize(
    ("then", "lasts", "ends_after"),
    [("nothing", 15, 15), ("stop", 15, 15), ("loss", 15, 1), ("nothing", 60, 20), ("stop", 60, 20)],
)
async def test_a_move_waits_for_an_uninterrupted_block(team, then, lasts, ends_after):
    stopping = []

    async def work(shard, term):
        if shard == 1:
            async with term.uninterrupted():
                await asyncio.sleep(0.75)
                stopping.append(term.stopping)
                await asyncio.sleep(lasts - 0.5)
        await forever()

    async with team:
        a = await team.join("a", 2, work)
        joined, _ = now(), await team.join("b", 2)
        await asyncio.sleep(0.75)
        if then == "stop":
            await team.stop(a)
        elif then == "loss":
            team.lease(f"{NAME}.seat-0").delete()
        await asyncio.sleep(25)
        assert (team.of(1)[0].ended, stopping) == (approx(joined + ends_after, abs=0.1), [False])
        assert team.split.total() == 2


@virtual
async def test_a_request_in_an_uninterrupted_block_holds_the_shard_without_any_job(team):
    async def handle(term):
        async with term.uninterrupted():
            await asyncio.sleep(5)
            await term.save("done", True)

    async with team:
        a = await team.join("a", 2, work=None)
        term = a.owned[1]
        request = asyncio.create_task(handle(term))
        b = await team.join("b", 2)
        assert b.owned == {}
        with pytest.raises(LeadershipLost):
            await handle(term)
        with suppress(LeadershipLost):  # This is the cancellation that the block held back.
            await request
        await asyncio.sleep(0.25)
        assert await b.owned[1].load("done")


async def test_a_move_waits_for_a_thread_which_sees_it_coming(team):
    saw_stopping, may_end = threading.Event(), threading.Event()

    def crunch(term):
        while not may_end.wait(0.005):
            if term.stopping:
                saw_stopping.set()

    async with team:
        try:
            await team.join("a", 2, lambda _, term: term.to_thread(crunch, term))
            await eventually(lambda: team.split == {"a": 2})
            b = await team.join("b", 2)
            await eventually(saw_stopping.is_set)
            await asyncio.sleep(0.1)
            assert b.owned == {}
        finally:
            may_end.set()
        await eventually(lambda: b.owned)


@virtual
async def test_stuck_work_keeps_its_shard_and_makes_the_replica_unhealthy(team, caplog):
    may_end, cancels = asyncio.Event(), []
    async with team:
        a = await team.join("a", 2, deaf_until(may_end, cancels))
        b = await team.join("b", 2)
        await asyncio.sleep(19)
        assert (len(cancels), a.report().healthy) == (1, True)
        await asyncio.sleep(20)
        seen = (len(cancels) > 100, a.report().healthy, list(a.owned), b.owned)
        may_end.set()
        assert seen == (True, False, [0], {})
        (line,) = logged(caplog, "shard 1 cannot move")
        assert "await event.wait()" in line.getMessage()
        await asyncio.sleep(0.25)
        assert (a.report().healthy, list(b.owned)) == (True, [1])


@virtual
async def test_stuck_work_cancels_a_change_of_the_shard_count(team):
    may_end = asyncio.Event()
    async with team:
        old = await team.join("old", 2, deaf_until(may_end, []))
        new, _ = [await team.join(who, 4) for who in ("new", "newer")]
        await asyncio.sleep(25)
        seen = team.split
        may_end.set()
        assert seen == {"old": 2}
        reason = new.report().waiting_reason
        assert "whose work would not stop has left" in reason
        assert reason.endswith(".seat-0)")
        await team.stop(old)
        await asyncio.sleep(1)
        assert team.split == {"new": 2, "newer": 2}


@virtual
async def test_work_that_outlasts_a_lost_seat_overruns_and_keeps_the_replica_out(
    team, fake, caplog
):
    may_end, cancels = asyncio.Event(), []
    async with team:
        a = await team.join("a", 2, deaf_until(may_end, cancels))
        fake.cut_off(a)
        await asyncio.sleep(11)
        fake.heal(a)
        await asyncio.sleep(20)
        seen = (len(cancels) > 100, a.report().healthy, a.owned)
        may_end.set()
        assert seen == (True, False, {})
        assert "shard 1:" in logged(caplog, "overrun")[0].getMessage()
        await asyncio.sleep(1)
        assert (a.report().healthy, len(a.owned)) == (True, 2)
