"""Exec credential plugins, as on EKS, GKE and AKS."""

import asyncio
import json
import math
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from subprocess import DEVNULL

import anyio
import attrs

from aioleader._aio import Notifier, move_on_after, off_loop, wait_uncancellable
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._environment import child_environment
from aioleader._kube.auth.kuberc import check_plugin_policy
from aioleader._kube.auth.login import Issuer, Secret, header
from aioleader._kube.auth.redact import redact, secret_values
from aioleader._kube.auth.tls import Pem, Tls

MAX_STDOUT = 2**20
MAX_STDERR = 2**15  # Of longer output, only the last bytes are kept.
LAST_OUTPUT_WAIT = 0.5


class _Process(asyncio.SubprocessProtocol):
    """One run of a plugin.

    A plugin may leave a helper behind, such as a browser or an agent, that inherits its pipes and
    keeps them open. So the end of the pipes cannot be what ends the run.
    """

    def __init__(self) -> None:
        self.stdout, self.stderr = bytearray(), bytearray()
        self.stderr_was_cut = False
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.open_pipes = {1, 2}
        self._changed = Notifier()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self.stdout += data
        else:
            self.stderr += data
            self.stderr_was_cut |= len(self.stderr) > MAX_STDERR
            del self.stderr[:-MAX_STDERR]
        self._changed.notify()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.open_pipes.discard(fd)
        self._changed.notify()

    def process_exited(self) -> None:
        self.exited.set_result(None)
        self._changed.notify()

    @property
    def printed_too_much(self) -> bool:
        return len(self.stdout) > MAX_STDOUT

    @property
    def printed_json(self) -> bool:
        with suppress(ValueError, RecursionError):
            json.loads(self.stdout)
            return True
        return False

    async def until(self, condition: Callable[[], object]) -> None:
        await self._changed.until(lambda: self.printed_too_much or condition())


async def _end(
    transport: asyncio.SubprocessTransport, process: _Process, *, succeeded: bool
) -> None:
    """Wait for the plugin's exit, after killing its process group unless the run succeeded.

    A successful plugin may have started an agent that is meant to stay, as it would under kubectl.
    """
    if not succeeded and (process.open_pipes or not process.exited.done()):
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(transport.get_pid(), signal.SIGKILL)
            else:  # Windows.
                transport.kill()
    try:
        await wait_uncancellable(process.exited)
    finally:
        transport.close()


async def _abandon(starting: asyncio.Task[tuple[asyncio.SubprocessTransport, _Process]]) -> None:
    """We were cancelled while the plugin was starting. Let it start, then kill its whole group."""
    while not starting.done():
        if starting.cancelling():
            # Every task was cancelled, as when `asyncio.run` exits. `subprocess_exec` then waits
            # forever for its pipes to be connected, unless it is cancelled a second time.
            asyncio.get_running_loop().call_soon(starting.cancel)
        with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
            await asyncio.wait([starting])
    if not (starting.cancelled() or starting.exception()):
        await _end(*starting.result(), succeeded=False)


@attrs.define
class Plugin:
    """A command that prints an ExecCredential."""

    name: str
    argv: tuple[str, ...] = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(repr=False)
    _latest: _Process | None = attrs.field(default=None, init=False, repr=False)

    @property
    def issuer(self) -> Issuer:
        return Issuer(self.name, self._issue, costly=True, stderr=self._stderr)

    async def _issue(self) -> Secret:
        await off_loop(check_plugin_policy, self.argv[0])  # The user's policy may have changed.
        secret = self._parse(await self._run())
        if secret.client:  # Load the certificate now, so that a bad one is blamed on the plugin.
            await off_loop(Tls(client=secret.client, verify=False).context)
        return secret

    async def _start(self) -> tuple[asyncio.SubprocessTransport, _Process]:
        try:
            # In a session of its own, the plugin has no terminal, and can be killed as a group.
            return await asyncio.get_running_loop().subprocess_exec(
                _Process,
                *self.argv,
                stdin=DEVNULL,
                env={**child_environment(), **self.env},
                start_new_session=True,
            )
        except (BlockingIOError, RuntimeError) as error:
            # The system is out of processes or threads. That is temporary, so we will retry.
            raise BackendError(f"cannot start {self.name} yet: {error}") from None
        except (OSError, ValueError) as error:  # A NUL in an argument causes a ValueError.
            reason = getattr(error, "strerror", error)
            raise ConfigurationError(f"cannot start {self.name}: {reason}") from None

    async def _run(self) -> bytearray:
        self._latest = None
        # The start gets a task of its own, which our cancellation does not reach. Cancelled while
        # it starts a process, asyncio would kill the plugin but leave the plugin's children.
        starting = asyncio.create_task(self._start())
        try:
            await asyncio.wait([starting])
        except asyncio.CancelledError:
            await _abandon(starting)
            raise
        transport, process = starting.result()
        self._latest, succeeded = process, False
        try:
            await process.until(process.exited.done)
            if not transport.get_returncode():
                await process.until(lambda: process.printed_json or 1 not in process.open_pipes)
                succeeded = not process.printed_too_much
            if not (succeeded and process.printed_json):
                with move_on_after(LAST_OUTPUT_WAIT):  # Its error message may still be in the pipe.
                    await process.until(lambda: 2 not in process.open_pipes)
        finally:
            await _end(transport, process, succeeded=succeeded)
        if process.printed_too_much:
            raise ConfigurationError(f"{self.name} printed over {MAX_STDOUT // 2**20} MiB")
        if status := transport.get_returncode():
            raise ConfigurationError(
                f"{self.name} ended with status {status}{self._saying()}; "
                "run it by hand, and log in again if it asks"
            )
        return process.stdout

    def _stderr(self) -> str:
        """Return what the latest run has printed on stderr, with any secrets hidden."""
        if not self._latest:
            return ""
        text = self._latest.stderr.decode(errors="replace")
        if self._latest.stderr_was_cut:
            # Drop the partial first line. It may begin in the middle of a secret, which `redact`
            # would then not recognise.
            text = text.partition("\n")[2]
        flags = [pair for pair in pairwise(self.argv) if pair[0].startswith("-")]
        joined_flags = [word.partition("=")[::2] for word in self.argv]
        given = [*child_environment().items(), *self.env.items(), *flags, *joined_flags]
        return redact(text, secret_values(given))

    def _saying(self) -> str:
        return f", saying {stderr!r}" if (stderr := self._stderr()) else ""

    def _parse(self, output: bytearray) -> Secret:
        """Read the plugin's stdout. No error quotes it, since it may hold the credential."""
        origin = f"the output of {self.name}"
        with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
            status = json.loads(output)["status"]
            token, expiry = status.get("token"), status.get("expirationTimestamp")
            pems = filter(None, map(status.get, ("clientCertificateData", "clientKeyData")))
            client = tuple(Pem(origin, text.strip()) for text in pems)
            if token or client:
                authorization = header(token, origin) if token else None
                return Secret(authorization, client, _unix_time(expiry) if expiry else math.inf)
        raise ConfigurationError(
            f"{self.name} printed what is not an ExecCredential with a token or a certificate"
            f"{self._saying()}; "
            "run it by hand, and see that it prints that JSON and nothing else"
        )


def _unix_time(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
