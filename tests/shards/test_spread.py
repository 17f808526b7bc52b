"""Who gets which shard, as replicas come, go and fail."""

import asyncio
import json

import attrs
import pytest
from pytest import approx  # noqa: PT013

from aioleader import LossReason
from aioleader.shards import Owner, ShardsReport
from tests.shards.team import NAME, TABLE, forever, now
from tests.support.probes import logged

pytestmark = pytest.mark.looptime


async def test_a_join_moves_the_fewest_shards_and_a_stop_only_the_leavers(team):
    async with team:
        a, b = await team.join("a", 64), await team.join("b", 64)
        assert team.split == {"a": 32, "b": 32}
        joined = now()
        await team.join("c", 64)
        assert sorted(team.split.values()) == [21, 21, 22]
        assert [each.who for each in team.since(joined)] == ["c"] * 21
        had, stopped = set(b.owned), now()
        await team.stop(b)
        await asyncio.sleep(0.25)
        assert team.split == {"a": 32, "c": 32}
        assert sorted(each.shard for each in team.since(stopped)) == sorted(had)
        assert a.report().members == team.split


async def test_a_newcomer_takes_shards_from_living_members_only_after_its_settle_time(team):
    async with team:
        await team.join("a", settle=None)
        await asyncio.sleep(20)
        for _ in range(3):  # A crash loop.
            b = await team.join("b", settle=None)
            await asyncio.sleep(10)
            await team.stop(b)
        await team.join("b", settle=None)
        await asyncio.sleep(14.5)
        assert len(team.ownerships) == 4
        await asyncio.sleep(0.5)
        assert team.split == {"a": 2, "b": 2}


async def test_a_rollout_with_one_surge_replica_moves_each_shard_once(team):
    async with team:
        old = [await team.join(f"old-{n}", 60, settle=15) for n in range(4)]
        await asyncio.sleep(20)
        began = now()
        for n, leaver in enumerate(old):
            await team.join(f"new-{n}", 60, settle=15)
            await asyncio.sleep(5)
            await team.stop(leaver)
        await asyncio.sleep(20)
        assert set(team.split.values()) == {15}
        assert len(team.since(began)) == 60


async def test_with_more_replicas_than_shards_the_rest_are_spares(team):
    async with team:
        a, b = await team.join("a", 1), await team.join("b", 1)
        assert b.report().members == {"a": 1, "b": 0}
        await team.stop(a)
        await asyncio.sleep(0.25)
        assert list(b.owned) == [0]


async def test_every_replica_knows_each_owner(team):
    async with team:
        a, b = await team.join("a", address="http://a"), await team.join("b")
        for shard in range(4):
            expected = Owner("a", "http://a") if shard in a.owned else Owner("b")
            assert a.owner(shard) == b.owner(shard) == expected
        assert b.report() == ShardsReport(
            name=NAME,
            identity="b",
            count=4,
            active_count=4,
            is_member=True,
            owned=tuple(b.owned),
            members={"a": 2, "b": 2},
            unowned=(),
        )


async def test_a_replica_that_is_not_running_knows_no_owners(team):
    async with team:
        await team.join("a")
        b = team.make("b")
        blank = ({}, None, ShardsReport(name=NAME, identity="b", count=4))
        assert (b.owned, b.owner(0), b.report()) == blank
        await team.enter(b)
        await asyncio.sleep(1)
        await team.stop(b)
        assert (b.owned, b.owner(0), b.report()) == blank


async def test_a_restarted_replica_does_not_name_itself_for_its_old_seats_shards(team, fake):
    async with team:
        a = await team.join("a")
        fake.kill(a)
        await team.stop(a)
        await team.enter(a)
        await asyncio.sleep(5)
        assert a.report().is_member
        assert (a.owned, a.owner(0)) == ({}, None)
        await asyncio.sleep(11)
        assert (len(a.owned), a.owner(0)) == (4, Owner("a"))


async def test_a_cut_off_member_stops_at_its_deadline_and_is_replaced_at_its_expiry(
    team, fake, caplog
):
    async with team:
        a, b = await team.join("a"), await team.join("b")
        shard, term = next(iter(b.owned.items()))
        deadline = now() + term.remaining
        fake.cut_off(b)
        await asyncio.sleep(12)
        assert (term.reason, b.owned, b.owner(shard)) == (LossReason.DEADLINE, {}, None)
        report = b.report()
        assert (report.is_member, report.healthy, report.unowned) == (False, True, None)
        assert "cut off" in str(report.error)
        await asyncio.sleep(4)
        lost, taken = team.of(shard)[-2:]
        assert (lost.ended, taken.began) == approx((deadline, deadline + 5), abs=0.1)
        assert len(a.owned) == 4
        assert len(logged(caplog, "b has stopped renewing; freeing its Lease (seat 1)")) == 1
        assert (
            len(logged(caplog, "request failed")) == len(logged(caplog, "lost its own Lease")) == 1
        )
        fake.heal(b)
        await asyncio.sleep(10)
        assert team.split == {"a": 2, "b": 2}
        assert b.report().error is None


