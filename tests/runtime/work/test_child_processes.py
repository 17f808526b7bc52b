"""Child processes that leader work starts through asyncio. These run on real time."""

import asyncio
import signal
import subprocess

import anyio
import psutil
import pytest

from aioleader import leader
from tests.support.waiting import eventually

STUBBORN = "trap '' TERM; echo ready; exec sleep 600"


async def shell(command):
    """Start `command`, and wait for its first line."""
    child = await asyncio.create_subprocess_shell(command, stdout=subprocess.PIPE)
    await child.stdout.readline()
    return child


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("waits", ["in the job", "in its cleanup too", "not at all"])
async def test_a_child_gets_sigterm_and_the_release_waits_for_it(fake, candidate, tmp_path, waits):
    async def job(term):
        on_term = f"sleep 0.1; touch {tmp_path}/cleaned; exit"
        children.append(await shell(f"trap '{on_term}' TERM; echo ready; while :; do :; done"))
        try:
            if waits != "not at all":
                await children[0].wait()
        finally:
            if waits == "in its cleanup too":
                await children[0].wait()

    children = []
    async with candidate("a", on_started_leading=job, shutdown_grace=600).running() as a:
        await eventually(lambda: children)
        await a.resign()
        assert (tmp_path / "cleaned").exists()
    await children[0].communicate()


@pytest.mark.parametrize("end", ["the grace", "the time after a loss"])
async def test_a_child_that_ignores_sigterm_is_killed_after(fake, candidate, suspend, end):
    async def job(term):
        children.append(await shell(STUBBORN))
        await children[0].wait()

    children = []
    async with candidate("a", on_started_leading=job, shutdown_grace=0.2).running():
        await eventually(lambda: children)
        if end != "the grace":
            suspend(20)
    assert children[0].returncode == -signal.SIGKILL
    await children[0].communicate()


@pytest.mark.parametrize("kills_the_shell", [False, True])
async def test_the_programs_of_a_shells_pipeline_end_too(candidate, kills_the_shell):
    async def job(term):
        children.append(await shell("echo ready; sleep 600 | (trap '' TERM; exec sleep 600)"))
        try:
            await children[0].wait()
        finally:
            if kills_the_shell:
                children[0].kill()

    def programs():
        return [p for p in psutil.Process(children[0].pid).children() if p.name() == "sleep"]

    children = []
    async with candidate("a", on_started_leading=job, shutdown_grace=0.2).running():
        await eventually(lambda: children and len(programs()) == 2)
        pipeline = programs()
    assert not any(map(is_running, pipeline))
    await children[0].communicate()


async def test_a_child_of_an_uninterrupted_block_and_one_of_a_cleanup_may_finish(candidate):
    async def status_of_a_short_child():
        child = await shell("echo ready; sleep 0.3")
        started.set()
        await child.communicate()
        return child.returncode

    async def job(term):
        try:
            async with term.uninterrupted():
                statuses.append(await status_of_a_short_child())
        finally:
            statuses.append(await status_of_a_short_child())

    started, statuses = asyncio.Event(), []
    async with candidate("a", on_started_leading=job).running():
        await started.wait()
    assert statuses == [0, 0]


async def test_the_child_of_a_failed_job_ends_before_the_next_try(candidate):
    async def job(term):
        earlier.extend(child.returncode for child in children)
        children.append(await shell("echo ready; exec sleep 600"))
        if len(children) == 1:
            raise KeyError

    a, children, earlier = candidate("a"), [], []
    a.job(job, on_error="restart")
    async with a.running():
        await eventually(lambda: len(children) == 2)
    assert earlier == [-signal.SIGTERM]
    for child in children:
        await child.communicate()


async def test_a_child_that_has_ended_is_forgotten_and_other_codes_child_is_left_alone(
    fake, caplog
):
    outside = await shell("echo ready; exec sleep 600")
    async with leader("work", backend=fake):
        assert (await anyio.run_process(["echo", "hello"])).stdout == b"hello\n"
    assert (outside.returncode, caplog.messages) == (None, [])
    outside.kill()
    await outside.communicate()


@pytest.mark.parametrize("way", ["kill", "terminate", "send_signal"])
async def test_the_pipeline_of_a_shell_that_its_job_killed_ends_before_the_next_try(candidate, way):
    async def job(term):
        if pipeline:
            still_running.append([each for each in pipeline if is_running(each)])
            return
        child = await asyncio.create_subprocess_shell("sleep 60 | sleep 60")
        await eventually(lambda: len(psutil.Process(child.pid).children()) == 2)
        pipeline.extend(psutil.Process(child.pid).children())
        getattr(child, way)(*[signal.SIGUSR1] if way == "send_signal" else [])
        await child.wait()
        raise TimeoutError

    a, pipeline, still_running = candidate("a"), [], []
    a.job(job, on_error="restart")
    async with a.running():
        await eventually(lambda: still_running)
    assert still_running == [[]]


async def test_the_child_of_a_cancelled_run_gets_sigterm_though_its_cleanup_waits_for_it(candidate):
    a, children = candidate("a", shutdown_grace=5), []

    @a.schedule("@yearly")
    async def dump(run):
        children.append(await shell("echo ready; exec sleep 600"))
        try:
            await asyncio.create_task(children[0].wait())
        finally:
            await children[0].wait()

    async with a.running():
        await a.schedules["dump"].trigger()
        await eventually(lambda: children)
        await a.schedules["dump"].cancel()
        await children[0].communicate()
    assert children[0].returncode == -signal.SIGTERM
