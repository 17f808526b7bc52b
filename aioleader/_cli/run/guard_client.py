"""Starts and talks to a guard: the helper process that runs and kills the command in one term."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import attrs
import click

from aioleader._aio import wait_uncancellable
from aioleader._cli.run import guard
from aioleader._core.timing import Timing
from aioleader._environment import child_environment
from aioleader._log import log
from aioleader._runtime.terms.state import TermState
from aioleader.backends._local.lock import ProcessLock, pid_namespace

KILL_LEAD = 0.2
"""How long before the Lease expires the command gets SIGKILL, as a share of the time between the
renew deadline and that expiry."""


class CannotStart(click.ClickException):
    """The command cannot be run. As in a shell, the status is 127 if it is missing, or else 126."""

    def __init__(self, program: str, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError)
        remedy = "check its name, its #! line and PATH" if missing else "check its mode and #! line"
        super().__init__(f"cannot run {program!r} ({error.strerror}): {remedy}")
        self.exit_code = 127 if missing else 126  # type: ignore[misc]


@attrs.frozen
class Outcome:
    status: int
    cut_short: bool
    """Whether the term ended before the command did."""


@asynccontextmanager
async def start_guard(
    command: Sequence[str], identity: str, timing: Timing, lock: ProcessLock | None
) -> AsyncIterator["GuardClient"]:
    """Start a guard, the helper process that will run and kill the command. Call this before the
    term begins, so that the guard's start-up does not delay a takeover."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with closing(writer):
        with theirs, _lock_arguments(lock) as lock_arguments:
            theirs.set_inheritable(True)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", guard.__file__),
                *(str(theirs.fileno()), str(timing.shutdown_grace), *lock_arguments, *command),
                env={**child_environment(), "AIOLEADER_IDENTITY": identity},
                close_fds=False,  # The command inherits our files, such as a listening socket.
                process_group=0,  # A signal that kills or stops our group must miss the guard.
            )
        try:
            yield GuardClient(command[0], process, reader, writer)
        finally:
            writer.close()
            await wait_uncancellable(asyncio.ensure_future(process.wait()))


@contextmanager
def _lock_arguments(lock: ProcessLock | None) -> Iterator[tuple[str, str, str]]:
    """Yield the command-line arguments that tell a child process about fast failover's file lock.
    A process that is started inside the `with` block inherits the lock's descriptor."""
    if lock is None:
        yield "", "", ""
        return
    os.set_inheritable(lock.descriptor, True)
    try:
        yield str(lock.descriptor), str(lock.path), pid_namespace() or "unknown"
    finally:
        os.set_inheritable(lock.descriptor, False)


@attrs.define
class GuardClient:
    """Talks to the helper process that runs the command. `guard.py` lists the messages."""

    _program: str
    _guard: asyncio.subprocess.Process
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter
    _term: TermState | None = None
    """The term, while `run` is in progress."""
    _group: int | None = None
    """The command's process group, which we must kill ourselves if the helper process dies."""

    @property
    def running(self) -> bool:
        return self._term is not None

    @property
    def has_processes(self) -> bool:
        return self._group is not None and guard.signal_group(self._group, 0)

    async def run(self, term: TermState) -> Outcome:
        """Run the command, and return once all its processes have ended.

        Cancelling this call makes the guard process stop the command, but does not end the wait,
        because the Lease must not be released while the command runs.
        """
        self._term = term
        self._send("token", term.token)
        self.send_times()
        reading = asyncio.ensure_future(self._read_outcome(term))
        try:
            while not reading.done():
                try:
                    await asyncio.wait([reading])
                except asyncio.CancelledError:
                    self._send("end")
                    self._wake_guard()
            return reading.result()
        finally:
            self._term = None

    def send_times(self) -> None:
        """Tell the guard process when to send the command SIGTERM and SIGKILL if renewals stop."""
        if term := self._term:
            # Convert from the term's clock to the guard's. The guard's is read first, so that a
            # pause between the two readings makes the signals early, which is safe, never late.
            offset = guard.now() - term.clock.now()
            self._send(
                "times", term.lease.deadline + offset, term.lease.before_expiry(KILL_LEAD) + offset
            )

    def send_signal(self, number: int) -> None:
        self._send("stop" if number in guard.STOPPING else "signal", int(number))

    def _wake_guard(self) -> None:
        """Resume the helper process that kills the command, in case SIGSTOP has suspended it."""
        if self._guard.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._guard.pid, signal.SIGCONT)

    def _send(self, *words: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(guard.message(*words))

    async def _read_outcome(self, term: TermState) -> Outcome:
        cut_short = False
        with suppress(ConnectionError):
            async for line in self._reader:
                match line.decode().split():
                    case ["started", pid]:
                        self._group = int(pid)
                    case ["failed", code]:
                        raise CannotStart(self._program, OSError(int(code), os.strerror(int(code))))
                    case ["term_ended"]:
                        cut_short = True
                    case ["killed"]:
                        log.warning("the command did not stop in time, so it got SIGKILL")
                    case ["gone", status]:
                        return Outcome(int(status), cut_short)
        await self._kill_unguarded(term)
        raise click.ClickException(
            "the helper process that guards the command was killed, so the command was too"
        )

    async def _kill_unguarded(self, term: TermState) -> None:
        """Kill the command's process group and wait until it is empty. Called when the guard, the
        helper process that normally does so, has died."""
        await self._guard.wait()  # On Linux, its death makes the kernel kill the group.
        # Give up at the Lease's expiry, since zombies stay in the group if nobody reaps them.
        expiry = term.lease.expiry
        while self._group and guard.signal_group(self._group, signal.SIGKILL):
            if term.clock.now() >= expiry:
                return
            await asyncio.sleep(guard.SHORT_WAIT)
