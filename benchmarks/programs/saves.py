"""Saves beside bare writes, and then a schedule: KUBECONFIG NAME BARE_NAME TRIALS. Prints JSON."""

import asyncio
import json
import sys
import time

from aioleader import Election
from aioleader.backends import KubernetesBackend
from benchmarks.programs.bare import Api
from benchmarks.programs.work import say


async def timed(write, times):
    await asyncio.sleep(0.03)  # So that neither kind pays for what the other left to do.
    began = time.perf_counter()
    result = await write
    times.append(time.perf_counter() - began)
    return result


async def time_writes(term, api, bare_name, count):
    saves, bare = [], []
    metadata = (await api.get(bare_name))["metadata"]
    for number in range(count):
        await timed(term.save("cursor", number), saves)
        metadata = await timed(api.put(metadata, "bare"), bare)
    return {"save": saves, "bare write": bare}


async def time_slots(election, count):
    delays = asyncio.Queue()

    @election.schedule(every=1)
    async def note_delay(run):
        delays.put_nowait(time.time() - run.due.timestamp())

    return {"slot": [await delays.get() for _ in range(count)]}


async def main(kubeconfig, name, bare_name, trials):
    election, api = (
        Election(name, backend=KubernetesBackend(kubeconfig=kubeconfig)),
        Api(kubeconfig),
    )
    async with api.session, election.running(), election.lead() as term:
        samples = await time_writes(term, api, bare_name, 20 * int(trials))
        samples |= await time_slots(election, 2 * int(trials))
    say(json.dumps(samples))


asyncio.run(main(*sys.argv[1:]))
