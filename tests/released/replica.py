"""A replica that either version can run: `python replica.py OPTIONS`.

OPTIONS are those of `Election`, as JSON, and

    relay      if true, a job counts up a cursor and saves it after each step
    schedules  {function name: options of `election.schedule`}. The further option `takes` says
               for how many seconds a run works, and `fails` that it then raises.
    shards     a count. That many shards run beside the election, each with a relay of its own.
    pod        its pod, for a `LeaderLabel`
    successor  whom it names when it resigns

SIGUSR1 makes it resign. It prints these events, which `tests.support.replicas` reads:

    start, tick, cleanup   a term of the election begins, goes on, and has cleaned up
    gained, dropped        the work on a shard begins, and has cleaned up; `detail` is the shard
    loaded, saved          `detail` is [shard, cursor], with the shard None for the election's relay
    raised                 a relay's load or save raised; `detail` is [shard, the error]
    began, finished        a try of a schedule; `detail` has `name`, `due` and `attempt`
    follows                a try that has `run.previous`; `detail` is [due, previous]

It uses only released names, and imports nothing from the tests.
"""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import nullcontext
from functools import partial

from aioleader import Election, LeadershipLost
from aioleader.labels import LeaderLabel
from aioleader.shards import Shards

CLEANUP = 0.2  # A successor that did not wait for the cleanup would start meanwhile.
ELECTION_ONLY = {"rank", "preempt_after", "labels"}


def note(kind, term, detail=None):
    now = time.monotonic()
    event = {"kind": kind, "time": now, "pid": os.getpid(), "token": term.token, "detail": detail}
    print(json.dumps(event | {"deadline": now + term.remaining}), flush=True)


async def work(term):
    note("start", term)
    try:
        while True:
            await asyncio.sleep(0.05)
            note("tick", term)
    finally:
        await asyncio.sleep(CLEANUP)
        note("cleanup", term)


async def own(shard, term):
    note("gained", term, shard)
    try:
        await asyncio.Event().wait()
    finally:
        try:
            await asyncio.sleep(CLEANUP)
        finally:
            note("dropped", term, shard)


async def count_up(shard, term):
    try:
        cursor = await term.load("cursor", default=0)
        note("loaded", term, [shard, cursor])
        while True:
            async with term.uninterrupted():
                cursor += 1
                await term.save("cursor", cursor)
                note("saved", term, [shard, cursor])
            await asyncio.sleep(0.5)
    except LeadershipLost:
        raise
    except Exception as error:
        note("raised", term, [shard, repr(error)])
        raise


def add_schedule(election, name, takes=0.05, fails=False, **options):
    async def function(run):
        slot = {"name": name, "due": run.due.timestamp(), "attempt": run.attempt}
        note("began", run.term, slot)
        if previous := getattr(run, "previous", None):
            note("follows", run.term, [slot["due"], previous.timestamp()])
        await asyncio.sleep(takes)
        if fails:
            raise ConnectionRefusedError
        note("finished", run.term, slot)

    function.__name__ = function.__qualname__ = name
    election.schedule(**options)(function)


async def resign_when_asked(election, successor):
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, asked.set)
    while await asked.wait():
        asked.clear()
        try:
            await election.resign(to=successor)
        except TimeoutError as error:
            logging.info("nobody accepted: %s", error)


async def main(relay=False, schedules=None, shards=0, pod=None, successor=None, **options):
    election = Election(**options, on_started_leading=work)
    parts = [election.run, partial(resign_when_asked, election, successor)]
    if relay:

        @election.job(on_error="restart")
        async def relay_of_the_election(term):
            await count_up(None, term)

    for name, rule in (schedules or {}).items():
        add_schedule(election, name, **rule)
    if shards:
        shared = {key: value for key, value in options.items() if key not in ELECTION_ONLY}
        member = Shards(count=shards, settle=0, **shared)
        member.job(own)
        member.job(count_up)
        parts.append(member.run)
    async with LeaderLabel(election, selector="app=web", pod=pod) if pod else nullcontext():
        await asyncio.gather(*(part() for part in parts))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    asyncio.run(main(**json.loads(sys.argv[1])))
