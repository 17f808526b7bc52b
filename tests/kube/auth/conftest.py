import os
import re

import pytest
import yaml

from aioleader._kube.auth import pod, target


@pytest.fixture(autouse=True)
def _bare_machine(isolated_environment, monkeypatch, tmp_path):
    for name in list(os.environ):
        if re.match(r"KUBECONFIG|KUBERNETES_|POD_|.*_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pod, "SERVICE_ACCOUNT", tmp_path / "serviceaccount")
    target.setup_warnings.reset()


@pytest.fixture
def write_kubeconfig(tmp_path):
    """Write a kubeconfig of one context, named "main"."""

    def write(user=None, cluster=None, *, at="config", **context):
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "main",
            "contexts": [{"name": "main", "context": {"cluster": "c", "user": "u", **context}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://k.test", **(cluster or {})}}],
            "users": [{"name": "u", "user": user or {}}],
        }
        path = tmp_path / at
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(document))
        return path

    return write


@pytest.fixture
def write_plugin(tmp_path):
    """Write a shell script, and return the kubeconfig user that runs it."""

    def write(script, **fields):
        path = tmp_path / "plugin"
        path.write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\n{script}\n')
        path.chmod(0o755)
        version = "client.authentication.k8s.io/v1"
        return {"exec": {"apiVersion": version, "command": "./plugin", **fields}}

    return write


@pytest.fixture
def mount_service_account(monkeypatch):
    """Make this process look like a pod. Returns the directory of its files."""

    def mount(*, ca, token="pod-token", namespace="pods", host="192.0.2.1", port=443):
        directory = pod.SERVICE_ACCOUNT
        directory.mkdir(exist_ok=True)
        (directory / "ca.crt").write_bytes(ca)
        (directory / "token").write_text(token)
        (directory / "namespace").write_text(namespace)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", host)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
        return directory

    return mount


@pytest.fixture
async def find():
    """`locate`, with defaults, and with the credentials closed after the test."""
    found = []

    def locate(kubeconfig=None, context=None, configuration=None):
        found.append(
            target.locate(kubeconfig=kubeconfig, context=context, configuration=configuration)
        )
        return found[-1]

    yield locate
    for each in found:
        await each.credentials.aclose()
