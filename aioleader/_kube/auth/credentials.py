"""Credentials that stay fresh.

One background task re-reads the files and renews the token ahead of its expiry. Requests take the
last good grant, and wait for that task only when there is none that they could use.
"""

import asyncio
import math
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import attrs

from aioleader._aio import Notifier, Tasks, log, off_loop
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._kube.auth.files import read_text
from aioleader._kube.auth.tls import Pem, Tls

REREAD_PERIOD = 10.0
ISSUE_TIMEOUT = 30.0
RENEW_AHEAD = 300.0
MIN_PAUSE = 1.0
MAX_PAUSE = 30.0
REJECTED_WAIT = 1.0


@attrs.frozen
class Grant:
    """What one request needs. `tls` is the same object until a certificate changes."""

    authorization: str | None = attrs.field(repr=False)
    tls: ssl.SSLContext


@attrs.frozen
class Secret:
    """What an issuer hands out. `expires` is a Unix time."""

    authorization: str | None = attrs.field(default=None, repr=False)
    client: tuple[Pem, ...] = ()
    expires: float = math.inf


@attrs.frozen
class Issuer:
    """Where secrets come from. A costly one is asked only near an expiry or after a 401."""

    name: str
    issue: Callable[[], Awaitable[Secret]] = attrs.field(repr=False)
    costly: bool = False


def header(value: object, origin: str, prefix: str = "Bearer ") -> str:
    """Return the Authorization header for a token."""
    if isinstance(value, str) and re.fullmatch(r"[ -~]+", value.strip()):
        return prefix + value.strip()
    raise ConfigurationError(f"{origin} holds no token; a token is one line of ASCII")


def token_file(path: Path) -> tuple[Secret, Issuer]:
    """Return the token that is in a file now, and the issuer of those to come. Blocks."""

    def read() -> Secret:
        return Secret(header(read_text(path), str(path)))

    return read(), Issuer(str(path), lambda: off_loop(read))


@attrs.frozen
class _Moment:
    """A time on both clocks: the loop's stands still in suspend, and the wall's can be set back."""

    loop: float = math.inf
    wall: float = math.inf

    @classmethod
    def after(cls, seconds: float) -> "_Moment":
        return cls(asyncio.get_running_loop().time() + seconds, time.time() + seconds)

    @property
    def remaining(self) -> float:
        return min(self.loop - asyncio.get_running_loop().time(), self.wall - time.time())


class Credentials:
    """The credentials of one open backend. Making them blocks; they are then used on one loop.

    `secret` serves until `issuer` hands out another. Without either, requests are anonymous.
    """

    def __init__(
        self, tls: Tls, secret: Secret | None = None, issuer: Issuer | None = None
    ) -> None:
        self._files = self._tls = tls.read()
        self._context = self._tls.context()
        self._issuer = issuer
        self._secret = secret if issuer else secret or Secret()
        self._grant = Grant(self._secret.authorization, self._context) if self._secret else None
        self._expiry = _Moment()
        self._renewal = _Moment(-math.inf)
        self._failure: BackendError | None = None
        self._warned: set[str] = set()
        self._wanted = asyncio.Event()
        self._patience = _Moment(-math.inf)
        self._pausing = self._closed = False
        self._refreshed = Notifier()
        self._tasks = Tasks()
        self._keeper: asyncio.Task[None] | None = None

    async def current(self) -> Grant:
        """Return the grant for the next request, or raise `BackendError`."""
        self._start()
        if self._wanted.is_set() and (patience := self._patience.remaining) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._refreshed.wait()
        while self._grant is None or self._expiry.remaining <= 0:
            if self._failure:
                raise BackendError(str(self._failure), refused=self._failure.refused)
            self._start()
            self._wanted.set()
            await self._refreshed.wait()
        return self._grant

    def rejected(self, grant: Grant) -> None:
        """Note a 401. Requests wait for the refresh only briefly: the grant may yet be good."""
        if grant == self._grant and not self._wanted.is_set():
            self._wanted.set()
            self._patience = _Moment.after(0 if self._pausing else REJECTED_WAIT)

    async def aclose(self) -> None:
        self._closed = True
        try:
            await self._tasks.close()
        finally:
            self._failure = BackendError("the backend is closed")
            self._refreshed.notify()

    def _start(self) -> None:
        if self._closed:
            self._failure = BackendError("the backend is closed")
        elif self._keeper is None or self._keeper.done():
            # Started again because `asyncio.run` cancels every task before the last release.
            self._keeper = self._tasks.spawn(self._keep_fresh())
            self._keeper.add_done_callback(lambda _: self._refreshed.notify())

    async def _keep_fresh(self) -> None:
        backoff = 0.0
        longest = MAX_PAUSE if self._issuer and self._issuer.costly else MIN_PAUSE
        while True:
            urged = self._wanted.is_set()
            await self._refresh()
            backoff = min(backoff * 2 or MIN_PAUSE, longest) if urged or self._failure else 0.0
            pause = backoff if self._failure else min(backoff, self._renewal.remaining)
            self._pausing = True
            await asyncio.sleep(max(pause, MIN_PAUSE))
            self._pausing = False
            with suppress(TimeoutError):
                async with asyncio.timeout(min(REREAD_PERIOD - MIN_PAUSE, self._renewal.remaining)):
                    await self._wanted.wait()

    async def _refresh(self) -> None:
        issuer, secret, problems = self._issuer, None, set()
        due = self._wanted.is_set() or self._failure or self._renewal.remaining <= 0
        if issuer and (due or not issuer.costly):
            try:
                secret = await _ask(issuer)
            except BackendError as error:
                self._failure = error
                problems.add(str(error))
        latest = secret or self._secret
        problems |= await self._reload(latest.client if latest else ())
        if issuer is None or secret:
            self._schedule(secret.expires - time.time() if secret else math.inf)
        self._secret = latest
        self._grant = Grant(latest.authorization, self._context) if latest else None
        for problem in problems - self._warned:
            log.warning("cannot refresh the Kubernetes credentials: %s", problem)
        self._warned = problems
        self._wanted.clear()
        self._refreshed.notify()

    def _schedule(self, lifetime: float) -> None:
        self._failure = None
        if lifetime <= 0:
            # Expired on arrival. This machine's clock may be wrong, so the server is the judge.
            self._expiry, self._renewal = _Moment(), _Moment.after(MAX_PAUSE)
        else:
            self._expiry = _Moment.after(lifetime)
            self._renewal = _Moment.after(max(lifetime / 2, lifetime - RENEW_AHEAD))

    async def _reload(self, client: tuple[Pem, ...]) -> set[str]:
        """Take up changed certificates. Files caught in mid-rotation leave the old ones in use."""
        problems = set()
        for reread in (True, False):
            try:
                files = await off_loop(self._files.read) if reread else self._files
                tls = attrs.evolve(files, client=client or files.client)
                if tls != self._tls:
                    self._context = await off_loop(tls.context)
                self._files, self._tls = files, tls
                break
            except (ConfigurationError, RuntimeError) as error:  # The second: no thread to be had.
                problems.add(str(error))
        return problems


async def _ask(issuer: Issuer) -> Secret:
    try:
        async with asyncio.timeout(ISSUE_TIMEOUT) as timeout:
            return await issuer.issue()
    except ConfigurationError as error:
        failure = BackendError(str(error), refused=True)
    except Exception as error:
        # Only the type: the text of a foreign error may hold a secret.
        failure = BackendError(f"{issuer.name} raised {type(error).__name__}")
    if timeout.expired():
        failure = BackendError(f"{issuer.name} gave no answer within {ISSUE_TIMEOUT:g} s")
    raise failure
