"""The least that a handover can cost: KUBECONFIG NAME IDENTITY."""

import asyncio
import contextlib
import json
import signal
import sys

from benchmarks.programs.bare import Api
from benchmarks.programs.work import say, work


async def keep_warm(api, name):
    while True:
        await api.get(name)
        await asyncio.sleep(10)


async def main(kubeconfig, name, identity):
    api, stop = Api(kubeconfig), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    query = {"watch": "1", "resourceVersion": "0", "fieldSelector": f"metadata.name={name}"}
    async with api.session, api.session.get(api.url, params=query) as watch:
        warm = asyncio.create_task(keep_warm(api, name))
        async for line in watch.content:
            lease = json.loads(line)["object"]
            if not lease["spec"].get("holderIdentity"):
                break
            say("ready")
        metadata = await api.put(lease["metadata"], identity)
        job = asyncio.create_task(work())
        warm.cancel()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2):
                    await stop.wait()
            if stop.is_set():
                break
            metadata = await api.put(metadata, identity)
        job.cancel()
        await api.put(metadata, "")


asyncio.run(main(*sys.argv[1:]))
