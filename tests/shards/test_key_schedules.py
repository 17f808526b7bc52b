"""Schedules of keys keep an election's guarantees, while keys move, come and go."""

import asyncio

import pytest

from aioleader import ConfigurationError
from aioleader._core.saved import Section
from aioleader.shards._shards import replica_of
from tests.features.schedules.helpers import DAY, midnight, seconds, until
from tests.shards.team import NAME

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


async def test_a_cancel_for_a_key_that_its_owner_has_dropped_leaves_no_request_behind(team, syncs):
    async with team:
        a, b = await syncs.join("a"), await syncs.join("b")
        await syncs.list_only([], b)
        await a.schedules["sync"].cancel(KEY)
        assert team.lease(f"{NAME}.shard-requests").record is None
