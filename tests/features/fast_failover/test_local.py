"""Fast failover on the local backend, with real processes as holders.

The leases are longer than any test may wait, so a takeover can only come by proof.
"""

import asyncio
import errno
import fcntl
import os
import shutil
import signal
import sys
import threading
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from aioleader import Election
from aioleader.backends import LocalBackend
from aioleader.backends._local import lock as local_lock
from aioleader.backends._local import proofs as local_proofs
from aioleader.backends._local.lock import create_lock, doubt_of_death
from tests.cli.processes import pids
from tests.support.local_file import freeze_outside_a_transaction
from tests.support.paths import IMPORT_ROOT
from tests.support.waiting import eventually


@pytest.fixture
def path():
    return Path(os.environ["AIOLEADER_LOCAL_PATH"])


def lock_files(path):
    return set(path.parent.glob("*-process-*"))


@pytest.fixture
def holder(spawn):
    def start(habit="plain", duration=600):
        command = [sys.executable, "-m", "tests.features.fast_failover.replica", duration, habit]
        process = spawn(command, cwd=IMPORT_ROOT)
        (process.token,) = pids(process, "leads")
        return process

    return start


@asynccontextmanager
async def follower(name="job", backend="local"):
    election = Election(name, backend=backend, fast_failover=True, exit_on=None)
    async with election.running():
        await eventually(lambda: election.report().holder)
        yield election


@pytest.fixture
def finds_no_proof(monkeypatch):
    """`await finds_no_proof(election)` lets it look at the holder's file a few more times."""
    doubts = []

    def look(*arguments):
        doubts.append(doubt := doubt_of_death(*arguments))
        return doubt

    async def check(election, cause="is still locked"):
        enough = len(doubts) + 5
        await eventually(lambda: len(doubts) >= enough or not all(doubts))
        assert all(doubts)
        assert cause in doubts[-1]
        assert not election.is_leader

    monkeypatch.setattr(local_proofs, "doubt_of_death", look)
    return check


def kill(process):
    process.signal(signal.SIGKILL)
    process.wait()


@pytest.mark.parametrize("habit", ["plain", "closes its descriptors"])
async def test_a_holder_is_succeeded_once_it_is_killed_and_not_while_it_is_frozen(
    holder, finds_no_proof, habit
):
    first = holder(habit)
    async with follower() as second:
        await finds_no_proof(second)
        freeze_outside_a_transaction(first)
        await finds_no_proof(second)
        kill(first)
        await eventually(lambda: second.is_leader)
        assert second.term.token > first.token


def test_a_sole_replica_succeeds_itself_however_long_it_ran_and_old_lock_files_are_removed(
    holder, path
):
    tokens, made = [], []
    for _ in range(3):
        process = holder()
        tokens.append(process.token)
        made += lock_files(path) - set(made)
        kill(process)
        os.utime(made[-1], (0, 0))
    assert tokens == sorted(set(tokens))
    assert lock_files(path) == set(made[1:])


async def test_the_cleanup_of_lock_files_keeps_those_that_are_in_use_new_or_not_ours(path):
    living, young, old = (create_lock(path) for _ in range(3))
    foreign = path.with_name(f"{path.name}-process-notes")
    foreign.touch()
    for lock in (young, old):
        os.close(lock.descriptor)
    for file in (living.path, old.path, foreign):
        os.utime(file, (0, 0))
    before = lock_files(path)
    async with follower():
        assert before - lock_files(path) == {old.path}


async def test_there_is_no_proof_of_death_while_a_forked_child_lives(holder, finds_no_proof):
    first = holder("forks an idle child")
    (child,) = pids(first, "child")
    async with follower() as second:
        first.signal(signal.SIGKILL)
        await eventually(lambda: first.returncode)
        await finds_no_proof(second)
        os.kill(child, signal.SIGKILL)
        await eventually(lambda: second.is_leader)


async def test_a_dead_forked_worker_is_succeeded_while_its_parent_lives(holder, finds_no_proof):
    parent = holder("forks a candidate")
    (child,) = pids(parent, "child")
    async with follower() as second:
        await finds_no_proof(second)
        os.kill(child, signal.SIGKILL)
        await eventually(lambda: second.is_leader)
    assert parent.returncode is None


