"""The CPU time of calls with large inputs: KUBECONFIG NAME SIZES TRIALS. Prints JSON.

SIZES is JSON, with the numbers of `saves` to make at once, and of `keys` to report on.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

from aioleader import ConfigurationError, Election
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from aioleader.testing import FakeCluster
from benchmarks.programs.work import say

REPORTS = 1000
samples = defaultdict(list)


@contextmanager
def timed(name, calls=1):
    began = time.process_time()
    yield
    samples[name].append((time.process_time() - began) / calls)


@contextmanager
def timed_refusal(name):
    with timed(name):
        try:
            yield
        except ConfigurationError:
            return
    raise AssertionError(f"{name} was accepted")


async def time_saves(election, counts):
    await election.leading.wait()
    term = election.term
    with timed_refusal("huge integers"):
        await term.save("integers", [10**4000] * 15_000)
    for count in counts:
        saves = (term.save(f"key-{n % 500}", n) for n in range(count))
        with timed(f"saves/{count}", count):
            errors = await asyncio.gather(*saves, return_exceptions=True)
    samples["failed saves"].append(sum(map(bool, errors)))
    samples["terms lost"].append(int(not term.valid))


async def time_reports(count, trials):
    async def keys():
        return [f"key-{n}" for n in range(count)]

    async def idle(key, term):
        await asyncio.Event().wait()

    shards = Shards("many", 16, keys=keys, backend=FakeCluster(), settle=0)
    shards.job(idle)
    async with shards.running():
        while shards.report().keys_owned < count:
            await asyncio.sleep(0.2)
        for _ in range(trials):
            with timed(f"report/{count}", REPORTS):
                for _ in range(REPORTS):
                    shards.report()
            await asyncio.sleep(0.01)


async def main(kubeconfig, name, sizes, trials):
    election = Election(name, backend=KubernetesBackend(kubeconfig=kubeconfig))
    async with election.running():
        for _ in range(trials):
            await time_saves(election, sizes["saves"])
            with timed_refusal("huge address"):
                Election(name, address="http://host/" + "a" * 2**20)
    for count in sizes["keys"]:
        await time_reports(count, trials)
    say(json.dumps(samples))


asyncio.run(main(*sys.argv[1:3], *map(json.loads, sys.argv[3:])))
