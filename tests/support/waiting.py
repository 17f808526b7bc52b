"""Waiting for a condition rather than for a length of time."""

import asyncio
import inspect
import time

POLL_PERIOD = 0.02


def wait_until(predicate, timeout=30):
    """Call `predicate` until it returns something true, and return that."""
    began = time.monotonic()
    while not (value := predicate()):
        waited = time.monotonic() - began
        if waited >= timeout:
            raise _never_true(predicate, value, timeout)
        # A long wait polls less often, since many predicates send a request or parse a whole log.
        time.sleep(min(POLL_PERIOD + waited / 50, 5 * POLL_PERIOD))
    return value


async def eventually(predicate, timeout=30):
    """Like `wait_until`, on the loop's clock, virtual or not. `predicate` may be async."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if loop.time() >= deadline:
            raise _never_true(predicate, value, timeout)
        await asyncio.sleep(POLL_PERIOD)


def _never_true(predicate, value, timeout):
    # Not a TimeoutError, which the code under test may be expected to raise or to catch.
    return AssertionError(f"{predicate!r} still returned {value!r} after {timeout} s")
