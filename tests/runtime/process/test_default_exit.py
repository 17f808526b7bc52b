"""Work that will not stop ends the process, and nothing else does. These are real processes.

The programs lead on the local backend, and are ousted by the removal of its file.
"""

import sys
import textwrap

import psutil
import pytest

from tests.runtime.work.test_child_processes import is_running
from tests.support.loops import UVLOOP_CAN_BE_EAGER
from tests.support.waiting import wait_until

PROGRAM = """
import asyncio, contextlib, functools, os, signal, subprocess, threading, time
from aioleader import Election
from aioleader.shards import Shards
print = functools.partial(print, flush=True)

def freeze():
    subprocess.Popen(f"sleep 4; kill -CONT {{os.getpid()}}", shell=True)
    signal.raise_signal(signal.SIGSTOP)

def oust():
    os.remove(os.environ["AIOLEADER_LOCAL_PATH"])

async def nothing_else():
    await asyncio.sleep(4)

async def job(*_):
    if started.is_set():
        return
    started.set()
{job}

async def main():
    options = dict(lease_duration=3, renew_deadline=1.5, retry_period=0.3) | {options}
    candidate = {candidate}
    candidate.job(job)
    async with candidate.running():
        await started.wait()
{rest}
        print("survived")
        os._exit(0)

def make_loop():
    loop = __import__({loop!r}).new_event_loop()
    if {eager}:
        loop.set_task_factory(asyncio.eager_task_factory)
    return loop

started = asyncio.Event()
asyncio.Runner(loop_factory=make_loop).run(main())
"""

ASLEEP = "try:\n    await asyncio.sleep(600)\nfinally:\n    await asyncio.sleep(0)"
IGNORES_CANCELS = """
oust()
while True:
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(600)
"""
BLOCKS_IN_A_CHILD_TASK = """
async def child():
    time.sleep(600)
asyncio.create_task(child())
"""
BLOCKS_IN_AN_ANYIO_TASK = """
import anyio
async def child():
    time.sleep(600)
async with anyio.create_task_group() as group:
    group.start_soon(child)
"""
CHILD_PROCESS = """
child = await asyncio.create_subprocess_exec("sleep", "600")
print("child", child.pid)
await child.wait()
"""
CRASHES_DURING_THE_BLOCK = """
command = "sleep 600 & echo child $!; sleep 1; kill -9 $$"
await (await asyncio.create_subprocess_shell(command)).wait()
"""
SHARDS = 'Shards("work", 1, **options)'


@pytest.fixture
def program(spawn, tmp_path_factory):
    def start(
        job,
        rest="await nothing_else()",
        candidate='Election("work", **options)',
        *,
        loop="asyncio",
        eager=False,
        **options,
    ):
        source = PROGRAM.format(
            job=textwrap.indent(job, " " * 4),
            rest=textwrap.indent(rest, " " * 8),
            candidate=candidate,
            loop=loop,
            eager=eager,
            options={"backend": "local", **options},
        )
        own_lease = {"AIOLEADER_LOCAL_PATH": tmp_path_factory.mktemp("lease") / "leases.db"}
        return spawn([sys.executable, "-c", source], env=own_lease)

    return start


