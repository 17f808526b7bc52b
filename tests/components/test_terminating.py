"""A leader whose pod is being deleted makes way, long before SIGTERM (choice 6)."""

import asyncio
import contextlib
import itertools
import logging

import pytest

from aioleader import Election
from aioleader.labels import LeaderLabel
from tests.components import labelled
from tests.components.labelled import LEASE, hold, on_pods, story
from tests.components.virtual import PODS, Link, now

pytestmark = pytest.mark.looptime

RANK_STEP = 0.25


@contextlib.asynccontextmanager
async def replicas(server):
    """`await start(pod)` makes that pod if it is missing, and runs a replica in it.

    This is no fixture, since a fixture would end on real time.
    """

    async def start(pod, link=None, **options):
        if f"{PODS}/{pod}" not in server.objects:
            server.set_label(pod, None)
        replica = labelled.replica(link or Link(server), pod, **{"identity": pod} | options)
        election = await stack.enter_async_context(replica)
        await asyncio.sleep(1)
        return election

    async with contextlib.AsyncExitStack() as stack:
        yield start


def edit(server, pod, **metadata):
    path = f"{PODS}/{pod}"
    server.store(path, server.objects[path]["metadata"] | metadata)


def terminate(server, *pods):
    for pod in pods:
        edit(server, pod, deletionTimestamp="2030-01-01T00:00:00Z")


def replace(server, pod):
    server.delete(f"{PODS}/{pod}")
    server.set_label(pod, None)


def holders(server):
    """The holder of each term so far."""
    seen = (lease["spec"]["holderIdentity"] for _, path, lease in server.events if path == LEASE)
    return [holder for holder, _ in itertools.groupby(seen) if holder]


def annotations(server):
    return server.objects[LEASE]["metadata"]["annotations"]


async def test_a_terminating_leader_hands_over_at_once_and_removes_its_label_first(server, caplog):
    async with replicas(server) as start:
        caplog.set_level(logging.INFO, "aioleader")
        await start("a")
        await start("b")
        since = len(server.events)
        terminate(server, "a")
        await asyncio.sleep(0.01)
        assert story(server, since + 1) == ["-a", "release", "+b"]
        await asyncio.sleep(60)
        assert holders(server) == ["a", "b"]
        assert caplog.text.count("pod a leads but is terminating") == 1
        assert max(record.levelno for record in caplog.records) == logging.INFO


async def test_a_terminating_leader_works_until_the_best_eligible_rank_accepts(server):
    async with replicas(server) as start:

        async def never():
            return False

        leader = await start("a")
        await start("b", rank=3)
        await start("c", rank=2)
        await start("d", rank=0, eligible=never)
        terminate(server, "a")
        await asyncio.sleep(2 * RANK_STEP - 0.01)
        assert leader.is_leader
        await asyncio.sleep(0.02)
        assert (holders(server), server.labelled()) == (["a", "c"], {"c"})


async def test_a_terminating_leader_with_no_follower_works_until_one_starts(server):
    async with replicas(server) as start:
        leader = await start("a")
        term = leader.term
        terminate(server, "a")
        await asyncio.sleep(60)
        assert (term.valid, term.stopping, server.labelled()) == (True, False, set())
        await start("b")
        assert (holders(server), server.labelled()) == (["a", "b"], {"b"})


async def test_a_terminating_leader_invites_anyone_again_after_a_named_successor_is_absent(server):
    async with replicas(server) as start:
        leader = await start("a")
        terminate(server, "a")
        with pytest.raises(TimeoutError):
            await leader.resign(to="absent")
        await start("b")
        assert holders(server) == ["a", "b"]


async def test_a_label_that_cannot_be_removed_delays_the_handover_by_3_s(server, link):
    async with replicas(server) as start:
        await start("a", link)
        successor = await start("b")
        link.fault, began = on_pods(1000.0), now()
        terminate(server, "a")
        await successor.leading.wait()
        assert now() - began == pytest.approx(3, abs=0.01)
        await asyncio.sleep(0.01)
        assert server.labelled() == {"b"}


async def test_a_terminating_follower_neither_accepts_nor_preempts(server):
    async with replicas(server) as start:
        leader = await start("a", rank=1)
        await start("b", rank=0, preempt_after=5)
        terminate(server, "b")
        await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await leader.resign(to="b")
        await asyncio.sleep(30)
        terminate(server, "a")
        await asyncio.sleep(30)
        assert holders(server) == ["a"]


@pytest.mark.parametrize("rank", [8, 1000])
async def test_a_terminating_follower_is_the_last_to_try_for_a_free_lease(server, rank):
    async with replicas(server) as start:
        first = await start("a")
        await start("b", rank=0)
        await start("c", rank=rank)
        terminate(server, "b")
        await asyncio.sleep(0.01)
        await first.resign()
        await asyncio.sleep(30)
        assert holders(server) == ["a", "c"]


