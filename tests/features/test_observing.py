"""Reports, listeners and logs, on virtual time."""

import asyncio
import contextlib
import contextvars
import logging

import attrs
import pytest

from aioleader import Report, leader

pytestmark = pytest.mark.looptime


async def test_the_report_names_the_holder_and_its_address(fake, candidate):
    a, b = candidate("a", address="http://a:80"), candidate("b")
    assert b.report() == Report(name="work", identity="b")
    async with a.running(), b.running():
        await asyncio.sleep(1)
        assert b.report() == Report(name="work", identity="b", holder="a", address="http://a:80")
        assert a.report() == attrs.evolve(b.report(), identity="a", is_leader=True)
        fake.hand_over("work")
        await asyncio.sleep(1)
        assert (b.report().holder, b.report().address) == ("outsider", None)
    assert b.report().holder is None


async def test_a_follower_that_is_cut_off_does_not_report_that_it_follows(fake, candidate):
    async with candidate("a").running(), candidate("b").running() as b:
        await asyncio.sleep(1)
        fake.cut_off(b)
        await asyncio.sleep(10)
        assert (b.report().holder, b.report().healthy) == (None, True)
        assert "cut off" in str(b.report().error)
        fake.heal(b)
        await asyncio.sleep(3)
        assert (b.report().holder, b.report().error) == ("a", None)


async def test_changes_yields_each_change_and_ends_with_the_election(fake, candidate):
    a = candidate("a")

    async def collect():
        return [(report.is_leader, report.holder) async for report in a.changes()]

    collector = asyncio.create_task(collect())
    await asyncio.sleep(1)
    async with a.running():
        await asyncio.sleep(30)
        fake.hand_over("work")
        await asyncio.sleep(30)
    assert await collector == [(False, None), (True, "a"), (False, "outsider"), (False, None)]
    assert await collect() == [(False, None)]


async def test_listeners_run_in_order_and_started_and_stopped_alternate(fake, candidate, diary):
    a = candidate(
        "a",
        on_started_leading=lambda term: diary("started"),
        on_stopped_leading=lambda: diary("stopped"),
    )

    @a.on_new_leader
    async def slow(identity):
        await asyncio.sleep(1)
        diary(identity)

    async with a.running():
        await asyncio.sleep(5)
        fake.hand_over("work")
        await asyncio.sleep(0.1)
        fake.release("work")
        await asyncio.sleep(0.1)
    assert diary == ["started", "a", "stopped", "outsider", "started", "a", "stopped"]


async def test_a_sync_stopped_listener_runs_before_the_release(fake):
    holders = []
    async with leader(
        "work",
        backend=fake,
        identity="a",
        on_stopped_leading=lambda: holders.append(fake.holder("work")),
    ):
        await asyncio.sleep(1)
    assert holders == ["a"]


async def test_listeners_that_raise_or_hang_cost_no_term(candidate, diary, caplog):
    a = candidate("a", on_started_leading=lambda term: 1 / 0)
    a.on_started_leading(lambda term: diary("next"))
    a.on_new_leader(lambda identity: asyncio.sleep(3600))
    async with a.running():
        await a.leading.wait()
        term = a.term
        await asyncio.sleep(100)
        assert a.term is term
    assert asyncio.get_running_loop().time() < 110
    assert diary == ["next"]
    assert "ZeroDivisionError" in caplog.text


async def test_a_listener_that_awaits_a_cancelled_task_holds_up_no_other(candidate, diary, caplog):
    a, task = candidate("a"), asyncio.create_task(asyncio.sleep(60))

    @a.on_stopped_leading
    async def stop_the_task():
        task.cancel()
        await task

    a.on_stopped_leading(lambda: diary("next"))
    async with a.running():
        await a.leading.wait()
    assert diary == ["next"]
    assert "in stop_the_task" in caplog.text


async def test_a_listener_may_leave_the_election(fake, candidate, diary):
    a, stack = candidate("a"), contextlib.AsyncExitStack()

    @a.on_stopped_leading
    async def shut_down():
        await stack.aclose()
        diary("left")

    await stack.enter_async_context(a.running())
    await asyncio.sleep(1)
    fake.hand_over("work")
    await asyncio.sleep(1)
    assert diary == ["left"]


async def test_a_listener_that_waits_for_the_election_to_end_is_cancelled(fake, candidate):
    a = candidate("a")
    task = asyncio.create_task(a.run())

    @a.on_stopped_leading
    async def shut_down():
        task.cancel()
        await task

    await asyncio.sleep(1)
    fake.hand_over("work")
    await asyncio.sleep(6)
    assert task.cancelled()
    assert len(asyncio.all_tasks()) == 1


@pytest.mark.parametrize("wrap", [lambda job: job, lambda job: lambda term: job(term)])
async def test_an_async_started_listener_is_a_job(fake, candidate, diary, wrap):
    async with candidate("a", on_started_leading=wrap(diary.job("a"))).running():
        await asyncio.sleep(1)
        fake.hand_over("work")
        await asyncio.sleep(1)
        assert diary == ["a starts", "a is cancelled", "a ends"]


async def test_jobs_see_the_context_in_which_the_election_was_entered(candidate, diary):
    tenant = contextvars.ContextVar("tenant")
    a = candidate("a")

    @a.job
    async def job(term):
        diary(tenant.get())

    tenant.set("acme")
    async with a.running():
        await asyncio.sleep(1)
    assert diary == ["acme"]


async def test_the_log_says_who_leads_why_we_wait_and_why_a_term_ended(fake, candidate, caplog):
    caplog.set_level(logging.INFO, "aioleader")
    fake.hand_over("work", to="evil\n\x1b[2J")
    async with candidate("a").running() as a:
        await asyncio.sleep(1)
        fake.release("work")
        await asyncio.sleep(1)
        token, so_far = a.term.token, len(caplog.records)
        await asyncio.sleep(100)
        assert len(caplog.records) == so_far  # Renewals are not logged.
        fake.cut_off(a)
        await asyncio.sleep(60)
        assert [each for each in caplog.messages[1:] if "far longer" not in each] == [
            r"work: waiting: evil\n\x1b[2J leads",
            f"work: leading as a, with token {token}",
            "work: backend request failed, retrying: cut off from the fake cluster",
            "work: lost leadership: no renewal was confirmed before the deadline "
            "(cut off from the fake cluster); cancelling the work",
        ]


async def test_of_two_replicas_with_one_identity_one_leads_and_the_clash_is_logged(
    candidate, caplog
):
    async with candidate("twin").running() as a, candidate("twin").running() as b:
        await asyncio.sleep(100)
        assert (a.is_leader, b.is_leader) == (True, False)
    assert caplog.text.count("under this replica's identity") == 1
