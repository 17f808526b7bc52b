"""Fixtures for elections that run until the test ends."""

import contextlib

import pytest

from aioleader import Election
from aioleader.backends import KubernetesBackend
from tests.support.waiting import eventually


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def join(fake, stack):
    """`await join("a")` gives a running election for "web" that knows who holds the Lease."""

    async def join(identity, **options):
        election = Election("web", identity=identity, backend=fake, **options)
        await stack.enter_async_context(election.running())
        await eventually(lambda: election.report().holder)
        return election

    return join


@pytest.fixture
def on_cluster(kubeconfig):
    """`on_cluster("a", **backend_options)` makes an election for "web" on the real API server."""

    def on_cluster(identity, **options):
        backend = KubernetesBackend(**{"kubeconfig": kubeconfig, **options})
        return Election("web", identity=identity, backend=backend)

    return on_cluster
