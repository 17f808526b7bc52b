"""What the store of every backend promises."""

import asyncio
import gc
import json
import weakref

import attrs
import pytest
from kubernetes_asyncio.client import Configuration

from aioleader import BackendError
from aioleader._core.record import Record, Spec, TermAnnotation, format_time
from aioleader._core.store import Conflict, NameFilter
from aioleader.backends import KubernetesBackend, LocalBackend, StandaloneBackend
from aioleader.backends._base import provider_of
from aioleader.testing import FakeCluster
from tests.backends.conftest import SHARED, Watcher, put
from tests.support.waiting import eventually

shared_only = pytest.mark.parametrize("backend", SHARED, indirect=True)


@pytest.fixture
async def store(backend):
    async with provider_of(backend).open(None) as store:
        await store.prepare()
        yield store


async def read(store):
    return await store.read("work", timeout=30)


async def write(store, holder, base=None, **changes):
    spec = Spec(holder, 15, format_time(0), format_time(1.5), 3)
    return await store.write(
        "work", attrs.evolve(base or Record(), spec=spec, **changes), timeout=30
    )


async def delete(store, record, name="work"):
    return await store.delete(name, record, timeout=30)


async def test_a_lease_that_was_never_written_is_absent(store):
    assert await read(store) is None


async def test_what_is_written_is_read_back_whole(store):
    claim = TermAnnotation("t-1", 2, 15, "ünï", "http://a")
    written = await write(store, "ünï", term_annotation=claim, resign="t-1")
    assert (written.spec, written.term_annotation, written.resign) == (
        Spec("ünï", 15, "1970-01-01T00:00:00.000000Z", "1970-01-01T00:00:01.500000Z", 3),
        claim,
        "t-1",
    )
    assert await read(store) == await store.read("work", timeout=30, fresh=True) == written
    cleared = await write(store, "", written, term_annotation=None, resign=None)
    assert await read(store) == cleared
    assert (cleared.spec.holder, cleared.term_annotation, cleared.resign) == ("", None, None)


async def test_an_update_keeps_the_uid_and_raises_the_version(store):
    first = await write(store, "a")
    second = await write(store, "b", first)
    assert first.uid
    assert (second.uid, second.version > first.version) == (first.uid, True)


async def test_a_stale_version_a_foreign_uid_and_a_second_creation_conflict(store):
    first = await write(store, "a")
    second = await write(store, "b", first)
    assert await write(store, "c", first) is Conflict.CONFLICT
    assert await write(store, "c", second, uid="another") is Conflict.CONFLICT
    assert await write(store, "c") is Conflict.CONFLICT
    assert await read(store) == second


async def test_an_update_does_not_create(store):
    assert await write(store, "a", Record(uid="gone", version=7)) is Conflict.CONFLICT
    assert await read(store) is None


async def test_exactly_one_of_racing_writes_wins(store):
    base = None
    for turn in range(3):
        results = await asyncio.gather(*(write(store, f"{turn}-{n}", base) for n in range(8)))
        (base,) = [result for result in results if result is not Conflict.CONFLICT]
        assert await read(store) == base


async def test_a_deletion_needs_the_latest_uid_and_version(store):
    first = await write(store, "a")
    second = await write(store, "b", first)
    for stale in (first, attrs.evolve(second, uid="another"), Record()):
        assert await delete(store, stale) is Conflict.CONFLICT
    assert await read(store) == second
    assert await delete(store, second) is None
    assert await read(store) is None


async def test_a_deleted_lease_conflicts_until_it_is_created_with_a_higher_version(store):
    old = await write(store, "a")
    await delete(store, old)
    assert await delete(store, old) is await delete(store, Record()) is Conflict.CONFLICT
    assert await write(store, "b", old) is Conflict.CONFLICT
    new = await write(store, "b")
    assert (new.uid != old.uid, new.version > old.version) == (True, True)
    assert await delete(store, old) is Conflict.CONFLICT


async def test_of_a_write_and_a_deletion_that_race_exactly_one_wins(store):
    for _ in range(5):
        base = await read(store) or await write(store, "a")
        deleted, written = await asyncio.gather(
            delete(store, base), write(store, base.uid + str(base.version), base)
        )
        assert (deleted is Conflict.CONFLICT) != (written is Conflict.CONFLICT)
        assert await read(store) == (written if deleted else None)


@pytest.mark.parametrize("checked", [True, False])
async def test_a_watch_of_one_name_delivers_its_latest_record(store, checked):
    watch = store.watch(NameFilter("work"), watcher := Watcher(), checked=checked)
    await store.write("other", Record(), timeout=30)
    record = None
    for holder in "abc":
        record = await write(store, holder, record)
        await eventually(lambda: watcher.records == {"work": record})  # noqa: B023
        if holder != "c":  # A deletion while a watch reconnects may be missed.
            watch.rewatch(silent_for=0)
    record = await write(store, "d", record)
    await eventually(lambda: watcher.records == {"work": record})
    await delete(store, record)
    await eventually(lambda: watcher.records == {"work": None})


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
async def test_a_list_has_the_selected_leases_of_its_namespace(
    backend, store, cluster, selection, names
):
    selected = NameFilter(**selection)
    assert (await store.list(selected, timeout=30)).records == {}
    written = {name: await put(backend, name) for name in ("t", "t.seat-0", "t.shards", "tt")}
    await put(backend, "t.seat-1", namespace=cluster.namespace())
    listing = await store.list(selected, timeout=30)
    assert listing.records == {name: written[name] for name in names}
    assert all(record.version <= listing.version for record in listing.records.values())
    assert (await put(backend, "later")).version > listing.version


