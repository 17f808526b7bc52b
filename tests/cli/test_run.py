"""`aioleader run`, with real processes."""

import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from tests.cli.conftest import AIOLEADER
from tests.cli.processes import is_dead, pids
from tests.support.descendants import descendants
from tests.support.local_file import freeze_outside_a_transaction
from tests.support.paths import IMPORT_ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("local")

# A wide margin, since the guard has only a fifth of it between SIGKILL and the expiry.
SHORT = ["--lease-duration=10s", "--renew-deadline=4s", "--retry-period=300ms"]
LONG = ["--lease-duration=10m"]  # So whoever follows did so by a release.

# The shell notes SIGTERM and goes on. Its child ignores it.
STUBBORN = """
trap '' TERM; sleep 600 &
trap 'echo term' TERM; echo pids $$ $!
while :; do sleep 0.1; done
"""
POLITE = "echo pids $$; exec sleep 600"
# The first thing that a successor does is to look for its predecessor's processes.
SUCCESSOR = 'for pid in $(cat "$0"); do kill -0 $pid 2>/dev/null && echo overlap; done; echo next'

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process controls")


@pytest.fixture
def run(start):
    return lambda script, *flags: start("run", "job", *flags, "--", "sh", "-c", script)


@pytest.fixture
def successor(start, tmp_path):
    """`successor(pids)` starts a waiting candidate, and returns a check that it led only later."""

    def wait_behind(old, *flags):
        (tmp_path / "pids").write_text(" ".join(map(str, old)))
        process = start("run", "job", *flags, "--", "sh", "-c", SUCCESSOR, tmp_path / "pids")
        process.wait_for("waiting: ", 60)
        assert process.stdout == ""

        def check():
            assert process.wait(60) == 0
            assert process.stdout == "next\n"

        return check

    return wait_behind


def state(cli):
    return json.loads(cli("status", "job", "-o", "json").stdout)["state"]


def delete_local_lease():
    with closing(sqlite3.connect(os.environ["AIOLEADER_LOCAL_PATH"], timeout=30)) as file, file:
        file.execute("DELETE FROM leases")


def test_a_cut_off_command_that_ignores_sigterm_is_dead_before_its_successor_starts(
    run, successor, account, proxy
):
    kubeconfig, link = account("job"), proxy()
    first = run(STUBBORN, *SHORT, "--kubeconfig", kubeconfig(link.port))
    check = successor(pids(first, "pids"), "--kubeconfig", kubeconfig())
    link.black_hole()
    check()
    assert first.wait() == 75
    assert len(first.find("^term$")) == 1
    assert "outlived" not in first.stderr  # The successor may come a second after the expiry.


def test_the_command_gets_its_term_and_its_arguments_with_no_shell_between(start, cli):
    show = "import os, sys; print(*map(os.environ.get, sys.argv[1:3]), sys.argv[3:]); sys.exit(7)"
    words = ["$HOME; *", "--", "-n", ""]
    command = [sys.executable, "-c", show, "AIOLEADER_TOKEN", "AIOLEADER_IDENTITY", *words]
    tokens = []
    for _ in range(2):
        process = start("run", "job", *LONG, "-q", "--identity=me", "--", *command)
        assert process.wait() == 7
        token, rest = process.stdout.split(" ", 1)
        assert (rest, process.stderr, state(cli)) == (f"me {words}\n", "", "released")
        tokens.append(int(token))
    assert tokens[0] < tokens[1]


def test_the_command_inherits_standard_input_and_open_files_but_no_ignored_signal(tmp_path):
    script = "cat >&7; kill -PIPE $$"
    command = [*AIOLEADER, "run", "job", "--", "sh", "-c", script]
    wrapper = ["sh", "-c", 'exec "$@" 7>"$0"', tmp_path / "out", *command]
    result = subprocess.run(wrapper, input=b"text", cwd=IMPORT_ROOT, timeout=60)
    assert result.returncode == 128 + signal.SIGPIPE
    assert (tmp_path / "out").read_text() == "text"


