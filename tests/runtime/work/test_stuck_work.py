"""Work that tries to outlive its term, on virtual time unless it needs a thread."""

import asyncio
import contextlib
import sys
from datetime import UTC, datetime

import pytest

from aioleader import LeadershipLost, leader
from aioleader._runtime import participant
from aioleader._runtime.terms import enforcer
from aioleader.backends._base import provider_of

pytestmark = pytest.mark.looptime


async def test_a_thread_from_outside_the_work_does_not_start_after_a_loss(fake, candidate, diary):
    a = candidate("a")
    a.job(diary.job("a", cleanup=3))
    async with a.running():
        await asyncio.sleep(1)
        term = a.term
        fake.hand_over("work")
        await asyncio.sleep(1)
        assert diary == ["a starts", "a is cancelled"]
        with pytest.raises(LeadershipLost):
            await term.to_thread(diary.append, "the thread ran")
    assert "the thread ran" not in diary


async def test_work_that_swallows_a_resignation_is_shown_when_the_grace_ends(candidate, caplog):
    async def stubborn(term):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(25)  # the stuck line

    async with candidate("a", on_started_leading=stubborn).running() as a:
        await asyncio.sleep(1)
        resigning = asyncio.create_task(a.resign())
        await asyncio.sleep(19)
        assert "# the stuck line" not in caplog.text
        await asyncio.sleep(2)
        assert "still runs after shutdown_grace" in caplog.text
        assert "# the stuck line" in caplog.text
        assert ("asyncio.wait_for" in caplog.text) == (sys.version_info < (3, 12))
        await resigning


async def test_exit_on_loss_also_exits_for_a_loss_that_follows_a_resignation(
    fake, candidate, diary, monkeypatch
):
    monkeypatch.setattr(provider_of(fake), "may_exit", True)
    monkeypatch.setattr("faulthandler.dump_traceback_later", lambda *args, **options: None)
    monkeypatch.setattr(participant, "end_process", lambda _, name, why: diary(why))
    a = candidate("a", exit_on="loss", on_stopped_leading=lambda: diary("stopped"))
    a.job(diary.job("a", cleanup=3))
    async with a.running():
        await asyncio.sleep(1)
        resigning = asyncio.create_task(a.resign())
        await asyncio.sleep(1)
        fake.hand_over("work")
        await resigning
        await asyncio.sleep(1)
        assert diary.count("stopped") == 1
        assert diary[-1] == "another writer changed the Lease"


async def test_exit_on_does_not_end_the_process_before_the_deadline(fake, candidate, monkeypatch):
    """A save in the same second as the last write moves the deadline, and not the expiry."""
    monkeypatch.setattr(provider_of(fake), "may_exit", True)
    exits = []
    monkeypatch.setattr(enforcer.backstop, "set", lambda owner, seconds: exits.append(seconds))
    fake.set_time(datetime(2027, 1, 1, tzinfo=UTC))
    a = candidate("a", exit_on="overrun", renew_deadline=14)
    async with a.running(), a.lead() as term:
        await asyncio.sleep(0.99)
        await term.save("cursor", 1)
        assert term.remaining < exits[-1] < 15 - 0.99


async def test_a_block_that_only_looked_cancelled_at_a_stop_is_cancelled_after_its_timeout(
    candidate, diary
):
    async def block():
        with contextlib.suppress(LeadershipLost, asyncio.CancelledError):
            async with a.lead():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await diary.job("step", cleanup=1)(None)
                await asyncio.Event().wait()
        diary("block ends")

    a = candidate("a", shutdown_grace=3)
    running = asyncio.create_task(a.run())
    await a.leading.wait()
    leading = asyncio.create_task(block())
    await asyncio.sleep(1.5)
    running.cancel()
    await asyncio.wait([running, leading])
    assert diary.at["block ends"].expected == pytest.approx(2, abs=0.11)


async def from_backlog():
    queue = asyncio.Queue()
    while True:
        queue.put_nowait(None)
        yield await asyncio.wait_for(queue.get(), 5)
        if sys.version_info >= (3, 12):  # There it would never yield to the event loop.
            await asyncio.sleep(0)


@pytest.mark.looptime(False)
async def test_a_wait_for_over_a_backlog_stops_in_a_child_task_too(fake, candidate):
    async def consume():
        async with contextlib.aclosing(from_backlog()) as messages:
            async for _ in messages:
                if fake.holder("work") == "a":
                    fake.hand_over("work")

    async def bystander():
        async with contextlib.aclosing(from_backlog()) as messages:
            async for _ in messages:
                if finished.is_set():
                    return

    finished = asyncio.Event()
    loop, outside = asyncio.get_running_loop(), asyncio.create_task(bystander())
    factory = loop.get_task_factory()
    async with candidate("a", lease_duration=2, retry_period=0.1).running() as a:
        with pytest.raises(LeadershipLost):
            async with a.lead(), asyncio.TaskGroup() as group:
                group.create_task(consume())
    assert loop.get_task_factory() is factory
    assert not outside.done()
    finished.set()
    await outside


async def test_a_wait_for_in_a_cleanup_is_not_cut_short(fake, candidate, diary):
    async def job(term):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.wait_for(asyncio.sleep(3), 5)
            diary("flushed")

    async with candidate("a", on_started_leading=job).running() as a:
        await asyncio.sleep(1)
        fake.cut_off(a)
        await asyncio.sleep(20)
    assert diary.at["flushed"] == 13


async def test_the_release_of_a_lock_in_an_outage_does_not_keep_a_lost_job_running(
    fake, candidate, diary
):
    """The process would be ended for that job, 14.25 s after the last renewal."""

    async def job(term):
        try:
            async with leader("row", backend=fake, identity="a", lease_duration=60):
                await diary.job("block", cleanup=3)(term)
        finally:
            diary("job ends")

    async with candidate("a", on_started_leading=job).running():
        await asyncio.sleep(1)
        fake.cut_off("a")
        await asyncio.sleep(20)
    assert (diary.at["block ends"], diary.at["job ends"]) == (13, 14)
