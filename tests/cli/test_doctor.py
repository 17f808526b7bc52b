import asyncio
import json
import os
import re
import shlex
from pathlib import Path

import pytest

from aioleader._kube.auth import pod
from tests.cli.conftest import apply_roles
from tests.cli.leases import spec
from tests.support.admission import dead_webhook, denying_policy, full_quota
from tests.support.cluster import account_user, lease_rule
from tests.support.front import Front, reply
from tests.support.ports import HOST


def checks(cli, *arguments):
    result = cli("doctor", "job", "-o", "json", *arguments)
    report = json.loads(result.stdout)
    assert report["ok"] == (result.status == 0)
    return report["ok"], {each["check"]: each for each in report["checks"]}


def test_doctor_passes_under_the_printed_role_and_writes_nothing(cli, cluster, namespace, account):
    result = cli("doctor", "job", "--kubeconfig", account("job")())
    assert result.status == 0
    user = account_user(namespace, "app")
    for line in (
        r"backend +kubernetes \(--kubeconfig was given\)",
        rf"namespace +{namespace} \(.*context",
        rf"server +Kubernetes v1\.\d+.* {user}",
        "rights +may get, watch, create, update leases/job",
        r"round trip +[0-9.]+ m?s",
        r"write +a dry run passed in [0-9.]+ m?s",
    ):
        assert re.search(line, result.stdout)
    assert cluster.lease(namespace, "job") is None
    assert {r.verb for r in cluster.requests(user) if r.resource} == {"get", "update"}
    assert all("dryRun=All" in r.uri for r in cluster.requests(user, verb="update"))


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
def test_doctor_names_each_missing_right(cli, cluster, namespace, tmp_path, missing, verdict):
    rule = lease_rule(*{"get", "watch", "create", "update"} - {missing}, names=["job"])
    token = cluster.service_account(namespace, "app", [rule])
    config = cluster.kubeconfig(tmp_path / "config", namespace=namespace, token=token)
    ok, found = checks(cli, "--kubeconfig", config)
    assert (ok, found["rights"]["verdict"]) == (verdict == "warn", verdict)
    assert found["rights"]["detail"].startswith(f"may not {missing} leases/job")


@pytest.mark.parametrize("held", [False, True])
def test_doctor_fails_on_a_policy_that_denies_writes_and_names_it(
    cli, cluster, namespace, account, held
):
    config = account("job")()
    if held:
        cluster.create_lease(namespace, "job", spec("other"))
    with denying_policy(cluster, namespace):
        ok, found = checks(cli, "--kubeconfig", config)
    assert (ok, found["rights"]["verdict"], found["write"]["verdict"]) == (False, "ok", "fail")
    assert f"ValidatingAdmissionPolicy '{namespace}'" in found["write"]["detail"]
    assert "Leases are frozen" in found["write"]["detail"]


def test_doctor_fails_on_a_full_quota(cli, cluster, namespace, kubeconfig):
    with full_quota(cluster, namespace):
        ok, found = checks(cli, "--kubeconfig", kubeconfig)
    assert not ok
    assert "exceeded quota" in found["write"]["detail"]


def test_a_dead_webhook_shows_as_a_slow_write(cli, cluster, namespace, kubeconfig):
    with dead_webhook(cluster, namespace, "Ignore"):
        ok, found = checks(cli, "--kubeconfig", kubeconfig, "--renew-deadline=2s")
    assert (ok, found["write"]["verdict"]) == (False, "fail")
    assert "renewals need under 1.00 s" in found["write"]["detail"]
    assert "admission webhook" in found["write"]["remedy"]


@pytest.mark.parametrize("holder", ["other", ""])
def test_the_dry_run_leaves_a_lease_as_it_is(cli, cluster, namespace, kubeconfig, holder):
    before = cluster.create_lease(namespace, "job", spec(holder))
    _, found = checks(cli, "--kubeconfig", kubeconfig)
    assert found["write"]["detail"].startswith("a dry run passed")
    assert cluster.lease(namespace, "job") == before


def test_a_user_that_is_no_service_account_is_not_told_to_bind_one(cli, cluster, tmp_path):
    files = cluster.client_certificate("alice")
    user = {"client-certificate": str(files.cert_file), "client-key": str(files.key_file)}
    _, found = checks(cli, "--kubeconfig", cluster.kubeconfig(tmp_path / "config", user=user))
    assert found["rights"]["remedy"].startswith("Bind the user alice to the Role")


class FailsOnce(dict):
    """Answers for a `Front`, each of which is given only once."""

    def get(self, verb):
        return self.pop(verb, None)


