"""Runs that all fall due at once, on the fake cluster: KIND COUNT TRIALS. Prints JSON.

KIND is "schedules" for so many schedules of one election, or "shards" for one schedule on so many
shards. Each sample is the CPU time for one run, with its two saves.
"""

import asyncio
import json
import sys
import time
from datetime import timedelta

from aioleader import Election
from aioleader.shards import Shards
from aioleader.testing import FakeCluster
from benchmarks.programs.work import say


async def main(kind, count, trials):
    fake, samples, options = FakeCluster(), [], {"lease_duration": 600}
    if kind == "shards":
        replica = Shards("many", count, backend=fake, **options)
    else:
        replica = Election("many", backend=fake, **options)

    async def run(*arguments):
        runs.put_nowait(None)

    runs = asyncio.Queue()
    for number in range(1 if kind == "shards" else count):
        replica.schedule(every=86400, name=f"s{number}")(run)

    async def until_all_wait():
        while any(each.state != "waiting" for each in replica.report().jobs.values()):
            await asyncio.sleep(0.2)

    async with replica.running():
        await until_all_wait()
        for _ in range(trials):
            began = time.process_time()
            fake.set_time(fake.now() + timedelta(days=1))
            for _ in range(count):
                await runs.get()
            await until_all_wait()
            samples.append((time.process_time() - began) / count)
    say(json.dumps(samples))


asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
