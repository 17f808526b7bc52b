"""How `status --watch` and `resign` judge holders and ride out failures, on virtual time."""

import asyncio
import time
from contextlib import asynccontextmanager
from unittest.mock import Mock

import anyio
import attrs
import click
import pytest

from aioleader import BackendError
from aioleader._cli.lease_status import LeaseStatus
from aioleader._cli.monitor import LeaseMonitor
from aioleader._cli.resign.command import _resign
from aioleader._cli.retries import probing, retrying
from aioleader._core.record import Record, Spec, TermAnnotation, format_time
from aioleader._core.store import NameFilter
from aioleader.backends._base import provider_of
from aioleader.testing import FakeCluster
from tests.cli.leases import failing_first
from tests.support.fake_lease import FakeLease

pytestmark = pytest.mark.looptime

skewed = pytest.mark.parametrize("skew", [-600, 0, 600])


def now():
    return asyncio.get_running_loop().time()


@pytest.fixture
def fake():
    return FakeCluster()


@pytest.fixture
def holder(fake):
    """`await holder(skew, seconds)` starts a holder whose clock is off, and that then dies."""
    lease, wall = FakeLease(fake, "job"), time.time()

    def write(skew):
        spec = Spec("a", 15, format_time(wall + skew), format_time(wall + skew + now()))
        claim = TermAnnotation("t-1", 1, 15, "a")
        lease.write(attrs.evolve(lease.record or Record(), spec=spec, term_annotation=claim))

    async def start(skew, seconds):
        write(skew)
        for at in range(2, seconds + 1, 2):
            asyncio.get_running_loop().call_later(at, write, skew)

    return start


@asynccontextmanager
async def monitored(fake):
    """Yields the time and status of each change of state."""
    changes = []

    def listen(updates):
        for _, _, status in updates:
            if not changes or changes[-1][1].state != status.state:
                changes.append((now(), status))

    async with provider_of(fake).open(None, "onlooker") as store:
        monitor = LeaseMonitor(store, NameFilter(), await store.list(NameFilter(), timeout=1))
        task = asyncio.create_task(monitor.run(listen))
        yield changes
        task.cancel()


@skewed
@pytest.mark.parametrize("lives", [0, 60])
async def test_a_holder_is_stale_a_duration_after_its_last_renewal_was_seen(
    fake, holder, skew, lives
):
    await holder(skew, lives)
    async with monitored(fake) as changes:
        await asyncio.sleep(120)
    assert [status.state for _, status in changes] == ["held", "stale"]
    at, status = changes[1]
    assert lives + 15 < at <= lives + 17
    if lives:
        assert (status.held_for, status.renewed_ago) == pytest.approx((at, at - lives), abs=0.1)


async def test_a_holder_does_not_become_stale_while_we_cannot_reach_the_backend(
    fake, holder, caplog
):
    await holder(0, 120)
    async with monitored(fake) as changes:
        fake.cut_off("onlooker")
        await asyncio.sleep(60)
        fake.heal("onlooker")
        await asyncio.sleep(30)
    assert [status.state for _, status in changes] == ["held"]
    assert [line[:10] for line in caplog.messages] == ["cannot see", "the backen"]


async def test_a_renewal_costs_the_same_among_many_leases(fake, monkeypatch):
    for n in range(100):
        fake.hand_over(f"job-{n}")
    async with monitored(fake):
        await asyncio.sleep(1.5)
        monkeypatch.setattr(LeaseStatus, "by_clock", judged := Mock(wraps=LeaseStatus.by_clock))
        for n in range(100):
            fake.hand_over(f"job-{n}")
            await asyncio.sleep(0.01)
    assert 100 <= judged.call_count < 500


async def why_resign_fails(fake):
    where = Mock(namespace=None, **{"choose.return_value.backend": fake})
    with pytest.raises(click.ClickException) as failure:
        await _resign(where, "job", 60, as_json=False)
    return failure.value.message


@skewed
@pytest.mark.parametrize(("lives", "why"), [(0, "has not renewed for"), (90, "still be cleaning")])
async def test_resign_tells_a_dead_holder_from_a_slow_one(fake, holder, skew, lives, why):
    await holder(skew, lives)
    assert why in await why_resign_fails(fake)


async def test_resign_does_not_blame_the_holder_for_its_own_outage(fake, holder):
    await holder(0, 90)
    asyncio.get_running_loop().call_later(1, fake.cut_off, "")
    assert "cannot see what became of the Lease (cut off" in await why_resign_fails(fake)


@pytest.mark.parametrize(
    ("error", "calls", "seconds"),
    [
        (BackendError("down", status=503), 13, 9.5),
        (BackendError("busy", status=429, retry_after=4), 3, 8),
        (BackendError("busy", status=429, retry_after=3600), 1, 0),
        (BackendError("forbidden", status=403, refused=True), 13, 9.5),
        (BackendError("invalid", status=422, refused=True), 1, 0),
    ],
)
async def test_retries_are_bounded_and_obey_the_server(error, calls, seconds):
    request = failing_first(None, error, 100)
    with pytest.raises(BackendError):
        await retrying(request)
    assert (request.calls, now()) == (calls, pytest.approx(seconds))


async def test_a_request_outlasts_a_restart_of_the_server_and_says_once_why_it_waits(caplog):
    async def request():
        if now() < 6:
            raise BackendError("connection refused")
        if now() < 8:
            raise BackendError("forbidden", status=403, refused=True)
        return "answered"

    assert await probing(request) == "answered"
    assert caplog.messages == ["trying again for up to 10 s: connection refused"]


async def test_a_request_that_probes_a_right_does_not_retry_a_403():
    request = failing_first(None, BackendError("forbidden", status=403, refused=True), 100)
    with pytest.raises(BackendError):
        await probing(request)
    assert request.calls == 1


async def test_a_cancel_that_coincides_with_the_monitors_own_timer_ends_it(fake, monkeypatch):
    def keep_scope(seconds):
        scopes.append(real(seconds))
        return scopes[-1]

    async def follow():
        async with provider_of(fake).open(None) as store:
            monitor = LeaseMonitor(store, NameFilter(), await store.list(NameFilter(), timeout=1))
            await monitor.run(lambda _: None, until=lambda: now() > 10)

    scopes, real = [], anyio.move_on_after
    monkeypatch.setattr(anyio, "move_on_after", keep_scope)
    task = asyncio.create_task(follow())
    await asyncio.sleep(0.1)
    scopes[-1].cancel()  # As its timer does. The task has not woken when the cancel follows.
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
