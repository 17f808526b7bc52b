"""A released replica beside a keyed lock. It has no `key=`, so it names the key's Lease itself."""

from itertools import pairwise

import pytest

from aioleader._core.lock_names import lock_lease_name
from tests.released.fleet import RELEASED, TODAY

PROGRAM = """
import asyncio, time
from aioleader import leader

async def main():
    for _ in range(3):
        async with leader({arguments}, lease_duration=4) as term:
            began = time.monotonic()
            await asyncio.sleep(0.05)
            print(began, time.monotonic(), term.token, flush=True)
        await asyncio.sleep(0.05)

asyncio.run(main())
"""
ARGUMENTS = {TODAY: "'export', key=7", RELEASED: repr(lock_lease_name("export", "7"))}


@pytest.mark.parametrize("order", [(TODAY, RELEASED, TODAY), (RELEASED, TODAY, RELEASED)])
def test_terms_come_one_at_a_time_with_rising_tokens_though_the_lease_is_deleted(fleet, order):
    terms = []
    for _ in range(2):
        programs = [
            fleet.python(each, "-c", PROGRAM.format(arguments=ARGUMENTS[each])) for each in order
        ]
        for program in programs:
            assert program.wait(90) == 0, program.describe()
            terms += [
                [float(word) for word in line.split()] for line in program.stdout.splitlines()
            ]
    terms.sort()
    assert len(terms) == 18
    for (_, ended, token), (began, _, next_token) in pairwise(terms):
        assert ended < began
        assert token < next_token
