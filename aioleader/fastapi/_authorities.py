"""The certificate authorities by which a follower checks a leader with an https address."""

import ssl

import anyio
import httpx

from aioleader._aio import off_loop
from aioleader._environment import variable

REREAD_AFTER = 10.0
"""Reading them takes tens of milliseconds, which is too much for each request that fails."""


def _read_authorities() -> ssl.SSLContext:
    if file := variable("SSL_CERT_FILE"):
        return ssl.create_default_context(cafile=file)
    if directory := variable("SSL_CERT_DIR"):
        return ssl.create_default_context(capath=directory)
    return httpx.create_ssl_context(trust_env=False)


class Authorities:
    """Read when first needed, and again after a failure, so a mended CA file needs no restart."""

    def __init__(self) -> None:
        self._context: ssl.SSLContext | None = None
        self._read_at = 0.0
        self._lock = anyio.Lock()

    async def context(self) -> ssl.SSLContext:
        async with self._lock:
            if self._context is None:
                try:
                    self._context = await off_loop(_read_authorities)
                except OSError as error:
                    why = f"cannot read the CAs ({error.strerror}): check SSL_CERT_FILE"
                    raise OSError(None, why) from error
                self._read_at = anyio.current_time()
            return self._context

    def verification_failed(self) -> None:
        if anyio.current_time() >= self._read_at + REREAD_AFTER:
            self._context = None
