"""One aioleader candidate with fast failover: BACKEND FILE NAME IDENTITY.

FILE is the kubeconfig, or for the BACKEND "local" the database.
"""

import asyncio
import sys

from aioleader import Election
from aioleader.backends import KubernetesBackend, LocalBackend
from benchmarks.programs.work import say, work

kind, file, name, identity = sys.argv[1:]
backend = LocalBackend(file) if kind == "local" else KubernetesBackend(kubeconfig=file)
election = Election(name, backend=backend, identity=identity, fast_failover=True)
election.on_new_leader(lambda holder: say("ready"))


@election.job
async def job(term):
    await work()


asyncio.run(election.run())
