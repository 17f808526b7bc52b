"""Many Leases held by one process: ours|floor KUBECONFIG COUNT SECONDS. Prints one JSON line.

With `ours`, a PostgreSQL URL may take the place of KUBECONFIG.
"""

import asyncio
import gc
import json
import sys
import time

import psutil


async def ours(kubeconfig, names, tally, tasks):
    from aioleader import Election
    from aioleader.backends import KubernetesBackend

    backend = kubeconfig if "://" in kubeconfig else KubernetesBackend(kubeconfig=kubeconfig)
    for name in names:
        election = Election(
            name,
            backend=backend,
            on_started_leading=lambda term: tally("began"),
            on_stopped_leading=lambda: tally("lost"),
        )
        tasks.append(asyncio.create_task(election.run()))


async def floor(kubeconfig, names, tally, tasks):
    from benchmarks.programs.bare import Api

    async def hold(name):
        metadata = await api.put({"name": name, "resourceVersion": "1"}, "floor")
        tally("began")
        while True:
            await asyncio.sleep(2)
            metadata = await api.put(metadata, "floor")

    api = Api(kubeconfig)
    tasks += [asyncio.create_task(hold(name)) for name in names]


async def main(kind, kubeconfig, count, seconds):
    counts, tasks, process = {"began": 0, "lost": 0}, [], psutil.Process()

    def tally(what):
        counts[what] += 1

    started = time.monotonic()
    await globals()[kind](kubeconfig, [f"many-{n}" for n in range(int(count))], tally, tasks)
    while counts["began"] < int(count):
        await asyncio.sleep(0.01)
    all_lead = time.monotonic() - started
    await asyncio.sleep(10)  # The Events of the start are not part of a renewal's cost.
    since, cpu, connections = time.time(), time.process_time(), 0
    for _ in range(int(seconds) // 5):
        await asyncio.sleep(5)
        connections = max(connections, len(process.net_connections("tcp")))
    window = {"since": since, "until": time.time(), "cpu": time.process_time() - cpu}
    gc.collect()
    rss = process.memory_info().rss
    result = {"all_lead": all_lead, "lost": counts["lost"], "connections": connections, "rss": rss}
    print(json.dumps(result | window), flush=True)
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
