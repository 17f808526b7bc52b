"""What every store promises the election."""

import asyncio

import attrs
import pytest

from aioleader._core.record import Record, Spec, TermAnnotation, format_time
from aioleader._core.store import Conflict
from aioleader.backends import KubernetesBackend, LocalBackend, StandaloneBackend
from aioleader.backends._base import provider_of
from aioleader.testing import FakeCluster
from tests.backends.conftest import SHARED
from tests.support.waiting import eventually

shared_only = pytest.mark.parametrize("backend", SHARED, indirect=True)


@pytest.fixture
async def store(backend):
    async with provider_of(backend).open_lease("work", None) as store:
        await store.prepare()
        yield store


async def read(store):
    return await store.read(timeout=30)


async def write(store, holder, base=None, **changes):
    spec = Spec(holder, 15, format_time(0), format_time(1.5), 3)
    return await store.write(attrs.evolve(base or Record(), spec=spec, **changes), timeout=30)


class Watcher:
    def __init__(self):
        self.seen = []

    def saw(self, record, version):
        self.seen.append((record, version))

    def watching(self, live):
        pass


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
    assert await read(store) == await store.read(timeout=30, fresh=True) == written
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


async def test_the_watch_delivers_the_latest_record(store):
    store.watch(watcher := Watcher())
    record = None
    for holder in "abc":
        record = await write(store, holder, record)
        await eventually(lambda: (record, record.version) in watcher.seen)  # noqa: B023
        store.rewatch(silent_for=0)


@shared_only
async def test_users_of_one_lease_share_it_and_other_names_are_apart(backend, store):
    store.watch(watcher := Watcher())
    async with (
        provider_of(backend).open_lease("other", None) as other,
        provider_of(backend).open_lease("work", None) as same,
    ):
        await write(other, "x")
        assert await read(store) is None
        written = await write(same, "a")
    await eventually(lambda: watcher.seen)
    assert set(watcher.seen) == {(written, written.version)}
    assert await read(store) == written


@shared_only
async def test_a_backend_closes_with_its_last_user_and_opens_again(backend):
    tasks = asyncio.all_tasks()
    async with provider_of(backend).open_lease("work", None) as store:
        store.watch(Watcher())
        written = await write(store, "a")
    assert asyncio.all_tasks() == tasks
    async with provider_of(backend).open_lease("work", None) as store:
        assert await read(store) == written


async def location(backend, name="work", namespace=None):
    async with provider_of(backend).open_lease(name, namespace) as store:
        return store.location


@shared_only
async def test_a_location_is_equal_only_for_the_same_lease(backend, namespace):
    default = namespace if isinstance(backend, KubernetesBackend) else "default"
    here = await location(backend)
    assert {here} == {await location(backend, namespace=default)}
    assert here != await location(backend, name="other")
    assert here != await location(backend, namespace="other")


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