def test_a_parent_that_leaks_over_a_thousand_descriptors_does_no_harm(spawn):
    leak = """if True:
        import os, resource, sys
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, most))
        for _ in range(1100):
            os.set_inheritable(os.dup(0), True)
        os.execv(sys.argv[1], sys.argv[1:])
    """
    command = [*AIOLEADER, "run", "job", "--", "echo", "ran"]
    process = spawn([sys.executable, "-c", leak, *command], cwd=IMPORT_ROOT)
    assert (process.wait(60), process.stdout.strip()) == (0, "ran")


def test_signals_are_passed_on_and_cleanup_finishes_under_the_lease(run, successor):
    script = """
    trap 'echo usr1' USR1; trap 'sleep 0.5; exit 3' TERM
    sleep 600 & echo pids $$ $!
    while :; do wait; done
    """
    first = run(script, *LONG, "--rejoin")
    shell, child = pids(first, "pids")
    check = successor([shell, child])
    first.signal(signal.SIGUSR1)
    first.wait_for("^usr1")
    assert not is_dead(child)
    first.signal(signal.SIGTERM)
    assert first.wait() == 3
    check()


def test_a_command_that_outlasts_the_grace_is_killed_before_the_release(run, successor):
    first = run(STUBBORN, *LONG, "--shutdown-grace=500ms")
    check = successor(pids(first, "pids"))
    first.signal(signal.SIGTERM)
    assert first.wait() == 128 + signal.SIGKILL
    assert "SIGKILL" in first.stderr
    check()


def test_a_resigned_holder_releases_only_once_its_command_is_dead(run, successor, cli):
    first = run(STUBBORN, *LONG, "--shutdown-grace=10m")
    group = pids(first, "pids")
    check = successor(group)
    assert "has not released" in cli("resign", "job", "--timeout=1s").stderr
    first.wait_for("^term$")
    assert (state(cli), any(map(is_dead, group))) == ("held", False)
    os.killpg(group[0], signal.SIGKILL)
    check()
    assert first.wait() == 75


def test_on_a_loss_sigterm_reaches_the_whole_group(run):
    # The command outlasts its child, so the child's signal is not the one that leftovers get.
    child = "trap 'echo child stops; exit' TERM; echo pids $$; while :; do sleep 0.1; done"
    process = run(f"trap : TERM; sh -c {shlex.quote(child)}", *LONG, "--retry-period=300ms")
    pids(process, "pids")
    delete_local_lease()
    assert process.wait(60) == 75
    assert process.find("^child stops$")


def test_sigkill_reaches_a_member_of_the_group_that_is_no_descendant(run):
    process = run(POLITE, *LONG, "--shutdown-grace=500ms")
    (group,) = pids(process, "pids")
    command = ["sh", "-c", "trap '' TERM; echo ready; exec cat"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, process_group=group) as member:
        member.stdout.readline()
        process.signal(signal.SIGTERM)
        assert member.wait(30) == -signal.SIGKILL
    assert process.wait() == 128 + signal.SIGTERM


def test_cleanup_may_outlast_the_lease_duration_while_renewals_succeed(run):
    script = "trap 'sleep 6.5; exit 3' TERM; echo pids $$; while :; do sleep 0.1; done"
    process = run(script, "--lease-duration=6s", "--renew-deadline=5s", "--retry-period=300ms")
    pids(process, "pids")
    process.signal(signal.SIGTERM)
    assert process.wait() == 3


@pytest.mark.parametrize("prefix", ["", pytest.param("setsid", marks=linux)])
def test_what_the_command_leaves_behind_is_dead_before_the_release(run, successor, prefix):
    script = f"trap '' TERM; trap 'exit 5' USR1; {prefix} sleep 600 & echo pids $!; wait"
    first = run(script, *LONG, "--shutdown-grace=500ms")
    check = successor(pids(first, "pids"))
    first.signal(signal.SIGUSR1)
    check()
    assert first.wait() == 5


