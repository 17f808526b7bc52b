import asyncio
import time

import pytest

from aioleader import BackendError
from aioleader.upstream import ClusterUpstream, UpstreamSelector
from tests.support.cluster import lease_rule
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

RULES = [lease_rule("get", "create", "update", names=["edge"])]


def annotations(cluster, namespace):
    return (cluster.lease(namespace, "edge") or {"metadata": {}})["metadata"].get("annotations", {})


async def test_an_announcement_is_one_update_that_keeps_what_others_wrote(
    cluster, namespace, account
):
    user, backend = account(cluster, namespace, RULES)
    hub = ClusterUpstream("east", backend, lease_duration=30)
    await hub.announce("edge", None)
    spec, since = cluster.lease(namespace, "edge")["spec"], time.time()
    assert (spec["holderIdentity"], spec["leaseDurationSeconds"]) == ("edge", 30)

    await hub.announce("edge", "west")
    assert annotations(cluster, namespace) == {"aioleader/upstream": "west"}
    assert cluster.lease(namespace, "edge")["spec"]["renewTime"] > spec["renewTime"]
    sent = await eventually(lambda: cluster.requests(user, since=since))
    assert [request.verb for request in sent] == ["update"]

    cluster.patch_lease(namespace, "edge", {"metadata": {"annotations": {"k": "v"}}})
    await hub.announce("edge", None)
    assert annotations(cluster, namespace) == {"k": "v"}

    cluster.delete_lease(namespace, "edge")
    await hub.announce("edge", "east")
    assert annotations(cluster, namespace) == {"aioleader/upstream": "east"}
    with pytest.raises(BackendError, match="aioleader rbac another"):
        await hub.announce("another", None)


async def test_the_work_moves_when_its_hub_is_cut_off_and_stays_when_that_hub_returns(
    cluster, own_cluster, account
):
    places = {
        "east": (cluster, cluster.namespace()),
        "west": (own_cluster, own_cluster.namespace()),
    }
    story = []

    def told(name):
        return {annotations(*place).get("aioleader/upstream") for place in places.values()} == {
            name
        }

    with Proxy(cluster.port) as east, Proxy(own_cluster.port) as west:
        links = {"east": east, "west": west}
        hubs = [
            ClusterUpstream(name, account(*place, RULES, port=links[name].port)[1])
            for name, place in places.items()
        ]
        selector = UpstreamSelector(hubs, member="edge", interval=0.2, timeout=5)

        @selector.job
        async def work(upstream):
            story.append(f"start {upstream.name}")
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.1)
                story.append(f"stop {upstream.name}")

        async with selector:
            old = (await eventually(lambda: selector.elected)).name
            (new,) = places.keys() - {old}
            await eventually(lambda: told(old))
            links[old].black_hole()
            await eventually(lambda: len(story) == 3)
            links[old].heal()
            await eventually(lambda: told(new) and selector.states[old].connected)
            await asyncio.sleep(1)
            assert story == [f"start {old}", f"stop {old}", f"start {new}"]
