import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.election.conftest import candidate, diary, fake

__all__ = ["candidate", "diary", "fake", "start"]


@pytest.fixture
async def start(candidate, diary):
    """`await start("a", rank=1)` runs a candidate with one job, until the test ends."""

    async def start(identity, cleanup=0.0, **options):
        election = candidate(identity, **options)
        election.job(diary.job(identity, cleanup))
        await stack.enter_async_context(election.running())
        await asyncio.sleep(0.001)
        return election

    async with AsyncExitStack() as stack:
        yield start
