"""One replica of a FastAPI service that routes by key: KUBECONFIG NAME PORT COUNT."""

import asyncio
import sys
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI

from aioleader import Term
from aioleader.backends import KubernetesBackend
from aioleader.fastapi import ForwardToOwner, require_owner, router
from aioleader.shards import Shards
from benchmarks.programs.work import say
from tests.support.ports import HOST

kubeconfig, name, port, count = sys.argv[1:]
backend = KubernetesBackend(kubeconfig=kubeconfig)
shards = Shards(name, int(count), backend=backend, address=f"http://{HOST}:{port}")
app = FastAPI(lifespan=shards.lifespan)
app.include_router(router(shards))
app.add_middleware(ForwardToOwner, shards=shards, paths=["/tenants/{key}"])


@app.post("/tenants/{tenant}/sync/{number}")
async def sync(number: int, _: Annotated[Term, Depends(require_owner(shards, "tenant"))]):
    say("ran", number)
    await asyncio.sleep(0.005)


uvicorn.run(app, host=HOST, port=int(port), access_log=False, timeout_keep_alive=600)