def test_the_whole_group_dies_when_the_supervisors_job_is_killed(run):
    process = run(STUBBORN, *LONG)
    group = [*pids(process, "pids"), psutil.Process(process.pid).children()[0].pid]
    process.signal(signal.SIGKILL, group=True)
    wait_until(lambda: all(map(is_dead, group)))


def test_the_whole_group_dies_in_time_when_the_supervisor_is_frozen(run, successor):
    first = run(STUBBORN, *SHORT)
    check = successor(pids(first, "pids"))
    freeze_outside_a_transaction(first)
    check()
    first.wait_for("^term$")
    first.signal(signal.SIGCONT)
    assert first.wait() == 75
    assert "beside" not in first.stderr
    assert "is at:" not in first.stderr  # The heading of a stack, which `run` does not print.


def test_the_whole_group_dies_when_the_guard_is_killed(run):
    process = run(STUBBORN, "--lease-duration=5s", "--renew-deadline=4s")
    group = pids(process, "pids")
    (guard,) = psutil.Process(process.pid).children()
    guard.kill()
    assert process.wait() == 1
    assert all(map(is_dead, group))
    assert "guard" in process.stderr


def test_the_whole_group_dies_when_the_guard_is_killed_as_the_command_starts(run):
    process = run("sleep 600 & echo pids $!; kill -KILL $PPID", *SHORT)
    assert process.wait(60) == 1
    assert all(map(is_dead, pids(process, "pids")))


# One child stays in the command's group. One makes a group of its own, as `timeout` does, and one
# becomes a daemon.
SCATTERED = """
trap '' TERM IO
sleep 600 & member=$!
timeout 600 sleep 600 & job=$!
daemon=$(setsid sh -c 'sleep 600 >/dev/null & echo $!')
echo pids $$ $member $job $daemon
while :; do wait; done
"""


@linux
@pytest.mark.parametrize("with_supervisor", [False, True])
def test_every_descendant_dies_when_the_guard_is_killed(run, with_supervisor):
    process = run(SCATTERED, "--lease-duration=5s", "--renew-deadline=4s")
    started = pids(process, "pids")
    (guard,) = psutil.Process(process.pid).children()
    # The guard keeps two sockets for each of the three groups, and one to the supervisor.
    wait_until(lambda: len(guard.net_connections("unix")) >= 7)
    if with_supervisor:
        process.signal(signal.SIGSTOP)
    guard.kill()
    if with_supervisor:
        process.signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_dead, started)))


def test_the_command_is_stopped_at_a_loss_though_its_guard_was_frozen(run):
    process = run(STUBBORN, *LONG, "--retry-period=300ms", "--shutdown-grace=200ms")
    group = pids(process, "pids")
    (guard,) = psutil.Process(process.pid).children()
    guard.suspend()
    delete_local_lease()
    assert process.wait(60) == 75
    assert all(map(is_dead, group))


def test_rejoin_starts_the_command_afresh_after_a_loss(run):
    script = "echo term $AIOLEADER_TOKEN $$; exec sleep 600"
    process = run(script, "--rejoin", "--lease-duration=4s", "--renew-deadline=3s")
    token, pid = pids(process, "term")
    first = process.wait_for("^term ")
    delete_local_lease()
    later_token, _ = pids(process, "term", after=first.time)
    assert later_token > token
    assert is_dead(pid)
    process.signal(signal.SIGINT)
    assert process.wait() == 128 + signal.SIGINT


def test_a_signal_while_waiting_ends_the_wait_and_runs_nothing(run, cli):
    pids(run(POLITE, *LONG), "pids")
    waiting = {number: run("echo ran") for number in (signal.SIGTERM, signal.SIGINT)}
    for number, process in waiting.items():
        process.wait_for("waiting: ")
        process.signal(signal.SIGUSR1)
        process.signal(number)
        assert (process.wait(), process.stdout) == (128 + number, "")
    assert state(cli) == "held"


