"""One candidate of grelmicro's elector on PostgreSQL, at its default timings: URL NAME IDENTITY."""

import asyncio
import signal
import sys

from grelmicro.coordination.leaderelection import LeaderElection
from grelmicro.coordination.postgres import PostgresLeaderElectionAdapter
from grelmicro.providers.postgres import PostgresProvider

from benchmarks.programs.work import say, work


async def main(url, name, identity):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with (
        PostgresProvider(url) as provider,
        PostgresLeaderElectionAdapter(provider=provider) as backend,
    ):
        election = LeaderElection(name, backend=backend, worker=identity)
        campaign = asyncio.create_task(election())
        job = asyncio.create_task(election.lead(work))
        say("ready")
        await stop.wait()
        for task in (job, campaign):  # It releases when its task is cancelled.
            task.cancel()
            await asyncio.wait([task])


asyncio.run(main(*sys.argv[1:]))
