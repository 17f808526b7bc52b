"""Shards on a real API server, under the least rights that they need."""

import signal
import time
from collections import Counter
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import attrs
import pytest

from aioleader._core.record import Record, Spec
from aioleader._core.store import NameFilter
from aioleader.backends._base import provider_of
from aioleader.shards import Shards
from tests.shards.crew import Crew
from tests.shards.team import NAME
from tests.support.accounts import Account
from tests.support.probes import logged, renews
from tests.support.proxy import Proxy
from tests.support.replicas import timings
from tests.support.waiting import eventually, wait_until

VERBS = "get list watch create update"


@pytest.fixture
def new_account(cluster, namespace, tmp_path):
    def make(name, verbs=VERBS):
        (tmp_path / name).mkdir()
        return Account(cluster, namespace, tmp_path / name, verbs, names=())

    return make


@pytest.mark.timeout(300)
def test_five_processes_keep_one_owner_for_each_shard_through_every_fault(
    own_cluster, spawn, tmp_path
):
    """A seat that is lost to a busy machine only delays this, since it counts no moves."""
    namespace = own_cluster.namespace()
    (tmp_path / "member").mkdir()
    account = Account(own_cluster, namespace, tmp_path / "member", VERBS, names=())
    crew = Crew(spawn, 256, backend="kubernetes", **timings(7, 4, 1))
    with ExitStack() as stack:
        link = stack.enter_context(Proxy(own_cluster.port))
        members = [crew.start({"KUBECONFIG": account.kubeconfig(link)})]
        direct = {"KUBECONFIG": account.kubeconfig()}
        members += [crew.start(direct) for _ in range(3)]
        crew.wait_until_even(members)

        members.append(crew.start(direct))
        crew.wait_until_even(members)

        link.black_hole()
        crew.wait_until_even(members[1:])
        link.heal()
        crew.wait_until_even(members)

        own_cluster.stop_apiserver()
        wait_until(lambda: not any(map(crew.running, members)))
        own_cluster.start_apiserver()
        crew.wait_until_even(members)

        deleted = time.monotonic()
        own_cluster.kubectl("delete", "lease", "--all", "--wait=false", "-n", namespace)
        crew.wait_until_even(members, since=deleted)

        leaver = members.pop()
        leaver.signal(signal.SIGTERM)
        assert leaver.wait() == 143
        crew.wait_until_even(members)

        crew.kill(members.pop())
        crew.wait_until_even(members)
    assert not [line for each in members for line in each.find("Traceback")]


async def test_an_idle_member_sends_one_renewal_in_a_period_and_nothing_else(new_account):
    accounts = [new_account("a"), new_account("b")]
    a, b = (
        Shards(NAME, 4096, backend=each.backend(), settle=0, **timings(90, 60, 2))
        for each in accounts
    )
    async with a.running(), b.running():
        await eventually(lambda: len(a.owned) == len(b.owned) == 2048)
        term = next(iter(a.owned.values()))
        await renews(term)
        since = time.time()
        await renews(term, 2)
        for account in accounts:
            sent = await eventually(lambda account=account: account.requests(since=since))
            ((verb, name, status),) = {(each.verb, each.name, each.status) for each in sent}
            assert (verb, name[:-1], status) == ("update", f"{NAME}.seat-", 200)
            assert len(sent) <= (time.time() - since) / 2 + 1


async def test_checkpoints_move_with_their_shards_and_stay_out_of_the_seats_lists_and_watches(
    cluster, namespace, new_account
):
    account, loaded = new_account("member"), Counter()
    a, b = (
        Shards(NAME, 8, backend=account.backend(), settle=0, **timings(90, 60, 10))
        for _ in range(2)
    )

    @a.job
    @b.job
    async def count_owners(shard, term):
        await term.save("owners", owners := await term.load("owners", 0) + 1)
        loaded[shard] = owners

    async with a.running():
        await eventually(lambda: loaded.total() == 8)
        async with b.running():
            await eventually(lambda: loaded.total() == 12)
            assert {shard for shard in loaded if loaded[shard] == 2} == set(b.owned)
            leases = cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
            assert len(leases["items"]) == 8 + 3
            asked = [*account.requests(verb="list"), *account.requests(verb="watch")]
            assert {each.verb for each in asked} == {"list", "watch"}
            for verb, path, query in {(each.verb, *urlsplit(each.uri)[2:4]) for each in asked}:
                (selector,) = parse_qs(query)["labelSelector"]
                if (verb, selector) == ("list", "aioleader/checkpoint"):
                    continue  # The first load of each member looks for other counts.
                shown = cluster.get(f"{path}?labelSelector={selector}")["items"]
                assert {each["metadata"]["name"] for each in shown} == {
                    f"{NAME}.{kind}" for kind in ("shards", "seat-0", "seat-1")
                }


async def test_a_member_takes_shards_over_without_listing_the_namespace(new_account):
    account = new_account("stays")
    stays, leaves = (
        Shards(NAME, 4, backend=each.backend(), settle=0, **timings(180, 120, 50))
        for each in (account, new_account("leaves"))
    )
    async with stays.running():
        await eventually(lambda: len(stays.owned) == 4)
        async with leaves.running():
            await eventually(lambda: len(stays.owned) == len(leaves.owned) == 2)
            since = time.time()
        await eventually(lambda: len(stays.owned) == 4)
    assert await eventually(lambda: account.requests(since=since, verb="update"))
    assert not account.requests(since=since, verb="list")


async def test_a_watch_gives_versions_only_once_its_connection_has_shown_every_lease(
    cluster, namespace, new_account
):
    class Watcher(dict):
        def saw(self, name, record, version, deleted=None):
            self[name, version] = watch.versions

        def watching(self, live):
            self.clear()

    async def versions_after_a_change():
        changed = await store.write("xa", attrs.evolve(a, spec=Spec(str(a.version))), timeout=30)
        return changed, await eventually(lambda: watcher.get(("xa", changed.version)))

    watcher, leases = Watcher(), f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    async with provider_of(new_account("member").backend()).open(None) as store:
        a, b, *_ = [await store.write(n, Record(), timeout=30) for n in ("xa", "xb", "xc", "y")]
        watch = store.watch(NameFilter(prefix="x"), watcher, checked=True)
        await eventually(lambda: len(watcher) == 3)
        assert list(watcher.values()) == [None] * 3

        cluster.request("DELETE", f"{leases}/xc")
        a, versions = await versions_after_a_change()
        assert versions == {"xa": a.version, "xb": b.version}

        watch.rewatch(silent_for=0)
        cluster.request("DELETE", f"{leases}/xb")  # This blocks the loop, so no watch is open.
        await eventually(lambda: watcher.get(("xa", a.version), "absent") is None)
        a, versions = await versions_after_a_change()
        assert versions == {"xa": a.version}


async def test_an_elections_role_is_refused_with_a_remedy_and_starts_nothing(new_account, caplog):
    backend = new_account("member", "get watch create update").backend()
    async with Shards(NAME, 4, backend=backend).running() as shards:
        await eventually(lambda: shards.report().error)
        assert (shards.owned, shards.report().error.status) == ({}, 403)
        assert "cannot list" in logged(caplog, "request failed")[0].getMessage()


async def test_without_the_right_to_watch_shards_still_move(new_account):
    account = new_account("member", "get list create update")
    a, b = (
        Shards(NAME, 4, backend=account.backend(), settle=0, **timings(90, 60, 0.3))
        for _ in range(2)
    )
    async with a.running():
        async with b.running():
            await eventually(lambda: len(a.owned) == len(b.owned) == 2)
        await eventually(lambda: len(a.owned) == 4)
