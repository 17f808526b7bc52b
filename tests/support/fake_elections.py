"""Fixtures for elections on a `FakeCluster`."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import pytest

from aioleader import Election
from aioleader._runtime import clock
from aioleader.testing import FakeCluster


@pytest.fixture
def fake():
    """Its clock starts at a fixed time, so that no test depends on when the next slot falls."""
    cluster = FakeCluster()
    cluster.set_time(datetime(2027, 1, 1, 0, 0, 10, tzinfo=UTC))
    return cluster


@pytest.fixture
def candidate(fake):
    """`candidate("a")` makes an election for the Lease "work", at the default 15/10/2 s."""
    return lambda identity, **options: Election("work", backend=fake, identity=identity, **options)


@pytest.fixture
def suspend(monkeypatch):
    """`suspend(20)` moves the clock of terms on, and not the loop's."""

    def jump(seconds):
        suspended = clock._time_suspended() + seconds
        monkeypatch.setattr(clock, "_time_suspended", lambda: suspended)

    return jump


class Diary(list):
    """What happened, with the virtual time of each entry in `at`."""

    def __init__(self):
        super().__init__()
        self.at = {}

    def __call__(self, entry):
        self.append(entry)
        self.at[entry] = pytest.approx(asyncio.get_running_loop().time(), abs=0.01)

    def job(self, name, cleanup=0.0):
        async def job(term):
            self(f"{name} starts")
            try:
                await asyncio.Event().wait()
            finally:
                self(f"{name} is cancelled")
                await asyncio.sleep(cleanup)
                self(f"{name} ends")

        return job


@pytest.fixture
def diary():
    return Diary()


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
