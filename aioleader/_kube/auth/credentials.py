"""Keeps the credentials of an open backend up to date.

A background task re-reads the token and certificate files, and renews a plugin's token ahead of
its expiry. A second one re-reads the kubeconfig, so that a plugin that hangs cannot keep a
corrected kubeconfig from being noticed. Requests use the last good credentials, and wait only if
those have expired or there are none yet.
"""

import asyncio
import math
import ssl
import time
from collections.abc import Callable
from contextlib import suppress

import attrs

from aioleader._aio import Notifier, Tasks, off_loop
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._kube.auth.login import Issuer, Login, Secret
from aioleader._kube.auth.tls import Pem, Tls
from aioleader._log import LogLimiter, log

REREAD_PERIOD = 10.0
ISSUE_TIMEOUT = 30.0
RENEW_AHEAD = 300.0
REJECTED_WAIT = 1.0

# The back-off between the runs of an exec plugin that keeps failing, or whose tokens keep being
# rejected. While we still have a token to send, it stays under 10 s, so that a 401 is followed by
# a new run within that time.
MIN_PAUSE = 1.0
MAX_PAUSE_IN_USE = 9.0
MAX_PAUSE = 30.0

# After so many seconds, requests stop waiting for an issuer of credentials, such as an exec plugin,
# and fail with an error that names it. Otherwise they would time out, and the server would get the
# blame. The issuer itself runs on. One that has printed something is probably waiting for a person;
# a silent one may just be slow.
PROMPT_WAIT = 3.0
SILENCE_WAIT = 8.0


@attrs.frozen
class Grant:
    """The credentials for one request. `tls` is the same object until a certificate changes."""

    authorization: str | None = attrs.field(repr=False)
    tls: ssl.SSLContext


@attrs.frozen
class _Deadline:
    """A deadline that passes when either the event loop's clock or the wall clock reaches it.

    Neither is enough alone: the loop's clock stops while the machine is suspended, and the wall
    clock can be set back. In both cases we would go on sending an expired token.
    """

    loop: float = math.inf
    wall: float = math.inf

    @classmethod
    def after(cls, seconds: float) -> "_Deadline":
        return cls(asyncio.get_running_loop().time() + seconds, time.time() + seconds)

    @property
    def remaining(self) -> float:
        return min(self.loop - asyncio.get_running_loop().time(), self.wall - time.time())


_NEVER, _PAST = _Deadline(), _Deadline(-math.inf)


