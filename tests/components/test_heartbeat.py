import asyncio
import logging
from datetime import UTC, datetime

import pytest

from aioleader import BackendError
from aioleader.heartbeat import NodeHeartbeat
from tests.components.virtual import now

pytestmark = pytest.mark.looptime

NODE = "/api/v1/nodes/edge"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/edge"


@pytest.fixture
def heartbeat(server, link):
    server.store(NODE, {"uid": "first"})
    return NodeHeartbeat("edge", backend=link)


def owners(server):
    return [owner["uid"] for owner in server.objects[LEASE]["metadata"].get("ownerReferences", [])]


def requests(link):
    """The requests since the last call."""
    calls, link.calls = link.calls, []
    return [f"{call.method} {call.resource}" for call in calls]


async def test_a_heartbeat_at_rest_sends_one_update_each_interval(heartbeat, link):
    async with heartbeat:
        await asyncio.sleep(1)
        assert requests(link) == ["GET leases", "GET nodes", "PUT leases"]
        link.fault = lambda call: 3.0
        await asyncio.sleep(34)
    await asyncio.sleep(60)
    assert link.times("PUT", "leases") == [10, 20, 30]
    assert len(link.calls) == 3


@pytest.mark.parametrize("attempts", [1, 3])
async def test_a_failed_heartbeat_is_tried_update_attempts_times(link, attempts):
    heartbeat = NodeHeartbeat("edge", update_attempts=attempts, backend=link)
    await heartbeat.beat()
    requests(link)
    link.fault = lambda call: 500
    with pytest.raises(BackendError, match="500"):
        await heartbeat.beat()
    assert requests(link).count("PUT leases") == attempts


async def test_a_beat_waits_out_the_403_of_a_server_that_is_starting(heartbeat, link):
    await heartbeat.beat()
    link.fault = lambda call: 403 if call.time < 1 else None
    await heartbeat.beat()
    assert heartbeat.healthy


async def test_an_unanswered_update_is_retried_on_a_new_connection(heartbeat, link):
    await heartbeat.beat()
    link.fault = lambda call: None if call.fresh else 1000.0
    await heartbeat.beat()
    assert now() == 10


async def test_a_conflict_rereads_and_keeps_what_others_wrote(heartbeat, server, link):
    await heartbeat.beat()
    other = {"kind": "ConfigMap", "uid": "other"}
    server.store(LEASE, {"labels": {"a": "b"}, "ownerReferences": [other]}, spec={})
    requests(link)
    await heartbeat.beat()
    assert requests(link) == ["PUT leases", "GET leases", "GET nodes", "PUT leases"]
    assert server.objects[LEASE]["metadata"]["labels"] == {"a": "b"}
    assert owners(server) == ["other", "first"]


@pytest.mark.parametrize("failing", ["GET", "PUT"])
async def test_reading_or_creating_the_lease_backs_off_and_gives_up_before_a_wait_of_over_1_s(
    heartbeat, link, failing
):
    link.fault = lambda call: 503 if call.method == failing else None
    with pytest.raises(BackendError, match="503"):
        await heartbeat.beat()
    assert link.times(failing, "leases") == [0, 0.1, 0.3, 0.7, 1.5]
    assert now() == 1.5


@pytest.mark.parametrize("fault", [403, 404, 1000.0])
async def test_the_heartbeat_renews_while_the_node_is_unreadable_and_adds_the_owner_later(
    heartbeat, server, link, fault
):
    link.fault = lambda call: fault if call.resource == "nodes" else None
    await heartbeat.beat()
    await heartbeat.beat()
    assert owners(server) == []
    link.fault = lambda call: None
    await heartbeat.beat()
    assert owners(server) == ["first"]


async def test_a_deleted_node_gets_no_lease_even_once_it_cannot_be_read(heartbeat, server, link):
    await heartbeat.beat()
    server.delete(NODE)
    server.delete(LEASE)
    for fault in (None, 500):
        link.fault = lambda call, fault=fault: fault if call.resource == "nodes" else None
        with pytest.raises(BackendError, match="Node edge was deleted"):
            await heartbeat.beat()
        assert LEASE not in server.objects


async def test_a_lease_made_while_a_known_node_is_unreadable_has_its_last_uid(
    heartbeat, server, link
):
    await heartbeat.beat()
    server.delete(LEASE)
    server.store(NODE, {"uid": "second"})
    link.fault = lambda call: 500 if call.resource == "nodes" else None
    await heartbeat.beat()
    assert owners(server) == ["first"]
    link.fault = lambda call: None
    await heartbeat.beat()
    assert owners(server) == ["second"]


