"""SIGTERM, in real processes on the local backend."""

import signal
import sys
import textwrap

import pytest

from aioleader import leader

PRELUDE = """
import asyncio, functools, multiprocessing, os, signal, time
from aioleader import BackgroundThread, Election, leader
from aioleader.shards import Shards
leader = functools.partial(leader, backend="local", lease_duration=600)
def print(*words):  # One write for each line, so that the lines of two threads cannot mix.
    os.write(1, " ".join(map(str, words)).encode() + os.linesep.encode())

async def work(name, cleanup=0.1):
    try:
        print(name, "works")
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(cleanup)
        print(name, "cleaned up")

def election(name, cleanup=0.1):
    made = Election(name, backend="local", lease_duration=600)
    made.job(lambda term: work(name, cleanup))
    return made

leading = asyncio.Barrier(3)

async def one_of_three(name):
    async with leader(name):
        await leading.wait()
        await work(name)
"""


@pytest.fixture
def program(spawn):
    def start(main):
        body = textwrap.indent(textwrap.dedent(main), "    ")
        return spawn(
            [sys.executable, "-c", f"{PRELUDE}async def main():{body}\nasyncio.run(main())"]
        )

    return start


async def assert_released(*names):
    for name in names:
        async with leader(name, backend="local", acquire_timeout=0) as term:
            assert term.valid


PROGRAMS = {
    "leader": """
        async with leader("a"), leader("b"):
            await work("b")
        """,
    "run": """
        election = Election("b", backend="local")
        election.job(lambda term: work("b"))
        await election.run()
        """,
    "running": """
        async with election("b").running():
            await asyncio.Event().wait()
        """,
    "running around a leader()": """
        async with election("a", 0.5).running(), leader("b"):
            await work("b")
        """,
    "running inside a leader()": """
        async with leader("a"), election("b").running():
            await asyncio.Event().wait()
        """,
    "running, with a body that waits in lead()": """
        async with election("b").running() as b, election("a", 0).running() as a:
            while True:
                async with a.lead():
                    await asyncio.Event().wait()
        """,
    "running in several tasks": """
        async def serve(name, cleanup):
            async with election(name, cleanup).running():
                await asyncio.Event().wait()
        await asyncio.gather(serve("a", 0), serve("b", 0.3), serve("c", 0))
        """,
    "running, entered by a task that has ended": """
        running = election("b").running()
        await asyncio.create_task(running.__aenter__())
        try:
            await asyncio.Event().wait()
        finally:
            await running.__aexit__(None, None, None)
        """,
    "running inside a job that retries every error": """
        a = Election("a", backend="local", shutdown_grace=600)
        @a.job
        async def job(term):
            while True:
                try:
                    async with election("b").running():
                        await asyncio.Event().wait()
                except Exception:
                    await asyncio.sleep(600)
        await a.run()
        """,
    "run inside an uninterrupted block": """
        a = Election("a", backend="local", shutdown_grace=600)
        @a.job
        async def job(term):
            async with term.uninterrupted():
                await election("b").run()
        await a.run()
        """,
    "a BackgroundThread": """
        BackgroundThread(election("a", 0), election("b")).start()
        time.sleep(600)
        """,
    "an error in the cleanup": """
        while True:
            try:
                async with leader("b"):
                    try:
                        await work("b")
                    finally:
                        raise KeyError
            except Exception:
                pass
        """,
    "in a task group": """
        async def inner():
            async with leader("b"):
                try:
                    await work("b")
                except asyncio.CancelledError:
                    return
        async with leader("a"), asyncio.TaskGroup() as group:
            group.create_task(inner())
        """,
    "side by side": """
        async def one(name, cleanup):
            async with leader(name):
                a_leads.set()
                await work(name, cleanup)
        a_leads = asyncio.Event()
        first = asyncio.create_task(one("a", 0))
        await a_leads.wait()
        await asyncio.gather(first, one("b", 0.5))
        """,
    "several under gather": """
        await asyncio.gather(*(one_of_three(name) for name in "acb"))
        """,
    "several in a task group": """
        async with asyncio.TaskGroup() as group:
            for name in "acb":
                group.create_task(one_of_three(name))
        """,
}


@pytest.mark.parametrize("main", PROGRAMS.values(), ids=PROGRAMS)
async def test_sigterm_stops_the_work_releases_and_exits_with_143(program, main):
    process = program(main)
    process.wait_for("b works")
    process.signal(signal.SIGTERM)
    assert process.wait() == 143
    assert process.find("b cleaned up")
    assert bool(process.find("Traceback")) == ("KeyError" in main)
    await assert_released("a", "b", "c")


def test_nested_running_blocks_stop_together_and_their_body_is_cancelled_last(program):
    process = program("""
        a, shards = Election("a", backend="local"), Shards("b", 1, backend="local")
        together = asyncio.Barrier(2)
        async def job(*_):
            try:
                await together.wait()
                print("both work")
                await asyncio.Event().wait()
            finally:
                await together.wait()  # One after the other, neither cleanup could end.
                print("cleaned up")
        a.job(job), shards.job(job)
        async with a.running(), shards.running():
            try:
                await asyncio.Event().wait()
            finally:
                async with leader("a", acquire_timeout=0):
                    print("the body ends after the release")
        """)
    process.wait_for("both work")
    process.signal(signal.SIGTERM)
    assert process.wait() == 143
    assert process.stdout.splitlines()[2:] == ["cleaned up"] * 2 + [
        "the body ends after the release"
    ]


