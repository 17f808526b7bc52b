"""The parent of the command that `aioleader run` runs, for one term.

    supervisor ---- socket ---- guard ---- the command's process group

The supervisor renews the Lease, but it can be frozen or killed, and the command must then stop
before another replica starts. So after each renewal it sends the guard two times: the deadline,
at which the command gets SIGTERM, and a later one, at which it gets SIGKILL. If no newer times
come, the guard acts on those that it has. If the socket closes, it kills the command at once. If
the guard itself is killed, the kernel does that; see `DeadMansSwitch`.

It runs as a script, on the standard library alone, and its messages are lines of words:

    to the guard     token TOKEN
                     times DEADLINE KILL_AT    the first one starts the command
                     signal NUMBER             pass a signal on
                     stop NUMBER               the same, and SIGKILL after the grace
                     end                       the term is over: stop, unless that has begun
    from the guard   started PID
                     failed ERRNO              the command could not be started
                     term_ended                the term ended before the command did
                     killed                    SIGKILL was needed
                     gone STATUS               nothing of the command is left
"""

import ctypes
import fcntl
import os
import re
import selectors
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

# The guard and the supervisor both read this clock. It keeps running while the machine is
# suspended, as the Lease goes on expiring for the other replicas.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TTY = Path("/dev/tty")
# A wait's timeout does not run while the machine is suspended, so check the clock this often.
LONGEST_WAIT = 0.2
SHORT_WAIT = 0.01
MOST_GROUPS = 256
"""How many process groups get a `DeadMansSwitch`. Each switch takes two file descriptors, and the
guard may be limited to 1,024."""

STOPPING = (signal.SIGTERM, signal.SIGINT)
# These go to the whole group, as they would from a terminal. The rest of `PASSED_ON` go to the
# command alone: SIGHUP may make it reload, but would kill a child of it that has no handler.
FOR_THE_GROUP = (*STOPPING, signal.SIGQUIT, signal.SIGWINCH)
PASSED_ON = (*FOR_THE_GROUP, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def now() -> float:
    return time.clock_gettime(_CLOCK)


def message(*words: object) -> bytes:
    return " ".join(map(str, words)).encode() + b"\n"


def signals_to_catch() -> list[signal.Signals]:
    """The signals that `aioleader run` catches and passes on to its command. Under nohup, SIGHUP is
    left out, so that it stays ignored, in the command too."""
    nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in PASSED_ON if not (nohup and number is signal.SIGHUP)]


def exit_status(wait_status: int) -> int:
    """The exit status as a shell reports it: 128 plus the signal's number after a signal."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def signal_group(group: int, number: int) -> bool:
    """Signal a process group, and return whether it has any process in it."""
    try:
        os.killpg(group, number)
    except ProcessLookupError:
        return False
    except PermissionError:  # The group has members, but they run as another user.
        pass
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _descendants() -> list[int]:
    """The ids of this process's descendants, parents first. Only Linux can list them.

    That includes daemons, as they become our children when their parents exit.
    """
    found = _children("self")
    for pid in found:  # The loop also visits the ids that it appends.
        found += _children(pid)
    # The numbers in a /proc that was mounted for an outer PID namespace mean other processes
    # here, and those must not be killed. So each is replaced by its id in our own namespace.
    if (depth := len(_ids("self"))) > 1:
        return [own for pid in found for own in _ids(pid)[depth - 1 : depth]]
    return found


def _ids(pid: int | str) -> list[int]:
    """A process's id in each of its PID namespaces, from that of /proc to the innermost."""
    with suppress(OSError):
        if row := re.search(rb"\nNSpid:(.*)", Path(f"/proc/{pid}/status").read_bytes()):
            return list(map(int, row[1].split()))
    return []


def _children(pid: int | str) -> list[int]:
    found: list[int] = []
    with suppress(OSError):  # A process or thread may end at any moment.
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_bytes().split())
    return found


def _kill_descendants() -> None:
    for pid in _descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


