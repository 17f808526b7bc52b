"""A replica that writes down what its work does: `python -m tests.support.worker SETTINGS`.

SETTINGS is JSON: the options of the election, and

    orders  a file; the work does the mishaps named in it, once it exists
    scoped  true for one term under `leader()`, else it is an `Election` that rejoins
    forks   how many workers to fork once the `Election` is made
"""

import asyncio
import ctypes
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

from aioleader import Election, LeadershipLost, leader

TICK = 0.05
CLEANUP = 0.2


def note(kind, at=None, **facts):
    event = {"kind": kind, "time": at or time.monotonic(), "pid": os.getpid(), **facts}
    os.write(1, json.dumps(event).encode() + b"\n")


async def act(kind, term):
    """Stand for a side effect. The clock is read first, so a freeze cannot make it look late."""
    now, remaining = time.monotonic(), term.remaining
    try:
        term.check()
    except LeadershipLost:
        await asyncio.Event().wait()  # Tests see that the cancellation comes by itself.
    note(kind, now, token=term.token, deadline=now + remaining)


def fail(orders):
    orders.unlink()
    raise RuntimeError("the work broke")


def block(orders):
    while orders.exists():
        time.sleep(TICK)


def hold_gil(orders):
    ctypes.PyDLL(None).sleep(600)


def fork(orders):
    orders.unlink()
    if not (child := os.fork()):
        # The interpreter's whole shutdown. sys.exit would first unwind the parent's event loop.
        ctypes.pythonapi.Py_Exit(0)
    note("child ended", detail=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


MISHAPS = {mishap.__name__: mishap for mishap in (fail, block, hold_gil, fork)}


async def work(term, orders):
    await act("start", term)
    try:
        while True:
            await asyncio.sleep(TICK)
            for mishap in orders.read_text().split() if orders.exists() else ():
                note(mishap, token=term.token)
                MISHAPS[mishap](orders)
            await act("tick", term)
    except asyncio.CancelledError:
        note("cancel", token=term.token)
        raise
    finally:
        await asyncio.sleep(CLEANUP)
        note("cleanup", token=term.token)


async def lead_once(orders, options):
    try:
        async with leader(**options) as term:
            await work(term, orders)
    except LeadershipLost as lost:
        note("lost", token=term.token, detail=lost.reason)


def serve(orders, forks, options):
    election = Election(**options, on_started_leading=lambda term: work(term, orders))
    logging.info("made as %s", election.identity)  # No worker may inherit it.
    # A handler runs before any task does.
    signal.signal(signal.SIGCONT, lambda *_: note("woke", detail=election.is_leader))
    for _ in range(forks):
        if not os.fork():
            break
    asyncio.run(election.run())


def main(orders, scoped=False, forks=0, **options):
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    if scoped:
        asyncio.run(lead_once(Path(orders), options))
    else:
        serve(Path(orders), forks, options)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
