"""Every stored format still opens whole. tests/released/record.py made the recorded files."""

import asyncio
import json
import os
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from aioleader import Election, LeadershipLost, LossReason, leader
from aioleader._core.wire import decode
from aioleader.backends import KubernetesBackend
from aioleader.labels import LeaderLabel
from aioleader.shards import Owner, Shards
from aioleader.testing import FakeCluster
from aioleader.upstream import ClusterUpstream
from tests.released.record import FIXTURES
from tests.support.fake_lease import FakeLease
from tests.support.paths import IMPORT_ROOT
from tests.support.pods import Pods
from tests.support.waiting import eventually

TERM, RESIGN, UPSTREAM = "aioleader/term", "aioleader/resign", "aioleader/upstream"
RANK, INVITATION = "aioleader/rank", "aioleader/invitation"
HOLDER, ADDRESS, DURATION = "web-0", "http://web-0:80", 3

# Format 1 of what leaders save. Leases hold this very text, so a new format gets new lines.
STATE, SCHEDULES = "aioleader/state", "aioleader/schedules"
STATE_1 = r'{"v":1,"seq":2,"values":{"cursor":42,"file":{"name":"Zo\u00eb","at":[1.5,true,null]}}}'
STATE_VALUES = {"cursor": 42, "file": {"name": "Zoë", "at": [1.5, True, None]}}
SCHEDULES_1 = (
    '{"v":1,"seq":9,"values":{'
    '"invoice":{"cron":"30 2 * * *","tz":"Europe/Berlin","through":1699925400000,'
    '"due":1699925400000,"attempt":3,"spared":1,"succeeded":1699839004250},'
    '"sweep":{"every":300.0,"through":1699999800000,'
    '"due":1699999800000,"succeeded":1699999800120}}}'
)

# Format 1 of shards: all the Leases of two members with six shards, as a real server returned them
# after web-1 had saved on shard 5. A new format gets a new file.
SHARDS_1 = json.loads((Path(__file__).parents[1] / "shards" / "format_1.json").read_text())


def recorded(stem):
    return json.loads((FIXTURES / f"{stem}.json").read_text())


def annotations(lease):
    return lease["metadata"].get("annotations", {})


def term_id(lease):
    return json.loads(annotations(lease)[TERM])["term"]


def rows(path):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        found = database.execute("SELECT name, lease FROM leases")
        return {name: json.loads(lease) for name, lease in found}


@pytest.fixture
def backend(kubeconfig):
    return KubernetesBackend(kubeconfig=kubeconfig, events=False)


@pytest.fixture
def restore(cluster, namespace):
    """`restore(stem)` puts a recorded Lease into the test's namespace, and returns it."""

    def restore(stem):
        lease = recorded(stem)
        name = lease["metadata"]["name"]
        return cluster.create_lease(namespace, name, lease["spec"], annotations=annotations(lease))

    return restore


@pytest.fixture
def local_file():
    return shutil.copy(FIXTURES / "leases.sqlite3", os.environ["AIOLEADER_LOCAL_PATH"])


@pytest.fixture
def aioleader(spawn):
    return lambda *words: spawn([sys.executable, "-m", "aioleader", *words], cwd=IMPORT_ROOT)


async def follow_and_take_over(backend):
    """Return the token with which a candidate succeeds the recorded holder."""
    began, addresses = time.monotonic(), {}
    election = Election("job", backend=backend, lease_duration=2)
    election.on_new_leader(lambda holder: addresses.update({holder: election.report().address}))
    async with election.running():
        term = await eventually(lambda: election.term)
        # The wait is the holder's duration, which is the longer one.
        assert time.monotonic() - began >= DURATION
        assert addresses[HOLDER] is None  # Its last renewal is long past.
        return term.token


@pytest.mark.parametrize("stem", ["term", "resign"])
async def test_a_holder_of_a_released_version_is_followed_and_succeeded(backend, restore, stem):
    lease = restore(stem)
    assert await follow_and_take_over(backend) > int(lease["metadata"]["resourceVersion"])


async def test_a_term_is_written_with_the_fields_of_the_released_version(
    cluster, namespace, backend
):
    async with leader("job", backend=backend, identity=HOLDER, address=ADDRESS, lease_duration=3):
        written = annotations(cluster.lease(namespace, "job"))
    released = annotations(recorded("term"))
    assert written.keys() == released.keys()
    varying = {"term": None, "write": None}
    added = {"retryMs": 400}
    assert json.loads(written[TERM]) | varying == json.loads(released[TERM]) | varying | added


