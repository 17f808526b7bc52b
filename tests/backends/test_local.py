"""The local backend: exclusion between processes, and files in every state."""

import asyncio
import itertools
import os
import pwd
import sqlite3
import sys
import threading
from contextlib import AsyncExitStack, closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from aioleader import BackendError, ConfigurationError, Election, LeadershipLost, LossReason, leader
from aioleader._core.store import NameFilter
from aioleader._election.election import candidate_of
from aioleader.backends import LocalBackend
from aioleader.backends._base import provider_of
from tests.backends.conftest import Watcher, put
from tests.support.waiting import eventually

# A file of format 1, as its release wrote it. Every later release must open it.
FORMAT_1 = r"""
PRAGMA application_id = 1634299756;
PRAGMA user_version = 1;
CREATE TABLE leases (namespace TEXT, name TEXT, lease TEXT, PRIMARY KEY (namespace, name));
CREATE TABLE last_version (version INTEGER NOT NULL);
INSERT INTO last_version VALUES (9000000000000000);
INSERT INTO leases VALUES ('default', 'work', '{"apiVersion": "coordination.k8s.io/v1",
  "kind": "Lease", "metadata": {"name": "work", "resourceVersion": "9000000000000000", "uid": "u",
  "annotations": {"aioleader/term":
  "{\"v\":1,\"term\":\"t\",\"write\":1,\"duration\":2,\"holder\":\"a\",\"address\":\"http://a\"}"}},
  "spec": {"holderIdentity": "a", "leaseDurationSeconds": 2, "leaseTransitions": 0,
  "acquireTime": "2026-12-25T12:00:00.000000Z", "renewTime": "2026-12-25T12:00:00.000000Z"}}');
"""


@pytest.fixture
def path():
    return Path(os.environ["AIOLEADER_LOCAL_PATH"])


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


async def one_term(**options):
    async with leader("work", backend=LocalBackend(**options)) as term:
        return term.token


def test_processes_take_turns_with_rising_tokens(spawn, tmp_path):
    program = """
import asyncio, sys, aioleader
async def main():
    for _ in range(10):
        async with aioleader.leader("work", backend="local", lease_duration=60) as term:
            for edge in ("in", "out"):
                with open(sys.argv[1], "a") as log:
                    print(term.token, edge, file=log)
                await asyncio.sleep(0.005)
asyncio.run(main())
"""
    processes = [spawn([sys.executable, "-c", program, tmp_path / "log"]) for _ in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4
    entries = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert [edge for _, edge in entries] == ["in", "out"] * 40
    tokens = [int(token) for token, _ in entries[::2]]
    assert all(earlier < later for earlier, later in itertools.pairwise(tokens))


async def test_a_format_1_file_opens_whole(path):
    execute(path, FORMAT_1)
    async with Election("work", backend=LocalBackend()).running() as election:
        await eventually(lambda: election.report().holder)
        # The report withholds the address of a holder that no longer renews.
        stored = candidate_of(election).driver.machine.campaign.view.record
        assert (election.report().holder, stored.address) == ("a", "http://a")
        await election.leading.wait()
        assert election.term.token > 9000000000000000


async def test_the_default_file_is_the_users_own(monkeypatch):
    monkeypatch.delenv("AIOLEADER_LOCAL_PATH")
    await one_term()
    assert (Path.home() / ".local/state/aioleader/leases.sqlite3").is_file()
    assert (Path.home() / ".local/state/aioleader").stat().st_mode & 0o077 == 0


async def test_namespaces_are_apart():
    async with (
        leader("work", backend="local", namespace="one"),
        leader("work", backend="local", namespace="two", acquire_timeout=0) as term,
    ):
        assert term.valid


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("my notes\n" * 100), "corrupt.*remove it"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "corrupt.*remove it"),
        (lambda path: execute(path, "UPDATE leases SET lease = '{'"), "corrupt.*remove it"),
        (lambda path: execute(path, "UPDATE leases SET lease = '[]'"), "corrupt.*remove it"),
        (lambda path: execute(path, "DELETE FROM last_version"), "corrupt.*remove it"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "another program's database"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "format 2.*upgrade aioleader"),
        (lambda path: path.chmod(0o444), "read-only: make it"),
    ],
)
async def test_a_file_that_cannot_serve_is_named_and_left_as_it_is(path, spoil, message):
    await one_term()
    spoil(path)
    content = path.read_bytes()
    with pytest.raises(ConfigurationError, match=message) as refusal:
        await one_term()
    assert str(path) in str(refusal.value)
    assert path.read_bytes() == content


