"""Many members or elections in one process: MEASURE KUBECONFIG NUMBER, where MEASURE is one of the
functions below. Each member has a backend, and so a watch, of its own. Prints one JSON line."""

import asyncio
import json
import sys
import time
import timeit
from contextlib import AsyncExitStack
from functools import partial
from statistics import median

from aioleader import Election
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards

measure, kubeconfig, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
starts, ends = [], []  # The times at which shards' work began and ended.


def new_backend():
    return KubernetesBackend(kubeconfig=kubeconfig, events=False)


def new_member(identity, count, **options):
    shards = Shards("scale", count, identity=str(identity), backend=new_backend(), **options)

    @shards.job
    async def idle(shard, term):
        starts.append(time.monotonic())
        try:
            await asyncio.Event().wait()
        finally:
            ends.append(time.monotonic())

    return shards


async def until_even(members):
    count = members[0].count
    while True:
        await asyncio.sleep(0.1)
        loads = [len(each.owned) for each in members]
        if sum(loads) == count and max(loads) - min(loads) <= 1:
            return


async def cpu_at_rest():
    await asyncio.sleep(2)
    began, since = time.process_time(), time.time()
    await asyncio.sleep(8)
    return {"cpu": [(time.process_time() - began) / 8], "window": [since, time.time()]}


async def moves():
    """NUMBER times, a second member takes one of two shards, and then stops gracefully."""
    pauses = []
    async with new_member("stays", 2, settle=0).running() as stays:
        await until_even([stays])
        for _ in range(number):
            async with new_member("leaves", 2, settle=0).running() as leaves:
                await until_even([stays, leaves])
                await asyncio.sleep(0.3)
            await until_even([stays])
            await asyncio.sleep(0.1)  # A shard is owned just before its job starts.
            pauses.append(starts[-1] - ends[-1])
    return {"pause": pauses}


async def idle_member():
    async with new_member("idle", number, settle=0).running() as member:
        await until_even([member])
        return await cpu_at_rest()


async def idle_elections():
    async with AsyncExitStack() as stack:
        backend = new_backend()
        for each in range(number):
            election = Election(f"idle-{each}", backend=backend)
            await stack.enter_async_context(election.running())
            while not election.is_leader:
                await asyncio.sleep(0.1)
        return await cpu_at_rest()


async def together():
    """NUMBER members start at once on 32 shards each, and run until all have settled."""
    settle = 5
    members = [new_member(each, 32 * number, settle=settle) for each in range(number)]
    began, since = time.monotonic(), time.time()
    async with asyncio.TaskGroup() as group:
        runs = [group.create_task(each.run()) for each in members]
        await until_even(members)
        even_after = time.monotonic() - began
        await asyncio.sleep(settle + number / 4)
        result = {"even": [even_after], "starts": [len(starts) / members[0].count]}
        print(json.dumps(result | {"window": [since, time.time()]}), flush=True)
        for run in runs:
            run.cancel()
    return {}


async def lookups():
    """Four members share NUMBER shards. Time one member's calls, about another member's shard."""
    async with AsyncExitStack() as stack:
        members = [new_member(each, number, settle=0) for each in range(4)]
        for each in members:
            await stack.enter_async_context(each.running())
        await until_even(members)
        await asyncio.sleep(0.5)
        asker, owner = members[0], members[-1]
        key = next(key for key in map(str, range(1000)) if owner.term_for(key))
        calls = {
            "owned": lambda: asker.owned,
            "owner": partial(asker.owner, asker.shard_for(key)),
            "owner_of": partial(asker.owner_of, key),
            "term_for": partial(owner.term_for, key),
        }
        return {
            name: [median(timeit.repeat(call, timer=time.process_time, number=500)) / 500]
            for name, call in calls.items()
        }


print(json.dumps(asyncio.run(globals()[measure]())))