async def test_a_request_to_resign_from_a_released_version_is_obeyed(cluster, namespace, backend):
    asked = recorded("resign")
    with pytest.raises(LeadershipLost) as lost:
        async with leader("job", backend=backend):
            ours = term_id(cluster.lease(namespace, "job"))
            request = annotations(asked)[RESIGN].replace(term_id(asked), ours)
            cluster.patch_lease(namespace, "job", {"metadata": {"annotations": {RESIGN: request}}})
            await eventually(lambda: False)
    assert lost.value.reason is LossReason.RESIGNED


def test_a_holder_of_a_released_version_is_asked_to_resign_in_a_format_that_it_reads(
    cluster, namespace, kubeconfig, restore, aioleader
):
    restore("term")
    aioleader("resign", "job", "--kubeconfig", kubeconfig).wait_for(f"^Asked {HOLDER}")
    assert annotations(cluster.lease(namespace, "job")) == annotations(recorded("resign"))


async def test_a_members_lease_from_a_released_version_is_carried_on(
    cluster, namespace, backend, restore
):
    before, hub = restore("upstream"), ClusterUpstream("west", backend)
    await hub.announce("edge-7", "east")
    after = cluster.lease(namespace, "edge-7")
    assert annotations(after) == annotations(before) == {UPSTREAM: "east"}
    assert after["spec"]["renewTime"] != before["spec"]["renewTime"]
    assert after["spec"] | {"renewTime": None} == before["spec"] | {"renewTime": None}
    await hub.announce("edge-7", None)
    assert annotations(cluster.lease(namespace, "edge-7")) == {}


def test_status_shows_all_of_a_local_file_from_a_released_version(local_file, aioleader):
    status = aioleader("status", "--backend", "local", "-o", "json")
    assert status.wait() == 0
    shown = {each["name"]: each for each in json.loads(status.stdout)["items"]}
    assert shown.keys() == {"done", "job"}
    assert shown["done"]["state"] == "released"
    assert (shown["job"]["holder"], shown["job"]["address"]) == (HOLDER, ADDRESS)


async def test_an_election_goes_on_in_a_local_file_from_a_released_version(local_file):
    before = rows(local_file)
    assert await follow_and_take_over("local") > int(before["job"]["metadata"]["resourceVersion"])
    after = rows(local_file)
    assert after["job"]["metadata"]["uid"] == before["job"]["metadata"]["uid"]
    assert after["done"] == before["done"]


async def test_format_1_of_the_state_is_read_and_written(cluster, namespace, backend):
    cluster.create_lease(namespace, "old", annotations={STATE: STATE_1})
    async with leader("old", backend=backend) as old, leader("new", backend=backend) as new:
        for key, value in STATE_VALUES.items():
            assert await old.load(key) == value
            await new.save(key, value)
        version = int(cluster.lease(namespace, "new")["metadata"]["resourceVersion"])
    assert annotations(cluster.lease(namespace, "old")) == {STATE: STATE_1}
    written = annotations(cluster.lease(namespace, "new"))
    on = json.loads(written[STATE])["written"]["on"]
    assert new.token < on < version
    assert written == {STATE: STATE_1[:-1] + f',"written":{{"on":{on},"seq":2}}}}'}


async def test_schedules_go_on_from_records_of_format_1(cluster, namespace, backend):
    cluster.create_lease(namespace, "job", annotations={SCHEDULES: SCHEDULES_1})
    election, firsts = Election("job", backend=backend), {}

    def note_first_run(name):
        async def note(run):
            record = json.loads(annotations(cluster.lease(namespace, "job"))[SCHEDULES])["values"]
            last_success = election.report().jobs[name].last_success
            del record[name]["history"]
            firsts.setdefault(name, (run.due.isoformat(), run.attempt, last_success, record[name]))

        return note

    for name, rule in [
        ("invoice", {"cron": "30 2 * * *", "tz": "Europe/Berlin"}),
        ("sweep", {"every": 300}),
    ]:
        election.schedule(**rule, name=name, missed="all")(note_first_run(name))
    async with election.running():
        await eventually(lambda: len(firsts) == 2)

    records = json.loads(SCHEDULES_1)["values"]
    assert firsts["invoice"] == (
        "2023-11-14T02:30:00+01:00",
        4,  # Of its three tries, one did not count.
        datetime(2023, 11, 13, 1, 30, 4, 250_000, UTC),
        records["invoice"] | {"attempt": 4},
    )
    assert firsts["sweep"] == (
        "2023-11-14T22:15:00+00:00",
        1,
        datetime(2023, 11, 14, 22, 10, 0, 120_000, UTC),
        records["sweep"] | {"through": 1700000100000, "due": 1700000100000, "attempt": 1},
    )


