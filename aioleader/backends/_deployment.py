"""Whether this process is a deployed service, or a program that a person is trying out.

The local backend is a good default for the second. For the first it is a dangerous one: services
are deployed as replicas, each with a disk of its own, so each would lead, and nobody reads their
warnings. No single fact tells the two apart. Compose gives a service a terminal with `tty: true`,
dumb-init and cron move their children out of the container's session, and a desktop's terminal
may itself be a systemd unit. So this module looks at who started the process, nearest ancestor
first. It reads that from Linux's /proc, and finds no ancestors on other systems.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import dropwhile, pairwise
from pathlib import Path, PurePosixPath

import attrs

from aioleader._environment import variable

PROC = Path("/proc")

# One of these is set in a test run, in a CI job, in a person's desktop session, or by an editor,
# which may run a program as a container's main process. A bare CI is not among them, since
# Dockerfiles set it to quieten build tools, and it then stays in the image. Nor is DISPLAY, which
# services with a headless browser have.
_NOT_DEPLOYED = (
    *("PYTEST_VERSION", "PYTEST_CURRENT_TEST"),
    *("GITHUB_ACTIONS", "GITLAB_CI", "CIRCLECI", "BUILDKITE", "TF_BUILD", "JENKINS_NODE_COOKIE"),
    *("TEAMCITY_VERSION", "BITBUCKET_STEP_UUID", "TRAVIS"),
    *("XDG_CURRENT_DESKTOP", "WSL_DISTRO_NAME", "PYCHARM_HOSTED", "VSCODE_CWD"),
)

_SHELLS = {
    *("sh", "ash", "bash", "dash", "zsh", "fish", "ksh", "mksh", "csh", "tcsh", "busybox"),
    *("nu", "pwsh", "xonsh", "elvish"),
}
_FLAGS_WITH_A_VALUE = {"--rcfile", "--init-file", "--init-command", "-o", "+o", "-O", "+O"}
_LOGIN_SERVERS = {"sshd", "sshd-session", "dropbear"}

# The last two are the parents of a container that shares the machine's process ids.
_SERVICE_MANAGERS = {
    *("cron", "crond", "anacron", "atd", "supervisord", "runsv", "s6-supervise"),
    *("containerd-shim", "conmon"),
}


@attrs.frozen
class Process:
    pid: int
    session: int
    name: str
    arguments: Sequence[str] = ()
    """The command line, without the program's name."""
    has_terminal: bool = False

    @property
    def is_interactive_shell(self) -> bool:
        """Whether this is a shell on a terminal that was given no script and no `-c` command."""
        # The shell's own name comes first in `busybox sh`, and under an emulator. An amd64 image
        # on a Mac shows `rosetta /bin/bash bash`.
        words = dropwhile(lambda word: PurePosixPath(word).name in _SHELLS, self.arguments)
        only_flags = all(
            word.startswith(("-", "+")) or before in _FLAGS_WITH_A_VALUE
            for before, word in pairwise(["", *words])
        )
        return self.name in _SHELLS and self.has_terminal and only_flags


def sign_of_deployment() -> str:
    """Say what shows that this process is a deployed service. Empty if nothing does."""
    at_a_prompt = hasattr(sys, "ps1")  # A REPL: Python's own, IPython or a notebook.
    if at_a_prompt or any(map(variable, _NOT_DEPLOYED)):
        return ""
    return judge(*_look_around(), started_by_systemd=bool(variable("INVOCATION_ID")))


def judge(lineage: Sequence[Process], cgroup: str, *, started_by_systemd: bool) -> str:
    """Say what shows that this process is a deployed service, or return "" if nothing does.
    `lineage` is this process and then its ancestors. `cgroup` is its path in systemd's tree."""
    if not lineage:
        return ""
    own, oldest = lineage[0], lineage[-1]
    for process in lineage[1:]:
        if process.is_interactive_shell or process.name in _LOGIN_SERVERS:
            return ""
        if process.name in _SERVICE_MANAGERS:
            return f"this process was started by {process.name}"

    # A container's main process is process 1 and leads session 1. What `docker exec` starts has
    # a session of its own, and no parent in the container. The init of a machine without systemd
    # leads session 1 too, and what it starts with no login in between is a service as well.
    under_process_1 = oldest.pid == oldest.session == 1 and oldest.name != "systemd"
    if own.pid == 1 or own.session == 1 or under_process_1:
        return "this process is a container's main process or was started by process 1"

    # systemd puts services into units of their own, and logins and desktop programs into scopes.
    unit = PurePosixPath(cgroup).name
    if unit.endswith(".service"):
        return f"this process belongs to the systemd unit {unit}"
    # A systemd unit can hide its cgroup. INVOCATION_ID is weaker evidence, since terminals inherit
    # it.
    if started_by_systemd and not unit.endswith(".scope") and not own.has_terminal:
        return "INVOCATION_ID shows that systemd started this process"
    return ""


@cache  # Uncached, a program could count as deployed once the shell that started it exits.
def _look_around() -> tuple[list[Process], str]:
    lineage: list[Process] = []
    entry, cgroup = "self", ""
    with suppress(OSError, ValueError):  # An ancestor may have just ended, or be hidden from us.
        while entry != "0":
            process, entry = _read_process(PROC / entry)
            lineage.append(process)
    if lineage:  # /proc may be that of an outer namespace, in which we have other numbers.
        lineage[0] = attrs.evolve(lineage[0], pid=os.getpid(), session=os.getsid(0))
    with suppress(OSError, ValueError):
        rows = (line.split(":", 2) for line in _read(PROC / "self/cgroup").splitlines())
        paths = {controllers: path for _, controllers, path in rows}
        cgroup = paths.get("name=systemd") or paths.get("", "")  # Version 1, or else version 2.
    return lineage, cgroup


def _read_process(directory: Path) -> tuple[Process, str]:
    """Return a process and its parent's id. The format is in proc_pid_stat(5)."""
    pid, _, rest = _read(directory / "stat").partition(" (")
    name, _, rest = rest.rpartition(") ")
    _state, parent, _group, session, terminal, *_ = rest.split()
    arguments = _read(directory / "cmdline").split("\0")[1:-1]
    return Process(int(pid), int(session), name, arguments, terminal != "0"), parent


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes())
