import attrs
import pytest

from aioleader._core.record import Record, Spec
from aioleader.backends import KubernetesBackend, LocalBackend, PostgresBackend, StandaloneBackend
from aioleader.backends._base import provider_of
from aioleader.testing import FakeCluster

SHARED = ["kubernetes", "local", "postgres", "fake"]


@pytest.fixture(params=[*SHARED, "standalone"])
def backend(request, kubeconfig):
    return {
        "kubernetes": lambda: KubernetesBackend(kubeconfig=kubeconfig),
        "local": LocalBackend,
        "postgres": PostgresBackend,
        "fake": FakeCluster,
        "standalone": StandaloneBackend,
    }[request.param]()


class Watcher:
    """Keeps the highest version of each Lease, since a watch may repeat or reorder changes."""

    def __init__(self):
        self.records, self.versions, self.live = {}, {}, True

    def saw(self, name, record, version, deleted=None):
        if version > self.versions.get(name, 0):
            self.records[name], self.versions[name] = record, version

    def watching(self, live):
        self.live = live


async def put(backend, name, holder="a", namespace=None):
    async with provider_of(backend).open(namespace) as store:
        base = await store.read(name, timeout=30) or Record()
        return await store.write(name, attrs.evolve(base, spec=Spec(holder, 15)), timeout=30)
