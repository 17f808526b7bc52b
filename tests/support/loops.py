"""The event loops on which the tests of leader work run."""

import asyncio
import functools
import sys

import uvloop

# On Python 3.13, uvloop 0.24 passes asyncio's eager task factory an argument that it does not take.
UVLOOP_CAN_BE_EAGER = sys.version_info[:2] == (3, 12) or sys.version_info >= (3, 14)


def with_eager_tasks(new_loop):
    loop = new_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def pytest_asyncio_loop_factories(item):
    """Run each async test on each loop, and with eager tasks where Python has them."""
    loops = {"asyncio": asyncio.new_event_loop}
    if not item.get_closest_marker("looptime"):  # uvloop has no virtual time.
        loops["uvloop"] = uvloop.new_event_loop
    if sys.version_info >= (3, 12):
        for name, new_loop in list(loops.items()):
            if name == "asyncio" or UVLOOP_CAN_BE_EAGER:
                loops[f"eager {name}"] = functools.partial(with_eager_tasks, new_loop)
    return loops
