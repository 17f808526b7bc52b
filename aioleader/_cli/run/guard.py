"""The parent of the command that `aioleader run` runs, for one term.

    supervisor ---- socket ---- guard ---- the command's process group

The guard holds the times at which the command must stop and die. So the command ends on time if
the supervisor is frozen, and at once if it is killed. It runs as a script, on the standard library
alone, and its messages are lines of words:

    to the guard     token TOKEN
                     times DEADLINE KILL_AT    the first one starts the command
                     signal NUMBER             pass a signal on
                     stop NUMBER               the same, and SIGKILL after the grace
                     end                       the term is over: stop, unless that has begun
    from the guard   started PID
                     failed ERRNO              the command could not be started
                     lapsed                    the term ended before the command did
                     killed                    SIGKILL was needed
                     gone STATUS               nothing of the command is left
"""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import time
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

# Both processes read this clock. Like a term's, it counts the time spent suspended.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TTY = Path("/dev/tty")
LONGEST_NAP, SHORT_NAP = 0.2, 0.01

STOPPING = (signal.SIGTERM, signal.SIGINT)
# A terminal would send these to a whole group. The rest would kill children that expect none.
FOR_THE_GROUP = (*STOPPING, signal.SIGQUIT, signal.SIGWINCH)
PASSED_ON = (*FOR_THE_GROUP, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def now() -> float:
    return time.clock_gettime(_CLOCK)


def message(*words: object) -> bytes:
    return " ".join(map(str, words)).encode() + b"\n"


def catchable() -> list[signal.Signals]:
    """The signals to pass on. Under nohup, SIGHUP stays ignored, for the command too."""
    nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in PASSED_ON if not (nohup and number is signal.SIGHUP)]


def exit_status(wait_status: int) -> int:
    """The status as a shell reports it."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def signal_group(group: int, number: int) -> bool:
    """Signal a process group, and return whether it has any member."""
    try:
        os.killpg(group, number)
    except ProcessLookupError:
        return False
    except PermissionError:  # Its members run as another user, and are alive all the same.
        pass
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _kill_strays() -> bool:
    """Kill the orphans that left the command's group, and return whether there were any."""
    children: list[str] = []
    with suppress(OSError):
        children = Path("/proc/thread-self/children").read_text().split()
    found = False
    for pid in map(int, children):
        with suppress(ChildProcessError, PermissionError):
            ended, _ = os.waitpid(pid, os.WNOHANG)  # Raises if /proc is another namespace's.
            found = True
            if not ended:
                os.kill(pid, signal.SIGKILL)
    return found


