"""`--fast-failover` on `run` and `doctor`, and the remedy for a missing right on pods."""

import errno
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from aioleader._cli.run.guard import LockFile
from aioleader._kube.denials import rights_remedy
from aioleader.backends._local.lock import create_lock, doubt_of_death
from tests.cli.conftest import AIOLEADER
from tests.cli.processes import pids
from tests.cli.test_run import LONG, STUBBORN, SUCCESSOR, delete_local_lease, linux
from tests.support.cluster import ApiError
from tests.support.mounts import KATA_SOURCE, mounts
from tests.support.paths import IMPORT_ROOT
from tests.support.waiting import wait_until

__all__ = ["mounts"]

# Stands in for an init that reaps orphans, which a container may lack. A zombie is still in its
# group, and so would keep the proof away.
REAPER = """
import ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
print("supervisor", subprocess.Popen(sys.argv[1:]).pid, flush=True)
try:
    while os.wait(): pass
except ChildProcessError: pass
"""


@pytest.fixture
def path(local):
    return Path(os.environ["AIOLEADER_LOCAL_PATH"])


@pytest.fixture
def holder(spawn, path):
    """`holder(script)` returns the output's process, the supervisor's id, and a test for proof."""

    def start(script, *flags):
        run = [*AIOLEADER, "run", "job", "--fast-failover", *LONG, *flags, "--", "sh", "-c", script]
        process = spawn([sys.executable, "-c", REAPER, *run], cwd=IMPORT_ROOT)
        process.wait_for("^pids ", 60)
        (mark,) = re.findall(rb"[0-9a-f]{32}-[0-9a-f]{16}", path.read_bytes())[:1]
        return (
            process,
            *pids(process, "supervisor"),
            lambda: not doubt_of_death(path, mark.decode()),
        )

    return start


@pytest.fixture
def successor(start, tmp_path):
    def wait_behind(old):
        (tmp_path / "pids").write_text(" ".join(map(str, old)))
        command = ["sh", "-c", SUCCESSOR, tmp_path / "pids"]
        process = start("run", "job", "--fast-failover", "--", *command)
        process.wait_for("waiting: ", 60)
        return process

    return wait_behind


def wait_until_reaped(*ids):
    """A process shows as a zombie while its other threads, and so its locks, still live."""
    wait_until(lambda: not any(map(psutil.pid_exists, ids)))


def kill_with_its_guard(supervisor):
    (guard,) = psutil.Process(supervisor).children()
    guard.suspend()
    os.kill(supervisor, signal.SIGKILL)
    guard.kill()
    wait_until_reaped(supervisor, guard.pid)


@linux
def test_a_killed_supervisor_is_followed_once_its_guard_has_ended_the_command(holder, successor):
    first, supervisor, is_proven = holder(STUBBORN)
    second = successor(pids(first, "pids"))
    (guard,) = psutil.Process(supervisor).children()
    guard.suspend()
    try:
        os.kill(supervisor, signal.SIGKILL)
        wait_until_reaped(supervisor)
        assert not is_proven()
    finally:
        guard.resume()
    assert (second.wait(60), second.stdout) == (0, "next\n")
    assert "there is proof" in second.stderr


@linux
def test_a_group_that_outlives_supervisor_and_guard_is_waited_for(holder, successor):
    first, supervisor, is_proven = holder(STUBBORN)
    command, child = pids(first, "pids")
    second = successor([command, child])
    # The kernel kills this member too, but it stays in the group until we reap it.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=command):
        kill_with_its_guard(supervisor)
        wait_until_reaped(command, child)
        assert not is_proven()
        assert second.stdout == ""
    assert (second.wait(60), second.stdout) == (0, "next\n")


@linux
def test_the_group_is_named_before_the_commands_first_step_in_each_term(holder, path):
    script = 'echo pids $$ $(cut -d" " -f1 "$AIOLEADER_LOCAL_PATH"-process-*); exec sleep 600'
    process, _, _ = holder(script, "--rejoin", "--lease-duration=4s", "--renew-deadline=3s")
    first = process.wait_for("^pids ")
    delete_local_lease()
    terms = [pids(process, "pids"), pids(process, "pids", after=first.time)]
    assert all(command == named for command, named in terms)
    files = psutil.Process(terms[1][0]).open_files()
    assert not [file for file in files if "-process-" in file.path]


