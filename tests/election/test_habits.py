"""What users write without reading the manual, on virtual time."""

import asyncio
import contextlib
import threading
import time

import attrs
import pytest

from aioleader import ConfigurationError, LeadershipLost, LossReason, leader
from aioleader.testing import FakeCluster
from tests.support.fake_lease import FakeLease

pytestmark = pytest.mark.looptime


async def test_a_loop_around_lead_lets_the_election_end(candidate):
    async def retry():
        for _ in range(10_000):
            with contextlib.suppress(LeadershipLost):
                async with a.lead():
                    await asyncio.Event().wait()

    async with candidate("a").running() as a:
        loop = asyncio.create_task(retry())
        await asyncio.sleep(1)
    with pytest.raises(RuntimeError, match="not running"):
        await loop


def ask_to_resign(fake):
    lease = FakeLease(fake, "work")
    lease.write(attrs.evolve(lease.record, resign=lease.record.term_annotation.term))


async def lead_until_asked_to_resign(fake):
    with pytest.raises(LeadershipLost) as lost:
        async with leader("work", backend=fake):
            ask_to_resign(fake)
            await asyncio.Event().wait()
    assert lost.value.reason is LossReason.RESIGNED


async def test_a_loop_around_leader_backs_off_after_a_resignation(fake, diary):
    await lead_until_asked_to_resign(fake)
    with pytest.raises(TimeoutError):
        async with leader("work", backend=fake, acquire_timeout=0):
            pass
    for name in ("other", "work"):
        async with leader(name, backend=fake):
            diary(name)
    assert diary.at == {"other": 0, "work": 15}


async def test_a_loop_around_leader_backs_off_only_until_another_has_led(fake, diary):
    await lead_until_asked_to_resign(fake)
    fake.hand_over("work")
    asyncio.get_running_loop().call_later(1, fake.release, "work")
    async with leader("work", backend=fake):
        diary("again")
    assert diary.at["again"] == 1


async def test_a_loop_that_calls_leader_in_new_tasks_backs_off_after_a_resignation(fake, diary):
    async def lead(**options):
        async with leader("work", backend=fake, **options):
            diary(options.get("identity"))

    await asyncio.create_task(lead_until_asked_to_resign(fake))
    again = asyncio.create_task(lead())
    await asyncio.sleep(5)
    assert diary == []
    await lead(identity="another")
    await again
    assert diary.at == {"another": 5, None: 5}


async def test_a_leader_call_that_was_already_waiting_does_not_back_off_after_a_resignation(fake):
    async def wait():
        await asyncio.sleep(1)
        async with leader("work", backend=fake):
            pass

    waiting = asyncio.create_task(wait())
    with pytest.raises(LeadershipLost):
        async with leader("work", backend=fake):
            await asyncio.sleep(2)
            ask_to_resign(fake)
            await asyncio.Event().wait()
    await waiting
    assert asyncio.get_running_loop().time() == pytest.approx(2, abs=0.05)


async def test_one_name_can_be_led_on_two_clusters_at_once(fake):
    async with leader("x", backend=fake) as here, leader("x", backend=FakeCluster()) as there:
        assert (here.valid, there.valid) == (True, True)


@pytest.mark.parametrize("namespace", [None, "default"])
@pytest.mark.parametrize("standalone", [False, True])
async def test_a_nested_leader_call_for_the_same_lease_is_refused_however_it_is_spelled(
    fake, namespace, standalone
):
    backend = "standalone" if standalone else fake
    async with leader("x", backend=backend) as term:
        with pytest.raises(RuntimeError, match="inside itself"):
            async with leader("x", backend=backend, namespace=namespace):
                pass
        assert term.valid


def test_using_the_leading_event_as_a_bool_raises(candidate):
    with pytest.raises(TypeError, match="is_leader"):
        bool(candidate("a").leading)


@pytest.mark.parametrize("others", [[], [ValueError()]], ids=["alone", "with another error"])
async def test_a_failed_term_check_in_a_task_group_raises_plain_leadership_lost(
    fake, suspend, others
):
    async def check():
        term.check()

    async def fail(error):
        raise error

    with pytest.raises(ExceptionGroup if others else LeadershipLost):
        async with leader("work", backend=fake) as term, asyncio.TaskGroup() as group:
            suspend(11)
            for coroutine in [check(), *map(fail, others)]:
                group.create_task(coroutine)


def spin(term, started):
    """Return whether the term was still valid when the thread was told to stop."""
    started.set()
    give_up_at = time.monotonic() + 30
    while not term.stopping:
        if time.monotonic() > give_up_at:
            raise TimeoutError
        time.sleep(0.001)
    return term.valid


@pytest.mark.looptime(False)
@pytest.mark.parametrize("cause", ["resign", "cancel"])
async def test_a_thread_learns_that_it_should_stop_while_its_term_is_valid(candidate, cause):
    async def block():
        async with a.lead() as term:
            assert not term.stopping
            await term.to_thread(lambda: valid.append(spin(term, started)))

    started, valid = threading.Event(), []
    async with candidate("a", lease_duration=120).running() as a:
        task = asyncio.create_task(block())
        await asyncio.to_thread(started.wait)
        if cause == "resign":
            await a.resign()
        else:
            task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    assert valid == [True]


@pytest.mark.looptime(False)
async def test_to_thread_passes_keywords_and_refuses_an_async_function(fake):
    async with leader("work", backend=fake) as term:
        assert await term.to_thread(dict, fn=1) == {"fn": 1}
        with pytest.raises(ConfigurationError, match="await it"):
            await term.to_thread(asyncio.sleep, 0)
