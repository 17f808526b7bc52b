"""`BackgroundThread`, as sync code uses it."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from aioleader import BackgroundThread, ConfigurationError, Election, leader
from aioleader.backends import LocalBackend
from aioleader.shards import Shards
from tests.support.waiting import wait_until


@pytest.fixture
def background():
    made = []
    yield lambda *elections: made.append(BackgroundThread(*elections)) or made[-1]
    for each in made:
        each.stop()


@pytest.fixture
def election():
    return Election("work", backend=LocalBackend())


def is_released():
    async def attempt():
        async with leader("work", backend=LocalBackend(), acquire_timeout=0):
            return True

    return asyncio.run(attempt())


class Service:
    """Something else that has `running()`."""

    def __init__(self, name, diary, errors=()):
        self.name, self.diary, self.errors = name, diary, list(errors)

    @asynccontextmanager
    async def running(self):
        if self.errors:
            raise self.errors.pop()
        self.diary.append(f"{self.name} entered")
        try:
            yield
        finally:
            await asyncio.sleep(0.05)
            self.diary.append(f"{self.name} left")


def test_stop_waits_for_a_sync_job_and_the_release_and_it_can_start_again(background, election):
    def work(term):
        diary.append("began")
        wait_until(lambda: term.stopping)
        diary.append(f"cleaned up, valid={term.valid}")

    diary, thread = [], background(election)
    election.job(lambda term: term.to_thread(work, term))
    for _ in range(2):
        thread.start()
        wait_until(lambda: diary)
        assert election.is_leader
        thread.stop()
        assert diary == ["began", "cleaned up, valid=True"]
        assert is_released()
        diary.clear()


def test_repeated_starts_and_stops_from_any_thread_act_as_one(background):
    diary = []
    thread = background(Service("a", diary), Service("b", diary))
    thread.stop()

    def after(call):
        call()
        return list(diary)

    entered, left = ["a entered", "b entered"], ["b left", "a left"]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(after, [thread.start] * 8)) == [entered] * 8
        assert list(pool.map(after, [thread.stop] * 8)) == [entered + left] * 8


def test_a_failed_start_raises_leaves_nothing_running_and_can_be_tried_again(background):
    diary = []
    thread = background(Service("a", diary), Service("b", diary, [KeyError("b")]))
    with pytest.raises(KeyError):
        thread.start()
    assert diary == ["a entered", "a left"]
    thread.start()
    assert diary[2:] == ["a entered", "b entered"]


def test_wrong_settings_are_raised_by_start(background, monkeypatch):
    monkeypatch.setenv("AIOLEADER_BACKEND", "zookeeper")
    with pytest.raises(ConfigurationError, match="'zookeeper' is not a backend"):
        background(Election("work")).start()


def test_an_object_without_a_running_method_is_refused(election):
    for wrong in [(), ("work",), ([election],), (election, election.running())]:
        with pytest.raises(ConfigurationError, match=r"as in BackgroundThread\(election\)"):
            BackgroundThread(*wrong)


def test_a_job_can_stop_its_own_thread_and_a_start_then_waits_for_the_end(background, election):
    def work(term):
        if not tokens:
            thread.stop()
        tokens.append(term.token)

    tokens, thread = [], background(election)
    election.job(lambda term: term.to_thread(work, term))
    thread.start()
    wait_until(lambda: tokens)
    thread.start()
    wait_until(lambda: len(tokens) == 2)


def test_a_job_that_exits_is_logged_and_releases(background, election, caplog):
    @election.job
    async def job(term):
        await asyncio.sleep(0.05)
        sys.exit(3)

    background(election).start()
    wait_until(lambda: "the background thread failed" in caplog.text)
    assert is_released()
    wait_until(lambda: "aioleader background" not in [each.name for each in threading.enumerate()])


PROGRAM = """
import os, signal, sys, threading, time
from aioleader import BackgroundThread, Election

election, working = Election("work", backend="local"), threading.Event()
background = BackgroundThread(election)

def work(term):
    working.set()
    while not term.stopping:
        time.sleep(0.01)

@election.job
async def job(term):
    try:
        await term.to_thread(work, term)
    finally:
        await term.to_thread(print, "cleaned up")

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
background.start()
working.wait()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("raise KeyError", 1),
        ("signal.raise_signal(signal.SIGTERM)", 143),
        ("signal.default_int_handler(signal.SIGINT, None)", -signal.SIGINT),
    ],
)
def test_a_program_that_never_calls_stop_cleans_up_and_releases(spawn, ending, status):
    program = spawn([sys.executable, "-c", PROGRAM + ending])
    assert program.wait() == status
    assert program.stdout == "cleaned up\n"
    assert is_released()


FORK = """
term = election.term
if not os.fork():
    print("child:", election.is_leader, election.report().is_leader, term.valid)
    background.stop()
    background.start()
os.wait()
print("parent:", election.is_leader, election.term is term)
"""


def test_a_forked_child_does_not_lead_and_its_exit_leaves_the_parent_alone(spawn):
    program = spawn([sys.executable, "-c", PROGRAM + FORK])
    assert program.wait() == 0
    assert program.stdout == "child: False False False\nparent: True True\ncleaned up\n"
    assert "call start() only after the fork" in program.stderr
    assert is_released()


SHARDS = """
import os, threading, time
from aioleader import BackgroundThread
from aioleader.shards import Shards

shards, working = Shards("work", 40, backend="local"), threading.Barrier(41)

def work(term):
    working.wait()  # For more threads than asyncio's own pool ever has.
    while not term.stopping:
        time.sleep(0.05)
    os.write(1, b"cleaned up\\n")

shards.job(lambda shard, term: term.to_thread(work, term))
BackgroundThread(shards).start()
working.wait()
if not os.fork():
    print("child:", len(shards.owned))
    os._exit(0)
os.wait()
print("parent:", len(shards.owned))
"""


def test_shards_run_a_sync_job_each_and_a_forked_child_owns_none(spawn):
    program = spawn([sys.executable, "-c", SHARDS])
    assert program.wait() == 0
    assert program.stdout == "child: 0\nparent: 40\n" + "cleaned up\n" * 40


def test_keys_run_plain_jobs_in_the_background_and_sync_code_can_refresh_them(fake):
    tenants, working = ["acme"], set()
    shards = Shards("work", 4, keys=lambda: tenants, backend=fake)

    @shards.job
    def feed(tenant, term):
        working.add(tenant)
        wait_until(lambda: term.stopping)
        working.remove(tenant)

    thread = BackgroundThread(shards)
    thread.start()
    try:
        wait_until(lambda: working == {"acme"})
        tenants[:] = ["globex", "initech"]
        asyncio.run(shards.refresh())
        assert shards.term_for("globex").name == "default/work/key/globex"
        wait_until(lambda: working == set(tenants))
    finally:
        thread.stop()
    assert not working
