"""The ways to authenticate to an API server, as plain values. `Credentials` refreshes them."""

import math
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

import attrs

from aioleader._aio import off_loop
from aioleader._core.errors import ConfigurationError
from aioleader._kube.auth.files import read_text
from aioleader._kube.auth.tls import Pem, Tls


@attrs.frozen
class Secret:
    """An Authorization header, a client certificate, or both. `expires` is a Unix time."""

    authorization: str | None = attrs.field(default=None, repr=False)
    client: tuple[Pem, ...] = ()
    expires: float = math.inf


@attrs.frozen
class Issuer:
    """Where new secrets come from: a token file, an exec plugin or a `Configuration`."""

    name: str
    issue: Callable[[], Awaitable[Secret]] = attrs.field(repr=False)
    costly: bool = False
    """True for an exec plugin, which is run only near an expiry or after a 401. The other issuers
    are cheap, and are asked every few seconds."""
    stderr: Callable[[], str] = attrs.field(default=lambda: "", repr=False)
    """Returns what a plugin has printed on stderr in its latest run, such as a prompt to log in."""


@attrs.frozen
class Login:
    """The TLS settings and the credentials for a server. `secret` is used until `issuer` has
    returned a newer one."""

    tls: Tls
    secret: Secret | None = None
    issuer: Issuer | None = None

    @property
    def anonymous(self) -> bool:
        return not (self.secret or self.issuer or self.tls.client)


@attrs.frozen
class TokenFile:
    path: Path

    def read(self) -> Secret:
        """Read the token. This blocks, so call it off the event loop."""
        return Secret(header(read_text(self.path), str(self.path)))

    @property
    def issuer(self) -> Issuer:
        return Issuer(str(self.path), lambda: off_loop(self.read))


def header(value: object, origin: str, prefix: str = "Bearer ") -> str:
    """Return the Authorization header for a token."""
    if isinstance(value, str) and re.fullmatch(r"[ -~]+", value.strip()):
        return prefix + value.strip()
    raise ConfigurationError(f"{origin} holds no token; a token is one line of ASCII")
