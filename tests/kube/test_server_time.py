"""The API server's clock, as the `Date` header of its replies tells it."""

import asyncio
import time
import types

import attrs
import pytest

from aioleader import Election, LossReason
from aioleader._core.saved import Section
from aioleader._kube.replies import Reply
from aioleader.backends import KubernetesBackend
from aioleader.backends._kubernetes.store import LeaseStore
from aioleader.backends._wall_clock import WallClock
from tests.support.waiting import eventually

NOON = "Fri, 01 Jan 2027 12:00:00 GMT"
NOON_SECONDS = 1_798_804_800


@pytest.mark.parametrize("ahead", [90, -90, 30])
async def test_a_leader_runs_schedules_only_if_its_clock_is_within_a_minute_of_the_servers(
    cluster, namespace, kubeconfig, monkeypatch, caplog, ahead
):
    monkeypatch.setattr(WallClock, "now", lambda clock: time.time() + ahead)
    election = Election("work", backend=KubernetesBackend(kubeconfig=kubeconfig))
    terms, runs = [], []
    election.on_started_leading(terms.append)

    @election.schedule(every=0.1)
    async def bill(run):
        runs.append(run)

    async with election.running():
        await eventually(lambda: runs or (terms and terms[0].reason))
        reason = terms[0].reason
    marked = Section.SCHEDULES.value in cluster.lease(namespace, "work")["metadata"].get(
        "annotations", {}
    )
    warned = f"s {'ahead of' if ahead > 0 else 'behind'} the server's" in caplog.text
    if ahead == 30:
        assert (reason, marked, warned) == (None, True, False)
    else:
        assert (reason, runs, marked, warned) == (LossReason.RESIGNED, [], False, True)


@attrs.define
class Server:
    date: str
    delay: float = 0
    target = types.SimpleNamespace(
        server="memory", source="a test", proxy=None, tls_server_name=None
    )

    async def request(self, *args, **options):
        await asyncio.sleep(self.delay)
        return Reply(404, {"details": {"kind": "leases"}}, date=self.date)


def store_of(server):
    return LeaseStore("shop", server, None, None, {})


@pytest.mark.looptime
@pytest.mark.parametrize("date", [NOON, "Fri Jan  1 12:00:00 2027"])
async def test_the_servers_time_is_counted_on_from_the_last_quick_reply(date):
    store = store_of(server := Server(date))
    assert store.server_time() is None
    await store.read("work", timeout=100)
    server.delay = 70
    await store.read("work", timeout=100)
    assert store.server_time() == pytest.approx(NOON_SECONDS + 70, abs=0.01)


@pytest.mark.parametrize(
    "date",
    [
        "",
        " ",
        "noon",
        NOON.replace("01", "32"),
        NOON.replace("2027", "9" * 30),
        NOON[:-3] + "+9999",
    ],
)
async def test_a_missing_or_garbled_date_header_gives_no_server_time(date):
    store = store_of(Server(date))
    await store.read("work", timeout=1)
    assert store.server_time() is None
