import asyncio
import functools
import sys

import uvloop

from tests.election.conftest import candidate, diary, fake, suspend

__all__ = ["candidate", "diary", "fake", "suspend"]


def with_eager_tasks(new_loop):
    loop = new_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def pytest_asyncio_loop_factories(item):
    """Each async test here runs on each loop, also with eager tasks where Python has them."""
    loops = {"asyncio": asyncio.new_event_loop}
    if not item.get_closest_marker("looptime"):  # uvloop has no virtual time.
        loops["uvloop"] = uvloop.new_event_loop
    if sys.version_info >= (3, 12):
        for name, new_loop in list(loops.items()):
            loops[f"eager {name}"] = functools.partial(with_eager_tasks, new_loop)
    return loops
