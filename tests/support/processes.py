"""Child processes whose output can be awaited, and which never outlive their parent."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time

import attrs

# Sits in the child's process group and kills it when its standard input ends, which happens
# however the parent dies. It also keeps the group's id from being reused before we kill it.
_GUARD = "trap '' HUP INT QUIT TERM USR1 USR2; read _; kill -s KILL 0"


@attrs.frozen
class Line:
    """A line of output. `time` is `time.monotonic()` when it was read."""

    time: float
    stream: str
    text: str


class Process:
    """A command that starts at once, in its own process group. Closing it kills the group.

    `env` is laid over the current environment; a value of None removes the variable.
    """

    def __init__(self, command, *, env=None, cwd=None):
        self.command = [str(part) for part in command]
        self._lines = []
        self._open_streams = 2
        self._changed = threading.Condition()
        self._closed = False
        self._child = subprocess.Popen(
            self.command,
            env=_environment(env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
        )
        self.pid = self._child.pid
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self.pid,
        )
        for stream in ("stdout", "stderr"):
            threading.Thread(target=self._collect, args=[stream], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.close()
        if error is not None:
            error.add_note(self.describe())

    @property
    def returncode(self):
        """The exit status, or None while the process runs."""
        return self._child.poll()

    @property
    def lines(self):
        """Every `Line` so far, from both streams."""
        with self._changed:
            return list(self._lines)

    @property
    def stdout(self):
        return "".join(f"{line.text}\n" for line in self.lines if line.stream == "stdout")

    @property
    def stderr(self):
        return "".join(f"{line.text}\n" for line in self.lines if line.stream == "stderr")

    def find(self, pattern, *, after=0.0):
        """Return the lines so far that match `pattern` and were read later than `after`."""
        return [line for line in self.lines if line.time > after and re.search(pattern, line.text)]

    def wait_for(self, pattern, timeout=30, *, after=0.0):
        """Return the first line that `find` gives. Fail at once if the output ends without one."""
        with self._changed:
            self._changed.wait_for(
                lambda: not self._open_streams or self.find(pattern, after=after), timeout
            )
        if found := self.find(pattern, after=after):
            return found[0]
        raise AssertionError(f"No line matched {pattern!r} within {timeout} s.\n{self.describe()}")

    def signal(self, number, *, group=False):
        """Signal the process, or its whole group as a terminal does."""
        if not group:
            self._child.send_signal(number)
        elif not self._closed:
            os.killpg(self.pid, number)

    def wait(self, timeout=30):
        """Return the exit status, once the process has ended and its output is read."""
        try:
            status = self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running after {timeout} s.\n{self.describe()}") from None
        self._drain()
        return status

    def close(self):
        """Kill the process group and reap the process."""
        if self._closed:
            return
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL, group=True)
        self._closed = True
        self._child.kill()  # It may have left the group.
        self._child.wait()
        self._guard.communicate()
        self._drain()

    def describe(self, last=60):
        """Return the command, its state and the end of its output, for a failure report."""
        state = "running" if self.returncode is None else f"status {self.returncode}"
        lines = (f"  {line.time:.3f} {line.stream} | {line.text}" for line in self.lines[-last:])
        return "\n".join([f"{' '.join(self.command)} (pid {self.pid}, {state})", *lines])

    def _collect(self, stream):
        with getattr(self._child, stream) as pipe:
            for raw in pipe:
                text = raw.decode(errors="replace").removesuffix("\n")
                with self._changed:
                    self._lines.append(Line(time.monotonic(), stream, text))
                    self._changed.notify_all()
        with self._changed:
            self._open_streams -= 1
            self._changed.notify_all()

    def _drain(self):
        # Bounded, because a descendant that lives on holds the pipes open.
        with self._changed:
            self._changed.wait_for(lambda: not self._open_streams, timeout=2)


def _environment(changes):
    merged = {**os.environ, "PYTHONUNBUFFERED": "1", **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}
