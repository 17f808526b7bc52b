"""A replica whose jobs log what they do: `python -m tests.features.jobs_worker JSON`.

The JSON has the options of the election, and

    jobs    the names in `JOBS` of those to add
    orders  a file. While it says "hold", a run or a batch waits halfway, so that a test can act
            in mid-run however slow the machine is. Once it says "freeze", the relay freezes there.
"""

import asyncio
import contextvars
import json
import logging
import os
import signal
import sys
from pathlib import Path

from aioleader import Election, LeadershipLost
from tests.support.worker import TICK, note, work

PERIOD = 2
BATCH = 4
DECADE = 10 * 365 * 86400
HISTORY = ("paused", "running_since", "last_duration", "last_outcome", "last_failure", "failures")


def is_ordered(orders, order):
    try:
        return orders.read_text() == order
    except FileNotFoundError:
        return False


async def hold_if_ordered(orders, detail):
    if is_ordered(orders, "hold"):
        note("held", detail=detail)
    while is_ordered(orders, "hold"):
        await asyncio.sleep(TICK)


def add_billing(election, orders):
    @election.schedule(every=PERIOD, missed="all")
    async def billing(run):
        slot = {"due": run.due.timestamp(), "attempt": run.attempt}
        note("began", token=run.term.token, detail=slot)
        await hold_if_ordered(orders, slot)
        await asyncio.sleep(TICK)
        note("finished", token=run.term.token, detail=slot)


def add_flaky(election, orders):
    @election.job(on_error="restart")
    async def flaky(term):
        await asyncio.sleep(0.3)
        note("failed", token=term.token)
        raise ConnectionError("the queue is down")


def add_relay(election, orders):
    @election.job
    async def relay(term):
        cursor = await term.load("cursor", default=0)
        while True:
            async with term.uninterrupted():
                for item in range(cursor, cursor + BATCH):
                    note("sent", token=term.token, detail=item)
                    await asyncio.sleep(TICK)
                    if item == cursor + 1:
                        await hold_if_ordered(orders, item)
                cursor += BATCH
                if is_ordered(orders, "freeze"):
                    await freeze_while_saving(term, cursor)
                await term.save("cursor", cursor)
                note("saved", token=term.token, detail=cursor)


async def freeze_while_saving(term, cursor):
    """One save has been accepted when the process stops, and another is its first act after."""

    async def save(when):
        try:
            await term.save("cursor", cursor)
        except LeadershipLost:
            note("refused", detail=when)
        else:
            note("saved", token=term.token, detail=cursor)

    # With an empty context the task does not count as leader work, so the loss does not cancel it.
    accepted = asyncio.create_task(save("before"), context=contextvars.Context())
    await asyncio.sleep(0)
    note("froze", detail=cursor)
    signal.raise_signal(signal.SIGSTOP)
    await save("after")
    await asyncio.shield(accepted)


def add_operated(election, orders):
    """Schedules that run only when they are triggered, and one that is to be paused."""

    @election.schedule(every=DECADE)
    async def export(run):
        note("exporting", detail=run.triggered)
        try:
            await asyncio.sleep(DECADE)
        finally:
            note("export ended")

    @election.schedule(every=DECADE, timeout=0.5, retry_delay=0)
    async def hangs_once(run):
        note("hung" if run.attempt == 1 else "recovered")
        await asyncio.sleep(DECADE if run.attempt == 1 else 0)

    @election.schedule(every=0.2)
    async def sweep(run):
        note("swept")

    async def obey():
        """Each order is an action and a schedule, or "report"."""
        while True:
            await asyncio.sleep(TICK)
            if orders.exists():
                action, _, name = orders.read_text().partition(" ")
                orders.unlink()
                if name:
                    await getattr(election.schedules[name], action)()
                jobs = {name: election.report().jobs[name] for name in election.schedules}
                shown = {
                    name: {key: str(getattr(jobs[name], key)) for key in HISTORY} for name in jobs
                }
                note("obeyed", detail=shown)

    return obey


JOBS = {"billing": add_billing, "operated": add_operated, "flaky": add_flaky, "relay": add_relay}


def main(jobs, orders, **options):
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    # That work ticks through the whole term, which is how `Fleet` sees terms and their overlap.
    election = Election(**options, on_started_leading=lambda term: work(term, Path(os.devnull)))
    beside_it = [JOBS[name](election, Path(orders)) for name in jobs]

    async def run():
        tasks = [asyncio.create_task(each()) for each in beside_it if each]
        try:
            await election.run()
        finally:
            for task in tasks:
                task.cancel()

    asyncio.run(run())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
