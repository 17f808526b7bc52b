"""Broken connections and a starved application, for elections in the test's own loop."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import anyio
import anyio.to_thread
import pytest
from kubernetes_asyncio.client import ApiClient, Configuration, CoordinationV1Api
from kubernetes_asyncio.config import load_kube_config

from aioleader import leader
from aioleader._kube.capacity import FEWEST_CONNECTIONS
from aioleader.backends import KubernetesBackend
from tests.support.ports import HOST
from tests.support.probes import follows, leads, renews, sockets_to
from tests.support.replicas import AMPLE, LEASE, timings
from tests.support.waiting import eventually


async def lose_the_reply_to_a_renewal(link, cluster, namespace):
    """Return once the server holds a renewal of which its sender has heard nothing."""

    def spec():
        return cluster.lease(namespace, LEASE)["spec"]

    link.mute_replies()
    # The loop sends nothing between these two lines, but a renewal may be on its way already.
    before, connections = spec(), link.total_connections
    await eventually(lambda: spec() != before or link.total_connections > connections)


async def test_a_stop_after_a_renewal_whose_reply_was_lost_still_releases(
    account, candidate, proxy, cluster, namespace
):
    link = proxy()
    async with candidate(account.backend(link), retry_period=1).running() as election:
        await leads(election)
        await lose_the_reply_to_a_renewal(link, cluster, namespace)
        link.heal()
    assert cluster.holder(namespace, LEASE) is None


async def test_a_lost_reply_and_then_a_foreign_annotation_cost_no_term(
    new_account, candidate, proxy, cluster, namespace
):
    # Without a watch, it cannot learn whether the renewal landed.
    link, blind = proxy(), new_account("get create update")
    async with candidate(blind.backend(link)).running() as election:
        term = await leads(election)
        await lose_the_reply_to_a_renewal(link, cluster, namespace)
        cluster.patch_lease(namespace, LEASE, {"metadata": {"annotations": {"note": "kept"}}})
        link.heal()
        await renews(term, 2)
    assert cluster.lease(namespace, LEASE)["metadata"]["annotations"] == {"note": "kept"}


@pytest.mark.parametrize(("outage", "holder"), [("heal", None), ("black_hole", "a")])
async def test_an_outer_anyio_cancel_releases_if_it_can_and_never_hangs(
    account, proxy, cluster, namespace, outage, holder, monkeypatch
):
    monkeypatch.setattr("aioleader._election.lock_store.KEEP_OPEN", 0)
    link = proxy()
    with anyio.CancelScope() as scope:
        async with leader(LEASE, backend=account.backend(link), identity="a", **AMPLE):
            getattr(link, outage)()
            cancelled = time.monotonic()
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert time.monotonic() - cancelled < AMPLE["renew_deadline"] / 3
    assert cluster.holder(namespace, LEASE) == holder
    await eventually(lambda: asyncio.all_tasks() == {asyncio.current_task()})
    await eventually(lambda: sockets_to(link.port) == 0, timeout=10)


@pytest.mark.parametrize("outage", ["refuse", "black_hole"])
async def test_a_follower_that_cannot_reach_the_server_does_not_report_that_it_follows(
    account, candidate, proxy, cluster, namespace, outage
):
    link = proxy()
    async with candidate(account.backend(), identity="a", **timings(6, 4, 0.3)).running() as first:
        await leads(first)
        async with candidate(account.backend(link), **timings(3, 1, 0.2)).running() as second:
            await follows(second, "a")
            getattr(link, outage)()
            await eventually(lambda: second.report().error)
            report = second.report()
            assert (report.holder, report.is_leader, report.healthy) == (None, False, True)

            link.heal()
            await follows(second, "a")


async def test_a_follower_replaces_a_watch_that_has_gone_silent(new_account, candidate, proxy):
    link, following, timing = proxy(), new_account(), timings(4, 3, 0.3)
    async with candidate(new_account().backend(), identity="a", **timing).running() as first:
        await leads(first)
        async with candidate(following.backend(link), **timing).running() as second:
            await follows(second, "a")
            await eventually(lambda: following.requests(verb="watch"))
            since = time.time()
            link.kill_open()
            await eventually(lambda: following.requests(since=since, verb="watch", status=200))
            assert not following.requests(verb="update")


async def test_one_replica_leads_again_after_each_of_ten_outages_and_leaks_nothing(
    account, candidate, proxy
):
    link, tokens = proxy(), []
    outages = itertools.cycle([link.black_hole, link.refuse, link.mute_replies])
    async with candidate(account.backend(link), **timings(2, 1, 0.25)).running() as election:
        await leads(election)
        tasks = len(asyncio.all_tasks())
        for outage in itertools.islice(outages, 10):
            term = await leads(election)
            tokens.append(term.token)
            outage()
            await eventually(lambda term=term: not term.valid)
            link.heal()
        await leads(election)
        # One connection for the watch and one for renewals, and perhaps a few idle ones.
        await eventually(lambda: len(asyncio.all_tasks()) <= tasks and sockets_to(link.port) <= 5)
    assert tokens == sorted(set(tokens))
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await eventually(lambda: sockets_to(link.port) == 0, timeout=10)


async def test_many_terms_survive_when_all_pooled_connections_stop_answering(
    new_account, candidate, proxy
):
    link = proxy()
    backend = new_account(names=()).backend(link)
    async with AsyncExitStack() as stack:
        elections = [
            candidate(backend, f"job-{n}", retry_period=1) for n in range(FEWEST_CONNECTIONS + 4)
        ]
        terms = [await leads(await stack.enter_async_context(each.running())) for each in elections]
        link.black_hole()
        connections = link.total_connections
        await eventually(lambda: link.total_connections >= connections + FEWEST_CONNECTIONS)
        await asyncio.sleep(1)
        link.heal()
        await asyncio.gather(*(renews(term) for term in terms))


async def test_connections_are_added_when_the_server_turns_slow(new_account, candidate, proxy):
    link = proxy()
    backend = new_account(names=()).backend(link)
    async with AsyncExitStack() as stack:
        elections = [candidate(backend, f"job-{n}", retry_period=2) for n in range(60)]
        for each in elections:
            await stack.enter_async_context(each.running())
        terms = [await leads(each) for each in elections]
        link.delay_replies(1)
        await eventually(lambda: link.open_connections > 2 * FEWEST_CONNECTIONS)
        await asyncio.gather(*(renews(term) for term in terms))
        link.heal()


async def test_renewals_stay_on_time_while_watches_fill_the_applications_own_pool(
    new_account, candidate, proxy, namespace
):
    link, account, configuration = proxy(), new_account(names=()), Configuration()
    await load_kube_config(str(account.kubeconfig(link)), client_configuration=configuration)
    backend = KubernetesBackend(namespace, configuration=configuration)
    async with ApiClient(configuration) as client, AsyncExitStack() as watches:
        api = CoordinationV1Api(client)
        for _ in range(100):
            watch = await api.list_namespaced_lease_with_http_info(
                namespace,
                watch=True,
                field_selector="metadata.name=other",
                resource_version="0",
                _preload_content=False,
            )
            watches.callback(watch.close)
        own_request = asyncio.create_task(api.read_namespaced_lease(LEASE, namespace))
        async with candidate(backend, **timings(9, 6, 0.5)).running() as election:
            term = await leads(election)
            for _ in range(4):
                await renews(term)
                assert term.remaining > 6 / 2
        assert not own_request.done()  # So the pool was full throughout.
        own_request.cancel()
        await asyncio.wait([own_request])
    # aiohttp does not wait for the watches' TLS shutdowns. A socket that outlived this loop would
    # fail whichever test ran when it was collected.
    await eventually(lambda: sockets_to(link.port) == 0)


async def test_renewals_and_dns_need_none_of_the_applications_threads(account, candidate, proxy):
    link, done = proxy(), threading.Event()
    kubeconfig = account.kubeconfig(link)
    kubeconfig.write_text(kubeconfig.read_text().replace(HOST, "localhost"))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    hogs = asyncio.gather(asyncio.to_thread(done.wait), anyio.to_thread.run_sync(done.wait))
    try:
        async with candidate(KubernetesBackend(kubeconfig=kubeconfig)).running() as election:
            term = await leads(election)
            link.kill_open()  # The next connection needs the name looked up again.
            await renews(term, 2)
    finally:
        done.set()
        await hogs
