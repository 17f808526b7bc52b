"""Fixtures and rules for the whole suite."""

import asyncio
import contextlib
import gc
import os
import tempfile
from pathlib import Path

import pytest
import trustme

from tests.support.binaries import UnavailableError
from tests.support.cluster import Cluster, JoinedCluster
from tests.support.paths import QUICK_START
from tests.support.processes import Process
from tests.support.proxy import Proxy

pytest_plugins = [
    "tests.support.accounts",
    "tests.support.fake_elections",
    "tests.support.postgres",
    "tests.support.running",
]

IN_CI = bool(os.environ.get("CI"))
SHARED_CLUSTER = pytest.StashKey()

# These run only when they are named, as the nox sessions of the same names do.
collect_ignore = ["alerts", "pods", "postgres", "released", "simulation/mutant_search"]

AMBIENT_VARIABLES = [
    "AIOLEADER_BACKEND",
    "KUBECTL_KUBERC",
    "KUBERC",
    "KUBERNETES_SERVICE_HOST",
    "KUBERNETES_SERVICE_PORT",
    "POD_NAME",
    "XDG_RUNTIME_DIR",
    "XDG_STATE_HOME",
]


def pytest_configure(config):
    config.addinivalue_line("markers", "cluster: uses a real API server (set automatically)")
    # looptime asks for the current loop in sync tests too, which would make one that nobody closes.
    asyncio.set_event_loop(None)
    # At Python's default of 700, a tenth of this process's CPU goes to collecting garbage.
    gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()  # No later collection needs to walk through the modules and the tests again.


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Start one cluster for all of xdist's workers. Each further one would cost CPU while idle."""
    config = node.config
    if SHARED_CLUSTER not in config.stash:
        cleanup = contextlib.ExitStack()
        config.add_cleanup(cleanup.close)
        try:
            config.stash[SHARED_CLUSTER] = cleanup.enter_context(Cluster()).access()
        except UnavailableError:  # Each test that needs a cluster finds that out, and is skipped.
            config.stash[SHARED_CLUSTER] = None
    node.workerinput["cluster"] = config.stash[SHARED_CLUSTER]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        start_long_tests_first(items, config.workerinput["workercount"])
    for item in items:
        if {"cluster", "own_cluster"} & set(item.fixturenames):
            item.add_marker("cluster")
        if item.get_closest_marker("looptime"):
            # By default looptime spins the idle event loop 42 times before each step of its clock.
            item.add_marker(pytest.mark.looptime(noop_cycles=1))
        if "uvloop" in item.name:  # It swallows the exception that the default method raises.
            item.add_marker(pytest.mark.timeout(method="thread"))


def start_long_tests_first(items, workers):
    """Move each long test to the start of a worker's share, so that none runs alone at the end.

    With `--dist worksteal`, xdist begins by cutting the list into equal shares. A test counts as
    long if it starts a cluster of its own, or has asked for a longer timeout.
    """

    def is_long(item):
        timeout = item.get_closest_marker("timeout")
        has_longer_timeout = timeout and timeout.args and timeout.args[0] > 180
        return has_longer_timeout or "own_cluster" in item.fixturenames

    long, short = list(filter(is_long, items)), [item for item in items if not is_long(item)]
    total, items[:] = len(items), []
    for worker in range(workers):
        size = (total - len(items)) // (workers - worker)
        share = long[worker::workers]
        taken = max(size - len(share), 0)
        items += share + short[:taken]
        short = short[taken:]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(UnavailableError):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, str(call.excinfo.value))
    return forbid_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip_in_ci((yield))


def forbid_skip_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path_factory):
    """Keep each test, and what it starts, from the machine's own cluster and files."""
    # The factory's own mktemp lists all earlier folders each time, and there are thousands.
    home = Path(tempfile.mkdtemp(prefix="home-", dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("KUBECONFIG", str(home / "missing-kubeconfig"))
    monkeypatch.setenv("AIOLEADER_LOCAL_PATH", str(home / "leases.db"))
    monkeypatch.setenv("PYTHONPATH", str(QUICK_START), prepend=os.pathsep)
    for name in AMBIENT_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    """The cluster that all tests share, also at once. Keep to a namespace, and leave it running."""
    access = getattr(pytestconfig, "workerinput", {}).get("cluster")
    with JoinedCluster(**access) if access else Cluster() as cluster:
        yield cluster


@pytest.fixture
def own_cluster():
    """A cluster for one test, which may restart it or run controllers in it."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    """The name of a new namespace in `cluster`."""
    return cluster.namespace()


@pytest.fixture
def kubeconfig(cluster, namespace, tmp_path_factory):
    """The path of the admin's kubeconfig for `namespace`."""
    return cluster.kubeconfig(tmp_path_factory.mktemp("kube") / "config", namespace=namespace)


@pytest.fixture
def proxy(cluster):
    """`proxy()` gives a new `Proxy` to `cluster`."""
    with contextlib.ExitStack() as proxies:
        yield lambda: proxies.enter_context(Proxy(cluster.port))


@pytest.fixture(scope="session")
def unused_authority(tmp_path_factory):
    """A file with one CA, which has signed nothing."""
    path = tmp_path_factory.mktemp("authority") / "ca.pem"
    trustme.CA().cert_pem.write_to_path(path)
    return path


@pytest.fixture
def spawn(unused_authority):
    """`spawn(command, env=, cwd=)` starts a `Process`. A failing test shows its output."""

    def start(command, env=None, cwd=None):
        # aiohttp and the Kubernetes client parse the machine's CAs three times, which is a fifth
        # of the cost of starting a replica. No test talks to a server that those have signed.
        env = {"SSL_CERT_FILE": unused_authority, **(env or {})}
        process = Process(command, env=env, cwd=cwd)
        cleanup.callback(lambda: print(process.describe()))
        cleanup.callback(process.close)
        return process

    with contextlib.ExitStack() as cleanup:
        yield start
