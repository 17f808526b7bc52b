"""Replicas that share some shards on a fake cluster, at the default 15/10/2 s."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import attrs

from aioleader import Term
from aioleader.shards import Shards
from tests.support.fake_lease import FakeLease

NAME = "work"
TABLE = f"{NAME}.shards"


def now():
    return asyncio.get_running_loop().time()


async def forever(*_):
    await asyncio.Event().wait()


@attrs.define
class Ownership:
    """One run of the job, for one shard."""

    who: str
    count: int
    shard: int
    term: Term
    began: float
    ended: float | None = None


class Team:
    """Leaving an `async with` on it stops all replicas."""

    def __init__(self, fake):
        self.fake = fake
        self.ownerships, self.violations, self.running = [], [], {}
        self._last = {}  # By count and shard.
        self._busy = Counter()  # By count.

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*map(self.stop, list(self.running)))

    def make(self, who, count=4, work=forever, **options):
        """`work(shard, term)` is the body of a job whose ownerships are noted. `None` gives no
        job."""
        shards = Shards(NAME, count, backend=self.fake, identity=who, **({"settle": 0} | options))

        async def job(shard, term):
            ownership = self._begin(Ownership(who, count, shard, term, now()))
            try:
                await work(shard, term)
            finally:
                ownership.ended = now()
                self._busy[count] -= 1

        if work:
            shards.job(job)
        return shards

    def _begin(self, ownership):
        last = self._last.get((ownership.count, ownership.shard))
        if last and last.ended is None:
            self.violations.append(("two owners", last, ownership))
        if last and last.term is not ownership.term and last.term.token >= ownership.term.token:
            self.violations.append(("the token did not rise", last, ownership))
        self._busy[ownership.count] += 1
        if len(+self._busy) > 1:
            self.violations.append(("two counts", ownership))
        self._last[ownership.count, ownership.shard] = ownership
        self.ownerships.append(ownership)
        return ownership

    async def enter(self, shards):
        stack = self.running[shards] = AsyncExitStack()
        return await stack.enter_async_context(shards.running())

    async def join(self, *args, **options):
        """Start a replica, and give it 0.25 s: enough for every step that does not wait for a
        timer."""
        shards = await self.enter(self.make(*args, **options))
        await asyncio.sleep(0.25)
        return shards

    def stop(self, shards):
        """Begin a graceful stop. The result can be awaited."""
        return asyncio.create_task(self.running.pop(shards).aclose())

    @property
    def split(self):
        """How many shards each replica's work is running on."""
        return Counter(each.who for each in self._last.values() if each.ended is None)

    def of(self, shard):
        return [each for each in self.ownerships if each.shard == shard]

    def since(self, moment):
        return [each for each in self.ownerships if each.began >= moment]

    def lease(self, name):
        """The stored Lease, for outside edits."""
        return FakeLease(self.fake, name)

    def edit(self, name, **changes):
        lease = self.lease(name)
        lease.write(attrs.evolve(lease.record, **changes))
