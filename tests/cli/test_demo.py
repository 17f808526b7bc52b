import os
import re
import signal
from pathlib import Path

import pytest

from tests.cli.processes import is_dead
from tests.cli.timeline import assert_whole_story
from tests.support.admission import denying_policy
from tests.support.cluster import lease_rule
from tests.support.waiting import wait_until


def replicas(demo):
    return [int(pid) for pid in re.findall(r"as process (\d+)", demo.stdout)]


def leases(cluster, namespace):
    return cluster.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")["items"]


def test_the_demo_on_a_cluster_prints_every_step_and_removes_its_lease(
    start, cluster, namespace, kubeconfig
):
    demo = start("demo", "--backend", "kubernetes", env={"KUBECONFIG": kubeconfig})
    wait_until(lambda: leases(cluster, namespace), 90)
    assert demo.wait(120) == 0
    assert_whole_story(demo.stdout, proof=False)
    assert "no pods of their own" in demo.stdout
    assert demo.stderr == ""
    assert leases(cluster, namespace) == []


@pytest.mark.parametrize("backend", ["local", "kubernetes"])
def test_the_demo_of_shards_moves_the_fewest_shards_and_leaves_no_lease(start, request, backend):
    on_cluster = backend == "kubernetes"
    env = {"KUBECONFIG": request.getfixturevalue("kubeconfig")} if on_cluster else {}
    demo = start("demo", "--shards", "--backend", backend, env=env)
    assert (demo.wait(180), demo.stderr) == (0, "")
    pause = r"of 12 +longest pause [0-9.]+ m?s +"  # One with a minus sign would be an overlap.
    how = "with no proof" if on_cluster else "the kernel proved the death"
    summary = f"join +moved 3 {pause}.*SIGTERM +moved 3 {pause}.*SIGKILL +moved 4 {pause}{how}"
    assert re.search(summary, demo.stdout, re.DOTALL), demo.stdout
    assert all(map(is_dead, replicas(demo)))
    if on_cluster:
        assert leases(*map(request.getfixturevalue, ("cluster", "namespace"))) == []


def test_the_demo_makes_no_lease_that_it_could_not_remove(cli, cluster, namespace, tmp_path):
    token = cluster.service_account(namespace, "app", [lease_rule("get", "create", "update")])
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    result = cli("demo", "--kubeconfig", config)
    assert result.status == 1
    assert "may not delete Leases" in result.stderr
    assert "cannot delete resource" in result.stderr
    assert leases(cluster, namespace) == []


def test_a_demo_that_a_policy_stops_names_the_policy(cli, cluster, namespace, kubeconfig):
    with denying_policy(cluster, namespace):
        result = cli("demo", "--kubeconfig", kubeconfig)
    assert result.status == 1
    assert f"ValidatingAdmissionPolicy '{namespace}'" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_demo_that_is_cut_short_leaves_no_process(start, tmp_path, number):
    demo = start("demo", env={"TMPDIR": tmp_path, "AIOLEADER_BACKEND": "kubernetes"})
    demo.wait_for("delta +starts")
    demo.wait_for("leads", 60)
    processes = replicas(demo)
    assert len(processes) == 4
    demo.signal(number)
    assert demo.wait() == (143 if number == signal.SIGTERM else -number)
    wait_until(lambda: all(map(is_dead, processes)))
    assert not Path(os.environ["AIOLEADER_LOCAL_PATH"]).exists()
    if number == signal.SIGTERM:
        assert (demo.stderr, list(tmp_path.iterdir())) == ("", [])