class Credentials:
    """The credentials of one open backend. The constructor reads files, so call it in a thread.

    `reread` returns the login that the kubeconfig holds now, or raises `ConfigurationError`. It
    returns the same object for as long as that login is unchanged.
    """

    def __init__(self, login: Login, reread: Callable[[], Login] | None = None) -> None:
        self._reread = reread
        self._use(login, login.tls.read())
        # `_files` has the certificates from disk. `_tls` adds any client certificate from an exec
        # plugin, and `_context` is made from `_tls`.
        self._tls = self._files
        self._context = self._tls.context()
        self._grant = Grant(self._secret.authorization, self._context) if self._secret else None
        self._problems = LogLimiter()
        self._refresh_wanted = asyncio.Event()
        self._reread_wanted = asyncio.Event()
        self._refreshed = Notifier()
        # After a 401, requests wait until this deadline for a new token. They do not wait if the
        # refresher is backing off (`_pausing`), as no token would come in time.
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
        # Why the last refresh failed. Requests raise it only if no usable credentials are left.
        self._failure: BackendError | None = None

    async def current(self) -> Grant:
        """Return the credentials for the next request, or raise `BackendError`."""
        self._start()
        if self._refresh_wanted.is_set() and (wait := self._hold_requests_until.remaining) > 0:
            await _wait(self._refreshed, wait)
        while not (grant := self._usable_grant):
            if self._failure:
                raise BackendError(str(self._failure), refused=self._failure.refused)
            self._start()
            self._refresh_wanted.set()
            await self._refreshed.wait()
        return grant

    def rejected(self, grant: Grant) -> None:
        """Start a refresh, because the server answered 401 to a request with `grant`.

        Requests wait for it only briefly, as a server that is starting rejects good tokens too.
        """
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

    async def _keep_rereading(self, reread: Callable[[], Login]) -> None:
        problems = LogLimiter()
        while True:
            await asyncio.sleep(MIN_PAUSE)
            await _wait(self._reread_wanted, REREAD_PERIOD - MIN_PAUSE)
            self._reread_wanted.clear()
            try:
                login = await off_loop(reread)
            except (ConfigurationError, RuntimeError) as error:  # No thread starts at exit.
                _warn(problems, str(error))
                continue
            problems.reset()
            if login is not self._login:
                log.info("the kubeconfig has new credentials, which are used from now on")
                if self._refresher:
                    self._refresher.cancel()  # It may be stuck in the old login's plugin.
                self._refresher, self._pausing = None, False
                self._use(login, login.tls)
                self._start()

    async def _keep_refreshing(self) -> None:
        """Refresh every few seconds, and sooner when `_refresh_wanted` is set. Back off while
        refreshes fail, or while each new token is rejected at once, so that an exec plugin is not
        run in a tight loop."""
        backoff = 0.0
        while True:
            was_wanted = self._refresh_wanted.is_set()
            await self._refresh()
            troubled = was_wanted or self._failure
            longest = MIN_PAUSE
            if self._login.issuer and self._login.issuer.costly:
                longest = MAX_PAUSE_IN_USE if self._usable_grant else MAX_PAUSE
            backoff = min(backoff * 2 or MIN_PAUSE, longest) if troubled else 0.0
            pause = backoff if self._failure else min(backoff, self._renew_at.remaining)
            self._pausing = True
            await asyncio.sleep(max(pause, MIN_PAUSE))
            self._pausing = False
            await _wait(
                self._refresh_wanted, min(REREAD_PERIOD - MIN_PAUSE, self._renew_at.remaining)
            )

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
            # The issuer's client certificate could not be loaded, and requests without it would be
            # anonymous. Count that as a failure, so that the issuer is asked again.
            self._failure = BackendError(problems[-1])
        else:
            if new or not issuer:
                self._set_lifetime(new.expires - time.time() if new else math.inf)
            self._secret = secret
            self._grant = Grant(secret.authorization, self._context) if secret else None
        for problem in problems:
            _warn(self._problems, problem)
        if not problems:
            self._problems.reset()
        self._refresh_wanted.clear()
        self._refreshed.notify()

    def _set_lifetime(self, lifetime: float) -> None:
        self._failure = None
        if lifetime <= 0:
            # The new token seems to have expired already. This machine's clock may be wrong, so
            # send the token anyway, and let the server decide.
            self._expiry, self._renew_at = _NEVER, _Deadline.after(MAX_PAUSE)
        else:
            self._expiry = _Deadline.after(lifetime)
            self._renew_at = _Deadline.after(max(lifetime / 2, lifetime - RENEW_AHEAD))

    async def _reload_certificates(self, client: tuple[Pem, ...]) -> list[str]:
        """Load changed certificate files, and `client`, a certificate from an exec plugin.

        Returns the error messages. If the files are unusable, as in the middle of a rotation, a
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
            except (ConfigurationError, RuntimeError) as error:  # No thread starts at exit.
                problems.append(str(error))
        return problems

    async def _ask(self, issuer: Issuer) -> Secret:
        """Get new credentials from `issuer`, such as a token file or an exec plugin, or raise a
        `BackendError` that names it."""
        reporter = self._tasks.spawn(self._report_delay(issuer))
        try:
            async with asyncio.timeout(ISSUE_TIMEOUT) as timeout:
                return await issuer.issue()
        except ConfigurationError as error:
            failure = BackendError(str(error), refused=True)
        except BackendError as error:
            failure = error
        except Exception as error:  # Its message may hold a secret, so only its type is shown.
            failure = BackendError(f"{issuer.name} raised {type(error).__name__}")
        finally:
            reporter.cancel()
        if timeout.expired():
            silence = f"{issuer.name} gave no answer within {ISSUE_TIMEOUT:g} s"
            failure = BackendError(silence + _quote(issuer))
        raise failure

    async def _report_delay(self, issuer: Issuer) -> None:
        """While `issuer`, such as an exec plugin, is slow to give credentials, log a warning, and
        fail the API requests that wait for them."""
        too_long = _Deadline.after(SILENCE_WAIT)
        while True:
            await asyncio.sleep(PROMPT_WAIT)
            quote = _quote(issuer)
            # If the issuer has printed nothing, keep an earlier run's error, which says more.
            if quote or (too_long.remaining <= 0 and not self._failure):
                self._failure = BackendError(f"{issuer.name} has given no credential yet{quote}")
                _warn(self._problems, str(self._failure))
                self._refreshed.notify()


async def _wait(event: asyncio.Event | Notifier, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _warn(limiter: LogLimiter, problem: str) -> None:
    limiter.warn(problem, "cannot refresh the Kubernetes credentials: %s", problem)


def _quote(issuer: Issuer) -> str:
    stderr = issuer.stderr()
    return f", saying {stderr!r}; run it by hand, and log in if it asks" if stderr else ""
