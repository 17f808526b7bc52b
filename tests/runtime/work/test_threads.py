"""Threads that leader work starts are waited for. These run on real time."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import multiprocessing
import socket
import threading
import time

import anyio.to_thread
import pytest
from starlette.concurrency import run_in_threadpool

from aioleader import LeadershipLost, leader
from aioleader.shards import Shards
from tests.support.waiting import eventually


class Blocker:
    """Sync code that runs until the test lets it go."""

    def __init__(self):
        self.entered, self.may_end, self.calls = threading.Event(), threading.Event(), 0
        self.has_ended = False

    def run(self):
        self.calls += 1
        self.entered.set()
        self.may_end.wait(30)
        self.has_ended = True


async def is_held_until(event, election, fake):
    """Resign. Whether the Lease stays held until `event` is set, and is released then."""
    resigning = asyncio.create_task(election.resign())
    await asyncio.wait([resigning], timeout=0.05)
    during = fake.holder("work")
    event.set()
    await resigning
    return (during, fake.holder("work")) == (election.identity, None)


class OwnPool(concurrent.futures.ThreadPoolExecutor):
    pass


def in_executor(executor, function):
    return asyncio.get_running_loop().run_in_executor(executor, function)


async def not_awaited(function):
    in_executor(None, function)


WAYS = {
    "to_thread": asyncio.to_thread,
    "to_thread under gather": lambda function: asyncio.gather(asyncio.to_thread(function)),
    "the default executor": lambda function: in_executor(None, function),
    "a pool": lambda function: in_executor(concurrent.futures.ThreadPoolExecutor(), function),
    "another kind of pool": lambda function: in_executor(OwnPool(), function),
    "not awaited": not_awaited,
    "anyio": anyio.to_thread.run_sync,
    "anyio, abandoned": lambda function: anyio.to_thread.run_sync(function, abandon_on_cancel=True),
    "starlette": run_in_threadpool,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_the_release_waits_for_a_thread(fake, candidate, way):
    blocker, a = Blocker(), candidate("a")
    a.job(lambda term: way(blocker.run))
    async with a.running():
        await eventually(blocker.entered.is_set)
        assert await is_held_until(blocker.may_end, a, fake)


async def test_a_thread_call_passes_on_its_result_or_its_error(fake):
    async with leader("work", backend=fake):
        for name, way in WAYS.items():
            if name != "not awaited":
                assert await way(lambda: 7) in (7, [7])
                with pytest.raises(ZeroDivisionError):
                    await way(lambda: 1 / 0)


async def test_a_timeout_still_works_and_the_next_try_waits_for_the_thread(candidate):
    async def job(term):
        tries.append(blocker.may_end.is_set())
        async with asyncio.timeout(0.05):
            await asyncio.to_thread(blocker.run)

    blocker, tries, a = Blocker(), [], candidate("a")
    a.job(job, on_error="restart")
    async with a.running():
        await eventually(lambda: a.report().jobs["job"].failures and blocker.entered.is_set())
        await asyncio.sleep(0.7)  # Longer than the pause before a restart.
        blocker.may_end.set()
        await eventually(lambda: len(tries) == 2)
    assert tries == [False, True]


@pytest.mark.parametrize("pool_type", [concurrent.futures.ThreadPoolExecutor, OwnPool])
@pytest.mark.parametrize("awaited", [True, False])
async def test_a_call_that_is_still_queued_never_starts(fake, candidate, pool_type, awaited):
    async def job(term):
        call = in_executor(pool, queued.run)
        submitted.set()
        if awaited:
            await call

    other, queued, submitted = Blocker(), Blocker(), asyncio.Event()
    with pool_type(1) as pool:
        pool.submit(other.run)
        async with candidate("a", on_started_leading=job).running():
            await submitted.wait()
        other.may_end.set()
    assert queued.calls == 0


async def test_work_that_wakes_after_its_term_starts_no_thread(fake, suspend):
    ran = []
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake):
            suspend(11)
            await asyncio.to_thread(ran.append, True)
    assert not ran


async def test_a_cleanup_after_a_loss_can_use_a_thread(fake):
    ran = []
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake):
            try:
                fake.hand_over("work")
                await asyncio.Event().wait()
            finally:
                await asyncio.to_thread(ran.append, True)
    assert ran


async def test_a_cleanup_starts_no_thread_once_another_replica_may_lead(fake, suspend):
    ran = []
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake):
            try:
                asyncio.get_running_loop().call_soon(suspend, 20)
                await asyncio.Event().wait()
            finally:
                call = in_executor(None, lambda: ran.append(True))
                time.sleep(0.05)
                await call
    assert not ran


THREADS_OF_A_TERM = {
    "to_thread": lambda term, function: asyncio.to_thread(function),
    "run_in_executor": lambda term, function: in_executor(None, function),
    "term.to_thread": lambda term, function: term.to_thread(function),
}


@pytest.mark.parametrize("way", THREADS_OF_A_TERM.values(), ids=THREADS_OF_A_TERM)
@pytest.mark.parametrize("uninterrupted", [False, True])
async def test_a_thread_can_resign_and_still_use_the_loop(fake, candidate, way, uninterrupted):
    async def flush(term):
        await asyncio.sleep(0.15)
        await term.save("cursor", 1)

    def sync(term, loop):
        asyncio.run_coroutine_threadsafe(a.resign(), loop).result()
        asyncio.run_coroutine_threadsafe(flush(term), loop).result()
        stopping.append(term.stopping)

    async def job(term):
        async with term.uninterrupted() if uninterrupted else contextlib.nullcontext():
            await way(term, functools.partial(sync, term, asyncio.get_running_loop()))

    stopping = []
    async with candidate("a", on_started_leading=job, shutdown_grace=600).running() as a:
        await eventually(lambda: stopping)
    assert stopping == [not uninterrupted]


def wait_in_process(entered, may_end):
    entered.set()
    may_end.wait(30)


async def test_a_process_pool_works_and_is_waited_for(fake, candidate):
    async def job(term):
        assert await asyncio.get_running_loop().run_in_executor(pool, abs, -3) == 3
        await asyncio.get_running_loop().run_in_executor(pool, wait_in_process, entered, may_end)

    spawning = multiprocessing.get_context("spawn")
    with (
        spawning.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(1, spawning) as pool,
    ):
        entered, may_end = manager.Event(), manager.Event()
        async with candidate("a", on_started_leading=job).running() as a:
            await eventually(entered.is_set)
            assert await is_held_until(may_end, a, fake)


@pytest.mark.asyncio(loop_factories=["asyncio"])  # uvloop has a resolver of its own.
async def test_a_dns_look_up_that_hangs_is_not_waited_for(fake, candidate, monkeypatch):
    blocker, a = Blocker(), candidate("a")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: blocker.run())
    a.job(lambda term: asyncio.get_running_loop().getaddrinfo("db.test", 5432))
    async with a.running():
        await eventually(blocker.entered.is_set)
        await asyncio.wait_for(a.resign(), 20)
        assert fake.holder("work") is None
    blocker.may_end.set()


async def test_a_task_that_a_thread_of_the_work_starts_is_work(candidate, diary):
    async def job(term):
        loop = asyncio.get_running_loop()
        await asyncio.to_thread(asyncio.run_coroutine_threadsafe, diary.job("child")(term), loop)

    async with candidate("a", on_started_leading=job).running():
        await eventually(lambda: diary)
    assert diary[-1] == "child ends"


def loop_until_stopping(term):
    while not term.stopping:
        time.sleep(0.005)


async def test_a_thread_of_a_failed_job_is_told_to_stop(candidate):
    async def fail_once():
        tries.append(True)
        await asyncio.sleep(0.05 if len(tries) == 1 else 1000)
        raise KeyError

    a, tries = candidate("a"), []
    a.job(
        lambda term: asyncio.gather(asyncio.to_thread(loop_until_stopping, term), fail_once()),
        on_error="restart",
    )
    async with a.running():
        await eventually(lambda: len(tries) == 2)


@pytest.mark.parametrize("plain", [True, False], ids=["a plain def", "term.to_thread"])
async def test_each_of_64_shards_gets_a_thread_and_the_loops_pool_stays_free(fake, plain):
    def serve(shard, term):
        working.add(shard)
        loop_until_stopping(term)
        working.remove(shard)

    shards, working = Shards("tenants", 64, backend=fake), set()
    shards.job(serve if plain else lambda shard, term: term.to_thread(serve, shard, term))
    async with shards.running():
        await eventually(lambda: len(working) == 64)
        assert await asyncio.wait_for(asyncio.to_thread(abs, -1), 20) == 1
    assert not working


async def test_a_plain_def_job_and_schedule_run_in_threads_that_a_stop_waits_for(fake, candidate):
    a, blocker, seen = candidate("a"), Blocker(), []

    @a.job
    def sweep(term):
        loop_until_stopping(term)
        seen.append(("job", threading.current_thread() is threading.main_thread()))

    @a.schedule(every=0.05)
    def invoice(run):
        blocker.run()
        seen.append(("run", run.term.stopping))

    async with a.running():
        await eventually(blocker.entered.is_set)
        assert await is_held_until(blocker.may_end, a, fake)
    assert sorted(seen) == [("job", False), ("run", False)]
    assert a.report().jobs["invoice"].last_success


async def test_a_thread_that_inherits_a_calls_context_is_not_inside_that_call(candidate):
    """As the threads of a pool do on free-threaded Python, if they first start inside the call."""

    def first_call(term):
        inherited.append(contextvars.copy_context())
        loop_until_stopping(term)

    a, inherited = candidate("a", lease_duration=600), []
    async with a.running(), a.lead() as term:
        call = asyncio.create_task(term.to_thread(first_call, term))
        await eventually(lambda: inherited)
        call.cancel()
        await asyncio.wait([call])
        assert not inherited[0].run(lambda: term.stopping)
