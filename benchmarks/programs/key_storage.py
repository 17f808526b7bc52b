"""Hands 1,000 keys with cursors from one member to another: KUBECONFIG TRIALS.

It also makes the bare requests that this needs, and those that it would need if each shard kept the
cursors of its keys in one Lease. It prints one JSON line, with lists of seconds.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack

from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from benchmarks.programs.bare import Api

KEYS, COUNT = [f"tenant-{number}" for number in range(1000)], 64
CURSOR = "c" * 100


async def join(kubeconfig, stack, settle):
    """Returns an event that is set once this member works on all the keys."""
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    shards = Shards("keys", COUNT, keys=lambda: KEYS, settle=settle, backend=backend)
    working, has_all = set(), asyncio.Event()

    @shards.job
    async def feed(key, term):
        if await term.load("cursor") is None:
            await term.save("cursor", CURSOR)
        working.add(key)
        if len(working) == len(KEYS):
            has_all.set()
        await asyncio.Event().wait()

    await stack.enter_async_context(shards.running())
    return has_all


async def polite_stop(kubeconfig):
    async with AsyncExitStack() as old, AsyncExitStack() as new:
        await (await join(kubeconfig, old, settle=0)).wait()
        has_all = await join(kubeconfig, new, settle=3600)  # It takes nothing from a live member.
        await asyncio.sleep(2)
        began = time.monotonic()
        await old.aclose()
        await has_all.wait()
        return time.monotonic() - began


class Layout:
    """The same cursors in so many Leases, on bare aiohttp."""

    def __init__(self, api, leases):
        self._api, self._label, self._leases = api, f"in-{leases}", leases

    async def create(self):
        for number in range(self._leases):
            values = json.dumps(dict.fromkeys(KEYS[number :: self._leases], CURSOR))
            metadata = {"name": f"{self._label}-{number}", "labels": {self._label: "true"}}
            await self._put({"metadata": metadata | {"annotations": {"values": values}}})

    async def _list(self):
        async with self._api.session.get(f"{self._api.url}?labelSelector={self._label}") as reply:
            return (await reply.json())["items"]

    async def _put(self, lease):
        metadata = lease["metadata"]
        metadata.pop("managedFields", None)
        metadata["annotations"]["changed"] = str(time.monotonic())
        url = f"{self._api.url}/{metadata['name']}"
        async with self._api.session.put(url, json=lease, raise_for_status=True) as reply:
            return await reply.json()

    async def hand_over(self):
        """The new owner lists the Leases, and writes its stamp into each."""
        began = time.monotonic()
        await asyncio.gather(*map(self._put, await self._list()))
        return time.monotonic() - began

    async def save_each_key(self):
        """The keys save at different moments, so no two share a write."""

        async def save(lease):
            for _ in json.loads(lease["metadata"]["annotations"]["values"]):
                lease = await self._put(lease)

        leases, began = await self._list(), time.monotonic()
        await asyncio.gather(*map(save, leases))
        return time.monotonic() - began


async def main(kubeconfig, trials):
    api, samples = Api(kubeconfig), defaultdict(list)
    async with api.session:
        layouts = {"by key": Layout(api, len(KEYS)), "by shard": Layout(api, COUNT)}
        for layout in layouts.values():
            await layout.create()
        for _ in range(int(trials)):
            samples["polite stop"].append(await polite_stop(kubeconfig))
            for name, layout in layouts.items():
                samples[f"bare handover/{name}"].append(await layout.hand_over())
                samples[f"bare saves/{name}"].append(await layout.save_each_key())
    print(json.dumps(samples))


asyncio.run(main(*sys.argv[1:]))
