"""`leader()` as a lock, on the fake cluster and virtual time."""

import asyncio
import enum
import gc
import json
import uuid
from collections import Counter

import pytest

from aioleader import BackendError, ConfigurationError, LeadershipLost, leader
from aioleader._core.lock_names import lock_lease_name
from aioleader._election import lock, lock_store
from aioleader._runtime.memory import MOST_LEASES
from aioleader._runtime.process import signals
from aioleader.backends._base import provider_of
from aioleader.backends._memory import MemoryStore
from aioleader.testing import FakeCluster

pytestmark = pytest.mark.looptime


def now():
    return asyncio.get_running_loop().time()


def leases(fake):
    return provider_of(fake).leases().records


@pytest.fixture
def take(fake):
    """`await take(seconds)` holds the lock for so long, and returns the term's token."""

    async def take(seconds=0, name="work", **options):
        async with leader(name, backend=fake, **options) as term:
            await asyncio.sleep(seconds)
            return term.token

    return take


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0.1)
    return task


# Keys.


class Tier(str, enum.Enum):  # noqa: UP042  Its `str()` differs from its value.
    GOLD = "gold"


@pytest.mark.parametrize(
    ("held", "asked"), [("ACME", "ACME"), (42, "42"), (Tier.GOLD, "gold"), (0, "0"), ("", "")]
)
async def test_one_key_is_one_lock(take, held, asked):
    holder = await started(take(5, key=held, identity="other"))
    with pytest.raises(TimeoutError, match=f"for the key '{asked}'"):
        await take(key=asked, acquire_timeout=0)
    await holder


async def test_keys_and_names_that_differ_in_any_way_are_different_locks(take):
    keys = [None, "", "acme", "ACME", "acme ", "\udc80", "日本", "x" * 10**6, "x" * 10**6 + "y", -1]
    names = ["work", "a" * 214 + ".b", "a" * 252 + "b", "a" * 253]
    await asyncio.gather(*(take(5, name, key=key) for key in keys for name in names))
    assert now() == pytest.approx(5)


@pytest.mark.parametrize("key", [True, 1.5, b"a", uuid.UUID(int=1), 10**5000], ids=type)
def test_a_key_of_another_kind_is_refused_with_the_remedy(key):
    with pytest.raises(ConfigurationError, match=r"key= .* pass"):
        leader("work", key=key)


async def test_the_lease_of_a_key_has_a_fixed_name_and_shows_the_key(fake, take):
    await take(name="export", key="ACME")
    ((name, record),) = leases(fake).items()
    assert name == "export.lock-a454811d357060562f4fd44f3c55bf61"
    annotation = record.source["metadata"]["annotations"]["aioleader/key"]
    assert json.loads(annotation) == {"v": 1, "name": "export", "key": "ACME"}


async def test_a_lock_with_a_key_logs_nothing_at_info_when_all_goes_well(take, caplog):
    caplog.set_level("INFO")
    await asyncio.gather(take(1, key=1), take(1, key=1, identity="other"))
    assert not caplog.messages
    await take()
    assert "leading as" in caplog.text


async def test_a_keyed_term_has_no_checkpoints(fake):
    async with leader("work", key=1, backend=fake) as term:
        for call in (term.save("cursor", 1), term.load("cursor")):
            with pytest.raises(RuntimeError, match="has no checkpoints"):
                await call
        assert term.valid


async def test_the_leases_of_keys_are_deleted_some_seconds_after_use(fake, take):
    first, *_ = [await take(key=key) for key in [*range(100), None]]
    await asyncio.sleep(4)
    assert len(leases(fake)) == 101
    await asyncio.sleep(3)
    assert list(leases(fake)) == ["work"]
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert await take(key=0, acquire_timeout=0) > first


async def test_a_lease_that_another_has_acquired_since_is_not_deleted(fake, take):
    await take(key=1)
    await take(60, key=1, identity="other")


