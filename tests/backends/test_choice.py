"""Which backend serves an election that names none; and the standalone backend."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from aioleader import ConfigurationError, Election, leader
from aioleader._kube.auth import pod
from aioleader.backends import KubernetesBackend, LocalBackend, StandaloneBackend
from aioleader.backends._choice import choose_backend, default_backend


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, LocalBackend),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, KubernetesBackend),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "K_SERVICE": "web"}, KubernetesBackend),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "AIOLEADER_BACKEND": "local"}, LocalBackend),
        ({"NOMAD_ALLOC_ID": "1", "AIOLEADER_BACKEND": "standalone"}, StandaloneBackend),
    ],
)
def test_the_environment_picks_the_default(monkeypatch, tmp_path, environment, expected):
    (tmp_path / "config").write_text("current-context: production")
    for name, value in {"KUBECONFIG": str(tmp_path / "config"), **environment}.items():
        monkeypatch.setenv(name, value)
    assert type(choose_backend(None).backend) is expected
    assert choose_backend(None).backend is choose_backend(None).backend
    assert choose_backend(None).is_fallback == (not environment)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ECS_CONTAINER_METADATA_URI_V4", "set", "Amazon ECS.*AIOLEADER_BACKEND"),
        ("K_SERVICE", "web", "Cloud Run.*postgresql:// URL"),
        ("NOMAD_ALLOC_ID", "1", "Nomad"),
        ("AIOLEADER_BACKEND", "etcd", "AIOLEADER_BACKEND='etcd' is not a backend"),
        ("AIOLEADER_BACKEND", "kubernetes", "no kubeconfig"),
    ],
)
async def test_there_is_no_fallback_to_the_local_backend(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=message):
        async with leader("work"):
            pytest.fail("entered")


@pytest.mark.parametrize("sign", ["token", "namespace", "KUBERNETES_SERVICE_PORT"])
def test_a_pod_without_its_server_variable_must_name_a_backend(monkeypatch, tmp_path, sign):
    monkeypatch.setattr(pod, "SERVICE_ACCOUNT", tmp_path)
    if sign.isupper():
        monkeypatch.setenv(sign, "443")
    else:
        (tmp_path / sign).write_text("text")
    with pytest.raises(ConfigurationError, match=r"HOST is not set.*AIOLEADER_BACKEND"):
        choose_backend(None)
    monkeypatch.setenv("AIOLEADER_BACKEND", "local")
    assert type(choose_backend(None).backend) is LocalBackend


@pytest.mark.parametrize("option", [None, "kubernetes"])
def test_a_default_serves_every_thread_until_its_block_ends(monkeypatch, option):
    monkeypatch.setenv("AIOLEADER_BACKEND", "kubernetes")
    outer, inner, given = StandaloneBackend(), StandaloneBackend(), StandaloneBackend()
    with default_backend(outer), ThreadPoolExecutor() as threads:
        with default_backend(inner):
            assert threads.submit(choose_backend, option).result().backend is inner
            assert choose_backend(given).backend is given
        assert choose_backend(option).backend is outer
    assert type(choose_backend(option).backend) is KubernetesBackend


def test_the_local_default_warns_once_without_any_logging_set_up():
    program = """
import asyncio, aioleader
async def main():
    for name in "ab":
        async with aioleader.leader(name): pass
asyncio.run(main())
"""
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    (warning,) = run.stderr.splitlines()
    assert "AIOLEADER_BACKEND=local" in warning
    assert f"the file {os.environ['AIOLEADER_LOCAL_PATH']}. Those of other users" in warning


@pytest.mark.looptime
async def test_standalone_candidates_all_lead_for_ever_with_rising_tokens():
    backend, holders = StandaloneBackend(), []
    election = Election("work", backend=backend, on_new_leader=holders.append)
    async with election.running(), election.lead() as first, leader("work", backend=backend):
        await asyncio.sleep(86400)
        assert first.remaining > 86400
        assert election.report().holder == election.identity == "standalone"
    async with leader("work", backend="standalone") as later:
        assert later.token > first.token
    assert holders == ["standalone"]
