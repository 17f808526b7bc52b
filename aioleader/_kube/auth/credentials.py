"""Credentials that stay fresh.

A background task re-reads the token and certificate files, and renews a plugin's token ahead of
its expiry. A second one re-reads the kubeconfig, so that a plugin that hangs cannot keep a mended
kubeconfig from being noticed. Requests take the last good grant, and wait only when there is none
that they could use.
"""

import asyncio
import math
import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import attrs

from aioleader._aio import Notifier, Tasks, log, off_loop
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._kube.auth.login import Issuer, Login, Secret
from aioleader._kube.auth.tls import Pem, Tls

REREAD_PERIOD = 10.0
ISSUE_TIMEOUT = 30.0
RENEW_AHEAD = 300.0
REJECTED_WAIT = 1.0

# The pauses between the runs of a costly issuer that keeps failing, or whose tokens keep being
# rejected. While requests go out, and so can meet a 401, the next run is never 10 s away.
MIN_PAUSE = 1.0
MAX_PAUSE_IN_USE = 9.0
MAX_PAUSE = 30.0

# After so many seconds, requests stop waiting for an issuer, and fail with an error that names it.
# Otherwise they would time out, and the server would get the blame. The issuer itself runs on.
# One that has printed something is probably waiting for a person; a silent one may just be slow.
PROMPT_WAIT = 3.0
SILENCE_WAIT = 8.0


@attrs.frozen
class Grant:
    """What one request needs. `tls` is the same object until a certificate changes."""

    authorization: str | None = attrs.field(repr=False)
    tls: ssl.SSLContext


@attrs.frozen
class _Deadline:
    """A time on two clocks, reached when either gets there. Neither will do alone: the loop's
    stands still while the machine is suspended, and the wall clock can be set back."""

    loop: float = math.inf
    wall: float = math.inf

    @classmethod
    def after(cls, seconds: float) -> "_Deadline":
        return cls(asyncio.get_running_loop().time() + seconds, time.time() + seconds)

    @property
    def remaining(self) -> float:
        return min(self.loop - asyncio.get_running_loop().time(), self.wall - time.time())


_NEVER, _PAST = _Deadline(), _Deadline(-math.inf)


class _ProblemLog:
    """Warns of each problem once, however often it recurs, until `clear` says that all is well."""

    def __init__(self) -> None:
        self._recent: deque[str] = deque(maxlen=16)

    def warn(self, problem: str) -> None:
        if problem not in self._recent:
            self._recent.append(problem)
            log.warning("cannot refresh the Kubernetes credentials: %s", problem)

    def clear(self) -> None:
        self._recent.clear()