class DeadMansSwitch:
    """Makes Linux kill a process group when the guard dies, even if the supervisor dies with it.

    `pkill -9 python` kills both. The command's children would then run beside the next leader.

    With O_ASYNC, a socket can send any signal to a group when its peer closes. Only the guard has
    the two ends of this pair. When it dies, the kernel closes one, and the other sends SIGKILL.
    """

    def __init__(self) -> None:
        self._ends = socket.socketpair()

    def aim_at(self, group: int) -> None:
        if sys.platform == "linux":
            for end in self._ends:
                with suppress(OSError):  # The group may have ended.
                    fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                    fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def fire(self) -> None:
        for end in self._ends:
            end.close()


class Switches:
    """A `DeadMansSwitch` for each process group of the command's descendants.

    Programs leave the command's group more often than one expects: `timeout` does, a shell with
    job control does, and so does every daemon. No signal reports that, so the guard polls.
    """

    def __init__(self) -> None:
        self.by_group: dict[int, DeadMansSwitch] = {}
        self._next_scan = -inf

    def update(self) -> None:
        began = now()
        if began < self._next_scan:
            return
        cpu = time.process_time()
        for ended in [group for group in self.by_group if not signal_group(group, 0)]:
            self.by_group.pop(ended).fire()
        descendants = _descendants()
        for pid in descendants:
            with suppress(OSError):
                group = os.getpgid(pid)
                # A descendant may have joined a group of unrelated processes, which we must not
                # kill. It can do that only within our own session.
                is_ours = group in descendants or os.getsid(pid) != os.getsid(0)
                if group not in self.by_group and len(self.by_group) < MOST_GROUPS and is_ours:
                    self.by_group[group] = DeadMansSwitch()
                    self.by_group[group].aim_at(group)
        # Wait 100 times as long as this scan took, so that scans use about 1% of a core.
        self._next_scan = began + 100 * (time.process_time() - cpu)


class Terminal:
    """Lends the terminal to the command once it asks for it, as only one group can have it.

    Until then it stays with the supervisor's group, where a pager that our output is piped to
    may need it.
    """

    def __init__(self) -> None:
        self._supervisor_group = os.getpgid(os.getppid())
        self._modes: list[Any] | None = None

    def lend(self, group: int) -> bool:
        """Make `group` the terminal's foreground process group, and return whether it now is. That
        fails while `aioleader run` is itself a background job."""
        with suppress(OSError, termios.error), _TTY.open("rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == self._supervisor_group:
                self._modes = self._modes or termios.tcgetattr(terminal)
                os.tcsetpgrp(terminal.fileno(), group)
            return os.tcgetpgrp(terminal.fileno()) == group
        return False

    def take_back(self) -> None:
        """Give the terminal back to the supervisor's process group, and restore its modes, such as
        echo, which a killed command may have left changed."""
        with suppress(OSError, termios.error), _TTY.open("rb", buffering=0) as terminal:
            if self._modes and not signal_group(os.tcgetpgrp(terminal.fileno()), 0):
                termios.tcsetattr(terminal, termios.TCSANOW, self._modes)
                os.tcsetpgrp(terminal.fileno(), self._supervisor_group)


class LockFile:
    """The file that the supervisor locks for fast failover; see `backends/_local/lock.py`.

    A follower takes a free lock as proof that the holder is dead. The guard shares the lock, so it
    is not free before the guard has ended. If the guard is killed too, the command's children may
    live on. So the file names their process group, and followers wait for that group to end.
    """

    def __init__(self, descriptor: int, path: Path, pid_namespace: str) -> None:
        self._descriptor, self._path, self._pid_namespace = descriptor, path, pid_namespace
        os.set_inheritable(descriptor, False)

    def name_group(self, group: int) -> None:
        try:
            os.pwrite(self._descriptor, message(group, self._pid_namespace), 0)
        except OSError:
            # Followers would not know to wait for the group. Without the file they get no proof of
            # death, and wait for the Lease to expire.
            self._path.unlink(missing_ok=True)

    def clear(self) -> None:
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)