@shared_only
async def test_one_watch_reports_what_exists_and_each_later_change(backend, store, cluster):
    table = await put(backend, "t.shards")
    watch = store.watch(NameFilter(prefix="t."), watcher := Watcher())
    await eventually(lambda: watcher.records == {"t.shards": table})
    await put(backend, "other")
    await put(backend, "t.seat-1", namespace=cluster.namespace())
    seat = await put(backend, "t.seat-0")
    await eventually(lambda: watcher.records.get("t.seat-0") == seat)
    await delete(store, seat, "t.seat-0")
    await eventually(lambda: watcher.records["t.seat-0"] is None)
    watch.rewatch(silent_for=0)
    table = await put(backend, "t.shards", "b")
    await eventually(lambda: watcher.records == {"t.shards": table, "t.seat-0": None})


@shared_only
@pytest.mark.parametrize("names", [NameFilter(), NameFilter("work")], ids=["all", "one"])
async def test_a_closed_watch_or_store_reports_no_more(backend, store, names):
    watch = store.watch(names, watcher := Watcher(), checked=True)
    watch.close()
    watch.close()
    watch.rewatch(silent_for=0)
    async with provider_of(backend).open(None) as closing_store:
        closing_store.watch(names, watcher, checked=True)
    store.watch(names, witness := Watcher())
    await put(backend, "work")
    await eventually(lambda: witness.records)
    assert watcher.records == {}


@shared_only
async def test_a_backend_closes_with_its_last_user_and_opens_again(backend):
    tasks = asyncio.all_tasks()
    async with provider_of(backend).open(None) as store:
        store.watch(NameFilter("work"), Watcher(), checked=True)
        store.watch(NameFilter(), Watcher())
        written = await write(store, "a")
    assert asyncio.all_tasks() == tasks
    async with provider_of(backend).open(None) as store:
        assert await read(store) == written


async def test_a_store_keeps_nothing_for_the_names_that_it_has_used(store):
    class Name(str):
        """Unlike a plain string, this can be tracked by the garbage collector."""

        __slots__ = ("__weakref__",)

    async def use(name):
        watch = store.watch(NameFilter(name), Watcher(), checked=True)
        await store.read(name, timeout=30)
        await delete(store, await store.write(name, Record(), timeout=30), name)
        watch.close()
        return weakref.ref(name)

    def still_kept():
        gc.collect()
        return sum(name() is not None for name in names)

    names = [await use(Name(f"key-{number}")) for number in range(12)]
    await eventually(lambda: still_kept() <= 2)  # The last requests may still be referred to.


async def location(backend, namespace=None):
    async with provider_of(backend).open(namespace) as store:
        return store.location


@shared_only
async def test_a_location_is_equal_only_for_the_same_namespace(backend, namespace):
    default = namespace if isinstance(backend, KubernetesBackend) else "default"
    here = await location(backend)
    assert {here} == {await location(backend, default)}
    assert here != await location(backend, "other")


async def test_a_location_is_that_of_the_lease_and_not_of_the_backend_object(kubeconfig, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    backends = [
        KubernetesBackend(kubeconfig=kubeconfig),
        KubernetesBackend(kubeconfig=kubeconfig),
        LocalBackend(tmp_path / "a"),
        LocalBackend(tmp_path / "link/a"),
        LocalBackend(tmp_path / "b"),
        FakeCluster(),
        FakeCluster(),
        *[StandaloneBackend()] * 2,
    ]
    found = [await location(backend) for backend in backends]
    assert [found.index(each) for each in found] == [0, 0, 2, 2, 4, 5, 6, 7, 7]


async def test_an_identity_that_is_cut_off_from_the_fake_cannot_list_or_watch():
    fake = FakeCluster()
    async with provider_of(fake).open(None, "a") as store:
        store.watch(NameFilter(), watcher := Watcher())
        fake.cut_off("a")
        fake.hand_over("missed")
        await asyncio.sleep(0)
        with pytest.raises(BackendError, match="cut off"):
            await store.list(NameFilter(), timeout=1)
        assert not watcher.records
        fake.heal("a")
        fake.hand_over("seen")
        await asyncio.sleep(0.01)
        assert list(watcher.records) == ["missed", "seen"]
        assert list((await store.list(NameFilter(), timeout=1)).records) == ["missed", "seen"]


async def test_clusters_behind_one_address_do_not_share_what_a_process_remembers(tmp_path):
    """One cluster's checkpoints would be written back to the other, as if it had lost them."""
    url, kubeconfig = "https://gateway.test", tmp_path / "config"
    # Some gateways choose the cluster by the user's certificate, so only the contexts differ.
    contexts = [{"name": each, "context": {"cluster": "gateway"}} for each in ("eu", "us")]
    clusters = [{"name": "gateway", "cluster": {"server": url}}]
    kubeconfig.write_text(json.dumps({"clusters": clusters, "contexts": contexts}))
    backends = [KubernetesBackend(kubeconfig=kubeconfig, context=each) for each in ("eu", "us")]
    for name in ("eu", "us"):
        proxied, named = Configuration(url), Configuration(url)
        proxied.proxy, named.tls_server_name = f"http://{name}.test:3128", f"{name}.test"
        backends += [KubernetesBackend(configuration=each) for each in (proxied, named)]
    assert len({await location(each, "shop") for each in backends}) == 6  # This sends no request.
