"""Checkpoints and schedules outlive a Lease that is deleted or replaced while a replica runs."""

import asyncio
import json
import sys

import pytest

from aioleader import Election, LeadershipLost, leader
from aioleader._runtime import memory
from tests.support.fake_lease import lease, values
from tests.support.front import Front, reply
from tests.support.paths import IMPORT_ROOT
from tests.support.probes import leads
from tests.support.replicas import AMPLE, LEASE
from tests.support.waiting import eventually

pytestmark = pytest.mark.looptime

STATE = "aioleader/state"


async def test_a_sole_replica_whose_lease_is_reset_keeps_its_cursor_and_makes_up_every_slot(
    fake, candidate
):
    election, loaded, slots = candidate("a"), [], []

    @election.job
    async def relay(term):
        loaded.append(await term.load("cursor", default=0))
        await term.save("cursor", 4182)

    @election.schedule(every=2, missed="all")
    async def billing(run):
        slots.append(run.due.timestamp())

    async with election.running():
        await asyncio.sleep(9)
        lease(fake).delete()
        await asyncio.sleep(30)
    assert loaded == [0, 4182]
    assert len(slots) >= 19
    assert slots == [slots[0] + 2 * number for number in range(len(slots))]


async def test_a_leader_block_restores_its_checkpoints_before_it_raises(fake):
    async def block():
        async with leader("work", backend=fake) as term:
            await term.save("cursor", 4182)
            lease(fake).delete()
            await asyncio.sleep(60)

    with pytest.raises(LeadershipLost):
        await block()
    assert values(fake) == {"cursor": 4182}
    async with leader("work", backend=fake) as term:
        assert await term.load("cursor") == 4182


async def test_a_lease_that_is_deleted_between_two_leader_calls_loses_nothing(fake):
    async with leader("work", backend=fake) as term:
        await term.save("cursor", 4182)
    lease(fake).delete()
    async with leader("work", backend=fake) as term:
        assert await term.load("cursor") == 4182
    assert values(fake) == {"cursor": 4182}


async def test_a_change_by_another_process_between_two_leader_calls_is_not_undone(fake):
    async with leader("work", backend=fake) as term:
        await term.save("cursor", 4182)
        await term.save("other", 1)
    lease(fake).delete()
    async with leader("work", backend=fake, identity="newcomer") as term:
        await term.save("cursor", 1)
    async with leader("work", backend=fake) as term:
        assert await term.load("cursor") == 1


async def test_a_process_that_was_killed_remembers_no_saved_data(fake, candidate):
    async with candidate("a").running() as a:
        await a.leading.wait()
        await a.term.save("cursor", 4182)
        fake.kill(a)
    lease(fake).delete()
    async with leader("work", backend=fake, identity="a") as term:
        assert await term.load("cursor") is None


async def test_a_process_remembers_saved_data_only_for_its_most_recently_used_leases(
    fake, monkeypatch
):
    monkeypatch.setattr(memory, "MOST_LEASES", 2)
    for name in "work", "second", "third":
        async with leader(name, backend=fake) as term:
            await term.save("cursor", 4182)
    lease(fake).delete()
    async with leader("work", backend=fake) as term:
        assert await term.load("cursor") is None


async def test_a_follower_restores_what_a_dead_leader_saved_and_warns(fake, candidate, caplog):
    async with candidate("a").running() as a, candidate("b").running() as b:
        await a.leading.wait()
        await a.term.save("cursor", 4182)
        await asyncio.sleep(1)
        fake.kill(a)
        lease(fake).delete()
        await b.leading.wait()
        assert await b.term.load("cursor") == 4182
    assert "restored aioleader/state at save number 1, which may be out of date" in caplog.text


async def test_a_replica_that_cannot_restore_saved_data_logs_that_as_it_leaves(
    fake, candidate, caplog
):
    async with candidate("a").running() as a:
        await a.leading.wait()
        await a.term.save("cursor", 4182)
        lease(fake).delete()
        await asyncio.sleep(0.5)
        fake.cut_off(a)
    assert "left before it could restore" in caplog.text


