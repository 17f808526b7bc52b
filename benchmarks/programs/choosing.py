"""One aioleader candidate that resigns on SIGUSR1: KUBECONFIG NAME IDENTITY OPTIONS.

OPTIONS is JSON: those of `Election`, the `successor` to name, and `labelled` for a `LeaderLabel`
on the pod IDENTITY. A candidate with `preempt_after` gets an `eligible` check too. One that is
`operated` has a paused schedule, and triggers it on SIGUSR2.
"""

import asyncio
import json
import signal
import sys
import time
from contextlib import nullcontext

from aioleader import Election
from aioleader.backends import KubernetesBackend
from aioleader.labels import LeaderLabel
from benchmarks.programs.work import say, work


async def always():
    return True


async def job(term):
    try:
        await work()
    finally:
        say("ends", time.monotonic())


def add_paused_schedule(election):
    @election.schedule("0 0 29 2 *")
    async def leap_day(run):
        say("runs", time.monotonic())

    async def trigger():
        say("triggers", time.monotonic())
        await election.schedules["leap_day"].trigger()

    tasks = []
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGUSR2, lambda: tasks.append(asyncio.create_task(trigger()))
    )
    return election.schedules["leap_day"].pause()


async def main(
    kubeconfig, name, identity, successor=None, labelled=False, operated=False, **options
):
    if "preempt_after" in options:
        options["eligible"] = always
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    election = Election(name, backend=backend, identity=identity, on_started_leading=job, **options)
    election.on_new_leader(lambda holder: say("ready"))
    label = LeaderLabel(election, selector="app=web", pod=identity) if labelled else nullcontext()
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, asked.set)
    async with election.running(), label:
        if operated:
            await add_paused_schedule(election)
        while await asked.wait():
            asked.clear()
            await election.resign(to=successor)


asyncio.run(main(*sys.argv[1:4], **json.loads(sys.argv[4])))
