"""All that commit 1837843 stored still opens whole. tests/released/record.py made the files."""

import asyncio
import hashlib
import json
import shutil
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from aioleader import Election
from aioleader._core.wire import decode, encode
from aioleader.backends import KubernetesBackend, LocalBackend
from aioleader.shards import Owner, Shards
from aioleader.testing import FakeCluster
from aioleader.upstream import ClusterUpstream
from tests.pods.recordings import Replay
from tests.released.record import FIXTURES
from tests.support.fake_lease import FakeLease
from tests.support.waiting import eventually

RECORDED = FIXTURES / "1837843"
# This is the recorded holders' lease duration. No test may wait that long on the real clock.
DURATION = 90

needs_boot_id = pytest.mark.skipif(sys.platform != "linux", reason="the locks are from Linux")


def recorded(stem):
    return json.loads((RECORDED / f"{stem}.json").read_text())


def annotations(lease):
    return lease["metadata"].get("annotations", {})


def fake_cluster_with(*leases):
    """A cluster at the time of their last renewal. No real one would give them their uids again."""
    fake = FakeCluster()
    fake.set_time(datetime.fromisoformat(max(each["spec"].get("renewTime", "") for each in leases)))
    for lease in leases:
        FakeLease(fake, lease["metadata"]["name"]).record = decode(lease)
    return fake


def stored(fake, name="job"):
    return annotations(encode(FakeLease(fake, name).record, name))


def restore(cluster, namespace, stem):
    lease = recorded(stem)
    name = lease["metadata"]["name"]
    return cluster.create_lease(namespace, name, lease["spec"], annotations=annotations(lease))


@pytest.fixture
def backend(kubeconfig):
    return KubernetesBackend(kubeconfig=kubeconfig, events=False)


def test_the_recorded_leases_hold_every_annotation_and_a_write_keeps_all_their_keys():
    leases = [*map(recorded, ["election", "accepted", "open", "upstream"]), *recorded("shards")]
    for lease in leases:
        written = encode(decode(lease), lease["metadata"]["name"])
        assert written["spec"] == lease["spec"]
        for key, text in annotations(lease).items():
            kept = annotations(written)[key]
            assert kept == text or json.loads(text).items() <= json.loads(kept).items()
    names = "term resign upstream state schedules process rank invitation seat shards owner"
    found = {key for lease in leases for key in annotations(lease)}
    assert found == {f"aioleader/{name}" for name in names.split()}


@pytest.mark.looptime
async def test_a_successor_goes_on_from_the_cursor_and_the_schedules_that_1837843_stored():
    election, runs = Election("job", backend=fake_cluster_with(recorded("election"))), []

    @election.schedule("* * * * *", tz="Europe/Berlin", missed="all")
    async def invoice(run):
        runs.append(("invoice", run.due.isoformat(), run.attempt))

    @election.schedule(every=2, missed="all")
    async def sweep(run):
        runs.append(("sweep", run.due.isoformat(), run.attempt))

    async with election.running():
        await asyncio.sleep(0.1)
        report = election.report()
        assert (report.holder, report.address) == ("web-0", "http://web-0:80")
        assert report.holder_rank == 3
        assert report.jobs["sweep"].last_success == datetime(2027, 1, 1, 1, 6, 0, 57_000, UTC)
        await asyncio.sleep(DURATION - 0.2)
        assert not election.is_leader
        await asyncio.sleep(20)
        assert await election.term.load("cursor") == 37
    assert [run[1:] for run in runs if run[0] == "invoice"] == [
        ("2027-01-01T02:06:00+01:00", 2),
        ("2027-01-01T02:07:00+01:00", 1),
    ]
    assert next(run[1:] for run in runs if run[0] == "sweep") == ("2027-01-01T01:06:02+00:00", 1)


@pytest.mark.looptime
async def test_an_invited_successor_accepts_in_the_format_that_1837843_stored():
    fake = fake_cluster_with(recorded("election"))
    async with Election("job", backend=fake, identity="web-1").running():
        await asyncio.sleep(5)
        assert stored(fake) == annotations(recorded("accepted"))


@pytest.mark.looptime
async def test_anyone_accepts_an_open_invitation_that_1837843_stored():
    fake = fake_cluster_with(recorded("open"))
    async with Election("job", backend=fake, identity="anyone").running():
        await asyncio.sleep(5)
        assert json.loads(stored(fake)["aioleader/invitation"])["acceptedBy"] == "anyone"


def test_a_request_to_resign_that_1837843_stored_names_the_holders_term():
    record = decode(recorded("accepted"))
    assert record.resign == record.term == "636bbf77c15f866a-1"


