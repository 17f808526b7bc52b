"""The essential cases on real time, so that they also run on uvloop, and with task factories."""

import asyncio
import concurrent.futures
import contextvars
import sys
import threading

import anyio
import pytest
import uvloop

from aioleader import leader
from tests.runtime.work import test_tasks as ways
from tests.runtime.work.test_threads import Blocker, is_held_until, loop_until_stopping
from tests.support.waiting import eventually

LIBRARY = """
import asyncio, anyio

def start(coroutine):
    return asyncio.create_task(coroutine)

async def serve(handler):
    await handler()

def start_without_the_loop(handler):  # As aiohttp 3.13 starts its handlers from Python 3.12 on.
    return asyncio.Task(serve(handler))

def start_from_a_thread(handler, loop):
    return asyncio.run_coroutine_threadsafe(serve(handler), loop)

def start_in(group, handler):
    group.start_soon(handler)

def run(loop, coroutine):  # As aiohttp's run_app and gunicorn's workers do.
    loop.run_until_complete(coroutine)
"""
library = {"__name__": "library", "__file__": "/usr/lib/python3/dist-packages/library.py"}
exec(LIBRARY, library)


class Child:
    """A task whose cleanup lasts until the test lets it end."""

    def __init__(self):
        self.started, self.may_end, self.cancels = asyncio.Event(), asyncio.Event(), None

    async def run(self):
        self.started.set()
        try:
            await ways.forever()
        finally:
            await self.may_end.wait()
            self.cancels = asyncio.current_task().cancelling()


async def assert_is_work(fake, election, way):
    child = Child()
    election.job(lambda term: way(child.run()))
    async with election.running():
        await child.started.wait()
        assert await is_held_until(child.may_end, election, fake)
        assert child.cancels == 1


@pytest.mark.parametrize("way", [way for way in ways.WAYS if way is not ways.from_a_callback])
async def test_the_release_waits_for_the_cleanup_of_a_task(fake, candidate, way):
    await assert_is_work(fake, candidate("a"), way)


@pytest.mark.parametrize("way", [ways.shielding_a_coroutine, ways.shielding_a_task])
async def test_the_release_waits_for_a_shielded_task_to_finish(fake, candidate, way):
    async def commit():
        steps.append("began")
        await may_end.wait()
        steps.append("committed")

    steps, may_end = [], asyncio.Event()
    async with candidate("a", on_started_leading=lambda term: way(commit())).running() as a:
        await eventually(lambda: steps)
        assert await is_held_until(may_end, a, fake)
    assert steps == ["began", "committed"]


async def test_a_task_that_work_adds_to_another_tasks_anyio_group_is_work(fake, candidate):
    async def add_to_group(child):
        group.start_soon(lambda: child)

    async with anyio.create_task_group() as group:
        await assert_is_work(fake, candidate("a"), add_to_group)


@pytest.mark.parametrize("end", ["a stop", "a break"])
async def test_an_abandoned_async_generator_may_finish_its_cleanup(fake, candidate, end):
    """The loop closes such a generator in a task of its own."""

    async def rows():
        try:
            yield
        finally:
            await may_end.wait()
            steps.append("closed")

    async def job(term):
        async for _ in rows():
            steps.append("read")
            if end == "a break":
                break
            await ways.forever()

    steps, may_end = [], asyncio.Event()
    async with candidate("a", on_started_leading=job).running() as a:
        await eventually(lambda: steps)
        assert await is_held_until(may_end, a, fake)
        assert steps == ["read", "closed"]


@pytest.mark.parametrize("how", ["create_task", "Task", "a thread", "an anyio group"])
async def test_a_librarys_task_is_left_alone_with_all_that_it_starts(fake, candidate, diary, how):
    async def handler():
        await asyncio.gather(ways.bare(diary.job("task")(None)), asyncio.to_thread(blocker.run))

    async def job(term):
        if how == "create_task":
            handlers.append(library["start"](handler()))
        elif how == "Task":
            handlers.append(library["start_without_the_loop"](handler))
        elif how == "a thread":
            loop = asyncio.get_running_loop()
            handlers.append(await asyncio.to_thread(library["start_from_a_thread"], handler, loop))
        else:
            library["start_in"](group, handler)

    blocker, handlers = Blocker(), []
    async with anyio.create_task_group() as group:
        async with candidate("a", on_started_leading=job).running() as a:
            await eventually(lambda: diary and blocker.entered.is_set())
            await a.resign()
            assert (fake.holder("work"), diary) == (None, ["task starts"])
            assert not blocker.has_ended
        blocker.may_end.set()
        group.cancel_scope.cancel()


def test_a_task_from_a_thread_is_work_also_if_a_library_runs_uvloop(fake, candidate):
    """uvloop has no frames, so that library seems to be the caller of each callback."""

    def from_a_thread(child):
        return asyncio.to_thread(asyncio.run_coroutine_threadsafe, child, loop)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        loop = runner.get_loop()
        library["run"](loop, assert_is_work(fake, candidate("a"), from_a_thread))


def chained_factory(loop):
    """It wraps each coroutine and calls the factory before it, as tracers do."""

    async def traced(coroutine):
        return await coroutine

    def factory(loop, coroutine, **options):
        return before(loop, traced(coroutine), **options)

    before = loop.get_task_factory() or plain_factory(loop)
    return factory


def plain_factory(_):
    return lambda loop, coroutine, **options: asyncio.Task(coroutine, loop=loop, **options)


@pytest.mark.parametrize("make_factory", [chained_factory, plain_factory])
@pytest.mark.parametrize("when", ["before ours", "after ours"])
async def test_another_task_factory_works_beside_our_hooks(fake, candidate, make_factory, when):
    def counting_factory(loop, coroutine, **options):
        made.append(coroutine)
        return factory(loop, coroutine, **options)

    async def way(child):
        loop.set_task_factory(counting_factory) if when == "after ours" else None
        await ways.bare(child)

    loop, made = asyncio.get_running_loop(), []
    factory = make_factory(loop)
    if when == "before ours":
        loop.set_task_factory(counting_factory)
    await assert_is_work(fake, candidate("a"), way)
    assert "Child.run" in [coroutine.__qualname__ for coroutine in made]
    assert loop.get_task_factory() is counting_factory


@pytest.mark.parametrize("next_use", ["a plain submit", "term.to_thread"])
async def test_a_pool_whose_threads_first_start_inside_a_call_serves_the_next_term(fake, next_use):
    """On free-threaded Python those threads inherit the context of that call for good."""

    def first_call(term):
        inherits = pool.submit(variable.get, False).result()
        assert inherits == bool(getattr(sys.flags, "thread_inherit_context", False))
        started.set()
        loop_until_stopping(term)

    def ask(term):
        return pool.submit(lambda: term.stopping).result()

    variable, started = contextvars.ContextVar("variable"), threading.Event()
    variable.set(True)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        async with leader("work", backend=fake) as term:
            ways.start(term.to_thread(first_call, term))
            await eventually(started.is_set)
        async with leader("work", backend=fake) as term:
            assert not (
                ask(term) if next_use == "a plain submit" else await term.to_thread(ask, term)
            )