async def test_format_1_of_a_rank_and_an_invitation_is_read_and_accepted(
    cluster, namespace, backend, restore
):
    restore("invitation")
    # But for its acceptance, this rank would leave the release to others for 40 s.
    timing = {"lease_duration": 120, "renew_deadline": 90, "retry_period": 40}
    election = Election("job", backend=backend, identity="web-1", rank=8, **timing)
    async with election.running():
        await eventually(lambda: RESIGN in annotations(cluster.lease(namespace, "job")))
        assert annotations(cluster.lease(namespace, "job")) == annotations(recorded("accepted"))
        assert election.report().holder_rank == 3
        release = {
            "metadata": {"annotations": {TERM: None, RESIGN: None}},
            "spec": {"holderIdentity": "", "leaseDurationSeconds": 1},
        }
        cluster.patch_lease(namespace, "job", release)
        await eventually(lambda: election.is_leader)


async def test_format_1_of_an_open_invitation_is_accepted_by_anyone(
    cluster, namespace, backend, restore
):
    offered = json.loads(annotations(restore("open"))[INVITATION])
    async with Election("job", backend=backend, identity="anyone").running():
        await eventually(lambda: RESIGN in annotations(cluster.lease(namespace, "job")))
    accepted = json.loads(annotations(cluster.lease(namespace, "job"))[INVITATION])
    assert accepted == offered | {"acceptedBy": "anyone"}


async def test_a_rank_and_both_kinds_of_invitation_are_written_in_format_1(
    cluster, namespace, backend
):
    def choices(lease):
        found = annotations(lease)
        return [found.get(key, "").replace(term_id(lease), "TERM") for key in (RANK, INVITATION)]

    def written():
        return choices(cluster.lease(namespace, "job"))

    pods = Pods(cluster, namespace)
    pods.create(HOLDER)
    election = Election("job", backend=backend, rank=3, lease_duration=120, retry_period=0.5)
    async with election.running(), LeaderLabel(election, selector="app=web", pod=HOLDER):
        await eventually(lambda: election.is_leader)
        pods.delete(HOLDER)
        await eventually(lambda: written() == choices(recorded("open")))
        resigning = asyncio.create_task(election.resign(to="web-1"))
        await eventually(lambda: written() == choices(recorded("invitation")))
    await resigning


async def test_a_program_with_no_save_and_no_schedule_writes_neither(cluster, namespace, backend):
    election, loaded = Election("job", backend=backend, retry_period=0.1), []

    @election.job(on_error="restart")
    async def work(term):
        async with term.uninterrupted():
            loaded.append(await term.load("cursor", default=0))

    async with election.running():
        await eventually(lambda: loaded)
        acquired = cluster.lease(namespace, "job")
        await eventually(lambda: cluster.lease(namespace, "job") != acquired)
        renewed = cluster.lease(namespace, "job")
    assert annotations(acquired).keys() == annotations(renewed).keys() == {TERM}
    assert annotations(cluster.lease(namespace, "job")) == {}


@pytest.mark.looptime
async def test_shards_go_on_from_leases_of_format_1():
    """In memory, since no real server would give them their uids and versions again."""
    fake = FakeCluster()
    for lease in SHARDS_1:
        FakeLease(fake, lease["metadata"]["name"]).record = decode(lease)
    async with Shards("job", 6, backend=fake, identity="new").running() as shards:
        await asyncio.sleep(DURATION - 0.1)
        assert shards.report().members == {"web-0": 3, "web-1": 3, "new": 0}
        # Their last renewals are long past, so their addresses are withheld.
        assert [shards.owner(2), shards.owner(3)] == [Owner(HOLDER), Owner("web-1")]
        await asyncio.sleep(0.5)
        assert (len(shards.owned), await shards.owned[5].load("cursor")) == (6, 42)


def lasting_parts(leases):
    """What two runs of the same program have in common."""
    varying = {"term", "write", "renewTime", "writtenOn", "token", "uid", "crc", "duration"}

    def blank(fields):
        # These keys were added after the Leases were recorded.
        for key in ("retryMs", "tableFormat", "seenPause"):
            fields.pop(key, None)
        return {key: type(value) if key in varying else value for key, value in fields.items()}

    return {
        lease["metadata"]["name"]: (
            lease["metadata"].get("labels"),
            {key: json.loads(text, object_hook=blank) for key, text in annotations(lease).items()},
        )
        for lease in leases
    }


async def test_shards_are_written_in_format_1(cluster, namespace, backend):
    options = {"backend": backend, "settle": 0, "lease_duration": 90}
    first, second = (
        Shards("job", 6, identity=who, address=f"http://{who}:80", **options)
        for who in (HOLDER, "web-1")
    )
    async with first.running():
        await eventually(lambda: first.owned)
        async with second.running():
            await eventually(lambda: second.owned)
            await second.owned[5].save("cursor", 42)
            written = cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
    assert lasting_parts(written["items"]) == lasting_parts(SHARDS_1)
