"""A candidate for "job" that saves without pause, and says when its checkpoint "once" is gone."""

import asyncio
import itertools
import sys

from aioleader import Election

election = Election("job", identity=sys.argv[1])
election.on_new_leader(lambda holder: print("leader", holder, flush=True))


@election.job
async def relay(term):
    await term.save("once", "secret")
    print("saving", flush=True)
    for count in itertools.count():
        await term.save("count", count)
        if await term.load("once") is None:
            break
    await term.save("count", -1)  # A write of its own, which must not bring "once" back.
    print("gone", flush=True)
    while True:
        await term.save("count", count := count + 1)


asyncio.run(election.run())
