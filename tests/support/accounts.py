"""Fixtures for replicas that reach the real API server with few rights."""

import itertools

import pytest

from aioleader.backends import KubernetesBackend
from tests.support.cluster import account_user, lease_rule
from tests.support.front import Front
from tests.support.replicas import LEASE, Fleet


class Account:
    """A ServiceAccount with a Role on Leases, by default the least that an election needs."""

    def __init__(self, cluster, namespace, folder, verbs, names):
        self.user = account_user(namespace, folder.name)
        self.token = cluster.service_account(
            namespace, folder.name, [lease_rule(*verbs.split(), names=names)]
        )
        self._cluster, self._namespace, self._folder = cluster, namespace, folder

    def kubeconfig(self, proxy=None):
        port = proxy and proxy.port
        return self._cluster.kubeconfig(
            self._folder / f"config-{port}", namespace=self._namespace, token=self.token, port=port
        )

    def backend(self, proxy=None):
        return KubernetesBackend(kubeconfig=self.kubeconfig(proxy), events=False)

    def requests(self, **fields):
        return self._cluster.requests(self.user, resource="leases", **fields)


@pytest.fixture
def new_account(cluster, namespace, tmp_path):
    numbers = itertools.count()

    def make(verbs="get create update watch", names=(LEASE,)):
        folder = tmp_path / f"account-{next(numbers)}"
        folder.mkdir()
        return Account(cluster, namespace, folder, verbs, names)

    return make


@pytest.fixture
def account(new_account):
    return new_account()


@pytest.fixture
def fleet(spawn, proxy, account, tmp_path):
    """Real processes under `account`. Any overlap of their work fails the test."""
    fleet = Fleet(spawn, proxy, account.kubeconfig, tmp_path)
    yield fleet
    fleet.check_one_at_a_time()


@pytest.fixture
async def front(cluster, namespace, account, tmp_path):
    async with Front(cluster, account.token, namespace, tmp_path) as front:
        yield front