class Terminal:
    """Lends the terminal to the command once it asks for it, as only one group can have it.

    Until then it stays with the supervisor's job, which may include a pager.
    """

    def __init__(self) -> None:
        self._job = os.getpgid(os.getppid())
        self._modes: list[Any] | None = None

    def lend(self, group: int) -> bool:
        with suppress(OSError, termios.error), _TTY.open("rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == self._job:
                self._modes = self._modes or termios.tcgetattr(terminal)
                os.tcsetpgrp(terminal.fileno(), group)
            return os.tcgetpgrp(terminal.fileno()) == group
        return False

    def take_back(self) -> None:
        """Also restore its modes, which a command that was killed could not."""
        with suppress(OSError, termios.error), _TTY.open("rb", buffering=0) as terminal:
            if self._modes and not signal_group(os.tcgetpgrp(terminal.fileno()), 0):
                termios.tcsetattr(terminal, termios.TCSANOW, self._modes)
                os.tcsetpgrp(terminal.fileno(), self._job)


class Guard:
    def __init__(self, line: socket.socket, grace: float, command: list[str]) -> None:
        self._line, self._grace, self._command = line, grace, command
        self._unread = b""
        self._terminal = Terminal()
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0  # The command's, and its group's.
        self._status: int | None = None
        self._deadline = self._kill_at = self._grace_ends = inf
        self._abandoned = self._terminated = self._killed = self._wants_terminal = False
        self._alarm = _wake_on_signals()

    def run(self) -> None:
        while self._deadline == inf and not self._abandoned:
            self._listen(LONGEST_NAP)
        if not self._abandoned and self._start():
            try:
                self._supervise()
            except BaseException:
                signal_group(self._pid, signal.SIGKILL)
                raise
            self._terminal.take_back()
            self._tell("gone", self._status)
        # A supervisor that wrote to a closed line would lose what it has yet to read.
        with suppress(ConnectionError):
            while self._line.recv(65536):
                pass

    def _start(self) -> bool:
        if now() >= self._deadline:
            self._tell("lapsed")
            self._tell("gone", 0)
            return False
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become ours, to reap and to wait for.
        try:
            prepare = partial(self._prepare_child, os.getpid())
            self._process = subprocess.Popen(
                self._command, process_group=0, close_fds=False, preexec_fn=prepare
            )
        except OSError as error:
            self._tell("failed", error.errno)
            return False
        self._pid = self._process.pid
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # We move the terminal from the background.
        return True

    def _prepare_child(self, guard: int) -> None:
        """Runs before the exec, so that no command acts while only its guard could stop it."""
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # For when the supervisor is killed with us.
        if os.getppid() != guard:
            os._exit(1)
        self._tell("started", os.getpid())

    def _supervise(self) -> None:
        while True:
            self._reap()
            if self._status is not None and not signal_group(self._pid, 0):
                if not _kill_strays():
                    return
            else:
                self._enforce()
            if self._wants_terminal and self._terminal.lend(self._pid):
                self._wants_terminal = False
                signal_group(self._pid, signal.SIGCONT)
            self._listen(self._nap())

    def _enforce(self) -> None:
        lapsed = now() >= min(self._deadline, self._kill_at)
        if lapsed and self._status is None and not self._terminated:
            self._tell("lapsed")
        if lapsed or self._status is not None:
            self._stop(signal.SIGTERM, once=True)
        if self._abandoned or now() >= min(self._kill_at, self._grace_ends):
            signal_group(self._pid, signal.SIGKILL)
            self._pass_on(signal.SIGKILL)  # The command itself may have left its group.
            if self._status is not None:  # A stray may be keeping a zombie in the group.
                _kill_strays()
            if not self._killed:
                self._killed = True
                self._tell("killed")

    def _nap(self) -> float:
        if self._status is not None or self._killed:
            return SHORT_NAP  # No signal tells of a group's end.
        times = (self._deadline, self._kill_at, self._grace_ends)
        due = min(times[1:] if self._terminated else times)
        return min(max(due - now(), 0), LONGEST_NAP)

    def _stop(self, number: int, *, once: bool = False) -> None:
        if not (once and self._terminated):
            self._terminated |= number == signal.SIGTERM
            self._grace_ends = min(self._grace_ends, now() + self._grace)
            signal_group(self._pid, number)
            signal_group(self._pid, signal.SIGCONT)  # A stopped process could not clean up.

    def _pass_on(self, number: int) -> None:
        if number in FOR_THE_GROUP:
            signal_group(self._pid, number)
        elif self._status is None:
            with suppress(PermissionError):
                os.kill(self._pid, number)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if os.WIFSTOPPED(status):
                    self._on_stopped(os.WSTOPSIG(status))
                elif pid == self._pid and self._process and self._status is None:
                    self._status = self._process.returncode = exit_status(status)

    def _on_stopped(self, number: int) -> None:
        if number in (signal.SIGTTIN, signal.SIGTTOU):
            self._wants_terminal = True
        elif number == signal.SIGTSTP:  # Ctrl-Z would leave the Lease held and the terminal stuck.
            signal_group(self._pid, signal.SIGCONT)

    def _listen(self, seconds: float) -> None:
        sources = [self._alarm] if self._abandoned else [self._alarm, self._line.fileno()]
        for source in select.select(sources, [], [], seconds)[0]:
            data = b""
            with suppress(ConnectionError):
                data = os.read(source, 65536)
            if source != self._alarm:
                self._abandoned = not data
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    self._obey(line.decode().split())

    def _obey(self, words: list[str]) -> None:
        match words:
            case ["token", token]:
                os.environ["AIOLEADER_TOKEN"] = token
            case ["times", deadline, kill_at]:
                self._kill_at = float(kill_at)
                self._deadline = float(deadline) if self._deadline > -inf else -inf
            case ["signal", number] if self._pid:
                self._pass_on(int(number))
            case ["stop", number] if self._pid:
                self._stop(int(number))
            case ["end"]:
                self._deadline = -inf
            case ["stop", number]:  # It came with the first times, so there is nothing to stop.
                self._tell("gone", 128 + int(number))
                self._abandoned = True

    def _tell(self, *words: object) -> None:
        with suppress(ConnectionError):
            self._line.sendall(message(*words))


def _wake_on_signals() -> int:
    """Survive the signals that a service manager sends to every process, and return a descriptor
    that a child's end makes readable. Ignoring them would make the command ignore them too."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (*catchable(), signal.SIGTSTP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return reader


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as supervisor:
        supervisor.set_inheritable(False)
        Guard(supervisor, float(sys.argv[2]), sys.argv[3:]).run()