async def test_a_short_outage_of_all_moves_nothing(team, fake):
    async with team:
        members = [await team.join(who) for who in "ab"]
        began = now()
        for fault in (fake.cut_off, fake.heal):
            for each in members:
                fault(each)
            await asyncio.sleep(6)
        await asyncio.sleep(20)
        assert (team.split, team.since(began)) == ({"a": 2, "b": 2}, [])


@pytest.mark.parametrize("fast", [False, True])
async def test_a_killed_members_shards_are_owned_at_its_expiry_or_on_proof(team, fake, fast):
    async with team:
        _, b, _ = [await team.join(who, 6, fast_failover=fast) for who in "abc"]
        killed, expiry = now(), now() + next(iter(b.owned.values())).remaining + 5
        fake.kill(b)
        assert b.owned == {}
        await asyncio.sleep(16)
        assert team.split == {"a": 3, "c": 3}
        due = approx(killed if fast else expiry, abs=0.1)
        assert [each.began for each in team.since(killed)] == [due, due]


async def test_a_frozen_members_terms_are_over_before_it_wakes(team, fake):
    async with team:
        a, b = await team.join("a", work=None), await team.join("b")
        terms = b.owned
        fake.freeze(b)
        await asyncio.sleep(16)
        assert (len(a.owned), b.owned) == (4, {})
        assert not any(term.valid for term in terms.values())
        assert not b.report().healthy  # Its work has outlasted the seat.
        fake.thaw(b)
        await asyncio.sleep(5)
        assert (len(a.owned), len(b.owned), b.report().healthy) == (2, 2, True)
        assert not any(term.valid for term in terms.values())


async def test_replicas_with_another_shard_count_wait_until_they_are_the_majority(team, caplog):
    async def slow_to_stop(shard, term):
        try:
            await forever()
        finally:
            await asyncio.sleep(3 + shard)

    caplog.set_level("INFO")
    async with team:
        old = await team.join("old", 4, slow_to_stop)
        new = await team.join("new", 6)
        await asyncio.sleep(30)
        report = new.report()
        assert (team.split, new.owner(0), report.active_count) == ({"old": 4}, None, 4)
        assert "use 4 shards" in report.waiting_reason
        assert [each.levelname for each in logged(caplog, "stands by")] == ["INFO"]
        switched = now()
        await team.join("newer", 6)
        await asyncio.sleep(10)
        assert team.split == {"new": 3, "newer": 3}
        assert min(each.began for each in team.since(switched)) == approx(switched + 6, abs=0.25)
        assert (old.report().active_count, old.owner(0)) == (6, None)


def another_split(text):
    fields = json.loads(text)
    return json.dumps(fields | {"owners": fields["owners"][::-1].replace("10", "01")})


@pytest.mark.parametrize(
    "edit", [None, lambda _: None, lambda _: "{", lambda _: "[" * 100_000, another_split]
)
async def test_a_deleted_or_garbled_table_is_put_back_and_no_work_stops(team, caplog, edit):
    async with team:
        await team.join("a")
        await team.join("b")
        good, began = team.lease(TABLE).record.table, now()
        if edit:
            team.edit(TABLE, table=edit(good))
        else:
            team.lease(TABLE).delete()
        await asyncio.sleep(20)
        assert team.lease(TABLE).record.table == good
        assert (team.split, team.since(began)) == ({"a": 2, "b": 2}, [])
        assert logged(caplog, "putting it back")


async def test_a_table_of_a_newer_version_that_no_member_reads_is_replaced(team):
    async with team:
        a = await team.join("a")
        team.edit(TABLE, table='{"v":2}')
        await asyncio.sleep(14)
        assert (a.owned, team.lease(TABLE).record.table) == ({}, '{"v":2}')
        assert "newer aioleader" in a.report().waiting_reason
        late = await team.join("late")
        assert "newer aioleader" in late.report().waiting_reason
        await asyncio.sleep(1)
        assert (team.split, a.report().waiting_reason) == ({"a": 2, "late": 2}, None)


async def test_nobody_takes_the_shards_of_a_member_that_missed_its_seats_deletion(team, fake):
    async with team:
        a, b = await team.join("a"), await team.join("b")
        fake.cut_off(b)
        team.lease(f"{NAME}.seat-1").delete()
        await asyncio.sleep(14)
        assert team.split == {"a": 2}
        assert "deleted or emptied" in a.report().waiting_reason
        assert len(a.report().unowned) == 2
        await asyncio.sleep(1.25)
        assert team.split == {"a": 4}


async def test_a_seat_whose_holder_is_changed_by_an_outside_edit_is_lost_at_once(team):
    async with team:
        a, seat = await team.join("a"), f"{NAME}.seat-0"
        term = a.owned[0]
        team.edit(seat, spec=attrs.evolve(team.lease(seat).record.spec, holder="someone"))
        await asyncio.sleep(0.1)
        assert (term.reason, team.split) == (LossReason.OVERWRITTEN, {})
        await asyncio.sleep(16)
        assert team.split == {"a": 4}
