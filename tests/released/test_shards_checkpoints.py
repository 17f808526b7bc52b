"""Shards of the released version and of today's, through deletions and a rollback."""

import json

import pytest

from tests.released.fleet import RELEASED, TODAY, MixedFleet
from tests.support.cluster import lease_rule
from tests.support.replicas import LEASE, timings
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(240)]

TIMING = timings(8, 6, 1)


@pytest.fixture
def fleet(spawn, tmp_path, cluster, namespace):
    fleet = MixedFleet(spawn, tmp_path, cluster, namespace)
    yield fleet
    fleet.check_one_at_a_time()


def test_cursors_survive_deletions_beside_released_members_and_a_rollback(
    fleet, cluster, namespace
):
    """A released member puts its values back only with a save, so it does not lose its seat."""
    old, new = (fleet.start(version, TIMING, shards=8) for version in (RELEASED, TODAY))
    fleet.wait_for_progress()
    cluster.kubectl(
        "delete", "lease", "-l", "aioleader/checkpoint", "--wait=false", "-n", namespace
    )
    fleet.wait_for_progress()
    other = fleet.replace(old, TODAY)
    fleet.wait_for_progress()
    names = cluster.kubectl("get", "lease", "-o", "name", "-n", namespace).split()
    of_shards = [name for name in names if f"/{LEASE}." in name]
    cluster.kubectl("delete", *of_shards, "--wait=false", "-n", namespace)
    for replica in (new, other):
        fleet.replace(replica, RELEASED)
    fleet.wait_for_progress()
    fleet.check_cursors()


def test_a_table_of_a_newer_format_is_replaced_beside_a_member_of_the_released_version(
    fleet, cluster, namespace
):
    def seat_note(number):
        annotations = cluster.lease(namespace, f"{LEASE}.seat-{number}")["metadata"]["annotations"]
        return json.loads(annotations["aioleader/seat"])

    first = fleet.start(TODAY, TIMING, shards=8)
    fleet.wait_for_progress()
    assert seat_note(0)["tableFormat"] == 1
    fleet.stop(first)
    old = fleet.start(RELEASED, TIMING, shards=8)
    fleet.wait_for_progress()
    assert "tableFormat" not in seat_note(0)  # It is not carried along from the last term.

    newer = {"metadata": {"annotations": {"aioleader/shards": '{"v":2}'}}}
    cluster.patch_lease(namespace, f"{LEASE}.shards", newer)
    wait_until(lambda: not fleet.shards_of(old))
    fleet.start(TODAY, TIMING, shards=8, identity="rolled-back")
    fleet.wait_for_progress()
    fleet.check_cursors()


def test_a_released_member_loads_what_was_set_and_undoes_no_removal(fleet):
    lease = f"{LEASE}.checkpoint-0-of-1"
    fleet.command(TODAY, "state", lease, "--set=cursor=1000", "--set=spare=1")
    fleet.start(RELEASED, TIMING, shards=1)
    fleet.wait_for_progress()
    assert fleet.events("loaded")[0].detail == [0, 1000]
    fleet.command(TODAY, "state", lease, "--clear=checkpoints")
    fleet.wait_for_progress()
    assert list(fleet.command(RELEASED, "state", lease)["checkpoints"]) == ["cursor"]


def test_a_released_member_keeps_a_shards_schedule_records_and_leaves_keys_alone(
    fleet, cluster, namespace
):
    lease, records = f"{LEASE}.checkpoint-0-of-1", '{"v":1,"seq":1,"values":{"a":{"through":1}}}'
    fleet.command(TODAY, "state", LEASE, "--key=acme", "--set=cursor=7")
    (key,) = fleet.command(TODAY, "state", LEASE)["keys"]
    of_the_key = cluster.lease(namespace, key["lease"])
    fleet.command(TODAY, "state", lease, "--set=cursor=1")
    cluster.patch_lease(
        namespace, lease, {"metadata": {"annotations": {"aioleader/schedules": records}}}
    )
    fleet.start(RELEASED, TIMING, shards=1)
    fleet.wait_for_progress()
    cluster.kubectl("delete", "lease", lease, "--wait=false", "-n", namespace)
    fleet.wait_for_progress()
    fleet.wait_for_progress()  # The save that the first wait saw may have come before the deletion.
    annotations = cluster.lease(namespace, lease)["metadata"]["annotations"]
    assert annotations["aioleader/schedules"] == records
    assert cluster.lease(namespace, key["lease"]) == of_the_key


def test_no_save_of_a_shard_raises_while_the_api_server_restarts(spawn, tmp_path, own_cluster):
    """A server that is starting refuses an ordinary account for a moment, but never the admin."""
    namespace = own_cluster.namespace()
    fleet = MixedFleet(spawn, tmp_path, own_cluster, namespace)
    rule = lease_rule("get", "list", "watch", "create", "update")
    token = own_cluster.service_account(namespace, "member", [rule])
    own_cluster.kubeconfig(tmp_path / "kubeconfig", namespace=namespace, token=token)
    for number in range(2):
        fleet.start(TODAY, timings(90, 60, 0.5), shards=16, identity=f"member-{number}")
    for _ in range(4):
        fleet.wait_for_progress()
        own_cluster.stop_apiserver()
        own_cluster.start_apiserver()
    fleet.wait_for_progress()
    fleet.check_cursors()