class Guard:
    def __init__(
        self, supervisor: socket.socket, grace: float, lock: LockFile | None, command: list[str]
    ) -> None:
        self._socket, self._grace, self._lock, self._command = supervisor, grace, lock, command
        self._partial_message = b""
        self._wakeup = _wake_on_signals()
        # Set when the supervisor, the parent process that renews the Lease, has closed the socket.
        # Nobody renews the Lease from then on, so the command must be killed.
        self._supervisor_gone = False

        # Kept so that its `returncode` can be set: `Popen` would otherwise try to reap it again.
        self._process: subprocess.Popen[bytes] | None = None
        self._pid = 0  # The id of the command and of its process group. 0 until it has started.
        self._status: int | None = None  # The command's exit status. Its children may outlive it.

        # When to send the command SIGTERM. It is `inf` until the supervisor first sends a time, and
        # `-inf` once the term is over.
        self._deadline = inf
        # SIGKILL is due at the earlier of these two. Each renewal moves the first, which lies just
        # before the Lease expires. The second is fixed when the command is first asked to stop.
        self._kill_at = self._grace_ends = inf
        # Unless the user sends more, the command gets one SIGTERM: another could cut cleanup short.
        self._sent_sigterm = False
        self._sent_sigkill = False
        self._switches = Switches()

        self._terminal = Terminal()
        self._wants_terminal = False  # The kernel has stopped the command for using the terminal.

    def run(self) -> None:
        while self._deadline == inf and not self._supervisor_gone:
            self._wait_for_input(LONGEST_WAIT)
        if not self._supervisor_gone and self._start():
            try:
                self._wait_until_all_ended()
            except BaseException:
                signal_group(self._pid, signal.SIGKILL)
                raise
            if self._lock:
                self._lock.clear()
            self._terminal.take_back()
            self._send("gone", self._status)
        # Let the supervisor close first. If it wrote to a socket that we had closed, the error
        # would discard our last messages before it had read them.
        with suppress(ConnectionError):
            while self._socket.recv(65536):
                pass

    def _start(self) -> bool:
        if now() >= self._deadline:
            self._send("term_ended")
            self._send("gone", 0)
            return False
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # The command's orphans become our children.
        switch = DeadMansSwitch()
        try:
            prepare = partial(self._prepare_child, os.getpid(), switch)
            self._process = subprocess.Popen(
                self._command, process_group=0, close_fds=False, preexec_fn=prepare
            )
        except OSError as error:
            self._send("failed", error.errno)
            return False
        self._pid = self._process.pid
        self._switches.by_group[self._pid] = switch
        # This process runs in the background, so SIGTTOU would stop it when it hands the terminal
        # to the command. Ignore it only after the fork, so that the command does not inherit that.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        return True

    def _prepare_child(self, guard: int, switch: DeadMansSwitch) -> None:
        """Runs in the child, between fork and exec. It lets the kernel and the supervisor kill the
        command from its first instruction on, even if this child's parent, the guard, dies."""
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Die with the guard.
        if os.getppid() != guard:  # The guard died before the line above took effect.
            os._exit(1)
        switch.aim_at(os.getpid())
        # This child shares the lock until its exec, so followers cannot find the lock free before
        # the file names the command's process group.
        if self._lock:
            self._lock.name_group(os.getpid())
        self._send("started", os.getpid())

    def _wait_until_all_ended(self) -> None:
        while True:
            has_children = self._reap()
            if self._status is not None and not signal_group(self._pid, 0):
                if not has_children:
                    return
                _kill_descendants()  # The remaining children have left the command's group.
            else:
                self._send_due_signals()
            self._switches.update()
            if self._wants_terminal and self._terminal.lend(self._pid):
                self._wants_terminal = False
                signal_group(self._pid, signal.SIGCONT)
            self._wait_for_input(self._time_to_wait())

    def _send_due_signals(self) -> None:
        term_ended = now() >= min(self._deadline, self._kill_at)
        if term_ended and self._status is None and not self._sent_sigterm:
            self._send("term_ended")
        # If the command has exited, this stops the children that it left in its group.
        if term_ended or self._status is not None:
            self._stop(signal.SIGTERM, once=True)
        if self._supervisor_gone or now() >= min(self._kill_at, self._grace_ends):
            signal_group(self._pid, signal.SIGKILL)
            self._pass_on(signal.SIGKILL)  # The command itself may have left its group.
            _kill_descendants()
            if not self._sent_sigkill:
                self._sent_sigkill = True
                self._send("killed")

    def _time_to_wait(self) -> float:
        if self._status is not None or self._sent_sigkill:
            return SHORT_WAIT  # No signal says that a group has become empty, so poll.
        times = (self._deadline, self._kill_at, self._grace_ends)
        due = min(times[1:] if self._sent_sigterm else times)
        return min(max(due - now(), 0), LONGEST_WAIT)

    def _stop(self, number: int, *, once: bool = False) -> None:
        """Send the command's process group a signal, and start the grace period before SIGKILL.
        With `once`, do nothing if SIGTERM was already sent."""
        if not (once and self._sent_sigterm):
            self._sent_sigterm |= number == signal.SIGTERM
            self._grace_ends = min(self._grace_ends, now() + self._grace)
            signal_group(self._pid, number)
            signal_group(self._pid, signal.SIGCONT)  # A stopped process could not clean up.

    def _pass_on(self, number: int) -> None:
        if number in FOR_THE_GROUP:
            signal_group(self._pid, number)
        elif self._status is None:
            with suppress(PermissionError):
                os.kill(self._pid, number)

    def _reap(self) -> bool:
        """Collect the children that have exited or stopped, and return whether any is left."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if os.WIFSTOPPED(status):
                    self._on_stopped(os.WSTOPSIG(status))
                elif pid == self._pid and self._process and self._status is None:
                    self._status = self._process.returncode = exit_status(status)
            return True
        return False

    def _on_stopped(self, number: int) -> None:
        if number in (signal.SIGTTIN, signal.SIGTTOU):
            self._wants_terminal = True
        elif number == signal.SIGTSTP:
            # Undo Ctrl-Z. A suspended command would keep the Lease, and the terminal too.
            signal_group(self._pid, signal.SIGCONT)

    def _wait_for_input(self, seconds: float) -> None:
        sources = [self._wakeup] if self._supervisor_gone else [self._wakeup, self._socket.fileno()]
        # Not `select.select`, which fails on a descriptor above 1023: we may inherit that many.
        with selectors.DefaultSelector() as selector:
            for source in sources:
                selector.register(source, selectors.EVENT_READ)
            ready = [key.fd for key, _ in selector.select(seconds)]
        for source in ready:
            data = b""
            with suppress(ConnectionError):
                data = os.read(source, 65536)
            if source != self._wakeup:
                self._supervisor_gone = not data
                *lines, self._partial_message = (self._partial_message + data).split(b"\n")
                for line in lines:
                    self._handle(line.decode().split())

    def _handle(self, words: list[str]) -> None:
        match words:
            case ["token", token]:
                os.environ["AIOLEADER_TOKEN"] = token
            case ["times", deadline, kill_at]:
                self._kill_at = float(kill_at)
                if self._deadline > -inf:  # After an "end" message, the term stays over.
                    self._deadline = float(deadline)
            case ["signal", number] if self._pid:
                self._pass_on(int(number))
            case ["stop", number] if self._pid:
                self._stop(int(number))
            case ["end"]:
                self._deadline = -inf
            case ["stop", number]:
                # The command has not started, and now never will. Report it as ended by the signal.
                self._send("gone", 128 + int(number))
                self._supervisor_gone = True

    def _send(self, *words: object) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(message(*words))


def _wake_on_signals() -> int:
    """Catch signals and do nothing, and return a descriptor that each makes readable.

    SIGCHLD must wake this process from its `select`. The others must not kill it when a service
    manager sends them to every process. They are caught, not ignored, since the command that we
    start would inherit `SIG_IGN`.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (*signals_to_catch(), signal.SIGTSTP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return reader


if __name__ == "__main__":
    channel, grace, descriptor, path, pid_namespace, *command = sys.argv[1:]
    lock = LockFile(int(descriptor), Path(path), pid_namespace) if descriptor else None
    with socket.socket(fileno=int(channel)) as supervisor:
        supervisor.set_inheritable(False)
        Guard(supervisor, float(grace), lock, command).run()
