"""The local backend: exclusion between processes, and files in every state."""

import asyncio
import itertools
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from aioleader import ConfigurationError, Election, LeadershipLost, LossReason, leader
from aioleader.backends import LocalBackend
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
        assert (election.report().holder, election.report().address) == ("a", "http://a")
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
