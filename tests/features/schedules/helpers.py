"""What the tests of schedules share. They run on the fake cluster, from midnight in UTC."""

import asyncio
from datetime import UTC, datetime

import pytest

START = datetime(2027, 1, 1, tzinfo=UTC)
DAY = 86400


@pytest.fixture(autouse=True)
def midnight(fake):
    fake.set_time(START)


class Runs(list):
    """Each try, as (replica, the slot in seconds from the start, attempt)."""

    def __init__(self):
        super().__init__()
        self.times, self.previous = [], []

    def note(self, identity, run):
        self.append((identity, seconds(run.due), run.attempt))
        self.previous.append(seconds(run.previous))


@pytest.fixture
def runs():
    return Runs()


@pytest.fixture
def replica(candidate, runs):
    def make(identity, *cron, takes=0, fails=lambda run: False, election=(), **options):
        made = candidate(identity, **dict(election))

        @made.schedule(*cron, **({} if cron else {"every": 100}) | options)
        async def bill(run):
            runs.note(identity, run)
            runs.times.append(round(asyncio.get_running_loop().time(), 2))
            await asyncio.sleep(takes)
            if fails(run):
                raise KeyError

        return made

    return make


def always(run):
    return True


def seconds(moment):
    return moment and (moment - START).total_seconds()


async def until(seconds):
    await asyncio.sleep(seconds - asyncio.get_running_loop().time())
