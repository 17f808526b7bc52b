"""The parts of a Lease that another candidate would have written."""

import json
import time

from aioleader._core.record import format_time
from aioleader._core.wire import TERM_ANNOTATION


def spec(holder, *, acquired=0, renewed=0, duration=600, transitions=0):
    return {
        "holderIdentity": holder,
        "leaseDurationSeconds": duration,
        "acquireTime": format_time(time.time() - acquired),
        "renewTime": format_time(time.time() - renewed),
        "leaseTransitions": transitions,
    }


def claim(holder, term="t-1"):
    fields = {"v": 1, "term": term, "write": 1, "duration": 600, "holder": holder}
    return {TERM_ANNOTATION: json.dumps(fields)}


def failing_first(function, error, times, *, after_effect=False):
    """An async `function` that raises `error` so many times. Its `calls` counts them all."""

    async def wrapper(*args, **options):
        wrapper.calls += 1
        if wrapper.calls > times:
            return await function(*args, **options)
        if after_effect:
            await function(*args, **options)
        raise error

    wrapper.calls = 0
    return wrapper
