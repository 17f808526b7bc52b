"""Replicas that run on while a real etcd is restored from a backup, which lowers all versions."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from aioleader import Election
from aioleader.backends import KubernetesBackend
from aioleader.shards import Shards
from tests.support.replicas import BRIEF, LEASE
from tests.support.waiting import eventually

# More than the replicas write while the test waits, so that versions cannot just catch up.
LOST_WRITES = 1500


class Service:
    """Two replicas in a namespace of their own, with one election and four shards."""

    def __init__(self, cluster, folder):
        namespace = cluster.namespace()
        kubeconfig = cluster.kubeconfig(folder / namespace, namespace=namespace)
        backends = [KubernetesBackend(kubeconfig=kubeconfig, events=False) for _ in range(2)]
        self.elections = [Election(LEASE, backend=each, **BRIEF) for each in backends]
        self.members = [Shards("work", 4, backend=each, settle=0, **BRIEF) for each in backends]

    async def start(self, stack):
        for each in self.elections + self.members:
            await stack.enter_async_context(each.running())
        await eventually(self.is_settled, 90)

    def terms(self):
        return [each.term for each in self.elections if each.term]

    def is_settled(self):
        first, second = (each.owned for each in self.members)
        is_even = len(first) == len(second) == 2 and first.keys().isdisjoint(second)
        return is_even and len(self.terms()) == 1

    def is_idle(self):
        return not self.terms() and not any(each.owned for each in self.members)


@pytest.mark.timeout(300)
async def test_elections_and_shards_recover_from_an_etcd_restore_with_or_without_their_leases(
    own_cluster, tmp_path
):
    services = in_backup, not_in_backup = [Service(own_cluster, tmp_path) for _ in range(2)]
    async with AsyncExitStack() as stack:
        await in_backup.start(stack)
        backup = await asyncio.to_thread(own_cluster.back_up_etcd)
        await asyncio.to_thread(own_cluster.raise_versions, LOST_WRITES)
        await not_in_backup.start(stack)
        (last_term,) = await eventually(not_in_backup.terms)
        own_cluster.stop_apiserver()
        await eventually(lambda: all(each.is_idle() for each in services))

        await asyncio.to_thread(own_cluster.restore_etcd, backup)

        await eventually(lambda: all(each.is_settled() for each in services), 60)
        (term,) = await eventually(not_in_backup.terms)
        # This is why users must reset their fencing tokens after a restore.
        assert term.token < last_term.token
