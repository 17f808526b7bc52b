"""One process that owns all keys: KUBECONFIG KEYS SECONDS. Prints one JSON line."""

import asyncio
import gc
import json
import sys
import time

import psutil

from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards


async def longest_iteration_during(awaitable):
    """The most CPU time that one iteration of the event loop takes meanwhile."""
    task, longest = asyncio.ensure_future(awaitable), 0.0
    while not task.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - before)
    task.result()
    return longest


async def own_all(backend, count, seconds):
    async def keys():  # New strings each time, as from a database.
        return [f"tenant-{number}" for number in range(count)]

    shards, started, cpu = (
        Shards(f"keys-{count}", 64, keys=keys, backend=backend),
        [],
        time.process_time,
    )

    @shards.job
    async def idle(key, term):
        started.append(None)
        await asyncio.Event().wait()

    began = cpu()
    async with shards.running():
        while len(started) < count:
            await asyncio.sleep(0.05)
        resting, resting_since = cpu(), time.time()
        await asyncio.sleep(seconds)
        rested = cpu()
        refreshes = sorted([await longest_iteration_during(shards.refresh()) for _ in range(5)])
        gc.collect()
        rss, stopping = psutil.Process().memory_info().rss, cpu()
    return {
        "rss": rss,
        "move cpu": (resting - began + cpu() - stopping) / count,
        "idle cpu": (rested - resting) / seconds,
        "refresh": refreshes[2],
        "since": resting_since,
    }


async def main(kubeconfig, count, seconds):
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    await own_all(backend, 1, 0.1)  # Imports are no cost of a key.
    print(json.dumps(await own_all(backend, int(count), float(seconds))))


asyncio.run(main(*sys.argv[1:]))
