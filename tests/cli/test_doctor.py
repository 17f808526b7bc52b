import json
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.cli.conftest import apply_roles
from tests.support.cluster import account_user, lease_rule


def checks(cli, *arguments):
    result = cli("doctor", "job", "-o", "json", *arguments)
    report = json.loads(result.stdout)
    assert report["ok"] == (result.status == 0)
    return report["ok"], {each["check"]: each for each in report["checks"]}


def test_under_the_printed_role_all_is_well_and_nothing_is_written(
    cli, cluster, namespace, account
):
    result = cli("doctor", "job", "--kubeconfig", account("job")())
    assert result.status == 0
    user = account_user(namespace, "app")
    for line in (
        r"backend +kubernetes \(--kubeconfig was given\)",
        rf"namespace +{namespace} \(.*context",
        rf"server +Kubernetes v1\.\d+.* {user}",
        "rights +may get, watch, create, update leases/job",
        r"round trip +[0-9.]+ m?s",
    ):
        assert re.search(line, result.stdout)
    assert cluster.lease(namespace, "job") is None
    assert {r.verb for r in cluster.requests(user) if r.resource} == {"get"}


@pytest.mark.parametrize("features", [["--events", "--pod-label"], ["--heartbeat"]])
def test_the_remedies_for_missing_rights_work_as_printed(
    cli, cluster, namespace, tmp_path, features
):
    home = cluster.namespace()
    token = cluster.service_account(home, "app")
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    before = cli("doctor", "job", *features, "--kubeconfig", config)
    assert before.status == 1
    remedies = re.findall(r"aioleader (rbac .*) \| kubectl apply -f -", before.stdout)
    manifest = "".join(cli(*shlex.split(remedy)).stdout for remedy in set(remedies))
    apply_roles(cluster, manifest, account_user(home, "app"))
    assert cli("doctor", "job", *features, "--kubeconfig", config).status == 0


@pytest.mark.parametrize(
    ("missing", "verdict"),
    [("get", "fail"), ("create", "fail"), ("update", "fail"), ("watch", "warn")],
)
def test_each_missing_right_is_named(cli, cluster, namespace, tmp_path, missing, verdict):
    rule = lease_rule(*{"get", "watch", "create", "update"} - {missing}, names=["job"])
    token = cluster.service_account(namespace, "app", [rule])
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    ok, found = checks(cli, "--kubeconfig", config)
    assert (ok, found["rights"]["verdict"]) == (verdict == "warn", verdict)
    assert found["rights"]["detail"].startswith(f"may not {missing} leases/job")


def test_a_missing_namespace_fails(cli, kubeconfig):
    ok, found = checks(cli, "--kubeconfig", kubeconfig, "-n", "no-such")
    assert not ok
    assert found["namespace"]["remedy"] == "kubectl create namespace no-such"


def test_a_slow_link_fails_tight_timings_and_a_dead_one_any(cli, cluster, proxy, tmp_path):
    link = proxy()
    flags = ["--kubeconfig", cluster.kubeconfig(tmp_path / "config", port=link.port)]
    link.delay_replies(0.06)
    ok, found = checks(cli, *flags, "--renew-deadline=100ms")
    assert (ok, found["round trip"]["verdict"]) == (False, "fail")
    link.refuse()
    ok, found = checks(cli, *flags)
    assert (ok, found["server"]["verdict"]) == (False, "fail")
    assert link.url in found["cluster"]["detail"]


def test_the_local_default_is_explained_and_its_file_is_not_created(cli):
    ok, found = checks(cli)
    assert ok
    assert "AIOLEADER_BACKEND is not set" in found["backend"]["detail"]
    file = Path(os.environ["AIOLEADER_LOCAL_PATH"])
    assert not file.exists()
    file.touch()
    assert checks(cli)[0]
    assert file.read_bytes() == b""


def test_a_local_file_is_checked_and_left_as_it_is(cli, start, local):
    assert start("run", "job", "--", "true").wait() == 0
    file = Path(os.environ["AIOLEADER_LOCAL_PATH"])
    content = file.read_bytes()
    ok, found = checks(cli)
    assert (ok, found["lease"]["detail"], file.read_bytes()) == (True, "released", content)
    file.write_bytes(b"no database" * 100)
    ok, found = checks(cli)
    assert not ok
    assert "corrupt" in found["settings"]["detail"]