async def test_sigterm_lets_a_scheduled_run_finish_though_it_is_inside_a_leader_block(program):
    process = program("""
        a = Election("a", backend="local", shutdown_grace=600)
        stopped = asyncio.Event()
        a.on_stopped_leading(stopped.set)
        @a.schedule(every=0.1)
        async def run(_):
            async with leader("b") as lock:
                print("b works")
                await stopped.wait()
                await asyncio.sleep(0.1)
                print("finished, with the lock", lock.stopping)
        await a.run()
        """)
    process.wait_for("b works")
    process.signal(signal.SIGTERM)
    assert process.wait() == 143
    assert process.find("finished, with the lock False")
    await assert_released("a", "b")


def test_sigterm_reaches_a_lock_that_was_taken_while_a_background_thread_stopped(program):
    process = program("""
        import threading
        a, stopping, locked = Election("a", backend="local"), threading.Event(), threading.Event()
        @a.job
        def job(term):
            print("a works")
            while not term.stopping:
                time.sleep(0.01)
            stopping.set()
            locked.wait()
        BackgroundThread(a).start()
        print("started")
        while not stopping.is_set():
            await asyncio.sleep(0.01)
        async with leader("b"):
            locked.set()
            await work("b")
        """)
    for line in ("a works", "started"):
        process.wait_for(line)
    process.signal(signal.SIGTERM)
    assert process.wait() == 143
    assert process.find("b cleaned up")


def test_two_background_threads_raise_one_exit_in_the_main_thread(program):
    process = program("""
        import contextlib
        exiting = asyncio.Event()
        class EndsAfterTheExit:
            @contextlib.asynccontextmanager
            async def running(self):
                try:
                    yield
                finally:
                    for _ in range(200):  # Bounded, as this thread may be the last to release.
                        await asyncio.sleep(0 if exiting.is_set() else 0.01)
        BackgroundThread(election("a", 0.3)).start()
        BackgroundThread(EndsAfterTheExit(), election("b", 0)).start()
        try:
            print("started")
            time.sleep(600)
        finally:
            exiting.set()
            time.sleep(0.3)
            print("the main thread cleaned up")
        """)
    for line in ("a works", "b works", "started"):
        process.wait_for(line)
    process.signal(signal.SIGTERM)
    assert process.wait() == 143
    assert process.find("the main thread cleaned up")


async def test_a_background_thread_answers_a_sigterm_that_does_not_wake_the_main_thread(program):
    process = program("""
        import threading
        BackgroundThread(b := election("b")).start()
        def receive():  # The kernel may give a signal for the process to any of its threads.
            while not b.is_leader:
                time.sleep(0.01)
            time.sleep(0.5)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        threading.Thread(target=receive).start()
        time.sleep(600)
        """)
    assert process.wait() == 143
    assert process.find("b cleaned up")
    await assert_released("b")


def test_a_background_thread_ignores_the_sigterm_of_a_forked_child(program):
    process = program("""
        background = BackgroundThread(election("b"))
        background.start()
        def child():
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.raise_signal(signal.SIGTERM)
        multiprocessing.get_context("fork").Process(target=child).start()
        time.sleep(1.5)
        background.stop()
        """)
    assert process.wait() == 0


def test_a_background_thread_leaves_the_wake_up_descriptor_as_it_was(program):
    process = program("""
        background, own = BackgroundThread(election("b")), os.pipe2(os.O_NONBLOCK)[1]
        background.start(), background.stop()
        assert signal.set_wakeup_fd(own) == -1
        background.start()
        assert signal.set_wakeup_fd(own) == own
        background.stop()
        assert signal.set_wakeup_fd(-1) == own
        background.start(), signal.set_wakeup_fd(own), background.stop()
        assert signal.set_wakeup_fd(-1) == own
        """)
    assert process.wait() == 0


def test_the_system_exit_after_sigterm_can_be_caught_around_each_block(program):
    process = program("""
        async def catching(name):
            try:
                await one_of_three(name)
            except SystemExit as error:
                return error.code
        print("caught", await asyncio.gather(*map(catching, "acb")))
        """)
    process.wait_for("b works")
    process.signal(signal.SIGTERM)
    assert process.wait() == 0
    assert process.find("caught .143, 143, 143")


async def test_sigterm_ends_a_replica_that_is_still_waiting(program):
    async with leader("a", backend="local", lease_duration=600) as term:
        process = program("""
            async with leader("a", on_new_leader=lambda holder: print("waiting")):
                print("entered")
            """)
        await term.to_thread(process.wait_for, "waiting")
        process.signal(signal.SIGTERM)
        assert await term.to_thread(process.wait) == 143
    assert not process.find("entered")


def test_sigterm_is_left_alone_if_the_application_handles_it_or_opts_out(program):
    process = program("""
        def handler():
            return signal.getsignal(signal.SIGTERM)
        async with leader("a"):
            assert handler() != signal.SIG_DFL
        assert handler() == signal.SIG_DFL
        async with leader("a", handle_sigterm=False), Election("b", backend="local").lifespan():
            assert handler() == signal.SIG_DFL
        async with Election("b", backend="local", handle_sigterm=False).running():
            assert handler() == signal.SIG_DFL
        async def off_main_thread():
            async with leader("a"):
                assert handler() == signal.SIG_DFL
        await asyncio.to_thread(asyncio.run, off_main_thread())
        async with leader("a"):
            signal.signal(signal.SIGTERM, print)
        async with leader("a"):
            assert handler() is print
        assert handler() is print
        """)
    assert process.wait() == 0


def test_terminating_a_forked_child_ends_the_child_and_not_the_term(program):
    process = program("""
        async with leader("a") as term:
            for _ in range(10):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
                child.start()
                child.terminate()
                child.join()
                await asyncio.sleep(0.01)
                assert (child.exitcode, term.valid) == (-15, True)
        """)
    assert process.wait() == 0
