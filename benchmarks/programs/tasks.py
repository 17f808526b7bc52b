"""The CPU time to start something and await it: `tasks.py KUBECONFIG LEASE TRIALS`.

It is timed with no election, beside an election, and inside a term, in turns.
"""

import asyncio
import gc
import json
import sys
import time
from collections import defaultdict

import uvloop

from aioleader import Election
from aioleader.backends import KubernetesBackend


async def nothing():
    pass


async def one_by_one(count=2000):
    for _ in range(count):
        await asyncio.create_task(nothing())
    return count


async def all_at_once(count=20_000):
    await asyncio.gather(*(nothing() for _ in range(count)))
    return count


async def thread_calls(count=300):
    for _ in range(count):
        await asyncio.to_thread(int)
    return count


async def measure(loop, kubeconfig, lease, trials, samples):
    async def time_each(where):
        for case in (one_by_one, all_at_once, thread_calls):
            await asyncio.sleep(0)
            gc.collect()  # So that no case pays for freeing the tasks of the one before.
            began = time.process_time()
            count = await case()
            samples[f"{case.__name__}/{loop}/{where}"].append((time.process_time() - began) / count)

    election = Election(lease, backend=KubernetesBackend(kubeconfig=kubeconfig, events=False))
    async with election.running():  # So that the client's objects are there for all three.
        await election.leading.wait()
    for _ in range(trials):
        await time_each("no election")
        async with election.running():
            await election.leading.wait()
            await asyncio.sleep(0.1)
            await time_each("outside")
            async with election.lead():
                await time_each("inside")


def main(kubeconfig, lease, trials):
    samples = defaultdict(list)
    for loop, run in (("asyncio", asyncio.run), ("uvloop", uvloop.run)):
        run(measure(loop, kubeconfig, lease, int(trials), samples))
    print(json.dumps(samples), flush=True)


main(*sys.argv[1:])