def test_a_guard_that_cannot_name_the_group_leaves_no_proof(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    lock = create_lock(path)
    monkeypatch.setattr(os, "pwrite", full)
    LockFile(lock.descriptor, lock.path, "here").name_group(os.getpgrp())
    os.close(lock.descriptor)
    assert doubt_of_death(path, lock.fingerprint)


def test_outside_a_pod_run_warns_once_and_runs(start, account):
    config = account("job", "--fast-failover")()
    process = start("run", "job", "--fast-failover", "-q", "--kubeconfig", config, "--", "true")
    assert process.wait(60) == 0
    assert len(process.find("fast failover cannot work here")) == 1


def doctor(cli, *arguments):
    result = cli("doctor", "job", "--fast-failover", "-o", "json", *arguments)
    checks = json.loads(result.stdout)["checks"]
    return result.status, [each for each in checks if each["verdict"] != "ok"]


@pytest.fixture
def pod(cluster, namespace, mounts, monkeypatch):
    """`pod()` puts this process in a new pod, and returns its termination log."""

    def create(container=(), **spec):
        containers = [{"name": "main", "image": "app", **dict(container)}]
        body = {"metadata": {"name": "web-0"}, "spec": {"containers": containers, **spec}}
        made = cluster.request("POST", f"/api/v1/namespaces/{namespace}/pods", body)
        monkeypatch.setenv("POD_NAME", "web-0")
        return mounts(made["metadata"]["uid"])

    return create


def test_doctor_passes_under_the_printed_role_and_writes_no_nonce(cli, account, pod):
    log = pod()
    assert doctor(cli, "--kubeconfig", account("job", "--fast-failover")()) == (0, [])
    assert log.read_text() == "the application's own words"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no pod", "this process is in no pod"),
        ("kata", "Kata"),
        ("crowded", "keeps only 2048 bytes"),
        ("no right", "--fast-failover | kubectl apply"),
        ("read-only", "cannot write to the termination log"),
        ("shareProcessNamespace", "can outlive its container"),
        ("hostPID", "can outlive its container"),
        ("host name", "set POD_NAME"),
    ],
)
def test_doctor_names_each_reason_why_fast_failover_cannot_work(
    cli, account, pod, mounts, monkeypatch, case, words
):
    if case == "kata":
        mounts(None, source=KATA_SOURCE)
    elif case == "crowded":
        pod(initContainers=[{"name": name, "image": "app"} for name in "abcde"]).write_text(
            "x" * 3000
        )
    elif case != "no pod":
        log = pod(**{case: True} if case in ("shareProcessNamespace", "hostPID") else {})
    if case == "read-only":
        log.unlink()
        log.mkdir()
    if case == "host name":
        monkeypatch.delenv("POD_NAME")
    config = account("job", *[] if case == "no right" else ["--fast-failover"])()
    status, (finding,) = doctor(cli, "--kubeconfig", config)
    assert (status, finding["verdict"]) == (1, "fail")
    assert words in f"{finding['detail']} {finding['remedy']}"


def test_doctor_warns_that_fast_failover_disables_the_fallback_to_logs(cli, kubeconfig, pod):
    pod({"terminationMessagePolicy": "FallbackToLogsOnError"})
    status, (finding,) = doctor(cli, "--kubeconfig", kubeconfig)
    assert (status, finding["verdict"]) == (0, "warn")
    assert "FallbackToLogsOnError" in finding["detail"]


def test_doctor_tries_a_lock_on_the_local_backend_and_leaves_nothing(
    cli, local, tmp_path, monkeypatch
):
    before = set(tmp_path.iterdir())
    monkeypatch.setenv("AIOLEADER_LOCAL_PATH", str(tmp_path / "new/leases"))
    assert doctor(cli) == (0, [])
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    status, (finding,) = doctor(cli)
    assert (status, "does not enforce flock" in finding["detail"]) == (1, True)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("query", "flags"),
    [
        ("?watch=1&fieldSelector=metadata.name%3Dweb-0", "--fast-failover --pod-label"),
        ("/web-0", "--fast-failover"),
        ("?watch=1&labelSelector=app%3Dweb", "--pod-label"),
        ("?labelSelector=app%3Dweb", "--pod-label"),
    ],
)
def test_a_denial_on_pods_names_the_feature_that_asked(cluster, namespace, query, flags):
    token = cluster.service_account(namespace, "app")
    with pytest.raises(ApiError) as denied:
        cluster.request("GET", f"/api/v1/namespaces/{namespace}/pods{query}", token=token)
    remedy = rights_remedy(denied.value.body["message"])
    assert re.findall("--fast-failover|--pod-label", remedy) == flags.split()
