"""What every directory of Leases promises."""

import asyncio
import sqlite3
from contextlib import closing

import attrs
import pytest

from aioleader import BackendError, ConfigurationError
from aioleader._core.directory import NameFilter
from aioleader._core.record import Record, Spec
from aioleader.backends import KubernetesBackend, LocalBackend, StandaloneBackend
from aioleader.backends._base import provider_of
from aioleader.testing import FakeCluster
from tests.backends.conftest import SHARED
from tests.support.waiting import eventually

shared_only = pytest.mark.parametrize("backend", SHARED, indirect=True)


class Watcher:
    """Keeps the highest version of each Lease, as the promise of a watch allows for no more."""

    def __init__(self):
        self.records, self.versions, self.live = {}, {}, True

    def saw(self, name, record, version):
        if version > self.versions.get(name, 0):
            self.records[name], self.versions[name] = record, version

    def watching(self, live):
        self.live = live


async def put(backend, name, holder="a", namespace=None):
    async with provider_of(backend).open_lease(name, namespace) as store:
        base = await store.read(timeout=30) or Record()
        return await store.write(attrs.evolve(base, spec=Spec(holder, 15)), timeout=30)


def open_directory(backend, **selection):
    return provider_of(backend).open_directory(NameFilter(**selection), None)


@pytest.fixture
def delete(backend, cluster, namespace):
    def delete(name):
        if isinstance(backend, KubernetesBackend):
            cluster.delete_lease(namespace, name)
        elif isinstance(backend, LocalBackend):
            with closing(sqlite3.connect(provider_of(backend).path)) as database, database:
                database.execute("DELETE FROM leases WHERE name = ?", (name,))
        else:
            provider_of(backend).lease(name, None).delete()

    return delete


@shared_only
@pytest.mark.parametrize(
    ("selection", "names"),
    [
        ({}, ["t", "t.seat-0", "t.shards", "tt"]),
        ({"prefix": "t."}, ["t.seat-0", "t.shards"]),
        ({"name": "t"}, ["t"]),
        ({"name": "absent"}, []),
    ],
)
async def test_a_list_has_the_selected_leases_of_its_namespace(backend, cluster, selection, names):
    async with open_directory(backend, **selection) as directory:
        assert (await directory.list(timeout=30)).records == {}
        written = {name: await put(backend, name) for name in ("t", "t.seat-0", "t.shards", "tt")}
        await put(backend, "t.seat-1", namespace=cluster.namespace())
        listing = await directory.list(timeout=30)
        assert listing.records == {name: written[name] for name in names}
        assert all(record.version <= listing.version for record in listing.records.values())
        assert (await put(backend, "later")).version > listing.version


@shared_only
async def test_one_watch_tells_of_what_exists_and_of_each_later_change(backend, cluster, delete):
    table = await put(backend, "t.shards")
    async with open_directory(backend, prefix="t.") as directory:
        directory.watch(watcher := Watcher())
        await eventually(lambda: watcher.records == {"t.shards": table})
        await put(backend, "other")
        await put(backend, "t.seat-1", namespace=cluster.namespace())
        seat = await put(backend, "t.seat-0")
        await eventually(lambda: watcher.records.get("t.seat-0") == seat)
        delete("t.seat-0")
        await eventually(lambda: watcher.records["t.seat-0"] is None)
        directory.rewatch(silent_for=0)
        table = await put(backend, "t.shards", "b")
        await eventually(lambda: watcher.records == {"t.shards": table, "t.seat-0": None})


@shared_only
async def test_a_closed_directory_leaves_no_task_and_tells_no_more(backend):
    tasks = asyncio.all_tasks()
    async with open_directory(backend) as lasting:
        lasting.watch(witness := Watcher())
        async with open_directory(backend) as directory:
            directory.watch(watcher := Watcher())
        await put(backend, "work")
        await eventually(lambda: witness.records)
    assert (watcher.records, asyncio.all_tasks()) == ({}, tasks)


async def test_standalone_has_no_directory():
    with pytest.raises(ConfigurationError, match="keeps no Leases"):
        open_directory(StandaloneBackend())


async def test_an_identity_that_is_cut_off_from_the_fake_cannot_list_or_watch():
    fake = FakeCluster()
    async with provider_of(fake).open_directory(NameFilter(), None, "a") as directory:
        directory.watch(watcher := Watcher())
        fake.cut_off("a")
        fake.hand_over("missed")
        await asyncio.sleep(0)
        with pytest.raises(BackendError, match="cut off"):
            await directory.list(timeout=1)
        fake.heal("a")
        fake.hand_over("seen")
        await eventually(lambda: list(watcher.records) == ["seen"])
        assert list((await directory.list(timeout=1)).records) == ["missed", "seen"]