async def test_a_terminating_follower_takes_a_free_lease_that_nobody_else_takes(server):
    async with replicas(server) as start:
        first, last = await start("a"), await start("b")
        terminate(server, "b")
        await asyncio.sleep(0.01)
        began = now()
        await first.resign()
        await last.leading.wait()
        assert now() - began == pytest.approx(9 * RANK_STEP, abs=0.01)
        await asyncio.sleep(0.01)
        assert (holders(server), server.labelled()) == (["a", "b", "a"], {"a"})


@pytest.mark.parametrize("other_pod", ["a", "b"], ids=["two workers", "two pods"])
async def test_two_terminating_replicas_do_not_pass_the_lease_back_and_forth(server, other_pod):
    async with replicas(server) as start:
        await start("a")
        await start(other_pod, identity="other")
        terminate(server, *{"a", other_pod})
        await asyncio.sleep(60)
        assert holders(server) == ["a"]


async def test_a_follower_that_accepts_before_it_hears_of_its_pods_deletion_keeps_the_lease(
    server, link
):
    async with replicas(server) as start:
        await start("a")
        await start("b", link)
        link.deaf = {"pods"}
        terminate(server, "a", "b")
        await asyncio.sleep(60)
        assert (holders(server), server.labelled()) == (["a", "b"], set())
        await start("c")
        assert holders(server) == ["a", "b", "c"]


@pytest.mark.parametrize("seen", [True, False], ids=["seen terminating", "only seen replaced"])
@pytest.mark.parametrize("identity", ["a", "a_2"], ids=["same identity", "new identity"])
async def test_a_process_that_outlives_its_pod_hands_over_to_the_new_pod_of_that_name(
    server, caplog, seen, identity
):
    async with replicas(server) as start:
        old = await start("a")
        if seen:
            terminate(server, "a")
        replace(server, "a")
        await asyncio.sleep(30)
        assert (old.is_leader, server.labelled()) == (True, set())

        since = len(server.events)
        new = await start("a", identity=identity)
        term = new.term
        await start("b")
        await asyncio.sleep(60)
        assert (term.valid, old.is_leader) == (True, False)
        assert story(server, since) == ["release", "+a", "-b"]  # The last is b's creation.
        assert caplog.text.count("pod a was replaced by another of that name") == 1


async def test_a_follower_that_outlives_its_pod_does_not_label_the_new_pod_of_that_name(server):
    async with replicas(server) as start:
        hold(server, "elsewhere")
        old = await start("a")
        replace(server, "a")
        await asyncio.sleep(1)
        server.store(LEASE, {}, spec={"holderIdentity": "", "leaseDurationSeconds": 1})
        await old.leading.wait()
        await asyncio.sleep(30)
        assert server.labelled() == set()


async def test_a_static_pod_runs_on_when_its_mirror_is_deleted_and_made_again(server):
    async with replicas(server) as start:
        mirror = {
            "annotations": {"kubernetes.io/config.mirror": "1f2e"},
            "labels": {"leader": None},
        }
        server.store(f"{PODS}/a", mirror)
        await start("a")
        await start("b")
        terminate(server, "a")
        await asyncio.sleep(1)
        server.delete(f"{PODS}/a")
        server.store(f"{PODS}/a", mirror)
        await asyncio.sleep(10)
        assert (holders(server), server.labelled()) == (["a"], {"a"})


async def test_only_the_deletion_of_the_pod_named_in_the_label_causes_a_handover(
    server, monkeypatch
):
    async with replicas(server) as start:
        monkeypatch.setenv("POD_NAME", "host")
        server.set_label("host", None)
        await start("a", identity="one")
        await start("b", identity="two")
        terminate(server, "host")
        await asyncio.sleep(10)
        assert holders(server) == ["one"]
        terminate(server, "a")
        await asyncio.sleep(0.01)
        assert holders(server) == ["one", "two"]


async def test_a_later_run_of_the_election_knows_that_it_is_terminating(server, link):
    async with replicas(server) as start:
        await start("a")
        server.set_label("b", None)
        election = Election("web", backend=link)
        async with LeaderLabel(election, selector="app=web", pod="b"):
            terminate(server, "a", "b")
            await asyncio.sleep(1)
        for _ in range(2):
            async with election.running():
                await asyncio.sleep(10)
        assert holders(server) == ["a"]


async def test_an_open_invitation_costs_no_request(server):
    async with replicas(server) as start:
        links = [Link(server), Link(server)]

        async def requests_in_160_s():
            before = [(len(link.calls), link.lists) for link in links]
            await asyncio.sleep(160)
            return [
                (len(link.calls) - calls, link.lists - lists)
                for link, (calls, lists) in zip(links, before, strict=True)
            ]

        await start("a", links[0])
        await start("b", links[1])
        at_rest = await requests_in_160_s()
        terminate(server, "b", "a")
        await asyncio.sleep(1)
        assert "aioleader/invitation" in annotations(server)
        assert await requests_in_160_s() == at_rest
        assert at_rest[0] == (80, 0)
