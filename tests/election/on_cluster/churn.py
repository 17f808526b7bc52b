"""Go through 200 terms, and print what the process holds before and after them, as JSON."""

import asyncio
import functools
import gc
import json
import sys
import threading

import psutil

from aioleader import Election, leader
from aioleader._kube.pool import ConnectionPool
from aioleader.backends import KubernetesBackend
from tests.support.replicas import LEASE, timings

WARM_UP, TERMS = 40, 200
TIMING = timings(90, 60, 10)


def empty_bounded_caches():
    """A cache that is still filling looks like a leak. aiohttp's keeps the last 128 URLs, and each
    watch has a new one. A cache with no bound is left alone, so its growth counts."""
    cached_function = type(functools.cache(print))
    for each in gc.get_objects():
        if type(each) is cached_function and each.cache_info().maxsize is not None:
            each.cache_clear()
    (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()


def close_idle_connections():
    """When replies are late, requests overlap, and the pool keeps their connections for reuse.
    That is a bounded cache too, whose bound has tests of its own."""
    for each in gc.get_objects():
        while type(each) is ConnectionPool and each._idle:
            each._close_oldest()


async def holdings():
    await asyncio.sleep(0.3)  # Lets the last replies arrive.
    close_idle_connections()
    await asyncio.sleep(0.3)  # Lets connections finish closing.
    empty_bounded_caches()
    gc.collect()
    gc.collect()  # Free-threaded Python frees the tables of collected dicts only at the next pass.
    return {
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "files": psutil.Process().num_fds(),
        "blocks": sys.getallocatedblocks(),
    }


async def measure(next_term):
    samples, tokens = [], set()
    for terms in (WARM_UP, TERMS):
        tokens.clear()
        for _ in range(terms):
            tokens.add(await next_term())
        count = len(tokens)
        tokens.clear()
        samples.append({"terms": count, **await holdings()})
    print(json.dumps(samples))


async def resigning():
    """Two elections that stay open, and pass the Lease to and fro."""
    turns = asyncio.Queue()
    pair = [Election(LEASE, backend=KubernetesBackend(), **TIMING) for _ in range(2)]
    for election in pair:
        election.on_started_leading(lambda term, election=election: turns.put_nowait(election))
        election.job(lambda term: asyncio.Event().wait())

    async def next_term():
        election = await turns.get()
        token = election.term.token
        await election.resign()
        return token

    async with pair[0].running(), pair[1].running():
        await measure(next_term)


async def reopening():
    """One `leader()` after another, each of which opens and closes the backend."""
    backend = KubernetesBackend(events=False)

    async def next_term():
        async with leader(LEASE, backend=backend, **TIMING) as term:
            return term.token

    await measure(next_term)


if __name__ == "__main__":
    asyncio.run({"resigning": resigning, "reopening": reopening}[sys.argv[1]]())
