"""A service with one job, for real servers to run."""

import asyncio
import os

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, make_asgi_app, multiprocess

from aioleader import Election
from aioleader.fastapi import router
from aioleader.prometheus import instrument

# So long that the job moves in time only if the Lease is released.
election = Election("web", lease_duration=120, retry_period=2)
app = FastAPI(lifespan=election.lifespan)
app.include_router(router(election))

instrument(election)
all_workers = CollectorRegistry()
multiprocess.MultiProcessCollector(all_workers)
app.mount("/metrics", make_asgi_app(all_workers))


def say(event):
    os.write(1, f"{event} {os.getpid()}\n".encode())  # One write, as workers share the pipe.


@election.on_new_leader
def joined(holder):
    say(f"joined as {election.identity}")


@election.schedule("@yearly")
async def yearly(run):
    pass


@election.job
async def job(term):
    say("job began")
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.3)
        say("job ended")
