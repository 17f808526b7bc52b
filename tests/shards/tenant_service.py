"""A service with a feed, a sync and a route for each tenant. The tenant "broken" always fails."""

import asyncio
import os
from typing import Annotated

from fastapi import Depends, FastAPI

from aioleader import Term
from aioleader.fastapi import ForwardToOwner, require_owner
from aioleader.shards import Shards

TENANTS, COUNT, URL = os.environ["TENANTS"].split(), int(os.environ["COUNT"]), os.environ["URL"]
shards = Shards("tenants", COUNT, keys=lambda: TENANTS, address=URL, lease_duration=9, settle=0)
app = FastAPI(lifespan=shards.lifespan)
app.add_middleware(ForwardToOwner, shards=shards, paths=["/tenants/{key}"])


@shards.job
async def feed(tenant, term):
    cursor = await term.load("cursor", default=0)
    while True:
        async with term.uninterrupted():
            if tenant == "broken":
                raise ConnectionError
            print("item", tenant, cursor := cursor + 1, term.token)
            await term.save("cursor", cursor)
        await asyncio.sleep(1)


@shards.schedule(every=4, missed="all")
async def sync(tenant, run):
    print("sync", tenant, int(run.due.timestamp()) // 4, run.term.token)


@app.post("/tenants/{tenant}/token")
async def token(term: Annotated[Term, Depends(require_owner(shards, "tenant"))]):
    return term.token
