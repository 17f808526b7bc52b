"""A candidate with 16 KiB of state, and idle schedules: SCHEDULES KUBECONFIG NAME IDENTITY."""

import asyncio
import sys

from aioleader import Election
from aioleader.backends import KubernetesBackend
from benchmarks.programs.work import say, work

STATE = {f"partition-{number:03}": 10**8 + number for number in range(628)}  # 16,366 bytes stored.

schedules, kubeconfig, name, identity = sys.argv[1:]
election = Election(name, backend=KubernetesBackend(kubeconfig=kubeconfig), identity=identity)
election.on_new_leader(lambda holder: say("ready"))


@election.job
async def job(term):
    if identity == "leader":
        await term.save("offsets", STATE)
    elif await term.load("offsets") != STATE:
        raise RuntimeError("the state was not handed over")
    await work()


async def idle(run):
    pass


for number in range(int(schedules)):
    election.schedule("0 0 29 2 *", name=f"leap-day-{number}")(idle)

asyncio.run(election.run())
