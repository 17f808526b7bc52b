import asyncio
import base64
import errno
import json
import logging
import os
import signal
import sys
from contextlib import suppress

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
        ("printf 'No profile\\nRun aws sso login\\n' >&2; exit 1", r"No profile \| Run aws sso"),
        ("echo 'not logged in' >&2", "not an ExecCredential.*saying 'not logged in'"),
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


@pytest.mark.parametrize(
    "line",
    [
        "token=hunter2",
        "password: hunter2",
        '{"accessToken": "hunter2"}',
        "Authorization: Bearer hunter2",
        "https://me:hunter2@login.test/",
        "https://login.test/?access_token=hunter2",
        "-----BEGIN KEY-----\nhunter2\n-----END KEY-----",
        "rejected by-flag",
        "rejected by-variable",
    ],
)
async def test_a_secret_on_stderr_is_hidden(find, write_kubeconfig, write_plugin, caplog, line):
    user = write_plugin(
        'printf "first\\n%s\\nlast" "$LINE" >&2; exit 1',
        args=["--client-secret", "by-flag"],
        env=[{"name": "LINE", "value": line}, {"name": "API_KEY", "value": "by-variable"}],
    )
    with pytest.raises(BackendError, match=r"'first \| .+ \| last'") as caught:
        await find(write_kubeconfig(user)).credentials.current()
    for secret in ("hunter2", "by-flag", "by-variable"):
        assert secret not in str(caught.value) + caplog.text


async def test_a_prompt_is_passed_on_while_the_plugin_waits_for_the_login(
    find, write_kubeconfig, write_plugin, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(credentials, "PROMPT_WAIT", 0.2)
    prompt = "Open https://login.example.test/oauth2/deviceauth and enter ABCD-1234"
    script = f"sleep 0.4; echo '{prompt}' >&2; until [ -e done ]; do sleep 0.1; done; {ANSWER}"
    target = find(write_kubeconfig(write_plugin(script)))
    with pytest.raises(BackendError, match=rf"'\./plugin'.*{prompt}"):
        await target.credentials.current()
    assert prompt in caplog.text
    (tmp_path / "done").touch()
    assert (await first_grant(target)).authorization == "Bearer abc"


async def first_grant(target):
    async with asyncio.timeout(20):
        while True:
            with suppress(BackendError):
                return await target.credentials.current()
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("redirection", [">/dev/null", ""], ids=["stderr", "both"])
async def test_an_answer_is_used_while_a_helper_holds_the_pipes(
    find, write_kubeconfig, write_plugin, tmp_path, redirection
):
    user = write_plugin(f"sleep 60 {redirection} & echo $! > helper; {ANSWER}")
    grant = await find(write_kubeconfig(user)).credentials.current()
    helper = int((tmp_path / "helper").read_text())
    assert not is_gone(helper)
    os.kill(helper, signal.SIGKILL)
    assert grant.authorization == "Bearer abc"


async def test_a_plugin_that_finds_no_process_to_run_in_is_tried_again(
    find, write_kubeconfig, write_plugin
):
    async def fail_once(*args, **kwargs):
        del loop.subprocess_exec
        raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    loop = asyncio.get_running_loop()
    loop.subprocess_exec = fail_once
    target = find(write_kubeconfig(write_plugin(ANSWER)))
    with pytest.raises(BackendError, match=r"'\./plugin'.*temporarily") as caught:
        await target.credentials.current()
    assert not caught.value.refused
    assert (await first_grant(target)).authorization == "Bearer abc"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("last_line", ["wait", "exit"])
@pytest.mark.parametrize("still_starting", [False, True], ids=["started", "starting"])
async def test_closing_kills_a_hung_plugin_with_its_children(
    find, write_kubeconfig, write_plugin, tmp_path, last_line, still_starting
):
    async def connect_late(*args):  # The plugin runs before asyncio has connected its pipes.
        await closing.wait()
        return await connect(*args)

    loop, closing = asyncio.get_running_loop(), asyncio.Event()
    connect = loop.connect_read_pipe
    if still_starting:
        loop.connect_read_pipe = connect_late
    user = write_plugin(f"sleep 600 & echo $$ $! > new; mv new pids; {last_line}")
    target = find(write_kubeconfig(user))
    waiter = asyncio.create_task(target.credentials.current())
    await eventually((tmp_path / "pids").exists)
    closing.set()
    await target.credentials.aclose()
    await eventually(
        lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split())
    )
    with pytest.raises(BackendError, match="closed"):
        await waiter


EXIT_AT_EACH_TURN = """
import asyncio
from aioleader._kube.auth.plugin import Plugin

async def main(turns, cancel_first):
    global task
    task = asyncio.create_task(Plugin("sleep", ("sleep", "600"), {})._run())
    for _ in range(turns):
        await asyncio.sleep(0)
    if cancel_first:
        task.cancel()

for turns in range(12):
    for cancel_first in False, True:
        asyncio.run(main(turns, cancel_first))
        assert task.cancelled()
"""


def test_a_program_can_exit_while_its_plugin_starts(spawn):
    assert spawn([sys.executable, "-c", EXIT_AT_EACH_TURN]).wait(60) == 0


async def test_a_hung_plugin_is_given_up_on(find, write_kubeconfig, write_plugin, monkeypatch):
    monkeypatch.setattr(credentials, "ISSUE_TIMEOUT", 0.2)
    with pytest.raises(BackendError, match=r"no answer within 0\.2 s"):
        await find(write_kubeconfig(write_plugin("sleep 600"))).credentials.current()
