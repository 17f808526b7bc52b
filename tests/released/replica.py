"""A replica that either version can run: `python replica.py OPTIONS`.

OPTIONS are those of `Election`, as JSON, and

    pod        its pod, for a `LeaderLabel`
    successor  whom it names when it resigns, which only today's version can

SIGUSR1 makes it resign. It prints the events that `tests.faults.replicas` reads. It uses only
released names, and imports nothing from the tests.
"""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import nullcontext

from aioleader import Election
from aioleader.labels import LeaderLabel


def note(kind, term):
    now = time.monotonic()
    event = {"kind": kind, "time": now, "pid": os.getpid(), "token": term.token}
    print(json.dumps(event | {"deadline": now + term.remaining}), flush=True)


async def work(term):
    note("start", term)
    try:
        while True:
            await asyncio.sleep(0.05)
            note("tick", term)
    finally:
        await asyncio.sleep(0.2)  # A successor that did not wait for this would start meanwhile.
        note("cleanup", term)


async def resign(election, successor):
    try:
        await (election.resign(to=successor) if successor else election.resign())
    except TimeoutError as error:
        logging.info("nobody accepted: %s", error)


async def serve(election, successor):
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, asked.set)
    running = asyncio.create_task(election.run())
    running.add_done_callback(lambda _: asked.set())
    while await asked.wait() and not running.done():
        asked.clear()
        await resign(election, successor)
    await running


async def main(pod=None, successor=None, **options):
    election = Election(**options, on_started_leading=work)
    async with LeaderLabel(election, selector="app=web", pod=pod) if pod else nullcontext():
        await serve(election, successor)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    asyncio.run(main(**json.loads(sys.argv[1])))
