import asyncio
import base64
import json
import logging

import psutil
import pytest
import trustme

from aioleader._core.errors import BackendError
from aioleader._kube.auth import credentials
from tests.support.waiting import eventually

ANSWER = """echo '{"status": {"token": "abc", "expirationTimestamp": "2999-01-01T00:00:00Z"}}'"""


async def test_a_plugin_gets_its_arguments_environment_and_cluster(
    find, write_kubeconfig, write_plugin, tmp_path
):
    user = write_plugin(
        f'echo "$1|$REGION|$(cat)|$KUBERNETES_EXEC_INFO" > seen; {ANSWER}',
        args=["a b"],
        env=[{"name": "REGION", "value": "east"}],
        provideClusterInfo=True,
    )
    ca = base64.b64encode(trustme.CA().cert_pem.bytes()).decode()
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}
    cluster = {"certificate-authority-data": ca, "extensions": [extension]}
    target = find(write_kubeconfig(user, cluster))
    assert not (tmp_path / "seen").exists()
    assert (await target.credentials.current()).authorization == "Bearer abc"
    *given, info = (tmp_path / "seen").read_text().split("|")
    assert given == ["a b", "east", ""]
    assert json.loads(info)["spec"] == {
        "interactive": False,
        "cluster": {
            "server": "https://k.test",
            "certificate-authority-data": ca,
            "config": {"audience": "x"},
        },
    }


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo hunter2; echo 'session expired' >&2; exit 3", "status 3, saying 'session expired'"),
        (f"echo 'bad {'hunter2' * 9}' >&2; exit 1", r"saying 'bad \.\.\.'"),
        ("echo hunter2", "not an ExecCredential"),
        ("""echo '{"status": {"other": "hunter2"}}'""", "not an ExecCredential"),
        ("""echo '{"status": {"token": "hunter2", "expirationTimestamp": 1}}'""", "not an Exec"),
        ("""echo '{"status": {"token": ["hunter2"]}}'""", "not an ExecCredential"),
        ("""echo '{"status": {"clientKeyData": "hunter2"}}'""", "cannot use the client cert"),
        ("yes hunter2", "printed over 1 MiB"),
    ],
)
async def test_a_failing_plugin_is_explained_and_its_output_kept_secret(
    find, write_kubeconfig, write_plugin, caplog, script, message
):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(BackendError, match=message) as caught:
        await find(write_kubeconfig(write_plugin(script))).credentials.current()
    assert "'./plugin'" in str(caught.value)
    assert "hunter2" not in str(caught.value) + caplog.text


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("last_line", ["wait", "exit"])
async def test_closing_kills_a_hung_plugin_with_its_children(
    find, write_kubeconfig, write_plugin, tmp_path, last_line
):
    user = write_plugin(f"sleep 600 & echo $$ $! > new; mv new pids; {last_line}")
    target = find(write_kubeconfig(user))
    waiter = asyncio.create_task(target.credentials.current())
    await eventually((tmp_path / "pids").exists)
    await target.credentials.aclose()
    await eventually(
        lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split())
    )
    with pytest.raises(BackendError, match="closed"):
        await waiter


async def test_a_hung_plugin_is_given_up_on(find, write_kubeconfig, write_plugin, monkeypatch):
    monkeypatch.setattr(credentials, "ISSUE_TIMEOUT", 0.2)
    with pytest.raises(BackendError, match=r"no answer within 0\.2 s"):
        await find(write_kubeconfig(write_plugin("sleep 600"))).credentials.current()
