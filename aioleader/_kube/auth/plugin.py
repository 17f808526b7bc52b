"""Exec credential plugins, as on EKS, GKE and AKS."""

import asyncio
import json
import math
import os
import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from subprocess import DEVNULL

import attrs

from aioleader._aio import off_loop, wait_uncancellable
from aioleader._core.errors import ConfigurationError
from aioleader._kube.auth.credentials import Secret, header
from aioleader._kube.auth.tls import Pem, Tls

MAX_OUTPUT = 2**20


class _Run(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = {1: bytearray(), 2: bytearray()}
        self.over = asyncio.Event()
        self.exited = asyncio.get_running_loop().create_future()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output[fd] += data
        del self.output[2][:-MAX_OUTPUT]
        if len(self.output[1]) > MAX_OUTPUT:
            self.over.set()

    def process_exited(self) -> None:
        self.exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.over.set()


@attrs.frozen
class Plugin:
    """A command that prints an ExecCredential."""

    name: str
    argv: tuple[str, ...] = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(repr=False)

    async def issue(self) -> Secret:
        secret = self._parse(await self._run())
        if secret.client:
            await off_loop(Tls(client=secret.client, verify=False).context)
        return secret

    async def _run(self) -> bytearray:
        try:
            process, run = await asyncio.get_running_loop().subprocess_exec(
                _Run, *self.argv, stdin=DEVNULL, env=os.environ | self.env, start_new_session=True
            )
        except OSError as error:
            raise ConfigurationError(f"cannot start {self.name}: {error.strerror}") from None
        try:
            await run.over.wait()
        finally:
            if not run.over.is_set() or len(run.output[1]) > MAX_OUTPUT:
                with suppress(OSError):
                    os.killpg(process.get_pid(), signal.SIGKILL)
            try:
                await wait_uncancellable(run.exited)
            finally:
                process.close()
        if len(run.output[1]) > MAX_OUTPUT:
            raise ConfigurationError(f"{self.name} printed over {MAX_OUTPUT // 2**20} MiB")
        if status := process.get_returncode():
            raise ConfigurationError(
                f"{self.name} ended with status {status}, saying {_last_words(run.output[2])!r}; "
                "run it by hand, and log in again if it asks"
            )
        return run.output[1]

    def _parse(self, output: bytearray) -> Secret:
        origin = f"the output of {self.name}"
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            status = json.loads(output)["status"]
            token, expiry = status.get("token"), status.get("expirationTimestamp")
            pems = filter(None, map(status.get, ("clientCertificateData", "clientKeyData")))
            client = tuple(Pem(origin, text.strip()) for text in pems)
            if token or client:
                authorization = header(token, origin) if token else None
                return Secret(authorization, client, _unix_time(expiry) if expiry else math.inf)
        raise ConfigurationError(
            f"{origin} is not an ExecCredential with a token or a certificate; "
            "run it by hand, and see that it prints that JSON and nothing else"
        )


def _unix_time(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _last_words(stderr: bytearray) -> str:
    """The end of a plugin's complaint, less any word long enough to be a secret."""
    line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return re.sub(r"[\w+/=.~-]{32,}", "...", line)[-300:]
