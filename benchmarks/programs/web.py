"""One replica of a FastAPI service with a leader-only route: KUBECONFIG NAME PORT LOOP."""

import sys
import time
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Request, Response

from aioleader import Election, Term
from aioleader.backends import KubernetesBackend
from aioleader.fastapi import ForwardToLeader, require_leader
from benchmarks.programs.work import say
from tests.support.ports import HOST

kubeconfig, name, port, loop = sys.argv[1:]
backend = KubernetesBackend(kubeconfig=kubeconfig)
election = Election(name, backend=backend, address=f"http://{HOST}:{port}")
election.on_new_leader(lambda holder: say("ready"))
app = FastAPI(lifespan=election.lifespan)
app.add_middleware(ForwardToLeader, election=election, paths=["/orders"])


@app.post("/orders")
async def order(size: int, request: Request, _: Annotated[Term, Depends(require_leader(election))]):
    await request.body()
    return Response(bytes(size))


@app.get("/cpu")
async def cpu():
    return time.process_time()


uvicorn.run(app, host=HOST, port=int(port), loop=loop, access_log=False, timeout_keep_alive=600)
