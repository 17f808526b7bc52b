"""Replicas of one election in this process, each with connections of its own."""

import asyncio
import contextlib

import attrs

from aioleader import Election, LeadershipLost
from aioleader._core.record import Record, Spec
from aioleader.backends import PostgresBackend
from aioleader.backends._base import provider_of
from tests.support.waiting import eventually

SHORT = {"lease_duration": 3, "renew_deadline": 1.5, "retry_period": 0.3}
"""For tests in which a term has to run out. Load may end a term too, which they must allow."""
LONG = {"lease_duration": 60, "renew_deadline": 50, "retry_period": 0.3}
"""For tests in which a term has to last."""


class Replicas(contextlib.AsyncExitStack):
    """On exit, it fails if two replicas ever worked at once, or if a token did not rise."""

    def __init__(self, timings):
        super().__init__()
        self.tokens, self._timings = [], timings
        self._working, self._overlaps = {}, []

    async def __aexit__(self, *exc_info):
        await super().__aexit__(*exc_info)
        assert not self._overlaps
        assert self.tokens == sorted(set(self.tokens))

    async def join(self, identity, url):
        options = {"identity": identity, "backend": PostgresBackend(url), "exit_on": "never"}
        election = Election("work", **options, **self._timings)

        @election.job
        async def work(term):
            self._overlaps += [(other, identity) for other in self._working]
            self._working[identity] = term
            self.tokens.append(term.token)
            try:
                await asyncio.Event().wait()
            finally:
                del self._working[identity]

        return await self.enter_async_context(election.running())

    @property
    def nobody_works(self):
        return not self._working

    async def save(self, key, value):
        """Save a checkpoint in the present term, or if that ends first, in a later one."""
        while True:
            with contextlib.suppress(LeadershipLost):
                return await (await self.term()).save(key, value)
            await asyncio.sleep(0.02)

    async def term(self, *, above=0):
        """Wait until some replica works with a token that is higher than `above`."""
        terms = self._working.values()
        return await eventually(lambda: next((t for t in terms if t.token > above), None), 60)


async def error_of(election, phrase):
    """Wait until the election's report has an error with `phrase` in it, and return that."""
    return await eventually(lambda: phrase in str(error := election.report().error) and error)


def open_store(url):
    return provider_of(PostgresBackend(url)).open(None)


async def write(store, holder="a", base=None, *, name="work", duration=15, timeout=30):
    record = attrs.evolve(base or Record(), spec=Spec(holder, duration))
    return await store.write(name, record, timeout=timeout)
