"""The ways of proving who we are, as plain values. `Credentials` keeps them fresh."""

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
    """Whether to ask it only near an expiry or after a 401, and not at every re-read."""
    said: Callable[[], str] = attrs.field(default=lambda: "", repr=False)
    """What it has told the user during the latest `issue`, such as a prompt to log in."""


@attrs.frozen
class Login:
    """Whom to trust and how to log in. `secret` serves until `issuer` hands out another."""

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
        """Blocks."""
        return Secret(header(read_text(self.path), str(self.path)))

    @property
    def issuer(self) -> Issuer:
        return Issuer(str(self.path), lambda: off_loop(self.read))


def header(value: object, origin: str, prefix: str = "Bearer ") -> str:
    """Return the Authorization header for a token."""
    if isinstance(value, str) and re.fullmatch(r"[ -~]+", value.strip()):
        return prefix + value.strip()
    raise ConfigurationError(f"{origin} holds no token; a token is one line of ASCII")
