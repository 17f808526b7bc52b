"""Schedules of keys keep an election's guarantees, while keys move, come and go."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from aioleader import ConfigurationError
from aioleader._core.saved import Section
from aioleader._core.shards.checkpoints.requests import MOST_AT_ONCE
from aioleader._core.shards.keys import shard_of
from aioleader.shards._shards import replica_of
from tests.features.schedules.helpers import DAY, START, midnight, seconds, until
from tests.shards.team import NAME
from tests.support.fake_lease import intercept_writes

__all__ = ["midnight"]
pytestmark = pytest.mark.looptime

KEY = "stuck"
"""Of two shards, it is in the one that moves to a second replica."""


class Syncs:
    """Replicas with a schedule whose slots are at 1,200 s, 2,400 s and so on."""

    def __init__(self, team):
        self.team, self.listed, self.tries, self.calls = team, [KEY], [], []

    async def join(self, who, takes=0, **options):
        async def keys():
            self.calls.append(who)
            return self.listed

        shards = self.team.make(who, 2, work=None, keys=keys, keys_every=DAY)

        @shards.schedule(every=1200, **options)
        async def sync(key, run):
            self.tries.append((who, key, seconds(run.due), run.attempt))
            await asyncio.sleep(takes)

        await self.team.enter(shards)
        await asyncio.sleep(1)
        return shards

    async def list_only(self, keys, *replicas):
        self.listed = keys
        for each in replicas:
            await each.refresh()


@pytest.fixture
def syncs(team):
    return Syncs(team)


def sync(shards):
    return shards.report().jobs["sync"]


@pytest.mark.parametrize("missed", ["latest", "skip"])
async def test_a_long_run_that_a_move_or_a_stop_cuts_short_uses_up_no_try(team, syncs, missed):
    options = {"takes": 200, "attempts": 2, "missed": missed}
    async with team:
        a = await syncs.join("a", **options)
        await until(1300)
        b = await syncs.join("b", **options)
        await until(1400)
        await team.stop(b)
        await until(1450)
        c = await syncs.join("c", **options)
        await until(1700)
        assert (sync(c).last_outcome, a.report().healthy) == ("succeeded", True)
    assert syncs.tries == [(who, KEY, 1200, number + 1) for number, who in enumerate("abac")]


@pytest.mark.parametrize(
    ("successor_at", "is_tried_again"), [(500, True), (1310, True), (1400, False)]
)
async def test_with_missed_skip_a_crashed_run_is_late_only_from_its_owners_last_renewal(
    team, syncs, fake, successor_at, is_tried_again
):
    async def join_successor():
        await until(successor_at)
        return await syncs.join("new", takes=DAY, missed="skip")

    syncs.listed = [key := "acme"]
    async with team:
        old = await syncs.join("old", takes=DAY, missed="skip")
        assert old.shard_for(key) == 0, "this shard stays with the first replica"
        joining = asyncio.create_task(join_successor())
        await until(1300)
        fake.kill(old)
        await until(1500)
        report = sync(await joining)
        assert (report.last_outcome, 98 <= report.last_duration <= 100) == ("interrupted", True)
    assert syncs.tries[1:] == [("new", key, 1200, 2)] * is_tried_again


async def test_a_request_for_a_new_key_makes_its_owner_ask_for_the_list(team, syncs):
    syncs.listed = []
    async with team:
        a, _, _ = [await syncs.join(who) for who in "abc"]
        await syncs.list_only([KEY], a)
        syncs.calls.clear()
        for _ in range(2):
            await a.schedules["sync"].trigger(KEY)
            await asyncio.sleep(1)
    assert ([who for who, *_ in syncs.tries], syncs.calls) == (["b", "b"], ["b"])


async def test_a_schedule_that_could_not_start_stops_failing_once_it_has(team, syncs):
    async with team:
        old = await team.join("old", 2, lambda shard, term: term.save("cursor", 1))
        await team.stop(old)
        new = await syncs.join("new")
        assert type(new.report().failing[KEY].error) is ConfigurationError
        for number in range(2):  # This is what `aioleader state --clear by-number` does.
            name = f"{NAME}.checkpoint-{number}-of-2"
            saved = team.lease(name).record.saved
            team.edit(
                name,
                saved=saved | {Section.STATE: saved[Section.STATE].changed([("cursor", None)])},
            )
        await until(100)
        assert (sync(new).state, sync(new).failures, new.report().failing) == ("waiting", 0, {})


async def test_a_key_that_is_removed_in_mid_run_leaves_no_try_in_memory(team, syncs):
    async with team:
        a = await syncs.join("a", takes=DAY)
        await until(1201)
        await syncs.list_only([], a)
        await until(1300)
        assert (len(syncs.tries), replica_of(a).driver.memory.last_tries) == (1, {})


async def test_bytes_that_are_no_text_have_an_owner_and_get_the_same_error_everywhere(team, syncs):
    async with team:
        replicas = await syncs.join("a"), await syncs.join("b")
        assert len({each.owner_of(b"\xff").identity for each in replicas}) == 1
        for each in replicas:
            with pytest.raises(ConfigurationError, match="is not UTF-8"):
                each.term_for(b"\xff")


@pytest.mark.parametrize("is_rolling", [True, False])
async def test_a_new_schedule_makes_up_no_slots_of_one_that_was_dropped_long_ago(
    team, syncs, is_rolling
):
    async with team:
        await team.stop(await syncs.join("dropped", name="old"))
        without = await team.join("without", 2, keys=lambda: asyncio.sleep(0, [KEY]))
        await until(1400)
        if not is_rolling:
            await team.stop(without)
        await syncs.join("new", missed="all")
        await until(1500)
    assert syncs.tries == []


async def test_a_cancel_for_a_key_that_its_owner_has_dropped_leaves_no_request_behind(team, syncs):
    async with team:
        a, b = await syncs.join("a"), await syncs.join("b")
        await syncs.list_only([], b)
        await a.schedules["sync"].cancel(KEY)
        assert team.lease(f"{NAME}.shard-requests").record is None


async def test_more_runs_than_can_save_at_once_are_cut_short_by_a_move_and_use_up_no_try(
    team, syncs, monkeypatch, fake
):
    syncs.listed = [key for key in map(str, range(160)) if shard_of(key, 2) == 1]
    assert len(syncs.listed) > MOST_AT_ONCE
    fake.set_time(START + timedelta(seconds=1190))
    async with team:
        await syncs.join("a", takes=DAY, attempts=2)
        await until(20)
        intercept_writes(monkeypatch, lambda lease: asyncio.sleep(0.3 if lease.owner_token else 0))
        b = await syncs.join("b", takes=DAY, attempts=2)
        await until(50)
        fake.kill(b)
        await until(75)
    assert Counter(attempt for *_, attempt in syncs.tries) == dict.fromkeys(
        (1, 2, 3), len(syncs.listed)
    )
