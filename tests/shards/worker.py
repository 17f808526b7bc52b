"""A replica that writes down when it works on which shard: `python -m tests.shards.worker OPTIONS`.

OPTIONS is JSON: those of `Shards`, and `blocks`, for work that blocks the event loop for good.
"""

import asyncio
import json
import logging
import signal
import sys
import time

from aioleader.shards import Shards

CLEANUP = 0.2


def main(blocks=False, **options):
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    shards = Shards(**options)

    @shards.job
    async def work(shard, term):
        print("starts", shard, term.token, time.monotonic(), flush=True)
        try:
            if blocks:
                time.sleep(600)
            await asyncio.Event().wait()
        finally:
            try:
                await asyncio.sleep(CLEANUP)
                print("cleaned", shard, flush=True)
            finally:
                print("ends", shard, term.token, time.monotonic(), flush=True)

    asyncio.run(shards.run())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
