"""A service as the manual teaches it: schedules and a relay on the leader, and sharded workers.

Each step of the work is printed as a line of JSON, from which test_service.py judges it.
"""

import asyncio
import json
import logging
import time
from contextlib import asynccontextmanager

from fastapi import FastAPI, Response

from aioleader import Election
from aioleader.fastapi import router
from aioleader.shards import Shards

logging.basicConfig(level=logging.INFO)
election = Election("billing", fast_failover=True, exit_on="overrun")
shards = Shards("tenants", 12, fast_failover=True, exit_on="overrun")


@asynccontextmanager
async def lifespan(app):
    async with election.running(), shards.running():
        yield


app = FastAPI(lifespan=lifespan)
app.include_router(router(election))
app.include_router(router(shards), prefix="/shards")


@app.get("/healthz")
async def healthz():
    healthy = election.report().healthy and shards.report().healthy
    return Response(status_code=200 if healthy else 503)


def note(work, step, term, at):
    fields = {"work": work, "step": step, "token": term.token, "at": at, "time": time.monotonic()}
    print(json.dumps(fields), flush=True)


@election.schedule("30 3 * * *", tz="Europe/Berlin")
async def invoice(run):
    note("invoice", "done", run.term, run.due.timestamp())


@election.schedule("*/2 * * * * *", tz="Europe/Berlin", missed="all")
async def sweep(run):
    note("sweep", "begun", run.term, run.due.timestamp())
    await asyncio.sleep(1)
    note("sweep", "done", run.term, run.due.timestamp())


async def work_in_batches(work, term):
    offset = await term.load("offset", default=0)
    while True:
        async with term.uninterrupted():
            note(work, "begun", term, offset)
            await asyncio.sleep(0.5)
            await term.save("offset", offset + 1)
            note(work, "done", term, offset)
            offset += 1


@election.job(on_error="restart")
async def relay(term):
    await work_in_batches("relay", term)


@shards.job
async def serve(shard, term):
    await work_in_batches(f"shard {shard}", term)
