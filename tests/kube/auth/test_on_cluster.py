"""Terms on a real API server, under each kind of credential."""

import asyncio
import json
import logging
import shlex
import shutil
import sys
import time

import pytest
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import load_kube_config

from aioleader import LeadershipLost, leader
from aioleader._kube.auth import credentials
from aioleader.backends import KubernetesBackend
from tests.support.cluster import ApiError, account_user, lease_rule
from tests.support.ports import HOST, free_port
from tests.support.waiting import eventually

RULES = [lease_rule("get", "create", "update", "watch")]


def lead(backend=None, **timing):
    options = {"lease_duration": 30, "renew_deadline": 20, "retry_period": 0.2} | timing
    return leader("job", backend=backend, acquire_timeout=60, handle_sigterm=False, **options)


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


# Prints the file "status" as an ExecCredential that expires in two or three seconds.
ANSWER = f"""{shlex.quote(sys.executable)} -S -c '
import json, time
expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3))
print(json.dumps(dict(status=dict(json.load(open("status")), expirationTimestamp=expiry))))'"""


@pytest.fixture(autouse=True)
def secrets(caplog):
    """Texts that no log may hold."""
    caplog.set_level(logging.DEBUG)
    texts = []
    yield texts
    logged = "\n".join(map(logging.Formatter().format, caplog.get_records("call")))
    assert "job" in logged
    assert texts
    assert not [text for text in texts if text in logged]


@pytest.fixture
def new_token(cluster, namespace, secrets):
    def issue(name):
        secrets.append(cluster.service_account(namespace, name, RULES))
        return secrets[-1]

    return issue


@pytest.fixture
def new_certificate(cluster, namespace, secrets):
    def issue(name):
        files = cluster.client_certificate(account_user(namespace, name), ["system:masters"])
        secrets.append(files.key_file.read_text().splitlines()[1])
        return files

    return issue


@pytest.fixture
def renewed_by(cluster, namespace):
    async def wait(name):
        user, since = account_user(namespace, name), time.time()
        await eventually(lambda: cluster.requests(user, since=since, verb="update", status=200))

    return wait


@pytest.fixture
def backend_as(cluster, namespace, tmp_path):
    def make(user):
        path = cluster.kubeconfig(tmp_path / "config", namespace=namespace, user=user)
        return KubernetesBackend(kubeconfig=path)

    return make


@pytest.fixture
def pod(cluster, namespace, mount_service_account):
    ca = cluster.ca_file.read_bytes()
    return mount_service_account(ca=ca, namespace=namespace, host=HOST, port=cluster.port)


async def test_a_term_survives_the_revocation_of_a_rotated_token(
    cluster, namespace, pod, new_token, renewed_by, monkeypatch
):
    monkeypatch.setattr(credentials, "REREAD_PERIOD", 3600)  # So that only the 401 can help.
    old, new = new_token("old"), new_token("new")
    replace(pod / "token", old)
    async with lead() as term:
        await renewed_by("old")
        replace(pod / "token", new + "\n")
        cluster.request("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/old")
        await renewed_by("new")  # The server remembers a token for 10 s.
        assert term.valid
    with pytest.raises(ApiError, match="401"):
        cluster.request("GET", "/api", token=old)
    assert cluster.holder(namespace, "job") is None


async def test_a_candidate_leads_once_its_kubeconfig_gets_a_good_token(
    backend_as, new_token, secrets, caplog
):
    async def work(backend):
        async with lead(backend) as term:
            return term.valid

    secrets.append("a-revoked-token")
    candidate = asyncio.create_task(work(backend_as({"token": secrets[0]})))
    await eventually(lambda: "401" in caplog.text)
    backend_as({"token": new_token("new")})
    assert await candidate


async def test_proxy_variables_and_a_netrc_do_not_reach_a_pods_calls(
    pod, new_token, renewed_by, monkeypatch, tmp_path
):
    replace(pod / "token", new_token("pod"))
    (tmp_path / "netrc").write_text("default login me password pw\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{HOST}:{free_port()}")
    async with lead() as term:
        await renewed_by("pod")
        assert term.valid


async def test_a_term_survives_the_rotation_of_a_client_certificate(
    backend_as, new_certificate, renewed_by, monkeypatch, tmp_path
):
    def install(files):
        shutil.copy(files.cert_file, tmp_path / "tls.crt")
        shutil.copy(files.key_file, tmp_path / "tls.key")

    monkeypatch.setattr(credentials, "REREAD_PERIOD", 1)
    install(new_certificate("old"))
    async with lead(backend_as({"client-certificate": "tls.crt", "client-key": "tls.key"})) as term:
        await renewed_by("old")
        install(new_certificate("new"))
        await renewed_by("new")
        assert term.valid


@pytest.mark.parametrize("kind", ["token", "certificate"])
async def test_a_term_survives_the_expiry_of_a_plugins_credential(
    backend_as, write_plugin, new_token, new_certificate, renewed_by, tmp_path, kind
):
    def status(name):
        if kind == "token":
            return {"token": new_token(name)}
        files = new_certificate(name)
        certificate, key = files.cert_file.read_text(), files.key_file.read_text()
        return {"clientCertificateData": certificate, "clientKeyData": key}

    replace(tmp_path / "status", json.dumps(status("old")))
    async with lead(backend_as(write_plugin(ANSWER))) as term:
        await renewed_by("old")
        replace(tmp_path / "status", json.dumps(status("new")))
        await renewed_by("new")
        assert term.valid


async def test_a_hung_plugin_does_not_delay_the_deadline(
    backend_as, write_plugin, new_token, tmp_path, monkeypatch
):
    monkeypatch.setattr(credentials, "ISSUE_TIMEOUT", 3600)
    user = write_plugin(f"if [ -e hang ]; then sleep 3600; fi; {ANSWER}")
    replace(tmp_path / "status", json.dumps({"token": new_token("user")}))

    async def work():
        async with lead(backend_as(user), lease_duration=5, renew_deadline=4):
            (tmp_path / "hang").touch()
            await asyncio.sleep(60)

    with pytest.raises(LeadershipLost, match="deadline"):
        await work()


async def test_a_users_configuration_leads_and_is_left_as_it_was(
    cluster, namespace, new_token, renewed_by, tmp_path
):
    configuration = Configuration()
    path = cluster.kubeconfig(tmp_path / "config", token=new_token("user"))
    await load_kube_config(str(path), client_configuration=configuration)
    configuration.tls_server_name = "kubernetes.default.svc"
    before = repr(vars(configuration))
    async with lead(KubernetesBackend(configuration=configuration, namespace=namespace)):
        await renewed_by("user")
    assert repr(vars(configuration)) == before
