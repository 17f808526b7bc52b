"""The command line on an output that is not UTF-8, and on Windows."""

import json
import os
import subprocess

import pytest

from tests.cli.conftest import AIOLEADER
from tests.cli.leases import spec
from tests.cli.timeline import assert_whole_story
from tests.support.paths import IMPORT_ROOT

# As a sitecustomize module, this also reaches the demo's processes. The standard library is
# imported first and keeps the real modules, as it has other ways on Windows.
HIDE_POSIX = """
import asyncio, getpass, importlib, pathlib, shutil, sqlite3, subprocess, sys, tempfile, types, uuid

HIDDEN = {
    "os": "EX_TEMPFAIL WNOHANG fork getpgid geteuid getuid killpg register_at_fork tcgetpgrp",
    "signal": "SIGCHLD SIGCONT SIGHUP SIGKILL SIGQUIT SIGTSTP SIGUSR1 SIGWINCH pthread_sigmask",
    "time": "CLOCK_BOOTTIME CLOCK_MONOTONIC clock_gettime",
}
for name, hidden in HIDDEN.items():
    copy = types.ModuleType(name)
    for key, value in vars(importlib.import_module(name)).items():
        if key not in hidden.split():
            setattr(copy, key, value)
    sys.modules[name] = copy
for name in ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"):
    sys.modules[name] = None

def add_signal_handler(*arguments):
    raise NotImplementedError

asyncio.SelectorEventLoop.add_signal_handler = add_signal_handler
"""


def call(*arguments, **variables):
    return subprocess.run(
        [*AIOLEADER, *arguments],
        env=os.environ | variables,
        cwd=IMPORT_ROOT,
        capture_output=True,
        encoding="utf-8",
        timeout=180,
    )


@pytest.fixture
def on_windows(tmp_path, local):
    (tmp_path / "sitecustomize.py").write_text(HIDE_POSIX)
    return lambda *arguments: call(*arguments, PYTHONPATH=str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--help", 0, "Usage: aioleader"),
        ("run --help", 0, "--rejoin"),
        ("status", 0, "No Leases"),
        ("resign job", 1, "no Lease 'job'"),
        ("rbac job -n shop --service-account app", 0, "kind: Role"),
        ("doctor job", 0, "Ready for job"),
        ("doctor job --fast-failover", 1, "this system has no flock"),
        ("completion zsh", 0, "_AIOLEADER_COMPLETE"),
        ("run job -- true", 1, "error: 'aioleader run' needs POSIX"),
    ],
)
def test_on_windows_only_run_refuses(on_windows, arguments, status, words):
    result = on_windows(*arguments.split())
    assert words in result.stdout + result.stderr
    assert result.returncode == status


def test_on_windows_doctor_reaches_a_cluster(on_windows, kubeconfig):
    result = on_windows("doctor", "job", "--kubeconfig", kubeconfig)
    assert (result.returncode, result.stderr) == (0, "")


def test_on_windows_the_demo_prints_every_step(on_windows):
    result = on_windows("demo")
    assert (result.returncode, result.stderr) == (0, "")
    assert_whole_story(result.stdout, proof=False)


@pytest.mark.parametrize(
    ("command", "encoding"), [("status", "latin-1"), ("status", "ascii"), ("doctor", "latin-1")]
)
def test_a_holder_is_printed_whatever_the_outputs_encoding(
    cluster, namespace, kubeconfig, command, encoding
):
    cluster.create_lease(namespace, "job", spec("東京"))
    result = call(command, "job", "--kubeconfig", kubeconfig, PYTHONIOENCODING=encoding)
    assert (result.returncode, result.stderr) == (0, "")
    # click takes ASCII for a locale that was never set, and writes UTF-8.
    assert "東京" in result.stdout or json.dumps("東京").strip('"') in result.stdout
