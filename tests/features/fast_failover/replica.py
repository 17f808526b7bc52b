"""A process that campaigns with fast failover on the local backend. `fork` leaves it a child."""

import asyncio
import os
import sys
import time

from aioleader import Election


async def campaign(duration):
    async def work(term):
        print("leads", term.token, flush=True)
        await asyncio.Event().wait()

    await Election(
        "job",
        backend="local",
        fast_failover=True,
        lease_duration=duration,
        on_started_leading=work,
    ).run()


async def mark_this_process():
    async with Election("other", backend="local", fast_failover=True).running():
        pass


def fork():
    if child := os.fork():
        print("child", child, flush=True)
    return not child


if __name__ == "__main__":
    duration, habit = int(sys.argv[1]), sys.argv[2]
    if habit != "plain":
        asyncio.run(mark_this_process())
    if habit == "closes its descriptors":
        os.closerange(3, 1024)
    if habit == "forks an idle child" and fork():
        time.sleep(600)
    if habit == "forks a candidate" and not fork():
        time.sleep(600)
    asyncio.run(campaign(duration))
