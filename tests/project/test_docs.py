"""The manual's examples run, and what it says of them is true."""

import json
import os
import re
import signal
import sys
import urllib.request

import pytest
import yaml

from tests.support.cluster import account_user
from tests.support.manual import deployed_application, examples
from tests.support.paths import CHECKOUT
from tests.support.ports import free_port
from tests.support.waiting import wait_until

EXAMPLES = examples("README.md") + examples("docs/**/*.md")

START_AND_STOP = """
from fastapi.testclient import TestClient
import example
with TestClient(example.app):
    while not (example.election.is_leader if "election" in vars(example) else example.shards.owned):
        __import__("time").sleep(0.01)
"""
ARGUMENTS = {
    "script": ["-W", "error", "example.py"],
    "cluster": ["-W", "error", "example.py"],
    "service": ["example.py"],
    "asgi": ["-c", START_AND_STOP],
    # With no settings, rather than those of whatever project lies above the temporary folder.
    "pytest": ["-m", "pytest", "--config-file", os.devnull, "--rootdir", ".", "example.py"],
}


def of_kind(*kinds):
    chosen = [example for example in EXAMPLES if example.kind in kinds]
    return pytest.mark.parametrize("example", chosen, ids=lambda example: example.place)


@pytest.fixture
def start(spawn, tmp_path):
    def start(example, **env):
        (tmp_path / "example.py").write_text(example.code)
        return spawn([sys.executable, *ARGUMENTS[example.kind]], cwd=tmp_path, env=env)

    return start


def test_every_example_in_the_manual_is_of_a_kind_that_the_tests_run():
    known = {*ARGUMENTS, "recipe"}  # tests/recipes runs those.
    assert [example.kind for example in EXAMPLES if example.kind not in known] == ["deployed"]


def test_ci_runs_the_test_command_that_the_readme_prints():
    (block,) = examples("README.md", "sh")
    (printed,) = [line for line in block.code.splitlines() if "nox" in line]
    last_line = (CHECKOUT / ".ci" / "run").read_text().splitlines()[-1]
    assert last_line == printed.partition("#")[0].strip()


def test_the_sites_navigation_names_each_page_once():
    named = re.findall(r"(?m)[\w/-]+\.md$", (CHECKOUT / "mkdocs.yml").read_text())
    docs = CHECKOUT / "docs"
    assert sorted(named) == sorted(page.relative_to(docs).as_posix() for page in docs.rglob("*.md"))


@of_kind("script", "asgi", "pytest")
def test_an_example_from_the_manual_runs_without_a_cluster(start, example):
    process = start(example)
    assert process.wait(90) == 0
    assert not process.find("Traceback")


@of_kind("cluster")
def test_an_example_from_the_manual_runs_on_a_cluster(start, example, kubeconfig):
    process = start(example, KUBECONFIG=str(kubeconfig), AIOLEADER_BACKEND="kubernetes")
    assert process.wait(90) == 0
    assert not process.find("Traceback")


@of_kind("service")
def test_a_service_hands_over_between_two_terminals(start, example):
    first = start(example)
    first.wait_for("^tick")
    second = start(example)
    second.wait_for("waiting: .* leads")
    first.signal(signal.SIGTERM)
    assert first.wait() == 143
    assert first.find("cleaning up")
    second.wait_for("^tick")


def test_the_guides_manifest_runs_its_application(cluster, namespace, spawn, tmp_path):
    """The API server has no kubelet, so this test starts the Deployment's pods itself."""
    manifest = examples("docs/guide/deploy.md", "yaml")[0].code
    cluster.kubectl("apply", "--validate=strict", "-n", namespace, "-f", "-", stdin=manifest)
    objects = {each["kind"]: each for each in yaml.safe_load_all(manifest)}
    cluster.wait_for_rights(account_user(namespace, "ticker"), objects["Role"]["rules"], namespace)
    token = cluster.token(namespace, "ticker")
    kubeconfig = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    (tmp_path / "app.py").write_text(deployed_application())

    deployment, pods = objects["Deployment"]["spec"], f"/api/v1/namespaces/{namespace}/pods"
    template, replicas = deployment["template"], {}
    for name in (f"ticker-{n}" for n in range(deployment["replicas"])):
        cluster.request(
            "POST", pods, template | {"metadata": template["metadata"] | {"name": name}}
        )
        env = {"KUBECONFIG": str(kubeconfig), "AIOLEADER_BACKEND": "kubernetes", "POD_NAME": name}
        port = free_port()
        command = [sys.executable, "-m", "uvicorn", "app:app", "--port", port]
        replicas[name] = spawn(command, cwd=tmp_path, env=env)
        replicas[name].wait_for("Uvicorn running", 60)
        for probe in ("readinessProbe", "livenessProbe"):
            path = template["spec"]["containers"][0][probe]["httpGet"]["path"]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}{path}") as reply:
                assert json.load(reply)["healthy"]

    def selected():
        selector = ",".join(map("=".join, objects["Service"]["spec"]["selector"].items()))
        found = cluster.get(f"{pods}?labelSelector={selector}")["items"]
        return [pod["metadata"]["name"] for pod in found]

    for _ in range(2):
        (name,) = wait_until(lambda: set(selected()) & set(replicas))
        leading = replicas.pop(name)
        leading.wait_for("^tick")
        assert selected() == [name]
        assert not any(replica.find("^tick") for replica in replicas.values())
        leading.signal(signal.SIGTERM)
        leading.wait()
        assert not leading.find("WARNING|ERROR|recording no Events")


def test_troubleshooting_quotes_only_messages_that_the_source_has():
    source = "".join(path.read_text() for path in (CHECKOUT / "aioleader").rglob("*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # Join strings that span lines.
    page = (CHECKOUT / "docs" / "troubleshooting.md").read_text()
    ours = page.partition("## When the server refuses")[0]  # That section quotes the server.
    quoted = re.findall(r"(?m)^\| `([^`]+)`", ours)
    assert quoted
    assert [message for message in quoted if message not in source] == []
