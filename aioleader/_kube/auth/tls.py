"""TLS contexts that trust what kubectl trusts."""

import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._environment import temporary_directory, variable
from aioleader._kube.auth.files import read_text

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


@attrs.frozen
class Pem:
    """PEM text, and the file that it is read from, if any."""

    origin: str
    text: str = attrs.field(default="", repr=False)
    path: Path | None = None

    @classmethod
    def at(cls, path: Path) -> "Pem":
        return cls(str(path), path=path)

    def read(self) -> "Pem":
        return attrs.evolve(self, text=read_text(self.path)) if self.path else self


@attrs.frozen
class Tls:
    """The settings for an `SSLContext`. A new context is needed only when they change."""

    authority: Pem | None = None
    client: tuple[Pem, ...] = ()
    """The certificate and its key, or one PEM that holds both."""
    verify: bool = True

    def read(self) -> "Tls":
        """Return a copy with the current content of the certificate files. This blocks."""
        authority = self.authority and self.authority.read()
        return Tls(authority, tuple(pem.read() for pem in self.client), self.verify)

    def context(self) -> ssl.SSLContext:
        """Make an `SSLContext` from the certificates that `read` loaded. This blocks."""
        # From Python 3.13, `ssl.create_default_context` would reject the CAs of older clusters.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Like kubectl, accept an intermediate certificate as the authority.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif self.authority:
            _load_authority(context, self.authority)
        else:
            _load_system_authorities(context)
        if self.client:
            _load_client_certificate(context, self.client)
        return context


def _load_system_authorities(context: ssl.SSLContext) -> None:
    context.load_default_certs()
    # OpenSSL has just read these two variables, but found nothing if they have white space around
    # them. Like OpenSSL, ignore a file that is missing.
    if file := variable("SSL_CERT_FILE"):
        with suppress(OSError):
            context.load_verify_locations(cafile=file)
    if directory := variable("SSL_CERT_DIR"):
        context.load_verify_locations(capath=directory)


def _load_authority(context: ssl.SSLContext, authority: Pem) -> None:
    with suppress(ssl.SSLError, TypeError, ValueError):
        context.load_verify_locations(cadata="\n".join(_CERTIFICATE.findall(authority.text)))
        return
    raise ConfigurationError(
        f"{authority.origin} holds no valid certificate; it needs the cluster's CA as PEM"
    )


def _load_client_certificate(context: ssl.SSLContext, client: tuple[Pem, ...]) -> None:
    origin = " and ".join(dict.fromkeys(pem.origin for pem in client))
    try:
        with _temporary_file("\n".join(pem.text for pem in client)) as path:
            # Without a password OpenSSL would ask for one on the terminal.
            context.load_cert_chain(path, password=b"")
    except ssl.SSLError:
        raise ConfigurationError(
            f"cannot use the client certificate from {origin}; it needs a certificate and "
            "the unencrypted key that belongs to it, both as PEM"
        ) from None
    except OSError as error:
        raise ConfigurationError(
            f"cannot load the client certificate from {origin}: {error.strerror}; "
            "set TMPDIR to a writable directory"
        ) from None


@contextmanager
def _temporary_file(text: str) -> Iterator[str]:
    """Yield the path of a file that holds `text`, because `ssl` loads keys only from files.

    On Linux the file is in memory, so the key reaches no disk and no writable folder is needed.
    """
    with ExitStack() as stack:
        path = None
        with suppress(AttributeError, OSError):  # There may be no memfd_create, or no /proc.
            descriptor = os.memfd_create("aioleader")
            stack.callback(os.close, descriptor)
            Path(f"/proc/self/fd/{descriptor}").write_bytes(text.encode())
            path = f"/proc/self/fd/{descriptor}"
        if path is None:
            path = stack.enter_context(tempfile.NamedTemporaryFile(dir=temporary_directory())).name
            Path(path).write_bytes(text.encode())
        yield path
