"""Many elections on one backend: KUBECONFIG COUNT. Prints a JSON line each second until SIGTERM."""

import asyncio
import json
import logging
import sys

import psutil

from aioleader import Election
from aioleader.backends import KubernetesBackend


async def main(kubeconfig, count):
    logging.basicConfig(level=logging.WARNING)
    backend, process = KubernetesBackend(kubeconfig=kubeconfig), psutil.Process()
    terms = []
    elections = [
        Election(f"loaded-{n}", backend=backend, on_started_leading=terms.append)
        for n in range(int(count))
    ]

    async def report():
        while True:
            await asyncio.sleep(1)
            valid = [term.token for term in terms if term.valid]
            counts = {"lost": len(terms) - len(valid), "files": process.num_fds()}
            print(json.dumps({"terms": valid, **counts}), flush=True)

    reporter = asyncio.create_task(report())
    await asyncio.gather(*(election.run() for election in elections))
    reporter.cancel()


asyncio.run(main(*sys.argv[1:]))