async def test_a_lease_whose_node_was_deleted_gets_that_owner_so_that_it_is_collected(
    heartbeat, server
):
    await heartbeat.beat()
    server.delete(NODE)
    server.store(LEASE, {}, spec={})
    await heartbeat.beat()
    assert owners(server) == ["first"]


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda call: 500, BackendError), (lambda call: 1 / 0, ZeroDivisionError)]
)
async def test_the_heartbeat_continues_after_failures_and_reports_them(
    heartbeat, link, fault, error
):
    assert (heartbeat.healthy, heartbeat.last_success, heartbeat.last_error) == (False, None, None)
    began = datetime.now(UTC)
    async with heartbeat:
        await asyncio.sleep(1)
        success = heartbeat.last_success
        assert heartbeat.healthy
        assert success >= began
        link.fault = fault
        await asyncio.sleep(10)
        assert (heartbeat.healthy, heartbeat.last_success) == (False, success)
        assert isinstance(heartbeat.last_error, error)
        link.fault = lambda call: None
        await asyncio.sleep(10)
        assert (heartbeat.healthy, heartbeat.last_error) == (True, None)
        assert heartbeat.last_success > success


async def test_a_lasting_failure_is_warned_of_once(heartbeat, link, caplog):
    link.fault = lambda call: 500
    async with heartbeat:
        await asyncio.sleep(100)
    assert len([each for each in caplog.records if each.levelno >= logging.WARNING]) == 1


async def test_a_heartbeat_is_unhealthy_once_its_lease_has_expired(heartbeat):
    await heartbeat.beat()
    await asyncio.sleep(39)
    assert heartbeat.healthy
    await asyncio.sleep(2)
    assert not heartbeat.healthy


async def test_manual_beats_never_overlap_those_of_the_background_loop(heartbeat, link):
    link.fault = lambda call: 0.5
    async with heartbeat:
        await asyncio.gather(heartbeat.beat(), heartbeat.beat())
    assert link.most_in_flight == 1
    assert requests(link).count("PUT leases") == 3


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def refuse_owners(status):
    return lambda call: status if call.body and "ownerReferences" in call.body["metadata"] else None


@pytest.mark.parametrize("status", [400, 403, 422])
async def test_renewals_continue_while_the_owner_reference_is_refused_and_it_is_retried(
    server, link, caplog, status
):
    server.store(NODE, {"uid": "first"})
    link.fault = refuse_owners(status)
    async with NodeHeartbeat("edge", update_attempts=1, backend=link) as heartbeat:
        await asyncio.sleep(125)
        assert heartbeat.healthy
        assert [call.time for call in link.calls if link.fault(call)] == [0, 30, 60, 90, 120]
        assert sorted(set(link.times("PUT", "leases"))) == list(range(0, 121, 10))
        (warning,) = warnings(caplog)
        assert "cannot be made the Lease's owner" in warning
        assert str(status) in warning
        server.store(NODE, {"uid": "second"})
        link.fault = lambda call: None
        await asyncio.sleep(30)
        assert owners(server) == ["second"]

        server.store(LEASE, {}, spec={})
        link.fault = refuse_owners(status)
        await asyncio.sleep(20)
        assert len([each for each in warnings(caplog) if "owner" in each]) == 2


async def test_a_refusal_of_every_write_is_not_blamed_on_the_owner_reference(
    heartbeat, link, caplog
):
    link.fault = lambda call: 403 if call.method == "PUT" else None
    with pytest.raises(BackendError, match="403"):
        await heartbeat.beat()
    assert warnings(caplog) == []


async def test_a_missing_node_is_warned_of_again_each_time_it_goes_missing(server, link, caplog):
    async with NodeHeartbeat("edge", backend=link):
        await asyncio.sleep(15)
        assert warnings(caplog) == []
        await asyncio.sleep(100)
        assert len(warnings(caplog)) == caplog.text.count("edge: there is no Node") == 1
        server.store(NODE, {"uid": "first"})
        await asyncio.sleep(10)
        server.delete(NODE)
        server.store(LEASE, {}, spec={})
        await asyncio.sleep(40)
        assert len(warnings(caplog)) == caplog.text.count("edge: there is no Node") == 2


async def test_a_read_of_the_node_that_hangs_does_not_slow_the_beats(link):
    link.fault = lambda call: 1000.0 if call.resource == "nodes" else None
    async with NodeHeartbeat("edge", interval=2, backend=link):
        await asyncio.sleep(9)
    assert link.times("PUT", "leases") == [2, 4, 6, 8]


async def test_a_new_cause_and_a_failure_that_returns_are_warned_of(heartbeat, link, caplog):
    async with heartbeat:
        await asyncio.sleep(5)
        for status in (500, 403, 500, None, 403):
            link.fault = lambda call, status=status: status
            await asyncio.sleep(30)
    assert [each.partition("answered ")[2][:3] for each in warnings(caplog)] == [
        "500",
        "403",
        "403",
    ]