@pytest.mark.parametrize("steps", range(8))
async def test_a_call_that_is_cancelled_at_any_moment_leaves_nothing_behind(fake, take, steps):
    call = asyncio.create_task(take(key=1))
    for _ in range(steps):
        await asyncio.sleep(0)
    call.cancel()
    await asyncio.sleep(10)
    assert (leases(fake), lock._queues, lock._entered) == ({}, {}, set())
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_deletion_that_fails_is_tried_again(fake, take, monkeypatch, caplog):
    async def delete(*arguments, **options):
        if errors:
            raise errors.pop()
        return await real_delete(*arguments, **options)

    errors = [BackendError("starting", refused=True), BackendError("down")]
    real_delete = MemoryStore.delete
    monkeypatch.setattr(MemoryStore, "delete", delete)
    await take(key=1)
    await asyncio.sleep(16)
    assert (leases(fake), caplog.messages) == ({}, [])


async def test_a_waiter_waits_a_duration_after_someone_else_deletes_a_held_lease(fake, take):
    holder = await started(take(60, key=1, identity="a"))
    waiter = await started(take(key=1))
    fake.cut_off("a")
    name = lock_lease_name("work", "1")
    provider_of(fake).leases().delete(name, leases(fake)[name])
    await waiter
    assert now() > 15
    await asyncio.gather(holder, return_exceptions=True)


@pytest.mark.parametrize("key", [None, 1])
async def test_the_wait_after_a_deletion_outlasts_the_call_that_saw_it(fake, take, key):
    holder = await started(take(60, key=key, identity="a"))
    first = await started(take(key=key, acquire_timeout=1))
    second = await started(take(key=key))
    fake.cut_off("a")
    provider_of(fake).leases().delete(*next(iter(leases(fake).items())))
    with pytest.raises(TimeoutError, match="its last holder may still work"):
        await first
    await second
    assert now() == pytest.approx(15.3, abs=0.1)
    await asyncio.gather(holder, return_exceptions=True)


@pytest.mark.parametrize("is_queued", [True, False], ids=["queued", "later"])
async def test_calls_for_many_other_keys_do_not_end_the_wait_after_a_deletion(
    fake, take, is_queued
):
    async def use_other_keys():
        for key in range(MOST_LEASES):
            await take(key=key)

    holder = await started(take(60, key="x", identity="a"))
    first = await started(take(key="x", acquire_timeout=2))
    if is_queued:
        await use_other_keys()
        second = await started(take(key="x"))
    fake.cut_off("a")
    name = lock_lease_name("work", "x")
    provider_of(fake).leases().delete(name, leases(fake)[name])
    with pytest.raises(TimeoutError, match="its last holder may still work"):
        await first
    if not is_queued:
        del first  # Its traceback refers to what the call has learned.
        await use_other_keys()
        gc.collect()
        second = take(key="x")
    await second
    assert now() > 15
    await asyncio.gather(holder, return_exceptions=True)


async def test_no_call_starts_beside_a_block_of_its_own_loop_that_is_still_cleaning_up(fake, take):
    async def hold():
        async with leader("work", backend=fake):
            try:
                await asyncio.sleep(60)
            finally:
                await asyncio.sleep(3)

    holder = await started(hold())
    await asyncio.sleep(3)
    provider_of(fake).leases().delete("work", leases(fake)["work"])
    await asyncio.sleep(0.1)
    with pytest.raises(TimeoutError, match="another task of this process"):
        await take(acquire_timeout=0)
    with pytest.raises(LeadershipLost):
        await holder


# Giving up.


async def crash_a_holder(fake, take):
    holder = await started(take(60, identity="crashed"))
    fake.kill("crashed")
    await asyncio.gather(holder, return_exceptions=True)


@pytest.mark.parametrize("timeout", [0, 3])
async def test_a_short_timeout_outlasts_a_holder_that_crashed_long_ago(fake, take, timeout):
    await crash_a_holder(fake, take)
    await asyncio.sleep(100)
    await take(acquire_timeout=timeout)
    assert now() == pytest.approx(115, abs=0.2)


async def test_repeated_attempts_succeed_one_duration_after_a_crash(fake, take):
    await crash_a_holder(fake, take)
    for _ in range(15):
        with pytest.raises(TimeoutError, match="'crashed' leads"):
            await take(acquire_timeout=0)
        await asyncio.sleep(1.001)
    await take(acquire_timeout=0)
    assert now() < 15.2


@pytest.mark.parametrize("timeout", [0, 3])
async def test_an_outage_raises_a_backend_error_in_every_waiting_call(fake, take, timeout):
    fake.cut_off("me")
    calls = (take(identity="me", acquire_timeout=timeout) for _ in range(3))
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [BackendError] * 3
    assert "cut off" in str(errors[0])
    assert now() == pytest.approx(timeout, abs=0.01)