@pytest.fixture
async def front(cluster, namespace, tmp_path):
    async with Front(cluster, cluster.admin_token, namespace, tmp_path) as front:
        front.backend()  # Writes the kubeconfig.
        yield front


async def test_one_429_fails_no_check(cli, front, tmp_path):
    busy = reply(429, "Too many requests", "text/plain")
    front.answers = FailsOnce(GET=busy, POST=busy, PUT=busy)
    ok, found = await asyncio.to_thread(checks, cli, "--kubeconfig", tmp_path / "front")
    assert (ok, found["rights"]["verdict"], front.answers) == (True, "ok", {})


async def test_a_write_that_is_redirected_fails_and_says_where_to(cli, cluster, front, tmp_path):
    elsewhere = f"https://{HOST}:{cluster.port}/elsewhere"
    front.answers["PUT"] = reply(307, headers=[f"Location: {elsewhere}"])
    ok, found = await asyncio.to_thread(checks, cli, "--kubeconfig", tmp_path / "front")
    assert (ok, found["write"]["verdict"], found["write"]["remedy"]) == (False, "fail", None)
    assert elsewhere in found["write"]["detail"]
    assert "give the API server's own URL" in found["write"]["detail"]


async def test_a_server_that_allows_no_reviews_still_has_its_lease_checked(cli, front, tmp_path):
    front.answers["POST"] = reply(403, {"message": "no reviews here"})
    ok, found = await asyncio.to_thread(checks, cli, "--kubeconfig", tmp_path / "front")
    assert (ok, found["rights"]["verdict"]) == (True, "warn")
    assert "no reviews here" in found["rights"]["detail"]
    assert found["write"]["detail"].startswith("a dry run passed")


def test_a_plugin_that_fails_is_not_blamed_on_the_network(cli, cluster, tmp_path):
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", "echo the session has expired >&2; exit 1"],
        "interactiveMode": "Never",
    }
    config = cluster.kubeconfig(tmp_path / "config", user={"exec": plugin})
    ok, found = checks(cli, "--kubeconfig", config)
    assert (ok, found["server"]["remedy"]) == (False, None)
    assert "the session has expired" in found["server"]["detail"]


@pytest.fixture
def in_pod(cluster, namespace, monkeypatch, tmp_path):
    """Make this process look like a pod in `namespace`."""
    monkeypatch.setattr(pod, "SERVICE_ACCOUNT", tmp_path)
    (tmp_path / "namespace").write_text(namespace)
    (tmp_path / "token").write_text(cluster.admin_token)
    (tmp_path / "ca.crt").write_bytes(Path(cluster.ca_file).read_bytes())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", HOST)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))


def test_a_pod_and_a_context_that_disagree_fail_until_a_namespace_is_named(
    cli, cluster, namespace, tmp_path, in_pod
):
    config = cluster.kubeconfig(tmp_path / "config", namespace="shop")
    ok, found = checks(cli, "--kubeconfig", config)
    assert (ok, found["namespace"]["verdict"]) == (False, "fail")
    for words in (repr(namespace), "'shop'", "namespace="):
        assert words in found["namespace"]["detail"]
    _, found = checks(cli, "--kubeconfig", config, "-n", namespace)
    assert found["namespace"]["verdict"] == "ok"


def test_doctor_warns_of_an_ambiguous_cluster_even_if_a_namespace_is_named(cli, namespace, in_pod):
    ok, found = checks(cli, "-n", namespace)  # The suite's KUBECONFIG names a missing file.
    assert (ok, found["cluster"]["verdict"]) == (True, "warn")
    assert "KUBECONFIG names" in found["cluster"]["detail"]


def test_doctor_fails_on_a_missing_namespace(cli, kubeconfig):
    ok, found = checks(cli, "--kubeconfig", kubeconfig, "-n", "no-such")
    assert not ok
    assert found["namespace"]["remedy"] == "kubectl create namespace no-such"


def test_doctor_fails_on_a_link_that_is_dead_or_too_slow_for_the_timings(
    cli, cluster, proxy, tmp_path
):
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


def test_doctor_describes_no_lease_for_keyed_locks(cli, start, local, account):
    assert start("run", "other", "--", "true").wait() == 0
    on_cluster = ["--backend", "kubernetes", "--kubeconfig", account("job", "--keys")()]
    for flags in ([], on_cluster):
        ok, found = checks(cli, "--keys", *flags)
        assert (ok, "lease" in found, "round trip" in found) == (True, False, True)
    assert found["write"]["detail"].startswith("a dry run passed")