def test_work_that_still_runs_at_the_expiry_ends_the_process_and_its_children(program):
    thread, forever = "oust()\nawait asyncio.to_thread(time.sleep, 600)", "await asyncio.sleep(600)"
    # These two must keep their term until they block, even on a busy machine.
    blocks, ample = "await asyncio.sleep(0.5)\ntime.sleep(600)", {"lease_duration": 8}
    parent = program(CHILD_PROCESS, blocks, renew_deadline=5, **ample)
    grandparent = program(CRASHES_DURING_THE_BLOCK, blocks, renew_deadline=5, **ample)
    reasons = {
        program(IGNORES_CANCELS, forever): "has not stopped though it was cancelled",
        program(BLOCKS_IN_A_CHILD_TASK, forever): "work is blocking the event loop",
        program(BLOCKS_IN_A_CHILD_TASK, forever, SHARDS): "work is blocking the event loop",
        program(thread, forever): "ending the process",
        program(thread, "await asyncio.sleep(0.5)\ntime.sleep(600)", SHARDS): "a thread or a child",
        # With a shorter lease on a busy machine, faulthandler's silent exit may come first.
        program(ASLEEP, "time.sleep(600)", exit_on="overrun", lease_duration=8): "work still runs",
        parent: "a thread or a child process",
        grandparent: "a thread or a child process",
    }
    children = [int(each.wait_for("child").text.split()[1]) for each in (parent, grandparent)]
    for process, reason in reasons.items():
        assert process.wait() == 1
        assert reason in process.stderr
    wait_until(lambda: not any(is_running(p) for p in psutil.process_iter() if p.pid in children))


def test_neither_a_blocked_log_nor_a_slow_stack_dump_prevents_the_exit(program):
    thread = "oust()\nawait asyncio.to_thread(time.sleep, 600)"
    blocks_in_the_log = program(
        "await asyncio.to_thread(time.sleep, 600)",
        "import logging\n"
        "logging.lastResort.emit = lambda record: time.sleep(600)\n"
        "logging.getLogger('app').warning('the pipe is full')",
    )
    slow_stacks = program(
        "import traceback\ntraceback.format_stack = lambda frame: time.sleep(600)\n" + thread,
        "await asyncio.sleep(600)",
    )
    assert (blocks_in_the_log.wait(), slow_stacks.wait()) == (1, 1)
    assert "ending the process" in slow_stacks.stderr


def test_the_watchdog_still_ends_the_process_if_it_cannot_start_a_thread_to_log(program):
    process = program(
        "await asyncio.to_thread(time.sleep, 600)",
        "def refuse(*_):\n"
        "    raise RuntimeError('cannot create new thread at interpreter shutdown')\n"
        "from aioleader._runtime.process import watchdog\n"
        "watchdog.start_thread = refuse\n"
        "time.sleep(600)",
    )
    assert process.wait() == 1
    assert "ending the process" in process.stderr


def test_the_exit_waits_for_the_log_no_longer_than_it_is_told(spawn):
    source = (
        "import time; from aioleader._runtime.process import exits; exits.MOST_TIME_TO_LOG = 600\n"
        "exits.end_process('goodbye', stacks=lambda: time.sleep(600), within=1)"
    )
    process = spawn([sys.executable, "-c", source])
    assert (process.wait(), process.stderr.strip()) == (1, "goodbye")


def test_work_that_blocks_the_loop_ends_the_process_on_uvloop_and_with_eager_tasks(program):
    cases = [(BLOCKS_IN_A_CHILD_TASK, "uvloop", False)]
    if sys.version_info >= (3, 12):
        cases += [
            (BLOCKS_IN_A_CHILD_TASK, "asyncio", True),
            (BLOCKS_IN_AN_ANYIO_TASK, "uvloop" if UVLOOP_CAN_BE_EAGER else "asyncio", True),
        ]
    processes = [
        program(job, "await asyncio.sleep(600)", loop=loop, eager=eager)
        for job, loop, eager in cases
    ]
    for process in processes:
        assert process.wait() == 1
        assert "work is blocking the event loop" in process.stderr


def test_a_sleeping_job_and_an_opt_out_end_no_process(program):
    then_go_on = "\nawait asyncio.sleep(1)"
    processes = [
        program(ASLEEP, "time.sleep(4)" + then_go_on),
        program(ASLEEP, "freeze()" + then_go_on),
        program(IGNORES_CANCELS, exit_on="never"),
        program("time.sleep(4)", backend=None),  # As at a breakpoint on a developer's machine.
    ]
    for process in processes:
        assert process.wait() == 0
        assert process.find("survived")