@pytest.mark.parametrize(("timeout", "ends_at"), [(0, 6), (3, 4)])
async def test_a_backend_that_hangs_raises_a_backend_error(take, monkeypatch, timeout, ends_at):
    monkeypatch.setattr(MemoryStore, "read", lambda *_, **__: asyncio.Event().wait())
    with pytest.raises(BackendError, match="answer"):
        await take(acquire_timeout=timeout)
    assert now() == pytest.approx(ends_at, abs=0.01)


@pytest.mark.parametrize("eligible", [None, lambda: asyncio.sleep(0, True)])
async def test_a_call_stops_for_sigterm_while_it_lets_other_processes_go_first(take, eligible):
    await asyncio.gather(take(1, identity="other"), take())
    call = asyncio.create_task(take(60, eligible=eligible))
    await asyncio.sleep(0.001)
    (receiver,) = signals._receivers
    receiver.stop()
    with pytest.raises(LeadershipLost):
        await call


async def test_a_timeout_shorter_than_a_request_still_gets_a_free_lock(take, monkeypatch):
    monkeypatch.setattr(MemoryStore, "read", lambda *_, **__: asyncio.sleep(0.3))
    assert await take(acquire_timeout=0.001)


# Turns.


async def test_the_calls_of_one_process_get_the_lock_in_order_of_arrival(take):
    calls = [await started(take(1)) for _ in range(8)]
    calls.pop(3).cancel()
    with pytest.raises(TimeoutError, match="another task of this process"):
        await take(acquire_timeout=0)
    tokens = await asyncio.gather(*calls)
    assert tokens == sorted(tokens)
    assert not lock._queues


async def test_an_ineligible_call_holds_up_no_other(take):
    ineligible = await started(take(eligible=lambda: asyncio.sleep(0, False)))
    assert await take(acquire_timeout=1)
    ineligible.cancel()
    await asyncio.wait([ineligible])


@pytest.mark.parametrize(
    ("options", "second"),
    [
        ({}, type(None)),
        ({"eligible": lambda: asyncio.sleep(0, True)}, type(None)),
        ({"acquire_timeout": 0}, TimeoutError),
    ],
)
async def test_on_the_standalone_backend_the_calls_of_one_loop_exclude_each_other(options, second):
    async def take():
        async with leader("work", key=1, backend="standalone", **options):
            steps.append("in")
            await asyncio.sleep(1)
            steps.append("out")

    steps = []
    results = await asyncio.gather(take(), take(), return_exceptions=True)
    assert [type(each) for each in results] == [type(None), second]
    assert set(steps[::2]) == {"in"}
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_eighteen_contenders_under_six_identities_each_get_their_share(take):
    turns = Counter()

    async def contend(identity, number):
        while now() < 20:
            await take(0.1, identity=identity)
            turns[identity, number] += 1

    await asyncio.gather(*(contend(each, number) for each in "abcdef" for number in range(3)))
    assert min(turns.values()) >= turns.total() / 18 / 5


# Calling again and again.


async def test_a_lock_that_is_taken_in_a_loop_records_events_for_ten_terms_a_minute(
    take, monkeypatch
):
    events = []
    monkeypatch.setattr(MemoryStore, "record_event", lambda *event: events.append(event))
    for _ in range(30):
        await take()
        await take(key=1)
    assert len(events) == 2 * 10
    await asyncio.sleep(60)
    await take()
    assert len(events) == 2 * 11


async def test_a_new_backend_for_each_call_keeps_only_a_few_open():
    for _ in range(30):
        async with leader("work", key=1, backend=FakeCluster()):
            await asyncio.sleep(0.02)
    await asyncio.sleep(0.5)
    assert len(lock_store._lingering) == lock_store.MOST_KEPT_OPEN


async def test_a_cancel_while_the_last_call_closes_the_backend_leaves_no_lease_of_a_key(
    fake, take, monkeypatch
):
    monkeypatch.setattr(lock_store, "_loop_cancels_at_exit", lambda: False)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(take(key=1), lock_store.DELETE_AT_EXIT_AFTER / 2)
    assert not leases(fake)
