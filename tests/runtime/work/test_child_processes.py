"""Child processes that leader work starts through asyncio. These run on real time."""

import asyncio
import os
import signal
import subprocess
from collections import Counter
from contextvars import Context

import anyio
import psutil
import pytest

from aioleader import leader
from aioleader._runtime.work import procfs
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


async def background(command, **options):
    """Run a shell that starts `command` with `&` and exits. Return the program that it leaves."""
    child = await asyncio.create_subprocess_shell(
        f"{command} >/dev/null & echo $!", stdout=subprocess.PIPE, **options
    )
    return psutil.Process(int((await child.communicate())[0]))


@pytest.mark.parametrize("options", [{}, {"env": {}}, {"start_new_session": True}], ids=str)
async def test_a_program_that_a_shell_left_in_the_background_ends_before_the_release(fake, options):
    async with leader("work", backend=fake, shutdown_grace=600):
        program = await background("sleep 30", **options)
        assert is_running(program)
    assert not is_running(program)


@pytest.mark.parametrize("ignores_sigterm", [False, True])
async def test_the_workers_of_a_child_that_crashed_end_before_the_next_try(
    candidate, ignores_sigterm
):
    async def job(term):
        if workers:
            still_running.append([each for each in workers if is_running(each)])
            return
        trap = "trap '' TERM; " if ignores_sigterm else ""
        child = await asyncio.create_subprocess_shell(f"{trap}sleep 30 | sleep 30")
        await eventually(lambda: len(psutil.Process(child.pid).children()) == 2)
        workers.extend(psutil.Process(child.pid).children())
        os.kill(child.pid, signal.SIGKILL)  # As the kernel does when memory runs out.
        raise RuntimeError(await child.wait())

    a, workers, still_running = candidate("a", shutdown_grace=0.2), [], []
    a.job(job, on_error="restart")
    async with a.running():
        await eventually(lambda: still_running)
    assert still_running == [[]]


async def test_an_orphan_of_a_child_that_still_runs_ends_too(fake):
    async with leader("work", backend=fake, shutdown_grace=600):
        child = await asyncio.create_subprocess_shell(
            "echo $(sleep 30 >/dev/null & echo $!); exec sleep 30", stdout=subprocess.PIPE
        )
        orphan = psutil.Process(int(await child.stdout.readline()))
    assert not is_running(orphan)
    await child.communicate()


async def test_a_daemon_and_the_orphans_of_other_code_are_left_alone(fake, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    async with leader("other", backend=fake):
        spared = [await background("sleep 30")]
        spared.append(await asyncio.create_task(background("sleep 30"), context=Context()))

        async def block():
            async with leader("work", backend=fake):
                # It leaves the session only after its parent has exited, as daemon(3) does.
                daemon = await background(f"(read line <{gate}; exec setsid sleep 30)")
                gate.write_text("\n")
                await eventually(lambda: os.getsid(daemon.pid) == daemon.pid)
            return daemon

        spared.append(await asyncio.create_task(block(), context=Context()))
        assert all(map(is_running, spared))
    assert list(map(is_running, spared)) == [False, True, True]
    for each in spared[1:]:
        each.kill()


async def test_a_child_gets_the_environment_that_it_would_get_outside_work(fake, monkeypatch):
    async def environments():
        results = [await anyio.run_process(["env", "-0"], env=env) for env in (None, {"A": "b"})]
        return [
            {each for each in result.stdout.split(b"\0") if b"AIOLEADER_CHILD_" not in each}
            for result in results
        ]

    monkeypatch.setenv("TENANT", "acme")
    os.putenv("TENANT", "glöbex=1")  # This does not change `os.environ`.
    outside = await environments()
    async with leader("work", backend=fake):
        inside = await environments()
    assert [a ^ b for a, b in zip(inside, outside, strict=True)] == [set(), set()]
    assert "TENANT=glöbex=1".encode() in inside[0]


async def test_an_orphan_that_is_first_seen_during_its_exec_still_gets_sigterm(fake, monkeypatch):
    def environment(pid):
        reads[pid] += 1
        return read(pid) if reads[pid] > 5 else b""

    reads, read = Counter(), procfs.environment
    monkeypatch.setattr(procfs, "environment", environment)
    async with asyncio.timeout(20), leader("work", backend=fake, shutdown_grace=600):
        program = await background("sleep 30")
    assert not is_running(program)


async def test_an_unrelated_process_with_no_variables_neither_blocks_the_release_nor_is_named(
    fake, caplog
):
    async with leader("work", backend=fake):
        child = await asyncio.create_subprocess_exec("cat", stdin=subprocess.PIPE)
        unrelated = subprocess.Popen(["/bin/sleep", "30"], env={})
        await child.communicate(b"\n")
    assert (unrelated.poll(), caplog.messages) == (None, [])
    unrelated.kill()
    unrelated.wait()
