"""A term of an elector that knows nothing of checkpoints and schedules, between two of ours."""

import asyncio

from aioleader import Election
from tests.support.probes import leads
from tests.support.replicas import AMPLE, LEASE
from tests.support.waiting import eventually

VALUE = {"offset": 2**53 + 1, "file": 'Zoë\'s "<a&b>"\n', "padding": "x" * 15_000}


async def check_state_and_records_survive(interlude, **options):
    """`interlude()` blocks while the other elector takes the Lease, renews it and releases it."""
    runs = []

    def replica():
        election = Election(LEASE, **AMPLE, **options)

        @election.schedule(every=1, missed="all")
        async def billing(run):
            runs.append((run.due.timestamp(), run.attempt))

        return election

    async with replica().running() as election:
        await (await leads(election)).save("cursor", VALUE)
        await eventually(lambda: runs)

    # Slots pass meanwhile. A schedule that had lost its record would start from now, without them.
    await asyncio.gather(asyncio.to_thread(interlude), asyncio.sleep(2))

    before = len(runs)
    async with replica().running() as election:
        assert await (await leads(election)).load("cursor") == VALUE
        await eventually(lambda: len(runs) >= before + 2)
    assert runs == [(runs[0][0] + number, 1) for number in range(len(runs))]
