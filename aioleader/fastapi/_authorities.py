"""The certificate authorities with which a replica verifies another that has an https address."""

import ssl

import anyio

from aioleader._aio import off_loop
from aioleader._environment import variable

REREAD_AFTER = 10.0
"""The least seconds between two reads of the CAs. A read takes tens of milliseconds, which would
be too much to spend on every request while a certificate is being refused."""


class Authorities:
    """Reads the CAs when they are first needed, and again after a certificate was refused. So a
    corrected CA file takes effect without a restart."""

    def __init__(self) -> None:
        self._context: ssl.SSLContext | None = None
        self._read_at = 0.0
        self._lock = anyio.Lock()

    async def context(self) -> ssl.SSLContext:
        async with self._lock:
            if self._context is None:
                self._context = await off_loop(_read_authorities)
                self._read_at = anyio.current_time()
            return self._context

    def verification_failed(self) -> None:
        if anyio.current_time() >= self._read_at + REREAD_AFTER:
            self._context = None


def _read_authorities() -> ssl.SSLContext:
    """Load the CAs from SSL_CERT_FILE, from SSL_CERT_DIR, or else from the system. OpenSSL would
    read those variables by itself, but would silently ignore a missing file."""
    try:
        if file := variable("SSL_CERT_FILE"):
            return ssl.create_default_context(cafile=file)
        return ssl.create_default_context(capath=variable("SSL_CERT_DIR") or None)
    except OSError as error:
        why = f"cannot read the CAs ({error.strerror}): check SSL_CERT_FILE"
        raise OSError(None, why) from error
