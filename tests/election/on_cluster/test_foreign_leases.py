"""Leases as other writers leave them, and as other readers find them."""

import json
import time

import pytest

from tests.support.probes import follows, leads, logged, renews
from tests.support.replicas import LEASE, timings
from tests.support.waiting import eventually

MANIFEST = f"""
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {LEASE}
  labels: {{app.kubernetes.io/managed-by: Helm}}
  annotations: {{meta.helm.sh/release-name: web}}
"""


@pytest.mark.parametrize("mode", ["--server-side=false", "--server-side=true"])
async def test_an_empty_lease_from_a_manifest_is_taken_at_once_and_survives_reapplying(
    new_account, candidate, cluster, namespace, mode
):
    def apply(manifest):
        cluster.kubectl("apply", mode, "--validate=false", "-n", namespace, "-f-", stdin=manifest)

    apply(MANIFEST)
    async with candidate(new_account("get update watch").backend()).running() as election:
        term = await leads(election)
        apply(MANIFEST.replace("release-name: web", "release-name: shop"))
        await renews(term, 2)
    metadata = cluster.lease(namespace, LEASE)["metadata"]
    assert metadata["labels"] == {"app.kubernetes.io/managed-by": "Helm"}
    assert metadata["annotations"]["meta.helm.sh/release-name"] == "shop"


@pytest.mark.parametrize(
    ("annotation", "timing"),
    [
        ('{"v":1,"term":', timings(3, 2, 0.3)),
        (json.dumps({"v": 2, "duration": 3, "epoch": {"id": 7}}), timings(2, 1, 0.2)),
    ],
    ids=["garbled: our own duration", "newer: its duration"],
)
async def test_an_unreadable_annotation_is_waited_out_and_replaced(
    account, candidate, cluster, namespace, annotation, timing
):
    released = {"holderIdentity": "", "leaseDurationSeconds": 1}
    cluster.create_lease(namespace, LEASE, released, annotations={"aioleader/term": annotation})
    began, starts = time.monotonic(), []
    election = candidate(account.backend(), **timing)
    election.on_started_leading(lambda term: starts.append(time.monotonic()))
    async with election.running():
        await eventually(lambda: starts)
        annotations = cluster.lease(namespace, LEASE)["metadata"]["annotations"]
    assert starts[0] - began >= 3
    assert annotations.get("aioleader/term") != annotation


async def test_garbling_the_annotation_under_a_leader_costs_no_term(
    account, candidate, cluster, namespace
):
    async with candidate(account.backend()).running() as election:
        term = await leads(election)
        patch = {"metadata": {"annotations": {"aioleader/term": "[" * 100_000}}}
        cluster.patch_lease(namespace, LEASE, patch)
        await renews(term, 2)
        annotations = cluster.lease(namespace, LEASE)["metadata"]["annotations"]
    assert json.loads(annotations["aioleader/term"])["holder"] == election.identity


async def test_a_holders_name_cannot_forge_or_flood_the_log(
    account, candidate, cluster, namespace, caplog
):
    name = "x\nERROR forged\r\x1b[2J\u202e%s" + "y" * 100_000
    async with candidate(account.backend()).running() as election:
        await leads(election)
        cluster.patch_lease(namespace, LEASE, {"spec": {"holderIdentity": name}})
        await follows(election, name)
    assert len(logged(caplog, r"x\nERROR forged\r\x1b[2J\u202e%s")) == 2
    assert all(line.isprintable() and len(line) < 1000 for line in caplog.messages)


@pytest.fixture
def far_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "NPT-5:45")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("far_time_zone")
async def test_times_are_utc_with_six_digits_on_a_whole_second_in_any_zone(
    account, candidate, cluster, namespace, monkeypatch
):
    cluster.create_lease(namespace, LEASE)
    monkeypatch.setattr(time, "time", lambda: 1_700_000_000.0)
    async with candidate(account.backend()).running() as election:
        await renews(await leads(election))
        spec = cluster.lease(namespace, LEASE)["spec"]
    assert spec["acquireTime"] == "2023-11-14T22:13:20.000000Z"


async def test_transitions_count_handovers_and_not_renewals(account, candidate, cluster, namespace):
    def transitions():
        return cluster.lease(namespace, LEASE)["spec"]["leaseTransitions"]

    first = candidate(account.backend(), identity="first", retry_period=0.05)
    second = candidate(account.backend())
    async with first.running():
        await leads(first)
        before = transitions()
        async with second.running():
            await follows(second, "first")
            await eventually(lambda: len(account.requests(verb="update", status=200)) >= 100, 150)
            await first.resign()
            await renews(await leads(second))
            assert transitions() == before + 1
