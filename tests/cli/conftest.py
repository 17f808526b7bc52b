"""Ways to run the command line: as a process, or in this one where that shows as much."""

import asyncio
import sys
from functools import partial

import attrs
import pytest
import yaml

from aioleader._cli import main, retries
from aioleader._log import log
from tests.support.cluster import account_user
from tests.support.paths import IMPORT_ROOT

AIOLEADER = [sys.executable, "-m", "aioleader"]


@attrs.frozen
class Result:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def start(spawn):
    """`start(*arguments)` runs aioleader as a process."""
    return lambda *arguments, **options: spawn([*AIOLEADER, *arguments], cwd=IMPORT_ROOT, **options)


@pytest.fixture
def cli(monkeypatch, capsys):
    """`cli(*arguments)` runs aioleader here, which saves importing the Kubernetes client."""
    monkeypatch.setattr(retries, "PATIENCE", 0.8)  # Or each lasting failure would take 10 s.

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["aioleader", *map(str, arguments)])
        handlers, level = list(log.handlers), log.level
        capsys.readouterr()
        try:
            with pytest.raises(SystemExit) as ended:
                main()
        finally:
            log.handlers[:] = handlers
            log.setLevel(level)
        return Result(ended.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def run(cli):
    """`await run(*arguments)` is `cli`, while this test's own replicas go on."""
    return partial(asyncio.to_thread, cli)


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setenv("AIOLEADER_BACKEND", "local")


@pytest.fixture
def account(cli, cluster, namespace, tmp_path):
    """`account(*arguments)` applies what `aioleader rbac` prints for a new ServiceAccount, and
    returns a function that writes its kubeconfig."""

    def create(*arguments):
        token = cluster.service_account(namespace, "app")
        printed = cli("rbac", *arguments, "--namespace", namespace, "--service-account", "app")
        apply_roles(cluster, printed.stdout, account_user(namespace, "app"))
        return lambda port=None: cluster.kubeconfig(
            tmp_path / f"config-{port}", namespace=namespace, token=token, port=port
        )

    return create


def apply_roles(cluster, manifest, user):
    cluster.kubectl("apply", "-f", "-", stdin=manifest)
    for role in yaml.safe_load_all(manifest):
        if "rules" in role:
            cluster.wait_for_rights(user, role["rules"], role["metadata"].get("namespace"))
