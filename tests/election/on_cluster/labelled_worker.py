"""`tests.support.worker` in a pod with a `LeaderLabel`. Its SETTINGS also name that `pod`."""

import asyncio
import json
import logging
import os
import sys
from pathlib import Path

from aioleader import Election
from aioleader.labels import LeaderLabel
from tests.support.worker import note, work


async def main(orders, pod, **options):
    os.environ["POD_NAME"] = pod
    election = Election(**options, on_started_leading=lambda term: work(term, Path(orders)))
    async with LeaderLabel(election, selector="app=web"):
        note("joins")
        await election.run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    asyncio.run(main(**json.loads(sys.argv[1])))