async def test_another_users_file_serves_only_if_it_is_shared_with_a_group(path, monkeypatch):
    await one_term()
    path.chmod(0o644)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with pytest.raises(ConfigurationError, match="belongs to another user"):
        await one_term()
    path.chmod(0o664)
    assert await one_term()


async def test_a_path_that_can_hold_no_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="not a regular file"):
        await one_term(path=tmp_path)
    with pytest.raises(ConfigurationError, match="cannot be written"):
        await one_term(path=tmp_path / "file" / "leases")
    with pytest.raises(ConfigurationError, match="names no file"):
        LocalBackend(":memory:")


async def test_removing_the_file_ends_the_term_and_the_follower_waits_it_out(path):
    a, b = (Election("work", backend=LocalBackend(), lease_duration=4) for _ in "ab")
    now = asyncio.get_running_loop().time
    async with a.running(), a.lead(), b.running():
        await eventually(lambda: b.report().holder)
        token = a.term.token
    async with b.running():
        await b.leading.wait()
        async with a.running():
            await eventually(lambda: a.report().holder)
            with pytest.raises(LeadershipLost) as lost:
                async with b.lead():
                    removed_at = now()
                    path.unlink()
                    await asyncio.Event().wait()
            assert lost.value.reason is LossReason.DELETED
            term = await eventually(lambda: a.term or b.term)
            assert now() - removed_at >= 4
            assert term.token > token


async def test_a_file_that_goes_bad_in_use_ends_the_term_and_is_reported(path):
    async with Election("work", backend=LocalBackend(), lease_duration=3).running() as election:
        with pytest.raises(LeadershipLost):
            async with election.lead():
                (spoiled := path.with_suffix(".new")).write_text("garbage" * 1000)
                spoiled.replace(path)
                await asyncio.Event().wait()
        await eventually(lambda: "corrupt" in str(election.report().error))


async def test_a_locked_file_does_not_block_the_loop(path):
    await one_term()
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        async with Election("work", backend=LocalBackend()).running() as election:
            await asyncio.sleep(0.5)
            assert election.report().holder is None
            database.execute("COMMIT")
            await election.leading.wait()


