"""A process may hold one `Work` for each of very many units, so an idle one has to be small."""

import asyncio
import contextvars
import tracemalloc

from aioleader._runtime.work.scope import Work

COUNT = 500


def ignore(*_):
    return True


async def sleep():
    await asyncio.sleep(3600)


async def test_a_work_with_one_sleeping_job_takes_less_than_4_kb():
    asyncio.get_running_loop().set_debug(False)  # Debug mode keeps a traceback for each task.
    tracemalloc.start()
    try:
        works = [Work("idle", 1, Exception, ignore, ignore) for _ in range(COUNT)]
        for work in works:
            work.spawn(sleep, ignore, contextvars.Context())
        await asyncio.sleep(0)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(work.running for work in works)
    for work in works:
        work.cancel()
    while any(work.running for work in works):
        await asyncio.sleep(0)
    assert used / COUNT < 4000
