"""What tests ask of an election that runs in their own loop."""

import asyncio

import psutil

from tests.support.waiting import eventually


async def leads(election):
    """Wait for a term, and return it."""
    return await eventually(lambda: election.term)


async def follows(election, holder):
    await eventually(lambda: election.report().holder == holder)


async def renews(term, count=1):
    """Wait until the deadline has moved `count` times. Fail if the term ends first."""
    now = asyncio.get_running_loop().time

    def deadline():
        term.check()
        return term.remaining + now()

    for _ in range(count):
        # Renewals are further apart than this, and two readings of one deadline are closer.
        beyond = deadline() + 0.01
        await eventually(lambda beyond=beyond: now() + term.remaining > beyond or not term.valid)
    term.check()


def sockets_to(port):
    """How many sockets this process holds towards `port`."""
    connections = psutil.Process().net_connections()
    return sum(bool(each.raddr) and each.raddr.port == port for each in connections)


def logged(caplog, text):
    return [record for record in caplog.records if text in record.getMessage()]
