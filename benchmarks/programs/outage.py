"""A replica with an election and 64 shards: OPTIONS SETTLE, both as JSON.

It runs in a pod, as the argument of `python -c`, so it imports nothing from the benchmarks.
"""

import asyncio
import json
import logging
import sys
import time
from collections import defaultdict

from aioleader import Election
from aioleader.shards import Shards

STEP = 0.1

options, settle = map(json.loads, sys.argv[1:])
election = Election("billing", **options)
shards = Shards("tenants", 64, settle=settle, **options)
longest_gaps = defaultdict(float)


async def work(kind, number, term):
    last = time.monotonic()
    print("starts", kind, number, term.token, last)
    try:
        while True:
            await asyncio.sleep(STEP)
            term.check()
            now = time.monotonic()
            longest_gaps[kind], last = max(longest_gaps[kind], now - last), now
    finally:
        print("ends", kind, number, term.token, last)


@election.job
async def bill(term):
    await work("election", 0, term)


@shards.job
async def serve(shard, term):
    await work("shards", shard, term)


async def main():
    async with election.running(), shards.running():
        while not (election.report().holder and shards.report().is_member):
            await asyncio.sleep(STEP)
        print("ready")
        while True:
            await asyncio.sleep(1)
            while longest_gaps:
                print("gap", *longest_gaps.popitem())


logging.basicConfig(level=logging.INFO)
asyncio.run(main())