@pytest.mark.parametrize(
    ("program", "status"), [("no-such-program", 127), ("./none", 127), (__file__, 126), ("/", 126)]
)
def test_a_command_that_cannot_run_is_refused_before_campaigning(cli, program, status):
    result = cli("run", "job", "--", program)
    assert result.status == status
    assert result.stderr.startswith(f"error: cannot run {program!r}")
    assert not Path(os.environ["AIOLEADER_LOCAL_PATH"]).exists()


def test_a_command_that_fails_only_at_exec_releases_the_lease(start, cli, tmp_path):
    script = tmp_path / "script"
    script.write_text("no program")
    script.chmod(0o755)
    process = start("run", "job", "--rejoin", "--", script)
    assert process.wait() == 126
    assert state(cli) == "released"


def test_a_lasting_refusal_ends_the_wait_with_its_remedy(run, account):
    process = run("echo ran", "--lease-duration=2s", "--kubeconfig", account("other")())
    assert (process.wait(60), process.stdout) == (1, "")
    assert "aioleader rbac job" in process.lines[-1].text


# With no --mount-proc, /proc has the numbers of the outer namespace. Many CI runners allow no
# namespaces, and a skip counts as a failure there, so this test is then left out.
UNSHARE = ["unshare", "--map-root-user", "--pid", "--kill-child"]
if shutil.which("unshare") and not subprocess.run([*UNSHARE, "true"], stderr=PIPE).returncode:

    def test_a_daemon_is_killed_though_proc_belongs_to_an_outer_namespace(spawn):
        script = "(setsid sh -c 'sleep 600 >/dev/null & echo') | cat; exit 5"
        command = [*UNSHARE, *AIOLEADER, "run", "job", "--", "sh", "-c", script]
        assert spawn(command, cwd=IMPORT_ROOT).wait(30) == 5


def as_pid_1():
    """The prefix that makes a command PID 1, or where that is forbidden, a stand-in for it."""
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", *AIOLEADER]
    if subprocess.run([*unshare[:5], "true"], capture_output=True).returncode == 0:
        return unshare
    pretend = """if True:
        import ctypes, os, runpy
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
        getpid, first = os.getpid, os.getpid()
        os.getpid = lambda: 1 if getpid() == first else getpid()
        runpy.run_module("aioleader", run_name="__main__")
    """
    return ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", pretend]


@linux
def test_as_pid_1_run_reaps_orphans_and_obeys_sigterm(spawn, cli, kubeconfig, cluster, namespace):
    # The credential plugin leaves an orphan to PID 1, and the command leaves one to its guard.
    credential = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"token": cluster.admin_token},
    }
    script = 'sleep 601 >/dev/null 2>&1 & echo "$0"'
    plugin = {
        "apiVersion": credential["apiVersion"],
        "interactiveMode": "Never",
        "command": "sh",
        "args": ["-c", f"setsid {script}", json.dumps(credential)],
    }
    cluster.kubeconfig(kubeconfig, namespace=namespace, user={"exec": plugin})
    command = ["sh", "-c", "(sleep 601 &); echo ready; exec sleep 600"]
    arguments = ["run", "job", "--kubeconfig", kubeconfig, "--", *command]
    process = spawn([*as_pid_1(), *arguments], cwd=IMPORT_ROOT)
    process.wait_for("^ready", 60)
    (init,) = psutil.Process(process.pid).children()

    def orphans():
        return descendants(init, lambda each: "601" in each.cmdline())

    wait_until(lambda: len(orphans()) == 2)
    for orphan in orphans():
        orphan.kill()
        wait_until(lambda orphan=orphan: not psutil.pid_exists(orphan.pid))
    init.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert cluster.holder(namespace, "job") is None
