import pytest

from aioleader.backends import KubernetesBackend, LocalBackend, StandaloneBackend
from aioleader.testing import FakeCluster

SHARED = ["kubernetes", "local", "fake"]


@pytest.fixture(params=[*SHARED, "standalone"])
def backend(request, kubeconfig):
    return {
        "kubernetes": lambda: KubernetesBackend(kubeconfig=kubeconfig),
        "local": LocalBackend,
        "fake": FakeCluster,
        "standalone": StandaloneBackend,
    }[request.param]()
