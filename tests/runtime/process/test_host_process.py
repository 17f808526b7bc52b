"""What the process around an election does must not leak into it."""

import asyncio
import contextvars
import faulthandler
import threading

import pytest
from freezegun import freeze_time

from aioleader import Election, leader
from aioleader.backends._base import provider_of
from aioleader.backends._memory import MemoryStore
from tests.support.fake_lease import FakeLease

span = contextvars.ContextVar("span", default=None)


@pytest.mark.looptime
async def test_requests_run_in_an_empty_context_and_jobs_in_the_context_of_the_caller(
    candidate, monkeypatch
):
    async def write(store, name, record, **options):
        seen["request"].add(span.get())
        return await real_write(store, name, record, **options)

    async def job(term):
        seen["job"].add(span.get())

    seen, real_write = {"request": set(), "job": set()}, MemoryStore.write
    monkeypatch.setattr(MemoryStore, "write", write)
    a = candidate("a", on_started_leading=job)
    span.set("startup")
    async with a.running():
        span.set("a request")
        await asyncio.sleep(5)
        await a.resign()
        await asyncio.sleep(20)
    assert seen == {"request": {None}, "job": {"startup"}}


async def test_a_term_outlasts_frozen_time(fake):
    async with leader("work", backend=fake, lease_duration=60, retry_period=0.05) as term:
        lease = FakeLease(fake, "work")
        with freeze_time("2031-01-01", real_asyncio=True):
            version = lease.record.version
            while lease.record.version == version:
                await asyncio.sleep(0.05)
            assert term.valid
        assert term.valid


async def test_exit_on_goes_on_while_no_thread_can_start(fake, monkeypatch, caplog):
    def no_thread(*args, **kwargs):
        raise RuntimeError("can't start new thread")

    async def renewal():
        version = lease.record.version
        while lease.record.version == version:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.02)

    def watchdogs():
        return {each for each in threading.enumerate() if each.name == "aioleader watchdog"}

    monkeypatch.setattr(provider_of(fake), "may_exit", True)
    lease, armed, before = FakeLease(fake, "work"), [], watchdogs()
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *a, **k: armed.append(a))
    election = Election(
        "work", backend=fake, exit_on="overrun", lease_duration=600, retry_period=0.05
    )
    with monkeypatch.context() as shortage:
        shortage.setattr(threading.Thread, "start", no_thread)
        shortage.setattr(faulthandler, "dump_traceback_later", no_thread)
        async with election.running(), election.lead():
            await renewal()
            assert "cannot start the timer with which exit_on" in caplog.text
            assert (armed, watchdogs() - before) == ([], set())
            shortage.undo()
            await renewal()
            assert armed
            assert watchdogs() - before
            assert election.report().healthy
