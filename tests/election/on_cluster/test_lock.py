"""`leader()` as a lock, on the API server."""

import asyncio
import gc
import sys

import pytest

from aioleader import BackendError, leader
from aioleader._core.lock_names import lock_lease_name
from aioleader._core.record import Record, Spec
from aioleader._core.store import NameFilter
from aioleader._election import lock_store
from aioleader.backends._base import provider_of
from tests.support.replicas import LEASE
from tests.support.waiting import eventually

ALL_VERBS = "get watch create update delete"

PROGRAM = """
import asyncio
from aioleader import leader

async def take(name, **options):
    async with leader(name, **options):
        pass

async def main():
    await take("plain")
    await asyncio.gather(*(take("export", key=key) for key in ["ACME", *range(40)]))

async def exits_while_holding():
    async def hold():
        async with leader("export", key="held"):
            holds.set()
            await asyncio.sleep(60)

    holds = asyncio.Event()
    main.task = asyncio.create_task(hold())
    await holds.wait()

asyncio.run(take("plain"))  # Its Events are still waiting when the loop is closed.
asyncio.run(main())
asyncio.run(exits_while_holding())
loop = asyncio.new_event_loop()  # Nothing cancels the tasks of this one.
loop.run_until_complete(main())
loop.close()
"""


def lease_names(cluster, namespace):
    found = cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
    return [lease["metadata"]["name"] for lease in found["items"]]


def test_a_program_that_exits_sends_its_events_deletes_its_keys_and_warns_of_nothing(
    spawn, cluster, namespace, kubeconfig
):
    env = {"AIOLEADER_BACKEND": "kubernetes", "KUBECONFIG": kubeconfig}
    program = spawn([sys.executable, "-W", "error", "-c", PROGRAM], env=env)
    assert (program.wait(90), program.stderr) == (0, "")
    assert lease_names(cluster, namespace) == ["plain"]
    events = cluster.get(f"/api/v1/namespaces/{namespace}/events")["items"]
    assert [event["involvedObject"]["name"] for event in events] == ["plain"] * 6


async def test_short_calls_share_one_connection_and_open_no_watch(account, proxy):
    link = proxy()
    backend = account.backend(link)
    for _ in range(5):
        async with leader(LEASE, backend=backend, lease_duration=150):
            pass
        assert link.open_connections == 1
    await eventually(lambda: len(account.requests()) == 15)
    assert not account.requests(verb="watch")


def test_a_loop_that_ends_just_after_an_unanswered_release_leaves_no_connection_open(
    account, proxy, caplog
):
    async def main():
        async with leader(LEASE, backend=account.backend(link)):
            link.black_hole()

    link = proxy()
    asyncio.run(main())
    gc.collect()
    assert "Unclosed" not in caplog.text


async def test_an_outage_is_no_timeout(account, proxy):
    link = proxy()
    link.refuse()
    with pytest.raises(BackendError, match="did not get the Lease"):
        async with leader(LEASE, backend=account.backend(link), acquire_timeout=0):
            pass


async def test_without_the_right_to_delete_one_warning_names_the_remedy(
    new_account, cluster, namespace, caplog, monkeypatch
):
    monkeypatch.setattr(lock_store, "DELETE_AFTER", 0.01)
    account = new_account("get watch create update", names=())
    backend = account.backend()
    for key in range(3):
        async with leader("export", key=key, backend=backend):
            pass
    await eventually(lambda: len(account.requests(verb="delete", status=403)) == 6)
    (warning,) = await eventually(lambda: caplog.messages)
    assert "cannot be deleted" in warning
    assert "--keys`" in warning
    assert len(lease_names(cluster, namespace)) == 3


async def test_a_watch_that_opens_after_a_deletion_reports_what_was_deleted(new_account):
    class Watcher(list):
        def saw(self, name, record, version, deleted=None):
            self.append((record and record.is_release, deleted and deleted.is_release))

        def watching(self, live):
            pass

    name, watcher = lock_lease_name("export", "1"), Watcher()
    backend = new_account(ALL_VERBS, names=()).backend()
    async with provider_of(backend).open(None) as store, asyncio.timeout(30):
        held = await store.write(name, Record(Spec("a", 15)), timeout=10)
        release = Record(Spec("", 1), uid=held.uid, version=held.version)
        await store.delete(name, await store.write(name, release, timeout=10), timeout=10)
        store.watch(NameFilter(name, since=held.version), watcher, checked=True)
        await eventually(lambda: len(watcher) == 2)
    assert watcher == [(True, None), (None, True)]
