"""One candidate of another Python elector: PACKAGE KUBECONFIG NAME IDENTITY."""

import asyncio
import json
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.programs.work import say, work


async def main(package, kubeconfig, name, identity):
    def module(path):
        return import_module(f"{package}.{path}")

    async def stopped():
        pass

    namespace = json.loads(Path(kubeconfig).read_text())["contexts"][0]["context"]["namespace"]
    await module("config").load_kube_config(kubeconfig)
    async with module("client").ApiClient() as client:
        lock = module("leaderelection.resourcelock.leaselock").LeaseLock
        config = module("leaderelection.electionconfig").Config(
            lock(name, namespace, identity, client), 15, 10, 2, work, stopped
        )
        say("ready")
        await module("leaderelection.leaderelection").LeaderElection(config).run()


asyncio.run(main(*sys.argv[1:]))
