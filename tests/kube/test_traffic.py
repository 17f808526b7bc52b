"""What elections ask of the API server, by its own audit log."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import unquote

from tests.support.probes import follows, leads, logged, renews, sockets_to
from tests.support.replicas import timings
from tests.support.waiting import eventually

NAMES = [f"job-{number}" for number in range(12)]
# No renewal is so late here that another joins it.
UNHURRIED = timings(90, 60, 10)


@asynccontextmanager
async def all_running(elections):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(each.running()) for each in elections]


async def test_a_renewal_is_one_request_and_a_steady_follower_sends_none(new_account, candidate):
    leading, following, timing = new_account(), new_account(), timings(90, 60, 2)
    async with candidate(leading.backend(), identity="a", **timing).running() as leader:
        term = await leads(leader)
        async with candidate(following.backend(), **timing).running() as follower:
            await follows(follower, "a")
            await eventually(lambda: following.requests(verb="watch"))
            await renews(term)
            since = time.time()
            await renews(term, 2)
            await eventually(lambda: len(leading.requests(since=since)) >= 2)
            sent = [(each.verb, each.status) for each in leading.requests(since=since)]
            assert set(sent) == {("update", 200)}
            assert len(sent) <= (time.time() - since) / timing["retry_period"] + 1
            assert following.requests(since=since) == []


async def hand_over_all(candidate, first, second):
    """Move each of `NAMES` from one backend to the other, where only a watch can tell of it."""
    leaders = [candidate(first, name, identity="a", **UNHURRIED) for name in NAMES]
    followers = [candidate(second, name, **timings(90, 60, 45)) for name in NAMES]
    async with all_running(leaders):
        await eventually(lambda: all(each.is_leader for each in leaders))
        async with all_running(followers):
            await eventually(lambda: all(each.report().holder == "a" for each in followers))
            await asyncio.gather(*(each.resign() for each in leaders))
            await eventually(lambda: all(each.is_leader for each in followers))


async def test_many_elections_on_one_backend_share_one_watch(new_account, candidate):
    first, second = new_account(names=()), new_account(names=())
    await hand_over_all(candidate, first.backend(), second.backend())
    watches = await eventually(lambda: second.requests(verb="watch"))
    # The first few may have opened their own before the others came.
    (shared,) = [each for each in watches if each.name is None]
    assert "labelSelector=!aioleader/checkpoint" in unquote(shared.uri)
    assert len(watches) < 6


async def test_under_a_role_limited_to_names_each_election_watches_its_own(
    new_account, candidate, caplog
):
    first, second = new_account(names=NAMES), new_account(names=NAMES)
    await hand_over_all(candidate, first.backend(), second.backend())
    await eventually(
        lambda: {each.name for each in second.requests(verb="watch", status=200)} == set(NAMES)
    )
    assert len(second.requests(verb="watch", status=403)) == 1
    assert not logged(caplog, "so polling")


async def test_a_backend_closes_with_its_last_election_and_opens_again(
    new_account, candidate, proxy
):
    link = proxy()
    backend = new_account(names=NAMES).backend(link)
    first, second = candidate(backend, NAMES[0]), candidate(backend, NAMES[1])
    tokens = []
    for _ in range(2):
        async with first.running():
            term = await leads(first)
            async with second.running():
                await leads(second)
            await renews(term)
        tokens.append(term.token)
        await eventually(lambda: sockets_to(link.port) == 0)
    assert tokens[0] < tokens[1]