async def test_a_lock_takes_no_more_steps_among_2000_released_names(path, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counting(*args, **options):
        steps.append(counter := itertools.count())
        database = connect(*args, **options)
        database.set_progress_handler(lambda: next(counter) < 0, 1)
        return database

    async def longest_transaction():
        steps.clear()
        async with leader("work", backend=LocalBackend()):
            await asyncio.sleep(0.1)  # The poller has its turn too.
        return max(map(next, steps))

    await one_term()
    monkeypatch.setattr(sqlite3, "connect", counting)
    alone = await longest_transaction()
    with closing(connect(path)) as database, database:
        (lease,) = database.execute("SELECT lease FROM leases").fetchone()
        rows = [(f"name-{n}", lease) for n in range(2000)]
        database.executemany("INSERT INTO leases VALUES ('default', ?, ?)", rows)
    assert await longest_transaction() == alone
    with closing(connect(path)) as database:
        assert database.execute("SELECT count(*) FROM leases").fetchone() == (2001,)


@pytest.mark.parametrize(
    "row", ["'{'", "NULL", "CAST(x'ff22' AS TEXT)", "printf('%.99999c', '[')", "7"]
)
async def test_a_corrupt_row_harms_no_other_lease(path, row):
    await one_term()
    execute(path, f"INSERT INTO leases VALUES ('default', 'bad', {row})")
    # With so long a period, only the poller can bring the news of the release.
    options = {"backend": LocalBackend(), "lease_duration": 3600}
    follower = Election("work", **options)
    async with asyncio.timeout(60), AsyncExitStack() as stack:
        async with leader("work", **options):
            await stack.enter_async_context(follower.running())
            await eventually(lambda: follower.report().holder)
        await follower.leading.wait()


async def test_a_corrupt_row_is_not_taken_for_a_deletion_and_counts_again_once_mended(path):
    backend = LocalBackend()
    before = await put(backend, "bad")
    async with provider_of(backend).open(None) as store:
        store.watch(NameFilter(), watcher := Watcher())
        await eventually(lambda: watcher.records)
        execute(path, "UPDATE leases SET lease = '!' || lease")
        good = await put(backend, "good")
        await eventually(lambda: watcher.records == {"bad": before, "good": good})
        listing = await store.list(NameFilter(), timeout=30)
        assert listing.records == {"good": good}
        assert "corrupt row for default/bad" in listing.unreadable["bad"]
        execute(path, "UPDATE leases SET lease = ltrim(lease, '!')")
        after = await put(backend, "bad", "b")
        await eventually(lambda: watcher.records["bad"] == after)


async def test_the_poller_goes_on_after_a_while_with_no_thread_to_be_had(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    backend = LocalBackend()
    async with provider_of(backend).open(None) as store:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            store.watch(NameFilter(), watcher := Watcher())
            with pytest.raises(BackendError) as failure:
                await store.list(NameFilter(), timeout=0.2)
            assert not failure.value.refused
        written = await put(backend, "work")
        await eventually(lambda: watcher.records == {"work": written})


async def test_the_poller_goes_on_after_an_unexpected_error(monkeypatch, caplog):
    backend = LocalBackend()
    written = await put(backend, "work")
    async with provider_of(backend).open(None) as store:
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", Mock(side_effect=MemoryError))
            store.watch(NameFilter(), watcher := Watcher())
            await eventually(lambda: not watcher.live)
        await eventually(lambda: watcher.live and watcher.records == {"work": written})
    assert caplog.text.count("met an unexpected error") == 1


async def test_watchers_are_told_to_poll_only_while_the_file_cannot_be_read(path):
    backend = LocalBackend()
    await put(backend, "work")
    async with provider_of(backend).open(None) as store:
        store.watch(NameFilter(), watcher := Watcher())
        execute(path, "PRAGMA user_version = 2")
        await eventually(lambda: not watcher.live)
        execute(path, "PRAGMA user_version = 1")
        written = await put(backend, "work", "b")
        await eventually(lambda: watcher.live and watcher.records == {"work": written})


async def test_a_uid_with_no_home_needs_only_an_absolute_path(path, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert await one_term()
    with pytest.raises(ConfigurationError, match="no home directory: set path= to an absolute"):
        LocalBackend("~/leases")
    monkeypatch.delenv("AIOLEADER_LOCAL_PATH")
    assert await one_term(path=path)
    with pytest.raises(ConfigurationError, match="no home directory: set AIOLEADER_LOCAL_PATH"):
        await one_term()


def test_a_relative_path_in_a_removed_directory_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(ConfigurationError, match="working directory is gone"):
        LocalBackend("leases")


async def test_the_remedy_names_the_setting_that_is_in_effect(path):
    path.write_text("my notes\n" * 100)
    with pytest.raises(ConfigurationError, match="or set AIOLEADER_LOCAL_PATH to another file"):
        await one_term()
    with pytest.raises(ConfigurationError, match="or set path= to another file"):
        await one_term(path=path)


async def test_a_file_that_cannot_be_reached_does_not_pass_for_an_empty_one(path):
    path.symlink_to(path)
    async with provider_of(LocalBackend()).open(None) as store:
        with pytest.raises(BackendError, match="cannot be read"):
            await store.list(NameFilter(), timeout=30)
