"""One process that owns all shards: KUBECONFIG COUNT SECONDS. Prints one JSON line."""

import asyncio
import gc
import json
import sys
import time

import psutil

from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards


async def own_all(backend, count, seconds):
    shards, started, cpu = Shards(f"many-{count}", count, backend=backend), [], time.process_time

    @shards.job
    async def idle(shard, term):
        started.append(None)
        await asyncio.Event().wait()

    began = cpu()
    async with shards.running():
        while len(started) < count:
            await asyncio.sleep(0.05)
        resting = cpu()
        await asyncio.sleep(seconds)
        rested = cpu()
        gc.collect()
        rss, stopping = psutil.Process().memory_info().rss, cpu()
    moving = resting - began + cpu() - stopping
    return {"rss": rss, "move cpu": moving / count, "idle cpu": (rested - resting) / seconds}


async def main(kubeconfig, count, seconds):
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    await own_all(backend, 1, 0.1)  # Imports are no cost of a shard.
    print(json.dumps(await own_all(backend, int(count), float(seconds))))


asyncio.run(main(*sys.argv[1:]))
