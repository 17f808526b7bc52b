"""Tools and settings that keep ending terms, or keep them from starting, though no request fails.

The first tests use the real API server. The rest run on virtual time, at 15/10/2 s.
"""

import asyncio
import logging

import attrs
import pytest

from aioleader import BackendError, Election, leader
from aioleader._core.record import Record, Spec
from aioleader._core.saved import NOTHING_SAVED, Section
from aioleader.backends import KubernetesBackend
from aioleader.backends._memory import MemoryStore
from aioleader.shards import Shards
from aioleader.testing import FakeCluster
from tests.cli.conftest import cli, run
from tests.support.admission import replacing_webhook
from tests.support.fake_lease import FakeLease
from tests.support.replicas import AMPLE, LEASE
from tests.support.waiting import eventually

__all__ = ["cli", "run"]

POLICY = "A mutating admission policy or webhook is rewriting Leases"


@pytest.fixture
def said(caplog):
    """`said(text)` gives the warnings and errors so far that contain `text`."""
    caplog.set_level(logging.WARNING, "aioleader")
    return lambda text="": [line for line in caplog.messages if text in line]


@pytest.fixture
def backend(kubeconfig):
    return KubernetesBackend(kubeconfig=kubeconfig, events=False)


async def test_a_webhook_that_replaces_the_annotations_is_named_wherever_errors_are_reported(
    cluster, namespace, kubeconfig, backend, run, said
):
    election, shards = Election(LEASE, backend=backend), Shards("mail", 4, backend=backend)
    with replacing_webhook(cluster, namespace):
        async with election.running(), shards.running():
            await eventually(lambda: election.report().error and shards.report().error)
            assert "removes or changes aioleader/term" in str(election.report().error)
            assert POLICY in str(shards.report().error)
            with pytest.raises(BackendError, match=POLICY):
                async with leader("migration", backend=backend):
                    pass
        doctor = await run("doctor", "other", "--kubeconfig", kubeconfig)
    assert (doctor.status, POLICY in doctor.stdout) == (1, True)
    assert POLICY in said(f"{LEASE}: cannot take part")[0]
    assert POLICY in said("mail: cannot take part")[0]
    assert not said("another process")


@pytest.mark.parametrize("lease", [LEASE, f"{LEASE}.seat-0"], ids=["election", "shards"])
async def test_the_tool_that_overwrites_the_spec_is_named(cluster, namespace, backend, said, lease):
    options = {"backend": backend, **AMPLE}
    replica = Election(LEASE, **options) if lease == LEASE else Shards(LEASE, 1, **options)
    async with replica.running():
        await eventually(lambda: replica.is_leader if lease == LEASE else replica.owned)
        path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{lease}"
        manifest = {"spec": {"holderIdentity": ""}}
        cluster.request("PATCH", f"{path}?fieldManager=argocd-controller", manifest)
        [line] = await eventually(lambda: said("another writer changed"))
    assert "take the spec out of that manifest" in line
    assert line.endswith("these other writers: 'argocd-controller'")


@pytest.mark.parametrize("lease", [LEASE, f"{LEASE}.seat-0"], ids=["election", "shards"])
async def test_the_options_that_get_a_lease_deleted_are_named(
    cluster, namespace, kubeconfig, said, lease
):
    owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "1234"}
    labels = {"app.kubernetes.io/instance": "shop"}
    backend = KubernetesBackend(kubeconfig=kubeconfig, owner_reference=owner, labels=labels)
    options = {"backend": backend, **AMPLE}
    replica = Election(LEASE, **options) if lease == LEASE else Shards(LEASE, 1, **options)
    async with replica.running():
        await eventually(lambda: replica.is_leader if lease == LEASE else replica.owned)
        cluster.delete_lease(namespace, lease)
        [line] = await eventually(lambda: said("the Lease was deleted; cancelling"))
    assert "if its owner 'web' is gone" in line
    assert "for its label app.kubernetes.io/instance" in line


@pytest.fixture
def fake():
    return FakeCluster()


@attrs.define
class Admission:
    """Sits between the replicas and a fake cluster. `change(lease, record)` gives what is stored.

    The watch shows each write before its reply comes, as it often does on a real server.
    """

    change: object = None
    writes: int = 0


@pytest.fixture
def admission(fake, monkeypatch):
    admission, write = Admission(), MemoryStore.write

    async def admit(store, name, record, **options):
        admission.writes += 1
        await asyncio.sleep(0.1)
        if admission.change:
            record = admission.change(FakeLease(fake, name), record)
        result = await write(store, name, record, **options)
        await asyncio.sleep(0.1)
        return result

    monkeypatch.setattr(MemoryStore, "write", admit)
    return admission


def without_annotations(_, record):
    return Record(record.spec, uid=record.uid, version=record.version)


def with_a_longer_duration(_, record):
    return attrs.evolve(record, spec=attrs.evolve(record.spec, duration=30))


def without_saved_values(_, record):
    return attrs.evolve(record, saved=NOTHING_SAVED)


