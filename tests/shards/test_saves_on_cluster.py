"""Shards' checkpoints through ordinary operations on a real API server."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import pytest

from aioleader.shards import Shards
from tests.shards.team import NAME
from tests.shards.test_on_cluster import new_account  # noqa: F401  It is a fixture.
from tests.support.replicas import timings
from tests.support.waiting import eventually

COUNT = 16


class Members(AsyncExitStack):
    """Each term of a shard saves once and is then idle, so no save puts a Lease back."""

    def __init__(self, account, timing):
        super().__init__()
        self.running, self.went_back = {}, []
        self._saved, self._account, self._timing = [0] * COUNT, account, timing
        self._idle = {}

    async def join(self):
        shards = Shards(NAME, COUNT, backend=self._account.backend(), settle=0, **self._timing)
        shards.job(self._count_terms)
        self.running[shards] = await self.enter_async_context(AsyncExitStack())
        await self.running[shards].enter_async_context(shards.running())

    async def stop_the_oldest(self):
        await self.running.pop(next(iter(self.running))).aclose()

    async def _count_terms(self, shard, term):
        cursor = await term.load("cursor", 0)
        if cursor < self._saved[shard]:
            self.went_back.append((shard, cursor))
        await term.save("cursor", cursor + 1)
        self._saved[shard], self._idle[shard] = cursor + 1, term

    async def settle(self, new_terms=False):
        if new_terms:
            self._idle.clear()

        def is_idle():
            loads = [len(each.owned) for each in self.running]
            terms = {shard: term for each in self.running for shard, term in each.owned.items()}
            return max(loads) - min(loads) <= 1 and len(terms) == COUNT and terms == self._idle

        await eventually(is_idle, 60)
        assert not self.went_back


@pytest.mark.timeout(180)
async def test_no_cursor_goes_back_through_a_forced_replace_a_clean_up_and_a_deletion_of_all(
    cluster,
    namespace,
    new_account,  # noqa: F811
):
    def kubectl(*arguments, **options):
        return asyncio.to_thread(cluster.kubectl, *arguments, "-n", namespace, **options)

    checkpoints = ("lease", "-l", "aioleader/checkpoint")
    async with Members(new_account("member"), timings(6, 4, 1)) as members:
        await members.join()
        await members.settle()
        exported = json.loads(await kubectl("get", *checkpoints, "-o", "json"))
        await members.join()
        await members.settle()

        # Half become empty Leases with no label, and half go back to what was exported.
        for lease in exported["items"][::2]:
            lease["metadata"] = {"name": lease["metadata"]["name"]}
        await kubectl("replace", "--force", "-f", "-", stdin=json.dumps(exported))
        await members.stop_the_oldest()
        await members.join()
        await members.settle()

        await kubectl("delete", *checkpoints, "--wait=false")
        await members.stop_the_oldest()
        await members.join()
        await members.settle()

        await kubectl("delete", "lease", "--all", "--wait=false")
        await members.stop_the_oldest()
        await members.settle(new_terms=True)
        assert len((await kubectl("get", *checkpoints, "-o", "name")).split()) == COUNT


async def test_one_request_checks_more_checkpoint_leases_than_fit_in_a_usual_page(
    cluster,
    namespace,
    new_account,  # noqa: F811
    monkeypatch,
):
    monkeypatch.setattr("aioleader._kube.client.PAGE_SIZE", 3)
    monkeypatch.setattr("aioleader._core.shards.checkpoints.lists.LIST_PERIOD", 0.5)
    account = new_account("member")
    async with Members(account, timings(90, 60, 30)) as members:
        await members.join()
        await members.settle()
        since = time.time()
        await eventually(lambda: len(account.requests(since=since)) >= 2)
        sent = account.requests(since=since)
        assert all(each.verb == "list" and "continue" not in each.uri for each in sent)
        cluster.delete_lease(namespace, f"{NAME}.checkpoint-7-of-{COUNT}")
        await eventually(lambda: cluster.lease(namespace, f"{NAME}.checkpoint-7-of-{COUNT}"))
