"""A service that forwards `/orders` to its leader, for real servers to run."""

import asyncio
import os

from fastapi import Depends, FastAPI, Request

from aioleader import Election
from aioleader.fastapi import ForwardToLeader, require_leader

# The Lease lasts so long that the leader changes in time only by a handover.
election = Election("orders", address=os.environ["ADDRESS"], lease_duration=120, retry_period=1)
app = FastAPI(lifespan=election.lifespan)
app.add_middleware(ForwardToLeader, election=election, paths=["/orders"])


@app.get("/orders", dependencies=[Depends(require_leader(election))])
async def orders():
    return os.getpid()


@app.get("/export")
async def export(request: Request):
    print("the export began", flush=True)
    while not await request.is_disconnected():
        await asyncio.sleep(0.1)
