"""Fast failover on the real API server, with the statuses that a real kubelet recorded.

The leases are longer than any test may wait, so a takeover can only come by proof.
"""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import pytest

from aioleader._core.proofs import hash_of
from aioleader._core.record import ProcessId
from aioleader._kube import pod_proofs
from aioleader._kube.termination_log import TerminationLog
from aioleader.backends import KubernetesBackend
from aioleader.backends._base import provider_of
from aioleader.shards import Shards
from tests.pods.recordings import Replay
from tests.support.accounts import Account
from tests.support.cluster import SCHEDULER_LEADS
from tests.support.mounts import KATA_SOURCE
from tests.support.replicas import LEASE
from tests.support.waiting import eventually

MARK = "aioleader-mark-" + "a1" * 16
POD_RULE = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "watch"]}
RENEWED = "2026-01-01T00:00:00.000000Z"
NOTE = {"v": 1, "term": "t-1", "renewTime": RENEWED, "mark": hash_of(MARK), "pod": "holder"}


@pytest.fixture
def account(new_account, cluster, namespace):
    account = new_account()
    cluster.grant(account.user, [POD_RULE], namespace)
    return account


@pytest.fixture
def hold(cluster, namespace):
    """Make the Lease as a holder in the pod "holder" leaves it. This pins format 1."""

    def make(note=NOTE, duration=600, name=LEASE, seat=None):
        claim = {"v": 1, "term": "t-1", "write": 1, "duration": duration, "holder": "h"}
        annotations = {
            "aioleader/term": json.dumps(claim),
            "aioleader/process": note if isinstance(note, str) else json.dumps(note),
        }
        if seat:
            annotations["aioleader/seat"] = json.dumps(seat)
        spec = {"holderIdentity": "h", "leaseDurationSeconds": duration, "renewTime": RENEWED}
        cluster.create_lease(namespace, name, spec, annotations=annotations)

    return make


@pytest.fixture
def statuses(monkeypatch):
    """Each pod that a follower has looked at for proof."""
    seen, fingerprints_of_dead = [], pod_proofs.fingerprints_of_dead
    monkeypatch.setattr(
        pod_proofs,
        "fingerprints_of_dead",
        lambda pod: seen.append(pod) or fingerprints_of_dead(pod),
    )
    return seen


def warnings(caplog):
    return [each.message for each in caplog.records if "fast failover" in each.message]


async def writes_sent(election, account):
    """Return the writes that were sent. Any that the election decided on has been sent by the time
    it stops."""
    await asyncio.sleep(0.2)
    return election.is_leader or bool(account.requests(verb="update"))


@pytest.mark.parametrize(
    "fate", ["killed", "killed_twice", "killed_under_frozen_kubelet", "deleted_and_killed"]
)
async def test_a_holder_whose_pod_reports_its_death_is_succeeded_at_once(
    cluster, namespace, account, candidate, hold, statuses, caplog, fate
):
    replay = Replay(cluster, namespace, fate)
    hold()
    async with candidate(account.backend(), fast_failover=True).running() as follower:
        await eventually(lambda: statuses)
        assert not follower.is_leader
        await asyncio.to_thread(replay.play, f"words\n{MARK}\n")
        await eventually(lambda: follower.is_leader)
    assert "there is proof that h has died; taking over" in caplog.text


async def test_a_death_before_the_follower_started_counts_and_the_event_says_so(
    cluster, namespace, kubeconfig, candidate, hold
):
    def events():
        return [each["message"] for each in cluster.get(path)["items"]]

    path = f"/api/v1/namespaces/{namespace}/events"
    Replay(cluster, namespace, "killed").play(MARK)
    hold()
    backend = KubernetesBackend(kubeconfig=kubeconfig)
    async with candidate(backend, fast_failover=True, identity="f").running():
        await eventually(events)
        assert events() == ["f became leader, on proof that the last holder had died"]


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        ("killed", "aioleader-mark-" + "b2" * 16),
        ("killed_with_shared_processes", MARK),
        ("sidecar_killed", MARK),
        ("deleted_by_force", MARK),
    ],
)
async def test_a_pod_status_that_shows_no_real_exit_is_no_proof_of_death(
    cluster, namespace, account, candidate, hold, statuses, fate, message
):
    replay = Replay(cluster, namespace, fate)
    hold()
    async with candidate(account.backend(), fast_failover=True).running() as follower:
        await eventually(lambda: statuses)
        last = (await asyncio.to_thread(replay.play, message))[-1]
        if last["type"] == "DELETED":
            await eventually(
                lambda: statuses[-1]["metadata"].get("deletionGracePeriodSeconds") == 0
            )
        else:
            version = cluster.get(f"/api/v1/namespaces/{namespace}/pods/holder")["metadata"]
            await eventually(lambda: statuses[-1]["metadata"] == version)
        assert not await writes_sent(follower, account)


