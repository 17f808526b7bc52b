"""One replica with an idle job for each shard. Its argument is JSON: the options of `Shards`, the
`kubeconfig` or local `file`, and `elections` to run an election for each shard instead."""

import asyncio
import json
import sys
import time
from functools import partial

from aioleader import Election
from aioleader.backends import KubernetesBackend, LocalBackend
from aioleader.shards import Shards
from benchmarks.programs.work import say

QUIET = 0.3
notes = []


async def work(shard, term):
    notes.append(("starts", shard, term.token, time.monotonic()))
    try:
        await asyncio.Event().wait()
    finally:
        notes.append(("ends", shard, term.token, time.monotonic()))


def print_notes():
    say("\n".join(" ".join(map(str, note)) for note in notes))
    notes.clear()


async def print_when_quiet():
    """Printing during a move, and reading that, would take CPU from it."""
    while True:
        await asyncio.sleep(QUIET)
        if notes and time.monotonic() > notes[-1][-1] + QUIET:
            print_notes()


async def main(name, count, settle, kubeconfig=None, file=None, elections=False, **options):
    backend = LocalBackend(file) if file else KubernetesBackend(kubeconfig=kubeconfig, events=False)
    if elections:
        parts = [Election(f"{name}-{n}", backend=backend, **options) for n in range(count)]
        for shard, election in enumerate(parts):
            election.job(partial(work, shard))
    else:
        parts = [Shards(name, count, backend=backend, settle=settle, **options)]
        parts[0].job(work)
    tasks = [asyncio.create_task(each) for each in (print_when_quiet(), *(p.run() for p in parts))]
    while not all(each.report().holder if elections else each.report().is_member for each in parts):
        await asyncio.sleep(0.1)
    say("ready")
    await asyncio.wait(tasks)


try:
    asyncio.run(main(**json.loads(sys.argv[1])))
finally:
    print_notes()
