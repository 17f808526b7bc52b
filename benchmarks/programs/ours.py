"""One aioleader candidate: KUBECONFIG|POSTGRES_URL NAME IDENTITY."""

import asyncio
import sys
import time

from aioleader import Election
from aioleader.backends import KubernetesBackend
from benchmarks.programs.work import say, work

where, name, identity = sys.argv[1:]
backend = where if "://" in where else KubernetesBackend(kubeconfig=where)
election = Election(name, backend=backend, identity=identity)
election.on_new_leader(lambda holder: say("ready"))


@election.job
async def job(term):
    deadline = 0.0

    def note_deadline():
        nonlocal deadline
        if remaining := term.remaining:
            deadline = time.monotonic() + remaining

    try:
        await work(note_deadline)
    finally:
        say("late", time.monotonic() - deadline)


asyncio.run(election.run())