class Credentials:
    """The credentials of one open backend. Making them blocks; they are then used on one loop.

    `reread` blocks too. It returns the login that the kubeconfig holds now, which is the same
    object for as long as that is unchanged, or it raises `ConfigurationError`.
    """

    def __init__(self, login: Login, reread: Callable[[], Login] | None = None) -> None:
        self._reread = reread
        self._use(login, login.tls.read())
        # What `_context` was made from: `_files`, with the issuer's client certificate if any.
        self._tls = self._files
        self._context = self._tls.context()
        self._grant = Grant(self._secret.authorization, self._context) if self._secret else None
        self._problems = _ProblemLog()
        self._refresh_wanted = asyncio.Event()
        self._reread_wanted = asyncio.Event()
        self._refreshed = Notifier()
        # After a 401, requests wait for the refresh until then, unless it is known to be paused.
        self._hold_requests_until = _PAST
        self._pausing = self._closed = False
        self._tasks = Tasks()
        self._refresher: asyncio.Task[None] | None = None
        self._rereader: asyncio.Task[None] | None = None

    def _use(self, login: Login, files: Tls) -> None:
        self._login = login
        self._files = files  # The certificate files, as last read without a problem.
        self._secret = login.secret if login.issuer else login.secret or Secret()
        self._expiry, self._renew_at = _NEVER, _PAST
        self._failure: BackendError | None = None  # What requests raise if there is no grant.

    async def current(self) -> Grant:
        """Return the grant for the next request, or raise `BackendError`."""
        self._start()
        if self._refresh_wanted.is_set() and (wait := self._hold_requests_until.remaining) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._refreshed.wait()
        while not (grant := self._usable_grant):
            if self._failure:
                raise BackendError(str(self._failure), refused=self._failure.refused)
            self._start()
            self._refresh_wanted.set()
            await self._refreshed.wait()
        return grant

    def rejected(self, grant: Grant) -> None:
        """Note a 401. Requests wait for the refresh only briefly: the grant may yet be good."""
        if grant != self._grant:
            return
        self._reread_wanted.set()
        if not self._refresh_wanted.is_set():
            self._refresh_wanted.set()
            self._hold_requests_until = _Deadline.after(0 if self._pausing else REJECTED_WAIT)

    async def aclose(self) -> None:
        self._closed = True
        try:
            await self._tasks.close()
        finally:
            self._failure = BackendError("the backend is closed")
            self._refreshed.notify()

    @property
    def _usable_grant(self) -> Grant | None:
        return self._grant if self._expiry.remaining > 0 else None

    def _start(self) -> None:
        """Start the background tasks, or start them again: `asyncio.run` cancels every task as
        it exits, and the release of a Lease comes after that."""
        if self._closed:
            self._failure = BackendError("the backend is closed")
            return
        if self._refresher is None or self._refresher.done():
            self._refresher = self._tasks.spawn(self._keep_refreshing())
            self._refresher.add_done_callback(lambda _: self._refreshed.notify())
        if self._reread and (self._rereader is None or self._rereader.done()):
            self._rereader = self._tasks.spawn(self._keep_rereading(self._reread))

    # The kubeconfig.

    async def _keep_rereading(self, reread: Callable[[], Login]) -> None:
        problems = _ProblemLog()
        while True:
            await asyncio.sleep(MIN_PAUSE)
            await _wait(self._reread_wanted, REREAD_PERIOD - MIN_PAUSE)
            self._reread_wanted.clear()
            try:
                login = await off_loop(reread)
            except (ConfigurationError, RuntimeError) as error:  # The second: Python is exiting.
                problems.warn(str(error))
                continue
            problems.clear()
            if login is not self._login:
                log.info("the kubeconfig has new credentials, which are used from now on")
                if self._refresher:
                    self._refresher.cancel()  # It may be waiting for the plugin of the old ones.
                self._refresher, self._pausing = None, False
                self._use(login, login.tls)
                self._start()

    # The secret and the certificates.

    async def _keep_refreshing(self) -> None:
        backoff = 0.0
        while True:
            was_wanted = self._refresh_wanted.is_set()
            await self._refresh()
            troubled = was_wanted or self._failure
            backoff = min(backoff * 2 or MIN_PAUSE, self._longest_pause) if troubled else 0.0
            pause = backoff if self._failure else min(backoff, self._renew_at.remaining)
            self._pausing = True
            await asyncio.sleep(max(pause, MIN_PAUSE))
            self._pausing = False
            await _wait(
                self._refresh_wanted, min(REREAD_PERIOD - MIN_PAUSE, self._renew_at.remaining)
            )

    @property
    def _longest_pause(self) -> float:
        if not (self._login.issuer and self._login.issuer.costly):
            return MIN_PAUSE
        return MAX_PAUSE_IN_USE if self._usable_grant else MAX_PAUSE

    async def _refresh(self) -> None:
        issuer, new, problems = self._login.issuer, None, []
        due = self._refresh_wanted.is_set() or self._failure or self._renew_at.remaining <= 0
        if issuer and (due or not issuer.costly):
            try:
                new = await self._ask(issuer)
            except BackendError as error:
                self._failure = error
                problems.append(str(error))
        secret = new or self._secret
        client = secret.client if secret else ()
        problems += await self._reload_certificates(client)
        if client and client != self._tls.client:
            # Requests without the issuer's certificate would be anonymous. Ask again instead.
            self._failure = BackendError(problems[-1])
        else:
            if new or not issuer:
                self._set_lifetime(new.expires - time.time() if new else math.inf)
            self._secret = secret
            self._grant = Grant(secret.authorization, self._context) if secret else None
        for problem in problems:
            self._problems.warn(problem)
        if not problems:
            self._problems.clear()
        self._refresh_wanted.clear()
        self._refreshed.notify()

    def _set_lifetime(self, lifetime: float) -> None:
        self._failure = None
        if lifetime <= 0:
            # Expired on arrival. This machine's clock may be wrong, so let the server decide.
            self._expiry, self._renew_at = _NEVER, _Deadline.after(MAX_PAUSE)
        else:
            self._expiry = _Deadline.after(lifetime)
            self._renew_at = _Deadline.after(max(lifetime / 2, lifetime - RENEW_AHEAD))

    async def _reload_certificates(self, client: tuple[Pem, ...]) -> list[str]:
        """Take up changed certificate files, and the issuer's `client` certificate.

        Returns the problems met. If the files are unusable, as in the middle of a rotation, a
        second pass pairs `client` with their last good content.
        """
        problems = []
        for from_disk in (True, False):
            try:
                files = await off_loop(self._files.read) if from_disk else self._files
                tls = attrs.evolve(files, client=client or files.client)
                if tls != self._tls:
                    self._context = await off_loop(tls.context)
                self._files, self._tls = files, tls
                break
            except (ConfigurationError, RuntimeError) as error:  # The second: Python is exiting.
                problems.append(str(error))
        return problems

    async def _ask(self, issuer: Issuer) -> Secret:
        """Return a new secret, or raise a `BackendError` that names the issuer."""
        reporter = self._tasks.spawn(self._report_delay(issuer))
        try:
            async with asyncio.timeout(ISSUE_TIMEOUT) as timeout:
                return await issuer.issue()
        except ConfigurationError as error:
            failure = BackendError(str(error), refused=True)
        except BackendError as error:
            failure = error
        except Exception as error:  # Its text may hold a secret.
            failure = BackendError(f"{issuer.name} raised {type(error).__name__}")
        finally:
            reporter.cancel()
        if timeout.expired():
            silence = f"{issuer.name} gave no answer within {ISSUE_TIMEOUT:g} s"
            failure = BackendError(silence + _quote(issuer))
        raise failure

    async def _report_delay(self, issuer: Issuer) -> None:
        """Tell the log and the waiting requests why `issuer` takes so long."""
        too_long = _Deadline.after(SILENCE_WAIT)
        while True:
            await asyncio.sleep(PROMPT_WAIT)
            quote = _quote(issuer)
            # Silence says less than the failure of an earlier run, so it does not replace one.
            if quote or (too_long.remaining <= 0 and not self._failure):
                self._failure = BackendError(f"{issuer.name} has given no credential yet{quote}")
                self._problems.warn(str(self._failure))
                self._refreshed.notify()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _quote(issuer: Issuer) -> str:
    said = issuer.said()
    return f", saying {said!r}; run it by hand, and log in if it asks" if said else ""
