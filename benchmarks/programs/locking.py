"""Calls of `leader()`: MEASURE KUBECONFIG NAME, where MEASURE is one of the functions below."""

import asyncio
import gc
import signal
import sys
import time
import tracemalloc
from statistics import mean

from aioleader import leader
from aioleader.backends import KubernetesBackend
from benchmarks.programs.work import say

measure, kubeconfig, name = sys.argv[1:]
backend = KubernetesBackend(kubeconfig=kubeconfig)


async def call(**options):
    async with leader(name, backend=backend, **options):
        pass


async def uncontended():
    """Runs of 20 calls alternate with runs of 20 pairs of bare writes. Print each run's mean."""
    from benchmarks.programs.bare import Api

    async def two_writes():
        nonlocal metadata
        metadata = await api.put(await api.put(metadata, "bare"), "")

    async def mean_time(function):
        times = []
        for _ in range(20):
            began = time.perf_counter()
            await function()
            times.append(time.perf_counter() - began)
        await asyncio.sleep(0.3)  # Events that are still being sent would slow the next run.
        return mean(times)

    api = Api(kubeconfig)
    async with api.session:
        metadata = await api.put({"name": f"{name}-bare", "resourceVersion": "1"}, "")
        await call()
        for _ in range(30):
            say("plain", await mean_time(call))
            say("keyed", await mean_time(lambda: call(key=7)))
            say("floor", await mean_time(two_writes))


async def contend():
    """Three tasks take the lock for 10 ms at a time, for 10 s after SIGUSR1."""

    async def contender():
        turns = 0
        while (left := end - time.monotonic()) > 0:
            try:
                async with leader(name, backend=backend, acquire_timeout=left):
                    turns += 1
                    await asyncio.sleep(0.01)
            except TimeoutError:
                break
        say("turns", turns)

    go = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, go.set)
    await call(key="warm-up")
    say("ready")
    await go.wait()
    end = time.monotonic() + 10
    await asyncio.gather(contender(), contender(), contender())


async def memory():
    """Print the bytes that each of 6,000 calls adds. Every other call has a key of its own."""

    async def allocated_after(calls):
        for number in calls:
            await call(key=number if number % 2 else None)
        async with leader(name, backend=backend):  # The backend stays open, and deletes the keys.
            await asyncio.sleep(7)
        gc.collect()
        # Each open connection has a buffer of 256 KiB, and their number goes up and down.
        no_buffers = tracemalloc.Filter(False, "*/asyncio/sslproto.py")
        traces = tracemalloc.take_snapshot().filter_traces([no_buffers]).traces
        return sum(trace.size for trace in traces)

    tracemalloc.start()
    before = await allocated_after(range(1000))  # This fills every cache that has a limit.
    say("bytes", (await allocated_after(range(1000, 7000)) - before) / 6000)


asyncio.run(globals()[measure]())