async def test_removing_or_replacing_a_living_holders_lock_file_is_no_proof_of_death(
    holder, finds_no_proof, path
):
    holder()
    (file,) = lock_files(path)
    copy = Path(shutil.copy2(file, path.with_name("copy")))
    async with follower() as second:
        file.unlink()
        await finds_no_proof(second, "No such file")
        assert not file.exists()
        for make in (Path.touch, os.mkfifo, lambda at: at.symlink_to(copy), copy.rename):
            make(file)
            await finds_no_proof(second, "its lock file")
            file.unlink()


async def test_a_link_to_the_lease_file_leads_to_the_same_locks(holder, path, tmp_path):
    kill(holder())
    (tmp_path / "link").symlink_to(path)
    async with follower(backend=LocalBackend(tmp_path / "link")) as second:
        await eventually(lambda: second.is_leader)


@pytest.fixture
def dead(path):
    """The lock of a process that has ended."""
    lock = create_lock(path)
    os.close(lock.descriptor)
    assert not doubt_of_death(path, lock.fingerprint)
    return lock


@pytest.mark.parametrize(
    "form", ["", "{name}", "{name}-", "{mark}\n", " {mark}", "{mark}0", "/../{mark}", "{mark}\0"]
)
def test_a_garbled_lock_fingerprint_is_no_proof_of_death_and_opens_no_file(
    path, dead, monkeypatch, form
):
    with monkeypatch.context() as patch:
        patch.delattr(os, "open")
        assert doubt_of_death(path, form.format(mark=dead.fingerprint, name=dead.fingerprint[:32]))


def test_a_lock_of_another_kernel_is_no_proof_of_death(path, dead, monkeypatch):
    monkeypatch.setattr(local_lock, "_boot_id", lambda: "another")
    assert "another kernel" in doubt_of_death(path, dead.fingerprint)


@pytest.mark.parametrize(
    ("content", "proof"),
    [
        ("999999999 {here}\n", True),
        ("999999999 pid:[1]\n", False),
        ("999999999 {here}", False),
        ("{group} {here}\n", False),
        ("{pid} {here}\n", False),
        ("0 {here}\n", False),
        ("\xff", False),
    ],
)
def test_a_command_named_in_the_lock_file_must_have_ended_before_a_takeover(
    path, dead, content, proof
):
    here = local_lock.pid_namespace()
    dead.path.write_text(content.format(here=here, group=os.getpgrp(), pid=os.getpid()))
    assert (doubt_of_death(path, dead.fingerprint) is None) is proof


def no_locks(descriptor, operation):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@pytest.mark.parametrize(
    ("flock", "cause"), [(no_locks, "No locks available"), (lambda *_: None, "does not enforce")]
)
async def test_where_locks_do_not_work_one_warning_says_so_and_the_election_runs(
    holder, path, monkeypatch, caplog, flock, cause
):
    holder()
    files = lock_files(path)
    monkeypatch.setattr(fcntl, "flock", flock)
    async with follower() as second, follower("other") as other:
        await other.leading.wait()
        await asyncio.sleep(0.1)
        assert not second.is_leader
    (warning,) = (each.message for each in caplog.records if "fast failover" in each.message)
    assert cause in warning
    assert lock_files(path) == files


async def test_many_elections_share_one_lock_file_and_one_thread_for_a_holder(
    holder, path, monkeypatch
):
    looks = Counter()
    monkeypatch.setattr(
        local_proofs,
        "doubt_of_death",
        lambda *_: looks.update([threading.current_thread()]) or "alive",
    )
    holder()
    async with follower(), follower(), follower():
        await eventually(lambda: looks.total() > 10)
        assert len(lock_files(path)) == 2
    (thread,) = looks
    await eventually(lambda: not thread.is_alive())


async def test_an_election_without_fast_failover_makes_no_lock_file(path):
    async with Election("job", backend="local").running() as election:
        await election.leading.wait()
    assert not lock_files(path)


async def test_a_follower_logs_why_a_dead_holder_is_waited_for(holder, path, caplog):
    first = holder(duration=4)
    (file,) = lock_files(path)
    file.unlink()
    kill(first)
    async with follower():
        await eventually(lambda: f"its lock file {file} cannot be read" in caplog.text)