@pytest.fixture
def waiting_member(cluster, namespace, tmp_path, hold):
    """Four shards, all claimed by "h" on seat 0, and a member that waits to start them."""
    seat = {"v": 1, "term": "t-1", "renewTime": RENEWED, "writtenOn": 0, "count": 4, "shards": "f"}
    hold(name="w.seat-0", seat=seat)
    (folder := tmp_path / "member").mkdir()
    account = Account(cluster, namespace, folder, "get list watch create update", names=())
    cluster.grant(account.user, [POD_RULE], namespace)
    shards = Shards("w", 4, backend=account.backend(), fast_failover=True)

    def claims_all():
        annotations = cluster.lease(namespace, "w.seat-1")["metadata"]["annotations"]
        return json.loads(annotations["aioleader/seat"])["shards"] == "f"

    @asynccontextmanager
    async def running():
        async with shards.running():
            await eventually(lambda: shards.report().is_member and claims_all())
            yield shards

    return running


async def test_a_dead_members_shards_are_all_taken_at_once(
    cluster, namespace, waiting_member, statuses, caplog
):
    caplog.set_level(logging.INFO, "aioleader")
    replay = Replay(cluster, namespace, "killed")
    async with waiting_member() as shards:
        await eventually(lambda: statuses)
        assert not shards.owned
        await asyncio.to_thread(replay.play, MARK)
        await eventually(lambda: len(shards.owned) == 4)
    assert caplog.text.count("there is proof that h has died; freeing its Lease (seat 0)") == 1


async def test_a_member_whose_pod_was_deleted_by_force_keeps_its_shards(
    cluster, namespace, waiting_member, statuses
):
    replay = Replay(cluster, namespace, "deleted_by_force")
    async with waiting_member() as shards:
        await eventually(lambda: statuses)
        await asyncio.to_thread(replay.play, MARK)
        await eventually(lambda: statuses[-1]["metadata"].get("deletionGracePeriodSeconds") == 0)
        await asyncio.sleep(0.2)
        assert not shards.owned
    assert cluster.lease(namespace, "w.seat-0")["spec"]["holderIdentity"] == "h"


@pytest.mark.parametrize(
    "note",
    [
        "{",
        "[" * 100_000,
        NOTE | {"v": 2},
        NOTE | {"term": "t-0"},
        NOTE | {"renewTime": "2025-01-01T00:00:00.000000Z"},
        NOTE | {"mark": 7},
        NOTE | {"pod": None},
        NOTE | {"pod": "../../../kube-system/pods/holder"},
        NOTE | {"pod": "holder,metadata.namespace=kube-system"},
    ],
    ids=range(9),
)
async def test_a_garbled_or_outdated_process_annotation_is_no_proof_and_affects_no_request(
    cluster, namespace, account, candidate, hold, note
):
    Replay(cluster, namespace, "killed").play(MARK)
    hold(note)
    async with candidate(account.backend(), fast_failover=True).running() as follower:
        await eventually(lambda: follower.report().holder)
        assert not await writes_sent(follower, account)
    assert len(cluster.requests(account.user)) == len(account.requests())


async def test_a_go_holder_is_not_taken_over_on_the_proof_about_its_predecessor(
    cluster, namespace, account, candidate, hold
):
    Replay(cluster, namespace, "killed").play(MARK)
    hold(duration=1)
    annotations = cluster.lease(namespace, LEASE)["metadata"]["annotations"]
    with cluster.scheduler(namespace, LEASE, 90, 60, 0.3) as go:
        await asyncio.to_thread(go.wait_for, SCHEDULER_LEADS, 60)
        async with candidate(account.backend(), fast_failover=True).running() as follower:
            await eventually(lambda: follower.report().holder)
            seen = cluster.lease(namespace, LEASE)
            assert seen["metadata"]["annotations"] == annotations  # Go has carried them along.
            await eventually(lambda: cluster.lease(namespace, LEASE)["spec"] != seen["spec"])
            assert not await writes_sent(follower, account)
    assert not cluster.requests(account.user, resource="pods")


async def test_a_replica_without_fast_failover_reads_no_pod_and_names_none_in_the_lease(
    cluster, namespace, account, candidate, mounts
):
    log = mounts("0" * 32)
    async with candidate(account.backend()).running() as election:
        await election.leading.wait()
        annotations = cluster.lease(namespace, LEASE)["metadata"]["annotations"]
    assert list(annotations) == ["aioleader/term"]
    assert log.read_text() == "the application's own words"
    assert not cluster.requests(account.user, resource="pods")