@pytest.mark.looptime(False)
class TestOnTheApiServer:
    @pytest.fixture
    def kubectl(self, cluster, namespace):
        async def run(*arguments, manifest=None):
            arguments = [*arguments, "--namespace", namespace]
            await asyncio.to_thread(cluster.kubectl, *arguments, stdin=json.dumps(manifest))

        return run

    @pytest.fixture
    def stored(self, cluster, namespace):
        def read():
            found = cluster.lease(namespace, LEASE)
            text = found and found["metadata"].get("annotations", {}).get(STATE)
            return json.loads(text)["values"] if text else None

        return read

    async def test_saved_data_survives_each_way_in_which_kubectl_removes_it(
        self, account, cluster, namespace, kubectl, stored
    ):
        blank = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": LEASE},
        }
        replace = ["replace", "--validate=false", "-f-"]
        async with Election(LEASE, backend=account.backend(), **AMPLE).running() as election:
            term = await leads(election)
            await term.save("cursor", 1)
            found = cluster.lease(namespace, LEASE)
            metadata = {"name": LEASE, "annotations": found["metadata"]["annotations"]}
            export = found | {"metadata": metadata}
            await term.save("cursor", 4182)
            for arguments, manifest in [
                # This fails if the holder has re-created the Lease before kubectl finds it gone.
                ([*replace, "--force", "--timeout=5s"], blank),
                (replace, export),
                (replace, blank),
                (["delete", "lease", LEASE], None),
            ]:
                await kubectl(*arguments, manifest=manifest)
                await eventually(lambda: stored() == {"cursor": 4182})
                assert not cluster.holder(namespace, LEASE) or manifest is export
            assert not election.is_leader
        assert not account.requests(status=403)

    async def test_cleared_checkpoints_do_not_return_when_the_lease_is_deleted_afterwards(
        self, account, spawn, kubectl, stored
    ):
        async with Election(LEASE, backend=account.backend(), **AMPLE).running() as election:
            term = await leads(election)
            await term.save("cursor", 4182)
            clear = [sys.executable, "-m", "aioleader", "state", LEASE, "--clear", "checkpoints"]
            command = spawn([*clear, "--kubeconfig", account.kubeconfig()], cwd=IMPORT_ROOT)
            assert await asyncio.to_thread(command.wait, 60) == 0
            await term.save("other", 1)
            await kubectl("delete", "lease", LEASE)
            assert await eventually(stored) == {"other": 1}

    async def test_a_namespace_that_is_being_deleted_gets_no_lease_and_holds_up_no_stop(
        self, account, cluster, namespace, kubectl, caplog
    ):
        async with Election(LEASE, backend=account.backend(), **AMPLE).running() as election:
            await (await leads(election)).save("cursor", 4182)
            await kubectl("delete", "namespace", namespace, "--wait=false")
            await kubectl("delete", "lease", LEASE, "--ignore-not-found")
            await eventually(lambda: election.report().error)
        assert not cluster.lease(namespace, LEASE)
        assert "left before it could restore" in caplog.text

    async def test_a_save_waits_out_the_403_of_a_server_that_is_starting(
        self, cluster, namespace, account, tmp_path, stored
    ):
        async with (
            Front(cluster, account.token, namespace, tmp_path) as front,
            Election(LEASE, backend=front.backend(), **AMPLE).running() as election,
        ):
            term = await leads(election)
            front.answers["PUT"] = reply(403, {"message": "the Roles are not loaded yet"})
            save = asyncio.create_task(term.save("cursor", 4182))
            await eventually(lambda: len(front.scripted("PUT")) > 3)
            front.answers.clear()
            await save
            assert (term.valid, stored()) == (True, {"cursor": 4182})