@pytest.mark.looptime
async def test_a_new_member_goes_on_from_the_table_and_checkpoints_that_1837843_stored():
    fake = fake_cluster_with(*recorded("shards"))
    async with Shards("job", 6, backend=fake, identity="new").running() as shards:
        await asyncio.sleep(0.1)
        assert shards.owner(2) == Owner("web-0", "http://web-0:80")
        assert shards.owner(3) == Owner("web-1", "http://web-1:80")
        await asyncio.sleep(DURATION - 0.2)
        assert shards.report().members == {"web-0": 3, "web-1": 3, "new": 0}
        await asyncio.sleep(5)
        assert [await term.load("cursor") for term in shards.owned.values()] == [2] * 6


def test_the_seats_claims_and_checkpoint_owners_that_1837843_stored_are_read():
    records = {lease["metadata"]["name"]: decode(lease) for lease in recorded("shards")}
    claims = [records[f"job.seat-{seat}"].current_seat_note.shards for seat in (0, 1)]
    assert [(claim.count, claim.mask) for claim in claims] == [(6, 0b000111), (6, 0b111000)]
    tokens = [records[f"job.checkpoint-{shard}-of-6"].owner_token for shard in range(6)]
    assert tokens == [203] * 3 + [221] * 3


async def test_a_termination_log_that_1837843_wrote_proves_the_holders_death(
    cluster, namespace, backend
):
    pod = Replay(cluster, namespace, "killed", "pod-0")
    restore(cluster, namespace, "election")
    async with Election("job", backend=backend, fast_failover=True).running() as election:
        await eventually(lambda: election.report().holder == "web-0")
        await asyncio.to_thread(pod.play, (RECORDED / "termination-log").read_text())
        await eventually(lambda: election.is_leader)


async def test_the_upstream_that_1837843_stored_in_a_members_lease_is_kept(
    cluster, namespace, backend
):
    before = restore(cluster, namespace, "upstream")
    await ClusterUpstream("west", backend).announce("edge-7", "east")
    after = cluster.lease(namespace, "edge-7")
    assert annotations(after) == annotations(before) == {"aioleader/upstream": "east"}
    assert after["spec"]["renewTime"] != before["spec"]["renewTime"]


def fingerprint(boot_id, device, inode):
    return hashlib.sha256(f"{boot_id} {device} {inode}".encode()).hexdigest()[:16]


@pytest.fixture
def local_file(tmp_path):
    """The recorded local file, as it would be had its processes run in this folder.

    A Lease names its holder's lock by a hash of the boot id, the device and the inode, so that a
    copy proves nothing. This puts each copy's hash in the place of the original's.
    """
    path = shutil.copytree(RECORDED / "local", tmp_path / "local") / "leases.sqlite3"
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with closing(sqlite3.connect(path)) as database, database:
        for name, origin in recorded("locks").items():
            copy = path.with_name(name).stat()
            hashes = [fingerprint(*origin), fingerprint(boot_id, copy.st_dev, copy.st_ino)]
            database.execute("UPDATE leases SET lease = replace(lease, ?, ?)", hashes)
    return path


@needs_boot_id
async def test_work_in_a_local_file_of_1837843_goes_on_at_once_since_its_holders_lock_is_free(
    local_file,
):
    options = {"backend": LocalBackend(local_file), "fast_failover": True}
    done, job = Election("done", **options), Election("job", **options)
    shards = Shards("job", 2, **options)
    async with done.running(), job.running(), shards.running():
        await eventually(lambda: done.is_leader and job.is_leader and len(shards.owned) == 2)
        for term in (done.term, job.term, *shards.owned.values()):
            assert await term.load("cursor") == 1


@needs_boot_id
async def test_the_lock_of_aioleader_run_is_proof_once_the_command_that_it_names_has_ended(
    local_file, spawn
):
    (lock,) = (path for path in local_file.parent.glob("*-process-*") if path.read_text())
    command, (group, pid_namespace) = spawn(["sleep", "600"]), lock.read_text().split()
    ours = str(Path("/proc/self/ns/pid").readlink())
    lock.write_text(
        lock.read_text().replace(pid_namespace, ours).replace(group, str(command.pid), 1)
    )

    election = Election("command", backend=LocalBackend(local_file), fast_failover=True)
    async with election.running():
        await eventually(lambda: election.report().holder == "web-0")
        await asyncio.sleep(0.1)
        assert not election.is_leader
        command.close()
        await eventually(lambda: election.is_leader)
