"""A deployed service must name its backend, and a program that a person starts need not."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from aioleader import BackgroundThread, ConfigurationError, Election, leader
from aioleader.backends import _deployment
from aioleader.backends._choice import choose_backend
from aioleader.backends._deployment import Process, judge
from aioleader.shards import Shards
from tests.support.paths import IMPORT_ROOT

UNIT = "/system.slice/billing.service"
LOGIN = "/user.slice/user-1000.slice/session-3.scope"
MAIN_PROCESS = "container's main process"


def lineage(text, terminal=False):
    """Read processes such as "1/1 sh -c x > 7/1 python", oldest first, each as PID/SESSION."""
    processes = []
    for each in text.split(" > "):
        numbers, name, *arguments = each.split()
        processes.insert(0, Process(*map(int, numbers.split("/")), name, arguments, terminal))
    return processes


@pytest.mark.parametrize("terminal", [False, True], ids=["no terminal", "tty: true"])
@pytest.mark.parametrize(
    ("processes", "cgroup", "sign"),
    [
        ("1/1 python", "/", MAIN_PROCESS),
        ("1/1 sh -c python app.py > 7/1 python", "/", MAIN_PROCESS),
        ("1/1 bash --login entrypoint.sh > 7/1 python", "/", MAIN_PROCESS),
        ("1/1 busybox sh entrypoint.sh > 7/1 python", "/", MAIN_PROCESS),
        ("1/1 busybox init > 7/7 python", "/", MAIN_PROCESS),
        ("1/1 bash /bin/bash bash -c python > 7/1 python", "/", MAIN_PROCESS),
        ("1/1 bash -eo pipefail entrypoint.sh > 7/1 python", "/", MAIN_PROCESS),
        ("1/1 tini -- gunicorn > 7/1 gunicorn > 8/1 gunicorn", "/", MAIN_PROCESS),
        ("1/1 dumb-init python > 7/7 python", "/", MAIN_PROCESS),
        ("8/1 python", "/", MAIN_PROCESS),  # /proc hides the processes of other users.
        ("1/1 supervisord > 7/1 python", "/", "started by supervisord"),
        ("1/1 systemd > 90/90 containerd-shim > 99/99 python", "/", "started by containerd-shim"),
        ("1/1 systemd > 90/90 crond > 98/98 sh -c x > 99/98 python", LOGIN, "started by crond"),
        ("80/80 bash > 90/90 supervisord -n > 99/90 python", LOGIN, "started by supervisord"),
        ("1/1 systemd > 99/99 python", UNIT, "the systemd unit billing.service"),
        (
            "1/1 systemd > 90/90 systemd --user > 99/99 python",
            "/user@1.service/a.service",
            "unit a",
        ),
    ],
)
def test_these_are_deployed_services(processes, cgroup, sign, terminal):
    assert sign in judge(lineage(processes, terminal), cgroup, started_by_systemd=False)


@pytest.mark.parametrize(
    ("processes", "terminal", "cgroup"),
    [
        ("1/1 bash > 7/1 python", True, "/"),  # docker run -it IMAGE bash
        ("1/1 busybox sh > 7/1 python", True, "/"),
        ("1/1 bash /bin/bash bash > 7/1 python", True, "/"),  # Under Rosetta or QEMU.
        ("1/1 bash /bin/bash /bin/bash --init-file rc > 7/1 python", True, "/"),
        ("1/1 bash -o vi +H > 7/1 python", True, "/"),
        ("1/1 xonsh /usr/bin/xonsh > 7/1 python", True, "/"),
        ("1/1 docker-init -- sh > 7/1 sh > 8/1 make > 9/1 sh -c x > 10/1 python", True, "/"),
        ("1/1 jupyter > 7/7 bash --init-file rc -i > 8/7 python", True, "/"),
        ("30/30 sh -c x > 31/30 python", False, "/"),  # docker exec
        ("1/1 runsvdir > 5/5 runsv > 7/5 sshd > 8/8 sshd > 9/9 python", False, "/"),
        ("1/0 agent > 7/7 bash > 8/7 python", False, "/"),  # Process 1 leads no session.
        ("1/1 systemd > 90/90 konsole > 91/91 zsh -l > 92/91 python", True, "/konsole@1.service"),
        ("1/1 systemd > 90/90 pycharm > 91/90 python", False, "/app-pycharm-90.scope"),
        ("1/1 systemd > 91/80 python", False, LOGIN),  # With nohup, after the logout.
    ],
)
def test_these_were_started_by_a_person(processes, terminal, cgroup):
    assert judge(lineage(processes, terminal), cgroup, started_by_systemd=cgroup != "/") == ""


def test_a_shell_that_reads_a_script_from_a_pipe_is_no_person():
    assert judge(lineage("1/1 bash > 7/1 python"), "/", started_by_systemd=False)


def test_a_unit_that_hides_its_cgroup_is_known_by_its_variable_unless_it_has_a_terminal():
    processes = "1/1 systemd > 99/99 python"
    assert "INVOCATION_ID" in judge(lineage(processes), "/", started_by_systemd=True)
    assert judge(lineage(processes, terminal=True), "/", started_by_systemd=True) == ""


@pytest.fixture
def in_a_unit(monkeypatch, tmp_path):
    """Give this process the /proc of a systemd unit. Call the result to leave pytest behind."""
    for entry, stat in {
        "self": "99 (a) b) S 1 99 99 0 -1",
        "1": "1 (systemd) S 0 1 1 0 -1",
    }.items():
        (tmp_path / entry).mkdir()
        (tmp_path / entry / "stat").write_text(stat)
        (tmp_path / entry / "cmdline").write_bytes(b"program\0caf\xe9\0")
    (tmp_path / "self/cgroup").write_text(f"2:pids:/other.service\n1:name=systemd:{UNIT}\n0::/\n")
    monkeypatch.setattr(_deployment, "PROC", tmp_path)
    monkeypatch.setattr(_deployment, "_look_around", _deployment._look_around.__wrapped__)
    monkeypatch.setattr(os, "getsid", lambda pid: 99)

    def leave_pytest():  # Not in this fixture, as pytest sets a variable again for the test itself.
        monkeypatch.delattr(sys, "ps1", raising=False)
        for name in _deployment._NOT_DEPLOYED:
            monkeypatch.delenv(name, raising=False)

    return leave_pytest


async def test_every_way_to_start_is_refused_with_the_choices(in_a_unit, monkeypatch):
    in_a_unit()
    monkeypatch.setenv("CI", "true")  # As a Dockerfile leaves it behind.
    message = r"unit billing\.service.*AIOLEADER_BACKEND.*'kubernetes'.*'local'.*'standalone'"
    for block in (leader("work"), Election("work").running(), Shards("work", 2).running()):
        with pytest.raises(ConfigurationError, match=message):
            async with block:
                pytest.fail("entered")
    with pytest.raises(ConfigurationError, match=message):
        BackgroundThread(Election("work")).start()
    assert not os.access(os.environ["AIOLEADER_LOCAL_PATH"], os.F_OK)


def test_a_service_that_names_the_local_backend_gets_it(in_a_unit, monkeypatch):
    in_a_unit()
    assert not choose_backend("local").is_fallback
    monkeypatch.setenv("AIOLEADER_BACKEND", "local")
    assert not choose_backend(None).is_fallback


def test_tests_ci_jobs_desktops_editors_and_prompts_stay_local_in_a_unit(in_a_unit, monkeypatch):
    assert choose_backend(None).is_fallback
    in_a_unit()
    for name in ("GITHUB_ACTIONS", "XDG_CURRENT_DESKTOP", "PYCHARM_HOSTED", "VSCODE_CWD"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "set")
            assert choose_backend(None).is_fallback
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert choose_backend(None).is_fallback


def test_a_system_without_proc_stays_local(in_a_unit, monkeypatch, tmp_path):
    in_a_unit()
    monkeypatch.setattr(_deployment, "PROC", tmp_path / "absent")
    assert choose_backend(None).is_fallback


# As a container runtime starts its main process: as process 1, and the leader of session 1.
NAMESPACES = ["unshare", "--map-root-user", "--cgroup", "--pid", "--kill-child", "--mount-proc"]
ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
STATUS = f"{shlex.quote(sys.executable)} -m aioleader status"


def can_make_containers():
    probe = [*NAMESPACES, "setsid", "true"]
    return shutil.which("unshare") and not subprocess.run(probe, capture_output=True).returncode


# Many CI runners allow no namespaces, and a skip counts as a failure there. The tests above have
# the same cases, so this one is left out.
if can_make_containers():

    @pytest.mark.parametrize(
        ("main_process", "typed", "refused"),
        [
            (shlex.split(STATUS), "", True),
            (["sh", "-c", f"setsid --wait {STATUS}; true"], "", True),
            ([sys.executable, "-c", ON_A_TERMINAL, "sh", "-c", f"{STATUS}; true"], "", True),
            ([sys.executable, "-c", ON_A_TERMINAL, "sh"], f"{STATUS}; exit\n", False),
            (["sh", "-c", f"PYTEST_VERSION=9 {STATUS}; true"], "", False),
        ],
        ids=["main process", "new session", "script on a terminal", "shell", "pytest"],
    )
    def test_real_processes_in_a_container(main_process, typed, refused):
        kept = ("PATH", "HOME", "AIOLEADER_LOCAL_PATH", "LD_LIBRARY_PATH")
        run = subprocess.run(
            [*NAMESPACES, "setsid", *main_process],
            env={name: os.environ[name] for name in kept if name in os.environ},
            cwd=IMPORT_ROOT,
            input=typed,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert (MAIN_PROCESS if refused else "uses the local backend") in run.stdout
