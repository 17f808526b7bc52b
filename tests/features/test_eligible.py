"""The `eligible` check, on virtual time at 15/10/2 s unless it blocks a thread."""

import asyncio
import contextvars
import itertools
import threading

import pytest

from aioleader import LossReason, leader
from aioleader.backends._memory import MemoryStore

virtual = pytest.mark.looptime


class Check:
    def __init__(self, answer):
        self.answer, self.calls = answer, 0

    async def __call__(self):
        self.calls += 1
        return self.answer


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@virtual
async def test_a_candidate_acquires_only_after_its_eligible_check_passes(start, candidate, diary):
    check = Check(False)
    assert candidate("a", eligible=check).report().eligible is None
    a = await start("a", eligible=check)
    await asyncio.sleep(9)
    assert (diary, a.report().eligible, check.calls) == ([], False, 5)
    check.answer = True
    await asyncio.sleep(2)
    assert diary.at["a starts"] == 10
    assert a.report().eligible is True


@virtual
async def test_a_leader_steps_down_after_three_failed_eligible_checks_in_a_row(start, diary):
    check = Check(True)
    a = await start("a", eligible=check, cleanup=1)
    await start("b")
    term = a.term
    await asyncio.sleep(1)
    for answer, lasts in [(False, 4), (True, 2), (False, 10)]:
        check.answer = answer
        await asyncio.sleep(lasts)
    assert diary.at["a is cancelled"] == 12
    assert diary.at["b starts"] == 13
    assert term.reason is LossReason.INELIGIBLE


@virtual
async def test_an_eligible_check_that_alternates_causes_no_preemption_and_no_step_down(
    start, diary
):
    def flipping():
        answers = itertools.cycle([True, False])

        async def check():
            return next(answers)

        return check

    await start("holder", rank=1, eligible=flipping())
    await asyncio.sleep(10)
    await start("favourite", rank=0, preempt_after=10, eligible=flipping())
    await asyncio.sleep(300)
    assert diary == ["holder starts"]


@virtual
async def test_with_nobody_eligible_nobody_leads_and_each_says_why(start, fake, caplog):
    async def raises():
        raise KeyError("cache")

    await start("a", eligible=Check(False))
    await start("b", eligible=raises)
    await start("c", eligible=asyncio.Event().wait)
    await asyncio.sleep(120)
    assert fake.holder("work") is None
    said = "work: nobody leads, and this replica is not eligible: its eligible= check "
    assert sorted(each for each in warnings(caplog) if "nobody leads" in each) == [
        f"{said}raised KeyError",
        f"{said}says no",
        f"{said}took more than 2 s",
    ]
    assert len(warnings(caplog)) == 5


@virtual
async def test_an_ineligible_follower_of_a_leader_gives_no_warning(start, caplog):
    await start("a")
    await start("b", eligible=Check(False))
    await asyncio.sleep(120)
    assert warnings(caplog) == []


@virtual
async def test_a_slow_eligible_check_delays_no_handover(start, diary):
    async def slow():
        await asyncio.sleep(1.9)
        return True

    a = await start("a")
    await start("b", eligible=slow)
    await asyncio.sleep(4.5)
    await a.resign()
    await asyncio.sleep(0.1)
    assert diary.at["b starts"] == 4.5


@virtual
async def test_an_eligible_check_that_ignores_cancellation_is_not_called_again_and_delays_no_exit(
    candidate,
):
    calls, done = [], asyncio.Event()

    async def stubborn():
        calls.append(asyncio.current_task())
        while not done.is_set():
            try:
                await done.wait()
            except asyncio.CancelledError:
                continue

    async with candidate("a", eligible=stubborn).running():
        await asyncio.sleep(60)
    assert (len(calls), asyncio.get_running_loop().time()) == (1, pytest.approx(61, abs=0.1))
    done.set()
    await calls[0]


@virtual
async def test_a_sync_eligible_check_runs_in_a_thread_with_the_callers_context(fake):
    zone, seen = contextvars.ContextVar("zone"), []
    zone.set("west")

    def check():
        seen.append((zone.get(), threading.current_thread() is threading.main_thread()))
        return True

    async with leader("work", backend=fake, eligible=check):
        assert seen[0] == ("west", False)


@virtual
async def test_a_lambda_around_an_async_eligible_check_is_awaited(fake):
    check = Check(False)
    with pytest.raises(TimeoutError, match="not eligible: its eligible= check says no"):
        await leader("work", backend=fake, eligible=lambda: check(), acquire_timeout=0).__aenter__()


@virtual
async def test_on_the_standalone_backend_the_eligible_check_runs_each_retry_period():
    check = Check(False)
    asyncio.get_running_loop().call_later(3, setattr, check, "answer", True)
    async with leader("work", backend="standalone", eligible=check):
        assert asyncio.get_running_loop().time() == pytest.approx(4, abs=0.01)


async def test_a_sync_eligible_check_that_blocks_takes_one_thread_and_delays_no_release(
    candidate, fake
):
    unblock, calls = threading.Event(), []

    def check():
        calls.append(1)
        return a.is_leader is False or unblock.wait()

    a = candidate("a", eligible=check, lease_duration=90, retry_period=0.05)
    try:
        async with a.running():
            await a.leading.wait()
            term = a.term
            await anext(each async for each in a.changes() if each.holder is None)
            before = len(calls)
            await asyncio.sleep(0.3)
            assert (len(calls), term.reason) == (before, LossReason.INELIGIBLE)
        assert fake.holder("work") is None
    finally:
        unblock.set()


@virtual
async def test_each_slow_call_of_the_eligible_check_counts_as_one_failure(start, diary):
    calls = itertools.count(1)

    async def check():
        try:
            return next(calls) not in (3, 4) or await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)

    await start("a", eligible=check)
    await asyncio.sleep(60)
    assert diary == ["a starts"]


@virtual
async def test_a_sync_eligible_check_that_raises_stop_iteration_is_called_again(fake, caplog):
    answers = iter([iter([]), iter([True])])
    timings = {"lease_duration": 90, "retry_period": 0.2, "acquire_timeout": 30}
    async with leader(
        "work", backend=fake, eligible=lambda: next(next(answers, iter([True]))), **timings
    ) as term:
        assert term.valid
    assert "its eligible= check raised RuntimeError" in caplog.text


async def test_repeated_leader_calls_start_no_second_thread_for_a_blocked_eligible_check(fake):
    unblock, calls = threading.Event(), []

    def check():
        calls.append(1)
        return unblock.wait()

    try:
        for _ in range(5):
            with pytest.raises(TimeoutError, match="not eligible"):
                await leader(
                    "work", backend=fake, eligible=check, acquire_timeout=0.05
                ).__aenter__()
        assert len(calls) <= 1
    finally:
        unblock.set()
    async with leader("work", backend=fake, eligible=check, acquire_timeout=30) as term:
        assert term.valid


@virtual
async def test_a_passed_eligible_check_sends_no_request_before_the_backend_is_ready(
    fake, monkeypatch
):
    async def read(store, name, **_):
        reads.append(asyncio.get_running_loop().time())

    reads = []
    monkeypatch.setattr(MemoryStore, "prepare", lambda _: asyncio.sleep(7))
    monkeypatch.setattr(MemoryStore, "read", read)
    async with leader("work", backend=fake, eligible=Check(True)):
        assert reads == [7]