def after_another_edit(lease, record):
    lease.write(lease.record)
    return record


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("policy", "part"),
    [
        (without_annotations, "aioleader/term"),
        (with_a_longer_duration, "spec.leaseDurationSeconds"),
    ],
)
async def test_the_interference_error_lasts_as_long_as_the_policy_and_is_logged_once(
    fake, admission, said, policy, part
):
    admission.change = policy
    async with Election(LEASE, backend=fake).running() as election:
        for _ in range(40):
            await asyncio.sleep(3)
            assert part in str(election.report().error)
        assert len(said()) == len(said(POLICY)) == 1
        admission.change = None
        await asyncio.sleep(31)
        assert (election.is_leader, election.report().error) == (True, None)


@pytest.mark.looptime
async def test_a_follower_forgets_the_interference_error_once_another_leads(fake, admission):
    admission.change = without_annotations
    async with Election(LEASE, backend=fake).running() as election:
        await eventually(lambda: election.report().error)
        fake.hand_over(LEASE)
        await asyncio.sleep(46)
        assert election.report().error is None


@pytest.mark.looptime
async def test_a_member_does_not_take_seat_after_seat_when_a_policy_removes_annotations(
    fake, admission, said
):
    admission.change = without_annotations
    async with Shards("mail", 4, backend=fake).running() as shards:
        await asyncio.sleep(60)
        assert POLICY in str(shards.report().error)
        assert admission.writes < 30
        assert len(said(POLICY)) == 1
        admission.change = None
        await asyncio.sleep(40)
        assert (len(shards.owned), shards.report().error) == (4, None)


@pytest.mark.looptime
async def test_a_policy_that_removes_only_the_table_is_named(fake, admission, said):
    admission.change = lambda _, record: attrs.evolve(record, table=None)
    async with Shards("mail", 4, backend=fake).running() as shards:
        await asyncio.sleep(60)
        assert "aioleader/shards" in str(shards.report().error)
    assert len(said(POLICY)) == 1


@pytest.mark.looptime
@pytest.mark.parametrize("kind", ["election", "shards"])
async def test_a_save_that_a_policy_removes_raises_and_costs_no_term(fake, admission, kind):
    replica = (
        Election(LEASE, backend=fake) if kind == "election" else Shards(LEASE, 1, backend=fake)
    )
    async with replica.running():
        await asyncio.sleep(3)
        term = replica.term if kind == "election" else replica.owned[0]
        await term.save("cursor", 1)
        admission.change, admission.writes = without_saved_values, 0
        with pytest.raises(BackendError, match=POLICY):
            async with asyncio.timeout(60):
                await term.save("cursor", 2)
        await asyncio.sleep(30)
        assert admission.writes < 60
        admission.change = None
        await term.save("cursor", 3)
        assert term.valid


@pytest.mark.looptime
@pytest.mark.parametrize("kind", ["election", "shards"])
async def test_a_controller_whose_edits_beat_every_write_is_named(fake, admission, said, kind):
    replica = (
        Election(LEASE, backend=fake) if kind == "election" else Shards(LEASE, 1, backend=fake)
    )
    async with replica.running():
        await asyncio.sleep(3)
        admission.change = after_another_edit
        await asyncio.sleep(20)
        assert "a controller that keeps editing it" in str(replica.report().error)
        [lost] = said("no renewal was confirmed")
        assert "each write of the Lease meets a conflict" in lost
        admission.change = None
        await asyncio.sleep(20)
        assert replica.report().error is None


@pytest.mark.looptime
async def test_a_tool_that_keeps_replacing_a_free_lease_is_named_and_one_deletion_is_not(
    fake, said
):
    lease = FakeLease(fake, LEASE)

    async def replace_and_wait(seconds):
        lease.delete()
        lease.write(Record(Spec()))
        await asyncio.sleep(seconds)

    fake.hand_over(LEASE)
    lease.write(attrs.evolve(lease.record, spec=attrs.evolve(lease.record.spec, duration=15)))
    async with Election(LEASE, backend=fake).running() as election:
        await asyncio.sleep(3)
        await replace_and_wait(60)
        assert (election.is_leader, said()) == (True, [])
        for _ in range(12):
            await replace_and_wait(10)
        assert not election.is_leader
    [line] = said("nobody can lead")
    assert "a tool that prunes or replaces Leases" in line


@pytest.mark.looptime
async def test_races_and_resignations_among_many_replicas_are_no_interference(
    fake, admission, said
):
    replicas = [Election(LEASE, backend=fake) for _ in range(5)]
    runs = [asyncio.create_task(replica.run()) for replica in replicas]
    for _ in range(20):
        await asyncio.sleep(3)
        await next(replica for replica in replicas if replica.is_leader).resign()
    assert ({replica.report().error for replica in replicas}, said()) == ({None}, [])
    for each in runs:
        each.cancel()
    await asyncio.wait(runs)


@pytest.mark.looptime
async def test_saved_values_outlast_a_policy_that_removes_them_and_no_replica_floods_the_server(
    fake, admission, said
):
    first, second = Election(LEASE, backend=fake), Election(LEASE, backend=fake)
    async with first.running(), first.lead() as term, second.running():
        await term.save("cursor", 7)
        admission.change, admission.writes = without_annotations, 0
        await asyncio.sleep(120)
        assert admission.writes < 300
        assert len(said()) < 10, said()
        admission.change = None
        await asyncio.sleep(10)
        assert "cursor" in FakeLease(fake, LEASE).record.saved[Section.STATE].values
        assert first.report().error is None
