"""Many users of one local file: whom its lock holds up, and what shares a transaction."""

import asyncio
import os
import shutil
import sqlite3
import threading
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import pytest

from aioleader import BackendError
from aioleader._core.record import Record, Spec
from aioleader._core.store import Conflict, NameFilter, Need
from aioleader.backends import LocalBackend
from aioleader.backends._base import provider_of
from aioleader.backends._local import file as local_file
from aioleader.backends._local.file import LeaseFile
from tests.backends.conftest import Watcher, put
from tests.backends.test_local import execute
from tests.support.waiting import eventually

EVERY_LEASE = [("default", NameFilter())]
NEW = Record(spec=Spec("a", 15))


@pytest.fixture
def path():
    return Path(os.environ["AIOLEADER_LOCAL_PATH"])


@contextmanager
def half_done_write(path):
    """Have the file itself say that `intruder` holds every Lease, and then undo that."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA cache_size = 1")  # So that changes spill before the commit.
        database.execute("BEGIN")
        database.execute("""UPDATE leases SET lease = replace(lease, '"a"', '"intruder"')""")
        database.execute("CREATE TABLE filler AS SELECT zeroblob(1000000)")
        yield


async def test_a_watcher_that_is_frozen_in_mid_read_holds_up_no_writer(monkeypatch):
    frozen, thaw, rows = threading.Event(), threading.Event(), local_file._rows

    def freezing(database, namespace, names):
        found = rows(database, namespace, names)
        if names.name is None:
            frozen.set()
            thaw.wait(60)
        return found

    await put(LocalBackend(), "work")
    monkeypatch.setattr(local_file, "_rows", freezing)
    async with provider_of(LocalBackend()).open(None) as store:
        store.watch(NameFilter(), watcher := Watcher())
        await eventually(frozen.is_set)
        try:
            written = await put(LocalBackend(), "work", "b")
        finally:
            thaw.set()
        await eventually(lambda: watcher.records == {"work": written})


@pytest.mark.parametrize("through_link", [False, True])
async def test_an_unlocked_read_shows_no_write_that_is_half_done(path, through_link):
    await put(LocalBackend(), "work")
    (link := path.with_name("link")).symlink_to(path)
    file = LeaseFile(link if through_link else path)
    before = file.read_rows(EVERY_LEASE, 30)
    with half_done_write(path):
        assert file.read_rows_unlocked(EVERY_LEASE) is None
    assert file.read_rows_unlocked(EVERY_LEASE) == before


async def test_an_unlocked_read_notices_a_whole_write_within_one_tick(path, monkeypatch):
    await put(LocalBackend(), "work")
    rows = local_file._rows

    def overtaken(*args):
        execute(path, "UPDATE last_version SET version = version + 1")
        return rows(*args)

    monkeypatch.setattr(LeaseFile, "change_token", lambda self: "unchanged")
    monkeypatch.setattr(local_file, "_rows", overtaken)
    assert LeaseFile(path).read_rows_unlocked(EVERY_LEASE) is None


async def test_a_watch_gets_past_the_write_of_a_killed_process(path, tmp_path):
    written, crashed = await put(LocalBackend(), "work"), tmp_path / "crashed"
    with half_done_write(path):
        shutil.copy(path, crashed)
        shutil.copy(f"{path}-journal", f"{crashed}-journal")
    assert b"intruder" in crashed.read_bytes()
    async with provider_of(LocalBackend(crashed)).open(None) as store:
        store.watch(NameFilter(), watcher := Watcher())
        await eventually(lambda: watcher.records)
    assert watcher.records == {"work": written}


async def test_a_file_that_stays_locked_is_explained_and_serves_again_afterwards(path):
    async with provider_of(LocalBackend()).open(None) as store:
        await store.check("work")
        with half_done_write(path), pytest.raises(BackendError, match="stopped process") as error:
            await store.read("work", timeout=0.1)
        assert not error.value.refused
        assert isinstance(await store.write("work", NEW, timeout=30), Record)


async def test_writes_that_wait_share_a_transaction_and_each_has_its_own_result(path, monkeypatch):
    provider, connections, connect = provider_of(LocalBackend()), [], sqlite3.connect
    names = ["bad", "twice", "twice", *(f"name-{n}" for n in range(50))]
    async with provider.open(None) as store:
        await store.check("bad")
        execute(path, "INSERT INTO leases VALUES ('default', 'bad', '{')")
        monkeypatch.setattr(
            sqlite3, "connect", lambda *args, **kw: connections.append(args) or connect(*args, **kw)
        )
        writes = (store.write(name, NEW, timeout=30) for name in names)
        bad, first, second, *others = await asyncio.gather(*writes, return_exceptions=True)
        assert len(connections) == 1
        assert "corrupt row" in str(bad)
        assert second is Conflict.CONFLICT
        assert await asyncio.gather(*(store.read(name, timeout=30) for name in names[3:])) == others
        assert len(connections) == 2
    versions = [each.version for each in (first, *others, await put(LocalBackend(), "later"))]
    assert versions == sorted(set(versions))


async def test_a_write_gets_out_after_every_task_was_cancelled():
    async with provider_of(LocalBackend()).open(None) as store:
        before = asyncio.all_tasks()
        first = asyncio.create_task(
            store.write("work", Record(spec=Spec("cancelled", 15)), timeout=30)
        )
        await asyncio.sleep(0)
        for task in asyncio.all_tasks() - before:
            task.cancel()
        assert (await store.write("work", NEW, timeout=30)).spec.holder == "a"
        assert first.cancelled()


@pytest.mark.parametrize("locked", [False, True])
async def test_only_a_wait_for_our_own_calls_counts_as_time_in_the_queue(path, locked):
    await put(LocalBackend(), "other")
    first, second = [], []
    async with provider_of(LocalBackend()).open(None) as store:
        with half_done_write(path) if locked else nullcontext():
            writes = asyncio.gather(
                *(
                    store.write("work", NEW, timeout=30, need=Need(on_queue=told.append))
                    for told in (first, second)
                )
            )
            await eventually(lambda: second == [True, False])
            assert not (locked and writes.done())
        assert (await writes)[1] is Conflict.CONFLICT
    assert (first, second) == ([], [True, False])