async def test_a_holders_nonce_proves_its_death_and_is_published_nowhere_else(
    cluster, namespace, account, candidate, mounts, proxy, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG, "aioleader")
    replay, link = Replay(cluster, namespace, "killed"), proxy()
    monkeypatch.setenv("POD_NAME", "holder")
    log = mounts(replay.uid)
    holder = candidate(account.backend(link), fast_failover=True)
    follower = candidate(account.backend(), fast_failover=True)
    async with holder.running():
        await holder.leading.wait()
        words, mark = log.read_text().splitlines()
        assert words == "the application's own words"
        assert mark[-32:] not in json.dumps(cluster.lease(namespace, LEASE)) + caplog.text
        await eventually(lambda: cluster.requests(account.user, resource="pods"))
        assert warnings(caplog) == []
        monkeypatch.setattr(TerminationLog, "write_nonce", lambda log: "another container's")
        monkeypatch.setattr(TerminationLog, "restore", lambda *_: False)
        async with follower.running():
            link.refuse()
            await asyncio.to_thread(replay.play, log.read_text())
            await eventually(lambda: follower.is_leader)
            assert follower.term.token > holder.term.token


CAUSES = {
    "no pod": "this process is in no pod",
    "kata": "Kata",
    "crowded": "keeps only 2048 bytes",
    "two logs": "has 2 termination logs",
    "read-only": "cannot write to the termination log",
    "host name": "set POD_NAME",
    "namesake": "set POD_NAME",
    "shared": "shareProcessNamespace",
    "no right": "--fast-failover",
}


@pytest.mark.parametrize("case", CAUSES)
async def test_where_fast_failover_cannot_work_one_warning_says_why_and_the_election_runs(
    cluster, namespace, new_account, account, candidate, mounts, monkeypatch, caplog, case
):
    fate = "killed_with_shared_processes" if case == "shared" else "killed"
    uid = Replay(cluster, namespace, fate, sidecars=5 if case == "crowded" else 0).uid
    monkeypatch.setattr(pod_proofs, "NONCE_CHECK_PERIOD", 0.05)
    monkeypatch.setenv("POD_NAME", "Not_A_Pod" if case == "host name" else "holder")
    if case == "kata":
        mounts(uid, source=KATA_SOURCE)
    elif case != "no pod":
        log = mounts("0" * 32 if case == "namesake" else uid)
    if case == "crowded":
        log.write_text("x" * 3000)
    if case == "two logs":
        mounts(uid, "another")
    if case == "read-only":
        log.unlink()
        log.mkdir()
    backend = (new_account() if case == "no right" else account).backend()
    a, b = (candidate(backend, fast_failover=True) for _ in "ab")
    async with a.running():
        await a.leading.wait()
        async with b.running():
            await eventually(lambda: warnings(caplog) and b.report().holder)
            await a.resign()
            await b.leading.wait()
    (warning,) = warnings(caplog)
    assert CAUSES[case] in warning


async def test_fast_failover_works_once_a_missing_right_on_pods_is_granted(
    cluster, namespace, new_account, candidate, hold, caplog
):
    Replay(cluster, namespace, "killed").play(MARK)
    hold()
    account = new_account()
    async with candidate(account.backend(), fast_failover=True).running() as follower:
        await eventually(lambda: "Lease to expire until this is fixed" in caplog.text)
        await asyncio.to_thread(cluster.grant, account.user, [POD_RULE], namespace)
        await eventually(lambda: follower.is_leader)


async def test_a_nonce_that_the_application_erases_is_put_back_with_one_warning(
    cluster, namespace, account, candidate, mounts, monkeypatch, caplog
):
    monkeypatch.setenv("POD_NAME", "holder")
    monkeypatch.setattr(pod_proofs, "NONCE_CHECK_PERIOD", 0.05)
    log = mounts(Replay(cluster, namespace, "killed").uid)
    async with candidate(account.backend(), fast_failover=True).running():
        mark = log.read_text().split()[-1]
        for text in ("overwritten", f"{mark}\n{'x' * 5000}"):
            log.write_text(text)
            await eventually(lambda text=text: log.read_text() == f"{text}\n{mark}\n")
    (warning,) = warnings(caplog)
    assert "was overwritten" in warning


@pytest.mark.parametrize(
    ("fate", "words"),
    [
        ("killed", "'main' ended, but without the nonce"),
        ("deleted_by_force", "its pod holder was deleted"),
        (None, "no pod holder was seen"),
    ],
)
async def test_a_follower_can_say_why_it_has_no_proof(
    cluster, namespace, account, statuses, fate, words
):
    replay = fate and Replay(cluster, namespace, fate)
    async with provider_of(account.backend()).open_proofs(None, "follower") as proofs:
        following = proofs.follow(ProcessId(hash_of(MARK), "holder"), pytest.fail)
        if replay:
            await eventually(lambda: statuses)
            await asyncio.to_thread(replay.play, "a traceback")
        await eventually(lambda: words in following.why_no_proof())
