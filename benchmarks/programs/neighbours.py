"""Other Leases in the namespace: KUBECONFIG COUNT RATE [LABEL].

It creates COUNT Leases, and then writes RATE of them a second until it is killed.
"""

import asyncio
import sys
import time

from benchmarks.programs.bare import Api
from benchmarks.programs.work import say


async def main(kubeconfig, count, rate, label=None):
    count, rate = int(count), int(rate)
    api, labels = Api(kubeconfig), {label: "true"} if label else {}

    async def create(number):
        metadata = {"name": f"neighbour-{number}", "resourceVersion": "1", "labels": labels}
        return await api.put(metadata, "neighbour")

    async def renew(metadata, due):
        while True:
            await asyncio.sleep(due - time.monotonic())
            metadata, due = await api.put(metadata, "neighbour"), due + count / rate

    async with api.session:
        leases = await asyncio.gather(*map(create, range(count)))
        say("ready")
        if rate:
            now = time.monotonic()
            await asyncio.gather(*(renew(each, now + n / rate) for n, each in enumerate(leases)))


asyncio.run(main(*sys.argv[1:]))
