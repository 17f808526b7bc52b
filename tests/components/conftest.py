import secrets

import pytest

from aioleader.backends import KubernetesBackend
from tests.components.virtual import Link, Server
from tests.support.cluster import account_user


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def link(server):
    return Link(server)


@pytest.fixture
def account(tmp_path):
    """`account(cluster, namespace, rules)` gives a new ServiceAccount's user name and backend."""

    def create(cluster, namespace, rules=None, *, port=None):
        name = f"app-{secrets.token_hex(4)}"
        token = cluster.service_account(namespace, name, rules)
        path = cluster.kubeconfig(tmp_path / name, namespace=namespace, token=token, port=port)
        return account_user(namespace, name), KubernetesBackend(kubeconfig=path, events=False)

    return create
