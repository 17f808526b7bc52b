"""The name of the Lease for `leader(key=...)` (rule 'lock 1' in docs/protocol.md).

Every version of aioleader must compute the same name, or two of them would not share a lock.
"""

import hashlib
import re

from aioleader._core.errors import ConfigurationError

_NAME_KEPT = 215  # With the suffix, that makes the 253 characters that a Lease's name may have.


def key_text(key: object) -> str:
    """The key as text, so that 42 from a database and "42" from a URL are the same lock."""
    if isinstance(key, str):
        return str.__str__(key)  # For an enum's member, `str(key)` would give its name.
    if isinstance(key, int) and not isinstance(key, bool):
        if key.bit_length() <= 2048:
            return int.__repr__(key)
        raise ConfigurationError("key= is an integer of over 2,048 bits: pass it as a str")
    raise ConfigurationError(
        f"key= must be a str or an int, not a {type(key).__name__}: pass str(key), or another "
        "text that is the same in every process"
    )


def lock_lease_name(name: str, key: str) -> str:
    digest = hashlib.sha256(f"{name}/{key}".encode(errors="surrogatepass")).hexdigest()
    return f"{name[:_NAME_KEPT].rstrip('.-')}.lock-{digest[:32]}"


def is_lock_lease(lease: str) -> bool:
    return re.fullmatch(r".+\.lock-[0-9a-f]{32}", lease) is not None
